"""Random distortions. They also hide the artifacts that reveal which task generated an image."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..config import ResolvedConfig


def augment_images(images: Tensor, config: ResolvedConfig) -> Tensor:
    if config.augment:
        images = apply_random_affine(images, config.augment, config.mirror)
    if config.noise:
        images = add_noise(images, config.noise)
    return images


def apply_random_affine(images: Tensor, strength: float, mirror: bool) -> Tensor:
    count, channels, size, _ = images.shape
    jitter = images.new_empty(count, 2, 3).uniform_(-0.15, 0.15)
    affine = torch.eye(2, 3, device=images.device) + strength * jitter
    if mirror:
        affine[:, :, 0] *= 2 * torch.randint(2, (count, 1), device=images.device) - 1
    centers = torch.linspace(1 / size - 1, 1 - 1 / size, size, device=images.device)
    y, x = torch.meshgrid(centers, centers, indexing="ij")
    points = torch.stack([x, y, torch.ones_like(x)]).view(3, -1)
    # One product for all images: several times faster than `F.affine_grid`.
    with torch.autocast(images.device.type, enabled=False):  # bfloat16 is too coarse for a grid
        grid = (affine.view(-1, 3) @ points).view(count, 2, size, size).movedim(1, 3)
    mode = "bilinear" if channels == 1 else "nearest"  # smooth strokes, sharp texture
    return F.grid_sample(images, grid, mode, padding_mode="border", align_corners=False)


def add_noise(images: Tensor, strength: float) -> Tensor:
    """Random contrast, brightness and Gaussian noise for each image."""
    amounts = images.new_empty(3, len(images), 1, 1, 1).uniform_(-strength, strength)
    contrast, brightness, noise_std = amounts
    images = torch.addcmul(0.3 * brightness, images, 1 + 0.6 * contrast).clamp_(-1, 1)
    return images.addcmul_(noise_std, torch.randn(images.shape, device=images.device))
