from types import SimpleNamespace

import pytest
import torch
from helpers import make_tiny_config

from tmn_ref.method.backbones import build_dcgan
from tmn_ref.method.discriminator import (
    Discriminator,
    aux_loss,
    compute_gradient_penalty,
    critic_loss,
)


def test_aux_loss_is_equation_2():
    probabilities = torch.tensor([[0.2, 0.8]])
    loss = aux_loss(probabilities.log(), torch.tensor([1]))
    torch.testing.assert_close(loss, -probabilities[0, 1].log())


def test_critic_loss_is_equation_3():
    gradient = torch.full((1, 2, 2), 1.5, requires_grad=True)  # a linear critic: ‖∇D‖ = 3
    critic = SimpleNamespace(score=lambda x: (x * gradient).sum((1, 2, 3)))
    real, fake = torch.ones(5, 1, 2, 2), torch.full((5, 1, 2, 2), 0.5)
    assert critic_loss(critic, real, fake, 10) == -6 + 3 + 10 * (3 - 1) ** 2
    (grad,) = torch.autograd.grad(compute_gradient_penalty(critic, real, fake), gradient)
    torch.testing.assert_close(grad, torch.full((1, 2, 2), 2.0))


def test_gradient_penalty_is_evaluated_at_uniform_interpolates():
    torch.manual_seed(0)
    critic = SimpleNamespace(score=lambda x: x.square().flatten() / 2)  # ‖∇D(x)‖ = x
    penalty = compute_gradient_penalty(
        critic, torch.ones(9999, 1, 1, 1), torch.full((9999, 1, 1, 1), 2.0)
    )
    assert penalty.item() == pytest.approx(1 / 3, abs=0.01)


def test_the_critic_and_the_auxiliary_classifier_share_a_backbone():
    network = Discriminator(build_dcgan(1, make_tiny_config(recipe="paper")))
    network.head.add_outputs(2)
    network.head.weight.data.fill_(1)
    images = torch.ones(3, 1, 28, 28)
    scores, logits = network.score_and_classify(images)
    assert torch.equal(logits, network(images)) and torch.equal(scores, network.score(images))
    for output in scores, logits:
        (grad,) = torch.autograd.grad(
            output.sum(), network.backbone.conv1.weight, retain_graph=True
        )
        assert grad.any()
