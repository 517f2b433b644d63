"""The data that `fisher_diagonal` takes, as batches, and the loss of each kind of Fisher."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

Kind = Literal["empirical", "sampled", "exact"]
Loss = Callable[[Any, Any], Tensor]
IGNORE_INDEX = -100


@dataclass(frozen=True)
class Batch:
    """Tensors that have the samples first, in any nesting. Other values hold for all samples."""

    inputs: Any  # a tensor, a sequence of arguments, or a dict of keywords
    targets: Any
    weights: Tensor | None = None  # of each sample's loss
    loss: Loss | None = None  # None is cross-entropy over `class_axis`
    class_axis: int = 1
    has_label_key: bool = False  # the targets were the "labels" of a Hugging Face batch

    @cached_property
    def tensors(self) -> list[Tensor]:
        leaves = tree_leaves((self.inputs, self.targets, self.weights))
        return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.dim()]

    def __len__(self) -> int:
        return len(self.tensors[0])

    def map_tensors(self, function: Callable[[Tensor], Any]) -> Batch:
        inputs, targets, weights = (
            map_nested(lambda t: function(t) if t.dim() else t, field)
            for field in (self.inputs, self.targets, self.weights)
        )
        return replace(self, inputs=inputs, targets=targets, weights=weights)

    def __getitem__(self, rows: slice) -> Batch:
        return self.map_tensors(lambda tensor: tensor[rows])

    def copy_to(self, device: torch.device) -> Batch:
        """If the caller put an input on that device, the other inputs stay where they are."""
        leaves = tree_leaves(self.inputs)
        is_placed = any(isinstance(leaf, Tensor) and leaf.device == device for leaf in leaves)
        copy = self.map_tensors(lambda tensor: tensor.detach().to(device, copy=True))
        return replace(copy, inputs=self.map_tensors(Tensor.detach).inputs) if is_placed else copy

    def compute_outputs(self, model: Callable[..., Any]) -> Any:
        inputs = map_nested(torch.clone, self.inputs)  # the model may write to them
        if isinstance(inputs, dict):
            return model(**inputs)
        return model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)

    def compute_losses(self, outputs: Any) -> Tensor:
        """(N,): the sum over each sample's tokens or positions."""
        loss = self.loss or partial(compute_cross_entropy, self.class_axis)
        losses = loss(outputs, self.targets)
        if losses.shape[:1] != (len(self),):
            raise ValueError(
                "loss must return one value a sample, as reduction='none' does: "
                f"got the shape {tuple(losses.shape)} for {len(self)} samples"
            )
        losses = losses.reshape(len(self), -1).sum(1)
        return losses if self.weights is None else losses * self.weights


def map_nested(function: Callable[[Tensor], Any], nest: Any) -> Any:
    if isinstance(nest, Tensor):  # the usual case, in a tenth of the time
        return function(nest)
    return None if nest is None else tree_map_only(Tensor, function, nest)


def iterate_batches(inputs: Any, targets: Any, kind: Kind, loss: Loss | None) -> Iterator[Batch]:
    """From all the inputs at once, or from an iterable of batches such as a loader."""
    is_single = targets is not None or isinstance(inputs, Tensor | tuple | Mapping)
    pairs: Iterable[Any] = [(inputs, targets)] if is_single else inputs
    for pair in pairs:
        items = list(pair) if isinstance(pair, tuple | list) else [pair]
        if len(items) > 2:
            raise ValueError(
                f"each batch must be (inputs, targets), got {len(items)} items; "
                "inputs may be a tuple or a dict"
            )
        x, y = [*items, None][:2]
        x = dict(x) if isinstance(x, Mapping) else x
        if has_label_key := y is None and isinstance(x, dict) and "labels" in x:
            y = cast(dict[str, Any], x)["labels"]
        if y is None and kind == "empirical":
            raise ValueError(
                'the empirical Fisher needs targets; kind="sampled" and "exact" do not'
            )
        batch = Batch(x, y, loss=loss, has_label_key=has_label_key)
        if len(sizes := {len(tensor) for tensor in batch.tensors}) != 1:
            raise ValueError(f"need tensors with one row for each sample, got {sorted(sizes)} rows")
        yield batch


class LabelAligner:
    """Turns the "labels" of Hugging Face batches into targets that line up with the logits."""

    def __init__(self, model: nn.Module, forward: Callable[..., Any], kind: Kind) -> None:
        self.forward, self.kind = forward, kind
        configs = [getattr(module, "config", None) for module in model.modules()]
        self.is_encoder_decoder = any(getattr(c, "is_encoder_decoder", False) for c in configs)
        self.is_causal: bool | None = None

    def align_labels(self, batch: Batch) -> Batch:
        if not batch.has_label_key:
            return batch
        targets = batch.targets
        if batch.loss is None and (self.kind == "empirical" or targets.dim() > 1):
            if self.is_causal is None:
                self.is_causal = self.detect_shift(batch)
            targets = shift_labels(targets) if self.is_causal else targets
        # An encoder-decoder builds its decoder's input from the labels. Others only add a loss.
        inputs = {k: v for k, v in batch.inputs.items() if k != "labels" or self.is_encoder_decoder}
        return replace(batch, inputs=inputs, targets=targets)

    @torch.no_grad()
    def detect_shift(self, batch: Batch) -> bool | None:
        """Whether the model's own loss predicts the next label. None if no label counts."""
        label_counts = (batch.targets != IGNORE_INDEX).reshape(len(batch), -1).sum(1)
        if not label_counts.any():
            return None
        sample = batch[(index := int(label_counts.argmax())) : index + 1]
        outputs = sample.compute_outputs(self.forward)
        own_loss = get_output_field(outputs, "loss")
        axis = find_class_axis(outputs, sample.targets)
        errors = {}
        for is_causal in (False, True) if sample.targets.dim() == 2 and axis == 2 else (False,):
            targets = shift_labels(sample.targets) if is_causal else sample.targets
            losses = compute_cross_entropy(axis, outputs, targets)
            count = (
                losses.numel() if targets.is_floating_point() else (targets != IGNORE_INDEX).sum()
            )
            if isinstance(own_loss, Tensor) and count:
                errors[is_causal] = float(
                    (losses.sum() / count - own_loss).abs() / (own_loss + 1e-6)
                )
        tolerance = max(1e-4, 2 * torch.finfo(get_logits(outputs).dtype).eps)
        if not min(errors.values(), default=1) < tolerance:
            raise ValueError(
                "the model's own loss is not a cross-entropy of its logits and labels: pass loss="
            )
        return min(errors, key=errors.__getitem__)


def shift_labels(labels: Tensor) -> Tensor:
    return F.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)


def get_output_field(outputs: Any, name: str) -> Any:
    return outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)


def get_logits(outputs: Any) -> Tensor:
    logits = outputs if isinstance(outputs, Tensor) else get_output_field(outputs, "logits")
    if not isinstance(logits, Tensor):
        raise ValueError(
            f"the model returns a {type(outputs).__name__} without logits: pass loss=, and targets"
        )
    return logits


def compute_cross_entropy(class_axis: int, outputs: Any, targets: Tensor) -> Tensor:
    logits = get_logits(outputs).movedim(class_axis, -1)
    rows = logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
    if targets.is_floating_point():
        targets = targets.movedim(class_axis, -1).flatten(0, -2)
    else:
        targets = targets.flatten().long()
    return F.cross_entropy(rows, targets, reduction="none").view(logits.shape[:-1])


def find_class_axis(outputs: Any, targets: Any, known_axis: int | None = None) -> int:
    """The only axis of the logits that fits `targets`: class indices, or probabilities.

    `known_axis`, that of an earlier batch, decides between two that fit.
    """
    shape = get_logits(outputs).shape
    # Hugging Face's sequence models have the classes last, and PyTorch's convention is axis 1.
    is_hugging_face = any(kind.__name__ == "ModelOutput" for kind in type(outputs).__mro__)
    axes = {2} if len(shape) == 3 and is_hugging_face else {1, len(shape) - 1}

    def fits_targets(axis: int) -> bool:
        if not isinstance(targets, Tensor) or not 0 < axis < len(shape):
            return targets is None and 0 < axis < len(shape)
        if not targets.is_floating_point():
            return targets.shape == shape[:axis] + shape[axis + 1 :]
        is_like_logits = targets.shape == shape and bool(targets.min() >= 0)
        return is_like_logits and bool((targets.sum(axis) - 1).abs().max() < 0.02)

    fitting = [axis for axis in axes if fits_targets(axis)]
    if known_axis in fitting:
        fitting = [known_axis]
    if len(fitting) != 1:
        described = (
            f"{targets.dtype} {tuple(targets.shape)}"
            if isinstance(targets, Tensor)
            else type(targets).__name__
        )
        cause = (
            "the class axis is ambiguous"
            if fitting
            else "they are not class indices or probabilities"
        )
        raise ValueError(
            f"no default loss for logits {tuple(shape)} and targets {described}: {cause}. "
            'Pass loss=, with kind="empirical"'
        )
    if shape[fitting[0]] == 1:
        raise ValueError("a softmax over one output has no gradient: pass loss=, and targets")
    return fitting[0]


def assign_labels(
    batch: Batch, outputs: Any, kind: Kind, known_axis: int | None
) -> Iterator[Batch]:
    """The batch under each set of labels whose squared gradients add up to this kind of Fisher."""
    if kind == "empirical":
        yield (
            batch
            if batch.loss
            else replace(batch, class_axis=find_class_axis(outputs, batch.targets, known_axis))
        )
        return
    logits = get_logits(outputs).detach()
    if kind == "exact" and logits.dim() != 2:
        raise ValueError(
            f'kind="exact" needs logits of (samples, classes), got {tuple(logits.shape)}: '
            'use kind="sampled"'
        )
    is_counted = find_counted_positions(batch) if logits.dim() > 2 else None
    if batch.loss and logits.dim() > 2:  # it might shift the labels, which are aligned already
        raise ValueError('kind="sampled" over tokens uses cross-entropy, so loss must be None')
    axis = find_class_axis(outputs, is_counted, known_axis)
    batch = replace(batch, class_axis=axis)
    probabilities = logits.movedim(axis, -1).softmax(
        -1, dtype=torch.promote_types(logits.dtype, torch.float32)
    )
    if kind == "exact":
        for label, probability in enumerate(probabilities.T):  # p·g² = (√p·g)²
            labels = torch.full_like(probability, label, dtype=torch.long)
            yield replace(batch, targets=labels, weights=probability.sqrt())
        return
    # Inverse transform sampling: `torch.multinomial` would generate a number for every class.
    cumulative = probabilities.cumsum_(-1)
    thresholds = torch.rand_like(cumulative[..., -1:]) * cumulative[..., -1:]
    labels = torch.searchsorted(cumulative, thresholds)[..., 0]
    del probabilities, cumulative
    if is_counted is not None:
        labels.masked_fill_(~is_counted.to(labels.device), IGNORE_INDEX)
    yield replace(batch, targets=labels)


def find_counted_positions(batch: Batch) -> Tensor | None:
    """The tokens that have a label or, without labels, those that are not padding."""
    if isinstance(batch.targets, Tensor) and not batch.targets.is_floating_point():
        return batch.targets != IGNORE_INDEX
    if isinstance(batch.inputs, dict):
        for key in "decoder_attention_mask", "decoder_input_ids", "attention_mask":
            if isinstance(tensor := batch.inputs.get(key), Tensor):
                return tensor != (0 if key.endswith("mask") else IGNORE_INDEX)
    tokens = batch.tensors[0]
    return None if tokens.is_floating_point() else torch.ones_like(tokens, dtype=torch.bool)
