"""The generator's whole step in one pass (eq. 7 and 9).

The network computes with w·gate, where gate = σ(s·e) is the paper's mask m: in Triton, `mask` means
a bounds check. Autograd gives only g = ∂L/∂w. That is enough for e too,
since ∂L/∂e = g · w · s·(1 − gate):

    ∂e = (g·w + sparsity·free·gate) · s·(1 − gate)      the second term is R_M's, eq. 9
    w ← w − free·Adam(g)                                eq. 7, gating the update, not the gradient
    e ← e − Adam(∂e)                                    never gated: a task may use a frozen weight

`free` is 1 − m<t, and `sparsity` here is R_M's weight divided by eq. 9's denominator, Σ free.
In float32 the memory traffic is 53 bytes per weight: seven values and a flag in, six values out.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .adam import (
    AdamStepParams,
    clamp_to_finite,
    clamp_to_finite_triton,
    compute_adam_update_reference,
    compute_adam_update_triton,
    store_with_stochastic_rounding,
    upcast,
)
from .backend import Backend, constexpr, jit, tl
from .multi_tensor import (
    Columns,
    Plan,
    UpdateOperator,
    load_block,
    run_block,
    run_update,
    store_block,
)

# s·e is clamped to ±20. σ is then within 2e-9 of 0 or 1, and its products stay clear of
# denormal numbers, which are many times slower on some processors.
MAX_GATE_LOGIT = constexpr(20)


def masked_update_reference(
    param: Tensor,
    grad: Tensor,
    step: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    frozen: Tensor | None,
    embedding: Tensor | None,
    embedding_exp_avg: Tensor,
    embedding_exp_avg_sq: Tensor,
    adam: AdamStepParams,
    scale: float | Tensor,
    sparsity: float,
) -> None:
    """One parameter's step. Only bfloat16 is upcast, and rounded with `step` as the seed."""
    step += 1
    weight, (l2_decay, decoupled_decay) = upcast(param), adam.get_decay_rates()
    finite_weight = clamp_to_finite(weight)
    is_free = torch.ones_like(param, dtype=torch.bool) if frozen is None else ~frozen
    if embedding is not None:
        limit = int(MAX_GATE_LOGIT)
        gate = torch.sigmoid((scale * upcast(embedding)).clamp(-limit, limit))
        embedding_grad = (grad * weight + sparsity * (is_free * gate)) * scale * (1 - gate)
        update = compute_adam_update_reference(
            embedding_grad, embedding_exp_avg, embedding_exp_avg_sq, step, adam
        )
        store_with_stochastic_rounding(embedding, embedding - update, step)
    update = compute_adam_update_reference(
        grad + l2_decay * finite_weight, exp_avg, exp_avg_sq, step, adam
    )
    update += adam.lr * decoupled_decay * finite_weight
    store_with_stochastic_rounding(param, torch.where(is_free, weight - update, weight), step)


@jit
def _update_block(
    addresses: tl.tuple,
    block: tl.tuple,  # its start, offsets and element count, and the step count
    coefficients: tl.tuple,
    DTYPE: tl.constexpr,
    ALIGNMENT_BYTES: tl.constexpr,
) -> None:
    """The reference, on one block. `coefficients` has Adam's four, then those unpacked below."""
    param_ptr, grad_ptr, exp_avg_ptr, exp_avg_sq_ptr, frozen_ptr = addresses[:5]
    embedding_ptr, embedding_exp_avg_ptr, embedding_exp_avg_sq_ptr = addresses[5:]
    l2_decay, decoupled_decay, scale, sparsity = coefficients[4:]  # `decoupled_decay` includes lr
    weight = load_block(param_ptr, block, DTYPE, ALIGNMENT_BYTES)
    grad = load_block(grad_ptr, block, DTYPE, ALIGNMENT_BYTES)
    exp_avg = load_block(exp_avg_ptr, block, DTYPE, ALIGNMENT_BYTES)
    exp_avg_sq = load_block(exp_avg_sq_ptr, block, DTYPE, ALIGNMENT_BYTES)
    embedding = load_block(embedding_ptr, block, DTYPE, ALIGNMENT_BYTES)
    embedding_exp_avg = load_block(embedding_exp_avg_ptr, block, DTYPE, ALIGNMENT_BYTES)
    embedding_exp_avg_sq = load_block(embedding_exp_avg_sq_ptr, block, DTYPE, ALIGNMENT_BYTES)
    # Load the flags in vectors of the same length as the values'. Otherwise their register layouts
    # would differ, and be converted through shared memory.
    flag_alignment: tl.constexpr = max(1, ALIGNMENT_BYTES * 8 // DTYPE.primitive_bitwidth)
    is_free = load_block(frozen_ptr, block, tl.uint8, flag_alignment) == 0

    gate = tl.sigmoid(tl.minimum(tl.maximum(scale * embedding, -MAX_GATE_LOGIT), MAX_GATE_LOGIT))
    embedding_grad = (grad * weight + tl.where(is_free, sparsity * gate, 0.0)) * scale * (1 - gate)
    embedding_update, embedding_exp_avg, embedding_exp_avg_sq = compute_adam_update_triton(
        embedding_grad, embedding_exp_avg, embedding_exp_avg_sq, coefficients
    )
    finite_weight = clamp_to_finite_triton(weight)
    total_grad = grad + l2_decay * finite_weight
    update, exp_avg, exp_avg_sq = compute_adam_update_triton(
        total_grad, exp_avg, exp_avg_sq, coefficients
    )
    weight = tl.where(is_free, weight - (update + decoupled_decay * finite_weight), weight)

    store_block(param_ptr, weight, block, DTYPE, ALIGNMENT_BYTES)
    store_block(exp_avg_ptr, exp_avg, block, DTYPE, ALIGNMENT_BYTES)
    store_block(exp_avg_sq_ptr, exp_avg_sq, block, DTYPE, ALIGNMENT_BYTES)
    if embedding_ptr != 0:
        store_block(embedding_ptr, embedding - embedding_update, block, DTYPE, ALIGNMENT_BYTES)
        store_block(embedding_exp_avg_ptr, embedding_exp_avg, block, DTYPE, ALIGNMENT_BYTES)
        store_block(embedding_exp_avg_sq_ptr, embedding_exp_avg_sq, block, DTYPE, ALIGNMENT_BYTES)


@jit
def _masked_update_kernel(
    operand_table_ptr: tl.tensor,
    block_to_row_ptr: tl.tensor,
    coefficients_ptr: tl.tensor,
    STORAGE_DTYPE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """The operand table has a row of addresses for each parameter. A program updates one block."""
    OPERAND_COUNT: tl.constexpr = 9  # the length of `OPERATOR.operand_names`
    run_block(
        _update_block,
        operand_table_ptr,
        block_to_row_ptr,
        coefficients_ptr,
        OPERAND_COUNT,
        STORAGE_DTYPE,
        BLOCK_SIZE,
    )


OPERATOR = UpdateOperator(
    name="masked_update",
    operand_names=(
        *("param", "grad", "step", "exp_avg", "exp_avg_sq"),
        *("frozen", "embedding", "embedding_exp_avg", "embedding_exp_avg_sq"),
    ),
    read_only_names=("grad", "frozen"),
    reference=masked_update_reference,
    triton_kernel=_masked_update_kernel,
)


def masked_update(
    columns: Columns,
    adam: AdamStepParams,
    scale: float | Tensor,
    sparsity: float,
    backend: Backend = "auto",
    plan: Plan | None = None,
) -> Plan:
    """Update many parameters, their mask embeddings and the optimizer state of both in place.

    Args:
        columns: For each operand, a list with one entry for each parameter. `step` is a 0-d
            float32 count of the steps so far. `param` is float32, float64 or bfloat16. `grad`,
            `exp_avg` and `exp_avg_sq` have its shape, as do the optional `frozen` (bool),
            `embedding`, `embedding_exp_avg` and `embedding_exp_avg_sq`, whose entries may be None.
        adam: The hyperparameters. Weight decay applies to the free weights alone.
        scale: s, as a float or a 0-d tensor.
        sparsity: The weight of R_M, divided by the number of free weights.
        backend: "auto", "triton", "numba" or "torch".
        plan: The result of the previous call, which saves validating the same layouts again.
    """
    return run_update(OPERATOR, columns, adam, (scale, sparsity), backend, plan)
