"""Later tasks that change what the model has: more images of a known class, or color."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import (
    TINY_FLAGS,
    InspectableTMN,
    assert_state_equal,
    make_stripes,
    make_tiny_model,
    write_classes,
)

from tmn_ref import Config, train
from tmn_ref.model import expand_to_rgb


def test_a_class_gains_from_new_images_and_keeps_the_old(get_digits):
    model = InspectableTMN(Config(steps=40, fisher_samples=64))
    model.learn(get_digits("0", "1")[0], ["even"] * 200 + ["odd"] * 200)
    model.learn(get_digits("4", "7")[0], ["even"] * 200 + ["seven"] * 200)
    assert model.classes == ["even", "odd", "seven"]
    for digit, name in zip("0147", ["even", "odd", "even", "seven"], strict=True):
        assert (model.predict(get_digits(digit, split=1)[0]) == name).mean() > 0.85


def test_a_class_of_features_gains_from_a_task_without_new_classes():
    small = {"steps": 10, "width": 32, "latent": 16, "generator_width": 24, "replay": 256}
    model = InspectableTMN(Config(**small, batch=64))
    model.learn(np.concatenate([make_stripes("-", 40), make_stripes("|", 40)]), [0] * 40 + [1] * 40)
    slanted = make_stripes("/", 20, seed=1)
    less_likely = model.predict_proba(slanted).mean(0).argmin().item()
    model.learn(make_stripes("/", 40), [less_likely] * 40)
    for name, label in ("-", 0), ("|", 1), ("/", less_likely):
        assert (model.predict(make_stripes(name, 20, seed=1)) == label).mean() > 0.9


def test_tasks_of_one_class_generate_in_proportion_to_their_sizes():
    model = make_tiny_model(steps=40)
    for level, count in (0, 30), (255, 10):
        model.learn(np.full((count, 28, 28), level, np.uint8), ["a"] * count)
    generated = model.sample("a", 400)
    assert (generated.mean((1, 2)) > 127).sum() == 100
    assert np.array_equal(model.sample("a", 9), generated[:9])


@pytest.mark.parametrize("settings", [{}, {"recipe": "paper"}, {"exemplars": 3}])
def test_cached_replay_is_regenerated_for_a_recurring_class(get_digits, settings):
    model = make_tiny_model(device="cpu", **settings)
    for names in "01", "02":
        model.learn(*get_digits(*names, count=20))
    loaded = InspectableTMN.from_state(
        model.get_state(), device="cpu"
    )  # it generates its whole replay set again
    for each in model, loaded:
        each.learn(*get_digits("0", count=10))
    assert_state_equal(model.get_state(), loaded.get_state())
    assert torch.equal(*(each.networks.replay_set.generated[0][1] for each in (model, loaded)))


def test_the_command_takes_a_known_class(tmp_path, get_digits):
    for run, names, extra_arguments in (
        ("a", "01", []),
        ("b", "12", ["--init", str(tmp_path / "a")]),
    ):
        classes = {name: get_digits(name, count=20)[0] for name in names}
        data = write_classes(tmp_path / names, classes)
        train.main(
            ["folder", f"--data={data}", f"--out={tmp_path / run}", *TINY_FLAGS, *extra_arguments]
        )
    model = InspectableTMN.load(tmp_path / "b")
    assert (model.tasks, model.classes) == ([["0", "1"], ["1", "2"]], ["0", "1", "2"])


def test_a_large_class_is_subsampled(get_digits):
    model = make_tiny_model(class_images=50)
    model.learn(get_digits("0", count=90)[0], [0] * 70 + [1] * 20)
    assert model.networks.generator.tasks[0].sample_counts == {0: 50, 1: 20}


@pytest.mark.parametrize("backbone", ["dcgan", "resnet6", "resnet18"])
def test_a_model_expanded_to_rgb_predicts_and_samples_as_before(get_digits, backbone):
    gray, (images, labels) = (
        make_tiny_model(backbone=backbone, exemplars=2),
        get_digits("0", "1", count=20),
    )
    gray.learn(images, labels)
    color = InspectableTMN.from_state(gray.get_state())
    color._model.config = replace(color._model.config, channels=3)
    expand_to_rgb(color.networks, color._model.config)
    color.encoder.channels = 3
    np.testing.assert_allclose(color.predict_proba(images), gray.predict_proba(images), atol=1e-3)
    expected = np.stack([gray.sample("1", 3)] * 3, -1).astype(int)
    np.testing.assert_allclose(color.sample("1", 3), expected, atol=1)


@pytest.mark.parametrize(
    ("overrides", "minimum", "maximum"), [({}, 0.9, 1), ({"channels": 1}, 0, 0.6)]
)
def test_color_after_a_grayscale_task_is_used_unless_channels_is_1(
    get_digits, overrides, minimum, maximum
):
    model = make_tiny_model(steps=30, **overrides)
    model.learn(*get_digits("1"))
    grayscale_images = get_digits("0")[0][..., None]
    red, green = (
        grayscale_images * np.array(tint) for tint in ([1, 0, 0], [0, 0.51, 0])
    )  # equally bright
    images, labels = np.concatenate([red, green]).astype(np.uint8), ["red"] * 200 + ["green"] * 200
    model = InspectableTMN.from_state(model.get_state())
    model.learn(images, labels)
    assert minimum <= (model.predict(images) == labels).mean() <= maximum
