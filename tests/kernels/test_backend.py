import pytest
import torch

from tmn_ref.kernels import backend as backends
from tmn_ref.kernels.backend import resolve_backend

GPU = torch.device("cuda", 0)


@pytest.fixture
def mock_h100(monkeypatch):
    """A machine on which Triton works."""
    triton = pytest.importorskip("triton")
    monkeypatch.setattr(
        backends,
        "get_triton_unavailable_reason",
        backends.get_triton_unavailable_reason.__wrapped__,
    )
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr("sysconfig.get_config_h_filename", lambda: __file__)
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = False
        yield


def test_auto_takes_the_fused_kernels(mock_h100):
    assert [resolve_backend("auto", device) for device in (GPU, torch.device("cpu"))] == [
        "triton",
        "numba",
    ]
    with pytest.raises(ValueError, match="runs on a CPU"):
        resolve_backend("numba", GPU)


@pytest.mark.parametrize(
    ("name", "return_value", "cause"),
    [
        ("torch.cuda.get_device_capability", (7, 5), "T4 is older"),
        ("shutil.which", None, "C compiler"),
        ("sysconfig.get_config_h_filename", "no/pyconfig.h", "headers"),
    ],
)
def test_where_triton_cannot_run_auto_avoids_it_and_asking_raises(
    mock_h100, monkeypatch, name, return_value, cause
):
    monkeypatch.setattr(name, lambda *_: return_value)
    assert resolve_backend("auto", GPU) == "torch"
    with pytest.raises(ValueError, match=cause):
        resolve_backend("triton", GPU)
