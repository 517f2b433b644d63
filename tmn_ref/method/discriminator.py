"""The paper's prefrontal cortex: the critic D and the auxiliary classifier D' (eq. 2, 3)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .classifier import Classifier


class Discriminator(Classifier):
    """Two heads on one backbone. `forward` is D', a classifier like C, and `score` is D."""

    def __init__(self, backbone: Any) -> None:
        super().__init__(backbone)
        # No bias: it would cancel in eq. 3's D(fake) − D(real).
        self.critic = nn.Linear(backbone.num_features, 1, bias=False)

    def score(self, samples: Tensor) -> Tensor:
        """D(x), (N,): higher for samples that look real."""
        return self.critic(self.backbone(samples))[:, 0]

    def score_and_classify(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        """The scores of D and the logits of D', from one pass through the backbone."""
        features = self.backbone(samples)
        return self.critic(features)[:, 0], self.head(features)


def aux_loss(aux_logits: Tensor, labels: Tensor) -> Tensor:
    """Eq. 2: the cross-entropy of D' on the labels of S'."""
    return F.cross_entropy(aux_logits, labels)


def critic_loss(D: Discriminator, real: Tensor, fake: Tensor, penalty_weight: float) -> Tensor:
    """Eq. 3: score real samples above generated ones, with a gradient norm near 1."""
    real_scores, fake_scores = D.score(torch.cat([real, fake])).chunk(2)
    penalty = compute_gradient_penalty(D, real, fake)
    return -real_scores.mean() + fake_scores.mean() + penalty_weight * penalty


def compute_gradient_penalty(D: Discriminator, real: Tensor, fake: Tensor) -> Tensor:
    """Eq. 3's (‖∇D‖ − 1)², at random points between real and generated samples.

    That is WGAN-GP's penalty, which the paper cites. Its formula has the real samples alone.
    """
    sample_dims = tuple(range(1, real.dim()))
    alpha = torch.rand(len(real), *[1] * len(sample_dims), device=real.device)
    interpolates = torch.lerp(real, fake, alpha).requires_grad_()
    (gradients,) = torch.autograd.grad(D.score(interpolates).sum(), interpolates, create_graph=True)
    return (torch.linalg.vector_norm(gradients, dim=sample_dims) - 1).square().mean()
