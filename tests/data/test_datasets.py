import gzip
import hashlib
import pickle
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.error import URLError

import numpy as np
import pytest
from helpers import ROOT, write_classes
from scipy.io import savemat

from tmn_ref.data import datasets

MD5 = {
    "train-images-idx3-ubyte": "6bbc9ace898e44ae57da46a324031adb",
    "train-labels-idx1-ubyte": "a25bea736e30d166cdddb491f175f624",
    "t10k-images-idx3-ubyte": "2646ac647ad5339dbf082846283269ea",
    "t10k-labels-idx1-ubyte": "27ae3e4e09519cfbb04c329615203637",
}
IMAGES = np.random.default_rng(0).integers(256, size=(10, 32, 32, 3), dtype=np.uint8)


def test_mnist_is_the_official_one_and_reads_unzipped(tmp_path, mnist):
    (raw := tmp_path / "MNIST/raw").mkdir(parents=True)
    for name, md5 in MD5.items():
        content = gzip.decompress((ROOT / f"tmn_ref/data/mnist/{name}.gz").read_bytes())
        assert hashlib.md5(content).hexdigest() == md5
        (raw / (name.replace("-idx", ".idx") if "train" in name else name)).write_bytes(content)
    assert np.array_equal(datasets.load_dataset("mnist", tmp_path).test["7"], mnist[1]["7"])
    (raw / name).write_bytes(content[:-1])
    with pytest.raises(ValueError, match=f"{name} is truncated"):
        datasets.load_dataset("mnist", raw)


def test_svhn_label_10_is_digit_0(tmp_path):
    for split in "train", "test":
        content = {"X": np.moveaxis(IMAGES, 0, 3), "y": np.arange(1, 11)[:, None]}
        savemat(tmp_path / f"{split}_32x32.mat", content)
    train = datasets.load_dataset("svhn", tmp_path).train
    assert list(train) == list("0123456789")
    assert np.array_equal(train["0"], IMAGES[9:])


def test_cifar10_reads_the_official_format_and_runs_no_code(tmp_path):
    (inner := tmp_path / "a/cifar-10-batches-py").mkdir(parents=True)
    batch = {b"data": np.moveaxis(IMAGES, 3, 1).reshape(10, -1), b"labels": list(range(10))}
    for name in [f"data_batch_{i}" for i in range(1, 6)] + ["test_batch"]:
        (inner / name).write_bytes(pickle.dumps(batch, 2))
    with tarfile.open(tmp_path / "cifar-10-python.tar.gz", "w:gz") as tar:
        tar.add(inner, inner.name)
    for root in tmp_path, inner.parent:
        data = datasets.load_dataset("cifar10", root)
        assert len(data.train["cat"]) == 5 and np.array_equal(data.test["cat"], IMAGES[3:4])
    (inner / "test_batch").write_bytes(pickle.dumps(print))
    with pytest.raises(ValueError, match="test_batch.*builtins.print"):
        datasets.load_dataset("cifar10", inner)


@pytest.mark.parametrize(("dataset", "name"), [("svhn", "train_32x32.mat"), ("cifar10", "tar.gz")])
def test_a_failed_download_says_which_file_to_put_where(monkeypatch, tmp_path, dataset, name):
    def raise_url_error(*_):
        raise URLError("no route")

    monkeypatch.setattr("torchvision.datasets.utils.download_url", raise_url_error)
    monkeypatch.setattr(datasets, "CACHE_DIRECTORY", tmp_path)
    with pytest.raises(ValueError, match=f"put .*{name} in {tmp_path}"):
        datasets.load_dataset(dataset, None)


def test_concurrent_callers_download_a_file_once(monkeypatch, tmp_path):
    downloads = []

    def download_url(url, root, name, md5):
        if not (root / name).exists():
            downloads.append(url)
            time.sleep(0.05)
            (root / name).touch()

    monkeypatch.setattr("torchvision.datasets.utils.download_url", download_url)
    monkeypatch.setattr(datasets, "CACHE_DIRECTORY", tmp_path)
    with ThreadPoolExecutor(3) as executor:
        paths = set(executor.map(lambda _: datasets.download_file("url", "file", "md5"), range(3)))
    assert paths == {tmp_path / "file"} and downloads == ["url"]


def test_imagenet50_takes_the_authors_classes_from_a_thousand(tmp_path):
    for split in "train", "val":
        write_classes(tmp_path / split, {f"n{i:04}": IMAGES[:1, :2, :2] for i in range(1000)})
    data = datasets.load_dataset("imagenet50", tmp_path)
    train, test = data.train, data.test
    assert list(train)[:3] + list(train)[-1:] == ["n0001", "n0015", "n0029", "n0499"]
    assert len(test) == 50 and test["n0001"].shape == (1, 32, 32, 3)
