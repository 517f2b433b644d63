"""A user's workflow: directories or a `Dataset` in, a checked model out."""

import json
from collections import Counter

import pytest
from helpers import (
    TINY_FLAGS,
    InspectableTMN,
    assert_state_equal,
    make_stripes,
    make_tiny_model,
    write_classes,
)
from PIL import Image
from torchvision.datasets import ImageFolder

from tmn_ref import evaluate, train


@pytest.fixture(scope="module")
def root_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("root_directory")
    classes = {
        "a": [*make_stripes("-", 9), make_stripes("-", 1)[0, :20]],
        "b": make_stripes("|", 10),
    }
    write_classes(root / "data/train", classes)
    command = ["folder", f"--data={root / 'data'}", f"--out={root / 'run'}", "--holdout=0"]
    train.main([*command, *TINY_FLAGS])
    return root


def test_python_and_the_command_learn_the_same_model(root_directory):
    dataset, model = (
        ImageFolder(root_directory / "data/train", target_transform="ab".__getitem__),
        make_tiny_model(),
    )
    model.learn(dataset)
    assert_state_equal(model.get_state(), InspectableTMN.load(root_directory / "run").get_state())
    images = [Image.open(path) for path, _ in dataset.samples]
    assert len(model.predict(images)) == 20


def test_evaluate_scores_every_image_of_the_classes_given(root_directory, capsys):
    write_classes(root_directory / "checked", {"b": make_stripes("|", 7, seed=1)})
    evaluate.main([str(root_directory / "run"), str(root_directory / "checked")])
    correct_count = (
        InspectableTMN.load(root_directory / "run").predict(make_stripes("|", 7, seed=1)) == "b"
    ).sum()
    assert f"{correct_count} of 7 images, in 1 of the model's 2 classes" in capsys.readouterr().out
    write_classes(root_directory / "checked", {"c": make_stripes("/", 1)})
    for threshold, rejected_count in ("0.4", 0), ("1", 1):
        arguments = [str(root_directory / "run"), str(root_directory / "checked")]
        evaluate.main([*arguments, "--min-confidence", threshold])
        output = " ".join(capsys.readouterr().out.split())
        assert f"{correct_count} of 7 images" in output and "not learned them: c" in output
        assert f"{rejected_count} of 1 images of unknown classes" in output


def test_report_has_totals_classes_and_confusions():
    confusion_counts = Counter({("cat", "cat"): 1, ("cat", "dog"): 3, ("dog", "dog"): 4})
    lines = [
        " ".join(line.split())
        for line in evaluate.format_report(confusion_counts, ["cat", "dog", "emu"]).splitlines()
    ]
    assert lines[0].startswith("Accuracy 62.50%: 5 of 8 images")
    assert lines[1:4] == ["25.00% 1 of 4 cat", "100.00% 4 of 4 dog", "no images emu"]
    assert lines[-1] == "3 cat predicted as dog"


@pytest.mark.parametrize(("holdout", "counts"), [("0", "20 training"), ("0.5", "10 training")])
def test_holdout_sets_the_split_and_losses_are_recorded(
    root_directory, tmp_path, capsys, holdout, counts
):
    data = f"--data={root_directory / 'data/train'}"
    train.main(["folder", data, f"--out={tmp_path}", "--holdout", holdout, *TINY_FLAGS])
    assert capsys.readouterr().out.startswith(counts)
    (row,) = json.loads((tmp_path / "results.json").read_text())["tasks"]
    assert row["test_images"] == 20 - int(counts.split()[0])
    assert row["losses"]["generator"][-1] is None and row["losses"]["classifier"][-1] > 0
