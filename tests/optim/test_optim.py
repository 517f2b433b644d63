"""The two optimizers in other people's training loops, against autograd and `torch.optim.Adam`."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tmn_ref import ConsolidatedAdam, MaskedAdam, fisher_diagonal
from tmn_ref.optim import Schedule, compute_linear_decay

pytestmark = pytest.mark.usefixtures("two_threads")


def make_model_pair(device):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Conv2d(5, 2, 1), nn.Flatten(), nn.Linear(8, 3))
    net.to(device, memory_format=torch.channels_last)
    return net, copy.deepcopy(net)


def compute_loss(net, step):
    x = torch.randn(4, 3, 4, 4, generator=torch.Generator().manual_seed(step))
    return net(x.to(net[0].weight.device)).square().mean()


def train(net, optimizer, steps, extra=lambda: 0):
    for step in steps:
        optimizer.zero_grad()
        (compute_loss(net, step) + extra()).backward()
        optimizer.step()


def assert_model_pair_equal(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=1e-4, atol=1e-5)


def test_groups_schedulers_and_missing_gradients_act_as_in_adam(backend, device):
    nets = make_model_pair(device)
    for net, kind, more in zip(
        nets, (torch.optim.Adam, ConsolidatedAdam), ({}, {"backend": backend}), strict=True
    ):
        groups = [{"params": net[:2].parameters(), "weight_decay": 0.1}]
        optimizer = kind(groups, **more)
        optimizer.add_param_group({"params": net[3].parameters(), "eps": 1e-3})
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.01, 0.03], total_steps=8)
        for step in range(7):
            net[1].weight.requires_grad_(step % 3 != 1)
            train(net, optimizer, [step])
            scheduler.step()
    assert_model_pair_equal(*nets)


def test_consolidate_adds_the_penalty_from_then_on(backend, device):
    reference_model, fused_model = make_model_pair(device)
    fisher = {
        name: torch.rand(p.shape)
        for name, p in reference_model.named_parameters()
        if "3" not in name
    }
    adam = torch.optim.Adam(reference_model.parameters(), 0.01)
    optimizer = ConsolidatedAdam(
        fused_model.named_parameters(), 0.01, strength=7.0, backend=backend
    )
    for first in 0, 3:  # the second Fisher replaces the first
        named, anchors = (
            dict(reference_model.named_parameters()),
            copy.deepcopy(reference_model.state_dict()),
        )

        def penalty(named=named, anchors=anchors):
            terms = [f.to(device) * (named[n] - anchors[n]) ** 2 for n, f in fisher.items()]
            return 7 * sum(term.sum() for term in terms)

        optimizer.consolidate(fisher)
        train(reference_model, adam, range(first, first + 3), penalty)
        train(fused_model, optimizer, range(first, first + 3))
        assert_model_pair_equal(reference_model, fused_model)
        del fisher["0.weight" if first else "1.weight"]


@pytest.mark.parametrize("how", ["state_dict", "deepcopy"])
def test_a_saved_optimizer_resumes_exactly(backend, device, how):
    net, later = make_model_pair(device)
    optimizer = ConsolidatedAdam(net.named_parameters(), 0.01, strength=50.0, backend=backend)
    optimizer.consolidate({name: torch.ones_like(p) for name, p in net.named_parameters()})
    train(net, optimizer, range(2))
    if how == "deepcopy":
        later, resumed = copy.deepcopy((net, optimizer))
    else:
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        later.load_state_dict(net.state_dict())
        later.to(memory_format=torch.contiguous_format)
        resumed = ConsolidatedAdam(later.named_parameters(), backend=backend)
        train(copy.deepcopy(later), resumed, range(1))
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    train(net, optimizer, range(2, 5))
    train(later, resumed, range(2, 5))
    assert_model_pair_equal(net, later)


def test_it_resumes_from_the_state_of_torch_adam():
    reference_model, fused_model = make_model_pair("cpu")
    adam = torch.optim.Adam(reference_model.parameters(), 0.01)
    train(reference_model, adam, range(2))
    fused_model.load_state_dict(reference_model.state_dict())
    optimizer = ConsolidatedAdam(fused_model.parameters())
    optimizer.load_state_dict(copy.deepcopy(adam.state_dict()))
    train(reference_model, adam, range(2, 4))
    train(fused_model, optimizer, range(2, 4))
    assert_model_pair_equal(reference_model, fused_model)


def test_any_strides_of_weights_and_gradients(backend, device):
    torch.manual_seed(0)
    whole, grad = torch.randn(2, 30, 30, device=device)
    expected = whole.clone()
    expected[:, ::2] -= 0.1 * grad[:15].T.sign()
    weight = nn.Parameter(whole[:, ::2])
    weight.grad = grad[:15].T
    ConsolidatedAdam([weight], lr=0.1, backend=backend).step()
    torch.testing.assert_close(whole, expected, rtol=1e-3, atol=1e-3)


def test_masked_adam_is_equations_7_and_9(backend, device):
    reference_model, fused_model = make_model_pair(device)
    names = "0.weight", "3.weight"
    frozen = {
        n: torch.rand(reference_model.get_parameter(n).shape, device=device) < 0.5 for n in names
    }
    embeddings = {n: torch.zeros(f.shape, device=device) for n, f in frozen.items()}
    trained_embeddings = {n: e.clone().requires_grad_() for n, e in embeddings.items()}
    adam = torch.optim.Adam([*reference_model.parameters(), *trained_embeddings.values()], 0.01)
    optimizer = MaskedAdam(
        fused_model.named_parameters(),
        0.01,
        embeddings=embeddings,
        frozen=frozen,
        sparsity=0.5,
        backend=backend,
    )

    def compute_masked_loss(net, masks, step):
        weights = {name: net.get_parameter(name) * mask for name, mask in masks.items()}
        return torch.func.functional_call(net, weights, x.roll(step)).square().mean()

    x = torch.randn(4, 3, 4, 4, device=device)
    for step in range(4):
        optimizer.scale = scale = 2.0 + step
        masks = {name: torch.sigmoid(scale * e) for name, e in trained_embeddings.items()}
        r_m = torch.cat([masks[name][~frozen[name]] for name in names]).mean()
        before = copy.deepcopy(reference_model.state_dict())
        adam.zero_grad()
        (compute_masked_loss(reference_model, masks, step) + 0.5 * r_m).backward()
        adam.step()
        for name in names:
            reference_model.get_parameter(name).data[frozen[name]] = before[name][frozen[name]]
        masks = {name: torch.sigmoid(scale * e) for name, e in embeddings.items()}
        optimizer.minimise(compute_masked_loss(fused_model, masks, step))
    assert_model_pair_equal(reference_model, fused_model)
    torch.testing.assert_close(embeddings, trained_embeddings, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("fisher", "cause"),
    [
        ({"wieght": torch.ones(2, 2)}, "'wieght', which is not in the optimizer"),
        ({"weight": torch.ones(4)}, r"shape \(2, 2\), got \(4,\)"),
        ({"bias": torch.ones(2), "weight": -torch.ones(2, 2)}, "non-negative"),
        ({"weight": torch.full((2, 2), torch.nan)}, "finite"),
    ],
)
def test_a_wrong_fisher_is_named_and_changes_nothing(fisher, cause):
    optimizer = ConsolidatedAdam(nn.Linear(2, 2).named_parameters())
    with pytest.raises(ValueError, match=cause):
        optimizer.consolidate(fisher)
    assert not optimizer.state


def test_unsupported_options_raise():
    net = nn.Embedding(3, 2, sparse=True)
    mistakes = {
        "named_parameters": lambda: ConsolidatedAdam(net.parameters()).consolidate(
            {"weight": net.weight}
        ),
        "sparse": lambda: ConsolidatedAdam(net.parameters()).minimise(net(torch.arange(2)).sum()),
        "lr must be": lambda: ConsolidatedAdam(net.parameters(), lr=-1),
        "betas must be": lambda: MaskedAdam(net.parameters(), betas=(1.0, 0.9)),
        "amsgrad": lambda: ConsolidatedAdam([{"params": net.parameters(), "amsgrad": True}]),
        "trained twice": lambda: MaskedAdam(
            net.named_parameters(), embeddings={"weight": net.weight}
        ),
        "maximize": lambda: ConsolidatedAdam(net.parameters()).load_state_dict(
            torch.optim.Adam(net.parameters(), maximize=True).state_dict()
        ),
        "differentiable": lambda: MaskedAdam(net.parameters(), differentiable=True),
        "got torch.float16": lambda: ConsolidatedAdam(nn.Linear(1, 1).half().parameters()),
        "got torch.complex64": lambda: MaskedAdam(nn.Linear(1, 1, dtype=torch.cfloat).parameters()),
    }
    for cause, mistake in mistakes.items():
        with pytest.raises(ValueError, match=cause):
            mistake()


def test_flags_that_change_later_are_followed():
    layer, frozen = nn.Linear(2, 2), torch.zeros(2, 2, dtype=torch.bool)
    optimizer = MaskedAdam(layer.named_parameters(), frozen={"weight": frozen})
    optimizer.minimise(layer(torch.ones(2)).sum())
    layer(torch.ones(2)).sum().backward()
    frozen[0], before = True, copy.deepcopy(layer)
    layer.bias.requires_grad_(False)
    optimizer.minimise(layer(torch.ones(2)).sum())
    assert torch.equal(layer.weight == before.weight, frozen)
    assert torch.equal(layer.bias, before.bias)


def test_a_parameter_has_no_fisher_until_one_names_it_and_then_keeps_its_buffer():
    layer = nn.Linear(2, 2)
    optimizer = ConsolidatedAdam(layer.named_parameters())
    optimizer.minimise(layer(torch.ones(2)).sum())
    optimizer.consolidate({"bias": torch.ones(2)})
    assert optimizer.state[layer.weight].keys() == {"step", "exp_avg", "exp_avg_sq"}
    buffer = optimizer.state[layer.bias]["fisher"]
    optimizer.consolidate({"bias": torch.full((2,), 3.0)})
    assert buffer.tolist() == [3, 3]


def test_accumulate_adds_fishers_and_anchors_override_the_weights():
    layer = nn.Linear(2, 1)
    groups = [
        {"params": [("weight", layer.weight)], "strength": 10},
        {"params": [("bias", layer.bias)]},
    ]
    optimizer = ConsolidatedAdam(groups, strength=2.0)
    assert optimizer.compute_penalty() == 0
    optimizer.consolidate({"weight": torch.tensor([[1.0, 2]]), "bias": torch.tensor([5.0])})
    anchors = {"weight": layer.weight + torch.tensor([1.0, 2]), "bias": layer.bias + 1}
    optimizer.consolidate({"weight": torch.tensor([[2.0, 2]])}, accumulate=True, anchors=anchors)
    assert optimizer.compute_penalty().item() == pytest.approx(10 * (3 * 1 + 4 * 4) + 2 * 5)
    optimizer.consolidate({"weight": torch.ones(1, 2)}, anchors=anchors)
    assert optimizer.compute_penalty().item() == pytest.approx(10 * (1 + 4))
    optimizer.consolidate({}, accumulate=True)
    assert optimizer.compute_penalty() == 0


def test_consolidate_takes_its_own_state_and_accumulates_small_values_in_bfloat16():
    weight = nn.Parameter(torch.ones(2000, dtype=torch.bfloat16))
    optimizer = ConsolidatedAdam([weight])
    optimizer.consolidate({weight: torch.ones(2000)})
    optimizer.consolidate({weight: optimizer.state[weight]["fisher"]})
    for _ in range(100):
        optimizer.consolidate({weight: torch.full((2000,), 0.003)}, accumulate=True)
    assert optimizer.state[weight]["fisher"].float().mean().item() == pytest.approx(1.3, abs=0.01)


def test_an_optimizer_without_names_takes_a_fisher_diagonal_or_parameters_as_keys():
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    fisher = fisher_diagonal(net, torch.randn(8, 3), torch.arange(8) % 3)
    for importance in fisher, {net.get_parameter(name): value for name, value in fisher.items()}:
        optimizer = ConsolidatedAdam(list(net.parameters())[::-1])
        optimizer.consolidate(importance)
        assert all(
            torch.equal(optimizer.state[p]["fisher"], fisher[n]) for n, p in net.named_parameters()
        )


@pytest.mark.parametrize("optimizer_class", [ConsolidatedAdam, MaskedAdam])
def test_small_updates_move_bfloat16_weights_on_average(backend, device, optimizer_class):
    weight = nn.Parameter(torch.ones(1024, dtype=torch.bfloat16, device=device))
    weight.grad = torch.ones_like(weight)
    optimizer = optimizer_class([weight], lr=1e-4, backend=backend)
    for _ in range(500):
        optimizer.step()
    assert 1 - weight.float().mean().item() == pytest.approx(0.05, abs=0.002)


def test_minimise_runs_gradient_hooks_and_trains_a_reentrant_checkpoint():
    block, calls = nn.Linear(2, 2), []
    block.bias.register_post_accumulate_grad_hook(calls.append)
    before = block.weight.detach().clone()
    output = checkpoint(block, torch.ones(2, requires_grad=True), use_reentrant=True)
    ConsolidatedAdam(block.parameters()).minimise(output.sum())
    assert len(calls) == 1 and (block.weight != before).all()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_graph_follows_the_learning_rate_and_a_later_fisher():
    weights = [nn.Parameter(torch.ones(3000, device="cuda")) for _ in range(2)]
    lr = torch.tensor(0.1, device="cuda")
    captured, eager = (ConsolidatedAdam([w], lr, capturable=True) for w in weights)
    for weight, optimizer in zip(weights, (captured, eager), strict=True):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured.step()
    for weight, optimizer in zip(weights, (captured, eager), strict=True):
        optimizer.consolidate({weight: torch.full_like(weight, 9.0)})
    for _ in range(3):
        lr *= 2
        graph.replay()
        eager.step()
    assert torch.equal(*weights)
    optimizer = ConsolidatedAdam([weight])
    optimizer.step()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()
    with pytest.raises(RuntimeError, match="capturable=True"):
        optimizer.consolidate({weight: torch.ones_like(weight)})


def test_a_schedule_changes_its_tensors_in_place():
    schedule = Schedule(
        {"lr": compute_linear_decay(4, 0.5), "s": torch.arange(4.0)}, torch.device("cpu")
    )
    lr, seen = schedule["lr"], []
    for _ in range(4):
        schedule.advance()
        seen.append((lr.item(), schedule["s"].item()))
    assert seen == [(1, 0), (1, 1), (1, 2), (0.5, 3)]
