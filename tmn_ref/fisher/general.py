"""The general path: each sample's own gradient, by autograd, which is right for any parameter.

`SelfCheck` uses it on two samples of a batch, to verify the fused rules.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..kernels.backend import Backend
from .batches import Batch
from .rules import MAX_GRADIENT_NUMEL, Layout, Rule, Samples, UnsupportedLayoutError

Tensors = dict[str, Tensor]
Forward = Callable[..., Any]
CHECKED_SAMPLE_COUNT = 2
MAX_COMPARED_NUMEL = 2**15  # of each parameter
HALF_TOLERANCE = 0.2  # in 16 bits
NOISE_FRACTION = 1e-10  # of the largest Fisher: what rounding leaves of a gradient that is zero
SAMPLE_DEPENDENCE_MESSAGE = (
    "per-sample gradients are undefined: a sample's output depends on its batch ({}); "
    "check for batch statistics or dropout in eval mode"
)


def allocate_fisher(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter, dtype=torch.promote_types(parameter.dtype, torch.float32))


def compute_fisher_loop(
    forward: Forward,
    parameters: dict[str, nn.Parameter],
    batch: Batch,
    on_outputs: Callable[[int, Any], None] | None = None,
) -> Tensors:
    """Σ gₙ² by its definition. `on_outputs` gets each sample's index and outputs."""
    totals = {name: allocate_fisher(parameter) for name, parameter in parameters.items()}
    for index in range(len(batch)):
        sample = batch[index : index + 1]
        outputs = sample.compute_outputs(forward)
        if on_outputs:
            on_outputs(index, outputs)
        if (loss := sample.compute_losses(outputs)).requires_grad:
            add_squares(
                totals, torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
            )
    return totals


def add_squares(totals: Tensors, grads: tuple[Tensor | None, ...]) -> None:
    for total, grad in zip(totals.values(), grads, strict=True):
        if grad is not None:
            total.addcmul_(grad.to_dense(), grad.to_dense())


def compute_fisher_vmap(
    model: nn.Module, parameters: dict[str, nn.Parameter], batch: Batch
) -> Tensors:
    """The same sums through `vmap`, which is faster, but which not every model allows."""

    def compute_sample_loss(values: Tensors, *rows: Tensor) -> Tensor:
        remaining_rows = iter(rows)
        sample = batch.map_tensors(lambda _: next(remaining_rows)[None])
        outputs = sample.compute_outputs(
            lambda *a, **k: torch.func.functional_call(model, values, a, k)
        )
        return sample.compute_losses(outputs).sum()

    totals = {name: allocate_fisher(parameter) for name, parameter in parameters.items()}
    values = {name: parameter.detach() for name, parameter in parameters.items()}
    compute_grads = torch.vmap(lambda *rows: torch.func.grad(compute_sample_loss)(values, *rows))
    chunk_size = max(1, MAX_GRADIENT_NUMEL // max(1, sum(p.numel() for p in parameters.values())))
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        for start in range(0, len(batch), chunk_size):
            for name, grads in compute_grads(*batch[start : start + chunk_size].tensors).items():
                totals[name] += grads.to(totals[name].dtype).square().sum(0)
    return totals


def get_tolerance(parameters: dict[str, nn.Parameter]) -> float:
    """The relative error that a correct method may have. A wrong one has about 1."""
    return 1e-2 if min(p.itemsize for p in parameters.values()) >= 4 else HALF_TOLERANCE


def sum_per_parameter(tensors: dict[str, Tensor]) -> dict[str, float]:
    """With one synchronization of the device, not one for each."""
    sums = [tensor.sum() for tensor in tensors.values()]
    values = torch.stack([value.to(sums[0].device) for value in sums]).tolist() if sums else []
    return dict(zip(tensors, values, strict=True))


class SelfCheck:
    """The exact Fisher of the sample with the largest loss in each half of a batch.

    Only the largest rows of each parameter's are kept.
    """

    def __init__(
        self,
        forward: Forward,
        parameters: dict[str, nn.Parameter],
        batch: Batch,
        outputs: Any,
        losses: Tensor,
        tolerance: float,
    ) -> None:
        self.parameters, self.sample_count = parameters, len(batch)
        self.tolerance = tolerance
        front, back = losses.detach().abs().tensor_split(CHECKED_SAMPLE_COUNT)
        first = int(front.argmax())
        last = len(front) + int(back.argmax()) if len(back) else first
        self.selection = slice(first, last + 1, max(1, last - first))

        def check_outputs(index: int, alone: Any) -> None:
            index = (first, last)[index]
            loss = batch[index : index + 1].compute_losses(alone)
            self.check_sample_independence((outputs, losses), (alone, loss), index)

        try:
            exact = compute_fisher_loop(forward, parameters, batch[self.selection], check_outputs)
        except ValueError as error:
            if "more than 1 value per channel" in str(error):
                raise ValueError(SAMPLE_DEPENDENCE_MESSAGE.format(error)) from error
            raise
        self.rows = {name: find_largest_rows(fisher) for name, fisher in exact.items()}
        self.expected = {name: fisher[self.rows[name]] for name, fisher in exact.items()}
        self.sums = sum_per_parameter(self.expected)
        self.noise_level = NOISE_FRACTION * max(self.sums.values())

    def check_sample_independence(self, batched: Any, single: Any, index: int) -> None:
        for whole, alone in zip(tree_leaves(batched), tree_leaves(single), strict=False):
            is_comparable = isinstance(alone, Tensor) and alone.is_floating_point() and alone.dim()
            if (
                is_comparable
                and len(alone) == 1
                and whole.shape == (self.sample_count, *alone.shape[1:])
            ):
                row, alone = (
                    t.detach().float().nan_to_num(0, 0, 0) for t in (whole[index], alone[0])
                )
                # A loss near zero has a large relative error, so it is compared with the batch's.
                scale = (
                    (row if row.numel() > 2**10 else whole.detach().float().nan_to_num(0, 0, 0))
                    .square()
                    .mean()
                    .sqrt()
                )
                if (
                    error := (row - alone).square().mean().sqrt()
                ) > self.tolerance / 10 * scale + 1e-6:
                    cause = f"that of sample {index} differs by {error:.2g} when it is alone"
                    raise ValueError(SAMPLE_DEPENDENCE_MESSAGE.format(cause))

    def find_layout(
        self, name: str, rule: Rule, grad_outputs: list[Tensor], backend: Backend
    ) -> Layout | None:
        """The layout under which the rule gives the exact result, if there is one."""
        for layout in Layout if self.sums[name] else ():
            actual = allocate_fisher(self.parameters[name])
            try:
                rule.accumulate(
                    actual,
                    Samples(self.sample_count, layout, backend, self.selection),
                    *grad_outputs,
                )
            except UnsupportedLayoutError:
                continue
            if (
                actual[self.rows[name]] - self.expected[name]
            ).abs().sum() <= self.tolerance * self.sums[name]:
                return layout
        return None


def find_largest_rows(fisher: Tensor) -> Any:
    """An index for `fisher`."""
    if fisher.numel() <= MAX_COMPARED_NUMEL:
        return ...
    row_count = max(1, MAX_COMPARED_NUMEL // fisher[0].numel())
    return fisher[:, None].sum(list(range(1, fisher.dim() + 1))).topk(row_count).indices
