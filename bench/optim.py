"""python -m bench.optim: `ConsolidatedAdam.step()` on whole models, with a Fisher and without."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from statistics import median
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor, nn

from tmn_ref import ConsolidatedAdam
from tmn_ref.kernels import consolidated_update, multi_tensor

from .harness import DEVICE, IS_GPU, BenchmarkFn, Flags, Report, Row, compare_methods, parse_flags
from .models import ARCHITECTURES
from .updates import build_copy

STRENGTH, LR = 10.0, 1e-3
Builder = Callable[[list[Tensor], list[Tensor]], BenchmarkFn]  # from parameters and their Fishers


def build_ours(params: list[Tensor], fishers: list[Tensor]) -> BenchmarkFn:
    optimizer = ConsolidatedAdam(params, LR, strength=STRENGTH)
    optimizer.consolidate(dict(zip(params, fishers, strict=True)))
    return optimizer.step


def build_penalty_loss(params: list[Tensor], fishers: list[Tensor]) -> BenchmarkFn:
    """EWC as it is usually written: a term of the loss, which autograd differentiates."""
    adam, anchors = torch.optim.Adam(params, LR, fused=True), [p.detach().clone() for p in params]

    def step() -> None:
        terms = [
            (f * (p - a).square()).sum() for p, f, a in zip(params, fishers, anchors, strict=True)
        ]
        (STRENGTH * torch.stack(terms).sum()).backward()
        adam.step()

    return step


def build_penalty_gradient(params: list[Tensor], fishers: list[Tensor]) -> BenchmarkFn:
    """The penalty's gradient added in place: by `foreach` on a GPU, and in the cache on a CPU."""
    adam, anchors = torch.optim.Adam(params, LR, fused=True), [p.detach().clone() for p in params]
    grads = [p.grad for p in params if p.grad is not None]
    parts = [slice(None)] if IS_GPU else [slice(i, i + 1) for i in range(len(params))]

    @torch.no_grad()
    def step() -> None:
        for part in parts:
            drifts = torch.foreach.sub(params[part], anchors[part])
            torch.foreach.addcmul_(grads[part], fishers[part], drifts, value=2 * STRENGTH)
        adam.step()

    return step


def build_compiled(params: list[Tensor], fishers: list[Tensor]) -> BenchmarkFn:
    """The whole step in `foreach` operations, which `torch.compile` fuses over all parameters."""
    weights, grads = [p.detach() for p in params], [p.grad for p in params if p.grad is not None]
    anchors = [w.clone() for w in weights]
    exp_avgs, exp_avg_sqs = ([torch.zeros_like(w) for w in weights] for _ in range(2))
    step_count = torch.zeros((), device=DEVICE)

    @torch.compile(fullgraph=True, dynamic=False)
    def step() -> None:
        step_count.add_(1)
        totals = torch.foreach.addcmul(
            grads, fishers, torch.foreach.sub(weights, anchors), value=2 * STRENGTH
        )
        torch.foreach.lerp_(exp_avgs, totals, 0.1)
        torch.foreach.lerp_(exp_avg_sqs, torch.foreach.mul(totals, totals), 0.001)
        roots = torch.foreach.sqrt(torch.foreach.div(exp_avg_sqs, 1 - 0.999**step_count))
        updates = torch.foreach.div(exp_avgs, torch.foreach.add(roots, 1e-8))
        torch.foreach.sub_(weights, torch.foreach.mul(updates, LR / (1 - 0.9**step_count)))

    return step


def build_our_adamw(params: list[Tensor], _: list[Tensor]) -> BenchmarkFn:
    return ConsolidatedAdam(params, LR, weight_decay=0.01, decoupled_weight_decay=True).step


def build_fused_adamw(params: list[Tensor], _: list[Tensor]) -> BenchmarkFn:
    return torch.optim.AdamW(params, LR, fused=True).step


def run_two_steps(
    build: Builder, shapes: list[torch.Size], dtype: torch.dtype
) -> tuple[BenchmarkFn, Tensor]:
    """The step, and some weights of each parameter after two. The second step has a penalty."""
    torch.manual_seed(0)
    params, fishers = [], []
    for shape in shapes:
        weight, grad, fisher = (0.01 * torch.randn(shape, device=DEVICE) for _ in range(3))
        params.append(nn.Parameter(weight.to(dtype)))
        params[-1].grad = grad.to(dtype)
        fishers.append(fisher.abs_().mul_(100).to(dtype))
    step = build(list(params), fishers)
    step()
    step()
    return step, torch.cat([p.detach().flatten()[::7].float() for p in params])


def check_step(
    build: Builder, shapes: list[torch.Size], dtype: torch.dtype, expected: Tensor
) -> BenchmarkFn:
    step, actual = run_two_steps(build, shapes, dtype)
    if (
        (actual - expected).abs() > (1e-5 if dtype == torch.float32 else 1e-3)
    ).float().mean() > 1e-4:
        raise ValueError("the weights differ from the float64 result")
    return step


def compare_steps(
    title: str,
    shapes: list[torch.Size],
    dtype: torch.dtype,
    builders: Mapping[str, Builder],
    value_count: int,
) -> list[Row]:
    """The first baseline gives the float64 result. A weight moves `value_count` values."""
    _, expected = run_two_steps(list(builders.values())[1], shapes, torch.float64)
    checked = {
        name: partial(check_step, build, shapes, dtype, expected)
        for name, build in builders.items()
    }
    byte_count = value_count * dtype.itemsize * sum(shape.numel() for shape in shapes)
    return compare_methods(title, checked | {"lower bound": partial(build_copy, byte_count)}, 1)


def compare_python_times(title: str, parameter_count: int) -> list[Row]:
    """The host's time for our Triton path and for fused AdamW, with the kernels stubbed."""
    builders = {
        "ours": build_ours,
        "ours, no Fisher": build_our_adamw,
        "fused AdamW": build_fused_adamw,
    }
    times: dict[str, list[float]] = {name: [] for name in builders}
    stub: dict[object, Callable[..., None]] = defaultdict(lambda: lambda *_, **__: None)  # by grid
    with (
        patch.object(multi_tensor, "resolve_backend", lambda *_: "triton"),
        patch.object(multi_tensor, "tl", SimpleNamespace(float64=8, float32=4, uint16=2)),
        patch.object(multi_tensor, "_advance_steps_kernel", stub),
        patch.object(
            consolidated_update,
            "OPERATOR",
            replace(consolidated_update.OPERATOR, triton_kernel=stub),
        ),
        patch.object(torch, "_fused_adamw_", lambda *_, **__: None),
    ):
        shapes = [torch.Size([8])] * parameter_count
        steps = {name: run_two_steps(b, shapes, torch.float32)[0] for name, b in builders.items()}
        for _ in range(300):
            for name, step in steps.items():
                start = time.perf_counter()
                step()
                times[name].append(1000 * (time.perf_counter() - start))
    baseline_ms = median(times["fused AdamW"])
    return [
        {
            "case": title,
            "name": name,
            "ms": median(ms),
            "speedup_over_best_baseline": baseline_ms / median(ms),
        }
        for name, ms in times.items()
    ]


def main(flags: Flags) -> None:
    report = Report("optim", flags.out)
    adamw_builders: dict[str, Builder] = {"ours": build_our_adamw, "fused AdamW": build_fused_adamw}
    for name in ["MobileNetV3-L"] if flags.size == "small" else ["ResNet-50", "ViT-B", "GPT-2"]:
        with torch.device("meta"):
            shapes = [p.shape for p in ARCHITECTURES[name].build().parameters()]
        ewc_builders: dict[str, Builder] = {
            "ours": build_ours,
            "penalty gradient + fused Adam": build_penalty_gradient,
            "penalty loss + fused Adam": build_penalty_loss,
        }
        if flags.size == "full":  # it compiles for a minute or more
            ewc_builders["torch.compile"] = build_compiled
        if flags.selects(title := f"{name}, EWC"):
            report.add_rows(compare_steps(title, shapes, torch.float32, ewc_builders, 9))
        for dtype_name in "float32", "bfloat16":
            if flags.selects(title := f"{name}, no Fisher, {dtype_name}"):
                dtype = getattr(torch, dtype_name)
                report.add_rows(compare_steps(title, shapes, dtype, adamw_builders, 7))
        if flags.selects(title := f"{name}, Python time"):
            report.add_rows(compare_python_times(title, len(shapes)))
    report.save_plot()


if __name__ == "__main__":
    main(parse_flags())
