"""The classifier C, the paper's sensory cortex (eq. 4 to 6), and the prediction (eq. 10)."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Classifier(nn.Module):
    """Samples to logits (N, classes so far).

    Args:
        backbone: Any module from samples to (N, backbone.num_features).
    """

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = GrowingLinear(backbone.num_features)
        self.importance: dict[str, Tensor] = {}  # F of eq. 1 and 4, by parameter name

    @property
    def class_count(self) -> int:
        return len(self.head.bias)

    def forward(self, samples: Tensor) -> Tensor:
        return self.head(self.backbone(samples))


class GrowingLinear(nn.Module):
    """A linear output layer that gains a row for each new class."""

    def __init__(self, in_features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(0, in_features))
        self.bias = nn.Parameter(torch.zeros(0))

    def add_outputs(self, count: int) -> None:
        self.weight = nn.Parameter(F.pad(self.weight.detach(), (0, 0, 0, count)))
        self.bias = nn.Parameter(F.pad(self.bias.detach(), (0, count)))

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


def distillation_loss(logits: Tensor, aux_logits: Tensor) -> Tensor:
    """Eq. 4's first term, −D'(x)·log C(x). D' is the teacher, so it gets no gradient.

    The paper has C(x)·log D'(x), under which C would copy only the argmax of D'.
    """
    return F.cross_entropy(logits, aux_logits.detach().softmax(1))


def compute_fisher_targets(labels: Tensor, aux_logits: Tensor) -> Tensor:
    """The targets of eq. 5, the loss whose Fisher protects C: eq. 6 plus eq. 4's first term.

    Both are cross-entropies of C, so their sum is one cross-entropy against the sum of their
    targets. Eq. 4's penalty has no per-sample part, and is omitted.
    """
    return F.one_hot(labels, aux_logits.shape[1]) + aux_logits.softmax(1)


def compute_probabilities(
    classifiers: Mapping[str, nn.Module], views: Sequence[Tensor]
) -> dict[str, Tensor]:
    """Each network's softmax. `views` is a batch and, beyond the paper, any flipped copy of it."""
    return {
        name: torch.stack([network(view) for view in views]).mean(0).softmax(1)
        for name, network in classifiers.items()
    }


def compute_max_probabilities(probabilities: Mapping[str, Tensor]) -> Tensor:
    """Eq. 10: each class's maximum over D' and C, normalized. The argmax is the prediction."""
    maxima = torch.stack(list(probabilities.values())).amax(0)
    return maxima / maxima.sum(1, keepdim=True)
