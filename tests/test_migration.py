"""Files that the releases with formats 1 and 2 wrote."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT, InspectableTMN, assert_state_equal
from torch.utils._pytree import tree_leaves

from tmn_ref import reproduce, train

FIXTURES = ROOT / "tests/fixtures/format1"
FORMAT_2_FIXTURES = ROOT / "tests/fixtures/format2"
FLAGS = "--steps 12 --width 4 --generator-width 2 --latent 4 --batch 24 --fisher-samples 16"


@pytest.mark.parametrize("name", ["grey", "colour", "paper", "resnet18"])
def test_a_format_1_model_predicts_samples_and_trains(name, get_digits, tmp_path):
    old = torch.load(FIXTURES / f"{name}.pt", weights_only=True)
    expected = np.load(FIXTURES / f"{name}.npz")
    InspectableTMN.load(FIXTURES / f"{name}.pt", "cpu").save(tmp_path / "model.pt")
    model = InspectableTMN.load(tmp_path, "cpu")

    def sample_classes():
        return np.stack([model.sample(label, 2, seed=3) for label in "03"]).astype(int)

    actual = model.predict_proba(expected["images"])
    np.testing.assert_allclose(actual, expected["probabilities"], atol=1e-4)
    np.testing.assert_allclose(before := sample_classes(), expected["samples"], atol=1)
    state = model.get_state()
    del old["config"]["real_share"], old["config"]["distillation"]
    assert old["config"].items() <= (state["config"] | {"device": "auto"}).items()
    torch.testing.assert_close(state["exemplars"], old["exemplars"])
    is_si = old["config"]["consolidation"] == "si"
    torch.testing.assert_close(
        list(state["importance"]["aux"].values()), list(old["importance"]["aux"].values()) * is_si
    )
    model.learn(*get_digits("4", "5"))
    assert model.classes == list("012345") and np.array_equal(sample_classes(), before)


def test_the_first_fixture_still_opens(get_digits):
    model = InspectableTMN.load(FIXTURES / "first.pt", "cpu")
    expected = np.load(FIXTURES / "first.npz")
    probabilities = model.predict_proba(get_digits("0", "1", count=4, split=1)[0])
    np.testing.assert_allclose(probabilities, expected["shares"], atol=1e-4)
    np.testing.assert_allclose(model.sample("1", 2).astype(int), expected["samples"], atol=1)


@pytest.mark.parametrize(("name", "recipe"), [("run", "tuned"), ("run-paper", "paper")])
def test_a_run_resumes_with_the_settings_that_it_began_with(name, recipe, tmp_path):
    output_directory = shutil.copytree(FIXTURES / name, tmp_path / "run")
    old = json.loads((output_directory / "results.json").read_text())
    command = [
        "mnist",
        *FLAGS.split(),
        "--recipe",
        recipe,
        "--out",
        str(output_directory),
        "--resume",
    ]
    with pytest.raises(ValueError, match=r"seed \(was 0, now 1\)"):
        train.main([*command, "--seed", "1"])
    train.main([*command, "--tasks", "3"])
    new = json.loads((output_directory / "results.json").read_text())
    assert new["tasks"][:2] == old["tasks"] and len(new["tasks"]) == 3
    del old["config"]["real_share"], old["config"]["distillation"]
    assert old["config"].items() <= new["config"].items()


def test_migration_preserves_whether_a_run_is_finished(tmp_path):
    command = ["mnist", "--class-order", "2", "--tasks", "1", "--out", str(tmp_path), "--init"]
    with pytest.raises(ValueError, match="not finished"):
        train.main([*command, str(FIXTURES / "run-paper")])
    train.main([*command, str(FIXTURES / "run")])
    assert InspectableTMN.load(tmp_path).classes == ["0", "1", "2"]


def test_reproduce_reuses_a_format_1_run(tmp_path, capsys):
    shutil.copytree(FIXTURES / "run", tmp_path / "mnist/tmn/seed0")
    arguments = f"table5 {FLAGS} --recipe tuned --seeds 1 --tasks 2 --out".split()
    reproduce.main([*arguments, str(tmp_path)])
    assert "| output | 98.77 |" in capsys.readouterr().out


@torch.no_grad()
def generate_samples(model):
    if not model.encoder.feature_dim:
        return np.stack([model.sample(model.classes[i], 2, seed=3) for i in (0, -1)]).astype(int)
    generator, samples = model.networks.generator, []
    for task in generator.tasks[:2]:
        torch.manual_seed(3)
        samples.append(generator.build_replay_generator(task).sample(2)[0].flatten(1))
    return torch.stack(samples).numpy()


@pytest.mark.parametrize("name", ["grey", "paper", "si", "patches", "timm"])
def test_a_format_2_model_loses_only_its_fisher(name, get_digits, tmp_path, monkeypatch):
    monkeypatch.chdir(FORMAT_2_FIXTURES)  # the timm encoder's directory is relative
    old, expected = torch.load(f"{name}.pt"), np.load(f"{name}.npz")
    InspectableTMN.load(f"{name}.pt", "cpu").save(tmp_path / "model.pt")
    new, model = torch.load(tmp_path / "model.pt"), InspectableTMN.load(tmp_path, "cpu")
    assert all(old["importance"].values())
    old["importance"] = old["importance"] if name == "si" else {"aux": {}, "classifier": {}}
    old["exemplars"] = [
        (label, x.view_as(new["exemplars"][label][1])) for label, x in old["exemplars"]
    ]
    if name == "timm":
        assert new["encoder"].pop("pretrained")["crop_mode"] == "unrounded"
    # Keys are renamed, so compare the values in their order.
    for key in old.keys() - {"format", "config", "keeps_grey"}:
        assert_state_equal(tree_leaves(new[key]), tree_leaves(old[key]))
    assert new["is_grayscale_fixed"] == old["keeps_grey"]
    assert new["config"] == old["config"] | {"device": "cpu"}
    actual = model.predict_proba(expected["images"])
    np.testing.assert_allclose(actual, expected["probabilities"], atol=1e-4)
    if model.encoder.feature_dim:
        np.testing.assert_allclose(generate_samples(model), expected["features"], 2e-3, 2e-3)
    else:
        np.testing.assert_allclose(generate_samples(model), expected["samples"], atol=1)


@pytest.mark.parametrize("name", ["grey", "paper", "patches", "timm"])
def test_a_migrated_model_is_consolidated_in_its_next_task(name, get_digits, monkeypatch):
    monkeypatch.chdir(FORMAT_2_FIXTURES)
    distances = []
    for strength in 0, 1e7:
        model = InspectableTMN.load(f"{name}.pt", "cpu", classifier_strength=strength)
        before = torch.cat([p.flatten() for p in model.networks.classifier.backbone.parameters()])
        model.learn(get_digits("7", count=20)[0], ["new"] * 20)
        after = torch.cat([p.flatten() for p in model.networks.classifier.backbone.parameters()])
        distances.append((after - before).abs().sum())
    assert distances[1] < 0.5 * distances[0] and model.classes[-1] == "new"


def test_an_unfinished_format_2_run_resumes(tmp_path):
    output_directory = shutil.copytree(FORMAT_2_FIXTURES / "unfinished", tmp_path / "run")
    expected = np.load(FORMAT_2_FIXTURES / "unfinished.npz")
    actual = InspectableTMN.load(output_directory).predict_proba(expected["images"])
    np.testing.assert_allclose(actual, expected["probabilities"], atol=1e-4)
    old = json.loads((output_directory / "results.json").read_text())
    train.main(
        ["mnist", *FLAGS.split(), "--tasks", "3", "--out", str(output_directory), "--resume"]
    )
    new = json.loads((output_directory / "results.json").read_text())
    assert new["tasks"][:2] == old["tasks"] and len(new["tasks"]) == 3
