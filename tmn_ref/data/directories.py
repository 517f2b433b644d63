"""Datasets with a directory for each class."""

import math
import os
import random
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np
from tqdm import tqdm

from .image_io import find_images, get_median_image_size, is_hidden_or_system_file, read_images
from .inputs import MAX_CLASSES, ImageReader, ImagesByClass, Splits, has_color

PathsByClass = dict[str, list[str]]
LogFn = Callable[[str], object]
SPLIT_WORDS = {
    "train": ("train", "training"),
    "test": (
        "test",
        "testing",
        "val",
        "valid",
        "validation",
        "eval",
        "evaluation",
        "dev",
        "holdout",
    ),
}
STANDARD_SPLIT_NAMES = ("train", "training", "test", "testing", "val", "valid", "validation")
MAX_REPORTED_ERRORS = 100
MAX_IMAGES = 2_000_000  # 6 GB in memory at size 32


def load_directories(
    root: Path,
    reader: ImageReader,
    holdout: float = 0.1,
    log: LogFn = lambda line: None,
    class_names: list[str] | None = None,
) -> Splits:
    """Without a test directory, the fraction `holdout` of each class is the test split."""
    train_root, test_root = find_split_directories(root)
    validate_directory_depth(train_root)
    skipped_paths: list[str] = []
    train = list_images(train_root, class_names, MAX_IMAGES, skipped_paths)
    if empty := [name for name, paths in train.items() if not paths]:
        raise ValueError(f"the class directory {train_root / empty[0]} has no images")
    source_size = get_median_image_size(chain(*train.values()))
    if test_root:
        test = list_images(test_root, class_names, MAX_IMAGES - count_paths(train), skipped_paths)
    else:
        test = {}
        for name, paths in train.items() if holdout else ():
            random.Random(0).shuffle(paths)
            test_count = math.floor(len(paths) * holdout + 1e-9)
            test[name], train[name] = paths[:test_count], paths[test_count:]
    if train_root != root:
        skipped_paths += list_entries(root, excluded=(train_root, test_root))
    origin = f"in {test_root}" if test_root else "held out of them"
    log(f"{count_paths(train):,} training images in {train_root}; {count_paths(test):,} {origin}")
    log_skipped_paths(skipped_paths, log)
    train_images, test_images = read_splits([train, test], reader)
    if not reader.encode and not any(map(has_color, train_images.values())):
        train_images = {name: images[..., :1].copy() for name, images in train_images.items()}
    return Splits(train_images, test_images, source_size)


def load_test_directory(root: Path, reader: ImageReader, log: LogFn) -> ImagesByClass:
    """Every image of bare class directories, or those of the test directory if there is one."""
    train_root, test_root = find_split_directories(root)
    if test_root is None and train_root != root:
        raise ValueError(f"{root} has no test directory: give {train_root} to score its images")
    root = test_root or root
    skipped_paths: list[str] = []
    paths = list_images(root, None, MAX_IMAGES, skipped_paths)
    if not count_paths(paths):
        raise ValueError(f"there are no images in {root}")
    log(f"{count_paths(paths):,} images in {root}")
    log_skipped_paths(skipped_paths, log)
    return read_splits([paths], reader)[0]


def list_subdirectories(root: Path) -> list[Path]:
    with os.scandir(root) as entries:
        return [Path(e) for e in entries if e.is_dir() and not is_hidden_or_system_file(e.name)]


def find_class_directories(root: Path) -> dict[str, Path]:
    """By name in Unicode's composed form: macOS writes accents decomposed."""
    paths = list_subdirectories(root)
    by_name = {unicodedata.normalize("NFC", path.name): path for path in paths}
    if not by_name:
        raise ValueError(
            f"{root} has no class directories: give each class a directory of its name"
        )
    if len(by_name) < len(paths):
        raise ValueError(f"two directories in {root} have one name in different Unicode forms")
    return dict(sorted(by_name.items()))


def get_split_role(name: str) -> tuple[str, int] | None:
    """For a name such as val, seg_train or TestSet2017: "train" or "test", and its word's rank."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    words = [re.sub("(set|data|images|imgs|split)$", "", word) for word in words]
    roles = (
        (role, rank)
        for role, candidates in SPLIT_WORDS.items()
        for rank, word in enumerate(candidates)
        if word in words
    )
    return next(roles, None)


def find_split_directories(root: Path) -> tuple[Path, Path | None]:
    """The directory of training classes, and that of test classes if there is one."""
    children = find_class_directories(root)
    inner_names = {
        name: {p.name for p in list_subdirectories(path)} for name, path in children.items()
    }
    roles = {name: role for name in children if (role := get_split_role(name))}
    train_names = [name for name in roles if roles[name][0] == "train"]
    # A class can have such a name too: "train" next to "bus", or "test_tube".
    has_splits = any(
        name.lower() in STANDARD_SPLIT_NAMES and (name not in train_names or inner_names[name])
        for name in roles
    )
    if len(train_names) == 1 and len(roles) > 1 and (class_names := inner_names[train_names[0]]):
        has_splits |= not any(class_names & inner_names[name] for name in children.keys() - roles)
    if not has_splits:
        return root, None
    if len(train_names) != 1 or len(roles) < len(children):
        raise ValueError(
            f"{root} mixes split directories with others: {', '.join(list(children)[:8])}. "
            "It must hold train/ with test/ or val/, or else only class directories"
        )
    # A test directory without classes is unlabeled, as ILSVRC's is: prefer another.
    test_names = sorted(roles.keys() - train_names, key=lambda k: (not inner_names[k], roles[k], k))
    return children[train_names[0]], children[test_names[0]] if test_names else None


def validate_directory_depth(train_root: Path) -> None:
    """A class directory is searched recursively, which would merge classes or splits inside it."""
    classes = find_class_directories(train_root)
    for directory in classes.values():
        names = sorted(path.name for path in list_subdirectories(directory))
        has_splits = {role[0] for name in names if (role := get_split_role(name))} == {*SPLIT_WORDS}
        if len(classes) == 1 and (len(names) > 1 or (names and not has_direct_images(directory))):
            raise ValueError(
                f"{train_root} holds only {directory.name}, which holds {', '.join(names[:4])}: "
                f"give {directory} as the data or, if it is one class, move its images up into it"
            )
        if has_splits:
            raise ValueError(
                f"{directory} has training and test directories, which would be learned as one: "
                f"arrange them as train/{directory.name} and test/{directory.name}"
            )


def has_direct_images(directory: Path) -> bool:
    first = next(find_images(directory), None)
    return first is not None and Path(first).parent == directory


def list_entries(directory: Path, excluded: Collection[Path | None]) -> list[str]:
    paths = (path for path in sorted(directory.iterdir()) if path not in excluded)
    return [str(path) for path in paths if not is_hidden_or_system_file(path.name)]


def count_paths(paths: PathsByClass) -> int:
    return sum(map(len, paths.values()))


def list_images(
    root: Path, class_names: list[str] | None, remaining_limit: int, skipped_paths: list[str]
) -> PathsByClass:
    directories, paths = find_class_directories(root), {}
    if class_names is None and len(directories) > MAX_CLASSES:
        raise ValueError(f"{root} has {len(directories)} classes, over the limit of {MAX_CLASSES}")
    for name in [name for name in class_names or directories if name in directories]:
        paths[name] = list(
            islice(find_images(directories[name], skipped_paths), remaining_limit + 1)
        )
        if (remaining_limit := remaining_limit - len(paths[name])) < 0:
            raise ValueError(f"{root} takes the dataset over the limit of {MAX_IMAGES:,} images")
    skipped_paths += list_entries(root, excluded=set(directories.values()))
    return paths


def log_skipped_paths(paths: list[str], log: LogFn) -> None:
    if paths:
        examples = ", ".join(paths[:3]) + (" and others" if paths[3:] else "")
        log(f"Skipped, as not an image or in no class: {len(paths):,} ({examples})")


def read_splits(splits: list[PathsByClass], reader: ImageReader) -> list[ImagesByClass]:
    """Each split's images, without its empty classes."""
    all_paths = [path for split in splits for paths in split.values() for path in paths]
    images, start = reader.stack_images(decode_files(all_paths, reader), len(all_paths)), 0
    results: list[ImagesByClass] = [{} for _ in splits]
    for split, result in zip(splits, results, strict=True):
        for name, paths in split.items():
            if paths:
                result[name], start = images[start : start + len(paths)], start + len(paths)
    return results


def decode_files(paths: list[str], reader: ImageReader) -> Iterator[np.ndarray]:
    """After an unreadable file it continues only to report all of them."""
    errors: list[str] = []
    with tqdm(desc="reading", total=len(paths), leave=False, disable=None) as bar:
        for batch in read_images(paths, reader.transform):
            errors += [result for _, result in batch if isinstance(result, str)]
            bar.update(len(batch))
            yield from (image for _, image in batch if not errors and not isinstance(image, str))
    if errors:
        omitted_count = len(errors) - MAX_REPORTED_ERRORS
        suffix = f"; and {omitted_count} more" if omitted_count > 0 else ""
        raise ValueError("; ".join(errors[:MAX_REPORTED_ERRORS]) + suffix)
