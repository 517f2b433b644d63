import os

import numpy as np
import pytest
import torch
from hypothesis import settings

lazy from tmn_ref.data.datasets import load_dataset

# A process either interprets kernels or compiles them. CUDA_VISIBLE_DEVICES="" picks the first.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", params=["torch", "numba", "triton"])
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param


@pytest.fixture(scope="session")
def device(backend):
    return "cuda" if torch.cuda.is_available() and backend != "numba" else "cpu"


@pytest.fixture
def two_threads(monkeypatch):
    """Numba's threads, at sizes that a test can afford."""
    monkeypatch.setattr("tmn_ref.kernels.cpu_updates.MIN_ELEMENTS_PER_THREAD", 16)
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def mnist():
    """The training and test images, by class."""
    data = load_dataset("mnist")
    return data.train, data.test


@pytest.fixture(scope="session")
def get_digits(mnist):
    """get_digits("0", "1") gives 200 training images of each, and their labels."""

    def select_digits(*names, count=200, split=0):
        images = np.concatenate([mnist[split][name][:count, :, :, 0] for name in names])
        return images, [name for name in names for _ in range(count)]

    return select_digits
