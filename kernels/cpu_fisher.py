"""The CPU kernels behind `fisher.conv_fisher`.

A tile of one sample's gradient, LANES output channels × 6 taps, is summed over the positions in
registers, and squared there. Each thread copies a few samples at a time, padded, into buffers that
stay in its cache, and reads the patches in place there.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from .cpu import (
    LANES,
    compile_kernel,
    fma,
    load_vector,
    run_on_threads,
    splat_vector,
    store_vector,
    to_pointer,
)

TILE_TAPS = 6  # with two registers each, twelve independent sums keep both FMA units busy
MAX_CACHED_POSITIONS = 256  # one vector each: a block of samples that stays in the L1 cache
MIN_PRODUCTS_PER_THREAD = 2**22
MAX_REPLICATED_SUMS = 2**18  # copies of a small weight's sums, so that threads can split samples
MIN_BLAS_PRODUCTS = 2**21  # for one sample: enough to pay for two calls from Python
MAX_BLOCK_NUMEL = 2**20


class PaddedLayout(NamedTuple):
    """Offsets in a padded sample, where a patch's value is at `positions[p] + taps[k]`."""

    size: int
    pixels: np.ndarray
    taps: np.ndarray
    positions: np.ndarray
    vectors: np.ndarray  # of each position in a sample's tile of `grad_output`


@compile_kernel()
def gather_channels(
    out: Any, start: int, targets: Any, source: Any, sample: int, channels: Any
) -> None:
    """Copy a range of channels, for each pixel of a sample, to `out[start + targets[pixel]]`."""
    address, _, _, rows, columns, sample_stride, channel_stride, row_stride, column_stride = source
    values = to_pointer(address, np.float32)
    first = sample * sample_stride + channels[0] * channel_stride
    for row in range(rows):
        for column in range(columns):
            offset = first + row * row_stride + column * column_stride
            target = start + targets[row * columns + column]
            for channel in range(channels[1] - channels[0]):
                out[target + channel] = values[offset + channel * channel_stride]


@compile_kernel(inline="always")
def broadcast(values: Any, index: int) -> Any:
    return splat_vector(values[index])


@compile_kernel(inline="always")
def accumulate_tile(
    sums: Any, out: int, read_input: Any, x: Any, grads: Any, layout: Any, k: int
) -> None:
    """Add one sample's squared tile, for taps k to k + 5. `x` and `grads` are (pointer, start)."""
    _, _, taps, positions, _ = layout
    k0, k1, k2, k3, k4, k5 = (
        taps[k],
        taps[k + 1],
        taps[k + 2],
        taps[k + 3],
        taps[k + 4],
        taps[k + 5],
    )
    g0 = g1 = g2 = g3 = g4 = g5 = splat_vector(np.float32(0))
    for p in range(len(positions)):
        grad, offset = load_vector(grads[0], grads[1] + p * LANES), x[1] + positions[p]
        g0 = fma(read_input(x[0], offset + k0), grad, g0)
        g1 = fma(read_input(x[0], offset + k1), grad, g1)
        g2 = fma(read_input(x[0], offset + k2), grad, g2)
        g3 = fma(read_input(x[0], offset + k3), grad, g3)
        g4 = fma(read_input(x[0], offset + k4), grad, g4)
        g5 = fma(read_input(x[0], offset + k5), grad, g5)
    store_vector(sums, out, fma(g0, g0, load_vector(sums, out)))
    store_vector(sums, out + LANES, fma(g1, g1, load_vector(sums, out + LANES)))
    store_vector(sums, out + 2 * LANES, fma(g2, g2, load_vector(sums, out + 2 * LANES)))
    store_vector(sums, out + 3 * LANES, fma(g3, g3, load_vector(sums, out + 3 * LANES)))
    store_vector(sums, out + 4 * LANES, fma(g4, g4, load_vector(sums, out + 4 * LANES)))
    store_vector(sums, out + 5 * LANES, fma(g5, g5, load_vector(sums, out + 5 * LANES)))


@compile_kernel()
def _conv_fisher_cpu_kernel(
    thread_index: int, thread_count: int, work: Any, x: Any, grad_output: Any, layout: Any
) -> None:
    """The sums are (partition, tile, tap, lane). Partitions split the samples, and threads within
    a partition split the weights. In a depthwise layer each lane reads its own input channel.
    """
    is_depthwise, max_partitions, tile_count, block_size = work[:4]
    addresses = work[4:]
    sums = to_pointer(addresses[0], np.float32)
    padded, grads = to_pointer(addresses[1], np.float32), to_pointer(addresses[2], np.float32)
    size, pixels, taps, positions, vectors = layout
    sample_count, in_channels, out_channels = x[1], x[2], grad_output[2]
    tap_groups, grads_size = len(taps) // TILE_TAPS, len(positions) * LANES
    partition_count = min(max_partitions, thread_count)
    partition, thread_rank = thread_index % partition_count, thread_index // partition_count
    rank_count, item_count = (
        -(-(thread_count - partition) // partition_count),
        tile_count * tap_groups,
    )
    begin, end = (
        item_count * thread_rank // rank_count,
        item_count * (thread_rank + 1) // rank_count,
    )
    last_sample = sample_count * (partition + 1) // partition_count

    for first in range(sample_count * partition // partition_count, last_sample, block_size):
        first_slot = thread_index * block_size
        slots = range(first_slot, first_slot + min(block_size, last_sample - first))
        for item in range(begin, end):
            tile, k = item // tap_groups, item % tap_groups * TILE_TAPS
            if item == begin or k == 0:  # lanes past the last channel are computed, and dropped
                channels = tile * LANES, min(out_channels, (tile + 1) * LANES)
                x_channels = channels if is_depthwise else (np.int64(0), in_channels)
                for sample, slot in enumerate(slots, first):
                    gather_channels(
                        grads, slot * grads_size, vectors, grad_output, sample, channels
                    )
                    if is_depthwise or item == begin:
                        gather_channels(padded, slot * size, pixels, x, sample, x_channels)
            out = (partition * item_count + item) * TILE_TAPS * LANES
            for slot in slots:
                sample_x, sample_grads = (padded, slot * size), (grads, slot * grads_size)
                if is_depthwise:
                    accumulate_tile(sums, out, load_vector, sample_x, sample_grads, layout, k)
                else:
                    accumulate_tile(sums, out, broadcast, sample_x, sample_grads, layout, k)


@compile_kernel(parallel=True)
def _conv_fisher_cpu_threads(
    thread_count: int, work: Any, x: Any, grad_output: Any, layout: Any
) -> None:
    for i in numba.prange(thread_count):
        _conv_fisher_cpu_kernel(np.int64(i), thread_count, work, x, grad_output, layout)


def conv_fisher_cpu(
    fisher: Tensor, x: Tensor, grad_output: Tensor, conv: Any, is_pointwise: bool
) -> None:
    """`conv_fisher` in float32, for one group or for one channel in each."""
    position_count, is_depthwise = grad_output.shape[2:].numel(), conv.groups > 1
    if is_pointwise and fisher.numel() * position_count >= MIN_BLAS_PRODUCTS:
        accumulate_products(fisher[:, :, 0, 0], x.flatten(2), grad_output.flatten(2))
        return
    out_channels, in_channels, *kernel_size = fisher.shape
    layout = build_layout(in_channels, x.shape[2:], fisher.shape[2:], grad_output.shape[2:], conv)
    tile_count, tap_count = -(-out_channels // LANES), len(layout.taps)
    sum_count = tile_count * tap_count * LANES
    max_threads = sum_count * len(x) * position_count // MIN_PRODUCTS_PER_THREAD
    thread_count = max(1, min(torch.get_num_threads(), max_threads))
    partition_count = max(1, min(thread_count, len(x), MAX_REPLICATED_SUMS // sum_count))
    block_size = max(1, min(len(x), MAX_CACHED_POSITIONS // position_count))
    sums = x.new_zeros(partition_count, tile_count, tap_count, LANES)
    padded = x.new_zeros(thread_count, block_size, layout.size)
    grads = x.new_zeros(thread_count, block_size, position_count, LANES)
    addresses = sums.data_ptr(), padded.data_ptr(), grads.data_ptr()
    work = int(is_depthwise), partition_count, tile_count, block_size, *addresses
    descriptors = get_tensor_descriptor(x), get_tensor_descriptor(grad_output)
    kernels = _conv_fisher_cpu_kernel, _conv_fisher_cpu_threads
    run_on_threads(*kernels, thread_count, work, *descriptors, layout)
    total = sums.sum(0) if partition_count > 1 else sums[0]
    by_output = total[:, : fisher[0].numel()].mT.flatten(0, 1)[:out_channels]
    fisher += by_output.view(out_channels, *kernel_size, in_channels).movedim(3, 1)


def accumulate_products(fisher: Tensor, x: Tensor, grad_output: Tensor) -> None:
    """A large linear layer by BLAS, in blocks of rows that stay in the cache for all samples."""
    if fisher.stride(0) < fisher.stride(1):
        fisher, x, grad_output = fisher.T, grad_output, x
    row_count = min(len(fisher), max(1, MAX_BLOCK_NUMEL // fisher.shape[1]))
    buffer = fisher.new_empty(row_count, fisher.shape[1])
    for block, grads in zip(fisher.split(row_count), grad_output.split(row_count, 1), strict=True):
        gradient = buffer[: len(block)]
        for sample_grads, sample_x in zip(grads, x.mT, strict=True):
            torch.mm(sample_grads, sample_x, out=gradient)
            block.addcmul_(gradient, gradient)


def get_tensor_descriptor(tensor: Tensor) -> tuple[int, ...]:
    """Its address, shape and strides. As an array, each layout would be compiled again."""
    return tensor.data_ptr(), *tensor.shape, *tensor.stride()


@lru_cache(maxsize=256)
def build_layout(
    in_channels: int, in_size: torch.Size, kernel_size: torch.Size, out_size: torch.Size, conv: Any
) -> PaddedLayout:
    stride, padding, dilation, groups = conv
    height, width = (size + 2 * pad for size, pad in zip(in_size, padding, strict=True))
    # At a power of two, all pixels would share a few cache sets.
    pitch = LANES if groups > 1 else in_channels + 16 * (in_channels % 128 == 0)

    def get_offsets(size: torch.Size, steps: tuple[int, int]) -> np.ndarray:
        rows, columns = steps[0] * np.arange(size[0]), steps[1] * np.arange(size[1])
        return ((rows[:, None] * width + columns) * pitch).ravel()

    pixels = get_offsets(in_size, (1, 1)) + (padding[0] * width + padding[1]) * pitch
    positions = get_offsets(out_size, stride)
    taps = get_offsets(kernel_size, dilation)[:, None] + np.arange(in_channels)
    taps = np.resize(taps, -(-taps.size // TILE_TAPS) * TILE_TAPS)  # the surplus is dropped later
    return PaddedLayout(
        height * width * pitch, pixels, taps, positions, LANES * np.arange(len(positions))
    )
