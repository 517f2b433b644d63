"""Both update operators over random lists of tensors, against their references in float64."""

import numpy as np
import pytest
import torch
from helpers import SIZES, are_guards_intact, copy_with_guards
from hypothesis import given
from hypothesis import strategies as st

from tmn_ref.kernels.adam import AdamStepParams
from tmn_ref.kernels.consolidated_update import consolidated_update
from tmn_ref.kernels.cpu_updates import compute_sigmoid
from tmn_ref.kernels.masked_update import masked_update

OPTIONAL_OPERANDS = {
    consolidated_update: [("fisher", "anchor"), ("path",)],
    masked_update: [("embedding", "embedding_exp_avg", "embedding_exp_avg_sq"), ("frozen",)],
}
SCALARS = {consolidated_update: (3.0,), masked_update: (7.0, 0.3)}
TOLERANCES = {torch.float64: 1e-6, torch.float32: 2e-5, torch.bfloat16: 2**-7}
ADAM = AdamStepParams(0.01)
both_operators = pytest.mark.parametrize("update", SCALARS, ids=lambda update: update.__name__)
# A row is a parameter's size, its offset from an aligned address, and which operands it has.
ROWS = st.lists(
    st.tuples(SIZES, st.sampled_from([0, 0, 1]), st.tuples(st.booleans(), st.booleans())),
    min_size=1,
    max_size=4,
)


def make_columns(update, rows, device, dtype=torch.float32):
    torch.manual_seed(0)
    optional = OPTIONAL_OPERANDS[update]
    columns = {"step": [torch.tensor(7.0 * i, device=device) for i in range(len(rows))]}
    for name in ["param", "grad", "exp_avg", "exp_avg_sq", *optional[0], *optional[1]]:
        columns[name] = []
        for size, offset, flags in rows:
            is_positive = name == "fisher" or name.endswith("_sq")
            values = (0.1 + torch.rand(size) if is_positive else 0.5 * torch.randn(size)).to(dtype)
            values = (values > 0 if name == "frozen" else values).to(device)
            is_absent = any(
                name in names and not flag for names, flag in zip(optional, flags, strict=True)
            )
            columns[name].append(None if is_absent else copy_with_guards(values, offset))
    return columns


def copy_as_float64(columns):
    def copy(tensor):
        is_float = tensor is not None and tensor.is_floating_point()
        return tensor.to(torch.float64, copy=True) if is_float else tensor

    return {name: list(map(copy, column)) for name, column in columns.items()}


@both_operators
@given(
    rows=ROWS,
    dtype=st.sampled_from(list(TOLERANCES)),
    adam=st.builds(
        AdamStepParams,
        lr=st.just(0.01),
        betas=st.sampled_from([(0.9, 0.999), (0.0, 0.5)]),
        eps=st.sampled_from([1e-8, 0.1]),
        weight_decay=st.sampled_from([0.0, 5.0]),
        decoupled_weight_decay=st.booleans(),
    ),
)
def test_agrees_with_float64(backend, device, update, rows, dtype, adam):
    actual = make_columns(update, rows, device, dtype)
    expected = copy_as_float64(actual)
    update(expected, adam, *SCALARS[update], "torch")
    update(actual, adam, *SCALARS[update], backend)
    tolerance = TOLERANCES[dtype]
    for name, column in actual.items():
        torch.testing.assert_close(
            column, expected[name], rtol=tolerance, atol=min(2e-5, tolerance), check_dtype=False
        )
        assert name == "step" or all(are_guards_intact(t) for t in column if t is not None)


@both_operators
def test_scalars_can_be_device_tensors(backend, device, update):
    actual, expected = (make_columns(update, [(33, 0, (True, True))], device) for _ in range(2))
    first, *others = SCALARS[update]
    lr, first = torch.tensor([0.01, first], device=device)
    update(actual, AdamStepParams(lr), first, *others, backend)
    update(expected, ADAM, *SCALARS[update], backend)
    torch.testing.assert_close(actual, expected)


@both_operators
def test_a_plan_is_reused_until_a_layout_changes(backend, device, update):
    actual = make_columns(update, [(12, 0, (True, True)), (5, 0, (False, True))], device)
    expected, plans = copy_as_float64(actual), [None]
    edits = [  # new addresses, then new strides, then a new dtype
        ("grad", torch.clone),
        ("grad", torch.clone),
        ("grad", lambda t: t.repeat_interleave(2)[::2]),
        ("exp_avg", torch.Tensor.double),
    ]
    for name, edit in edits:
        actual[name][0] = edit(actual[name][0])
        plans.append(update(actual, ADAM, *SCALARS[update], backend, plans[-1]))
        update(expected, ADAM, *SCALARS[update], "torch")
        torch.testing.assert_close(actual, expected, check_dtype=False, rtol=1e-4, atol=1e-4)
    assert plans[1] is plans[2] and len(set(plans[2:])) == 3


@both_operators
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_thread_count_changes_no_bit(two_threads, update, dtype):
    rows = [(33, 0, (True, True)), (1000, 1, (False, False)), (0, 0, (True, True))]
    results = [make_columns(update, rows, "cpu", dtype) for _ in range(2)]
    for thread_count, columns in enumerate(results, start=1):
        torch.set_num_threads(thread_count)
        update(columns, ADAM, *SCALARS[update])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_the_path_sums_the_gradient_of_the_task_without_that_of_the_penalty(backend, device):
    columns = make_columns(consolidated_update, [(301, 0, (True, True))], device)
    (param,), (grad,), (path,) = (columns[name] for name in ("param", "grad", "path"))
    old_param, old_path = param.clone(), path.clone()
    consolidated_update(columns, ADAM, 3.0, backend)
    torch.testing.assert_close(path, old_path + grad * (old_param - param))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_frozen_weights_stay_bit_identical(backend, device, two_threads, dtype):
    columns = make_columns(masked_update, [(1100, 0, (True, True))], device, dtype)
    (param,), (grad,), (frozen,) = (columns[name] for name in ("param", "grad", "frozen"))
    frozen[:2], param[0], grad[1] = True, -0.0, torch.nan
    before = param.clone()
    for _ in range(20):
        masked_update(columns, ADAM._replace(weight_decay=0.1), 3.0, 0.1, backend)
    assert torch.equal(param[frozen].view(torch.uint8), before[frozen].view(torch.uint8))
    assert (param != before)[~frozen].float().mean() > 0.9


def test_rounding_to_bfloat16_preserves_nan_and_infinity(backend, device):
    columns = make_columns(consolidated_update, [(1100, 0, (False, False))], device, torch.bfloat16)
    columns["grad"][0][::2], columns["exp_avg_sq"][0][1::2] = torch.nan, torch.inf
    consolidated_update(columns, ADAM, 0.0, backend)
    assert columns["param"][0][::2].isnan().all() and columns["param"][0][1::2].isfinite().all()
    assert columns["exp_avg_sq"][0][1::2].isposinf().all()


def test_the_cpu_sigmoid_is_accurate_to_5e_7():
    x = np.linspace(-20, 20, 20_001, dtype=np.float32)
    actual = [compute_sigmoid.py_func(value, np.float32) for value in x]
    np.testing.assert_allclose(actual, 1 / (1 + np.exp(-x.astype(float))), rtol=0, atol=5e-7)


@pytest.mark.parametrize("name", ["param", "embedding"])
def test_autograd_detects_the_write(backend, device, name):
    columns = make_columns(masked_update, [(16, 0, (True, True))], device)
    loss = (torch.ones(16, device=device, requires_grad=True) * columns[name][0]).sum()
    masked_update(columns, ADAM, 1.0, 0.0, backend)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("fisher", lambda t: t[:8], r"fisher must have the shape \(16,\), got \(8,\)"),
        ("anchor", lambda t: None, "anchor must be a tensor, got NoneType"),
        ("step", float, "step must be a tensor, got float"),
        ("grad", torch.Tensor.to_sparse, "grad must be dense"),
        ("param", torch.Tensor.half, "or bfloat16, got torch.float16"),
    ],
)
def test_an_invalid_operand_raises_before_any_write(backend, device, name, edit, message):
    columns = make_columns(consolidated_update, [(16, 0, (True, True))] * 2, device)
    plan = consolidated_update(columns, ADAM, 1.0, backend)
    columns[name][1] = edit(columns[name][1])
    with pytest.raises((ValueError, TypeError), match=message):
        consolidated_update(columns, ADAM, 1.0, backend, plan)
    assert columns["step"][0] == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU with 20 GB")
def test_offsets_past_32_bits():
    names = "param", "grad", "exp_avg", "exp_avg_sq"
    columns = {name: [torch.ones(2**31 + 5, dtype=torch.bfloat16, device="cuda")] for name in names}
    columns["step"] = [torch.tensor(1e6, device="cuda")]
    consolidated_update(columns, AdamStepParams(0.5), 0.0)
    assert [value.item() for value in columns["param"][0].aminmax()] == [0.5, 0.5]
