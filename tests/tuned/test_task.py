"""Each addition does what its setting says."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    InspectableTMN,
    compute_accuracy,
    is_state_equal,
    make_tiny_config,
    make_tiny_model,
)
from torch import nn

from tmn_ref import Config
from tmn_ref.method.replay import ClassBalancedBuffer, sample_with_generated
from tmn_ref.recipes import NO_ADDITIONS
from tmn_ref.tuned import task
from tmn_ref.tuned.augmentation import augment_images
from tmn_ref.tuned.prior import compute_principal_codes, fit_mixture
from tmn_ref.tuned.task import (
    StepCounts,
    TunedTrainer,
    build_tuned_schedule_table,
    compute_step_counts,
    step_classifiers,
)

CHANGES = {
    "reconstruction": 1.0,
    "redraws": 1,
    "modes": 0,
    "rarity": 9.0,
    "closing_classes": 10,
    "closing": 0.0,
    "closing_images": 10_000,
    "warm_up": 0.5,
    "critic_pace": 1.0,
    "all_generated": False,
    "shrinkage": 50.0,
    "augment": 0.0,
    "mirror": True,
    "noise": 0.0,
    "smoothing": 0.0,
    "label_share": 0.0,
}


@pytest.fixture(scope="module")
def learn_second_task(get_digits):
    first = make_tiny_model(channels=3, device="cpu")
    first.learn(*get_digits("0", "1", count=20))

    def learn(**changes):
        model = InspectableTMN.from_state(first.get_state(), device="cpu", **changes)
        model.learn(*get_digits("2", "3"))
        return model.get_state()["networks"]

    return learn


@pytest.mark.parametrize("name", sorted(NO_ADDITIONS.keys() - {"residual_noise"}))
def test_every_addition_changes_the_result(learn_second_task, name):
    long_phase = {"closing": 30.0} if name == "closing_classes" else {}
    assert not is_state_equal(
        learn_second_task(**long_phase), learn_second_task(**long_phase, **{name: CHANGES[name]})
    )


def test_reconstruction_fits_the_class_mean(get_digits):
    images, labels = get_digits("0", "1")
    model = InspectableTMN(Config(steps=30, closing=0.0, critic_weight=0.0))
    model.learn(images, labels)
    for name, real in ("0", images[:200]), ("1", images[200:]):
        assert abs(model.sample(name, 200).mean(0) - real.mean(0)).mean() < 25


def test_generator_loss_sums_reconstruction_and_adversarial_terms():
    class OffsetGenerator:
        global_labels = torch.tensor([0])

        def __call__(self, z, labels):
            return z[:, :, None, None] + 0.5

    torch.manual_seed(0)
    trainer = TunedTrainer.__new__(TunedTrainer)
    trainer.real_data = ClassBalancedBuffer([(0, torch.arange(200).byte().view(-1, 1, 1, 1))])
    trainer.codes = trainer.real_data.get_batch(torch.arange(200)).flatten(1)
    trainer.G, trainer.config = OffsetGenerator(), make_tiny_config(reconstruction=8.0, redraws=2)
    trainer.D = SimpleNamespace(score_and_classify=lambda x: (torch.tensor([7.0]), x[:, 0, 0]))
    losses = []
    trainer.generator_optimizer = SimpleNamespace(step_on_loss=lambda x: losses.append(x.item()))
    trainer.train_generator()
    assert losses == pytest.approx([-7 + 8 * 0.5**2, 8 * 0.5**2, 8 * 0.5**2])


def test_codes_keep_the_distances_between_images():
    torch.manual_seed(0)
    images = (128 + 9 * torch.randn(50, 2) @ torch.randn(2, 64)).byte().view(50, 8, 8, 1)
    codes = compute_principal_codes(images, 3, 3)
    distances = torch.stack([F.pdist(codes), F.pdist(images.flatten(1).float())])
    assert torch.corrcoef(distances)[0, 1] > 0.999
    assert codes.square().mean().item() == pytest.approx(1)


def test_mixture_samples_follow_each_class_distribution():
    torch.manual_seed(0)
    two_modes = torch.randn(900, 2) + torch.tensor([[9.0, 0], [-9, 0], [-9, 0]]).repeat(300, 1)
    slanted = torch.randn(900, 2) @ torch.tensor([[2.0, 2], [0, 0.5]]) + 5
    mixture = fit_mixture([two_modes, slanted], max_components=2, shrinkage=0, rarity=0)
    first, second = (mixture.sample(torch.full((9000,), label)) for label in (0, 1))
    assert (first[:, 0].abs() > 4).all() and 0.3 < (first[:, 0] > 0).float().mean() < 0.37
    torch.testing.assert_close(second.T.cov(), slanted.T.cov(), rtol=0.1, atol=0)


def test_a_small_class_is_shrunk_towards_the_pooled_covariance():
    torch.manual_seed(0)
    codes = [torch.zeros(25, 1), 2 * torch.randn(75, 1)]
    pooled = 0.75 * codes[1].var(correction=0)
    variance = fit_mixture(codes, max_components=1, shrinkage=75, rarity=0).scale_tril[0].square()
    assert variance.item() == pytest.approx(0.75 * pooled.item(), abs=1e-3)


@pytest.mark.parametrize(("spread", "weight_ratio"), [(1.0, 1), (1.5, 1.5**4), (4.0, 14.2)])
def test_mixture_weights_rise_with_variance_within_bounds(spread, weight_ratio):
    torch.manual_seed(0)
    cloud = torch.randn(500, 2)
    mixture = fit_mixture([torch.cat([cloud - 50, spread * cloud + 50])], 2, 0, rarity=2)
    tight, wide = mixture.weights[0, mixture.means[:, 0].argsort()].tolist()
    assert wide / tight == pytest.approx(weight_ratio, rel=0.01)


def test_an_outlier_is_not_kept_as_a_mode():
    torch.manual_seed(0)
    codes = torch.cat([torch.randn(400, 2), torch.full((3, 2), 1000.0)])
    assert fit_mixture([codes], max_components=10, shrinkage=0, rarity=2).means.abs().max() < 500


def test_strokes_are_bright_after_a_short_task(get_digits):
    model = InspectableTMN(Config(steps=40, closing=0.0))
    for names in "01", "23", "45":
        model.learn(*get_digits(*names))
    assert all(model.sample(name, 50).max((1, 2)).mean() > 200 for name in model.classes)


def test_augmentation_is_unbiased_and_only_mirror_flips():
    torch.manual_seed(0)
    ramp = torch.linspace(-0.5, 0.5, 16).expand(400, 1, 16, 16)
    assert torch.equal(
        augment_images(
            ramp,
            make_tiny_config(
                recipe="paper",
            ),
        ),
        ramp,
    )
    for settings in (
        make_tiny_config(recipe="paper", augment=1.0),
        make_tiny_config(recipe="paper", noise=0.5),
    ):
        changed = augment_images(ramp, settings)
        assert changed.std(0).min() > 0.01 and (changed.mean(0) - ramp[0]).abs().max() < 0.06
    mirrored = augment_images(ramp, make_tiny_config(recipe="paper", augment=0.1, mirror=True))
    assert 150 < (mirrored[:, 0, 8, 0] > 0).sum() < 250


def test_classifier_target_mixes_smoothed_labels_and_distillation():
    logits, label = torch.tensor([[0.0, 1.0]]), torch.tensor([1])
    networks = {"aux": lambda x: -2 * x, "classifier": nn.Identity()}
    settings = make_tiny_config(recipe="paper", smoothing=0.2, label_share=0.25)
    optimizers = dict.fromkeys(networks, SimpleNamespace(step_on_loss=torch.detach))
    losses = step_classifiers(networks, optimizers, logits, label, settings)
    smooth = torch.tensor([[0.1, 0.9]])
    target = 0.25 * smooth + 0.75 * (-2 * logits).softmax(1)
    torch.testing.assert_close(losses["aux"], F.cross_entropy(-2 * logits, smooth))
    torch.testing.assert_close(losses["classifier"], F.cross_entropy(logits, target))


def test_step_counts_and_learning_rates_of_both_phases():
    config = make_tiny_config(steps=2, closing=2.0, lr=1.0, critic_pace=0.25, decay=0.5)
    config = replace(config, redraws=0, closing_classes=0)
    assert compute_step_counts(replace(config, steps=9, redraws=3), 2, 9) == StepCounts(3, 18)
    assert compute_step_counts(config, class_count=1, image_count=9) == StepCounts(2, 0)
    assert compute_step_counts(replace(config, method="joint"), 2, 9) == StepCounts(0, 6)
    by_images = replace(config, closing=50.0, closing_images=100)
    assert [compute_step_counts(by_images, 2, n).classifier for n in (1, 50, 999)] == [15, 50, 100]
    by_classes = replace(by_images, closing=200.0, closing_classes=10)
    counts = [compute_step_counts(by_classes, n, 999).classifier for n in (2, 5, 30)]
    assert counts == [100, 200, 400]
    table = build_tuned_schedule_table(compute_step_counts(config, 2, 9), config)
    assert table["aux"].tolist() == pytest.approx([0.25, 0.25, 1, 1, 2 / 3, 1 / 3])
    assert table["classifier"].tolist() == [0, 0, 1, 1, 1, 0.5]
    assert table["critic"][0] == pytest.approx(0.25 * config.critic_weight)
    table = build_tuned_schedule_table(StepCounts(2, 4), replace(config, warm_up=0.5))
    assert table["aux"][2] == table["classifier"][2] == 0.5


def test_generated_images_replace_a_fraction_of_real_ones(get_digits):
    model = make_tiny_model(device="cpu")
    for name in "01":
        model.learn(*get_digits(name))
    generator = model.networks.generator
    white = torch.full((4, 28, 28, 1), 255, dtype=torch.uint8)
    mixed = ClassBalancedBuffer([(0, white), (1, white)])
    G = generator.build_replay_generator(generator.tasks[1])
    images, labels = sample_with_generated(mixed, G, 2000, generated_fraction=0.25)
    assert 0.7 < (images[labels == 1] == 1).flatten(1).all(1).float().mean() < 0.8
    images, labels = sample_with_generated(mixed, G, 32, generated_fraction=1)
    assert torch.equal((images == 1).flatten(1).all(1), labels == 0) and 0 < labels.sum() < 32


def test_new_color_classes_do_not_cause_forgetting(get_digits):
    model = make_tiny_model(channels=3, steps=40, width=8, latent=16, closing=2.0)
    for names in "01", "23":
        model.learn(*get_digits(*names))
    assert (
        min(compute_accuracy(model, get_digits, "01"), compute_accuracy(model, get_digits, "23"))
        > 0.7
    )


def test_real_images_stay_hidden_until_every_old_class_has_exemplars(get_digits, monkeypatch):
    groups = []  # in each S': each task ends with its classifier phase's and its Fisher's
    monkeypatch.setattr(
        task,
        "ClassBalancedBuffer",
        lambda each: groups.append(len(each)) or ClassBalancedBuffer(each),
    )
    for first, kept in (0, 0), (3, 1):
        model = make_tiny_model(channels=3, exemplars=first)
        model.learn(*get_digits("0", count=20))
        InspectableTMN.from_state(model.get_state(), exemplars=3).learn(*get_digits("1", count=20))
        assert groups[-2] == 2 + 2 * kept  # generated; then the exemplars and the real
