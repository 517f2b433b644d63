"""Faster equivalents of standard layers. Each computes what its docstring says, and no more."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LEAKY_RELU_SLOPE = 0.2
MAX_SUBPIXEL_CHANNELS = 4  # from 16 output channels, the native transposed convolution is faster


def upsample_with_conv_transpose(x: Tensor, weight: Tensor) -> Tensor:
    """A transposed convolution. It takes one pixel to its kernel's size, and doubles an image."""
    if x.shape[2:] != (1, 1):
        return F.conv_transpose2d(x, weight, stride=2, padding=1)
    product = x.flatten(1) @ weight.permute(0, 2, 3, 1).flatten(1)  # far faster than a convolution
    return product.view(len(x), *weight.shape[2:], -1).movedim(3, 1)


class ConvLeakyReLU(nn.Conv2d):
    """A 4×4 convolution of stride 2, then a leaky ReLU.

    A gradient penalty differentiates the backward pass. PyTorch's own does that by slow, dilated
    convolutions, and sends a gradient of zeros through the whole forward pass as well.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 4, stride=2, padding=1)

    def forward(self, input: Tensor) -> Tensor:
        if not input.requires_grad:
            return F.leaky_relu_(super().forward(input), LEAKY_RELU_SLOPE)
        return LeakyReLUWithInputGrad.apply(super().forward(input.detach()), input, [self.weight])


class LeakyReLUWithInputGrad(torch.autograd.Function):
    """The leaky ReLU of y = conv(x, weight). It supplies x's gradient, and y's node the others."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, weights: list[Tensor]) -> Tensor:
        ctx.mark_dirty(F.leaky_relu_(y, LEAKY_RELU_SLOPE))
        ctx.save_for_backward(y)
        (ctx.weight,) = weights  # in a list, so that the graph shows it as used by y alone
        ctx.output_padding = x.shape[2] % 2, x.shape[3] % 2
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        (y,) = ctx.saved_tensors
        grad = torch.ops.aten.leaky_relu_backward(grads[0], y.detach(), LEAKY_RELU_SLOPE, True)
        weight = ctx.weight.to(grad.dtype)
        if any(ctx.output_padding) or weight.shape[1] > MAX_SUBPIXEL_CHANNELS:
            return grad, F.conv_transpose2d(grad, weight, None, 2, 1, ctx.output_padding), None
        return grad, conv_transpose_by_subpixels(grad, weight), None


def conv_transpose_by_subpixels(x: Tensor, weight: Tensor) -> Tensor:
    """As a 2×2 convolution that gives four pixels at once: for few channels, twice as fast."""
    in_channels, out_channels = weight.shape[:2]
    taps = weight.view(in_channels, out_channels, 2, 2, 2, 2).flip(2, 4).permute(3, 5, 1, 2, 4, 0)
    subpixel_weight = taps.reshape(4 * out_channels, 2, 2, in_channels).movedim(3, 1)
    subpixels = F.conv2d(x, subpixel_weight, padding=1).movedim(1, 3)
    count, rows, columns, _ = subpixels.shape
    pixels = subpixels.reshape(count, rows, columns, 2, 2 * out_channels).transpose(2, 3)
    pixels = pixels.reshape(count, 2 * rows, 2 * columns, out_channels)
    return pixels[:, 1:-1, 1:-1].contiguous().movedim(3, 1)
