"""A latent code for each real image, and the prior that replaces those codes after the task.

In the paper z is N(0, I), and only D and D' train G. Here a real image's z is its principal
components, so that G can also train on reconstructing it. A mixture of Gaussians is fitted to those
codes. Neither the codes nor their basis is stored.
"""

from dataclasses import dataclass
from itertools import compress

import torch
import torch.nn.functional as F
from torch import Tensor

from ..privacy import MAX_SVD_SAMPLES, fit_principal_components

MEAN_CLUSTER_SIZE = 40  # a small cluster is nearer to a Gaussian than a large one
MIN_SAMPLES_FOR_MIXTURE = 200  # with fewer, several Gaussians would generate near copies
MIN_CLUSTER_SIZE = 15  # an outlier alone in a cluster would be stored as its mean
WEIGHT_FACTOR_RANGE = 0.25, 8.0  # of `rarity`'s factor, so that no cluster vanishes or dominates


@dataclass(frozen=True)
class GaussianMixture:
    """A prior over z, with some components for each class of one task."""

    weights: Tensor  # (classes, components), not normalized
    means: Tensor  # (components, latent)
    scale_tril: Tensor  # (components, latent, latent): Cholesky factors of the covariances

    def sample(self, labels: Tensor, rng: torch.Generator | None = None) -> Tensor:
        mixture_weights = self.weights[labels]
        scores = mixture_weights / torch.empty_like(mixture_weights).exponential_(generator=rng)
        components = scores.argmax(1)  # categorical sampling that a CUDA graph can capture
        z = self.means[components]
        noise = torch.empty_like(z).normal_(generator=rng)
        if not labels.is_cpu or len(labels) * self.scale_tril[0].numel() < 2**20:
            return z + (self.scale_tril[components] @ noise[:, :, None])[:, :, 0]
        for component in components.unique().tolist():  # gathering a factor for each z is slow
            rows = (components == component).nonzero()[:, 0]
            z.index_add_(0, rows, (noise[rows] @ self.scale_tril[component].T).to(z))
        return z

    def compute_means(self, labels: Tensor) -> Tensor:
        return (F.normalize(self.weights, p=1) @ self.means)[labels]


def compute_principal_codes(images: Tensor, latent_dim: int, direction_count: int) -> Tensor:
    """(N, latent_dim), of mean square 1: coordinates along the principal directions, then zeros."""
    pixels = images.flatten(1)
    subset = pixels[torch.randperm(len(pixels))[:MAX_SVD_SAMPLES]].float()
    mean, rank = subset.mean(0), min(direction_count + 8, *subset.shape)
    basis = torch.svd_lowrank(subset.sub_(mean), rank, niter=2)[2][:, :direction_count]
    codes = torch.cat([(chunk - mean) @ basis for chunk in pixels.split(256)])
    codes = F.pad(codes, (0, latent_dim - codes.shape[1]))
    return codes / codes.square().mean().sqrt().clamp(min=1e-3)


def fit_mixture(
    codes_by_class: list[Tensor],
    max_components: int,
    shrinkage: float,
    rarity: float,
    scales: Tensor | float = 1.0,
) -> GaussianMixture:
    """The distribution of code × `scales`: a Gaussian for each k-means cluster of each class.

    A class without codes gets the pooled covariance.
    """
    weights, clusters = [], []
    for codes in codes_by_class:
        count = min(max_components, len(codes) // MEAN_CLUSTER_SIZE)
        count = count if len(codes) >= MIN_SAMPLES_FOR_MIXTURE else 1
        members = (
            cluster_k_means(codes, count) if len(codes) else [codes.new_zeros(1, codes.shape[1])]
        )
        weights.append(compute_mixture_weights(members, rarity))
        clusters += members
    means = torch.stack([cluster.mean(0) for cluster in clusters])
    deviations = [cluster - mean for cluster, mean in zip(clusters, means, strict=True)]
    # The whole scatter matrix of a small cluster would have each of its codes in its span. So only
    # its principal components are kept, and its residual takes the shape of all residuals.
    projections = [project_onto_components(cluster) for cluster in deviations]
    all_deviations, all_projections = torch.cat(deviations).double(), torch.cat(projections)
    total_scatter = all_deviations.T @ all_deviations
    residual_scatter = total_scatter - all_projections.T @ all_projections
    pooled = total_scatter / len(all_deviations)
    factors = []
    for cluster, projected in zip(deviations, projections, strict=True):
        fraction = (cluster.square().sum() - projected.square().sum()) / residual_scatter.trace()
        scatter = projected.T @ projected + fraction.nan_to_num().clamp(0, 1) * residual_scatter
        covariance = (scatter + shrinkage * pooled) / (len(cluster) + shrinkage)
        covariance.diagonal().add_(1e-4)  # the codes need not span the space
        factors.append((torch.linalg.cholesky(covariance).T * scales).T.half())  # as it is saved
    return GaussianMixture(torch.block_diag(*weights), means * scales, torch.stack(factors).float())


def project_onto_components(deviations: Tensor) -> Tensor:
    """The inliers of one cluster, projected onto its principal directions, in float64."""
    labels = deviations.new_zeros(len(deviations), dtype=torch.long)
    components = fit_principal_components(deviations, labels, deviations.shape[1])
    return (components.codes[components.is_inlier] @ components.basis).double()


def compute_mixture_weights(clusters: list[Tensor], rarity: float) -> Tensor:
    """Oversample clusters of high variance: they hold the rare styles, which get misclassified."""
    counts = clusters[0].new_tensor([len(cluster) for cluster in clusters])
    variances = torch.stack([cluster.var(0, correction=0).sum() for cluster in clusters]) + 1e-9
    return counts * (variances / variances.mean()).pow(rarity).clamp(*WEIGHT_FACTOR_RANGE)


def cluster_k_means(codes: Tensor, cluster_count: int) -> list[Tensor]:
    """The members of each cluster. Those under `MIN_CLUSTER_SIZE` are dissolved."""
    centers = codes[torch.randperm(len(codes))[:cluster_count]]
    for _ in range(15):
        nearest = torch.addmm(centers.square().sum(1), codes, centers.T, alpha=-2).min(1).indices
        sizes = nearest.bincount(minlength=len(centers))
        is_kept = sizes >= sizes.max().clamp(max=MIN_CLUSTER_SIZE)
        centers = (torch.zeros_like(centers).index_add_(0, nearest, codes) / sizes[:, None])[
            is_kept
        ]
    clusters = codes[nearest.argsort(stable=True)].split(sizes.tolist())
    return list(compress(clusters, is_kept.tolist()))
