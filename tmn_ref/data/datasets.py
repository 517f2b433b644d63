"""The named datasets, as uint8 images by class."""

import gzip
import math
import pickle
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock
lazy from scipy.io import loadmat
lazy from torchvision import datasets as torchvision_datasets

from .directories import LogFn, find_class_directories, find_split_directories, load_directories
from .inputs import ImageReader, ImagesByClass, Splits

CACHE_DIRECTORY = Path.home() / ".cache" / "tmn_ref"
CIFAR_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck".split()
CIFAR_DIRECTORY, CIFAR_ARCHIVE = "cifar-10-batches-py", "cifar-10-python.tar.gz"
CIFAR_BATCHES = [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]
IMAGENET_CLASSES = [100 * t + i for t in range(5) for i in (1, 15, 29, 45, 59, 65, 81, 89, 90, 99)]


def load_dataset(
    name: str,
    root: Path | None = None,
    reader: ImageReader | None = None,
    holdout: float = 0.1,
    log: LogFn = lambda line: None,
) -> Splits:
    """`reader`, `holdout` and `log` apply to class directories: see `load_directories`."""
    if root is not None and not root.is_dir():
        raise ValueError(f"--data {root} is not a directory")
    if name == "mnist":
        root = root or Path(__file__).parent / "mnist"
        return Splits(load_mnist(root, "train"), load_mnist(root, "t10k"))
    if name == "svhn":
        return Splits(load_svhn(root, "train"), load_svhn(root, "test"))
    if name == "cifar10" and (splits := load_cifar10(root)):
        return splits
    if root is None:
        raise ValueError(f"{name} needs --data, a directory of class directories")
    class_names = select_imagenet_classes(root) if name == "imagenet50" else None
    return load_directories(root, reader or ImageReader(), holdout, log, class_names)


def split_for_validation(splits: Splits) -> Splits:
    """A fixed sixth of each class's training images as the test split, for tuning."""
    train, test = {}, {}
    for name, images in splits.train.items():
        indices, test_count = np.random.default_rng(0).permutation(len(images)), len(images) // 6
        train[name] = images[indices[test_count:]]
        if test_count:
            test[name] = images[indices[:test_count]]
    return replace(splits, train=train, test=test)


def group_by_class(
    images: np.ndarray, labels: np.ndarray, names: list[str] | None = None
) -> ImagesByClass:
    if len(images) != len(labels) or not len(images):
        raise ValueError(f"the data has {len(labels)} labels for {len(images)} images")
    return {names[i] if names else str(i): images[labels == i] for i in np.unique(labels)}


@contextmanager
def wrap_decoding_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(f"{path} is truncated, corrupt or missing: {error}") from error


def download_file(url: str, name: str, md5: str) -> Path:
    try:
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        with FileLock(CACHE_DIRECTORY / f"{name}.lock"):  # other ranks then find the file complete
            torchvision_datasets.utils.download_url(url, CACHE_DIRECTORY, name, md5)
    except Exception as error:
        message = f"could not download {url} ({error}): put {name} in {CACHE_DIRECTORY}"
        raise ValueError(message) from error
    return CACHE_DIRECTORY / name


def load_mnist(root: Path, split: str) -> ImagesByClass:
    images = read_idx_file(root, f"{split}-images-idx3-ubyte", rank=3)
    return group_by_class(images[..., None], read_idx_file(root, f"{split}-labels-idx1-ubyte", 1))


def read_idx_file(root: Path, name: str, rank: int) -> np.ndarray:
    """Its format: 0, 0, the type (8 is uint8), the rank, big-endian sizes, then the values."""
    dotted = name.replace("-idx", ".idx")  # as some archivers unpack it, perhaps into a directory
    names = name, f"{name}.gz", dotted, f"{dotted}.gz", f"{name}/{name}", f"{name}/{dotted}"
    candidates = [directory / each for directory in (root, root / "MNIST/raw") for each in names]
    path = next(filter(Path.is_file, candidates), None)
    if path is None:
        raise ValueError(f"neither {root} nor its MNIST/raw has {name} or {name}.gz")
    with wrap_decoding_errors(path):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if content[:4] != (expected := bytes([0, 0, 8, rank])):
            raise ValueError(f"its header must be {expected.hex()}, got {content[:4].hex()}")
        shape = np.frombuffer(content, ">u4", rank, 4).tolist()
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * rank)
        if len(values) != math.prod(shape):
            raise ValueError(f"it must have {math.prod(shape)} values, got {len(values)}")
        return values.reshape(shape)


def load_svhn(root: Path | None, split: str) -> ImagesByClass:
    name = f"{split}_32x32.mat"
    path = root / name if root else download_file(*torchvision_datasets.SVHN.split_list[split])
    with wrap_decoding_errors(path):
        content = loadmat(str(path))
        return group_by_class(np.moveaxis(content["X"], 3, 0), content["y"][:, 0] % 10)  # 10 is 0


class ArrayUnpickler(pickle.Unpickler):
    """CIFAR-10's batches are pickles. They may build NumPy arrays, and run nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        is_array = name in ("_reconstruct", "_frombuffer", "ndarray", "dtype")
        if is_array and module.split(".")[0] == "numpy" or (module, name) == ("_codecs", "encode"):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def read_cifar_batch(file: IO[bytes] | None) -> tuple[np.ndarray, np.ndarray]:
    assert file
    batch = {
        key.decode() if isinstance(key, bytes) else key: value
        for key, value in ArrayUnpickler(file, encoding="bytes").load().items()
    }
    return np.moveaxis(batch["data"].reshape(-1, 3, 32, 32), 1, 3), np.array(batch["labels"])


def load_cifar10(root: Path | None) -> Splits | None:
    """From the official Python archive, packed or unpacked. None if `root` has neither."""
    if root is None:
        source = torchvision_datasets.CIFAR10
        root = download_file(source.url, CIFAR_ARCHIVE, source.tgz_md5).parent
    unpacked = [
        path for path in (root / CIFAR_DIRECTORY, root) if (path / CIFAR_BATCHES[0]).exists()
    ]
    if unpacked:
        batches = []
        for path in (unpacked[0] / name for name in CIFAR_BATCHES):
            with wrap_decoding_errors(path), path.open("rb") as file:
                batches.append(read_cifar_batch(file))
    elif (root / CIFAR_ARCHIVE).exists():
        with wrap_decoding_errors(root / CIFAR_ARCHIVE), tarfile.open(root / CIFAR_ARCHIVE) as tar:
            files = (tar.extractfile(f"{CIFAR_DIRECTORY}/{name}") for name in CIFAR_BATCHES)
            batches = list(map(read_cifar_batch, files))
    else:
        return None
    *train, test = batches
    images, labels = map(np.concatenate, zip(*train, strict=True))
    return Splits(
        group_by_class(images, labels, CIFAR_CLASSES), group_by_class(*test, CIFAR_CLASSES)
    )


def select_imagenet_classes(root: Path) -> list[str]:
    names = list(find_class_directories(find_split_directories(root)[0]))
    if len(names) not in (50, 1000):
        raise ValueError(f"imagenet50 needs 50 or all 1000 classes, but {root} has {len(names)}")
    return names if len(names) == 50 else [names[i] for i in IMAGENET_CLASSES]
