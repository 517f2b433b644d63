import numpy as np
import pytest
import torch
from helpers import TINY_FLAGS, InspectableTMN, make_stripes, write_classes

from tmn_ref import Config, train
from tmn_ref.tuned.features import GeneratedFeatureBuffer
from tmn_ref.tuned.prior import GaussianMixture

SMALL_SETTINGS = {
    "steps": 6,
    "width": 32,
    "latent": 16,
    "generator_width": 24,
    "batch": 64,
    "replay": 256,
}


def build_buffer(model, count, noise):
    torch.manual_seed(0)
    size = count * len(model.classes)
    buffer = GeneratedFeatureBuffer(
        model.networks.generator, [], model.encoder.feature_dim, size, noise
    )
    return buffer, [x.float() for _, x in buffer.get_groups()]


@pytest.fixture(scope="module")
def trained():
    """Three tasks, and what G generated of the first class when that was all it knew."""
    model = InspectableTMN(Config(**SMALL_SETTINGS, device="cpu"))
    for name in "-|/":
        model.learn(make_stripes(name, 80), [name] * 80)
        if name == "-":
            first = sample_first_task(model)
    return model, first


@torch.no_grad()
def sample_first_task(model):
    torch.manual_seed(0)
    generator = model.networks.generator
    return generator.build_replay_generator(generator.tasks[0]).sample(8)[0]


def test_photographs_are_learned_without_forgetting(trained):
    model = trained[0]
    assert model.config.encoder == "patches"
    for name in "-|/":
        assert (model.predict(make_stripes(name, 30, seed=1)) == name).mean() > 0.9


def test_g_is_masked_and_grows_and_its_old_classes_stay_bit_identical(trained):
    model, first = trained
    generator = model.networks.generator
    assert generator.weights[0].shape[1] > SMALL_SETTINGS["generator_width"]
    assert 0 < generator.unpack_masks(generator.tasks[0])[0].float().mean() < 1
    assert torch.equal(sample_first_task(model), first)
    assert torch.equal(
        sample_first_task(InspectableTMN.from_state(model.get_state(), device="cpu")), first
    )


def test_replayed_features_match_the_real_mean_and_variance(trained):
    model = trained[0]
    real = model.encoder.build_buffer({1: make_stripes("|", 80)}, mirror=False).samples.float()
    clean, noisy = (build_buffer(model, 2000, noise)[1][1] for noise in (0.0, 1.0))
    assert (noisy.mean(0) - real.mean(0)).norm() < 0.1 * real.std(0).norm()
    # 16 directions from 80 images: the residual of unseen ones is taken to be 80/64 times as large.
    residual = torch.linalg.svdvals(real - real.mean(0))[16:].square().sum() / 80
    expected = real.var(0).sum() + ((80 / 64) ** 2 - 1) * residual
    assert noisy.var(0).sum().item() == pytest.approx(expected.item(), rel=0.1)
    assert 0.5 * real.var(0).sum() < clean.var(0).sum() < 0.95 * noisy.var(0).sum()


def test_buffer_is_regenerated_as_it_is_used(trained, monkeypatch):
    buffer, (before, *_) = build_buffer(trained[0], 4, noise=1.0)
    buffer.regenerate()
    assert not torch.equal(buffer.get_groups()[0][1].float(), before)
    calls, regenerate = [], GeneratedFeatureBuffer.regenerate
    monkeypatch.setattr(
        GeneratedFeatureBuffer, "regenerate", lambda buffer: calls.append(regenerate(buffer))
    )
    InspectableTMN.from_state(trained[0].get_state(), closing=30.0).learn(
        make_stripes("-", 8), ["again"] * 8
    )
    assert (
        len(calls) == 3 + 6
    )  # a buffer for each phase and the Fisher; then after every 4 of 27 steps


def test_generated_vectors_are_sampled_without_replacement(trained):
    torch.manual_seed(0)
    model = trained[0]
    real = torch.zeros(7, model.encoder.feature_dim, dtype=torch.float16)
    buffer = GeneratedFeatureBuffer(
        model.networks.generator, [(2, real), (3, real)], real.shape[1], 600, 1.0
    )
    indices, labels = map(
        torch.cat, zip(*(buffer.sample_indices(60) for _ in range(10)), strict=True)
    )
    assert torch.equal(labels, buffer.group_labels.repeat_interleave(buffer.group_sizes)[indices])
    generated = indices < 600
    assert len(indices[generated].unique()) == generated.sum()
    assert (labels.bincount() / 600).tolist() == pytest.approx([0.25] * 4, abs=0.06)
    assert generated[labels == 2].float().mean() == pytest.approx(0.5, abs=0.12)


def test_the_first_task_alone_sets_the_center_and_the_scale(trained):
    model = trained[0]
    (first,) = model.encoder.get_views(model.encode(make_stripes("-", 80)))
    winsorized = model.encoder.build_buffer(
        {0: make_stripes("-", 80)}, mirror=False
    ).samples.float()
    assert winsorized.mean(0).abs().max() < 1e-3
    assert winsorized.square().mean().item() == pytest.approx(1, abs=1e-3)
    assert (winsorized == first.half()).float().mean() > 0.99


def test_mixture_covariance_does_not_depend_on_the_batch_size():
    torch.manual_seed(0)
    mixture = GaussianMixture(torch.rand(2, 3), torch.randn(3, 64), torch.randn(3, 64, 64).tril())
    z = mixture.sample(torch.ones(20_000, dtype=torch.long))
    small = torch.cat([mixture.sample(torch.ones(100, dtype=torch.long)) for _ in range(200)])
    assert (z.T.cov() - small.T.cov()).norm() < 0.1 * small.T.cov().norm()


def test_with_mirror_predictions_are_flip_invariant():
    model = InspectableTMN(Config(**SMALL_SETTINGS, mirror=True))
    model.learn(np.concatenate([make_stripes("-", 9), make_stripes("/", 9)]), [0] * 9 + [1] * 9)
    images = make_stripes("/", 4, seed=1)
    flipped = model.predict_proba(images[:, :, ::-1])
    np.testing.assert_allclose(model.predict_proba(images), flipped, atol=2e-3)


def test_sample_raises_for_features_and_the_run_plots_them(trained, tmp_path):
    with pytest.raises(ValueError, match="--encoder pixels"):
        trained[0].sample("-", 1)
    large_grayscale = {
        "a": make_stripes("-", 10)[..., 0].repeat(2, 2),
        "b": make_stripes("|", 5)[..., 0],
    }
    data = write_classes(tmp_path / "data", large_grayscale)
    train.main(["folder", "--data", str(data), "--out", str(tmp_path / "run"), *TINY_FLAGS])
    assert {"features.png", "samples.png"} & {p.name for p in tmp_path.glob("run/*")} == {
        "features.png"
    }


@pytest.mark.parametrize("method", ["joint", "finetune"])
def test_the_baselines_without_a_generator_learn_from_real_features(method):
    model = InspectableTMN(Config(**SMALL_SETTINGS, method=method))
    model.learn(np.concatenate([make_stripes("-", 20), make_stripes("|", 20)]), [0] * 20 + [1] * 20)
    assert (model.predict(make_stripes("|", 20, seed=1)) == 1).mean() > 0.9


@pytest.mark.parametrize("method", ["joint", "finetune"])
def test_the_baselines_learn_a_later_task_with_fewer_groups_than_classes(method):
    model = InspectableTMN(Config(**SMALL_SETTINGS, method=method))
    model.learn(np.concatenate([make_stripes("-", 9), make_stripes("|", 9)]), [0] * 9 + [1] * 9)
    model.learn(make_stripes("/", 9), [2] * 9)
    assert (model.predict(make_stripes("/", 9)) == 2).all()
