"""What the update benchmarks share: the sizes, the check, and the lower bound."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tmn_ref.kernels.adam import AdamStepParams
from tmn_ref.kernels.multi_tensor import UpdateOperator, run_update

from .harness import DEVICE, IS_GPU, BenchmarkFn, Flags, Report, compare_methods

Operands = dict[str, Tensor]
Builder = Callable[[Operands], BenchmarkFn]
ADAM = AdamStepParams(lr=1e-3, betas=(0.5, 0.99))


def build_fused_adam(*parameters: Tensor) -> torch.optim.Adam:
    return torch.optim.Adam(parameters, ADAM.lr, ADAM.betas, fused=True)


def build_copy(byte_count: int) -> BenchmarkFn:
    """Move this many bytes, half in and half out. On a CPU that is fastest in place."""
    source = torch.ones(byte_count // 8, device=DEVICE)
    return partial(torch.zeros_like(source).copy_, source) if IS_GPU else source.neg_


def benchmark_operator(
    operator: UpdateOperator,
    scalars: tuple[float, ...],
    *,
    build_eager: Builder,
    make_operands: Callable[[int], Operands],
    training_size: int,
    bytes_per_weight: int,
    flags: Flags,
) -> None:
    def bind_reference(reference: Callable[..., None], operands: Operands) -> BenchmarkFn:
        return partial(reference, *map(operands.get, operator.operand_names), ADAM, *scalars)

    def build_ours(operands: Operands) -> BenchmarkFn:
        columns = {name: [tensor] for name, tensor in operands.items()}
        plan: Any = None

        def step() -> None:
            nonlocal plan
            plan = run_update(operator, columns, ADAM, scalars, "auto", plan)

        return step

    builders: dict[str, Builder] = {"ours": build_ours, "eager + fused Adam": build_eager}
    if flags.size != "small":
        compiled = torch.compile(operator.reference, dynamic=False, fullgraph=True)
        builders["torch.compile"] = partial(bind_reference, compiled)
    report = Report(operator.name, flags.out)
    for size in [training_size] if flags.size == "small" else [training_size, 2**22, 2**26]:
        if not flags.selects(title := f"{size:,} weights"):
            continue
        torch.manual_seed(0)
        initial = make_operands(size) | {"step": torch.zeros((), device=DEVICE)}
        expected = copy_operands(initial, torch.float64)
        bind_reference(operator.reference, expected)()
        expected = {key: expected[key].float() for key in expected.keys() & {"param", "embedding"}}
        checked = {
            name: partial(check_step, build, initial, expected) for name, build in builders.items()
        }
        checked["lower bound"] = partial(build_copy, size * bytes_per_weight)
        report.add_rows(compare_methods(title, checked, min_seconds=1))
    report.save_plot()


def check_step(build: Builder, initial: Operands, expected: Operands) -> BenchmarkFn:
    operands = copy_operands(initial, torch.float32)
    step = build(operands)
    step()
    for name, value in expected.items():
        # A first step is ±lr, so rounding can flip it where a gradient nearly cancels.
        if ((operands[name] - value).abs() > ADAM.lr / 20).float().mean() > 1e-4:
            raise ValueError(f"{name} differs from the float64 result")
    return step


def copy_operands(operands: Operands, dtype: torch.dtype) -> Operands:
    return {k: v.to(dtype, copy=True) if v.is_floating_point() else v for k, v in operands.items()}
