"""python -m bench.compile: build every Triton kernel for four generations of GPU, without one.

It fails on a compile error, a register spill, more shared memory than the GPU has, or a missing
instruction such as a 16-byte load. The operators run on CPU tensors and choose their own tiles;
each launch is compiled instead of run.
"""

import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import Mock, patch

import torch
import torchvision
import triton
from triton.backends.compiler import GPUTarget

from tmn_ref import fisher_diagonal
from tmn_ref.fisher.general import SelfCheck
from tmn_ref.fisher.rules import Layout
from tmn_ref.kernels import consolidated_update, fisher, masked_update, multi_tensor
from tmn_ref.kernels.adam import AdamStepParams

SHARED_MEMORY_LIMITS = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024, 120: 99 * 1024}  # per block
FEATURE_PATTERNS = {  # in the PTX
    "16-byte loads": r"ld\.global\S*\.(v4\.[bf]32|v2\.[bf]64)|cp\.async\.cg",
    "16-byte stores": r"st\.global\S*\.(v4\.[bf]32|v2\.[bf]64)",
    "16-bit MMA": r"mma\S*\.f32\.b?f16\.b?f16",
}
CONVOLUTIONS = {  # channels in and out, kernel size, groups
    "linear 768×3072": (768, 3072, 1, 1),
    "3×3, 256": (256, 256, 3, 1),
    "3×3, 64": (64, 64, 3, 1),
    "stem": (3, 64, 7, 1),
    "grouped": (128, 128, 3, 32),
    "depthwise": (96, 96, 7, 96),
}
MAX_RESNET50_KERNELS = 8


class Case(NamedTuple):
    title: str
    call: Callable[[], object]
    required_features: tuple[str, ...] = ()


def list_update_cases() -> Iterator[Case]:
    for dtype in multi_tensor.SUPPORTED_DTYPES:
        for module, scalars in (consolidated_update, (1.0,)), (masked_update, (1.0, 0.1)):
            operator = module.OPERATOR
            param = torch.empty(4096, dtype=dtype)
            columns = {
                n: [multi_tensor.allocate_operand(n, param, "cpu")] for n in operator.operand_names
            }
            call = partial(getattr(module, operator.name), columns, AdamStepParams(0.1), *scalars)
            yield Case(f"{operator.name}, {dtype}", call, ("16-byte loads", "16-byte stores"))


def list_fisher_cases() -> Iterator[Case]:
    for dtype in torch.float32, torch.bfloat16:
        for title, (in_channels, out_channels, size, groups) in CONVOLUTIONS.items():
            x, grad_output = (
                torch.empty(2, c, 8, 8, dtype=dtype) for c in (in_channels, out_channels)
            )
            total = torch.empty(out_channels, in_channels // groups, size, size)
            conv = fisher.ConvParams(padding=(size // 2, size // 2), groups=groups)
            features = ["16-byte loads"] * (in_channels % 8 == 0 and groups in (1, in_channels))
            features += ["16-bit MMA"] * (dtype.itemsize == 2 and groups < in_channels)
            call = partial(fisher.conv_fisher, total, x, grad_output, conv)
            yield Case(f"conv_fisher, {title}, {dtype}", call, tuple(features))
        for title, values in ("scale", x.flatten(2)), ("bias", None):
            call = partial(fisher.channel_fisher, torch.empty(in_channels), values, x.flatten(2))
            yield Case(f"channel_fisher, {title}, {dtype}", call)


def count_resnet50_kernels(autocast_dtype: torch.dtype | None) -> int:
    """Launches compute nothing here, so each rule is taken to have passed its check."""
    model, x = torchvision.models.resnet50(), torch.randn(3, 3, 64, 64)
    with (
        compile_launches(90) as kernels,
        patch.object(SelfCheck, "find_layout", return_value=Layout.BATCH_FIRST),
    ):
        fisher_diagonal(model, x, torch.arange(3), autocast_dtype=autocast_dtype)
    return len({kernel.hash for kernel in kernels})


@contextmanager
def compile_launches(sm: int) -> Iterator[list[Any]]:
    """Within this scope, a Triton launch adds its compiled kernel to the list and does not run."""
    kernels, run = [], triton.JITFunction.run

    def compile_only(kernel: Any, *arguments: Any, **options: Any) -> None:
        kernels.append(run(kernel, *arguments, **options | {"warmup": True}))

    driver = Mock(
        get_current_device=lambda: sm, get_current_target=lambda: GPUTarget("cuda", sm, 32)
    )
    with (
        patch.object(triton.runtime.driver, "_active", driver),
        patch.object(triton.JITFunction, "run", compile_only),
        patch.object(multi_tensor, "resolve_backend", return_value="triton"),
        patch.object(fisher, "resolve_backend", return_value="triton"),
        patch.object(fisher, "get_capability", return_value=divmod(sm, 10)),
    ):
        yield kernels


def read_resource_usage(kernel: Any) -> dict[str, str]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        return dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))


def check_case(case: Case, sm: int) -> Iterator[str]:
    """Print the resources of the case's last kernel, and yield each fault."""
    with compile_launches(sm) as kernels:
        case.call()
    kernel, title = kernels[-1], case.title.replace("torch.", "")
    usage, shared_bytes = read_resource_usage(kernel), kernel.metadata.shared
    features = [
        name for name, pattern in FEATURE_PATTERNS.items() if re.search(pattern, kernel.asm["ptx"])
    ]
    print(
        f"{title:44} sm_{sm:<3}  {usage['REG']:>9}  {usage['STACK']:>5}  {shared_bytes:6}"
        f"  {', '.join(features)}",
        flush=True,
    )
    if usage["STACK"] != "0":
        yield f"{title} spills registers on sm_{sm}"
    if shared_bytes > SHARED_MEMORY_LIMITS[sm]:
        yield f"{title} needs {shared_bytes} bytes of shared memory on sm_{sm}"
    for feature in set(case.required_features) - set(features):
        yield f"{title} has no {feature} on sm_{sm}"


def main() -> None:
    print(f"{'kernel':44} target  registers  stack  shared  instructions")
    cases = [*list_update_cases(), *list_fisher_cases()]
    faults = [
        fault for case in cases for sm in SHARED_MEMORY_LIMITS for fault in check_case(case, sm)
    ]
    for dtype in None, torch.bfloat16:
        count = count_resnet50_kernels(dtype)
        print(
            f"fisher_diagonal compiles {count} kernels for ResNet-50, with autocast_dtype={dtype}"
        )
        faults += [f"ResNet-50 needs {count} kernels"] * (count > MAX_RESNET50_KERNELS)
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
