"""`fisher_diagonal`, against a loop over single samples in float64."""

import copy
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from helpers import FunctionModule, assert_state_equal
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tmn_ref import fisher_diagonal
from tmn_ref.fisher import rules
from tmn_ref.method.backbones import build_dcgan, build_resnet18

TINY_BACKBONE = SimpleNamespace(width=2, size=8, normalise=False)


def make_trained_batch_norm(kind, channels):
    layer = kind(channels)
    layer.running_mean.normal_()
    layer.running_var.uniform_(0.5, 2)
    return layer


MODELS = {  # the layers before a final linear one, and the shape of a sample
    "mlp": (
        lambda: [nn.Linear(5, 7), nn.ReLU(True), make_trained_batch_norm(nn.BatchNorm1d, 7)],
        (5,),
    ),
    "sequence": (lambda: [nn.Linear(5, 6), nn.ReLU(True), nn.LayerNorm(6), nn.RMSNorm(6)], (3, 5)),
    "sgn": (lambda: [nn.Conv2d(2, 4, 3), FunctionModule(torch.sgn)], (2, 4, 4)),  # δ has no memory
    "wide norm": (lambda: [nn.Linear(4, 3), nn.LayerNorm((2, 3)), nn.Dropout()], (2, 2, 4)),
    "cnn": (
        lambda: [
            nn.ReLU(True),
            nn.Conv2d(2, 4, 3, 2, 1),
            make_trained_batch_norm(nn.BatchNorm2d, 4),
            nn.SiLU(True),
            nn.Conv2d(4, 4, (2, 4), padding="same", groups=2),
            nn.GroupNorm(2, 4),
            nn.Conv2d(4, 3, 3, padding=1, padding_mode="reflect", bias=False),
            nn.InstanceNorm2d(3, affine=True),
            nn.Conv2d(3, 3, 2, padding="valid"),
        ],
        (2, 7, 8),
    ),
    "residual": (lambda: list(build_resnet18(1, TINY_BACKBONE))[:4], (1, 6, 6)),
    "dcgan": (lambda: [build_dcgan(1, TINY_BACKBONE)], (1, 8, 8)),
    "transposed": (lambda: [nn.ConvTranspose2d(2, 4, 3, 2, 1, 1, 2, dilation=2)], (2, 3, 3)),
    "1-d": (lambda: [nn.Conv1d(2, 3, 3, 2, 2, 2), nn.ConvTranspose1d(3, 2, 4, 2, 1)], (2, 9)),
    "output padding": (lambda: [nn.ConvTranspose2d(2, 3, 2, 1, 0, 1, dilation=2)], (2, 3, 3)),
    "depthwise": (
        lambda: [nn.Conv2d(4, 4, 3, 2, 1, groups=4), nn.Conv2d(4, 8, 2, groups=4)],
        (4, 5, 6),
    ),
    "unused": (
        lambda: [FunctionModule(lambda x, a, b: a(x), a=nn.Linear(4, 4), b=nn.Linear(4, 4))],
        (4,),
    ),
}


def example(name, device, samples=5):
    torch.manual_seed(0)
    layers, shape = MODELS[name]
    x, body = torch.randn(samples, *shape), nn.Sequential(*layers(), nn.Flatten())
    model = nn.Sequential(body, nn.Linear(copy.deepcopy(body)(x.clone()).shape[1], 3))
    return model.to(device), x.to(device), torch.randint(3, (samples,)).to(device)


def assert_exact(fisher, model, x, y, loss=F.cross_entropy):
    """On the CPU: cuDNN's recurrent layers have no backward pass in eval mode."""
    model, x, y = copy.deepcopy(model).cpu().double().eval(), x.cpu(), y.cpu()
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    exact = {name: torch.zeros_like(p) for name, p in named.items()}
    for i in range(len(x)):
        one = loss(model(x[i : i + 1].double()), y[i : i + 1]).sum()
        grads = torch.autograd.grad(one, list(named.values()), materialize_grads=True)
        for name, grad in zip(named, grads, strict=True):
            exact[name] += grad.to_dense() ** 2 / len(x)
    actual = {name: value.cpu() for name, value in fisher.items()}
    torch.testing.assert_close(actual, exact, rtol=1e-3, atol=1e-7, check_dtype=False)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", MODELS)
def test_exact_on_users_models(backend, device, name):
    model, x, y = example(name, device)
    assert_exact(fisher := fisher_diagonal(model, x, y, backend=backend), model, x, y)
    assert fisher.general_path_names == []  # or the general path would hide a wrong rule


@pytest.mark.parametrize("batch_size", [1, 3, 7])
def test_does_not_depend_on_the_batch_size(backend, device, batch_size):
    model, x, y = example("sequence", device, 21)
    assert_exact(fisher_diagonal(model, x, y, batch_size=batch_size, backend=backend), model, x, y)


def test_takes_any_loss_and_skips_frozen_parameters():
    model, x, _ = example("mlp", "cpu")
    model[0][0].weight.requires_grad_(False)
    y = torch.randn(5, 3)

    def loss(output, target):
        return (output - target).square().sum(1)

    with torch.inference_mode():
        fisher = fisher_diagonal(model, x, y, loss)
    assert_exact(fisher, model, x, y, loss)
    with pytest.raises(ValueError, match="one value a sample"):
        fisher_diagonal(model, x, y, F.mse_loss)


def test_the_model_and_inputs_are_unchanged():
    model, x, y = example("cnn", "cpu")
    F.cross_entropy(model(x.clone()), y).backward()
    model[1].eval()

    def snapshot():
        grads = [p.grad.clone() for p in model.parameters()]
        return (
            copy.deepcopy(model.state_dict()),
            grads,
            [m.training for m in model.modules()],
            x + 0,
        )

    before = snapshot()
    fisher_diagonal(model, x, y)
    assert_state_equal(before, snapshot())


def tokens(x):
    return (x[..., 0] > 0).long() + 2 * (x[..., 1] > 0).long()


def input_gradient(x, a):
    x.requires_grad_()
    return torch.autograd.grad(a(x).tanh().sum(), x, create_graph=True)[0]


def experts(x, a):
    rows = x.flatten(0, 1)
    chosen = (rows[:, 0] > 0).nonzero()[:, 0]
    return rows.index_add(0, chosen, a(rows[chosen])).view_as(x)


def attention():
    return nn.MultiheadAttention(3, 1, batch_first=True)


def linear():
    return nn.Linear(3, 3)


def shared(*shape):
    return lambda: nn.ParameterList([torch.randn(shape)])


# Each takes (N, 3, 3) to (N, 3, 3): its function, its layer, and whether all of it is fused.
BLOCKS = {
    "linear": (lambda x, a: a(x).tanh_(), linear, True),
    "rows": (lambda x, a: a(x.flatten(0, 1)).view_as(x), linear, True),
    "sequence first": (
        lambda x, a: a(x.transpose(0, 1).contiguous()).transpose(0, 1),
        linear,
        True,
    ),
    "strided input": (lambda x, a: a(x.mT), linear, True),
    "product": (lambda x, a: x @ a[0], shared(3, 3), True),
    "attention": (lambda x, a: a(x, x, x)[0], attention, True),
    "class token": (
        lambda x, a: torch.cat([a[0].expand(len(x), 1, 3), x[:, 1:]], 1),
        shared(1, 1, 3),
        True,
    ),
    "positions": (
        lambda x, a: x + a(torch.arange(3, device=x.device)),
        lambda: nn.Embedding(5, 3),
        True,
    ),
    "scale": (lambda x, a: a[0].exp() * x, shared(3), True),
    "embedding": (lambda x, a: x * a(tokens(x)), lambda: nn.Embedding(4, 3, padding_idx=1), True),
    "layer norm": (lambda x, a: a(x), lambda: nn.LayerNorm(3), True),
    "rms norm": (lambda x, a: a(x), lambda: nn.RMSNorm(3), True),
    "instance norm": (lambda x, a: a(x), lambda: nn.InstanceNorm1d(3, affine=True), True),
    "convolution": (lambda x, a: a(x), lambda: nn.Conv1d(3, 3, 3, padding=1), True),
    "checkpoint": (lambda x, a: checkpoint(a, x, use_reentrant=False), linear, True),
    "reentrant": (lambda x, a: checkpoint(a, x, use_reentrant=True), linear, True),
    "twice": (lambda x, a: a(a(x)), linear, False),
    "tied": (lambda x, a: a(x) @ a.weight, linear, False),
    "tied embedding": (
        lambda x, a: F.linear((x * a(tokens(x))).tanh(), a.weight)[..., 1:],
        lambda: nn.Embedding(4, 3, padding_idx=1),
        True,
    ),
    "two lookups and a head": (
        lambda x, a: F.linear(x * a(tokens(x)) + a(tokens(-x)).mT, a.weight)[..., :3],
        lambda: nn.Embedding(4, 3),
        True,
    ),
    "conditioning": (
        lambda x, a: (x[..., None] + a(tokens(x[:, 0]))[:, :, None, None])[..., 0],
        lambda: nn.Embedding(4, 3),
        True,
    ),
    "stack": (lambda x, a: torch.stack([a(x), x]).tanh().sum(0), linear, True),
    "prelu": (lambda x, a: a(x - 1), nn.PReLU, False),
    "recurrent": (lambda x, a: a(x)[0], lambda: nn.LSTM(3, 3, batch_first=True), False),
    "weight norm": (lambda x, a: a(x), lambda: weight_norm(linear()), False),
    "3-d": (lambda x, a: a(x[:, None, None])[:, 0, 0], lambda: nn.Conv3d(1, 1, 3, 1, 1), False),
    "frames": (
        lambda x, a: a(x.reshape(-1, 1, 3)).view_as(x),
        lambda: nn.Conv1d(1, 1, 3, 1, 1),
        False,
    ),
    "sparse": (
        lambda x, a: x * a(tokens(x).clamp(max=0)),
        lambda: nn.Embedding(4, 3, sparse=True),
        True,
    ),
    "experts": (experts, linear, False),
}


def compute_block_reference(names, device="cpu", samples=12):
    torch.manual_seed(0)
    blocks = [FunctionModule(BLOCKS[name][0], a=BLOCKS[name][1]()) for name in names]
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(9, 3)).to(device)
    return model, torch.randn(samples, 3, 3).to(device), torch.randint(3, (samples,)).to(device)


def assert_blocks_exact(fisher, model, x, y):
    with patch.dict(globals(), checkpoint=lambda layer, x, **_: layer(x)):
        assert_exact(fisher, model, x, y)


@pytest.mark.parametrize("name", BLOCKS)
def test_any_use_of_a_parameter_is_exact_and_the_usual_ones_are_fused(name):
    model, x, y = compute_block_reference([name])
    assert_blocks_exact(fisher := fisher_diagonal(model, x, y), model, x, y)
    general = fisher.general_path_names
    assert (not general) == BLOCKS[name][2]
    assert all(each.startswith("0.") for each in general)


@settings(max_examples=40)
@given(st.lists(st.sampled_from(list(BLOCKS)), min_size=2, max_size=4), st.sampled_from([1, 3, 12]))
def test_randomly_composed_models(names, batch_size):
    """A batch of 3 is as long as a sequence, which hides from the shapes where the samples lie."""
    model, x, y = compute_block_reference(names, "cuda" if torch.cuda.is_available() else "cpu")
    assert_blocks_exact(fisher_diagonal(model, x, y, batch_size=batch_size), model, x, y)


def test_a_model_whose_output_is_an_input_gradient():
    _, x, y = compute_block_reference([])
    model = nn.Sequential(FunctionModule(input_gradient, a=linear()), nn.Flatten())
    assert_exact(fisher_diagonal(model, x, y), model, x, y)


def test_the_check_catches_a_rule_that_is_wrong(monkeypatch):
    model, x, y = compute_block_reference(["linear", "convolution"])
    monkeypatch.setattr(rules, "conv_fisher", lambda total, *_: total.add_(1))
    assert_exact(fisher := fisher_diagonal(model, x, y), model, x, y)
    assert fisher.general_path_names == ["0.layers.a.weight", "1.layers.a.weight", "3.weight"]


def test_a_parameter_that_the_checked_samples_miss_is_unverified():
    """The largest losses are those of samples 0 and 2, whose gate is shut."""
    layer = FunctionModule(
        lambda x, a: a(x.transpose(0, 1)).transpose(0, 1) * (x < 9) + x, a=linear()
    )
    model, x = nn.Sequential(layer, nn.Flatten()), torch.randn(4, 4, 3)
    x[::2] = 10
    x[::2, 0, 0] = 99
    y = torch.ones(4, dtype=torch.long)
    assert_exact(fisher_diagonal(model, x, y), model, x, y)


@pytest.mark.parametrize(
    ("function", "layer"),
    [
        (lambda x, a: a(x), nn.BatchNorm1d(3, track_running_stats=False)),
        (lambda x, a: a(x.flatten(1)), nn.BatchNorm1d(9, track_running_stats=False)),
        (lambda x, a: a(x).cumsum(0), linear()),
        (lambda x, a: a(x - x.mean(0)), linear()),
        (lambda x, a: F.dropout(a(x)), linear()),
        (lambda x, a: a(x)[0], nn.GRU(3, 3)),
    ],
)
@pytest.mark.parametrize("targets", [[0, 1, 2], [0, -100, 2], [0, -100, -100]])
def test_a_model_that_mixes_its_samples_gets_an_error(function, layer, targets):
    torch.manual_seed(0)
    model = nn.Sequential(FunctionModule(function, a=layer), nn.Flatten())
    with pytest.raises(ValueError, match="depends on its batch"):
        fisher_diagonal(model, torch.randn(3, 3, 3), torch.tensor(targets))
    assert model.training


class StatefulLinear(nn.Linear):
    """It merges an adapter in `eval()`, as LoRA does, and counts its calls."""

    def __init__(self):
        super().__init__(3, 3)
        self.merged = False
        self.register_buffer("calls", torch.zeros(()))

    def train(self, mode=True):
        self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        self.calls += 1
        self.last = x
        self.register_buffer("cache", x)
        return super().forward(x)


@pytest.mark.parametrize("targets", [[0, 1], [0, 7]])
def test_a_layer_with_state_is_left_as_it_was_also_after_an_error(targets):
    model = StatefulLinear()
    with pytest.raises(IndexError) if 7 in targets else nullcontext():
        fisher_diagonal(model, torch.ones(2, 3), torch.tensor(targets))
    assert model.training and not model.merged and model.calls == 0 and not hasattr(model, "last")
    assert list(model.state_dict()) == ["weight", "bias", "calls"]


def test_products_are_in_full_precision_whatever_the_callers_flags():
    seen = []
    model = FunctionModule(
        lambda x, a: seen.append(torch.get_float32_matmul_precision()) or a(x), a=linear()
    )
    torch.set_float32_matmul_precision("high")
    try:
        fisher_diagonal(model, torch.ones(2, 3), torch.arange(2))
        assert (set(seen), torch.get_float32_matmul_precision()) == ({"highest"}, "high")
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("block", ["linear", "tied"])
def test_the_exact_fisher_weighs_every_class_and_the_sampled_one_estimates_it(block):
    model, x, _ = compute_block_reference([block], samples=2)
    expected = 0
    for sample, probabilities in zip(x, model(x).detach().softmax(1), strict=True):
        for label, p in enumerate(probabilities):
            loss = F.cross_entropy(model(sample[None]), torch.tensor([label]))
            expected += p * torch.autograd.grad(loss, model[0].layers.a.weight)[0] ** 2 / len(x)
    name = "0.layers.a.weight"
    exact = fisher_diagonal(model, x.repeat(6, 1, 1), kind="exact")[name]
    torch.testing.assert_close(exact, expected)
    sampled = fisher_diagonal(model, x.repeat(2000, 1, 1), kind="sampled")[name]
    assert 0 < (sampled - expected).norm() < 0.1 * expected.norm()


def test_a_compiled_model_is_exact_and_stays_in_training():
    plain, x, y = example("mlp", "cpu")
    model = torch.compile(copy.deepcopy(plain), backend="eager")
    actual = fisher_diagonal(model, x, y)
    assert_exact({name.removeprefix("_orig_mod."): f for name, f in actual.items()}, plain, x, y)
    assert all(layer.training for layer in model.modules())


def test_a_tiny_fisher_is_not_rounded_to_zero():
    model, x, y = compute_block_reference(["linear"])
    model[0].function = lambda x, a: x + 1e-6 * a(x)
    tiny = fisher_diagonal(model, x, y)["0.layers.a.weight"]
    model[0].function = lambda x, a: x + 1e-3 * a(x)
    torch.testing.assert_close(
        1e12 * tiny, 1e6 * fisher_diagonal(model, x, y)["0.layers.a.weight"], rtol=0.02, atol=0
    )


def test_batches_of_one_are_checked_too():
    model, x, y = compute_block_reference(["embedding"])
    model[0].layers.a.scale_grad_by_freq = True
    assert_exact(fisher_diagonal(model, x, y, batch_size=1), model, x, y)


def test_a_last_batch_as_long_as_the_sequence():
    make_model_pair = FunctionModule(
        lambda x, a: sum(a(torch.cat([x, x.flip(2) ** 2])).chunk(2)), a=nn.LayerNorm(3)
    )
    model, x, y = compute_block_reference([], samples=8)
    model.insert(0, make_model_pair)
    assert_exact(fisher_diagonal(model, x, y, batch_size=5), model, x, y)


@pytest.mark.parametrize("kind", ["empirical", "exact"])
def test_one_output_under_a_softmax_is_an_error(kind):
    with pytest.raises(ValueError, match="one output"):
        fisher_diagonal(nn.Linear(3, 1), torch.ones(4, 3), torch.ones(4, 1), kind=kind)


class TwoInputs(nn.Linear):
    def forward(self, x, shift):
        return super().forward(x + shift)


def test_takes_loaders_tuples_and_dicts(capsys):
    model, (x, shift), y = TwoInputs(3, 3), torch.randn(2, 7, 3), torch.arange(7) % 3
    expected = fisher_diagonal(model, (x, shift), y)
    rows = [({"x": a, "shift": b}, c) for a, b, c in zip(x, shift, y, strict=True)]
    loaders = [DataLoader(rows, 3), DataLoader([((*a.values(),), c) for a, c in rows], 4)]
    for arguments in ({"shift": shift, "x": x}, y), *zip(loaders):
        torch.testing.assert_close(fisher_diagonal(model, *arguments, progress=True), expected)
    assert "7 samples" in capsys.readouterr().err
    mistakes = {"needs targets": [(x, shift)], "one row": [(x, shift), y[1:]], "at least one": [[]]}
    for cause, arguments in mistakes.items():
        with pytest.raises(ValueError, match=cause):
            fisher_diagonal(model, *arguments)


def pool_by_split(packed, mask):
    return torch.stack([rows.mean(0) for rows in packed.split(mask.sum(1).tolist())])


def pool_by_product(packed, mask):
    return F.one_hot(mask.nonzero()[:, 0], len(mask)).T.to(packed) @ packed


def pool_by_broadcast(packed, mask):
    return (F.one_hot(mask.nonzero()[:, 0], len(mask)).T[..., None] * packed).sum(1)


def pool_by_cumsum(packed, mask):
    ends, sums = mask.sum(1).cumsum(0), F.pad(packed.cumsum(0), (0, 0, 1, 0))
    return sums[ends] - sums[ends - mask.sum(1)]


def pool_by_einsum(packed, mask):
    return torch.einsum("pn,pc->nc", F.one_hot(mask.nonzero()[:, 0], len(mask)).to(packed), packed)


def pool_by_transposed_product(packed, mask):
    return (packed.T @ F.one_hot(mask.nonzero()[:, 0], len(mask)).to(packed)).T


def pool_by_split_of_heads(packed, mask):
    return pool_by_split(packed[:, None].repeat(1, 4, 1), mask).mean(1)


def pool_by_index_add(packed, mask):
    return packed.new_zeros(len(mask), 3).index_add(0, mask.nonzero()[:, 0], packed)


@pytest.mark.parametrize("pool", [f for name, f in globals().items() if name.startswith("pool_by")])
def test_a_model_that_drops_padding_is_exact_after_a_batch_of_equal_lengths(pool):
    torch.manual_seed(0)
    block = FunctionModule(
        lambda x, a: pool(a(x[x[..., 0] != 0]).tanh(), x[..., 0] != 0), a=linear()
    )
    model = nn.Sequential(block, linear())
    lengths = torch.tensor([5, 5, 5, 5, 5, 1, 9, 5, 9, 9, 1, 1])
    x, y = torch.randn(12, 9, 3) * (torch.arange(9) < lengths[:, None])[..., None], lengths % 3
    assert_exact(fisher := fisher_diagonal(model, x, y, batch_size=4), model, x, y)
    assert fisher.general_path_names == ["0.layers.a.weight", "0.layers.a.bias"]


@pytest.mark.parametrize("class_axis", [1, 2])
def test_the_default_loss_finds_the_only_axis_that_fits_the_targets(class_axis):
    torch.manual_seed(0)
    model = FunctionModule(lambda x, a: a(x).movedim(2, class_axis), a=linear())
    x, y = torch.randn(4, 5, 3), torch.randint(3, (4, 5))

    def loss(outputs, targets):
        return F.cross_entropy(outputs.movedim(class_axis, 1), targets, reduction="none")

    for targets in y, F.one_hot(y).float().movedim(2, class_axis):
        assert_exact(fisher_diagonal(model, x, targets), model, x, y, loss)


@pytest.mark.parametrize(
    ("input_shape", "targets", "kind"),
    [
        ((2, 3, 3), torch.zeros(2, 3).long(), "empirical"),  # as many tokens as classes
        ((2, 5, 3), None, "sampled"),
        ((2, 3), torch.tensor([[1.0, 1, 0], [0, 1, 0]]), "empirical"),  # multi-label
        ((2, 3), torch.tensor([[1, 1, 0], [0, 1, 0]]), "empirical"),
        ((2, 3), torch.tensor([[2.0, -1, 0], [0, 1, 0]]), "empirical"),  # regression
        ((2, 3), torch.tensor([0.0, 1]), "empirical"),
    ],
)
def test_the_default_loss_never_guesses(input_shape, targets, kind):
    with pytest.raises(ValueError, match="loss="):
        fisher_diagonal(linear(), torch.randn(input_shape), targets, kind=kind)


def test_the_self_check_runs_once_for_batches_of_other_sizes():
    model, x, y = compute_block_reference(["linear"], samples=11)
    batch_sizes = []
    model.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    fisher_diagonal(model, x, y, batch_size=4)
    assert batch_sizes == [4, 1, 1, 4, 3]


@pytest.mark.parametrize("name", ["cnn", "sequence", "depthwise"])
def test_autocast_takes_the_fused_path(backend, device, name):
    model, x, y = example(name, device, samples=32)
    expected = fisher_diagonal(model, x, y)
    actual = fisher_diagonal(model, x, y, backend=backend, autocast_dtype=torch.bfloat16)
    errors = torch.stack(
        [(actual[k] - value).norm() / value.norm() for k, value in expected.items()]
    )
    assert actual.general_path_names == [] and 1e-4 < errors.median() < 0.05


def test_the_result_saves_as_an_ordinary_dictionary(tmp_path):
    torch.save(fisher := fisher_diagonal(*compute_block_reference([])), tmp_path / "fisher.pt")
    assert_state_equal(torch.load(tmp_path / "fisher.pt", weights_only=True), fisher)


def test_as_many_packed_tokens_as_samples():
    torch.manual_seed(0)
    model = FunctionModule(
        lambda x, a: pool_by_index_add(a(x[x[..., 0] != 0]), x[..., 0] != 0), a=linear()
    )
    lengths = torch.tensor([1, 1, 1, 1, 0, 3, 0, 1])
    x, y = torch.randn(8, 3, 3) * (torch.arange(3) < lengths[:, None])[..., None], lengths % 3
    assert_exact(fisher_diagonal(model, x, y, batch_size=4), model, x, y)


def test_an_earlier_batch_decides_the_class_axis_of_an_ambiguous_one():
    torch.manual_seed(0)
    model = FunctionModule(lambda x, a: SimpleNamespace(logits=a(x)), a=nn.Conv1d(3, 3, 1))
    batches = [(torch.randn(4, 3, length), torch.randint(3, (4, length))) for length in (5, 3)]
    expected = fisher_diagonal(
        model, batches, loss=lambda o, y: F.cross_entropy(o.logits, y, reduction="none")
    )
    torch.testing.assert_close(fisher_diagonal(model, batches), expected)
    with pytest.raises(ValueError, match="ambiguous"):
        fisher_diagonal(model, batches[1:])


def test_a_model_that_runs_only_under_autocast():
    torch.manual_seed(0)
    model, x = nn.Sequential(linear().bfloat16().requires_grad_(False), linear()), torch.randn(6, 3)
    actual = fisher_diagonal(model, x, torch.arange(6) % 3, autocast_dtype=torch.bfloat16)
    expected = fisher_diagonal(model.float(), x, torch.arange(6) % 3)
    torch.testing.assert_close(actual, expected, rtol=0.05, atol=1e-3)
    assert actual.general_path_names == []
