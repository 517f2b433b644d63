"""Numba beside torch's threads, worker processes and a read-only install."""

import sys

import pytest
from helpers import run_python

from tmn_ref.kernels import cpu

STEP = """
import torch
from tmn_ref import ConsolidatedAdam

def step():
    weight = torch.ones(100_000, requires_grad=True)
    ConsolidatedAdam([weight], lr=0.5).minimise(weight.sum())
    assert torch.allclose(weight, torch.tensor(0.5))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_threads_stay_as_set_and_forked_workers_can_train():
    script = """
import multiprocessing, numba
torch.set_num_threads(2)
for _ in torch.utils.data.DataLoader(range(2), num_workers=1, multiprocessing_context="fork"):
    step()
assert (torch.get_num_threads(), numba.get_num_threads()) == (2, 3)
worker = multiprocessing.get_context("fork").Process(
    target=lambda: (torch.set_num_threads(1), step())
)
worker.start()
worker.join()
assert worker.exitcode == 0
"""
    # Where there is a GPU, autograd itself refuses to run after a fork.
    done = run_python("-c", STEP + script, NUMBA_NUM_THREADS="3", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stderr


def test_it_compiles_where_no_directory_is_writable():
    read_only = """
import numba.core.caching
def raise_error(self):
    raise PermissionError
numba.core.caching._CacheLocator.ensure_cache_path = raise_error
"""
    done = run_python("-c", read_only + STEP + "step()")
    assert done.returncode == 0, done.stderr


def test_code_that_was_cached_for_one_vector_width_does_not_serve_another(monkeypatch):
    for width in 16, 32:

        def lanes():
            return cpu.LANES

        monkeypatch.setattr(cpu, "LANES", width)
        assert cpu.compile_kernel()(lanes)() == width
