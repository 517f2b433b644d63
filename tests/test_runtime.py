import pytest
import torch
from helpers import TINY_SETTINGS, InspectableTMN, assert_state_equal, make_tiny_config, run_python
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tmn_ref import Config, runtime


class OperationRecorder(TorchDispatchMode):
    """What a CUDA graph does, on a CPU: keep a step's operations, and rerun them without Python."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_synchronizing = {torch.Tag.data_dependent_output} & set(func.tags)
        assert not is_synchronizing and "nonzero" not in str(func), (
            f"{func} would synchronize with the device"
        )
        assert "lift_fresh" not in str(func), "a tensor made from Python values is a host copy"
        result = func(*args, **(kwargs or {}))
        self.operations.append((func, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        outputs = {}

        def get_current(tensor):
            return outputs.get(id(tensor), tensor)

        for func, args, kwargs, recorded in self.operations:
            args, kwargs = tree_map_only(torch.Tensor, get_current, (args, kwargs))
            results = tree_leaves(func(*args, **kwargs))
            outputs |= zip(map(id, tree_leaves(recorded)), results, strict=True)


def run_recorded_steps(step, step_count, device, config):
    yield step()  # the optimizers initialize their state
    with OperationRecorder() as recorder:
        losses = step()
    for _ in range(step_count - 2):
        recorder.replay()
        yield losses


def train_two_tasks(get_digits, **settings):
    model = InspectableTMN(Config(**TINY_SETTINGS | {"steps": 6} | settings))
    model.learn(*get_digits("0", "1"))
    model.learn(*get_digits("2", "3"))
    return model.get_state()


@pytest.mark.parametrize(
    "settings",
    [
        {"mirror": True, "redraws": 1},
        {"channels": 3},
        {"encoder": "patches", "closing": 4.0},
        {"recipe": "paper", "consolidation": "si"},
    ],
)
def test_a_step_keeps_its_state_in_tensors_and_never_synchronizes(
    get_digits, monkeypatch, settings
):
    settings = settings | {"device": "cpu", "backend": "torch", "bf16": False}
    eager = train_two_tasks(get_digits, **settings)
    for module in "method", "tuned":
        monkeypatch.setattr(f"tmn_ref.{module}.task.run_steps", run_recorded_steps)
    assert_state_equal(eager, train_two_tasks(get_digits, **settings))


@pytest.mark.parametrize(("enabled", "is_native"), [(True, True), (True, False), (False, True)])
def test_bf16_is_used_only_if_enabled_and_native(monkeypatch, enabled, is_native):
    monkeypatch.setattr(runtime, "has_bf16", lambda _: is_native)
    x, config = torch.ones(2, 2), make_tiny_config(bf16=enabled)
    steps = runtime.run_steps(lambda: {"x": x @ x}, 2, x.device, config)
    assert [losses["x"].dtype == torch.bfloat16 for losses in steps] == [enabled and is_native] * 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_graph_trains_as_eager_steps_do(get_digits):
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        eager, captured = (
            train_two_tasks(get_digits, graphs=g, steps=10, redraws=1) for g in (False, True)
        )
    torch.testing.assert_close(eager["networks"], captured["networks"], rtol=1e-2, atol=1e-3)


SCRIPT = """
import torch
from tmn_ref.runtime import full_precision
cudnn = torch.backends.cudnn

def read_inherited_precision():
    torch.backends.fp32_precision = "ieee"
    actual = cudnn.conv.fp32_precision
    torch.backends.fp32_precision = "none"
    return actual

before = cudnn.conv.fp32_precision, read_inherited_precision()
with full_precision():
    assert cudnn.allow_tf32  # on a CPU. Reading it raises if the two kinds of flag disagree.
torch.cuda.is_initialized = lambda: True
with full_precision():
    assert cudnn.conv.fp32_precision == "ieee"
assert (cudnn.conv.fp32_precision, read_inherited_precision()) == before
"""


def test_full_precision_restores_the_default_flags():
    """In a new process: the tests' own has left the default."""
    result = run_python("-c", SCRIPT)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "setting",
    [
        "torch.backends.cuda.matmul.allow_tf32 = True",
        "torch.backends.fp32_precision = 'tf32'",
        "torch.set_float32_matmul_precision('medium')",
        "torch.set_float32_matmul_precision('medium')\n"
        "torch.backends.cuda.matmul.allow_tf32 = True",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
    ],
)
def test_full_precision_leaves_every_flag_as_it_was(setting):
    script = f"""
import sys, torch
from tmn_ref.runtime import PRECISION_FLAGS, full_precision

def read_flags():
    names = [*PRECISION_FLAGS, ("cuda", "conv")]
    flags = [torch._C._get_fp32_precision_getter(*name) for name in names]
    try:
        return flags, torch.get_float32_matmul_precision()
    except RuntimeError:
        return flags, "mixed"

{setting}
if sys.argv[1] == "enter":
    with full_precision():
        assert set(read_flags()[0][:-1]) <= {{"none", "ieee"}} and read_flags()[1] == "highest"
print(read_flags())
torch.backends.fp32_precision = "ieee"  # the same flags must still follow their parent
print(read_flags())
"""
    actual, expected = (run_python("-c", script, mode) for mode in ("enter", "skip"))
    assert actual.stdout == expected.stdout != "", actual.stderr
