"""Replaying features: G generates a frozen encoder's vectors, and D, D' and C train on those.

Only `fit_feature_statistics` reads real vectors. All training sees samples from its statistics.
"""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..config import ResolvedConfig
from ..method.generator import (
    LABEL_EMBEDDING_DIM,
    GeneratorArchitecture,
    GrowingGenerator,
    TaskGenerator,
)
from ..method.replay import ClassBalancedBuffer, LabeledSamples, assign_samples_to_tasks
from ..privacy import CHUNK_SIZE, compute_class_means, fit_principal_components
from .prior import GaussianMixture, fit_mixture

MAX_ACTIVE_WIDTH_RATIO = 1.2  # a task stores a row of its output layer for each active unit
HIDDEN_BIAS = 3.0  # each unit's ReLU is then nearly linear, and loses little of z
RIDGE_PENALTY = 1e-3
SURROGATE_COUNT = 2048  # per task: several times G's width, for its least-squares fit
MIN_SURROGATES_PER_CLASS = 8
CPU_GENERATION_BATCH_SIZE = 128  # larger batches would cause page faults
NOISE_WINDOW_COUNT = 2**20
NOISE_ROW_STRIDE = 37  # not 1, since neighboring features are correlated


def build_feature_architecture(config: ResolvedConfig, feature_dim: int) -> GeneratorArchitecture:
    """G with one shared, masked, growing layer."""
    return GeneratorArchitecture(
        initial_widths=(config.latent + LABEL_EMBEDDING_DIM, config.generator_width),
        output_sizes=(1,),
        max_active_width_ratio=MAX_ACTIVE_WIDTH_RATIO,
        build_task_layers=partial(FeatureTaskLayers, feature_dim=feature_dim),
    )


class FeatureTaskLayers(nn.Module):
    """Task-specific layers with a linear output, and the size of G's residual in each feature."""

    residual_std: Tensor

    def __init__(self, class_count: int, widths: list[int], feature_dim: int) -> None:
        super().__init__()
        self.label_embedding = nn.Embedding(class_count, LABEL_EMBEDDING_DIM)
        norm = nn.BatchNorm2d(widths[0], momentum=1.0)
        nn.init.constant_(norm.bias, HIDDEN_BIAS)
        self.norms = nn.ModuleList([norm])
        self.output = nn.Parameter(torch.zeros(widths[0], feature_dim))
        self.class_means = nn.Parameter(torch.zeros(class_count, feature_dim))
        self.register_buffer("residual_std", torch.zeros(feature_dim))

    def forward(self, hidden: Tensor, local_labels: Tensor) -> Tensor:
        """Vectors (N, feature_dim)."""
        means = F.embedding(local_labels, self.class_means)
        return torch.addmm(means, hidden.flatten(1) - HIDDEN_BIAS, self.output).float()


@dataclass(frozen=True)
class FeatureStatistics:
    """A vector of class c is means[c] + z @ directions + residual_std · noise, z from `prior`."""

    means: Tensor  # (classes, features)
    directions: Tensor  # (latent, features)
    residual_std: Tensor  # (features,)
    prior: GaussianMixture

    def sample_surrogates(self, global_labels: Tensor) -> tuple[ClassBalancedBuffer, Tensor]:
        """Synthetic vectors, as many for each class, and the z of each."""
        count = max(MIN_SURROGATES_PER_CLASS, SURROGATE_COUNT // len(global_labels))
        labels = torch.arange(len(self.means), device=self.means.device).repeat_interleave(count)
        codes = self.prior.sample(labels)
        vectors = torch.addmm(self.means[labels], codes, self.directions)
        vectors.addcmul_(torch.randn_like(vectors), self.residual_std)
        groups = zip(global_labels.tolist(), vectors.half().split(count), strict=True)
        return ClassBalancedBuffer(list(groups), Tensor.float), codes


def fit_feature_statistics(real: ClassBalancedBuffer, config: ResolvedConfig) -> FeatureStatistics:
    vectors, view_count = real.samples, 1 + config.mirror
    labels = torch.repeat_interleave(real.group_sizes)
    means = compute_class_means(vectors, labels, torch.ones_like(labels))
    components = fit_principal_components(vectors, labels, config.latent, view_count)
    padding = config.latent - len(components.basis)
    basis = F.pad(components.basis, (0, 0, 0, padding))
    codes = F.pad(components.codes, (0, padding))

    # Each dimension of z gets about unit variance, so that weak directions pass through G too.
    inlier_codes, inlier_labels = codes[components.is_inlier], labels[components.is_inlier]
    variances = inlier_codes.square().sum(0) / max(1, len(inlier_codes))
    code_std = (variances + 0.01 * variances.mean()).sqrt().clamp(min=1e-3)
    codes_by_class = inlier_codes.split(inlier_labels.bincount(minlength=len(means)).tolist())
    scale = code_std.square().mean().sqrt()
    prior = fit_mixture(
        [class_codes / scale for class_codes in codes_by_class],
        max(1, config.modes),
        config.shrinkage,
        config.rarity,
        scales=scale / code_std * (variances > 0),
    )

    # Every residual is normalized, so each vector has the same weight in the per-feature variance.
    unit_squares, squared_norms = torch.zeros_like(means[0]), []
    chunks = zip(vectors.split(CHUNK_SIZE), labels.split(CHUNK_SIZE), strict=True)
    for chunk, chunk_labels in chunks:
        residuals = chunk - means[chunk_labels]
        residuals -= residuals @ components.basis.T @ components.basis
        unit_squares += F.normalize(residuals).square().sum(0)
        squared_norms.append(residuals.square().sum(1))
    residual_std = (unit_squares / len(vectors) * torch.cat(squared_norms).mean()).sqrt()
    # On unseen images the residual is larger, by the factor of generalized cross-validation.
    residual_std /= 1 - len(components.basis) / len(vectors)
    return FeatureStatistics(means, code_std[:, None] * basis, residual_std, prior)


@torch.no_grad()
def solve_output_layer(G: TaskGenerator, statistics: FeatureStatistics, codes: Tensor) -> None:
    """Set the output layer with which G reproduces `statistics`, by least squares.

    `codes` has the same number of samples of z for each class. Adam would take thousands of steps.
    """
    layers, classes = G.task_layers, torch.arange(len(statistics.means), device=codes.device)
    labels = classes.repeat_interleave(len(codes) // len(classes))
    mean_codes = statistics.prior.compute_means(classes)
    mean_hidden = G.forward_features(mean_codes, classes).flatten(1) - HIDDEN_BIAS
    hidden = G.forward_features(codes, labels).flatten(1) - HIDDEN_BIAS
    hidden, targets = (hidden - mean_hidden[labels]).double(), (codes - mean_codes[labels]).double()
    gram = hidden.T @ hidden
    gram.diagonal().add_(RIDGE_PENALTY * len(hidden))
    decoder = torch.linalg.solve(gram, hidden.T @ targets)  # from the hidden units back to z
    layers.output.copy_((decoder.float() @ statistics.directions).half())  # as it is saved
    layers.class_means.copy_(statistics.means - mean_hidden @ layers.output)
    decoding_variance = (targets - hidden @ decoder).square().mean(0).float()
    variance = statistics.residual_std.square() + decoding_variance @ statistics.directions.square()
    layers.residual_std.copy_(variance.sqrt())


class GeneratedFeatureBuffer(ClassBalancedBuffer):
    """About `size` generated vectors over all of G's classes, followed by `real_groups`.

    Vectors are large, so few are kept. Each is used about once before `regenerate` replaces it.
    """

    def __init__(
        self,
        generator: GrowingGenerator,
        real_groups: list[LabeledSamples],
        feature_dim: int,
        size: int,
        noise_scale: float,
    ) -> None:
        labels, device = range(generator.class_count), generator.device
        self.class_size = max(1, size // max(1, len(labels)))
        self.generated_count = len(labels) * self.class_size
        empty = torch.empty(self.class_size, feature_dim, dtype=torch.float16, device=device)
        super().__init__([(label, empty) for label in labels] + real_groups, Tensor.float)
        self.used_counts = torch.zeros_like(self.group_labels.bincount())  # generated, by label

        assignments = [assign_samples_to_tasks(generator, i, self.class_size) for i in labels]
        task_indices = torch.cat([torch.zeros(0), *assignments]).to(device)
        self.sources = []  # each task's G, the rows that it fills, and their local labels
        for index, task in enumerate(generator.tasks):
            G, rows = (
                generator.build_replay_generator(task),
                (task_indices == index).nonzero()[:, 0],
            )
            local_labels = torch.searchsorted(G.global_labels, rows // self.class_size)
            self.sources.append((G, rows, local_labels))

        self.batch_size = (
            CPU_GENERATION_BATCH_SIZE if empty.is_cpu else max(1, self.generated_count)
        )
        # Overlapping windows of one random sequence. New noise for each batch costs 9% of a step.
        window_size = feature_dim + NOISE_ROW_STRIDE * (self.batch_size - 1)
        sequence = noise_scale * torch.randn(NOISE_WINDOW_COUNT + window_size, device=device)
        self.noise = sequence.unfold(0, window_size, 1).unfold(1, feature_dim, NOISE_ROW_STRIDE)
        self.regenerate()

    def sample_indices(self, count: int) -> tuple[Tensor, Tensor]:
        """A class's generated vectors are taken in order, which samples without replacement."""
        indices, labels = super().sample_indices(count)
        is_generated = indices < self.generated_count
        ranks = ((labels[:, None] == labels) & is_generated).tril(-1).sum(1)  # within the class
        offsets = (self.used_counts[labels] + ranks) % self.class_size
        self.used_counts.index_add_(0, labels, is_generated.long())
        return torch.where(is_generated, labels * self.class_size + offsets, indices), labels

    @torch.no_grad()
    def regenerate(self) -> None:
        """Replace every generated vector in place, with noise in proportion to G's residual.

        G's vectors lie in a subspace. Without the noise, a classifier would learn that instead.
        """
        for G, all_rows, all_labels in self.sources:
            columns = all_rows, G.prior.sample(all_labels), all_labels
            for rows, z, labels in zip(*(t.split(self.batch_size) for t in columns), strict=True):
                noise = self.noise[int(torch.randint(NOISE_WINDOW_COUNT, ())), : len(rows)]
                vectors = G(z, labels).addcmul_(noise, G.task_layers.residual_std)
                self.samples.index_copy_(0, rows, vectors.half())
