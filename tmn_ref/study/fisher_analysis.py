"""The paper's two studies of the Fisher, Tables 3 and 4. Neither changes the model."""

import copy
from collections import OrderedDict

import torch.nn.functional as F
from torch import Tensor, nn

from ..data.inputs import ImagesByClass
from ..fisher import fisher_diagonal
from ..method.backbones import BACKBONES
from ..method.classifier import Classifier
from ..method.replay import ClassBalancedBuffer, generate_images
from ..model import Model
from ..optim import ConsolidatedAdam, compute_linear_decay
from ..runtime import isolate_torch_state
from ..tuned.augmentation import augment_images

LayerStatistics = dict[str, dict[str, float]]  # by parameter name, then by column
Fisher = dict[str, Tensor]
STRENGTHS = (0, 10, 100, 1000)


def compare_real_and_generated(model: Model, train: ImagesByClass) -> LayerStatistics:
    """Table 3. A new C trains on the real images, then on generated ones under each λ_C.

    The result is the cosine between its Fisher on the real ones before, and on the generated after.
    """
    config = model.config
    if config.encoder != "pixels":
        raise ValueError(
            f"table3 compares images, so it needs --encoder pixels, got {config.encoder}"
        )

    def train_classifier(
        network: Classifier, data: ClassBalancedBuffer, fisher: Fisher, strength: float
    ) -> Fisher:
        optimizer = ConsolidatedAdam(
            network.named_parameters(), betas=(0.9, 0.99), strength=strength, backend=config.backend
        )
        optimizer.consolidate(fisher)
        for factor in compute_linear_decay(config.steps, config.decay).tolist():
            optimizer.param_groups[0]["lr"] = factor * config.lr
            images, labels = data.sample(config.batch)
            optimizer.minimise(F.cross_entropy(network(augment_images(images, config)), labels))
        images, labels = data.sample(config.fisher_samples)
        return select_backbone(fisher_diagonal(network, images, labels, backend=config.backend))

    with isolate_torch_state(model.device, config.seed):
        real, generator = build_real_buffer(model, train), model.networks.generator
        counts = enumerate(real.group_sizes.tolist())
        generated = ClassBalancedBuffer(
            [(i, generate_images(generator, i, n, i)) for i, n in counts]
        )
        network = Classifier(BACKBONES[config.backbone](config.channels, config)).to(model.device)
        network.head.add_outputs(len(model.classes))
        before = train_classifier(network, real, {}, 0)
        after = {
            s: train_classifier(copy.deepcopy(network), generated, before, s) for s in STRENGTHS
        }
    return {
        name: {f"λ_C = {s}": compute_cosine(before[name], after[s][name]) for s in STRENGTHS}
        for name in before
        if name.endswith("weight")
    }


def compare_critic_and_aux(model: Model, train: ImagesByClass) -> LayerStatistics:
    """Table 4. In their backbone: the Fisher of D's score against that of D''s cross-entropy."""
    aux, backend = model.networks.discriminator, model.config.backend
    critic = nn.Sequential(OrderedDict(backbone=aux.backbone, critic=aux.critic))
    with isolate_torch_state(model.device, model.config.seed):
        images, labels = build_real_buffer(model, train).sample(model.config.fisher_samples)
        aux_fisher = select_backbone(fisher_diagonal(aux, images, labels, backend=backend))
        critic_fisher = fisher_diagonal(
            critic, images, labels, lambda s, _: s[:, 0], backend=backend
        )
    pairs = {k: (a, critic_fisher[k]) for k, a in aux_fisher.items() if k.endswith("weight")}
    return {
        name: {
            "cosine": compute_cosine(a, b),
            "correlation": compute_cosine(a - a.mean(), b - b.mean()),
        }
        for name, (a, b) in pairs.items()
    }


def build_real_buffer(model: Model, train: ImagesByClass) -> ClassBalancedBuffer:
    groups = {index: train[name] for index, name in enumerate(model.classes)}
    return model.encoder.build_buffer(groups, model.config.mirror)


def select_backbone(fisher: Fisher) -> Fisher:
    return {name: value for name, value in fisher.items() if name.startswith("backbone.")}


def compute_cosine(a: Tensor, b: Tensor) -> float:
    return float(F.cosine_similarity(a.flatten().double(), b.flatten().double(), 0, eps=1e-100))
