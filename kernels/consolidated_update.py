"""The step of D' or C in one pass, with the penalty λ·Σ F·(θ − θ*)² of eq. 1 and 4.

    Δ = Adam(g + 2λ·F·(θ − θ*)), plus the weight decay
    θ ← θ − Δ
    path ← path + g·Δ        SI's path integral: the weight's contribution to the loss decrease

`fisher` is F, whichever rule estimated it, `anchor` is θ*, and `strength` is λ.
In float32 the memory traffic is 36 bytes per weight: six values in, three out. Without F it is 28.
"""

from __future__ import annotations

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
from .backend import Backend, jit, tl
from .multi_tensor import (
    Columns,
    Plan,
    UpdateOperator,
    load_block,
    run_block,
    run_update,
    store_block,
)


def consolidated_update_reference(
    param: Tensor,
    grad: Tensor,
    step: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    fisher: Tensor | None,
    anchor: Tensor | None,
    path: Tensor | None,
    adam: AdamStepParams,
    strength: float,
) -> None:
    """One parameter's step. Only bfloat16 is upcast, and rounded with `step` as the seed."""
    step += 1
    weight, (l2_decay, decoupled_decay) = upcast(param), adam.get_decay_rates()
    finite_weight = clamp_to_finite(weight)
    total_grad = grad + l2_decay * finite_weight
    if fisher is not None and anchor is not None:
        total_grad += 2 * strength * upcast(fisher) * (finite_weight - anchor)
    update = compute_adam_update_reference(total_grad, exp_avg, exp_avg_sq, step, adam)
    update += adam.lr * decoupled_decay * finite_weight
    store_with_stochastic_rounding(param, weight - update, step)
    if path is not None:
        store_with_stochastic_rounding(path, path + grad * update, step)


@jit
def _update_block(
    addresses: tl.tuple,
    block: tl.tuple,  # its start, offsets and element count, and the step count
    coefficients: tl.tuple,
    DTYPE: tl.constexpr,
    ALIGNMENT_BYTES: tl.constexpr,
) -> None:
    """The reference, on one block. `coefficients` has Adam's four, then those unpacked below."""
    param_ptr, grad_ptr, exp_avg_ptr, exp_avg_sq_ptr, fisher_ptr, anchor_ptr, path_ptr = addresses
    l2_decay, decoupled_decay, strength = coefficients[4:7]  # `decoupled_decay` includes lr
    weight = load_block(param_ptr, block, DTYPE, ALIGNMENT_BYTES)
    grad = load_block(grad_ptr, block, DTYPE, ALIGNMENT_BYTES)
    exp_avg = load_block(exp_avg_ptr, block, DTYPE, ALIGNMENT_BYTES)
    exp_avg_sq = load_block(exp_avg_sq_ptr, block, DTYPE, ALIGNMENT_BYTES)
    fisher = load_block(fisher_ptr, block, DTYPE, ALIGNMENT_BYTES)
    anchor = load_block(anchor_ptr, block, DTYPE, ALIGNMENT_BYTES)

    finite_weight = clamp_to_finite_triton(weight)
    total_grad = grad + l2_decay * finite_weight + 2 * strength * fisher * (finite_weight - anchor)
    update, exp_avg, exp_avg_sq = compute_adam_update_triton(
        total_grad, exp_avg, exp_avg_sq, coefficients
    )
    update += decoupled_decay * finite_weight

    store_block(param_ptr, weight - update, block, DTYPE, ALIGNMENT_BYTES)
    store_block(exp_avg_ptr, exp_avg, block, DTYPE, ALIGNMENT_BYTES)
    store_block(exp_avg_sq_ptr, exp_avg_sq, block, DTYPE, ALIGNMENT_BYTES)
    if path_ptr != 0:
        path = load_block(path_ptr, block, DTYPE, ALIGNMENT_BYTES)
        store_block(path_ptr, path + grad * update, block, DTYPE, ALIGNMENT_BYTES)


@jit
def _consolidated_update_kernel(
    operand_table_ptr: tl.tensor,
    block_to_row_ptr: tl.tensor,
    coefficients_ptr: tl.tensor,
    STORAGE_DTYPE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """The operand table has a row of addresses for each parameter. A program updates one block."""
    OPERAND_COUNT: tl.constexpr = 8  # the length of `OPERATOR.operand_names`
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
    name="consolidated_update",
    operand_names=("param", "grad", "step", "exp_avg", "exp_avg_sq", "fisher", "anchor", "path"),
    read_only_names=("grad", "fisher", "anchor"),
    reference=consolidated_update_reference,
    triton_kernel=_consolidated_update_kernel,
)


def consolidated_update(
    columns: Columns,
    adam: AdamStepParams,
    strength: float,
    backend: Backend = "auto",
    plan: Plan | None = None,
) -> Plan:
    """Update many parameters and their optimizer state in place.

    Args:
        columns: For each operand, a list with one entry for each parameter. `step` is a 0-d
            float32 count of the steps so far. `param` is float32, float64 or bfloat16. `grad`,
            `exp_avg` and `exp_avg_sq` have its shape, as do the optional `fisher`, `anchor` and
            `path`, whose entries may be None. A `fisher` requires an `anchor`.
        adam: The hyperparameters.
        strength: λ.
        backend: "auto", "triton", "numba" or "torch".
        plan: The result of the previous call, which saves validating the same layouts again.
    """
    return run_update(OPERATOR, columns, adam, (strength,), backend, plan)
