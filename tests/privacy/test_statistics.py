"""No sample comes much nearer to a training image than the other real images do."""

from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import TINY_FLAGS, InspectableTMN, write_classes

from tmn_ref import Config, train
from tmn_ref.model import Model
from tmn_ref.privacy import blend_images, fit_principal_components
from tmn_ref.runs.plots import get_displayable_labels
from tmn_ref.study.membership import compute_attack_aucs
from tmn_ref.tuned.features import GeneratedFeatureBuffer


def compute_distance_ratio(real, generated):
    """The least ratio of a real image's distance to a sample, to that to another real image."""
    real, generated = (torch.as_tensor(x).flatten(1).float() for x in (real, generated))
    others = torch.cdist(real, real).fill_diagonal_(torch.inf)
    return (torch.cdist(real, generated).amin(1) / others.amin(1)).min()


@pytest.mark.parametrize(
    ("count", "blend", "safe"), [(5, 1, False), *((count, 5, True) for count in (5, 12, 100, 200))]
)
def test_samples_are_not_near_copies_of_training_images(get_digits, count, blend, safe):
    images, labels = get_digits("2", count=count)
    model = InspectableTMN(Config(steps=100, blend=blend))
    model.learn(images, labels)
    assert (compute_distance_ratio(images, model.sample("2", 1000)) > 0.5) == safe


@pytest.mark.parametrize("count", [5, 30])
def test_g_cannot_reproduce_a_feature_vector(get_digits, count):
    model = InspectableTMN(Config(encoder="patches", steps=4, width=8, device="cpu"))
    images, labels = get_digits("2", count=count)
    model.learn(images, labels)
    (real,) = model.encoder.get_views(model.encode(images[..., None]))
    for noise, minimum in (1.0, 0.6), (0.0, 1 / 3):  # as replayed, and as a model file allows
        generated = GeneratedFeatureBuffer(
            model.networks.generator, [], model.encoder.feature_dim, 1000, noise
        )
        assert compute_distance_ratio(real, generated.samples) > minimum


def test_blended_groups_are_disjoint_and_large_enough():
    torch.manual_seed(0)
    images = torch.arange(0, 220, 20, dtype=torch.uint8).view(11, 1, 1, 1)
    means, group_indices = blend_images(images, 5).unique(dim=0, return_inverse=True)
    assert sorted(group_indices.bincount().tolist()) == [5, 6]
    for index, mean in enumerate(means):
        values = images[group_indices == index].flatten().float().sort().values
        margin = (values[-2] - values[1]) / 4
        assert mean.item() == values.clamp(values[1] - margin, values[-2] + margin).mean().round()


@pytest.mark.parametrize(("shot_count", "view_count"), [(1, 1), (3, 1), (6, 2)])
def test_a_few_similar_outliers_are_excluded_from_the_directions(shot_count, view_count):
    torch.manual_seed(0)
    vectors = torch.randn(200, 4) @ torch.randn(4, 300) + 0.1 * torch.randn(200, 300)
    outlier = F.normalize(torch.randn(300), dim=0)
    vectors[:shot_count] += 40 * outlier
    components = fit_principal_components(vectors, torch.zeros(200).long(), 8, view_count)
    assert components.is_inlier.tolist() == [False] * shot_count + [True] * (200 - shot_count)
    assert len(components.basis) == 8 and (components.basis @ outlier).norm() < 0.35


@pytest.mark.parametrize(
    "settings", [{"steps": 60}, {"encoder": "patches", "steps": 2, "width": 8}]
)
def test_disjoint_sets_of_one_class_are_accepted(get_digits, settings):
    images, model = get_digits("1", count=100)[0], InspectableTMN(Config(**settings))
    for start, stop in pairwise([0, 5, 10, 16, 24, 50, 100]):
        model.learn(images[start:stop], ["a"] * (stop - start))
    assert len(model.tasks) == 6


def test_confidence_reveals_membership_no_more_than_in_a_plain_classifier(mnist):
    members, nonmembers = ({name: split[name][:25] for name in "358"} for split in mnist)
    aucs = {}
    for method in "tmn", "joint":
        model = Model(Config(method=method, width=64, batch=64, replay=1024).resolve(3, 32, 32))
        model.learn(members)
        aucs[method] = compute_attack_aucs(model, members, nonmembers)
        assert compute_attack_aucs(model, members, members)["confidence"] == 0.5
    assert 0.5 < aucs["tmn"]["confidence"] < aucs["joint"]["confidence"]


def test_a_tiny_class_in_a_later_task_stops_the_run_before_any_work(tmp_path, get_digits):
    classes = {"a": get_digits("0", count=20)[0], "b": get_digits("1", count=4)[0]}
    data, output_directory = write_classes(tmp_path / "data", classes), tmp_path / "run"
    command = (
        f"folder --data {data} --out {output_directory} --classes-per-task 1".split() + TINY_FLAGS
    )
    with pytest.raises(ValueError, match="'b' has 4.*--blend 1"):
        train.main(command)
    assert not output_directory.exists()
    train.main([*command, "--blend", "1"])
    assert InspectableTMN.load(output_directory).classes == ["a", "b"]
    assert get_displayable_labels(InspectableTMN.load(output_directory, blend=5)) == ["a"]


def test_a_class_of_blank_images_is_learned():
    model = InspectableTMN(Config(steps=2))
    model.learn(np.full((5, 28, 28), 255, np.uint8), ["empty"] * 5)
    assert model.classes == ["empty"]
