"""The backbones of D and C: samples to (N, num_features). The paper's are `dcgan` and `resnet18`.

In the paper both have batch normalization. Here they have group normalization or none: WGAN-GP's
penalty is defined for one sample at a time, and batch statistics let D' and C distinguish real
samples from generated ones. Only `resnet6` has batch normalization, and only C can use it.
"""

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..config import ResolvedConfig
from ..layers import LEAKY_RELU_SLOPE, ConvLeakyReLU

Layers = dict[str, nn.Module]


class Backbone(nn.Sequential):
    def __init__(self, layers: Layers, num_features: int) -> None:
        super().__init__(OrderedDict(layers))
        self.num_features = num_features
        self.to(memory_format=torch.channels_last)


class Residual(nn.Module):
    def __init__(self, layers: nn.Module, shortcut: nn.Module, activation: nn.Module) -> None:
        super().__init__()
        self.layers = layers
        self.shortcut = shortcut
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.layers(x) + self.shortcut(x))


def build_dcgan(in_channels: int, config: ResolvedConfig) -> Backbone:
    """Three convolutions, each of which halves the image."""
    width = config.width
    layers: Layers = {"conv1": ConvLeakyReLU(in_channels, width)}
    for index, out_channels in (2, 2 * width), (3, 4 * width):
        if config.normalise:
            layers[f"conv{index}"] = nn.Conv2d(out_channels // 2, out_channels, 4, 2, padding=1)
            layers[f"norm{index}"] = nn.GroupNorm(1, out_channels)
            layers[f"relu{index}"] = nn.LeakyReLU(LEAKY_RELU_SLOPE, inplace=True)
        else:
            layers[f"conv{index}"] = ConvLeakyReLU(out_channels // 2, out_channels)
    return Backbone(layers | {"flatten": nn.Flatten()}, 4 * width * (config.size // 8) ** 2)


def build_resnet18(in_channels: int, config: ResolvedConfig) -> Backbone:
    """ResNet-18 for small images: a 3×3 stem and no max pooling. Its usual width is 64."""

    def build_conv_norm(
        in_width: int, out_width: int, kernel_size: int, stride: int = 1
    ) -> list[nn.Module]:
        conv = nn.Conv2d(
            in_width, out_width, kernel_size, stride, padding=kernel_size // 2, bias=False
        )
        return [conv, nn.GroupNorm(1, out_width)]

    def build_block(in_width: int, out_width: int) -> Residual:
        first = build_conv_norm(in_width, out_width, 3, stride=1 if in_width == out_width else 2)
        layers = nn.Sequential(
            *first, nn.ReLU(inplace=True), *build_conv_norm(out_width, out_width, 3)
        )
        shortcut = nn.Sequential()
        if in_width != out_width:
            # Pooling, not a stride: on a CPU, torch 2.14's backward pass of a narrow, strided,
            # channels-last 1×1 convolution corrupts memory.
            shortcut.extend(
                [nn.AvgPool2d(2, ceil_mode=True), *build_conv_norm(in_width, out_width, 1)]
            )
        return Residual(layers, shortcut, nn.ReLU(inplace=True))

    widths = [factor * config.width for factor in (1, 1, 2, 4, 8)]
    layers: Layers = {"stem": nn.Sequential(*build_conv_norm(in_channels, widths[0], 3))}
    layers["relu"] = nn.ReLU(inplace=True)
    for index in 1, 2, 3, 4:
        in_width, out_width = widths[index - 1], widths[index]
        blocks = build_block(in_width, out_width), build_block(out_width, out_width)
        layers[f"block{index}"] = nn.Sequential(*blocks)
    return Backbone(layers | {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten()}, widths[-1])


def build_conv3(in_channels: int, config: ResolvedConfig) -> Backbone:
    """Not in the paper: three unpadded convolutions, for small grayscale images."""
    width = config.width
    layers: Layers = {"conv1": nn.Conv2d(in_channels, width, 4, 2), "relu1": nn.ReLU(inplace=True)}
    for index, out_channels, stride in (2, 2 * width, 2), (3, 4 * width, 1):
        layers[f"conv{index}"] = nn.Conv2d(out_channels // 2, out_channels, 3, stride)
        layers[f"norm{index}"] = nn.GroupNorm(1, out_channels)
        layers[f"relu{index}"] = nn.ReLU(inplace=True)
    return Backbone(layers | {"flatten": nn.Flatten()}, 4 * width * (config.size // 4 - 3) ** 2)


def build_resnet6(in_channels: int, config: ResolvedConfig) -> Backbone:
    """Not in the paper: five convolutions (the head is the sixth layer), for photographs."""

    def build_conv(
        in_width: int, out_width: int, *pool: nn.Module, kernel_size: int = 3, stride: int = 1
    ) -> nn.Module:
        conv = nn.Conv2d(in_width, out_width, kernel_size, stride, padding=1, bias=False)
        return nn.Sequential(conv, *pool, nn.BatchNorm2d(out_width), nn.ReLU(inplace=True))

    width = config.width
    layers: Layers = {"stem": build_conv(in_channels, width, kernel_size=4, stride=2)}
    for index, out_channels in (1, 2 * width), (2, 4 * width):
        downsample = build_conv(out_channels // 2, out_channels, nn.MaxPool2d(2))
        residual = Residual(build_conv(out_channels, out_channels), nn.Identity(), nn.Identity())
        layers[f"block{index}"] = nn.Sequential(downsample, residual)
    return Backbone(layers | {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten()}, 4 * width)


def build_mlp(in_features: int, config: ResolvedConfig) -> Backbone:
    """Not in the paper: one hidden layer, for feature vectors."""
    hidden = nn.Linear(in_features, config.width)
    # In column-major order, a CPU computes the weight's gradient in 70% of the time.
    hidden.weight = nn.Parameter(hidden.weight.detach().T.contiguous().T)
    layers = {"hidden": hidden, "relu": nn.ReLU(inplace=True), "dropout": nn.Dropout(0.2)}
    return Backbone(layers, config.width)


BACKBONES: dict[str, Callable[[int, ResolvedConfig], Backbone]] = {
    "dcgan": build_dcgan,
    "resnet18": build_resnet18,
    "conv3": build_conv3,
    "resnet6": build_resnet6,
    "mlp": build_mlp,
}
