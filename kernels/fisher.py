"""F += Σₙ gₙ² for one layer, from its input x and the gradient δ of its output, `grad_output`.

    convolution      gₙ[o, c, i, j] = Σₚ δₙ[o, p] · xₙ[c, p shifted by (i, j)]
    scale or bias    gₙ[c]          = Σₚ δₙ[c, p] · xₙ[c, p]            (x = 1 for a bias)

An ordinary backward pass sums over samples n and positions p at once. Here the square comes
between the two sums, so each sample's gradient must be formed. The kernels form a tile of it
in registers, then square and accumulate it there: it never reaches memory.

A linear layer is a 1×1 convolution over its sequence.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from .backend import Backend, jit, resolve_backend, tl, triton
lazy from . import cpu_fisher

MAX_CHUNK_NUMEL = 2**19  # of the inputs, or the per-sample gradients, in one call of the reference
MIN_PROGRAM_COUNT = 528  # the batch is split to reach it: 4 for each SM of an H100


class ConvParams(NamedTuple):
    """A convolution's settings, as `F.conv2d` takes them."""

    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1


class TileConfig(NamedTuple):
    BLOCK_OUT: int
    BLOCK_TAPS: int
    BLOCK_POSITIONS: int
    num_warps: int
    num_stages: int


def conv_fisher_reference(fisher: Tensor, x: Tensor, grad_output: Tensor, conv: ConvParams) -> None:
    """A chunk's samples become groups of one convolution, whose weight gradient has each gₙ."""
    chunk_size = max(1, MAX_CHUNK_NUMEL // max(fisher.numel(), x[0].numel()))
    for inputs, grads in zip(x.split(chunk_size), grad_output.split(chunk_size), strict=True):
        count = len(inputs)
        inputs, grads = (t.to(fisher.dtype).reshape(1, -1, *t.shape[2:]) for t in (inputs, grads))
        shape = count * len(fisher), *fisher.shape[1:]
        sample_grads = conv2d_weight(inputs, shape, grads, *conv[:3], count * conv.groups)
        fisher += sample_grads.square_().unflatten(0, (count, -1)).sum(0)


def channel_fisher_reference(fisher: Tensor, x: Tensor | None, grad_output: Tensor) -> None:
    terms = grad_output.to(fisher.dtype) if x is None else grad_output.to(fisher.dtype) * x
    fisher += terms.sum(2).square().sum(0)


def jit_with_runtime_sizes(kernel: Any) -> Any:
    """Compile once for all layers: do not specialize on the value of any integer argument."""
    names = [name for name, kind in kernel.__annotations__.items() if kind.startswith("tl.int")]
    return jit(kernel, do_not_specialize=names)


@jit
def get_input_offsets(
    positions: tl.tensor, tap_rows: tl.tensor, tap_columns: tl.tensor, geometry: tl.tuple
) -> tl.tuple:
    """The index of the input pixel under each tap at each output position, and if it exists."""
    in_height, in_width, out_width, stride_y, stride_x = geometry
    rows = positions // out_width * stride_y + tap_rows
    columns = positions % out_width * stride_x + tap_columns
    mask = (rows >= 0) & (rows < in_height) & (columns >= 0) & (columns < in_width)
    return rows * in_width + columns, mask


@jit_with_runtime_sizes
def _conv_fisher_kernel(
    fisher_ptr: tl.tensor,
    x_ptr: tl.tensor,
    grad_output_ptr: tl.tensor,
    sample_count: tl.int32,
    samples_per_program: tl.int32,
    fisher_stride_out: tl.int32,
    fisher_stride_in: tl.int32,
    fisher_stride_kernel_position: tl.int32,
    group_count: tl.int32,
    out_vectors: tl.int32,  # channels of one group, divided by VECTOR_SIZE
    in_vectors: tl.int32,
    position_count: tl.int32,
    in_height: tl.int32,
    in_width: tl.int32,
    out_width: tl.int32,
    kernel_height: tl.int32,
    kernel_width: tl.int32,
    stride_y: tl.int32,
    stride_x: tl.int32,
    padding_y: tl.int32,
    padding_x: tl.int32,
    dilation_y: tl.int32,
    dilation_x: tl.int32,
    IS_POINTWISE: tl.constexpr,
    VECTOR_SIZE: tl.constexpr,  # channels in one load
    DOT_DTYPE: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
    BLOCK_POSITIONS: tl.constexpr,
) -> None:
    """A program owns a tile of output channels × taps (i, j, c). The inputs are channels-last."""
    out_channels, in_channels = out_vectors * VECTOR_SIZE, in_vectors * VECTOR_SIZE
    tap_count = kernel_height * kernel_width * in_channels
    tap_tiles, out_tiles = tl.cdiv(tap_count, BLOCK_TAPS), tl.cdiv(out_channels, BLOCK_OUT)
    tile = tl.program_id(0)
    group = tile // (tap_tiles * out_tiles)
    out_indices = tile // tap_tiles % out_tiles * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    taps = tile % tap_tiles * BLOCK_TAPS + tl.arange(0, BLOCK_TAPS)
    # In whole vectors, which shows the compiler that a vector's elements share a pixel and a mask.
    kernel_position = taps // VECTOR_SIZE // in_vectors
    in_indices = taps // VECTOR_SIZE % in_vectors * VECTOR_SIZE + taps % VECTOR_SIZE
    out_mask, tap_mask = out_indices < out_channels, taps < tap_count
    tap_rows = kernel_position // kernel_width * dilation_y - padding_y
    tap_columns = kernel_position % kernel_width * dilation_x - padding_x
    geometry = in_height, in_width, out_width, stride_y, stride_x
    x_pitch, grad_pitch = group_count * in_channels, group_count * out_channels

    squares = tl.zeros((BLOCK_OUT, BLOCK_TAPS), tl.float32)
    first_sample = tl.program_id(1) * samples_per_program
    # Flattened, the two loops make one software pipeline, not one for each sample.
    for index in tl.range(
        tl.minimum(samples_per_program, sample_count - first_sample), flatten=True
    ):
        sample = first_sample.to(tl.int64) + index
        x_base = x_ptr + sample * (in_height * in_width * x_pitch) + group * in_channels
        grad_base = grad_output_ptr + sample * (position_count * grad_pitch) + group * out_channels
        gradient = tl.zeros((BLOCK_OUT, BLOCK_TAPS), tl.float32)
        for start in range(0, position_count, BLOCK_POSITIONS):
            positions = start + tl.arange(0, BLOCK_POSITIONS)[:, None]
            position_mask = positions < position_count
            pixels, x_mask = positions, position_mask & tap_mask[None, :]
            if not IS_POINTWISE:
                pixels, is_inside = get_input_offsets(
                    positions, tap_rows[None, :], tap_columns[None, :], geometry
                )
                x_mask &= is_inside
            patches = tl.load(
                x_base + pixels * x_pitch + in_indices[None, :], mask=x_mask, other=0.0
            )
            grad_mask = position_mask & out_mask[None, :]
            grads = tl.load(
                grad_base + positions * grad_pitch + out_indices[None, :], mask=grad_mask, other=0.0
            )
            # TF32 keeps 10 bits of mantissa, so float32 operands take three products.
            gradient = tl.dot(
                grads.to(DOT_DTYPE).T, patches.to(DOT_DTYPE), gradient, input_precision="tf32x3"
            )
        squares += gradient * gradient
    offsets = (group * out_channels + out_indices)[:, None] * fisher_stride_out
    offsets += (in_indices * fisher_stride_in + kernel_position * fisher_stride_kernel_position)[
        None, :
    ]
    tl.atomic_add(
        fisher_ptr + offsets, squares, mask=out_mask[:, None] & tap_mask[None, :], sem="relaxed"
    )


@jit_with_runtime_sizes
def _depthwise_fisher_kernel(
    fisher_ptr: tl.tensor,
    x_ptr: tl.tensor,
    grad_output_ptr: tl.tensor,
    sample_count: tl.int32,
    samples_per_program: tl.int32,
    fisher_stride_out: tl.int32,
    fisher_stride_kernel_position: tl.int32,
    channel_vectors: tl.int32,
    position_count: tl.int32,
    in_height: tl.int32,
    in_width: tl.int32,
    out_width: tl.int32,
    kernel_height: tl.int32,
    kernel_width: tl.int32,
    stride_y: tl.int32,
    stride_x: tl.int32,
    padding_y: tl.int32,
    padding_x: tl.int32,
    dilation_y: tl.int32,
    dilation_x: tl.int32,
    VECTOR_SIZE: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_POSITIONS: tl.constexpr,
    BLOCK_KERNEL_COLUMNS: tl.constexpr,
) -> None:
    """A program owns some channels of one row of the filter. It has no matrix product."""
    channel_count = channel_vectors * VECTOR_SIZE
    channels = tl.program_id(0) // kernel_height * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    row, columns = tl.program_id(0) % kernel_height, tl.arange(0, BLOCK_KERNEL_COLUMNS)
    channel_mask = channels < channel_count
    mask = (columns < kernel_width)[:, None] & channel_mask[None, :]
    tap_row, tap_columns = row * dilation_y - padding_y, columns * dilation_x - padding_x
    geometry = in_height, in_width, out_width, stride_y, stride_x

    squares = tl.zeros((BLOCK_KERNEL_COLUMNS, BLOCK_CHANNELS), tl.float32)
    first_sample = tl.program_id(1) * samples_per_program
    for index in range(tl.minimum(samples_per_program, sample_count - first_sample)):
        sample = first_sample.to(tl.int64) + index
        x_ptrs = x_ptr + sample * (in_height * in_width * channel_count) + channels
        grad_ptrs = grad_output_ptr + sample * (position_count * channel_count) + channels
        terms = tl.zeros((BLOCK_POSITIONS, BLOCK_KERNEL_COLUMNS, BLOCK_CHANNELS), tl.float32)
        for start in range(0, position_count, BLOCK_POSITIONS):
            positions = start + tl.arange(0, BLOCK_POSITIONS)[:, None, None]
            position_mask = (positions < position_count) & mask[None, :, :]
            pixels, is_inside = get_input_offsets(
                positions, tap_row, tap_columns[None, :, None], geometry
            )
            x = tl.load(
                x_ptrs[None, None, :] + pixels * channel_count,
                mask=position_mask & is_inside,
                other=0.0,
            )
            grads = tl.load(
                grad_ptrs[None, None, :] + positions * channel_count + 0 * pixels,
                mask=position_mask,
                other=0.0,
            )
            terms += x.to(tl.float32) * grads.to(tl.float32)
        gradient = tl.sum(terms, axis=0)
        squares += gradient * gradient
    offsets = (row * kernel_width + columns)[:, None] * fisher_stride_kernel_position + channels[
        None, :
    ] * fisher_stride_out
    tl.atomic_add(fisher_ptr + offsets, squares, mask=mask, sem="relaxed")


@jit_with_runtime_sizes
def _channel_fisher_kernel(
    fisher_ptr: tl.tensor,
    x_ptr: tl.tensor,
    grad_output_ptr: tl.tensor,
    sample_count: tl.int32,
    samples_per_program: tl.int32,
    fisher_stride: tl.int32,
    channel_count: tl.int32,
    position_count: tl.int32,
    IS_CHANNELS_LAST: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_POSITIONS: tl.constexpr,
) -> None:
    """A program owns BLOCK_CHANNELS channels. `x_ptr` is None for a bias."""
    channels = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    squares = tl.zeros((BLOCK_CHANNELS,), tl.float32)
    first_sample = tl.program_id(1) * samples_per_program
    for index in range(tl.minimum(samples_per_program, sample_count - first_sample)):
        base = (first_sample.to(tl.int64) + index) * (channel_count * position_count)
        terms = tl.zeros((BLOCK_CHANNELS, BLOCK_POSITIONS), tl.float32)
        for start in range(0, position_count, BLOCK_POSITIONS):
            positions = start + tl.arange(0, BLOCK_POSITIONS)[None, :]
            mask = (channels[:, None] < channel_count) & (positions < position_count)
            if IS_CHANNELS_LAST:
                offsets = positions * channel_count + channels[:, None]
            else:
                offsets = channels[:, None] * position_count + positions
            term = tl.load(grad_output_ptr + base + offsets, mask=mask, other=0.0).to(tl.float32)
            if x_ptr is not None:
                term *= tl.load(x_ptr + base + offsets, mask=mask, other=0.0).to(tl.float32)
            terms += term
        gradient = tl.sum(terms, axis=1)
        squares += gradient * gradient
    tl.atomic_add(
        fisher_ptr + channels * fisher_stride, squares, mask=channels < channel_count, sem="relaxed"
    )


@torch.no_grad()
def conv_fisher(
    fisher: Tensor, x: Tensor, grad_output: Tensor, conv: ConvParams, backend: Backend = "auto"
) -> None:
    """Add each sample's squared weight gradient of a 2-d convolution to `fisher`.

    Args:
        fisher: (O, C / groups, kernel height, kernel width), float32 or float64.
        x: The input, (N, C, H, W), of any floating-point dtype and any strides.
        grad_output: The gradient of the output, (N, O, H', W'), likewise.
        conv: The stride, padding, dilation and groups.
        backend: "auto", "triton", "numba" or "torch".
    """
    out_channels, in_channels, *kernel_size = fisher.shape
    if min(conv.padding) < 0:
        raise ValueError(f"padding must be non-negative, got {conv.padding}")
    validate_devices(fisher, x, grad_output)
    dimensions = zip(x.shape[2:], kernel_size, *conv[:3], strict=True)
    height, width = ((size + 2 * p - d * (k - 1) - 1) // s + 1 for size, k, s, p, d in dimensions)
    missing_rows, missing_columns = height - grad_output.shape[2], width - grad_output.shape[3]
    expected_shapes = (len(x), in_channels * conv.groups), (len(x), out_channels)
    if (x.shape[:2], grad_output.shape[:2]) != expected_shapes or min(
        missing_rows, missing_columns
    ) < 0:
        raise ValueError(
            f"x {x.shape} and grad_output {grad_output.shape} do not fit fisher {fisher.shape}"
        )
    if is_empty_or_zero_tensor(x, grad_output):
        return
    if missing_rows or missing_columns:  # a transposed convolution with a large output padding
        grad_output = F.pad(grad_output, (0, missing_columns, 0, missing_rows))
    if kernel_size == [1, 1] and conv.padding == (0, 0):
        x, conv = x[:, :, :: conv.stride[0], :: conv.stride[1]], ConvParams(groups=conv.groups)
    is_pointwise = kernel_size == [1, 1] and conv == ConvParams()
    is_depthwise = in_channels == 1 and out_channels == conv.groups

    backend = resolve_fisher_backend(fisher, backend)
    if is_pointwise and height == width == 1:  # (δ·x)² = δ²·x², a plain matrix product
        grad_squares, x_squares = (t.flatten(1).to(fisher.dtype).square() for t in (grad_output, x))
        fisher[:, :, 0, 0].addmm_(grad_squares.T, x_squares)
    elif backend == "triton":
        launch_conv_kernel(fisher, x, grad_output, conv, is_pointwise)
    elif (
        backend == "numba" and (conv.groups == 1 or is_depthwise) and fisher.dtype == torch.float32
    ):
        cpu_fisher.conv_fisher_cpu(fisher, x.float(), grad_output.float(), conv, is_pointwise)
    else:  # on a CPU, a grouped layer's gradients are too small to gain from fusion
        conv_fisher_reference(fisher, x, grad_output, conv)


@torch.no_grad()
def channel_fisher(
    fisher: Tensor, x: Tensor | None, grad_output: Tensor, backend: Backend = "auto"
) -> None:
    """Add each sample's squared gradient of a per-channel scale or bias to `fisher`.

    Args:
        fisher: (C,), float32 or float64.
        x: What the scale multiplies, (N, C, positions), or None for a bias.
        grad_output: The gradient of the output, (N, C, positions).
        backend: "auto", "triton", "numba" or "torch".
    """
    _, channel_count, position_count = grad_output.shape
    if fisher.shape != (channel_count,) or (x is not None and x.shape != grad_output.shape):
        raise ValueError(f"x and grad_output {grad_output.shape} do not fit fisher {fisher.shape}")
    validate_devices(fisher, x, grad_output)
    if is_empty_or_zero_tensor(x, grad_output):
        return
    if resolve_fisher_backend(fisher, backend) != "triton" or position_count == 1:
        channel_fisher_reference(fisher, x, grad_output)
        return
    is_channels_last = grad_output.stride(1) == 1
    inputs = [
        t if t is None else align_tensor(t.mT if is_channels_last else t) for t in (x, grad_output)
    ]
    block_channels, block_positions = (32, 64) if is_channels_last else (8, 256)
    launch_kernel(
        _channel_fisher_kernel,
        -(-channel_count // block_channels),
        (fisher, *inputs),
        (fisher.stride(0), channel_count, position_count),
        IS_CHANNELS_LAST=is_channels_last,
        BLOCK_CHANNELS=block_channels,
        BLOCK_POSITIONS=block_positions,
    )


def launch_conv_kernel(
    fisher: Tensor, x: Tensor, grad_output: Tensor, conv: ConvParams, is_pointwise: bool
) -> None:
    out_channels, in_channels, kernel_height, kernel_width = fisher.shape
    out_channels //= conv.groups
    dtype = torch.promote_types(x.dtype, grad_output.dtype)
    dtype = dtype if dtype.itemsize == 2 else torch.float32
    target = fisher.flatten(2)  # a copy only if the filter's two axes are not adjacent in memory
    is_copy = target.data_ptr() != fisher.data_ptr()
    tensors = target, *(align_tensor(t.to(dtype).movedim(1, 3)) for t in (x, grad_output))
    sizes = grad_output.shape[2:].numel(), *x.shape[2:], grad_output.shape[3]
    geometry = *sizes, kernel_height, kernel_width, *conv.stride, *conv.padding, *conv.dilation
    vector_size = 16 // dtype.itemsize
    if out_channels == in_channels == 1 and conv.groups > 1 and kernel_width <= 32:
        vector_size = 1 if conv.groups % vector_size else vector_size
        block_kernel_columns = max(4, 1 << (kernel_width - 1).bit_length())
        launch_kernel(
            _depthwise_fisher_kernel,
            -(-conv.groups // 32) * kernel_height,
            tensors,
            (target.stride(0), target.stride(2), conv.groups // vector_size, *geometry),
            VECTOR_SIZE=vector_size,
            BLOCK_CHANNELS=32,
            BLOCK_POSITIONS=128 // block_kernel_columns,
            BLOCK_KERNEL_COLUMNS=block_kernel_columns,
        )
    else:
        vector_size = 1 if in_channels % vector_size or out_channels % vector_size else vector_size
        tap_count = in_channels * kernel_height * kernel_width
        config = select_tile_config(
            out_channels, tap_count, vector_size, dtype, get_capability(x.device)
        )
        # Triton's interpreter has no 16-bit arithmetic.
        is_16_bit = dtype.itemsize == 2 and not triton.knobs.runtime.interpret
        launch_kernel(
            _conv_fisher_kernel,
            conv.groups * -(-out_channels // config.BLOCK_OUT) * -(-tap_count // config.BLOCK_TAPS),
            tensors,
            (
                *target.stride(),
                conv.groups,
                out_channels // vector_size,
                in_channels // vector_size,
                *geometry,
            ),
            IS_POINTWISE=is_pointwise,
            VECTOR_SIZE=vector_size,
            DOT_DTYPE=getattr(tl, str(dtype).removeprefix("torch.")) if is_16_bit else tl.float32,
            **config._asdict(),
        )
    if is_copy:
        fisher.copy_(target.view_as(fisher))


def select_tile_config(
    out_channels: int,
    tap_count: int,
    vector_size: int,
    dtype: torch.dtype,
    capability: tuple[int, int] | None,
) -> TileConfig:
    """Few configurations, since each is compiled. A tile needs two accumulators, g and Σ g²."""
    if out_channels <= 16:
        return TileConfig(16, 64, 32, 4, 3)
    is_large = min(out_channels, tap_count) >= 128 and vector_size > 1
    if dtype.itemsize == 2 and is_large:
        has_large_shared_memory = capability in ((8, 0), (9, 0))
        return TileConfig(128, 128, 64 if has_large_shared_memory else 32, 8, 4)
    if dtype.itemsize == 2:
        return TileConfig(64, 64, 32, 4, 4)
    return TileConfig(128, 64, 32, 8, 3) if is_large else TileConfig(64, 64, 16, 4, 3)


def launch_kernel(
    kernel: Any, tile_count: int, tensors: tuple[Any, ...], sizes: tuple[int, ...], **options: Any
) -> None:
    """`tensors` is (fisher, x, grad_output)."""
    fisher, _, grad_output = tensors
    if fisher.dtype != torch.float32:
        raise ValueError(
            f"the Triton kernels need a float32 fisher, got {fisher.dtype}: use backend='torch'"
        )
    sample_count = len(grad_output)
    span = sum(
        (size - 1) * stride for size, stride in zip(fisher.shape, fisher.stride(), strict=True)
    )
    if max(span, *(t.numel() // sample_count for t in tensors[1:] if t is not None)) >= 2**31:
        raise ValueError("a weight, or one sample of a layer, spans 2³¹ elements or more")
    samples_per_program = max(1, sample_count * tile_count // MIN_PROGRAM_COUNT)
    grid = tile_count, -(-sample_count // samples_per_program)
    with torch.cuda.device_of(fisher):
        kernel[grid](
            *tensors,
            sample_count,
            samples_per_program,
            *sizes,
            maxnreg=255,  # without it, the assembler spills rather than exceed 128 registers
            enable_fp_fusion=True,
            **options,
        )
    torch.autograd.graph.increment_version(fisher)


def align_tensor(tensor: Tensor) -> Tensor:
    """Contiguous and 16-byte aligned. Triton would compile again for another alignment."""
    return (
        tensor.clone(memory_format=torch.contiguous_format)
        if tensor.data_ptr() % 16
        else tensor.contiguous()
    )


def validate_devices(fisher: Tensor, *tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None and tensor.device != fisher.device:
            raise ValueError(
                f"the inputs must be on fisher's device {fisher.device}, got {tensor.device}"
            )


def is_empty_or_zero_tensor(*tensors: Tensor | None) -> bool:
    """Neither adds anything. A zero tensor has no storage: it is the gradient of `torch.sgn`."""
    return any(t is not None and (not t.numel() or t._is_zerotensor()) for t in tensors)


def resolve_fisher_backend(fisher: Tensor, backend: Backend) -> Backend:
    """The kernels accumulate in float32, so by default float64 takes the reference."""
    is_double = backend == "auto" and fisher.dtype == torch.float64
    return "torch" if is_double else resolve_backend(backend, fisher.device)


def get_capability(device: torch.device) -> tuple[int, int] | None:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None
