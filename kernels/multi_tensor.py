"""Run an elementwise update over many parameters in one launch, through a table of addresses.

Operands are given by column: for each name, a list with one tensor, or None, for each parameter.
A `Plan` validates them once, and is reused while their types, shapes and strides stay the same.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._C._dynamo.guards import TensorGuards

from .adam import (
    COEFFICIENT_COUNT,
    STEP_COLUMN,
    AdamStepParams,
    _advance_steps_kernel,
    compute_log,
    compute_rounding_noise,
)
from .backend import Backend, jit, resolve_backend, tl
lazy from . import cpu_updates

Columns = Mapping[str, Sequence[Tensor | None]]
Selector = Callable[[list[Any]], Sequence[Any]]
SUPPORTED_DTYPES = (torch.float32, torch.float64, torch.bfloat16)
PLAIN_TYPES = (Tensor, nn.Parameter)
BLOCK_SIZE = 1024
NUM_WARPS = 4


@dataclass(frozen=True)
class UpdateOperator:
    """An update's implementations. Its first three operands are `param`, `grad` and `step`."""

    name: str
    operand_names: tuple[str, ...]
    read_only_names: tuple[str, ...]
    reference: Callable[..., None]  # of one parameter's operands, `adam` and the scalars
    triton_kernel: Any


class Launch:
    """The parameters of one dtype on one device, and their cached tables."""

    def __init__(self, backend: Backend, rows: list[list[Any]], indices: np.ndarray) -> None:
        """`indices` has the index in the operand list of each entry of `rows`."""
        self.backend, self.device, self.dtype = backend, rows[0][0].device, rows[0][0].dtype
        self.numels = np.array([row[0].numel() for row in rows], np.int64)
        self.is_present = np.array([[operand is not None for operand in row] for row in rows])
        self.indices = indices[self.is_present]
        self.table: Any = None
        self.block_rows: Tensor | None = None

    def build_pointer_table(self, operands: list[Any]) -> np.ndarray:
        """For each parameter: its operands' addresses (0 for None), numel and first block."""
        addresses = np.zeros(self.is_present.shape, np.int64)
        addresses[self.is_present] = [operands[i].data_ptr() for i in self.indices.tolist()]
        if ((addresses == 0) & self.is_present & (self.numels[:, None] > 0)).any():
            raise RuntimeError("a parameter, gradient or state tensor has no storage")
        block_counts = -(-self.numels // BLOCK_SIZE)
        return np.column_stack([addresses, self.numels, block_counts.cumsum() - block_counts])


class Plan:
    """Which parameters share a launch, and which operands must be copied first.

    Its methods take the operands as one list: the columns, concatenated. It keeps none alive.
    """

    def __init__(self, operator: UpdateOperator, operands: list[Any], backend: Backend) -> None:
        names = operator.operand_names
        self.operator, self.backend, self.row_count = operator, backend, len(operands) // len(names)
        indices = np.arange(len(operands)).reshape(len(names), -1).T
        rows = [operands[row :: self.row_count] for row in range(self.row_count)]
        self.reference_rows: list[int] = []
        self.staged_indices: list[int] = []
        rows_by_kind, addresses = defaultdict(list), set()
        for row, tensors in enumerate(rows):
            validate_operands(names, tensors)
            param = tensors[0]
            resolved = resolve_backend(backend, param.device)
            is_plain = all(t is None or type(t) in PLAIN_TYPES for t in tensors)
            # Two rows that share memory must be updated one after the other.
            if (
                resolved == "torch"
                or not is_plain
                or (param.data_ptr() in addresses and param.numel())
            ):
                self.reference_rows.append(row)
                continue
            addresses.add(param.data_ptr())
            rows_by_kind[resolved, param.device, param.dtype].append(row)
            for index, name, tensor in zip(indices[row].tolist(), names, tensors, strict=True):
                if tensor is not None and not is_addressable(name, tensor, param):
                    self.staged_indices.append(index)
        self.launches = [
            Launch(kind[0], [rows[row] for row in members], indices[members])
            for kind, members in rows_by_kind.items()
        ]

        present = [i for i, operand in enumerate(operands) if operand is not None]
        self.select_others = build_selector(
            [i for i, t in enumerate(operands) if type(t) not in PLAIN_TYPES]
        )
        self.other_types = list(map(type, self.select_others(operands)))
        self.select_plain = build_selector([i for i in present if type(operands[i]) in PLAIN_TYPES])
        self.select_written = build_selector(  # autograd may have saved these
            [i for i in present if names[i // self.row_count] in ("param", "embedding")]
        )
        plain = self.select_plain(operands)
        self.layouts = TensorGuards(*plain, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self.addresses = list(map(Tensor.data_ptr, plain))

    def refresh(self, operands: list[Any], backend: Backend) -> bool:
        """Follow operands that have moved. False if a type, dtype, device or layout has changed."""
        if backend != self.backend or len(operands) != self.row_count * len(
            self.operator.operand_names
        ):
            return False
        plain = self.select_plain(operands)
        if list(
            map(type, self.select_others(operands))
        ) != self.other_types or not self.layouts.check(*plain):
            return False
        if (addresses := list(map(Tensor.data_ptr, plain))) != self.addresses:
            self.addresses = addresses
            for launch in self.launches:
                launch.table = None
        return True

    def run(self, operands: list[Any], adam: AdamStepParams, scalars: tuple[Any, ...]) -> None:
        names = self.operator.operand_names
        tensors = list(operands) if self.staged_indices else operands
        for index in self.staged_indices:
            column, row = divmod(index, self.row_count)
            copy = allocate_operand(names[column], operands[row], operands[row].device)
            tensors[index] = copy.copy_(operands[index])
        for launch in self.launches:
            if self.staged_indices:
                launch.table = None
            run = launch_triton if launch.backend == "triton" else launch_numba
            run(self.operator, launch, tensors, adam, scalars)
        for index in self.staged_indices:
            if names[index // self.row_count] not in self.operator.read_only_names:
                operands[index].copy_(tensors[index])
        torch.autograd.graph.increment_version(self.select_written(operands))
        for row in self.reference_rows:
            self.operator.reference(*operands[row :: self.row_count], adam, *scalars)


@torch.no_grad()
def run_update(
    operator: UpdateOperator,
    columns: Columns,
    adam: AdamStepParams,
    scalars: tuple[Any, ...],
    backend: Backend,
    plan: Plan | None,
) -> Plan:
    absent = [None] * len(columns["param"])
    lists = [columns.get(name, absent) for name in operator.operand_names]
    if set(map(len, lists)) != {len(absent)}:
        lengths = {name: len(column) for name, column in columns.items()}
        raise ValueError(f"columns must have one entry for each parameter, got lengths {lengths}")
    operands: list[Any] = []
    for column in lists:
        operands += column
    if plan is None or not plan.refresh(operands, backend):
        plan = Plan(operator, operands, backend)
    plan.run(operands, adam, scalars)
    return plan


def build_selector(indices: list[int]) -> Selector:
    if len(indices) < 2:  # `itemgetter` would not return a tuple
        return lambda operands: [operands[i] for i in indices]
    return itemgetter(*indices)


def validate_operands(names: Sequence[str], tensors: Sequence[Any]) -> None:
    operands = dict(zip(names, tensors, strict=True))
    required = ["step", "param", "grad", "exp_avg", "exp_avg_sq"]
    required += ["anchor"] * (operands.get("fisher") is not None)
    required += ["embedding_exp_avg", "embedding_exp_avg_sq"] * (
        operands.get("embedding") is not None
    )
    for name, tensor in operands.items():
        if tensor is None and name not in required:
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if tensor.layout != torch.strided:
            raise ValueError(f"{name} must be dense, not sparse, got {tensor.layout}")
        shape = () if name == "step" else tuple(operands["param"].shape)
        if tensor.shape != shape:
            raise ValueError(f"{name} must have the shape {shape}, got {tuple(tensor.shape)}")
    validate_dtype(operands["param"])


def validate_dtype(param: Tensor) -> None:
    if param.dtype not in SUPPORTED_DTYPES:
        raise ValueError(f"parameters must be float32, float64 or bfloat16, got {param.dtype}")


def allocate_operand(name: str, param: Tensor, device: torch.device | str) -> Tensor:
    """An uninitialized operand with the dtype and the strides that the kernels assume."""
    if name == "step":
        return torch.empty((), dtype=torch.float32, device=device)
    return torch.empty_like(param, dtype=torch.bool if name == "frozen" else None, device=device)


def is_addressable(name: str, tensor: Tensor, param: Tensor) -> bool:
    """Whether the memory at its address holds its values, laid out as by `allocate_operand`."""
    if tensor.device != param.device or tensor._is_zerotensor() or tensor.is_neg():
        return False
    if tensor.dtype == param.dtype and name not in ("step", "frozen") and param.is_contiguous():
        return tensor.is_contiguous()
    expected = allocate_operand(name, param, "meta")
    dimensions = zip(tensor.shape, tensor.stride(), expected.stride(), strict=True)
    return tensor.dtype == expected.dtype and all(a == b for size, a, b in dimensions if size > 1)


def launch_numba(
    operator: UpdateOperator,
    launch: Launch,
    tensors: list[Any],
    adam: AdamStepParams,
    scalars: tuple[Any, ...],
) -> None:
    if launch.table is None:
        launch.table = launch.build_pointer_table(tensors)
    cpu_updates.launch_update(operator.name, launch.table, launch.dtype, adam, scalars)


def launch_triton(
    operator: UpdateOperator,
    launch: Launch,
    tensors: list[Any],
    adam: AdamStepParams,
    scalars: tuple[Any, ...],
) -> None:
    device, is_cuda = launch.device, launch.device.type == "cuda"

    def upload_array(array: np.ndarray) -> Tensor:
        """A copy from pinned memory does not block, and a CUDA graph can capture it."""
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(device, non_blocking=True) if is_cuda else tensor

    def split_scalar(value: float | Tensor) -> tuple[Tensor | None, float]:
        is_on_device = isinstance(value, Tensor) and value.device == device
        return (value, 0.0) if is_on_device else (None, float(value))  # type: ignore[return-value]

    with torch.cuda.device(device if is_cuda else -1):
        # A graph must own its tables: the cached ones are freed when an address changes.
        is_capturing = is_cuda and torch.cuda.is_current_stream_capturing()
        table, block_rows = launch.table, launch.block_rows
        if is_capturing or launch.table is None:
            table = upload_array(launch.build_pointer_table(tensors))
        if is_capturing or block_rows is None:
            rows = np.arange(len(launch.numels), dtype=np.int32)
            block_rows = upload_array(rows.repeat(-(-launch.numels // BLOCK_SIZE)))
        launch.table, launch.block_rows = (None, None) if is_capturing else (table, block_rows)

        row_count, column_count = table.shape
        compute_dtype = torch.promote_types(launch.dtype, torch.float32)
        coefficients = table.new_empty(row_count, int(COEFFICIENT_COUNT), dtype=compute_dtype)
        _advance_steps_kernel[(-(-row_count // 128),)](
            table,
            coefficients,
            row_count,
            *split_scalar(adam.lr),
            *map(compute_log, adam.betas),
            adam.eps,
            *adam.get_decay_rates(),
            *split_scalar(scalars[0]),
            float(scalars[1]) if len(scalars) > 1 else 0.0,
            COLUMN_COUNT=column_count,
            BLOCK_SIZE=128,
            enable_fp_fusion=True,
        )
        operator.triton_kernel[(len(block_rows),)](
            table,
            block_rows,
            coefficients,
            # bfloat16 is converted by shifts, which Triton's interpreter can run too.
            STORAGE_DTYPE={8: tl.float64, 4: tl.float32, 2: tl.uint16}[launch.dtype.itemsize],
            BLOCK_SIZE=BLOCK_SIZE,
            num_warps=NUM_WARPS,
            enable_fp_fusion=True,
        )


@jit
def run_block(
    update_block: tl.constexpr,
    operand_table_ptr: tl.tensor,
    block_to_row_ptr: tl.tensor,
    coefficients_ptr: tl.tensor,
    OPERAND_COUNT: tl.constexpr,
    STORAGE_DTYPE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Call `update_block(addresses, block, coefficients)` on this program's elements.

    `addresses` omits that of `step`. `block` is for `load_block` and `store_block`.
    """
    row = tl.load(block_to_row_ptr + tl.program_id(0))
    row_ptr = operand_table_ptr + row * (OPERAND_COUNT + 2)
    addresses: tl.tuple = ()
    address_bits = tl.zeros((), tl.int64)
    for i in tl.static_range(OPERAND_COUNT):
        if i != STEP_COLUMN:
            addresses += (tl.load(row_ptr + i),)
            address_bits |= addresses[len(addresses) - 1]
    coefficients: tl.tuple = ()
    for i in tl.static_range(COEFFICIENT_COUNT):
        coefficients += (tl.load(coefficients_ptr + row * COEFFICIENT_COUNT + i),)
    numel = tl.load(row_ptr + OPERAND_COUNT)
    start = (tl.program_id(0) - tl.load(row_ptr + OPERAND_COUNT + 1)) * BLOCK_SIZE
    step = tl.load(tl.load(row_ptr + STEP_COLUMN).to(tl.pointer_type(tl.float32)))

    # 16-byte loads need aligned addresses, and a mask that is the same for neighboring elements.
    if (address_bits % 16 == 0) & (start + BLOCK_SIZE <= numel):
        block = start, tl.arange(0, BLOCK_SIZE), BLOCK_SIZE, step
        update_block(addresses, block, coefficients, STORAGE_DTYPE, ALIGNMENT_BYTES=16)
    else:  # in parts, so that scalar loads need no more registers
        count = tl.minimum(numel - start, BLOCK_SIZE).to(tl.int32)
        for first in range(0, count, 256):
            part = start + first, tl.arange(0, 256), count - first, step
            update_block(addresses, part, coefficients, STORAGE_DTYPE, ALIGNMENT_BYTES=1)


@jit
def get_block_pointers(
    address: tl.tensor, block: tl.tuple, DTYPE: tl.constexpr, ALIGNMENT_BYTES: tl.constexpr
) -> tl.tuple:
    """An operand's pointers and their mask, which is all false if its address is 0."""
    start, offsets, count, _ = block
    pointer = tl.multiple_of(address.to(tl.pointer_type(DTYPE)) + start, ALIGNMENT_BYTES)
    return pointer + offsets, offsets < tl.where(address != 0, count, 0)


@jit
def load_block(
    address: tl.tensor, block: tl.tuple, DTYPE: tl.constexpr, ALIGNMENT_BYTES: tl.constexpr
) -> tl.tensor:
    """Load an operand. An absent one reads as zeros, and costs no bandwidth."""
    pointers, mask = get_block_pointers(address, block, DTYPE, ALIGNMENT_BYTES)
    values = tl.load(pointers, mask=mask, other=0)
    if tl.uint16 == DTYPE:
        values = (values.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return values


@jit
def store_block(
    address: tl.tensor,
    values: tl.tensor,
    block: tl.tuple,
    DTYPE: tl.constexpr,
    ALIGNMENT_BYTES: tl.constexpr,
) -> None:
    """Store an operand, unless it is absent. bfloat16 is rounded stochastically."""
    pointers, mask = get_block_pointers(address, block, DTYPE, ALIGNMENT_BYTES)
    if tl.uint16 == DTYPE:
        start, offsets, _, step = block
        noise = compute_rounding_noise(start.to(tl.uint32) + offsets, step)
        bits = values.to(tl.uint32, bitcast=True) + tl.where(values == values, noise, 0)
        values = (bits >> 16).to(tl.uint16)
    tl.store(pointers, values, mask=mask)
