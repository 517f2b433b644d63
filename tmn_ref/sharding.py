"""Tensors that FSDP2 has sharded, as `DTensor`s. Each function passes a plain tensor through."""

from typing import Any

from torch import Tensor
lazy from torch.distributed.tensor import distribute_tensor


def gather_shards(tensor: Any) -> Tensor:
    """The whole tensor. For a sharded one this is a collective operation."""
    return tensor.full_tensor() if hasattr(tensor, "placements") else tensor


def get_local_shard(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor)


def match_sharding(tensor: Any, param: Any) -> Tensor:
    """`tensor` on the device of `param`, and sharded like it. All ranks must hold the same one."""
    if not hasattr(param, "placements"):
        return gather_shards(tensor).to(param.device)
    if hasattr(tensor, "placements"):
        return tensor.redistribute(param.device_mesh, param.placements)
    return distribute_tensor(
        tensor.detach(), param.device_mesh, param.placements, src_data_rank=None
    )


def unwrap_shards(columns: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """Replace each sharded operand of an elementwise update by this rank's shard."""
    params = columns["param"]
    if not any(hasattr(kind, "placements") for kind in set(map(type, params))):
        return columns
    # Under tensor parallelism a gradient can be a partial sum.
    grads = [
        grad
        if getattr(grad, "placements", None) == getattr(param, "placements", None)
        else match_sharding(grad, param)
        for param, grad in zip(params, columns["grad"], strict=True)
    ]
    return {
        name: list(map(get_local_shard, column))
        for name, column in (columns | {"grad": grads}).items()
    }
