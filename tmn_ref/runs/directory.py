"""A run's directory, which one process writes at a time, and the record from which it resumes."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock, Timeout

from ..checkpoint import read_checkpoint, write_atomically, write_checkpoint
from ..data.inputs import EncodedImages, Images, ImagesByClass
from ..model import Model
from .metrics import Results

FIGURE_NAMES = ("accuracy.png", "samples.png", "features.png", "losses.png", "matrix.png")
RUN_FILE_NAMES = ("model.pt", "results.json", *FIGURE_NAMES)
MIN_CHECKSUM_IMAGES = 5  # the checksum of fewer could identify one of them


@dataclass(frozen=True)
class RunInputs:
    """What a run learns from. Images and weights are represented by checksums, by name."""

    dataset: str
    validate: bool
    tasks: list[list[str]]
    init_weights: dict[str, int] | None
    training_images: dict[str, int | None]  # None: not recorded, and not compared
    test_images: dict[str, int | None]

    def describe_changes(self, new_inputs: RunInputs) -> list[str]:
        changes = []
        for name in (each.name for each in fields(self)):
            old, new = getattr(self, name), getattr(new_inputs, name)
            if old == new:
                continue
            if name.endswith("_images"):
                keys = [
                    key for key in old | new if old.get(key, -1) not in (None, new.get(key, -1))
                ]
                changes += [f"the {name.replace('_', ' ')} of {key}" for key in keys]
            elif name == "tasks":
                changes.append("the class order or tasks")
            elif name == "init_weights":
                changes.append("the model of --init")
            else:
                changes.append(f"{name} (was {old}, now {new})")
        return changes


@dataclass
class RunRecord:
    """A run's own state. It is saved inside model.pt, so that the two are always consistent."""

    inputs: RunInputs
    override_names: list[str]  # the settings that the command gave
    planned_task_count: int
    results: Results

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self | None:
        """The record in a model file's contents, or None if it was saved outside a run."""
        if "run" not in state:
            return None
        return cls(**state["run"] | {"inputs": RunInputs(**state["run"]["inputs"])})

    @property
    def is_finished(self) -> bool:
        return len(self.results["tasks"]) >= self.planned_task_count


def is_run_finished(directory: Path) -> bool:
    try:
        record = RunRecord.from_state(read_checkpoint(directory))
    except OSError, ValueError:
        return False
    return record is not None and record.is_finished


def compute_checksum(array: Images) -> int:
    values = array.checksums if isinstance(array, EncodedImages) else array
    return zlib.crc32(np.ascontiguousarray(values).data)


def compute_image_checksums(split: ImagesByClass) -> dict[str, int | None]:
    """A class with very few images is represented by their number."""
    return {
        name: compute_checksum(images) if len(images) >= MIN_CHECKSUM_IMAGES else len(images)
        for name, images in split.items()
    }


def validate_output_directory(directory: Path, resume: bool) -> None:
    """An existing run is never overwritten."""
    if directory.exists() and not directory.is_dir():
        raise ValueError(f"--out {directory} is a file, not a directory")
    if resume and (directory / "model.pt").exists():
        return
    if existing := [name for name in RUN_FILE_NAMES if (directory / name).exists()]:
        advice = "its model.pt is missing" if resume else "train it with --resume"
        raise ValueError(
            f"{directory} already holds a run's {existing[0]}: {advice}, or choose another --out"
        )


@contextmanager
def lock_output_directory(directory: Path, resume: bool) -> Iterator[None]:
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / ".lock").acquire(timeout=0)
    except Timeout:
        raise ValueError(f"another process is training in {directory}") from None
    with lock:
        validate_output_directory(directory, resume)
        for path in directory.glob(".*.partial"):  # left by a killed process
            path.unlink()
        yield


def save_run(directory: Path, model: Model, record: RunRecord) -> None:
    for name in FIGURE_NAMES:  # they show an earlier model
        (directory / name).unlink(missing_ok=True)
    write_checkpoint(directory / "model.pt", model.get_state() | {"run": asdict(record)})
    write_results(directory, record.results)


def write_results(directory: Path, results: Results) -> None:
    write_atomically(directory / "results.json", json.dumps(results, indent=1).encode())
