"""The public class. It converts a caller's arguments, and `model.py` does the work."""

import copy
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from .checkpoint import read_checkpoint, write_checkpoint
from .config import Config, get_runtime_options, merge_checkpoint_config
from .data.inputs import Label, convert_label, read_inputs, read_task
from .editing import remove_classes, rename_class
from .export import InferenceModule, export_module
from .method.classifier import compute_max_probabilities
from .model import Model, ProgressFn
from .runtime import resolve_device


class TMN:
    """Triple Memory Networks. Call `learn` once for each task.

    Args:
        config: Settings to override. The first task's images decide the others.
    """

    def __init__(self, config: Config | None = None) -> None:
        self._model: Model | None = None
        self.config = config or Config()

    @property
    def config(self) -> Config:
        """Assign to it to change the next tasks. The architecture is fixed after the first."""
        return Config(**asdict(self._model.config)) if self._model else self._overrides

    @config.setter
    def config(self, config: Config) -> None:
        if self._model is None:
            self._overrides, self._device = config, resolve_device(config.device)
            return
        changes = get_runtime_options(self._model.config) | config.overrides
        merged = merge_checkpoint_config(self._model.config, **changes)
        if merged.encoder != self._model.config.encoder:
            raise ValueError(
                f"encoder cannot become {merged.encoder!r} here: use TMN.load(path, encoder=...)"
            )
        if resolve_device(merged.device) != self._model.device:
            raise ValueError(
                f"the model is on {self._model.device}, so device cannot become {merged.device!r}: "
                "save it, and use TMN.load(path, device=...)"
            )
        self._model = copy.copy(self._model)
        self._model.config = merged

    @property
    def classes(self) -> list[Label]:
        """The labels so far, in the order of `predict_proba`'s columns."""
        return self._model.classes if self._model else []

    def learn(self, images: Any, labels: Any = None, on_step: ProgressFn | None = None) -> None:
        """Learn one task. No image is kept. If it fails, the model is unchanged.

        Args:
            images: An array or a tensor, (N, H, W), (N, H, W, C) or (N, C, H, W) with C = 1 or 3,
                of uint8 or of floats from 0 to 1; or N such images, or PIL images, of any sizes.
                Without `labels`, a `Dataset`, a `DataLoader` or another iterable of (image, label)
                or (image, label, task).
            labels: N ints or N strings. A known class gains from its new images.
            on_step: Called after each step with the fraction done, and a dict of the losses.
        """
        if model := copy.copy(self._model):  # a shallow copy of this object stays as it is
            data = read_task(images, labels, model.build_reader())
        else:
            with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
                model, data = Model.from_data(self._overrides, partial(read_task, images, labels))
        model.learn(data.train, on_step)
        self._model = model

    def predict(self, images: Any) -> np.ndarray:
        """(N,): the label of each of `images`, which are as for `learn`."""
        return np.array(self.classes)[self.predict_proba(images).argmax(1)]

    def predict_proba(self, images: Any) -> np.ndarray:
        """float32 (N, classes): eq. 10's maxima, normalized to sum to 1."""
        model = self._get_trained_model()
        images, _ = read_inputs(images, model.build_reader())
        return compute_max_probabilities(model.compute_probabilities(images)).numpy()

    def sample(self, label: Label, n: int, seed: int = 0) -> np.ndarray:
        """`n` generated uint8 images of a class: (n, size, size), or (n, size, size, 3) in RGB."""
        return self._get_trained_model().sample(label, n, seed)

    def remove_classes(self, labels: Iterable[Label]) -> None:
        """Remove classes from the labels, from G and from the classifiers, which are retrained.

        It needs no image. If it fails, the model is unchanged.
        """
        if isinstance(labels, str) or not np.iterable(labels):
            raise ValueError(f"labels must be a list, such as [{labels!r}], got {labels!r}")
        self._model = remove_classes(self._get_trained_model(), list(map(convert_label, labels)))

    def rename_class(self, old_label: Label, new_label: Label) -> None:
        """Change a label. `new_label` must be unused, and of the same type."""
        model = self._get_trained_model()
        self._model = rename_class(model, convert_label(old_label), convert_label(new_label))

    def module(self) -> InferenceModule:
        """A copy without G, on the CPU: from uint8 images to `predict_proba`'s probabilities."""
        return InferenceModule(self._get_trained_model()).cpu().eval().requires_grad_(False)

    def export(self, path: str | PathLike[str]) -> None:
        """Write `module()` for images of any size, with its labels, as a .pt2 or .onnx file."""
        export_module(self.module(), Path(path))

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model to a file, atomically."""
        write_checkpoint(Path(path), self._get_trained_model().get_state())

    @classmethod
    def load(cls, path: str | PathLike[str], device: str = "auto", **changes: Any) -> Self:
        """Open a saved model.

        Args:
            path: A model file, or a run's directory.
            device: "auto", "cpu" or "cuda".
            **changes: Settings for the next tasks, as for `Config`.
        """
        instance = cls(Config(device=device))
        instance._model = Model.from_state(read_checkpoint(Path(path)), device=device, **changes)
        return instance

    def _get_trained_model(self) -> Model:
        if self._model is None:
            raise ValueError("the model has not learned a task yet: call learn first")
        return self._model
