"""The Numba kernels of `consolidated_update` and `masked_update`, which have the formulas.

`table` is `multi_tensor.build_pointer_table`'s. `storage` is an empty array of the parameters'
dtype, with uint16 for bfloat16.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic

from .adam import HASH_MULTIPLIER, HASH_STEP_INCREMENT, MAX_WEIGHT, AdamStepParams
from .cpu import compile_kernel, run_on_threads, to_pointer
from .masked_update import MAX_GATE_LOGIT

MIN_ELEMENTS_PER_THREAD = 32_768
STORAGE_DTYPES = {torch.float32: np.float32, torch.float64: np.float64, torch.bfloat16: np.uint16}
CHUNK_SIZE = 4096  # elements
INT32 = ir.IntType(32)
SEED_INCREMENT = int(HASH_STEP_INCREMENT)
WEIGHT_LIMIT = np.float32(int(MAX_WEIGHT))  # see `clamp_to_finite`
GATE_LOGIT_LIMIT = int(MAX_GATE_LOGIT)


@intrinsic
def load(typing_context: Any, pointer: Any, index: Any) -> Any:
    """`pointer[index]`, widened to float32 if it is bfloat16."""
    is_bfloat16 = pointer.dtype == numba.uint16

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = builder.load(builder.gep(arguments[0], [arguments[1]]))
        if not is_bfloat16:
            return value
        return builder.bitcast(builder.shl(builder.zext(value, INT32), INT32(16)), ir.FloatType())

    return (numba.float32 if is_bfloat16 else pointer.dtype)(pointer, index), generate


@intrinsic
def store(typing_context: Any, pointer: Any, index: Any, value: Any, seed: Any) -> Any:
    """`pointer[index] = value`, with stochastic rounding to bfloat16.

    It is LLVM code because Numba widens integers to 64 bits, which halves the vectors.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, offset, result, bits = arguments
        if pointer.dtype == numba.uint16:
            bits = builder.add(builder.trunc(offset, INT32), bits)
            for _ in range(2):
                bits = builder.xor(bits, builder.lshr(bits, INT32(16)))
                bits = builder.mul(bits, INT32(int(HASH_MULTIPLIER)))
            is_number = builder.fcmp_ordered("ord", result, result)
            noise = builder.select(is_number, builder.lshr(bits, INT32(16)), INT32(0))
            rounded = builder.lshr(builder.add(builder.bitcast(result, INT32), noise), INT32(16))
            result = builder.trunc(rounded, ir.IntType(16))
        builder.store(result, builder.gep(address, [offset]))

    value_type = numba.float32 if pointer.dtype == numba.uint16 else pointer.dtype
    return numba.none(pointer, numba.int64, value_type, numba.uint32), generate


@compile_kernel()
def advance_steps(table: Any, coefficients: Any, scalars: tuple[float, ...]) -> None:
    """Increment each parameter's step count, and fill its row of `coefficients`."""
    lr, beta1, beta2, eps, l2_decay, decoupled_decay, first_scalar, second_scalar = scalars
    for row in range(len(table)):
        step = to_pointer(table[row, 2], np.float32)
        step[0] += 1
        correction2_sqrt = np.sqrt(1 - beta2 ** np.float64(step[0]))
        step_size = lr * correction2_sqrt / (1 - beta1 ** np.float64(step[0]))
        values = 1 - beta1, 1 - beta2, step_size, eps * correction2_sqrt
        for i, value in enumerate(
            (*values, l2_decay, lr * decoupled_decay, first_scalar, second_scalar)
        ):
            coefficients[row, i] = value


@compile_kernel()
def get_thread_range(offsets: Any, row: int, thread_index: int, thread_count: int) -> range:
    """The start of each chunk of one parameter that one thread updates."""
    size = -(-offsets[-1] // (32 * thread_count)) * 32  # no two threads write to one cache line
    start = max(0, thread_index * size - offsets[row])
    return range(start, min(offsets[row + 1], (thread_index + 1) * size) - offsets[row], CHUNK_SIZE)


@compile_kernel()
def get_chunk_pointer(address: int, start: int, placeholder: Any) -> Any:
    """An operand from element `start` on, or `placeholder` if it is absent.

    A branch on an absent operand inside a loop would stop it from vectorizing.
    """
    chunk_address = address + start * placeholder.itemsize
    if address == 0:
        chunk_address = np.int64(placeholder.ctypes.data)
    return to_pointer(chunk_address, placeholder.dtype.type)


@compile_kernel()
def get_rounding_seed(step_address: int, start: int) -> Any:
    return np.uint32(start + np.int64(to_pointer(step_address, np.float32)[0]) * SEED_INCREMENT)


@compile_kernel(inline="always")
def adam_cpu(grad: float, exp_avg: Any, exp_avg_sq: Any, i: int, rates: Any, seed: int) -> float:
    one_minus_beta1, one_minus_beta2, step_size, eps = rates
    beta2 = np.float32(1) - one_minus_beta2
    average, average_square = load(exp_avg, i), load(exp_avg_sq, i)
    average += one_minus_beta1 * (grad - average)
    average_square = beta2 * average_square + one_minus_beta2 * grad * grad
    store(exp_avg, i, average, seed)
    store(exp_avg_sq, i, average_square, seed)
    return step_size * average / (np.sqrt(average_square) + eps)


@compile_kernel(inline="always")
def compute_sigmoid(x: float, dtype: Any) -> float:
    """σ(x) for |x| ≤ 20, to 5e-7. libm's exp would stop the loop from vectorizing.

    exp(x/8) is p/q, its Padé approximant of order 6, so σ(x) = p⁸ / (p⁸ + q⁸).
    """
    r = dtype(1 / 8) * x
    r2 = r * r
    even = dtype(1) + r2 * (dtype(5 / 44) + r2 * (dtype(1 / 792) + r2 * dtype(1 / 665280)))
    odd = r * (dtype(1 / 2) + r2 * (dtype(1 / 66) + r2 * dtype(1 / 15840)))
    p, q = even + odd, even - odd
    p, q = p * p, q * q
    p, q = p * p, q * q
    p, q = p * p, q * q
    return p / (p + q)


@compile_kernel()
def _consolidated_update_cpu_kernel(
    thread_index: int, thread_count: int, table: Any, offsets: Any, coefficients: Any, storage: Any
) -> None:
    zeros, unused = np.zeros(CHUNK_SIZE, storage.dtype), np.zeros(CHUNK_SIZE, storage.dtype)
    for row in range(len(table)):
        addresses, scalars = table[row], coefficients[row]
        rates = scalars[0], scalars[1], scalars[2], scalars[3]
        l2_decay, decoupled_decay, twice_strength = scalars[4], scalars[5], scalars[6] + scalars[6]
        starts = get_thread_range(offsets, row, thread_index, thread_count)
        for start in starts:
            seed = get_rounding_seed(addresses[2], start)
            param = get_chunk_pointer(addresses[0], start, unused)
            grad = get_chunk_pointer(addresses[1], start, zeros)
            exp_avg = get_chunk_pointer(addresses[3], start, unused)
            exp_avg_sq = get_chunk_pointer(addresses[4], start, unused)
            fisher = get_chunk_pointer(addresses[5], start, zeros)
            anchor = get_chunk_pointer(addresses[6], start, zeros)
            path = get_chunk_pointer(addresses[7], start, unused)
            for i in range(min(CHUNK_SIZE, starts.stop - start)):
                weight, gradient = load(param, i), load(grad, i)
                finite_weight = min(max(weight, -WEIGHT_LIMIT), WEIGHT_LIMIT)
                penalty_grad = twice_strength * load(fisher, i) * (finite_weight - load(anchor, i))
                total_grad = gradient + l2_decay * finite_weight + penalty_grad
                update = adam_cpu(total_grad, exp_avg, exp_avg_sq, i, rates, seed)
                update += decoupled_decay * finite_weight
                store(param, i, weight - update, seed)
                store(path, i, load(path, i) + gradient * update, seed)


@compile_kernel()
def _masked_update_cpu_kernel(
    thread_index: int, thread_count: int, table: Any, offsets: Any, coefficients: Any, storage: Any
) -> None:
    dtype = coefficients.dtype.type  # a Python float would upcast the whole loop to float64
    limit = dtype(GATE_LOGIT_LIMIT)
    none_frozen, unused = np.zeros(CHUNK_SIZE, np.uint8), np.zeros(CHUNK_SIZE, storage.dtype)
    for row in range(len(table)):
        addresses, scalars = table[row], coefficients[row]
        rates = scalars[0], scalars[1], scalars[2], scalars[3]
        l2_decay, decoupled_decay, scale, sparsity = scalars[4], scalars[5], scalars[6], scalars[7]
        starts = get_thread_range(offsets, row, thread_index, thread_count)
        for start in starts:
            seed, count = (
                get_rounding_seed(addresses[2], start),
                min(CHUNK_SIZE, starts.stop - start),
            )
            param = get_chunk_pointer(addresses[0], start, unused)
            grad = get_chunk_pointer(addresses[1], start, unused)
            exp_avg = get_chunk_pointer(addresses[3], start, unused)
            exp_avg_sq = get_chunk_pointer(addresses[4], start, unused)
            frozen = get_chunk_pointer(addresses[5], start, none_frozen)
            embedding = get_chunk_pointer(addresses[6], start, unused)
            embedding_exp_avg = get_chunk_pointer(addresses[7], start, unused)
            embedding_exp_avg_sq = get_chunk_pointer(addresses[8], start, unused)
            for i in range(count if addresses[6] else 0):
                value = load(embedding, i)
                gate = compute_sigmoid(min(max(scale * value, -limit), limit), dtype)
                penalty = sparsity * gate if frozen[i] == 0 else dtype(0)
                gradient = (load(grad, i) * load(param, i) + penalty) * scale * (dtype(1) - gate)
                value -= adam_cpu(gradient, embedding_exp_avg, embedding_exp_avg_sq, i, rates, seed)
                store(embedding, i, value, seed)
            for i in range(count):
                weight = load(param, i)
                finite_weight = min(max(weight, -WEIGHT_LIMIT), WEIGHT_LIMIT)
                total_grad = load(grad, i) + l2_decay * finite_weight
                update = adam_cpu(total_grad, exp_avg, exp_avg_sq, i, rates, seed)
                update += decoupled_decay * finite_weight
                store(param, i, weight - update if frozen[i] == 0 else weight, seed)


@compile_kernel(parallel=True)
def _consolidated_update_cpu_threads(
    thread_count: int, table: Any, offsets: Any, coefficients: Any, storage: Any
) -> None:
    for i in numba.prange(thread_count):
        _consolidated_update_cpu_kernel(
            np.int64(i), thread_count, table, offsets, coefficients, storage
        )


@compile_kernel(parallel=True)
def _masked_update_cpu_threads(
    thread_count: int, table: Any, offsets: Any, coefficients: Any, storage: Any
) -> None:
    for i in numba.prange(thread_count):
        _masked_update_cpu_kernel(np.int64(i), thread_count, table, offsets, coefficients, storage)


KERNELS: dict[str, tuple[Callable[..., None], Callable[..., None]]] = {
    "consolidated_update": (_consolidated_update_cpu_kernel, _consolidated_update_cpu_threads),
    "masked_update": (_masked_update_cpu_kernel, _masked_update_cpu_threads),
}


def launch_update(
    name: str, table: np.ndarray, dtype: torch.dtype, adam: AdamStepParams, scalars: tuple[Any, ...]
) -> None:
    values = adam.lr, *adam.betas, adam.eps, *adam.get_decay_rates(), *(*scalars, 0)[:2]
    compute_dtype = np.float64 if dtype == torch.float64 else np.float32
    coefficients = np.empty((len(table), len(values)), compute_dtype)
    advance_steps(table, coefficients, tuple(map(float, values)))
    offsets = np.cumulative_sum(table[:, -2], include_initial=True)
    arguments = table, offsets, coefficients, np.empty(0, STORAGE_DTYPES[dtype])
    run_on_threads(*KERNELS[name], int(offsets[-1]) // MIN_ELEMENTS_PER_THREAD, *arguments)
