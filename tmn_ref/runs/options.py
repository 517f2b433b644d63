"""Which classes a run learns, and in which order. It imports no torch, since `--help` needs it."""

import random
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

DatasetName = Literal["mnist", "svhn", "cifar10", "imagenet50", "folder"]


@dataclass(frozen=True)
class DataOptions:
    """The data"""

    data: Path | None = field(
        default=None,
        doc="The dataset's directory. MNIST is built in; SVHN and CIFAR-10 are downloaded.",
    )
    classes_per_task: tuple[int, ...] = field(
        default=(),
        doc="One size, or several: the last repeats. (default: 1; imagenet50 and folder: 10)",
    )
    tasks: int | None = field(default=None, doc="Stop after this many tasks.")
    class_order: tuple[str, ...] = field(
        default=(), doc="Class names, in the order to learn them. The others follow in their own."
    )
    order_seed: int | None = field(default=None, doc="Shuffle the classes with this seed.")
    holdout: float = field(
        default=0.1,
        doc="Test fraction, if --data has no test directory. 0 learns all images. (default: 0.1)",
    )
    validate: bool = field(
        default=False, doc="Score on a held-out sixth of the training images, not on the test set."
    )

    def __post_init__(self) -> None:
        if self.tasks is not None and self.tasks < 1:
            raise ValueError(f"--tasks must be positive, got {self.tasks}")
        if (smallest := min(self.classes_per_task, default=1)) < 1:
            raise ValueError(f"--classes-per-task must be positive, got {smallest}")
        if not 0 <= self.holdout < 1:
            raise ValueError(f"--holdout must be in [0, 1), got {self.holdout}")
        if self.class_order and self.order_seed is not None:
            raise ValueError(
                f"--class-order cannot be combined with --order-seed {self.order_seed}"
            )


def split_into_tasks(dataset: str, names: list[str], options: DataOptions) -> list[list[str]]:
    """The classes of each task."""
    first = [unicodedata.normalize("NFC", name) for name in options.class_order]
    if invalid := [name for name in first if name not in names or first.count(name) > 1]:
        raise ValueError(f"--class-order has {invalid[0]!r} twice, or the data has no such class")
    order = first + [name for name in names if name not in first]
    if options.order_seed is not None:
        random.Random(options.order_seed).shuffle(order)
    sizes = options.classes_per_task or (10 if dataset in ("imagenet50", "folder") else 1,)
    tasks: list[list[str]] = []
    while order:
        size = sizes[min(len(tasks), len(sizes) - 1)]
        tasks.append(order[:size])
        order = order[size:]
    return tasks
