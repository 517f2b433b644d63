"""python -m bench.fisher: a whole model's Fisher, against an ordinary pass and baselines."""

import copy
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor, nn

from tmn_ref import fisher_diagonal
from tmn_ref.fisher.diagonal import MIN_BATCH_SIZE
from tmn_ref.runtime import full_precision

from . import fisher_baselines as baselines
from .fisher_baselines import Fisher, Method, compute_loss
from .harness import (
    DEVICE,
    IS_GPU,
    BenchmarkFn,
    Flags,
    Report,
    Row,
    compare_methods,
    measure_peak_bytes,
    parse_flags,
)
from .models import ARCHITECTURES, Architecture

PASS_BATCH_SIZE = 64 if IS_GPU else 16
LIBRARY_BASELINES: dict[str, Callable[[nn.Module], Method]] = {
    "vmap(grad)": baselines.build_vmap,
    "vmap(grad), compiled": partial(baselines.build_vmap, compiled=True),
    "Opacus": baselines.build_opacus,
    "BackPACK": baselines.build_backpack,
    "NNGeometry": baselines.build_nngeometry,
}


def build_dcgan(channels: int, width: int, size: int) -> nn.Module:
    """DCGAN's backbone with group normalization, in layers that every baseline supports."""
    layers = [nn.Conv2d(channels, width, 4, 2, 1), nn.LeakyReLU(0.2, inplace=True)]
    for out_channels in 2 * width, 4 * width:
        layers += [
            nn.Conv2d(out_channels // 2, out_channels, 4, 2, 1),
            nn.GroupNorm(1, out_channels),
        ]
        layers += [nn.LeakyReLU(0.2, inplace=True)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(4 * width * (size // 8) ** 2, 10))
    return model.to(memory_format=torch.channels_last)


TMN_NETWORKS = {
    "MNIST's C": Architecture(partial(build_dcgan, 1, 16, 28), (1, 28, 28), 10),
    "CIFAR-10's D'": Architecture(partial(build_dcgan, 3, 24, 32), (3, 32, 32), 10),
}


def autocast(dtype: torch.dtype | None) -> AbstractContextManager[object]:
    return torch.autocast(DEVICE.type, dtype, dtype is not None)


def run_ordinary_pass(
    model: nn.Module, x: Tensor, y: Tensor, batch_size: int, dtype: torch.dtype | None
) -> None:
    """The lower bound: forward and backward over the same samples, in batches."""
    for inputs, labels in zip(x.split(batch_size), y.split(batch_size), strict=True):
        with autocast(dtype):
            loss = compute_loss(model(inputs), labels)
        torch.autograd.grad(loss, list(model.parameters()))


def compute_errors(actual: Fisher, expected: Fisher) -> Tensor:
    """The relative error of each tensor."""
    floor = 1e-6 * max(value.norm() for value in expected.values())
    return torch.stack(
        [(actual[k] - expected[k]).norm() / (expected[k].norm() + floor) for k in actual]
    )


def check_method(
    build: Callable[[], Method], x: Tensor, y: Tensor, expected: Fisher, dtype: torch.dtype | None
) -> BenchmarkFn:
    """Compare the first samples with `expected`. Under autocast the median tensor counts."""
    method = build()

    def run(x: Tensor, y: Tensor) -> Fisher:
        with autocast(dtype):
            return method(x, y)

    errors = compute_errors(run(x[:MIN_BATCH_SIZE], y[:MIN_BATCH_SIZE]), expected)
    if not (errors.median() < 0.5 if dtype else errors.max() < 0.02):
        raise ValueError(f"its relative error is up to {errors.max():.1e}")
    return partial(run, x, y)


def benchmark_case(
    title: str,
    architecture: Architecture,
    sample_count: int,
    dtype: torch.dtype | None,
    baseline_names: list[str],
) -> list[Row]:
    torch.manual_seed(0)
    with DEVICE:
        model, (x, y) = architecture.build().eval(), architecture.make_data(sample_count)
    few = x[:MIN_BATCH_SIZE].double() if x.is_floating_point() else x[:MIN_BATCH_SIZE]
    expected = baselines.build_loop(copy.deepcopy(model).double())(few, y[:MIN_BATCH_SIZE])
    batch_sizes, general_names = [], set()

    def run_ours(x: Tensor, y: Tensor) -> Fisher:
        with model.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0]))):
            fisher = fisher_diagonal(model, x, y, autocast_dtype=dtype)
        general_names.update(fisher.general_path_names)
        return fisher

    def build_baseline(name: str) -> Method:
        return (
            baselines.build_loop(model)
            if name == "loop"
            else LIBRARY_BASELINES[name](copy.deepcopy(model))
        )

    methods = {"ours": lambda: run_ours} | {
        name: partial(build_baseline, name) for name in baseline_names
    }
    builders: dict[str, Callable[[], BenchmarkFn]] = {
        name: partial(check_method, build, x, y, expected, dtype) for name, build in methods.items()
    }
    pass_batch_size = (
        PASS_BATCH_SIZE if architecture not in TMN_NETWORKS.values() else 16 * PASS_BATCH_SIZE
    )
    builders["lower bound"] = partial(
        partial, run_ordinary_pass, model, x, y, pass_batch_size, dtype
    )
    rows = compare_methods(title, builders, min_seconds=1)
    size = max(batch_sizes)
    pass_bytes = measure_peak_bytes(
        partial(run_ordinary_pass, model, x[:size], y[:size], size, dtype)
    )
    rows[0] |= {
        "batch_size": size,
        "peak_over_pass": rows[0]["peak_mb"] * 2**20 / pass_bytes,
        "general_path": len(general_names),
    }
    return rows


@full_precision()  # for the baselines as for ours
def main(flags: Flags) -> None:
    warnings.filterwarnings("ignore", "Full backward hook|There is a performance drop")
    report = Report("fisher", flags.out)
    all_baselines = ["loop", *LIBRARY_BASELINES]
    if flags.size != "full":  # it compiles for minutes
        all_baselines.remove("vmap(grad), compiled")
    cases: list[tuple[str, Architecture, int, torch.dtype | None, list[str]]] = [
        (name, TMN_NETWORKS[name], count, None, all_baselines)
        for name, count in [("MNIST's C", 64), ("MNIST's C", 1024), ("CIFAR-10's D'", 1024)]
    ]
    # On a CPU the loop is the fastest baseline for these, and each baseline takes many minutes.
    usual_baselines = ["loop", "vmap(grad)"] if IS_GPU else ["loop"]
    for dtype in [None, torch.bfloat16] if IS_GPU else [None]:
        for name, architecture in ARCHITECTURES.items():
            cases.append(
                (
                    name,
                    architecture,
                    64,
                    dtype,
                    all_baselines if flags.size == "full" else usual_baselines,
                )
            )
    for name, architecture, count, dtype, baseline_names in cases[
        : 1 if flags.size == "small" else None
    ]:
        if flags.selects(title := f"{name}, {count} samples, {'bfloat16' if dtype else 'float32'}"):
            report.add_rows(benchmark_case(title, architecture, count, dtype, baseline_names))
    report.save_plot()


if __name__ == "__main__":
    main(parse_flags())
