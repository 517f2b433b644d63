"""The TMN class, and the mistakes that users of similar software report."""

import copy
import random

import numpy as np
import pytest
import torch
from helpers import (
    InspectableTMN,
    assert_state_equal,
    compute_accuracy,
    make_tiny_model,
)

from tmn_ref import Config
from tmn_ref.data.inputs import MAX_CLASSES


@pytest.fixture(scope="module")
def trained(get_digits):
    """Three short real tasks, and class 0's samples as they were after the first."""
    model = InspectableTMN(Config(steps=40, fisher_samples=128))
    model.learn(*get_digits("0", count=600))
    first = model.sample("0", 8, seed=5)
    for name in "12":
        model.learn(*get_digits(name, count=600))
    return model, first


def test_replay_keeps_what_fine_tuning_forgets(trained, get_digits):
    bounds = make_tiny_model(method="finetune", steps=20), make_tiny_model(method="joint", steps=40)
    for t in range(3):
        bounds[0].learn(*get_digits("012"[t]))
        bounds[1].learn(*get_digits(*"012"[: t + 1]))
    assert compute_accuracy(trained[0], get_digits, "012") > 0.9
    assert compute_accuracy(bounds[0], get_digits, "012") < 0.4
    assert compute_accuracy(bounds[1], get_digits, "012") > 0.85


def test_old_samples_never_change(trained):
    model, first = trained
    assert np.array_equal(model.sample("0", 8, seed=5), first)
    assert first.shape == (8, 28, 28) and first.dtype == np.uint8 and first.std() > 30
    assert not np.array_equal(model.sample("0", 8, seed=6), first)


def test_probabilities_cover_seen_classes_and_ignore_the_batch(trained, get_digits):
    images, _ = get_digits("1", "7", count=150)
    probabilities = trained[0].predict_proba(images)
    assert probabilities.shape == (300, 3)
    np.testing.assert_allclose(probabilities.sum(1), 1, rtol=1e-5)
    np.testing.assert_allclose(trained[0].predict_proba(images[-1:]), probabilities[-1:], atol=1e-5)
    assert trained[0].predict(images[:0]).shape == (0,)


def test_prediction_uses_and_keeps_the_running_batch_norm_statistics(get_digits):
    model = make_tiny_model(channels=3)
    model.learn(*get_digits("0", "1", count=20))
    images, before = get_digits("0", "7", count=20)[0][..., None], model.get_state()
    alone, together = (
        model.compute_probabilities(x)["classifier"][-1] for x in (images[-1:], images)
    )
    torch.testing.assert_close(alone, together)
    assert_state_equal(before, model.get_state())


def test_on_step_gets_the_progress_and_each_loss(get_digits):
    calls = []
    model = make_tiny_model(closing=1.0, redraws=0)
    model.learn(*get_digits("0", "1"), on_step=lambda *call: calls.append(call))
    assert [progress for progress, _ in calls] == [i / 8 for i in range(1, 9)]
    assert set(calls[0][1]) == {"critic", "aux", "generator"}
    assert set(calls[-1][1]) == {"aux", "classifier"}
    assert len({losses["aux"] for _, losses in calls}) == 8


def test_other_sizes_and_channels_are_converted(trained, get_digits):
    images, expected_labels = get_digits("0", "1", "2", count=30, split=1)
    large = np.stack([images.repeat(3, 1).repeat(2, 2)] * 3, -1)
    assert (trained[0].predict(torch.from_numpy(large)) == expected_labels).mean() > 0.9


@pytest.mark.parametrize("names", [(853, 3, 17), ("猫", "=1+1", "a b")])
def test_labels_keep_their_type_and_value(get_digits, names):
    model, images = make_tiny_model(), get_digits("0", count=12)[0]
    model.learn(images, np.array([names[0]] * 12))
    model.learn(images, [names[1]] * 7 + [names[2]] * 5)
    assert model.classes == [names[0], *sorted(names[1:])]
    assert set(model.predict(images).tolist()) <= set(names)


@pytest.mark.parametrize(
    "settings",
    [
        {"recipe": "paper"},
        {"method": "dgmw", "exemplars": 3},
        {"consolidation": "si"},
        {"backbone": "resnet18", "channels": 3, "mirror": True},
        {"size": 64, "batch": 4},
        {"channels": 3},
        {"encoder": "patches", "mirror": True, "exemplars": 2},
    ],
)
def test_a_loaded_model_trains_like_the_saved_one(get_digits, tmp_path, settings):
    model = make_tiny_model(device="cpu", **settings)
    model.learn(*get_digits("0", "1", count=20))
    model.save(tmp_path / "model.pt")
    loaded = InspectableTMN.load(tmp_path, "cpu")
    for each in model, loaded:
        each.learn(*get_digits("2", count=20))
    assert_state_equal(model.get_state(), loaded.get_state())


def test_no_real_image_is_kept(tmp_path):
    """Noise cannot be compressed, so no part of it may appear, nor the file grow with it."""
    noise = np.random.default_rng(0).integers(256, size=(3000, 28, 28), dtype=np.uint8)
    sizes = []
    for count in 600, 3000:
        model = make_tiny_model(modes=1)
        model.learn(noise[:count], [0, 1] * (count // 2))
        model.save(tmp_path / "model.pt")
        stored = (tmp_path / "model.pt").read_bytes()
        sizes.append(len(stored))
        for row in noise[:count:10, 5]:
            forms = row, row.astype("f4"), row.astype("f4") / 127.5 - 1
            assert not any(form.tobytes() in stored for form in forms)
        replay = model.networks.replay_set
        kept = {bytes(image.cpu().numpy()) for _, x in replay.get_groups() for image in x}
        assert not kept & {image.tobytes() for image in noise}
    assert sizes[0] == sizes[1]


IMAGES = np.zeros((4, 28, 28), np.uint8)


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (IMAGES + 200.0, "abcd", "from 0 to 1, got 200 to 200.*convert to uint8"),
        (torch.zeros(4, 28, 28) - 0.4, "abcd", "normalized"),
        (IMAGES[0], "abcd", "N×H×W"),
        (np.zeros((4, 4, 28, 28), np.uint8), "abcd", "N×H×W"),
        (torch.zeros(3, 28, 28), "abc", "one RGB image or three"),
        (torch.full((4, 28, 28), torch.nan), "abcd", "got nan"),
        (np.zeros((4, 28, 3), np.uint8), "abcd", "N×H×W"),
        ([IMAGES[0], IMAGES[0, 1:].astype(int)], "ab", "uint8.*int64"),
        (IMAGES, "abc", "3 labels for 4 images"),
        (IMAGES[:0], "", "at least one image"),
        (IMAGES, [1, 2, 3, 4], "all ints or all strings"),
        (IMAGES, [0.5] * 4, "all ints or all strings"),
        (IMAGES, np.eye(4, dtype=int), "all ints or all strings"),
        (IMAGES, "aaa1", "5 different images.*'a' has 3, '1' has 1"),
        (np.eye(28, dtype=np.uint8)[None].repeat(9, 0), "a" * 9, "'a' has 1"),
    ],
)
def test_bad_input_is_named_and_loses_nothing(trained, images, labels, message):
    before = trained[0].get_state()
    with pytest.raises(ValueError, match=message):
        trained[0].learn(images, list(labels))
    assert_state_equal(before, trained[0].get_state())


def test_too_many_classes_are_rejected():
    count = MAX_CLASSES + 1
    with pytest.raises(ValueError, match="over the limit"):
        make_tiny_model().learn(np.zeros((count, 8, 8), np.uint8), range(count))


def test_an_interrupted_learn_leaves_the_model_as_it_was(get_digits):
    def interrupt(progress, losses):
        if progress > 0.9:
            raise KeyboardInterrupt

    model = make_tiny_model()
    model.learn(*get_digits("0"))
    before = model.get_state()
    with pytest.raises(KeyboardInterrupt):
        model.learn(*get_digits("1"), on_step=interrupt)
    assert_state_equal(before, model.get_state())


def test_a_nan_raises_and_leaves_the_model_unchanged(get_digits):
    model = make_tiny_model(lr=1e30)
    with pytest.raises(FloatingPointError, match="NaN"):
        model.learn(*get_digits("0", "1"))
    assert model.classes == [] and model.config == make_tiny_model(lr=1e30).config


def test_the_callers_state_neither_matters_nor_changes(get_digits, tmp_path):
    def get_global_state():
        return (
            torch.get_rng_state(),
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_num_threads(),
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
        )

    def run_workflow():
        model, (images, labels) = make_tiny_model(device="cpu"), get_digits("0", "1")
        before = get_global_state(), torch.tensor(images)
        model.learn(images, labels)
        model.save(tmp_path / "m.pt")
        model = InspectableTMN.load(tmp_path / "m.pt", "cpu")
        actual = model.predict_proba(images).tolist(), model.sample("0", 2).tolist()
        assert_state_equal(before, (get_global_state(), torch.tensor(images)))
        return actual

    expected = run_workflow()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.autocast("cpu"):
            assert run_workflow() == expected
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("recipe", ["tuned", "paper"])
def test_every_backend_trains_as_the_reference_does(get_digits, backend, device, recipe):
    settings = {"steps": 2, "fisher_samples": 4, "device": device, "recipe": recipe, "bf16": False}
    models = [make_tiny_model(backend=name, **settings) for name in ("torch", backend)]
    for model in models:
        model.learn(*get_digits("0", "1"))
    images = get_digits("0", count=8)[0]
    np.testing.assert_allclose(*(model.predict_proba(images) for model in models), atol=2e-3)
    if recipe == "tuned":  # its Fisher is on G's samples, which one rounded mask bit changes
        return
    expected, actual = (model.get_state()["importance"] for model in models)
    for network_name, fisher in expected.items():
        for name, value in fisher.items():  # as a whole: rounding can flip a single ReLU
            assert (actual[network_name][name] - value).norm() < 0.02 * value.norm()


def test_exemplars_and_consolidation_can_be_switched_off_later(get_digits):
    model = make_tiny_model(exemplars=3)
    model.learn(*get_digits("0", "1"))
    state = model.get_state()
    assert [len(x) for _, x in state["exemplars"]] == [3, 3] and state["importance"]["aux"]
    model = InspectableTMN.from_state(state, exemplars=0, consolidation="none")
    assert model.get_state()["exemplars"] == []
    model.learn(*get_digits("2"))
    assert model.get_state()["importance"] == {"aux": {}, "classifier": {}}


def test_a_shallow_copy_learns_without_changing_the_original(trained, get_digits):
    model = copy.copy(trained[0])
    model.config = model.config.replace(steps=2)
    model.learn(*get_digits("7", count=20))
    assert (len(model.classes), len(trained[0].classes), trained[0].config.steps) == (4, 3, 40)
