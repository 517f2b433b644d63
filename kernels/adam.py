"""Adam's arithmetic and the rounding to bfloat16, shared by both update operators.

    exp_avg    ← β1·exp_avg + (1 − β1)·g
    exp_avg_sq ← β2·exp_avg_sq + (1 − β2)·g²
    Adam(g)    = lr · (exp_avg / (1 − β1ᵗ)) / (√(exp_avg_sq / (1 − β2ᵗ)) + ε)

Rounding to the nearest bfloat16 would discard any update under 0.2% to 0.4% of a value. So results
are rounded stochastically: a hash of the element's index and the step count is added to the 16 bits
that are dropped. It is the same on every replica, and after a checkpoint.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .backend import constexpr, jit, tl

HASH_MULTIPLIER = constexpr(0x45D9F3B)
HASH_STEP_INCREMENT = constexpr(0x3C6EF372)
MAX_WEIGHT = constexpr(10**18)
STEP_COLUMN = constexpr(2)  # of the pointer table
COEFFICIENT_COUNT = constexpr(8)  # per parameter: see `_advance_steps_kernel`


class AdamStepParams(NamedTuple):
    """The hyperparameters of one step. A CUDA graph follows an `lr` that is a device tensor."""

    lr: float | Tensor
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    decoupled_weight_decay: bool = False

    def get_decay_rates(self) -> tuple[float, float]:
        """The L2 coefficient that joins the gradient, and AdamW's. One of them is zero."""
        return (0.0, self.weight_decay) if self.decoupled_weight_decay else (self.weight_decay, 0.0)


def compute_adam_update_reference(
    grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: Tensor, adam: AdamStepParams
) -> Tensor:
    """Update the moments in place, and return Adam(grad). `step` is t, counted from 1."""
    beta1, beta2 = adam.betas
    new_exp_avg = beta1 * upcast(exp_avg) + (1 - beta1) * grad
    new_exp_avg_sq = beta2 * upcast(exp_avg_sq) + (1 - beta2) * grad**2
    store_with_stochastic_rounding(exp_avg, new_exp_avg, step)
    store_with_stochastic_rounding(exp_avg_sq, new_exp_avg_sq, step)
    correction1, correction2 = (
        -torch.expm1(step.to(grad.dtype) * compute_log(beta)) for beta in adam.betas
    )
    return adam.lr / correction1 * new_exp_avg / ((new_exp_avg_sq / correction2).sqrt() + adam.eps)


def compute_log(beta: float) -> float:
    return math.log(max(beta, 1e-300))


def upcast(tensor: Tensor) -> Tensor:
    """In the dtype of the arithmetic: float32, or float64."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def clamp_to_finite(weight: Tensor) -> Tensor:
    """For the decay and the penalty, in which 0 · ∞ would turn a masked logit into NaN."""
    return weight.clamp(-float(int(MAX_WEIGHT)), float(int(MAX_WEIGHT)))


def store_with_stochastic_rounding(destination: Tensor, value: Tensor, step: Tensor) -> None:
    """Copy `value`, with stochastic rounding if `destination` is bfloat16."""
    if destination.dtype == torch.bfloat16:
        bits = torch.arange(value.numel(), device=value.device).view(value.shape)
        bits = bits + step.long() * int(HASH_STEP_INCREMENT) & 0xFFFFFFFF
        for _ in range(2):
            bits = (bits ^ bits >> 16) * int(HASH_MULTIPLIER) & 0xFFFFFFFF
        rounded = (value.float().view(torch.int32) + (bits >> 16).int()) & -(2**16)
        value = torch.where(value.isnan(), value, rounded.view(torch.float32))
    destination.copy_(value)


@jit(do_not_specialize=["row_count"])
def _advance_steps_kernel(
    operand_table_ptr: tl.tensor,
    coefficients_ptr: tl.tensor,
    row_count: tl.int32,
    lr_ptr: tl.tensor,
    lr: tl.float64,
    log_beta1: tl.float64,
    log_beta2: tl.float64,
    eps: tl.float64,
    l2_decay: tl.float64,
    decoupled_decay: tl.float64,
    first_scalar_ptr: tl.tensor,
    first_scalar: tl.float64,
    second_scalar: tl.float64,
    COLUMN_COUNT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Increment each parameter's step count, and compute its coefficients in float64.

    The two scalars are the operator's own. A pointer that is not None overrides the value after it.
    """
    rows = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = rows < row_count
    step_ptrs = tl.load(operand_table_ptr + rows * COLUMN_COUNT + STEP_COLUMN, mask=mask).to(
        tl.pointer_type(tl.float32)
    )
    step = tl.load(step_ptrs, mask=mask, other=0.0) + 1
    tl.store(step_ptrs, step, mask=mask)

    ones = tl.full((BLOCK_SIZE,), 1, tl.float64)
    rate = ones * (lr if lr_ptr is None else tl.load(lr_ptr))
    first = ones * (first_scalar if first_scalar_ptr is None else tl.load(first_scalar_ptr))
    correction1 = 1 - tl.exp(step.to(tl.float64) * log_beta1)
    correction2_sqrt = tl.sqrt(1 - tl.exp(step.to(tl.float64) * log_beta2))
    coefficients = (
        1 - tl.exp(ones * log_beta1),
        1 - tl.exp(ones * log_beta2),
        rate * correction2_sqrt / correction1,
        correction2_sqrt * eps,
        ones * l2_decay,
        rate * decoupled_decay,
        first,
        ones * second_scalar,
    )
    for i in tl.static_range(COEFFICIENT_COUNT):
        tl.store(coefficients_ptr + rows * COEFFICIENT_COUNT + i, coefficients[i], mask=mask)


@jit
def compute_adam_update_triton(
    grad: tl.tensor, exp_avg: tl.tensor, exp_avg_sq: tl.tensor, coefficients: tl.tuple
) -> tl.tuple:
    """Adam(grad), and the new moments."""
    one_minus_beta1, one_minus_beta2, step_size, eps = coefficients[:4]
    exp_avg += one_minus_beta1 * (grad - exp_avg)
    exp_avg_sq = (1 - one_minus_beta2) * exp_avg_sq + one_minus_beta2 * grad * grad
    return step_size * exp_avg / (tl.sqrt(exp_avg_sq) + eps), exp_avg, exp_avg_sq


@jit
def clamp_to_finite_triton(weight: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(weight, -1.0 * MAX_WEIGHT), 1.0 * MAX_WEIGHT)


@jit
def compute_rounding_noise(offsets: tl.tensor, step: tl.tensor) -> tl.tensor:
    """16 pseudorandom bits for each element."""
    bits = offsets.to(tl.uint32) + step.to(tl.uint32) * HASH_STEP_INCREMENT
    bits = (bits ^ bits >> 16) * HASH_MULTIPLIER
    bits = (bits ^ bits >> 16) * HASH_MULTIPLIER
    return bits >> 16
