"""A model with a resolved configuration: it learns a task, predicts, and is saved.

`TMN` and the commands are interfaces to it.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from .checkpoint import copy_to_device, get_networks_state, load_networks_state
from .config import BUILTIN_ENCODERS, Config, ResolvedConfig, merge_checkpoint_config
from .data.inputs import (
    ImageReader,
    Images,
    ImagesByClass,
    Label,
    Splits,
    drop_duplicates,
    has_color,
    validate_task,
)
from .data.transform import ImageTransform
from .encoders import Encoder, build_encoder
from .method import task as paper
from .method.backbones import BACKBONES
from .method.classifier import Classifier, compute_probabilities
from .method.consolidation import update_importance
from .method.discriminator import Discriminator
from .method.generator import GrowingGenerator, build_dcgan_architecture
from .method.replay import ClassBalancedBuffer, ReplaySet, generate_images
from .method.task import Networks
from .privacy import find_overlap, sanitize_pixels
from .runtime import Losses, full_precision, isolate_torch_state, resolve_device
from .tuned import task as tuned
from .tuned.features import build_feature_architecture
lazy from .kernels.backend import resolve_backend

ProgressFn = Callable[[float, dict[str, float]], object]  # the fraction done, and a step's losses
PREDICTION_BATCH_SIZE = 256


class Model:
    networks: Networks  # the first task creates them

    def __init__(self, config: ResolvedConfig, is_grayscale_fixed: bool = False) -> None:
        """Unless `is_grayscale_fixed`, a grayscale model becomes RGB if a task has color images."""
        self.config = config
        self.is_grayscale_fixed = is_grayscale_fixed
        self.device = resolve_device(config.device)
        self.tasks: list[list[Label]] = []  # the classes of each finished task

    @classmethod
    def from_data(
        cls, config: Config, load_data: Callable[[ImageReader], Splits]
    ) -> tuple[Self, Splits]:
        """Load the first task's images, and resolve `config` for them."""
        if config.encoder not in (None, *BUILTIN_ENCODERS):  # its reader does not depend on them
            model = cls(config.resolve(3, 32, 32))
            return model, load_data(model.build_reader())
        data = load_data(ImageReader(ImageTransform(config.size or 32, bits=config.bits)))
        _, height, width, channels = next(iter(data.train.values())).shape
        resolved = config.resolve(channels, height, width, data.source_size)
        return cls(resolved, is_grayscale_fixed=config.channels == 1), data

    @classmethod
    def from_state(cls, state: dict[str, Any], **changes: Any) -> Self:
        config = merge_checkpoint_config(ResolvedConfig(**state["config"]), **changes)
        model = cls(config, state["is_grayscale_fixed"])
        model.tasks = state["tasks"]
        with isolate_torch_state(model.device):
            model.encoder = build_encoder(config, model.device, state["encoder"])
            model.networks = model.build_networks()
            model.networks.add_classes(len(model.classes))
            load_networks_state(model.networks, state, config)
        return model

    def get_state(self) -> dict[str, Any]:
        """The contents of model.pt: Python values, and copies of the tensors on the CPU."""
        state = get_networks_state(self.networks) | {
            "config": asdict(self.config),
            "tasks": self.tasks,
            "is_grayscale_fixed": self.is_grayscale_fixed,
            "encoder": self.encoder.get_state(),
        }
        return copy_to_device(state, "cpu")

    @property
    def classes(self) -> list[Label]:
        return list(dict.fromkeys(label for task in self.tasks for label in task))

    def get_class_index(self, label: Label) -> int:
        if label not in self.classes:
            similar = [known for known in self.classes if str(known) == str(label)]
            hint = f": it has {similar[0]!r}" if similar else ""
            raise ValueError(f"the model has not learned the label {label!r}{hint}")
        return self.classes.index(label)

    @cached_property
    def encoder(self) -> Encoder:
        with isolate_torch_state(self.device):
            return build_encoder(self.config, self.device)

    def build_reader(self) -> ImageReader:
        """A pretrained encoder takes large images, so it encodes them as they are read."""
        if self.config.encoder in BUILTIN_ENCODERS:
            return ImageReader(ImageTransform(self.config.size, bits=self.config.bits))
        transform = replace(self.encoder.transform, bits=self.config.bits)
        return ImageReader(transform, partial(self.encode, is_cropped=True))

    def build_networks(self) -> Networks:
        config, feature_dim = self.config, self.encoder.feature_dim
        if feature_dim:
            architecture = build_feature_architecture(config, feature_dim)
        else:
            architecture = build_dcgan_architecture(config)
        in_channels, classifier = feature_dim or config.channels, None
        build_backbone = BACKBONES["dcgan" if config.backbone == "resnet6" else config.backbone]
        discriminator = Discriminator(build_backbone(in_channels, config)).to(self.device)
        if config.method != "dgmw":
            classifier = Classifier(BACKBONES[config.backbone](in_channels, config)).to(self.device)
        return Networks(GrowingGenerator(architecture, self.device), discriminator, classifier)

    def learn(self, task: ImagesByClass, on_step: ProgressFn | None = None) -> None:
        """Train a copy of the networks, and keep it only if the whole task succeeds."""
        config, known_labels = self.config, self.classes
        validate_task(known_labels, task, config.min_class_size)
        resolve_backend(config.backend, self.device)
        if config.min_class_size > 1:
            task = {label: drop_duplicates(images) for label, images in task.items()}
        new_labels = sorted(task.keys() - set(known_labels))
        labels, encoder = known_labels + new_labels, self.encoder

        seed = np.random.SeedSequence([config.seed, len(self.tasks)]).generate_state(1)[0]
        with isolate_torch_state(self.device, int(seed)):
            groups = {
                index: subsample_images(task[label], config.class_images)
                for index, label in enumerate(labels)
                if label in task
            }
            networks = self.networks.copy_for_training() if self.tasks else self.build_networks()
            can_expand = self.tasks and config.channels == 1 and not self.is_grayscale_fixed
            if can_expand and any(map(has_color, task.values())):
                config = replace(config, channels=3)
                encoder = build_encoder(config, self.device)
                expand_to_rgb(networks, config)
            real_data = encoder.build_buffer(groups, config.mirror, calibrate=not self.tasks)
            del groups
            for progress, losses in train_networks(networks, real_data, labels, config):
                loss_values = validate_losses(losses)
                if on_step:
                    on_step(progress, loss_values)
        self.networks, self.config, self.encoder = networks, config, encoder
        self.tasks = [*self.tasks, new_labels if config.method == "joint" else sorted(task)]

    def encode(self, images: Images, is_cropped: bool = False) -> Any:
        """The encoder's output. The other methods accept it in place of the images."""
        with isolate_torch_state(self.device):
            return self.encoder.encode(images, self.config.mirror, is_cropped)

    def compute_probabilities(self, images: Images) -> dict[str, Tensor]:
        """Those of D', as "aux", and of C, as "classifier": (N, classes) each, on the CPU."""
        classifiers = {name: network.eval() for name, network in self.networks.classifiers.items()}
        with isolate_torch_state(self.device), full_precision(), torch.no_grad():
            results = {name: torch.empty(len(images), len(self.classes)) for name in classifiers}
            for start in range(0, len(images), PREDICTION_BATCH_SIZE):
                rows = slice(start, start + PREDICTION_BATCH_SIZE)
                views = self.encoder.get_views(
                    self.encoder.encode(images[rows], self.config.mirror)
                )
                for name, probabilities in compute_probabilities(classifiers, views).items():
                    results[name][rows] = probabilities
        return results

    def sample(self, label: Label, count: int, seed: int = 0) -> np.ndarray:
        index = self.get_class_index(label)
        if not self.config.has_generator:
            raise ValueError(f"method={self.config.method!r} has no generator")
        if self.encoder.feature_dim:
            raise ValueError(
                f"with encoder={self.config.encoder!r}, G generates features: to sample "
                'images, train with --encoder pixels, or Config(encoder="pixels")'
            )
        if count < 0:
            raise ValueError(f"n must be non-negative, got {count}")
        with isolate_torch_state(self.device):
            images = generate_images(self.networks.generator, index, count, int(seed))
        return images.squeeze(3).cpu().numpy()


def train_networks(
    networks: Networks, real_data: ClassBalancedBuffer, labels: list[Label], config: ResolvedConfig
) -> Iterator[tuple[float, Losses]]:
    """Run the paper's task or ours, and yield the fraction done and the losses after each step.

    The global labels of `real_data` index `labels`: the known classes, then the new ones.
    """
    generator = networks.generator
    if config.method != "tmn":
        config = replace(config, consolidation="none")
    generates_pixels = config.has_generator and config.encoder == "pixels"
    data = real_data
    if config.min_class_size > 1:
        if generates_pixels:
            data = sanitize_pixels(real_data, config.blend, config.latent)
        if overlap := find_overlap(generator, real_data, data, config):
            raise ValueError(
                f"the images of {labels[overlap[0]]!r} are mostly the same as images of "
                f"{labels[overlap[1]]!r} that the model learns separately, and the difference "
                "would reveal the others. Give only images that it has not learned or, if they are "
                "public, set blend to 1 (--blend 1)"
            )
    # A migrated model has no Fisher, so estimate one on G's samples before the weights change.
    has_importance = any(network.importance for network in networks.classifiers.values())
    if config.consolidation == "ewc" and generator.class_count > 1 and not has_importance:
        samples = tuned.select_strategy(networks, config).build_fisher_buffer()
        update_importance(networks.classifiers, {}, samples, 1, config)
        del samples
    networks.add_classes(len(labels) - networks.discriminator.class_count)
    # Over features, exemplars are the only real samples in S', so every class needs them at once.
    if config.exemplars and not generates_pixels:
        add_exemplars(networks, real_data, config.exemplars)

    image_count = len(real_data.samples) + generator.real_sample_count
    counts = tuned.compute_step_counts(config, len(labels), image_count)
    if generates_pixels and not config.has_additions:
        steps = paper.learn_task(networks, data, config)
    else:
        steps = tuned.learn_task(networks, data, counts, config)
    for index, losses in enumerate(steps, start=1):
        yield index / (counts.adversarial + counts.classifier), losses

    weights = [p for network in networks.classifiers.values() for p in network.parameters()]
    if not all(weight.isfinite().all() for weight in weights + generator.weights):
        raise FloatingPointError(f"a weight is NaN or infinite: try a smaller lr than {config.lr}")
    if config.exemplars and generates_pixels:
        add_exemplars(networks, real_data, config.exemplars)


def validate_losses(losses: Losses) -> dict[str, float]:
    """Return them as floats, with one synchronization of the device."""
    values = torch.stack([loss.float() for loss in losses.values()]).tolist()
    for name, value in zip(losses, values, strict=True):
        if not math.isfinite(value):
            raise FloatingPointError(
                f"the {name} loss is {value}, NaN or infinite: try a smaller lr"
            )
    return dict(zip(losses, values, strict=True))


def subsample_images(images: Images, max_count: int) -> Images:
    if len(images) <= max_count:
        return images
    return images[torch.randperm(len(images))[:max_count].numpy()]


def add_exemplars(networks: Networks, real_data: ClassBalancedBuffer, count: int) -> None:
    exemplars = dict(networks.replay_set.exemplars)
    for label, samples in real_data.get_groups():
        exemplars[label] = samples[torch.randperm(len(samples))[:count]]
    networks.replay_set = replace(networks.replay_set, exemplars=list(exemplars.items()))


@torch.no_grad()
def expand_to_rgb(networks: Networks, config: ResolvedConfig) -> None:
    """Give a grayscale model three channels. On gray images it predicts and generates as before."""
    for network in networks.classifiers.values():
        name, conv = next((k, m) for k, m in network.named_modules() if isinstance(m, nn.Conv2d))
        weight = conv.weight.repeat(1, 3, 1, 1) / 3  # the mean of the three channels
        conv.weight = nn.Parameter(weight.contiguous(memory_format=torch.channels_last))
        if (importance := network.importance.get(f"{name}.weight")) is not None:
            network.importance[f"{name}.weight"] = importance.repeat(1, 3, 1, 1)
    networks.generator.architecture = build_dcgan_architecture(config)
    for task in networks.generator.tasks:
        output = task.task_layers.output
        output.weight = nn.Parameter(output.weight.repeat(3, 1, 1, 1))
        output.bias = nn.Parameter(output.bias.repeat(3))
    exemplars = [(label, x.repeat(1, 1, 1, 3)) for label, x in networks.replay_set.exemplars]
    networks.replay_set = ReplaySet(exemplars=exemplars)
