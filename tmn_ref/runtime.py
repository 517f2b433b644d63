"""How torch runs: the device, its random state and precision, and steps as a CUDA graph."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from .config import ResolvedConfig

Losses = dict[str, Tensor]
WARMUP_STEP_COUNT = 3  # eager, before a capture, to compile kernels and let cuDNN select its own
PRECISION_FLAGS = (
    *[("generic", "all"), ("cuda", "all"), ("mkldnn", "all")],
    *[("cuda", "matmul"), ("mkldnn", "matmul"), ("mkldnn", "conv"), ("mkldnn", "rnn")],
)


def resolve_device(requested_device: str) -> torch.device:
    """The device that "auto", "cpu" or "cuda" means here."""
    if requested_device == "cuda" and not torch.cuda.is_available():
        raise ValueError("device is 'cuda', but PyTorch finds no CUDA GPU")
    if requested_device != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def run_steps(
    step: Callable[[], Losses], step_count: int, device: torch.device, config: ResolvedConfig
) -> Iterator[Losses]:
    """Yield the result of each call of `step`, under `config.bf16` and `config.graphs`.

    To be captured, a step must keep all its state in tensors, and never synchronize.
    """

    def run_step() -> Losses:
        with autocast_bf16(device, config.bf16, cache_enabled=False):  # a step changes the weights
            return step()

    if not (config.graphs and device.type == "cuda" and step_count > WARMUP_STEP_COUNT):
        yield from (run_step() for _ in range(step_count))
        return
    stream = torch.cuda.Stream()
    for _ in range(WARMUP_STEP_COUNT):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            losses = run_step()
        torch.cuda.current_stream().wait_stream(stream)
        yield losses
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        losses = run_step()  # recorded, not run
    for _ in range(step_count - WARMUP_STEP_COUNT):
        graph.replay()
        yield losses


def autocast_bf16(
    device: torch.device, enabled: bool, cache_enabled: bool = True
) -> torch.autocast:
    """Autocast where bfloat16 is native. Emulated, it is slower than float32."""
    return torch.autocast(device.type, torch.bfloat16, enabled and has_bf16(device), cache_enabled)


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@contextmanager
def isolate_torch_state(device: torch.device, seed: int = 0) -> Iterator[None]:
    """A scope with its own random state, float32 and gradients. The caller's are restored."""
    gpus = [device.index] if device.type == "cuda" else []
    dtype = torch.get_default_dtype()
    with (
        torch.random.fork_rng(gpus),
        torch.cuda.device(gpus[0] if gpus else -1),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        torch.set_default_dtype(torch.float32)
        try:
            yield
        finally:
            torch.set_default_dtype(dtype)


def read_legacy_precision() -> str:
    """The older matmul flag. PyTorch lets it be read only while the newer one agrees with it."""
    for precision in "none", "tf32":
        torch._C._set_fp32_precision_setter("cuda", "matmul", precision)
        with suppress(RuntimeError):
            return torch.get_float32_matmul_precision()
    return "highest"


@contextmanager
def full_precision() -> Iterator[None]:
    """Disable TF32, which is cuDNN's default, and make cuDNN deterministic."""
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as undo:

        def set_precision(backend: str, operation: str, precision: str) -> None:
            previous = torch._C._get_fp32_precision_getter(backend, operation)
            undo.callback(torch._C._set_fp32_precision_setter, backend, operation, previous)
            torch._C._set_fp32_precision_setter(backend, operation, precision)

        undo.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
        cudnn.deterministic = True
        # Parents first: a flag that is "none" reads as its parent's value.
        for backend, operation in PRECISION_FLAGS:
            set_precision(backend, operation, "none")
        # As few as will do: once written, `conv` never again has its default.
        for operation in "all", "conv":
            if torch.cuda.is_initialized() and cudnn.conv.fp32_precision == "tf32":
                set_precision("cuda", operation, "ieee")
        legacy_precision = read_legacy_precision()
        if legacy_precision != "highest":  # PyTorch raises if the two kinds of flag disagree
            undo.callback(torch.set_float32_matmul_precision, legacy_precision)
            torch.set_float32_matmul_precision("highest")
        yield
