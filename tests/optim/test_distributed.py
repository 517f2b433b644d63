"""EWC on two gloo ranks, against one process."""

import copy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import run_python
from torch import nn

from tmn_ref import ConsolidatedAdam, MaskedAdam, fisher_diagonal


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(4, 5),
        nn.Tanh(),
        nn.LayerNorm(5),
        nn.Linear(5, 3),
        nn.Linear(3, 1),
        nn.Linear(1, 3),
    )


def wrap_model(model, mode):
    from torch.distributed.fsdp import fully_shard

    if mode == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(model, optimizer, x, y):
    for _ in range(4):
        optimizer.minimise(F.cross_entropy(model(x), y))


def assert_same_weights(actual, expected):
    from tmn_ref.sharding import gather_shards

    weights = [gather_shards(p.detach()) for p in actual.parameters()]
    torch.testing.assert_close(weights, list(expected.parameters()), rtol=1e-4, atol=1e-5)


def check_ewc(mode, rank, directory):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import (
        StateDictOptions,
        get_state_dict,
        set_state_dict,
    )

    options = StateDictOptions(flatten_optimizer_state_dict=mode == "ddp")

    def build_optimizer(model):
        options = {"weight_decay": 0.1, "decoupled_weight_decay": True, "strength": 50.0}
        return ConsolidatedAdam(model.named_parameters(), 0.02, **options)

    def get_checkpoint(model, optimizer):
        state_dicts = get_state_dict(model, optimizer, options=options)
        return dict(zip(("model", "optimizer"), state_dicts, strict=True))

    single, model = make_model(), wrap_model(make_model(), mode)
    single_optimizer, optimizer = build_optimizer(single), build_optimizer(model)
    x, y = torch.randn(3, 20, 4), torch.randint(3, (3, 20))
    for task, split in enumerate([20, 13, 1]):  # the Fisher's shards differ in size; one is empty
        train(single, single_optimizer, x[task], y[task])
        train(model, optimizer, x[task, rank::2], y[task, rank::2])
        assert_same_weights(model, single)
        torch.testing.assert_close(optimizer.compute_penalty(), single_optimizer.compute_penalty())
        assert all(launch.backend == "numba" for launch in optimizer._plans[0].launches)
        assert not optimizer._plans[0].reference_rows

        checkpoint.save(get_checkpoint(model, optimizer), checkpoint_id=f"{directory}/{mode}{task}")
        model = wrap_model(make_model(), mode)
        state = get_checkpoint(model, optimizer := build_optimizer(model))
        checkpoint.load(state, checkpoint_id=f"{directory}/{mode}{task}")
        set_state_dict(
            model,
            optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
            options=options,
        )
        assert all(("fisher" in each) == (task > 0) for each in optimizer.state.values())

        shard = slice(split, None) if rank else slice(split)
        expected = fisher_diagonal(single, x[task], y[task])
        actual = fisher_diagonal(model, x[task, shard], y[task, shard], batch_size=4)
        torch.testing.assert_close(list(actual.values()), list(expected.values()))
        assert actual.general_path_names == []
        single_optimizer.consolidate(expected, accumulate=True)
        optimizer.consolidate(actual, accumulate=True)
    if mode == "fsdp":
        assert optimizer.state[model[0].weight]["fisher"].to_local().shape == (3 - rank, 4)
    with pytest.raises(RuntimeError if rank else IndexError):
        fisher_diagonal(model, x[0], y[0] + 9 * (1 - rank))


def check_sharded_masks(dtype):
    from tmn_ref.sharding import match_sharding

    single = make_model().to(dtype)
    model, frozen = wrap_model(copy.deepcopy(single), "fsdp"), torch.rand(5, 4) < 0.5
    x, y, before = torch.randn(8, 4).to(dtype), torch.randint(3, (8,)), single[0].weight.clone()
    for each in single, model:
        weight = each[0].weight
        masks = {
            "embeddings": {weight: torch.zeros_like(weight)},
            "frozen": {weight: match_sharding(frozen, weight)},
        }
        train(each, MaskedAdam(each.parameters(), 0.1, sparsity=1.0, **masks), x, y)
    assert torch.equal(model[0].weight.full_tensor() == before, frozen)
    if dtype == torch.float32:
        assert_same_weights(model, single)


def run_rank(rank, directory):
    dist.init_process_group(
        "gloo", init_method=f"file://{directory}/store", rank=rank, world_size=2
    )
    for mode in "ddp", "fsdp":
        check_ewc(mode, rank, directory)
    for dtype in torch.float32, torch.bfloat16:
        check_sharded_masks(dtype)
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_ddp_and_fsdp2_train_resume_and_consolidate_as_one_process_does(tmp_path):
    script = f"""
import sys, torch
sys.path[:0] = {[str(Path(__file__).parents[i]) for i in (0, 1)]}
from test_distributed import run_rank
torch.multiprocessing.spawn(run_rank, args=(sys.argv[1],), nprocs=2)
"""
    result = run_python("-c", script, tmp_path, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0, result.stderr
