import numpy as np
import pytest
import torch
from helpers import ROOT, InspectableTMN, assert_state_equal, compute_accuracy, make_tiny_model

from tmn_ref import Config, edit

FEATURES = {"encoder": "patches", "steps": 4, "width": 32, "latent": 16, "generator_width": 24}


@pytest.fixture(scope="module", params=[{"steps": 40}, FEATURES], ids=["pixels", "features"])
def state(request, get_digits):
    """0 and 1 share a task, 4 has its own, and 1 recurs with 7."""
    model = InspectableTMN(Config(**request.param, replay=2048, exemplars=2, device="cpu"))
    model.learn(*get_digits("0", "1", count=120))
    model.learn(*get_digits("4", count=120))
    images, labels = get_digits("1", "7", count=240)
    model.learn(images[120:360], labels[120:360])
    return model.get_state()


@pytest.mark.parametrize("removed", ["4", "1", "07"])
def test_a_removed_class_leaves_and_does_not_return(state, get_digits, removed):
    model = InspectableTMN.from_state(state, device="cpu")
    model.remove_classes(list(removed))
    kept = [name for name in "0147" if name not in removed]
    assert model.classes == kept and compute_accuracy(model, get_digits, kept) > 0.9
    assert [label for label, _ in model.get_state()["exemplars"]] == list(range(len(kept)))
    model = InspectableTMN.from_state(model.get_state(), device="cpu")
    model.learn(*get_digits("3", count=120))
    assert model.networks.generator.class_count == len(kept) + 1
    assert compute_accuracy(model, get_digits, [*kept, "3"]) > 0.85


def test_only_weights_that_another_task_uses_remain(state):
    model = InspectableTMN.from_state(state, device="cpu")
    before = model.networks.generator
    model.remove_classes(["4"])
    after = model.networks.generator
    for weight, is_frozen in zip(after.weights, after.get_frozen_masks(), strict=True):
        assert not weight[~is_frozen].view(torch.int32).any()  # not even a sign bit
    assert after.get_frozen_masks()[0].sum() < before.get_frozen_masks()[0].sum()
    new_weights = model.get_state()["networks"]["classifier"].values()
    old_weights = state["networks"]["classifier"].values()
    assert not any(map(torch.equal, new_weights, old_weights, strict=True))


def test_no_weight_survives_of_pixel_tasks_that_are_all_distilled(get_digits):
    model = make_tiny_model(device="cpu")
    for names in "01", "23":
        model.learn(*get_digits(*names, count=20))
    before = model.networks.generator.weights
    model.remove_classes(["0", "2"])
    for old, new in zip(before, model.networks.generator.weights, strict=True):
        assert not (new[: old.shape[0], : old.shape[1]] == old).any()


def test_a_shared_task_no_longer_generates_the_class_from_its_codes(state, get_digits):
    model = InspectableTMN.from_state(state, device="cpu")
    old_task = model.networks.generator.tasks[0]
    model.remove_classes(["0"])
    generator = model.networks.generator
    G = generator.build_replay_generator(generator.tasks[0])
    labels = torch.zeros(64, dtype=torch.long)
    if model.encoder.feature_dim:  # the center no longer gives away the other class's mean
        assert G(G.prior.compute_means(labels), labels).abs().max() < 1e-3
        assert len(G.task_layers.class_means) == len(G.prior.means) == 1
        return
    samples = G(old_task.prior.sample(labels), labels).detach().mean(0).flatten()
    zero, one = (get_digits(name)[0].mean(0).ravel() for name in "01")
    assert np.corrcoef(samples, one)[0, 1] > np.corrcoef(samples, zero)[0, 1]


@pytest.mark.parametrize(
    "path", ["format1/grey", "format1/paper", "format1/colour", "format2/si", "format2/patches"]
)
def test_a_released_model_loses_a_class(path):
    model = InspectableTMN.load(ROOT / f"tests/fixtures/{path}.pt", "cpu")
    removed, *kept = model.classes
    model.remove_classes([removed])
    model = InspectableTMN.from_state(model.get_state())
    assert model.classes == kept
    assert model.predict_proba(np.zeros((1, 28, 28), np.uint8)).shape == (1, len(kept))


@pytest.mark.parametrize(
    ("method_name", "arguments", "message"),
    [
        ("remove_classes", (["9"],), "not learned the label '9'"),
        ("remove_classes", ("14",), "must be a list"),
        ("remove_classes", (list("0147"),), "must keep a class"),
        ("rename_class", ("0", "1"), "already has '1'"),
        ("rename_class", ("0", 5), "all ints or all strings"),
        ("rename_class", (0, "zero"), "it has '0'"),
    ],
)
def test_an_invalid_edit_changes_nothing(state, method_name, arguments, message):
    model = InspectableTMN.from_state(state, device="cpu")
    with pytest.raises(ValueError, match=message):
        getattr(model, method_name)(*arguments)
    assert_state_equal(model.get_state(), state)


def test_a_renamed_class_keeps_its_predictions_and_gains_from_new_images(state, get_digits):
    model, images = InspectableTMN.from_state(state, device="cpu"), get_digits("1", split=1)[0]
    before = model.predict_proba(images)
    model.rename_class("1", "z")
    np.testing.assert_array_equal(model.predict_proba(images), before)
    model.config = model.config.replace(steps=2)
    model.learn(images, ["z"] * len(images))
    assert model.classes == ["0", "z", "4", "7"]


def test_the_command_writes_a_new_model_and_leaves_its_source(get_digits, tmp_path):
    model = make_tiny_model()
    model.learn(get_digits("0", "1", "2", count=10)[0], [5] * 10 + [6] * 10 + [7] * 10)
    model.save(source := tmp_path / "a/model.pt")
    content, command = source.read_bytes(), [str(source.parent), "--out"]
    with pytest.raises(ValueError, match="must be outside"):
        edit.main([*command, str(source.parent), "--remove", "5"])
    with pytest.raises(ValueError, match="already has 7"):
        edit.main([*command, str(tmp_path / "b"), "--remove", "5", "--rename", "6", "7"])
    edit.main([*command, str(tmp_path / "b"), "--remove", "5", "--rename", "7", "5"])
    assert InspectableTMN.load(tmp_path / "b").classes == [6, 5] and source.read_bytes() == content
    with pytest.raises(ValueError, match="already holds"):
        edit.main([*command, str(tmp_path / "b"), "--remove", "6"])
