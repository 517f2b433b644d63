"""Timing, memory and reporting, the same for every benchmark."""

import argparse
import csv
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
lazy from triton.testing import do_bench

from tmn_ref.cli import format_error
from tmn_ref.kernels.backend import resolve_backend
from tmn_ref.runs.plots import save_figure

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
IS_GPU = DEVICE.type == "cuda"
MIN_RUN_COUNT = 5  # behind each median
Row = dict[str, Any]
BenchmarkFn = Callable[[], object]
os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler logs its start otherwise


@dataclass(frozen=True)
class Flags:
    out: Path
    size: str
    cases: list[str]

    def selects(self, case: str) -> bool:
        return not self.cases or any(pattern in case for pattern in self.cases)


def parse_flags() -> Flags:
    parser = argparse.ArgumentParser(description="Check, time, and write a CSV and a plot.")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / DEVICE.type)
    parser.add_argument(
        "--size",
        choices=("small", "usual", "full"),
        default="usual",
        help="small: one small case of each benchmark. full: also what takes many minutes.",
    )
    parser.add_argument(
        "--cases",
        nargs="+",
        default=[],
        help="Run only the cases whose title contains one of these.",
    )
    return Flags(**vars(parser.parse_args()))


def get_synchronized_time() -> float:
    if IS_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def measure_seconds(function: BenchmarkFn, call_count: int = 1) -> float:
    start = get_synchronized_time()
    for _ in range(call_count):
        function()
    return (get_synchronized_time() - start) / call_count


def measure_peak_bytes(function: BenchmarkFn) -> int:
    """The most that torch's allocator holds during the call, above what it held before."""
    if IS_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    assert profile.kineto_results
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))


def compare_methods(
    case: str, builders: Mapping[str, Callable[[], BenchmarkFn]], min_seconds: float
) -> list[Row]:
    """Time "ours", the "lower bound" and the baselines in rotation, so that drift affects all.

    A builder checks its method and returns the function to time. A baseline that fails is skipped.
    """
    functions, call_counts = {}, {}
    rows: dict[str, Row] = {}
    for name, build in builders.items():
        row = rows.setdefault(name, {"case": case, "name": name})
        try:
            function = build()
            start = get_synchronized_time()
            row["peak_mb"] = measure_peak_bytes(function) / 2**20
            is_slow = get_synchronized_time() - start > 0.1
            call_counts[name] = 1 if is_slow else max(1, int(0.02 / measure_seconds(function)))
            functions[name] = function
        except Exception as error:
            if name in ("ours", "lower bound"):
                raise
            row["skipped"] = format_error(error)[:120]
    times: dict[str, list[float]] = {name: [] for name in functions}
    end = get_synchronized_time() + min_seconds
    while len(times["ours"]) < MIN_RUN_COUNT or get_synchronized_time() < end:
        for name, function in functions.items():
            times[name].append(1000 * measure_seconds(function, call_counts[name]))
    medians = {name: statistics.median(samples) for name, samples in times.items()}
    baselines = [ms for name, ms in medians.items() if name not in ("ours", "lower bound")]
    for name, ms in medians.items():
        low, _, high = statistics.quantiles(times[name], method="inclusive")
        rows[name] |= {"ms": ms, "spread_ms": high - low, "runs": len(times[name])}
        if IS_GPU and ms < 10:  # with the L2 cache flushed before each call
            rows[name]["device_ms"] = do_bench(functions[name], 5, 30, return_mode="median")
        if baselines:
            rows[name]["speedup_over_best_baseline"] = min(baselines) / ms
        if "lower bound" in medians:
            rows[name]["time_over_lower_bound"] = ms / medians["lower bound"]
    return list(rows.values())


def describe_machine() -> Row:
    backend = resolve_backend("auto", DEVICE)
    processor = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return {
        "device": torch.cuda.get_device_name() if IS_GPU else processor,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "kernels": f"{backend} {version(backend)}",
    }


class Report:
    """Prints rows as they come, and rewrites NAME.csv each time: an interrupt loses none."""

    def __init__(self, name: str, output_directory: Path) -> None:
        self.path = output_directory / f"{name}.csv"
        self.rows: list[Row] = []
        self.machine = describe_machine()
        print(f"\n{name}: " + ", ".join(f"{key} {value}" for key, value in self.machine.items()))

    def add_rows(self, rows: list[Row]) -> None:
        rows = [{key: round_value(value) for key, value in row.items()} for row in rows]
        self.rows += rows
        columns = list(dict.fromkeys(key for row in self.rows for key in row))
        lines = [columns] + [[str(row.get(key, "")) for key in columns] for row in rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        for line in lines:
            print("  ".join(map(str.ljust, line, widths, strict=True)).rstrip(), flush=True)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, [*columns, *self.machine], lineterminator="\n")
            writer.writeheader()
            writer.writerows(row | self.machine for row in self.rows)

    def save_plot(self) -> None:
        """NAME.png: a panel of times for each case."""
        cases = list(dict.fromkeys(row["case"] for row in self.rows))
        if not cases:
            return
        figure = Figure((7, 1.6 * len(cases)), layout="constrained")
        for case, axes in zip(cases, figure.subplots(len(cases), squeeze=False)[:, 0], strict=True):
            times = {r["name"]: r["ms"] for r in self.rows if r["case"] == case and "ms" in r}
            colors = [{"ours": "C1", "lower bound": "0.7"}.get(name, "C0") for name in times]
            axes.bar_label(axes.barh(list(times), list(times.values()), color=colors), fmt=" %.3g")
            axes.set(title=f"{case} (ms)", xmargin=0.12)
            axes.invert_yaxis()
        save_figure(figure, self.path.with_suffix(".png"))


def round_value(value: Any) -> Any:
    return float(f"{value:.4g}") if isinstance(value, float) else value
