"""S' = S_t ∪ Ŝ<t: the current task's real samples, and generated samples of the earlier classes.

Images are stored as uint8 (N, size, size, channels). The networks take floats, channels first.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from ..config import ResolvedConfig
from ..runtime import full_precision
from .generator import GrowingGenerator, TaskGenerator

GENERATION_BATCH_SIZE = 250  # fixed, so that image i of a seed does not depend on the count
MAX_REPLAY_TO_STEPS_RATIO = 25  # the maximum of a class's generated images / `config.steps`
MIN_REPLAY_CLASS_COUNT = 10  # `config.replay` is divided among at least this many classes
SAMPLING_TABLE_ROWS_PER_CLASS = 6  # divisible by each possible number of groups: 1, 2 and 3

LabeledSamples = tuple[int, Tensor]  # a global label, and samples of that class


def normalize_images(images: Tensor) -> Tensor:
    """From uint8 (N, H, W, C) to floats (N, C, H, W) in [−1, 1], the range of G's tanh."""
    return images.movedim(3, 1).float().div_(127.5).sub_(1)


def denormalize_images(images: Tensor) -> Tensor:
    return ((images + 1) * 127.5).round().byte().movedim(1, 3)


class ClassBalancedBuffer:
    """Samples on the device, from which batches are sampled with every class equally likely.

    Args:
        groups: (label, samples), the samples being (N, *sample_shape). A class can have up to three
            groups (real, generated, and stored exemplars), which are equally likely.
        transform: From stored samples to the networks' input.
    """

    def __init__(
        self, groups: list[LabeledSamples], transform: Callable[[Tensor], Tensor] = normalize_images
    ) -> None:
        self.samples = torch.cat([samples for _, samples in groups])
        self.transform = transform
        device = self.samples.device
        self.group_labels = torch.tensor([label for label, _ in groups], device=device)
        self.group_sizes = torch.tensor([len(samples) for _, samples in groups], device=device)
        self.group_offsets = self.group_sizes.cumsum(0) - self.group_sizes
        group_count_by_label = self.group_labels.bincount()
        if (max_count := int(group_count_by_label.max())) > 3:
            raise ValueError(f"groups can have a label at most 3 times, got {max_count}")
        # The sampling table repeats each group's index in proportion to its probability.
        repeats = SAMPLING_TABLE_ROWS_PER_CLASS // group_count_by_label[self.group_labels]
        self.sampling_table = torch.arange(len(groups), device=device).repeat_interleave(repeats)

    def get_groups(self) -> list[LabeledSamples]:
        samples_by_group = self.samples.split(self.group_sizes.tolist())
        return list(zip(self.group_labels.tolist(), samples_by_group, strict=True))

    def sample_indices(self, count: int) -> tuple[Tensor, Tensor]:
        """Random indices into `samples`, and their labels."""
        table_indices, offsets = torch.randint(2**62, (2, count), device=self.samples.device)
        groups = self.sampling_table[table_indices % len(self.sampling_table)]
        indices = self.group_offsets[groups] + offsets % self.group_sizes[groups]
        return indices, self.group_labels[groups]

    def get_batch(self, indices: Tensor) -> Tensor:
        return self.transform(self.samples.index_select(0, indices))

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """A random batch, and its labels."""
        indices, labels = self.sample_indices(count)
        return self.get_batch(indices), labels


@torch.no_grad()
def sample_with_generated(
    buffer: ClassBalancedBuffer, G: TaskGenerator, count: int, generated_fraction: float
) -> tuple[Tensor, Tensor]:
    """A batch of S', in which G's samples replace a fraction of the current task's real ones.

    That is S' as section 3.2(b) defines it, with Ŝ≤t. If only old classes are generated, D' and C
    can learn the shortcut that every real sample is of a new class.
    """
    samples, labels = buffer.sample(count)
    if not generated_fraction:
        return samples, labels
    fake, fake_labels = G.sample(count)
    is_current_task_class = (labels[:, None] == G.global_labels).any(1)
    is_replaced = is_current_task_class & (
        torch.rand(count, device=labels.device) < generated_fraction
    )
    samples = torch.where(is_replaced.view(-1, *[1] * (fake.dim() - 1)), fake, samples)
    return samples, torch.where(is_replaced, fake_labels, labels)


@dataclass(frozen=True)
class ReplaySet:
    """Ŝ: the images that replace the real ones of finished tasks."""

    generated: list[LabeledSamples] = field(default_factory=list)
    exemplars: list[LabeledSamples] = field(
        default_factory=list
    )  # real, only in the DGMw-R baseline
    task_count: int = 0  # the finished tasks that `generated` covers

    def get_groups(self) -> list[LabeledSamples]:
        return self.generated + self.exemplars

    def generate_missing_samples(self, generator: GrowingGenerator, config: ResolvedConfig) -> Self:
        """A copy that covers every finished task. Their classes divide `config.replay` images.

        The paper generates as many as there were real ones. Here S' is sampled by class instead.
        """
        count = config.replay // max(MIN_REPLAY_CLASS_COUNT, generator.class_count)
        count = max(1, min(count, MAX_REPLAY_TO_STEPS_RATIO * config.steps))
        new_tasks = generator.tasks[self.task_count :]
        updated_labels = {label for task in new_tasks for label in task.sample_counts}
        generated = dict(self.generated)
        for label in range(generator.class_count):
            if label in updated_labels or len(generated[label]) < count:
                generated[label] = generate_images(generator, label, count, seed=label)
            elif len(generated[label]) > count:
                generated[label] = generated[label][:count].clone()
        return replace(self, generated=list(generated.items()), task_count=len(generator.tasks))


@torch.no_grad()
@full_precision()  # without TF32, and deterministic
def generate_images(generator: GrowingGenerator, label: int, count: int, seed: int) -> Tensor:
    """`count` uint8 images of one class. They depend only on `seed` and the class's tasks."""
    task_indices, batches = assign_samples_to_tasks(generator, label, max(1, count)), []
    for task_index, image_count in sorted(Counter(task_indices.tolist()).items()):
        G = generator.build_replay_generator(generator.tasks[task_index])
        rng = torch.Generator(generator.device).manual_seed(seed)
        local_labels = torch.searchsorted(G.global_labels, label).repeat(GENERATION_BATCH_SIZE)
        for start in range(0, image_count, GENERATION_BATCH_SIZE):
            images = denormalize_images(G(G.prior.sample(local_labels, rng), local_labels))
            batches.append(images[: image_count - start])
    inverse_permutation = task_indices.argsort(stable=True).argsort()  # `batches` is by task
    return torch.cat(batches)[inverse_permutation[:count]]


def assign_samples_to_tasks(generator: GrowingGenerator, label: int, count: int) -> Tensor:
    """For each of `count` samples of a class, the index of the task that generates it.

    In the paper a class has one task. Here it can recur, and its tasks are interleaved in
    proportion to their numbers of real samples, by Sainte-Laguë apportionment.
    """
    real_counts = {
        index: task.sample_counts[label]
        for index, task in enumerate(generator.tasks)
        if label in task.sample_counts
    }
    sort_keys = (torch.arange(count)[:, None] + 0.5) / torch.tensor(list(real_counts.values()))
    column_indices = sort_keys.flatten().argsort(stable=True)[:count] % len(real_counts)
    return torch.tensor(list(real_counts))[column_indices]
