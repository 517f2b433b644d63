from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from helpers import InspectableTMN, compute_accuracy, make_tiny_config, make_tiny_model

from tmn_ref import Config
from tmn_ref.method import task
from tmn_ref.method.consolidation import build_classifier_optimizers
from tmn_ref.method.generator import StandardNormal
from tmn_ref.method.replay import ClassBalancedBuffer
from tmn_ref.optim import FusedAdam, Schedule


@pytest.fixture(scope="module")
def networks(get_digits):
    model = make_tiny_model(recipe="paper", device="cpu")
    for name in "01":
        model.learn(*get_digits(name))
    return model.networks


def test_the_papers_method_keeps_an_old_class(get_digits, monkeypatch):
    monkeypatch.setattr("tmn_ref.tuned.task.learn_task", None)
    model = InspectableTMN(Config(recipe="paper", steps=80, batch=32, critic_batch=16, lr=1e-3))
    for name in "01":
        model.learn(*get_digits(name))
    assert compute_accuracy(model, get_digits, "01") > 0.9


def test_a_step_is_figure_2(get_digits, monkeypatch):
    """The order of the optimizer steps, on which images, and under which mask scale."""
    model = make_tiny_model(recipe="paper", steps=2, critic_steps=3, graphs=False)
    model.learn(*get_digits("0"))
    calls, scales = [], []
    step, critic_loss = FusedAdam.step, task.critic_loss

    def record_step(optimizer):
        calls.append(type(optimizer).__name__[0])
        if hasattr(optimizer, "scale"):
            scales.append(float(optimizer.scale))
        step(optimizer)

    def check_critic_inputs(D, real, fake, weight):
        assert (real == 1).all() and not (fake == 1).all() and weight == 10
        return critic_loss(D, real, fake, weight)

    monkeypatch.setattr(FusedAdam, "step_on_loss", lambda o, loss: record_step(o) or loss.detach())
    monkeypatch.setattr(task, "critic_loss", check_critic_inputs)
    with patch.object(task, "update_importance"):
        model.learn(torch.full((8, 28, 28), 255, dtype=torch.uint8), ["white"] * 8)
    assert "".join(calls) == 2 * (3 * "C" + "CC" + "M") and scales == [1, 400]


def make_trainer(networks, data, **settings):
    config, networks = make_tiny_config(recipe="paper", **settings), networks.copy_for_training()
    schedule = Schedule(task.build_schedule_table(config), torch.device("cpu"))
    optimizers = build_classifier_optimizers(networks.classifiers, schedule, config)
    prior = StandardNormal(config.latent)
    return task.Trainer(networks, data, data, prior, optimizers, schedule, config)


@pytest.fixture(scope="module")
def one_image(get_digits):
    return ClassBalancedBuffer([(1, torch.from_numpy(get_digits("1", count=1)[0])[..., None])])


def test_d_prime_learns_the_labels_and_c_learns_only_from_d_prime(networks, one_image):
    losses = make_trainer(networks, one_image).train_classifiers()
    x, y = one_image.sample(1)
    aux_logits, logits = networks.discriminator(x), networks.classifier(x)
    torch.testing.assert_close(losses["aux"], F.cross_entropy(aux_logits, y))
    torch.testing.assert_close(losses["classifier"], F.cross_entropy(logits, aux_logits.softmax(1)))


def test_g_trains_on_equation_8_with_its_own_labels(networks, one_image):
    trainer, D = make_trainer(networks, one_image, label_weight=0.5), networks.discriminator
    torch.manual_seed(0)
    fake, _ = trainer.G.sample(trainer.config.batch)
    expected = -D.score(fake).mean() - 0.5 * D(fake).log_softmax(1)[:, 1].mean()
    torch.manual_seed(0)
    torch.testing.assert_close(trainer.train_generator(), expected)


def test_each_learning_rate_follows_its_setting():
    config = make_tiny_config(lr=4, generator_lr=2, critic_weight=0.25, decay=0.5)
    table = task.build_schedule_table(config)
    for name, lr in {"generator": 2, "critic": 1, "aux": 4, "classifier": 4}.items():
        assert table[name].tolist() == [lr, lr, lr, lr / 2]
