import unicodedata

import numpy as np
import pytest
from helpers import write_classes

from tmn_ref.data import directories
from tmn_ref.data.directories import load_directories
from tmn_ref.data.inputs import ImageReader

IMAGES = np.random.default_rng(0).integers(256, size=(10, 32, 32, 3), dtype=np.uint8)


def test_bare_directories_are_split_and_system_files_skipped(tmp_path):
    write_classes(tmp_path, {unicodedata.normalize("NFD", "café"): IMAGES, "train": IMAGES[:3]})
    for name in ".DS_Store", "train/._0.png", "train/Thumbs.db", "__MACOSX/train/0.png":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("not a image")
    data = load_directories(tmp_path, ImageReader())
    train, test = data.train, data.test
    assert {name: len(x) for name, x in train.items()} == {"café": 9, "train": 3}
    assert sorted(map(bytes, [*train["café"], *test["café"]])) == sorted(map(bytes, IMAGES))


def test_invalid_directories_are_named(tmp_path, monkeypatch):
    write_classes(tmp_path, {"a": IMAGES, "b": []})
    with pytest.raises(ValueError, match="b has no images"):
        load_directories(tmp_path, ImageReader())
    (tmp_path / "b/cut.png").write_bytes((tmp_path / "a/0.png").read_bytes()[:500])
    with pytest.raises(ValueError, match="cannot read .*cut.png"):
        load_directories(tmp_path, ImageReader())
    monkeypatch.setattr(directories, "MAX_IMAGES", 10)
    with pytest.raises(ValueError, match="over the limit"):
        load_directories(tmp_path, ImageReader())


@pytest.mark.parametrize(
    "layout",
    [
        "cat dog test",
        "bus car train/steam",
        "train/a other/a",
        "x_train/x_train/a x_test/x_test/a x_pred",
    ],
)
def test_an_ambiguous_layout_is_rejected(tmp_path, layout):
    write_classes(tmp_path, dict.fromkeys(layout.split(), IMAGES))
    with pytest.raises(ValueError, match="mixes split directories"):
        load_directories(tmp_path, ImageReader())


def test_splits_are_known_by_their_usual_names(tmp_path):
    write_classes(tmp_path, {"Training/a": IMAGES, "test": IMAGES, "validation/a": IMAGES[:2]})
    data = load_directories(tmp_path, ImageReader())
    assert (len(data.train["a"]), len(data.test["a"])) == (10, 2)


@pytest.mark.parametrize(
    ("layout", "remedy"),
    [
        ("pets/cat pets/dog", "give .*pets as the data"),
        ("pets/train/cat pets/test/cat", "give .*pets as the data"),
        ("zip/pets/cat zip/pets/dog", "give .*zip as the data"),
        ("cat/train cat/val dog/train dog/val", "train/cat and test/cat"),
    ],
)
def test_an_extra_directory_level_is_named(tmp_path, layout, remedy):
    write_classes(tmp_path, dict.fromkeys(layout.split(), IMAGES))
    with pytest.raises(ValueError, match=remedy):
        load_directories(tmp_path, ImageReader())


def test_used_and_skipped_files_are_logged(tmp_path):
    write_classes(tmp_path, {"train/a": IMAGES, "test/a": IMAGES[:3], "val/a": IMAGES})
    for name in "train/a/no suffix", "train/loose.png":
        (tmp_path / name).write_bytes((tmp_path / "train/a/0.png").read_bytes())
    lines = []
    load_directories(tmp_path, ImageReader(), log=lines.append)
    assert lines[0] == f"10 training images in {tmp_path / 'train'}; 3 in {tmp_path / 'test'}"
    assert all(name in lines[1] for name in (": 3 (", "no suffix", "loose.png", "val)"))


def test_all_unreadable_files_are_named_at_once(tmp_path):
    write_classes(tmp_path, {"train/a": IMAGES, "test/a": IMAGES})
    for name in "train/a/first.jpg", "test/a/second.png":
        (tmp_path / name).write_text("?")
    with pytest.raises(ValueError, match="first.jpg.*second.png"):
        load_directories(tmp_path, ImageReader())


@pytest.mark.parametrize(
    ("train_name", "test_name"),
    [
        ("seg_train", "seg_val"),
        ("TrainSet", "TestSet"),
        ("train2017", "val2017"),
        ("train", "eval"),
    ],
)
def test_splits_with_longer_names_are_not_taken_for_classes(tmp_path, train_name, test_name):
    write_classes(tmp_path, {f"{train_name}/a": IMAGES, f"{test_name}/a": IMAGES[:2]})
    data = load_directories(tmp_path, ImageReader())
    assert (len(data.train["a"]), len(data.test["a"])) == (10, 2)


def test_an_unlabeled_test_directory_is_not_taken_for_a_class(tmp_path):
    write_classes(
        tmp_path, dict.fromkeys(["train_images/a", "train_images/b", "test_images"], IMAGES)
    )
    with pytest.raises(ValueError, match="test_images has no class directories"):
        load_directories(tmp_path, ImageReader())


@pytest.mark.parametrize(
    "names", ["bullet_train bus test_tube", "bus freight_train passenger_train", "bullet_train bus"]
)
def test_classes_whose_names_have_a_split_word_stay_classes(tmp_path, names):
    write_classes(tmp_path, {f"{name}/images": IMAGES for name in names.split()})
    assert list(load_directories(tmp_path, ImageReader()).train) == names.split()
