"""Scopes around the Fisher: they prepare the caller's model, and restore it exactly afterwards.

Under DistributedDataParallel and FSDP2 each rank sums locally, and one reduction follows.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import checkpoint

from ..runtime import full_precision


@contextmanager
def preserve_module_state(model: nn.Module) -> Iterator[None]:
    """A scope in eval mode and full precision, with gradients enabled."""
    device = next(p for p in model.parameters() if p.requires_grad).device
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(full_precision())
        for layer in model.modules():  # all first: a compiled model's wrapper sets its child's flag
            stack.callback(snapshot_module(layer))
        for layer in model.modules():
            layer.training = False  # not `eval()`, in which some layers merge their weights
            if isinstance(layer, nn.RNNBase) and torch.backends.cudnn.enabled:
                torch.backends.cudnn.enabled = False  # it has no backward pass in eval mode
                stack.callback(setattr, torch.backends.cudnn, "enabled", True)
        # Checkpoints hide their layers, or their saved inputs, from the rules. So bypass them.
        if "apply" not in vars(checkpoint.CheckpointFunction):
            function: Any = checkpoint.CheckpointFunction
            function.apply = staticmethod(lambda run, _, *inputs: run(*inputs))
            stack.callback(delattr, function, "apply")
        for name in [name for name in vars(checkpoint) if "without_reentrant_generator" in name]:
            stack.callback(setattr, checkpoint, name, getattr(checkpoint, name))
            setattr(checkpoint, name, lambda *_, **__: (step for step in [None]))
        yield


def snapshot_module(layer: nn.Module) -> Callable[[], None]:
    """A function that puts the layer's attributes, mode and buffers back as they are now."""
    restore_tables = snapshot_tables(
        [vars(layer), layer._buffers, layer._parameters, layer._modules]
    )
    tensors = list(layer.buffers(recurse=False))
    if getattr(layer, "max_norm", None) is not None:  # an embedding that `forward` renormalizes
        tensors += layer.parameters(recurse=False)
    copies = [(t, t.detach().clone()) for t in tensors if t.layout == torch.strided]

    def restore() -> None:
        restore_tables()
        for tensor, copy in copies:
            if not torch.equal(tensor, copy):
                tensor.data = tensor.data.copy_(copy) if tensor.shape == copy.shape else copy

    return restore


def snapshot_tables(tables: list[Any]) -> Callable[[], None]:
    """A function that restores the entries of these dictionaries."""
    copies = [(table, dict(table)) for table in tables]

    def restore() -> None:
        for table, copy in copies:
            table.clear()
            table.update(copy)

    return restore


@contextmanager
def localize_module(module: nn.Module) -> Iterator[list[Any]]:
    """Make the module run without collective operations, so that shards may differ in size.

    FSDP2's parameters are gathered meanwhile. Yields the process groups that share the data.
    """
    process_groups = []
    layers: list[Any] = list(module.modules())
    if any(type(layer).__name__ == "FullyShardedDataParallel" for layer in layers):
        raise ValueError(
            "FullyShardedDataParallel is not supported: use fully_shard, or an unsharded copy"
        )
    with ExitStack() as stack:
        for layer in layers:
            if isinstance(layer, DistributedDataParallel):
                process_groups = [layer.process_group]
                stack.callback(snapshot_tables([vars(layer)]))
                vars(layer)["forward"] = layer.module
            elif hasattr(layer, "reshard"):
                layer.reshard()
                for hooks in layer._forward_pre_hooks, layer._forward_hooks:
                    stack.callback(snapshot_tables([hooks]))
                    for key, hook in list(hooks.items()):
                        if getattr(getattr(hook, "func", hook), "__module__", "").startswith(
                            "torch.distributed"
                        ):
                            del hooks[key]
        gathered = {}
        for name, parameter in module.named_parameters():
            if mesh := getattr(parameter, "device_mesh", None):
                is_data_parallel = all(p.is_replicate() for p in parameter.placements[:-1])  # type: ignore[attr-defined]
                if not (is_data_parallel and any(hasattr(layer, "reshard") for layer in layers)):
                    raise ValueError(
                        f"{name} is sharded by tensor parallelism, which is not supported: "
                        "compute the Fisher on an unsharded copy, and pass that to consolidate"
                    )
                process_groups = mesh.get_all_groups()
                whole = parameter.detach().full_tensor()  # type: ignore[attr-defined]
                gathered[parameter] = nn.Parameter(whole, parameter.requires_grad)
        for layer in layers if gathered else ():
            stack.callback(snapshot_tables([layer._parameters]))
            layer._parameters.update({k: gathered.get(p, p) for k, p in layer._parameters.items()})
        yield process_groups


@contextmanager
def sum_over_ranks(
    process_groups: list[Any], get_totals: Callable[[], dict[str, Tensor]], sample_count: Tensor
) -> Iterator[None]:
    """On exit, reduce the totals and `sample_count` in place. If one rank raises, all do."""

    def all_reduce(tensor: Tensor) -> Tensor:
        contiguous = tensor.contiguous()
        for group in process_groups:
            dist.all_reduce(contiguous, group=group)
        return tensor.copy_(contiguous)

    try:
        yield
    except Exception:
        all_reduce(torch.ones_like(sample_count))
        raise
    if process_groups:
        if all_reduce(torch.zeros_like(sample_count)):
            raise RuntimeError("fisher_diagonal failed on another rank")
        for tensor in sample_count, *get_totals().values():
            all_reduce(tensor)
