"""A trained model as a plain `nn.Module`, without G, for `torch.export` and deployment."""

import copy
import io
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .checkpoint import write_atomically
from .data.inputs import LUMA_WEIGHTS
from .encoders import FeatureEncoder
from .method.classifier import compute_max_probabilities, compute_probabilities
from .method.replay import normalize_images
from .model import Model


class InferenceModule(nn.Module):
    """uint8 images, (N, H, W) or (N, H, W, C), to eq. 10's probabilities (N, classes)."""

    luma_weights: Tensor

    def __init__(self, model: Model) -> None:
        super().__init__()
        encoder = model.encoder
        self.classes = model.classes  # the label of each column
        self.transform = encoder.transform
        self.channels, self.mirror = model.config.channels, model.config.mirror
        self.encoder = copy.deepcopy(encoder) if isinstance(encoder, FeatureEncoder) else None
        classifiers = copy.deepcopy(model.networks.classifiers)
        for network in classifiers.values():
            network.importance = {}
            for parameter in network.parameters():  # otherwise saving an export warns
                parameter.data = parameter.data.contiguous()
        self.classifiers = nn.ModuleDict(classifiers)
        self.register_buffer("luma_weights", torch.tensor(LUMA_WEIGHTS))

    def forward(self, images: Tensor) -> Tensor:
        if images.dtype != torch.uint8:
            raise ValueError(f"images must be uint8, from 0 to 255, got {images.dtype}")
        is_grayscale_batch = images.dim() == 3 and images.shape[2] > 4  # or else one H×W×C image
        if not (is_grayscale_batch or (images.dim() == 4 and images.shape[3] in (1, 3))):
            raise ValueError(
                f"images must be a batch, N×H×W or N×H×W×C with 1 or 3 channels, got "
                f"{tuple(images.shape)}"
            )
        pixels = self.resize_and_convert(images[..., None] if is_grayscale_batch else images)
        if self.encoder is None:
            views = [normalize_images(pixels)]
        else:
            views = list(self.encoder.standardize(self.encoder(pixels, self.mirror)).unbind(1))
        return compute_max_probabilities(compute_probabilities(dict(self.classifiers), views))

    def resize_and_convert(self, images: Tensor) -> Tensor:
        """As in `data.inputs`, to within a gray level.

        It resizes by matrix products, which have no guard on the size, and which ONNX has.
        """
        rows, columns = (torch.arange(length, device=images.device) for length in images.shape[1:3])
        row_range, column_range = self.transform.get_crop_ranges(rows[-1] + 1, columns[-1] + 1)
        planes = images.movedim(3, 1).float()
        planes = (planes @ self.build_resampling_matrix(columns, *column_range).T).round()
        planes = self.build_resampling_matrix(rows, *row_range) @ planes.clamp(0, 255)
        pixels = planes.round().clamp(0, 255).movedim(1, 3)
        if pixels.shape[3] > self.channels:
            pixels = (pixels @ self.luma_weights).round()
        return pixels.expand(-1, -1, -1, self.channels).byte()

    def build_resampling_matrix(self, positions: Tensor, start: Any, stop: Any) -> Tensor:
        """(size, positions): Pillow's antialiased filter over the range from `start` to `stop`."""
        scale = (stop - start) / self.transform.size
        centers = start + scale * (torch.arange(self.transform.size, device=positions.device) + 0.5)
        x = (positions + 0.5 - centers[:, None]).abs() / scale.clamp(min=1)
        weights = (1 - x).clamp(min=0)
        if self.transform.interpolation == "bicubic":  # Keys' kernel, with a = −0.5
            outer = torch.where(x < 2, -0.5 * (x - 1) * (x - 2) * (x - 2), 0)
            weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, outer)
        return weights / weights.sum(1, keepdim=True)


def export_module(module: InferenceModule, path: Path) -> None:
    """Write a .pt2 or .onnx file for uint8 (N, H, W, 3) of any size, with the labels as JSON."""
    if path.suffix not in (".pt2", ".onnx"):
        raise ValueError(f"path must end in .pt2 or .onnx, got {path}")
    example = torch.zeros(2, 45, 67, 3, dtype=torch.uint8)
    dynamic_shapes = (dict.fromkeys(range(3), torch.export.Dim.DYNAMIC),)
    program = torch.export.export(module, (example,), dynamic_shapes=dynamic_shapes)
    classes, buffer = json.dumps(module.classes), io.BytesIO()
    if path.suffix == ".pt2":
        torch.export.save(program, buffer, extra_files={"classes": classes})
    else:
        onnx_program = torch.onnx.export(program, output_names=["probabilities"], verbose=False)
        assert onnx_program
        onnx_program.model.metadata_props["classes"] = classes
        buffer.write(onnx_program.model_proto.SerializeToString())
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, buffer.getvalue())
