"""Select the implementation that runs an operator: Triton, Numba or the PyTorch reference."""

import os
import shutil
import sys
import sysconfig
from functools import cache
from importlib.util import find_spec
from typing import Literal, get_args

import torch

# Triton takes 80 MB, so it is loaded only for a GPU, for its interpreter, or if the caller has it.
_NEEDED = torch.cuda.device_count() or "TRITON_INTERPRET" in os.environ or "triton" in sys.modules
if _NEEDED and find_spec("triton"):  # it is built for Linux only
    import triton
    import triton.language as tl
    from triton import jit as jit
    from triton.language import constexpr as constexpr
else:  # the Triton kernels remain plain functions, which nothing calls
    triton = tl = None
    constexpr = int

    def jit(function=None, **options):  # type: ignore[no-untyped-def]
        return function or jit


Backend = Literal["auto", "triton", "numba", "torch"]


def resolve_backend(backend: Backend, device: torch.device) -> Backend:
    """Resolve "auto" to the fastest code that works here. Raise for a choice that cannot run."""
    if backend == "auto":
        if device.type == "cpu":
            return "numba"
        return "torch" if get_triton_unavailable_reason(device) else "triton"
    if backend not in get_args(Backend):
        raise ValueError(f"backend must be auto, triton, numba or torch, not {backend!r}")
    if backend == "numba" and device.type != "cpu":
        raise ValueError(f"the numba backend runs on a CPU, not on {device}")
    if backend == "triton" and (reason := get_triton_unavailable_reason(device)):
        raise ValueError(f"the triton backend cannot run: {reason}")
    return backend


@cache
def get_triton_unavailable_reason(device: torch.device) -> str | None:
    """Why Triton cannot run on this device, or None if it can."""
    if not find_spec("triton"):
        return "the triton package is not installed"
    if triton and triton.knobs.runtime.interpret:
        return None if device.type == "cpu" else f"its interpreter needs CPU tensors, got {device}"
    if device.type == "cpu":
        return "on a CPU it needs TRITON_INTERPRET=1 set before import"
    if device.type != "cuda" or torch.version.hip:
        return "these kernels are for NVIDIA GPUs"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"it needs sm_80 or later, and the {torch.cuda.get_device_name(device)} is older"
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return "it needs a C compiler, and there is none"
    if not os.path.exists(sysconfig.get_config_h_filename()):
        return "it needs Python's C headers, which are not installed"
    return None
