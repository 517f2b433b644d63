"""python -m bench.train: the time of a step of each recipe, with and without the fused kernels."""

from collections import defaultdict
from statistics import median
from typing import Any

import numpy as np

from tmn_ref import TMN, Config
from tmn_ref.data.datasets import load_dataset

from .harness import IS_GPU, Flags, Report, Row, get_synchronized_time, parse_flags

VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "eager": {"backend": "torch", "graphs": False, "bf16": False},
}


def time_task(model: TMN, images: np.ndarray) -> dict[str, np.ndarray]:
    """Learn one more task, and return the milliseconds of each step, by phase."""
    end_times = defaultdict(list)

    def on_step(progress: float, losses: dict[str, float]) -> None:
        end_times["adversarial" if "generator" in losses else "classifier"].append(
            get_synchronized_time()
        )

    model.learn(images, [len(model.classes)] * len(images), on_step)
    return {phase: 1000 * np.diff(times) for phase, times in end_times.items()}


def main(flags: Flags) -> None:
    tasks, steps = (2, 12) if flags.size == "small" else (10, 96 if IS_GPU else 32)
    digits = list(load_dataset("mnist").train.values())[:tasks]
    report = Report("train", flags.out)
    for recipe in "tuned", "paper":
        models = {
            variant: TMN(Config(recipe=recipe, steps=steps, **VARIANTS[variant]))
            for variant in VARIANTS
        }
        times: dict[str, dict[str, list[float]]] = {
            variant: defaultdict(list) for variant in VARIANTS
        }
        for images in digits:  # in rotation, so that drift affects both
            for variant, model in models.items():
                for phase, step_times in time_task(model, images).items():
                    times[variant][phase].extend(step_times)
        for variant, phases in times.items():
            row: Row = {"recipe": recipe, "name": variant, "tasks": tasks, "steps": steps}
            report.add_rows(
                [row | {f"{phase}_step_ms": median(ms) for phase, ms in phases.items()}]
            )


if __name__ == "__main__":
    main(parse_flags())
