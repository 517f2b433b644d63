"""Limits on what one image contributes to a saved model. `docs/privacy.md` has the argument.

They are statistics that no single sample can dominate, the pixels that training may see, and a
check that a set of images does not repeat a learned one.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .config import ResolvedConfig
from .method.generator import GrowingGenerator
from .method.replay import ClassBalancedBuffer

MIN_UNBLENDED_IMAGES = 100  # from this class size, G does not memorize a typical image
MIN_IMAGES_FOR_DIRECTION = 9
IMAGES_PER_DIRECTION = 4  # so the mean leverage is at most 1/4
GROUP_SIZE = 3  # images, such as several shots of one scene
MAX_GROUP_FRACTION = 0.75
WINSORIZING_MARGIN = 0.25  # of the range of the other images
MAX_SVD_SAMPLES = 6000
CHUNK_SIZE = 256
MIN_DISTANCE_RATIO = 0.4  # disjoint sets of one class give about 1, and identical sets 0
MIN_COMBINATION_RATIO = 0.25  # lower, since there are many more combinations than sets
SAFE_DIFFERENCE = 100  # images in only one of two sets. Their sum reveals none of them.
MAX_BASIS_SIZE = 64
MAX_COMBINED_SETS = 10
PIXEL_SAMPLE_COUNT = 256


@dataclass(frozen=True)
class PrincipalComponents:
    """A PCA of the inliers: the samples that dominate none of its directions."""

    basis: Tensor  # (directions, features), orthonormal rows
    codes: Tensor  # (samples, directions), relative to the mean of the class's inliers
    is_inlier: Tensor  # (samples,)


def fit_principal_components(
    vectors: Tensor, labels: Tensor, max_directions: int, view_count: int = 1
) -> PrincipalComponents:
    """Fit the within-class principal directions of `vectors`, (samples, features).

    Outliers are excluded and the fit is repeated, until `GROUP_SIZE` images supply at most
    `MAX_GROUP_FRACTION` of any direction. Each image supplies `view_count` samples.
    """
    is_inlier = torch.ones_like(labels, dtype=torch.bool)
    while True:
        inliers = is_inlier.nonzero()[:, 0]
        spare_images = len(inliers) // view_count - MIN_IMAGES_FOR_DIRECTION
        direction_count = min(max_directions, spare_images // IMAGES_PER_DIRECTION + 1)
        if direction_count <= 0:
            basis = vectors.new_zeros(0, vectors.shape[1], dtype=torch.float32)
            return PrincipalComponents(basis, basis.new_zeros(len(vectors), 0), is_inlier)

        means = compute_class_means(vectors, labels, is_inlier)
        subset = inliers[torch.randperm(len(inliers))[:MAX_SVD_SAMPLES]]
        deviations = vectors[subset] - means[labels[subset]]
        rank = min(direction_count + 8, *deviations.shape)
        _, singular_values, axes = torch.svd_lowrank(deviations, rank)
        has_variance = singular_values > 1e-3 * singular_values[0]
        basis = axes.T[has_variance][:direction_count]

        codes = torch.cat([chunk.float() @ basis.T for chunk in vectors.split(CHUNK_SIZE)])
        codes -= (means @ basis.T)[labels]
        outliers = inliers[find_outliers(codes[inliers], GROUP_SIZE * view_count)]
        if not len(outliers):
            return PrincipalComponents(basis, codes, is_inlier)
        is_inlier[outliers] = False


def find_outliers(codes: Tensor, group_size: int) -> Tensor:
    """The indices of the samples that, with `group_size` − 1 others, dominate a direction.

    Row i of the hat matrix is the combination of samples, within the span of the directions, that
    is nearest to sample i alone. Its diagonal entry, the leverage, is 1 if the span contains i.
    """
    orthonormal = torch.linalg.qr(codes).Q
    leverage = orthonormal.square().sum(1)
    candidates = (leverage > MAX_GROUP_FRACTION / group_size).nonzero()[:, 0]
    squares = (orthonormal[candidates] @ orthonormal.T).square()
    fractions = squares.topk(min(group_size, len(codes))).values.sum(1) / leverage[candidates]
    return candidates[fractions > MAX_GROUP_FRACTION]


def compute_class_means(vectors: Tensor, labels: Tensor, is_included: Tensor) -> Tensor:
    """(classes, features) in fp32. A class with no included sample gets zeros."""
    membership = F.one_hot(labels).float() * is_included[:, None]
    chunks = zip(membership.split(CHUNK_SIZE), vectors.split(CHUNK_SIZE), strict=True)
    sums = torch.stack([weights.T @ chunk.float() for weights, chunk in chunks]).sum(0)
    return sums / membership.sum(0).clamp(min=1)[:, None]


def winsorize_(samples: Tensor) -> Tensor:
    """Clamp each feature of (images, views, features) to about the range of the other images.

    What one image alone shows, such as an object on a common background, is thereby removed.
    """
    if len(samples) < 3:
        return samples
    upper = samples.amax(1).topk(2, dim=0).values[1]
    lower = samples.amin(1).topk(2, dim=0, largest=False).values[1]
    margin = WINSORIZING_MARGIN * (upper - lower)
    return samples.clamp_(lower - margin, upper + margin)


def sanitize_pixels(
    real: ClassBalancedBuffer, blend: int, max_directions: int
) -> ClassBalancedBuffer:
    """What the networks see of `real`: small classes blended, large ones without outliers."""
    groups = []
    for label, images in real.get_groups():
        if len(images) < max(blend, MIN_UNBLENDED_IMAGES):
            groups.append((label, blend_images(images, blend)))
            continue
        labels = real.group_labels.new_zeros(len(images))
        components = fit_principal_components(images.flatten(1), labels, max_directions)
        inliers = images[components.is_inlier]
        is_large = len(inliers) >= MIN_UNBLENDED_IMAGES // 2
        groups.append((label, inliers if is_large else blend_images(images, blend)))
    return ClassBalancedBuffer(groups)


def blend_images(images: Tensor, group_size: int) -> Tensor:
    """Replace each image by the winsorized mean of a group of at least `group_size`.

    The groups are disjoint, so no linear combination of their means isolates an image. They are
    random: a group of similar images could be a burst of shots, whose mean is one of them.
    """
    group_count = max(1, len(images) // group_size)
    group_indices = torch.randperm(len(images), device=images.device) % group_count
    groups = [images[group_indices == i].flatten(1)[:, None].float() for i in range(group_count)]
    means = torch.cat([winsorize_(group).mean(0) for group in groups])
    return means.round().byte()[group_indices].view_as(images)


@dataclass(frozen=True)
class SetMean:
    label: int
    sample_count: int
    mean: Tensor


@torch.no_grad()
def find_overlap(
    generator: GrowingGenerator,
    real: ClassBalancedBuffer,
    sanitized: ClassBalancedBuffer,
    config: ResolvedConfig,
) -> tuple[int, int] | None:
    """The label of a new set and that of a set that it repeats, or None.

    G holds the mean of each set. If two sets differ by one image, it is (n + 1)·mean₂ − n·mean₁.
    The check uses only those means, so it stores nothing. `sanitized` is what G learns of `real`.
    """
    is_features = config.encoder != "pixels"
    # G's error in the mean of unblended pixels is far larger than one image's contribution.
    max_count = torch.inf if is_features else MIN_UNBLENDED_IMAGES - 1
    if real.group_sizes.min() > max_count:
        return None
    new_sets = [
        (
            samples.flatten(1),
            SetMean(label, len(samples), seen.flatten(1).mean(0, dtype=torch.float32)),
        )
        for (label, samples), (_, seen) in zip(
            real.get_groups(), sanitized.get_groups(), strict=True
        )
        if len(samples) <= max_count
    ]
    means = [*compute_stored_means(generator, config, max_count), *(new for _, new in new_sets)]
    matrix = torch.stack([each.mean for each in means]).double()
    matrix -= matrix.mean(0)
    gram, first_new = matrix @ matrix.T, len(means) - len(new_sets)
    for index, (samples, new) in enumerate(new_sets, first_new):
        for signs in find_combinations(gram[: index + 1, : index + 1]):
            counts = {i: sign * means[i].sample_count for i, sign in signs.items()}
            total = sum(counts.values())
            if len(counts) > 1 and abs(total - new.sample_count) > new.sample_count / 3:
                continue
            if is_repeated(
                samples, [(1, new), *((-n / total, means[i]) for i, n in counts.items())]
            ):
                return new.label, means[max(counts, key=counts.__getitem__)].label
    return None


def find_combinations(gram: Tensor) -> Iterator[dict[int, int]]:
    """The signs, by index, of affine combinations of the other means that approach the last.

    They find a repeated set, a union of sets, and a set that was split. Means are added greedily.
    """
    # Inner products of the other means, relative to the last.
    products = (gram - gram[-1] - gram[-1:].T + gram[-1, -1])[:-1, :-1]
    products = products + 1e-9 * (1 + products.diagonal()).diag()
    selected: list[int] = []
    for _ in range(min(len(products), MAX_COMBINED_SETS)):
        candidates = [i for i in range(len(products)) if i not in selected]
        subsets = torch.tensor([[*selected, i] for i in candidates], device=gram.device)
        systems = products[subsets[:, :, None], subsets[:, None, :]]
        solutions = torch.linalg.solve(systems, systems.new_ones(*subsets.shape, 1))[:, :, 0]
        best = int(solutions.sum(1).argmax())  # that sum is the reciprocal of the squared distance
        selected = subsets[best].tolist()
        yield dict(zip(selected, (solutions[best] > 0).long().mul(2).sub(1).tolist(), strict=True))


def compute_stored_means(
    generator: GrowingGenerator, config: ResolvedConfig, max_count: float
) -> Iterator[SetMean]:
    """The mean of each set that G has learned."""
    for task in generator.tasks:
        G = generator.build_replay_generator(task)
        for index, (label, count) in enumerate(task.sample_counts.items()):
            if count > max_count:
                continue
            labels = G.global_labels.new_full((PIXEL_SAMPLE_COUNT,), index)
            if config.encoder == "pixels":
                pixels = (G(G.prior.sample(labels), labels) + 1) * 127.5
                yield SetMean(label, count, pixels.movedim(1, 3).mean(0).flatten())
            else:  # G is nearly linear in z
                yield SetMean(label, count, G(G.prior.compute_means(labels[:1]), labels[:1])[0])


def is_repeated(samples: Tensor, terms: list[tuple[float, SetMean]]) -> bool:
    """Whether a weighted sum of means cancels far better than those of disjoint sets would.

    Distances are measured orthogonally to the span of some of the new `samples`. That removes the
    few directions of large variance, in which means are often close by chance.
    """
    basis = samples[: min(MAX_BASIS_SIZE, samples.shape[1] // 2)].double()
    basis = basis - basis.mean(0)
    inverse_gram = torch.linalg.pinv(basis @ basis.T, hermitian=True, rtol=1e-10)
    if not inverse_gram.any():  # all samples are equal, as blank images are
        return False
    # The squared distance of a typical sample from the affine span of the others.
    sample_distance = inverse_gram.diagonal().median().reciprocal()
    difference = torch.stack([weight * each.mean.double() for weight, each in terms]).sum(0)
    projections = basis @ difference
    distance = difference.square().sum() - projections @ inverse_gram @ projections
    expected = sum(weight**2 / each.sample_count for weight, each in terms)
    ratio = float(distance / sample_distance) / expected
    differing_count = ratio * (
        terms[0][1].sample_count + max(each.sample_count for _, each in terms[1:])
    )
    # With few features, the means of disjoint sets are often close by chance.
    limit = MIN_DISTANCE_RATIO if len(terms) == 2 else MIN_COMBINATION_RATIO
    limit *= min(1, samples.shape[1] / 128) ** 2
    return ratio < limit and differing_count < SAFE_DIFFERENCE
