"""Whatever works with `torch.optim.Adam` gives the same result with both optimizers."""

import copy
import io
from collections import defaultdict
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from tmn_ref import ConsolidatedAdam, MaskedAdam

pytestmark = pytest.mark.parametrize("optimizer_class", [ConsolidatedAdam, MaskedAdam])
INDICES = st.integers(0, 99)
SHAPES = st.sampled_from([(), (0,), (3,), (5, 5), (2, 3, 2, 2), (1030,)])
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "lr": st.sampled_from([0.0, 0.1, torch.tensor([0.25], dtype=torch.float64)]),
        "betas": st.just((0.5, 0.8)),
        "eps": st.just(0.01),
        "weight_decay": st.just(0.3),
        "decoupled_weight_decay": st.booleans(),
    },
)
STATE_EDITS = {
    "clear": lambda optimizer, p: optimizer.state.clear(),
    "delete": lambda optimizer, p: optimizer.state.pop(p),
    "replace all": lambda optimizer, p: setattr(optimizer, "state", defaultdict(dict)),
    "replace moment": lambda optimizer, p: optimizer.state[p].update(exp_avg=torch.ones_like(p)),
    "scale moment": lambda optimizer, p: optimizer.state[p]["exp_avg_sq"].mul_(4),
    "move moment": lambda optimizer, p: setattr(optimizer.state[p]["exp_avg"], "data", p.data * 0),
    "transpose moment": lambda optimizer, p: optimizer.state[p].update(
        exp_avg=optimizer.state[p]["exp_avg"].t() if p.shape == (5, 5) else torch.ones_like(p)
    ),
    "rewind step": lambda optimizer, p: optimizer.state[p]["step"].fill_(1),
    "replace step": lambda optimizer, p: optimizer.state[p].update(step=torch.tensor(9.0)),
    "add entry": lambda optimizer, p: optimizer.state[p].update(note="text"),
    "move parameter": lambda optimizer, p: setattr(
        p, "data", p.data.t().contiguous().t() if p.dim() == 2 else p.data.clone()
    ),
}


class OptimizerPair(RuleBasedStateMachine):
    """Adam and one of ours, which get the same random sequence of operations."""

    def __init__(self, build_optimizer, device):
        super().__init__()
        self.builders, self.device = [torch.optim.Adam, build_optimizer], device
        torch.manual_seed(0)

    def make_groups(self, shapes, options):
        values = [torch.randn(shape, dtype=torch.float64, device=self.device) for shape in shapes]
        return [{"params": [nn.Parameter(v.clone()) for v in values], **options} for _ in range(2)]

    def get_parameter_pairs(self):
        lists = ([p for group in o.param_groups for p in group["params"]] for o in self.optimizers)
        return list(zip(*lists, strict=True))

    @initialize(shapes=st.lists(SHAPES, min_size=1, max_size=3), options=OPTIONS)
    def build(self, shapes, options):
        expected, actual = self.make_groups(shapes, options)
        self.optimizers = [torch.optim.Adam([expected], foreach=False), self.builders[1]([actual])]
        self.take_step(0)

    @rule(missing_bits=st.sampled_from([0, 0, 1, 2, 5]))
    def take_step(self, missing_bits):
        for index, pair in enumerate(self.get_parameter_pairs()):
            grad = torch.randn_like(pair[0], memory_format=torch.contiguous_format)
            for param in pair:
                param.grad = None if missing_bits >> index & 1 else grad.clone()
        for optimizer in self.optimizers:
            optimizer.step()

    @rule(shape=SHAPES, options=OPTIONS)
    def add_group(self, shape, options):
        for optimizer, group in zip(
            self.optimizers, self.make_groups([shape], options), strict=True
        ):
            optimizer.add_param_group(group)

    @rule(options=OPTIONS)
    def change_options(self, options):
        for optimizer in self.optimizers:
            optimizer.param_groups[0].update(options)

    @rule(index=INDICES, name=st.sampled_from(list(STATE_EDITS)))
    def edit_state(self, index, name):
        self.take_step(0)
        pairs = self.get_parameter_pairs()
        for optimizer, param in zip(self.optimizers, pairs[index % len(pairs)], strict=True):
            STATE_EDITS[name](optimizer, param)
        self.take_step(0)

    @rule(index=INDICES)
    def grow_parameter(self, index):
        pairs = self.get_parameter_pairs()
        for optimizer, param in zip(self.optimizers, pairs[index % len(pairs)], strict=True):
            if param.dim():
                param.grad, param.data, state = (
                    None,
                    F.pad(param.data, (0, 2)),
                    optimizer.state[param],
                )
                for name in state.keys() & {"exp_avg", "exp_avg_sq"}:
                    state[name] = F.pad(state[name], (0, 2))

    @rule(should_swap=st.booleans())
    def load_checkpoint(self, should_swap):
        """Each optimizer loads its own checkpoint, or the other's."""
        files = [io.BytesIO(), io.BytesIO()]
        for optimizer, file in zip(self.optimizers, files, strict=True):
            torch.save(optimizer.state_dict(), file)
        for optimizer, file in zip(
            self.optimizers, files[:: -1 if should_swap else 1], strict=True
        ):
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        for group in self.optimizers[0].param_groups:
            group["foreach"] = False

    @rule()
    def copy_optimizers(self):
        self.optimizers = copy.deepcopy(self.optimizers)

    @invariant()
    def assert_equal(self):
        for expected, actual in self.get_parameter_pairs():
            torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)
            for name in self.optimizers[0].state[expected].keys() & {
                "step",
                "exp_avg",
                "exp_avg_sq",
            }:
                values = (
                    self.optimizers[1].state[actual][name],
                    self.optimizers[0].state[expected][name],
                )
                torch.testing.assert_close(*values, check_device=False, rtol=1e-9, atol=1e-9)


def test_random_operations_give_the_same_result_as_adam(optimizer_class, backend, device):
    machine = partial(OptimizerPair, partial(optimizer_class, backend=backend), device)
    example_count = 5 if backend == "triton" and device == "cpu" else 25
    run_state_machine_as_test(
        machine, settings=settings(max_examples=example_count, stateful_step_count=12)
    )


def train_pair(optimizer_class, make_parameters, set_gradients, **options):
    results = []
    for build in torch.optim.Adam, partial(optimizer_class, **options):
        torch.manual_seed(0)
        params = make_parameters()
        optimizer = build(params, lr=0.1, weight_decay=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            set_gradients(params)
            optimizer.step()
        results.append([p.detach() for p in params])
    return results


@pytest.mark.parametrize(
    "make_gradient",
    [
        lambda p: torch.autograd.grad(F.linear(torch.ones_like(p), p.sgn()).sum(), p)[0],
        lambda p: torch.ones((), device=p.device).expand_as(p),
        lambda p: torch.complex(p, p).detach().conj().imag,
        lambda p: (2 * p.detach())._neg_view(),
    ],
    ids=["no storage", "expanded", "strided negative view", "dense negative view"],
)
def test_gradients_that_are_not_ordinary_dense_tensors(
    optimizer_class, backend, device, make_gradient
):
    def set_gradients(params):
        params[0].grad = make_gradient(params[0])

    def make_parameters():
        return [nn.Parameter(torch.randn(40, 40, device=device))]

    torch.testing.assert_close(
        *train_pair(optimizer_class, make_parameters, set_gradients, backend=backend)
    )


def test_a_tensor_subclass_and_parameters_that_share_memory(optimizer_class, backend, device):
    def make_parameters():
        a, b, shared = (torch.randn(2000, device=device) for _ in range(3))
        return [nn.Parameter(TwoTensor(a, b)), nn.Parameter(shared), nn.Parameter(shared)]

    def set_gradients(params):
        sum(p.sin().sum() for p in params[1:]).backward()
        params[0].grad = params[0].detach().cos()

    with pytest.MonkeyPatch.context() as patch:  # on a GPU, Adam's foreach path races on `shared`
        patch.setattr(torch.optim, "Adam", partial(torch.optim.Adam, foreach=False))
        results = train_pair(optimizer_class, make_parameters, set_gradients, backend=backend)
    torch.testing.assert_close(*([wrapper.a, wrapper.b, *others] for wrapper, *others in results))


def test_a_load_pre_hook_can_unwrap_the_state_dict(optimizer_class):
    optimizer = optimizer_class([nn.Parameter(torch.ones(2))], lr=0.5)
    wrapped = {"wrapped": optimizer.state_dict()}
    optimizer.param_groups[0]["lr"] = 0.1
    optimizer.register_load_state_dict_pre_hook(lambda _, state_dict: state_dict["wrapped"])
    optimizer.load_state_dict(wrapped)
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_a_checkpoint_whose_parameters_share_one_step_tensor(optimizer_class):
    params = [nn.Parameter(torch.ones(2)) for _ in range(3)]
    optimizer = optimizer_class(params, foreach=True)
    optimizer.minimise(sum(params).sum())
    state_dict = copy.deepcopy(optimizer.state_dict())
    for state in state_dict["state"].values():
        state["step"] = state_dict["state"][0]["step"]
    optimizer.load_state_dict(state_dict)
    optimizer.minimise(sum(params).sum())
    assert [optimizer.state[p]["step"] for p in params] == [2, 2, 2]


def test_a_compiled_step_and_a_gradient_scaler(optimizer_class):
    weight = nn.Parameter(torch.ones(2))
    optimizer, scaler = optimizer_class([weight], lr=0.25), torch.amp.GradScaler("cpu")
    for factor in torch.inf, 1:  # the first step is skipped
        optimizer.zero_grad()
        scaler.scale(factor * weight.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    torch.compile(optimizer.step, backend="eager")()
    torch.testing.assert_close(weight.detach(), torch.full((2,), 0.5))


def test_a_device_without_kernels_takes_the_reference_without_float64(optimizer_class):
    """As on Apple's MPS, which has no float64."""

    class RejectFloat64(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            assert getattr(result, "dtype", None) != torch.float64
            return result

    weight = nn.Parameter(torch.ones(2, device="meta"))
    optimizer = optimizer_class([weight], lr=0.1)
    with RejectFloat64():
        optimizer.minimise(weight.sum())
    assert weight._version > 0


def test_an_infinite_weight_stays_infinite(optimizer_class, backend, device):
    logits = nn.Parameter(torch.tensor([-torch.inf, 0, 1], device=device))
    optimizer = optimizer_class([logits], lr=0.5, backend=backend)
    if optimizer_class is ConsolidatedAdam:
        optimizer.consolidate({logits: torch.ones(3)})
    optimizer.minimise(logits.softmax(0)[1])
    assert logits.tolist() == pytest.approx([-torch.inf, -0.5, 1.5])


@pytest.mark.parametrize(
    "edit",
    [
        lambda state: state.update(exp_avg=state["exp_avg"][:2]),
        lambda state: state["exp_avg"].untyped_storage().resize_(0),
    ],
    ids=["view", "freed storage"],
)
def test_state_that_is_too_small_raises(optimizer_class, edit):
    optimizer = optimizer_class([weight := nn.Parameter(torch.ones(8))])
    optimizer.minimise(weight.sum())
    edit(optimizer.state[weight])
    with pytest.raises((ValueError, RuntimeError), match="shape|storage"):
        optimizer.step()
