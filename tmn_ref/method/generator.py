"""The generator G, the paper's hippocampus (eq. 7 to 9).

All tasks share G's weights w, and each task uses them through its own mask m = σ(s·e). The mask
embedding e is trained, and starts at 0. The scale s rises during the task, until m is nearly
binary. Then m is rounded and stored, and the weights under it are frozen. So a finished task always
generates the same samples, and G must grow to have free weights for the next one.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..config import ResolvedConfig
from ..layers import upsample_with_conv_transpose
lazy from ..optim import MaskedAdam

LABEL_EMBEDDING_DIM = 8
MAX_MASK_SCALE = 400.0  # a few Adam steps on e then take a mask from 0 to 1
MIN_MASK_LOGIT = -20.0  # a smaller s·e would produce denormal numbers, which are slow
FREE_WEIGHT_INIT_STD = 0.05
GROWTH_CHANNEL_COUNT = 8  # a layer grows in multiples of one SIMD vector
BATCH_NORM_SAMPLE_COUNT = 1024
# Not in the paper: a task uses only a layer's newest channels, up to this multiple of its initial
# width. That bounds the cost of a step.
MAX_ACTIVE_WIDTH_RATIO = 6
GAN_BETAS = (0.5, 0.99)  # adversarial training needs little momentum

ChannelRanges = list[tuple[int, int]]  # (start, stop) in G's input, then in each layer's output


class Prior(Protocol):
    """The distribution of z, given a task's labels."""

    def sample(self, labels: Tensor, rng: torch.Generator | None = None) -> Tensor: ...

    def compute_means(self, labels: Tensor) -> Tensor:
        """The mean of z for each label. Only code outside the paper's method needs it."""


@dataclass(frozen=True)
class StandardNormal:
    """The paper's prior: N(0, I) for every class."""

    latent_dim: int

    def sample(self, labels: Tensor, rng: torch.Generator | None = None) -> Tensor:
        return torch.randn(len(labels), self.latent_dim, generator=rng, device=labels.device)

    def compute_means(self, labels: Tensor) -> Tensor:
        return torch.zeros(len(labels), self.latent_dim, device=labels.device)


class TaskSpecificLayers(nn.Module):
    """The few weights that no other task shares: label embeddings, normalization and output.

    They are as in DGMw, whose generator the paper uses. If they were shared, a new task would
    change the samples of the old ones.
    """

    def __init__(self, class_count: int, widths: list[int], image_channels: int) -> None:
        super().__init__()
        self.label_embedding = nn.Embedding(class_count, LABEL_EMBEDDING_DIM)
        # With momentum 1, one batch sets the running statistics: see `finalize_task`.
        self.norms = nn.ModuleList(nn.BatchNorm2d(width, momentum=1.0) for width in widths)
        # Four pixels at each position, for `pixel_shuffle`. Initializing them alike avoids
        # checkerboard artifacts, and small weights make the first images nearly uniform.
        self.output = nn.Conv2d(widths[-1], 4 * image_channels, 3, padding=1)
        weight = torch.randn(image_channels, widths[-1], 3, 3) / (9 * widths[-1])
        self.output.weight = nn.Parameter(weight.repeat_interleave(4, 0))
        self.output.bias = nn.Parameter(torch.zeros(4 * image_channels))

    def forward(self, features: Tensor, local_labels: Tensor) -> Tensor:
        """Images (N, channels, size, size) in [−1, 1]. This head needs no labels."""
        return F.pixel_shuffle(self.output(features), 2).float().tanh()


@dataclass(frozen=True)
class GeneratorArchitecture:
    initial_widths: tuple[int, ...]  # the channels of G's input, then of each shared layer
    output_sizes: tuple[int, ...]  # the height and width of each shared layer's output
    max_active_width_ratio: float
    build_task_layers: Callable[[int, list[int]], nn.Module]  # from a class count and the widths

    @property
    def max_active_widths(self) -> list[int]:
        return [int(self.max_active_width_ratio * width) for width in self.initial_widths]


def build_dcgan_architecture(config: ResolvedConfig) -> GeneratorArchitecture:
    """z → 4×4 → 8×8 → … → half the image size, by transposed convolutions."""
    output_sizes = {28: (4, 7, 14), 32: (4, 8, 16), 64: (4, 8, 16, 32)}[config.size]
    widths = [factor * config.generator_width for factor in (4, 2, 1, 1)[: len(output_sizes)]]
    return GeneratorArchitecture(
        initial_widths=(config.latent + LABEL_EMBEDDING_DIM, *widths),
        output_sizes=output_sizes,
        max_active_width_ratio=MAX_ACTIVE_WIDTH_RATIO,
        build_task_layers=partial(TaskSpecificLayers, image_channels=config.channels),
    )


class TaskGenerator(nn.Module):
    """G(z, c) for one task. c is a local label, from 0; `global_labels[c]` is that of D' and C."""

    def __init__(
        self,
        weights: list[Tensor],
        task_layers: Any,
        prior: Prior,
        global_labels: Tensor,
        output_sizes: tuple[int, ...],
    ) -> None:
        super().__init__()
        self.weights = nn.ParameterList(  # w: (in_channels, out_channels, 4, 4) for each layer
            [weight.clone(memory_format=torch.channels_last) for weight in weights]
        )
        # e needs no gradient: `MaskedAdam` derives ∂L/∂e from ∂L/∂w, and updates it in place.
        self.mask_embeddings = [torch.zeros_like(weight) for weight in self.weights]
        self.mask_scale = weights[0].new_ones(())  # s
        self.task_layers = task_layers
        self.prior = prior
        self.global_labels = global_labels
        self.output_sizes = output_sizes

    def forward_features(self, z: Tensor, local_labels: Tensor) -> Tensor:
        """The output of the last shared layer."""
        x = torch.cat([z, self.task_layers.label_embedding(local_labels)], 1)[:, :, None, None]
        for index, size in enumerate(self.output_sizes):
            mask_logits = self.mask_scale * self.mask_embeddings[index]
            x = upsample_with_conv_transpose(
                x, self.weights[index] * mask_logits.clamp(min=MIN_MASK_LOGIT).sigmoid()
            )
            x = x[:, :, :size, :size]  # for images of size 28, it crops 8 to 7
            x = x.contiguous(memory_format=torch.channels_last)
            x = self.task_layers.norms[index](x).relu_()
        return x

    def forward(self, z: Tensor, local_labels: Tensor) -> Tensor:
        return self.task_layers(self.forward_features(z, local_labels), local_labels)

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """Samples of random classes of the task, and their global labels."""
        device = self.global_labels.device
        local_labels = torch.randint(len(self.global_labels), (count,), device=device)
        return self(self.prior.sample(local_labels), local_labels), self.global_labels[local_labels]


def generator_loss(
    scores: Tensor, aux_logits: Tensor, labels: Tensor, label_weight: float
) -> Tensor:
    """Eq. 8 without R_M: score high under D, and be classified correctly by D'."""
    return -scores.mean() + label_weight * F.cross_entropy(aux_logits, labels)


def build_generator_optimizer(
    G: TaskGenerator, frozen_masks: list[Tensor], lr: Tensor, config: ResolvedConfig
) -> MaskedAdam:
    """Adam with eq. 7 and 9 inside its step. `frozen_masks` is m<t.

    Eq. 7    w ← w − (1 − m<t)·Adam(∂L/∂w)
             A task may use a frozen weight, but not change it. The paper has m≤t, which would
             also freeze the weights that the current task selects.
    Eq. 9    R_M = Σ m·(1 − m<t) / Σ (1 − m<t) is added to eq. 8, times `config.sparsity`.
             It penalizes each free weight that the task uses, and no frozen one.
    """
    names = [f"weights.{index}" for index in range(len(G.weights))]
    return MaskedAdam(
        G.named_parameters(),
        lr=lr,
        betas=GAN_BETAS,
        embeddings=dict(zip(names, G.mask_embeddings, strict=True)),
        scale=G.mask_scale,
        frozen=dict(zip(names, frozen_masks, strict=True)),
        sparsity=config.sparsity,
        backend=config.backend,
    )


def compute_mask_scales(step_count: int) -> Tensor:
    """s at each step. It rises over the first half, so the second trains nearly binary masks."""
    return MAX_MASK_SCALE ** (2 * torch.arange(step_count) / step_count).clamp(max=1)


@dataclass(frozen=True)
class FinishedTask:
    """What a task needs, beside the shared weights, to generate its classes."""

    channel_ranges: ChannelRanges  # later growth lies outside them
    packed_masks: list[Tensor]  # m_t for each layer within those ranges, eight flags to a byte
    task_layers: Any
    prior: Prior
    sample_counts: dict[int, int]  # the number of real samples of each global label


class GrowingGenerator:
    """G across all tasks: the shared weights, and each finished task's masks.

    A task calls `grow`, trains the result of `create_task_generator`, and calls `finalize_task`.
    From then on, `build_replay_generator` replays it.
    """

    def __init__(self, architecture: GeneratorArchitecture, device: torch.device) -> None:
        self.architecture = architecture
        self.device = device
        kernel_size = architecture.output_sizes[0]  # the first layer expands one pixel to it
        self.weights = [
            torch.zeros(0, 0, kernel_size, kernel_size, device=device)
            for _ in architecture.output_sizes
        ]
        self.tasks: list[FinishedTask] = []

    @property
    def class_count(self) -> int:
        return len({label for task in self.tasks for label in task.sample_counts})

    @property
    def real_sample_count(self) -> int:
        return sum(sum(task.sample_counts.values()) for task in self.tasks)

    def grow(self) -> list[Tensor]:
        """Widen each layer until the next task has as many free weights as the first one had.

        All free weights are initialized again. Returns m<t over the next task's channel ranges.
        """
        initial_widths = self.architecture.initial_widths
        max_widths = self.architecture.max_active_widths
        frozen_masks, in_channels = self.get_frozen_masks(), initial_widths[0]
        for index, old_mask in enumerate(frozen_masks):
            initial_shape = *initial_widths[index : index + 2], *old_mask.shape[2:]
            out_channels = max(old_mask.shape[1], initial_shape[1])
            while True:  # the previous layer's new outputs have already added free weights
                is_frozen = pad_channels(old_mask, in_channels, out_channels)
                is_frozen_in_range = is_frozen[-max_widths[index] :, -max_widths[index + 1] :]
                if self.has_free_capacity(is_frozen_in_range, math.prod(initial_shape)):
                    break
                out_channels += GROWTH_CHANNEL_COUNT
            old_weight = pad_channels(self.weights[index], in_channels, out_channels)
            new_weight = FREE_WEIGHT_INIT_STD * torch.randn(is_frozen.shape, device=self.device)
            self.weights[index] = torch.where(is_frozen, old_weight, new_weight)
            frozen_masks[index], in_channels = is_frozen, out_channels
        return slice_layers(frozen_masks, self.get_active_ranges())

    def has_free_capacity(self, is_frozen: Tensor, required_count: int) -> bool:
        return int((~is_frozen).sum()) >= required_count

    def get_frozen_masks(self) -> list[Tensor]:
        """Eq. 7's m<t for each layer: the union of the finished tasks' masks."""
        unions = [torch.zeros_like(weight, dtype=torch.bool) for weight in self.weights]
        for task in self.tasks:
            views = slice_layers(unions, task.channel_ranges)
            for union, mask in zip(views, self.unpack_masks(task), strict=True):
                union |= mask
        return unions

    def get_active_ranges(self) -> ChannelRanges:
        """The newest channels of each layer, which the current task uses."""
        widths = [self.weights[0].shape[0], *(weight.shape[1] for weight in self.weights)]
        pairs = zip(widths, self.architecture.max_active_widths, strict=True)
        return [(max(0, width - max_width), width) for width, max_width in pairs]

    def create_task_generator(self, global_labels: Tensor, prior: Prior) -> TaskGenerator:
        """G for a new task, with a copy of the shared weights in its channel ranges."""
        labels, known_count = global_labels.tolist(), self.class_count
        if labels != sorted(set(labels)) or max(labels) >= len({*range(known_count), *labels}):
            raise ValueError(
                f"a task's labels must be distinct and ascending, and new ones consecutive from "
                f"{known_count}, got {labels}"
            )
        weights = slice_layers(self.weights, self.get_active_ranges())
        widths = [weight.shape[1] for weight in weights]
        layers = self.architecture.build_task_layers(len(global_labels), widths).to(self.device)
        return TaskGenerator(weights, layers, prior, global_labels, self.architecture.output_sizes)

    @torch.no_grad()
    def finalize_task(self, G: TaskGenerator, sample_counts: Tensor) -> None:
        """Copy the trained weights back, and store the masks, rounded to 0 or 1."""
        ranges = self.get_active_ranges()
        for shared, trained in zip(slice_layers(self.weights, ranges), G.weights, strict=True):
            shared.copy_(trained)
        masks = [torch.from_numpy(np.packbits((e > 0).cpu().numpy())) for e in G.mask_embeddings]
        counts = dict(zip(G.global_labels.tolist(), sample_counts.tolist(), strict=True))
        task = FinishedTask(ranges, masks, G.task_layers, G.prior, counts)
        self.build_replay_generator(task).sample(BATCH_NORM_SAMPLE_COUNT)  # sets running statistics
        task.task_layers.eval()
        self.tasks.append(task)

    def build_replay_generator(self, task: FinishedTask) -> TaskGenerator:
        """G as a finished task left it, with its binary masks multiplied into the weights."""
        views = slice_layers(self.weights, task.channel_ranges)
        weights = [view * mask for view, mask in zip(views, self.unpack_masks(task), strict=True)]
        labels = torch.tensor(list(task.sample_counts), device=self.device)
        sizes = self.architecture.output_sizes
        G = TaskGenerator(weights, task.task_layers, task.prior, labels, sizes)
        for embedding in G.mask_embeddings:
            embedding.fill_(torch.inf)  # σ(s·e) is then 1
        return G

    def unpack_masks(self, task: FinishedTask) -> list[Tensor]:
        """m_t for each layer."""
        masks, views = [], slice_layers(self.weights, task.channel_ranges)
        for packed, weight in zip(task.packed_masks, views, strict=True):
            flags = np.unpackbits(packed.cpu().numpy(), count=weight.numel())
            masks.append(torch.from_numpy(flags).view(weight.shape).to(self.device, torch.bool))
        return masks


def slice_layers(layers: list[Tensor], channel_ranges: ChannelRanges) -> list[Tensor]:
    """A view of each layer's input and output channels within the ranges."""
    return [
        layer[slice(*in_range), slice(*out_range)]
        for layer, (in_range, out_range) in zip(layers, pairwise(channel_ranges), strict=True)
    ]


def pad_channels(layer: Tensor, in_channels: int, out_channels: int) -> Tensor:
    padding = 0, out_channels - layer.shape[1], 0, in_channels - layer.shape[0]
    return F.pad(layer, (0, 0, 0, 0, *padding))
