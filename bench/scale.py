"""python -m bench.scale: how time, memory and model size grow with tasks and with images.

Each case runs in a process of its own, so that its peak memory is its own.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from PIL import Image
from torchvision.datasets import ImageFolder

from tmn_ref import TMN, Config
from tmn_ref.data.datasets import load_dataset
from tmn_ref.data.directories import load_directories
from tmn_ref.data.inputs import ImageReader

SMALL_SIZE, LARGE_SIZE = (32, 32), (4000, 3000)


def time_call(function: Callable[[], object]) -> str:
    start = time.perf_counter()
    function()
    return f"{time.perf_counter() - start:.3g} s"


def format_peak_memory() -> str:
    return f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10:.0f} MB"


def benchmark_model(model: TMN, path: Path, images: np.ndarray) -> str:
    return ", ".join(
        [
            format_peak_memory(),
            f"save {time_call(partial(model.save, path))}",
            f"{path.stat().st_size / 2**20:.1f} MB",
            f"load {time_call(partial(TMN.load, path))}",
            f"predict 1 {time_call(partial(model.predict, images[:1]))}",
            f"predict {len(images)} {time_call(partial(model.predict, images))}",
            f"sample 1000 {time_call(partial(model.sample, model.classes[-1], 1000))}",
        ]
    )


def benchmark_many_tasks(tasks: int, steps: int, temporary_directory: Path) -> None:
    """One class a task: MNIST's digits, then the same rotated, mirrored and inverted."""
    digits, model = list(load_dataset("mnist").train.values()), TMN(Config(steps=steps))
    for t in range(tasks):
        images = np.rot90(digits[t % 10][:5000], t // 10, (1, 2))
        images = images[:, ::-1] if t // 40 % 2 else images
        duration = time_call(
            partial(model.learn, ~images if t // 80 % 2 else images, [t] * len(images))
        )
        if t + 1 in (10, tasks):
            measurements = benchmark_model(model, temporary_directory / "m.pt", images)
            print(f"task {t + 1}: {duration}, {measurements}", flush=True)


def write_photographs(root: Path, count: int, size: tuple[int, int]) -> None:
    """Five classes of smooth color JPEG files. Past 100 a class, they are links."""
    rng = np.random.default_rng(0)
    for label in range(5):
        (directory := root / str(label)).mkdir(parents=True)
        for i in range(count // 5):
            if i < 100:
                image = Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8))
                image.resize(size).save(directory / f"{i}.jpg")
            else:
                (directory / f"{i}.jpg").hardlink_to(directory / f"{i % 100}.jpg")


def time_command(*command: object) -> str:
    """Its time, and its peak memory, which starts at this process's."""
    start = time.perf_counter()
    arguments = [sys.executable, "-m", *map(str, command)]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{' '.join(arguments)} failed")
    return f"{time.perf_counter() - start:.3g} s, {usage.ru_maxrss / 2**10:.0f} MB"


def benchmark_commands(
    count: int, size: tuple[int, int], steps: int, temporary_directory: Path
) -> None:
    """From files to predictions, by the commands and then from Python."""
    data, run = temporary_directory / "data", temporary_directory / "run"
    write_photographs(data, count, size)
    print(f"{count} files of {size[0]}×{size[1]}")
    flags = "--data", data, "--out", run, "--steps", steps, "--holdout", 0
    print(f"  train: {time_command('tmn_ref.train', 'folder', *flags)}")
    print(f"  evaluate: {time_command('tmn_ref.evaluate', run, data)}")
    print(f"  predict: {time_command('tmn_ref.predict', run, data)}")
    model, dataset = TMN(Config(steps=steps)), ImageFolder(data)
    print(f"  learn(dataset): {time_call(partial(model.learn, dataset))}")
    images = (image for image, _ in dataset)
    print(
        f"  predict(images): {time_call(partial(model.predict, images))}, {format_peak_memory()}",
        flush=True,
    )


def benchmark_reading(count: int, temporary_directory: Path) -> None:
    write_photographs(temporary_directory, count, SMALL_SIZE)
    duration = time_call(partial(load_directories, temporary_directory, ImageReader()))
    print(f"reading {count} files: {duration}, {format_peak_memory()}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure many tasks, and large datasets.")
    parser.add_argument("--tasks", type=int, nargs="*", default=[100])
    parser.add_argument("--images", type=int, nargs="*", default=[30, 10_000, 100_000])
    parser.add_argument("--photographs", type=int, nargs="*", default=[30], help="12 megapixels")
    parser.add_argument("--read", type=int, nargs="*", default=[500_000])
    parser.add_argument("--steps", type=int, default=2)
    args = parser.parse_args()
    print(f"--help: {time_call(partial(time_command, 'tmn_ref.train', '--help'))}", flush=True)
    cases = [
        *(partial(benchmark_many_tasks, tasks, args.steps) for tasks in args.tasks),
        *(partial(benchmark_commands, count, SMALL_SIZE, args.steps) for count in args.images),
        *(partial(benchmark_commands, count, LARGE_SIZE, args.steps) for count in args.photographs),
        *(partial(benchmark_reading, count) for count in args.read),
    ]
    for case in cases:
        with (
            tempfile.TemporaryDirectory() as temporary_directory,
            ProcessPoolExecutor(1, get_context("spawn")) as process,
        ):
            process.submit(case, Path(temporary_directory)).result()


if __name__ == "__main__":
    main()
