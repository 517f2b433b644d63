"""What the CPU kernels need of Numba: compilation, threads, pointers and SIMD vectors."""

import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 32 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 16  # two registers
VECTOR_IR_TYPE = ir.VectorType(ir.FloatType(), LANES)
# Numba's cache watches only a function's own file. This and LANES in the name cover the rest.
SOURCE_CHECKSUM = zlib.crc32(
    b"".join(p.read_bytes() for p in sorted(Path(__file__).parent.glob("*.py")))
)
THREAD_POOL_LOCK = threading.Lock()  # without OpenMP, Numba's threads serve one caller at a time


def compile_kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Compile at first use, with fused multiply-adds and otherwise exact arithmetic."""

    def decorate(function: Callable[..., Any]) -> Any:
        function.__qualname__ += f"_{SOURCE_CHECKSUM:x}_{LANES}"
        kernel = numba.njit(fastmath={"contract"}, error_model="numpy", **options)(function)
        with suppress(RuntimeError):  # no directory is writable, so each process compiles again
            kernel.enable_caching()
        return kernel

    return decorate


@intrinsic
def to_pointer(typing_context: Any, address: Any, element: Any) -> Any:
    """Inside a kernel: the memory at this address, as elements of a NumPy type."""
    result = types.CPointer(element.instance_type)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(address, element), generate_code


def run_on_threads(kernel: Any, threaded: Any, max_threads: int, *arguments: Any) -> None:
    """`threaded(threads, ...)` on up to `max_threads` threads, or `kernel(0, 1, ...)` on this one.

    One thread never touches Numba's pool, which a forked process may not use.
    """
    torch_threads = torch.get_num_threads()
    threads = min(torch_threads, numba.config.NUMBA_NUM_THREADS, max_threads)
    if threads <= 1:
        kernel(0, 1, *arguments)
        return
    with THREAD_POOL_LOCK:
        numba_threads = numba.get_num_threads()
        if torch.get_num_threads() != torch_threads:  # starting the pool resets OpenMP's count
            torch.set_num_threads(torch_threads)
        numba.set_num_threads(threads)
        try:
            threaded(threads, *arguments)
        finally:
            numba.set_num_threads(numba_threads)


class VectorType(types.Type):
    """Floats that stay in registers. LLVM does not tile a product by itself."""

    def __init__(self) -> None:
        super().__init__(f"float32x{LANES}")


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, value_type: Any) -> None:
        super().__init__(manager, value_type, VECTOR_IR_TYPE)


def get_vector_pointer(builder: Any, floats: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(floats, [index]), VECTOR_IR_TYPE.as_pointer())


@intrinsic
def splat_vector(typing_context: Any, value: Any) -> Any:
    """The value in every lane."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(VECTOR_IR_TYPE(None), arguments[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))

    return VectorType()(types.float32), generate_code


@intrinsic
def load_vector(typing_context: Any, floats: Any, index: Any) -> Any:
    """`floats[index : index + LANES]` of a `to_pointer` result."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(get_vector_pointer(builder, *arguments), align=4, typ=VECTOR_IR_TYPE)

    return VectorType()(floats, types.int64), generate_code


@intrinsic
def store_vector(typing_context: Any, floats: Any, index: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], get_vector_pointer(builder, *arguments[:2]), align=4)

    return types.none(floats, types.int64, vector), generate_code


@intrinsic
def fma(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """a·b + c, lane by lane."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value_type = ir.FunctionType(VECTOR_IR_TYPE, [VECTOR_IR_TYPE] * 3)
        function = cgutils.get_or_insert_function(
            builder.module, value_type, f"llvm.fmuladd.v{LANES}f32"
        )
        return builder.call(function, arguments)

    return a(a, b, c), generate_code
