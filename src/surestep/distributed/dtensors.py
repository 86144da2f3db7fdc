"""Sums and exchanges over the shards of DTensors."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from surestep._torch.tensors import is_dtensor, local_shard
from surestep.distributed.ranks import Ranks


class ShardGroups:
    """The groups across which a list of tensors, plain ones among them, is divided.

    Adding a value per tensor over all these groups counts it once per copy. `weights` cancel that.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._groups = list(map(Ranks, dict.fromkeys(group for tensor in tensors for group in _shard_groups(tensor))))
        total = math.prod(ranks.size for ranks in self._groups)
        self.weights = tuple(shard_count(tensor) / total for tensor in tensors)

    def sum_(self, tensor: Tensor) -> Tensor:
        for ranks in self._groups:
            ranks.sum_(tensor)
        return tensor

    def stack(self, tensor: Tensor) -> Tensor:
        for ranks in self._groups:
            tensor = ranks.stack(tensor)
        return tensor


def _shard_groups(tensor: Any) -> tuple[Any, ...]:
    """Return the process groups across which a tensor's elements are divided; none for a plain tensor."""
    if not is_dtensor(tensor):
        return ()
    return tuple(map(tensor.device_mesh.get_group, _divided_along(tensor.device_mesh, tensor.placements)))


def _divided_along(mesh: Any, placements: Sequence[Any]) -> list[int]:
    if mesh.get_coordinate() is None:
        return []
    return [dim for dim, place in enumerate(placements) if not (place.is_replicate() or place.is_partial())]


def shard_count(tensor: Any) -> int:
    return _shard_count(tensor.device_mesh, tensor.placements) if is_dtensor(tensor) else 1


@functools.lru_cache(maxsize=64)
def _shard_count(mesh: Any, placements: tuple[Any, ...]) -> int:
    return math.prod(map(mesh.size, _divided_along(mesh, placements)))


def without_partial(tensor: Any) -> Tensor:
    """Return a tensor whose shards hold true values: the ranks' terms of a `Partial` DTensor are added up."""
    if not is_dtensor(tensor) or not any(place.is_partial() for place in tensor.placements):
        return tensor
    from torch.distributed.tensor import Replicate

    return _redistributed(tensor, [Replicate() if place.is_partial() else place for place in tensor.placements])


def placed_like(tensor: Any, pattern: Any) -> Tensor:
    """Return a gradient sharded like its parameter."""
    if not is_dtensor(tensor) or tensor.placements == pattern.placements:
        return tensor
    return _redistributed(tensor, pattern.placements)


def _redistributed(tensor: Any, placements: Sequence[Any]) -> Tensor:
    with torch.no_grad():
        return tensor.redistribute(placements=placements, async_op=False)


def whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def compute_device(tensor: Any) -> torch.device:
    """Return where a parameter is computed with. FSDP2 may keep it on the CPU between uses."""
    if (
        type(tensor) is nn.Parameter
        or not is_dtensor(tensor)
        or not tensor.is_cpu
        or tensor.device_mesh.device_type == "cpu"
    ):
        return tensor.device
    kind = tensor.device_mesh.device_type
    return torch.device(kind, torch.get_device_module(kind).current_device())


def device_of(modules: Sequence[nn.Module]) -> torch.device | None:
    return next((compute_device(param) for module in modules for param in module.parameters()), None)


def sharded_like(value: Any, pattern: Any) -> Any:
    """Return this rank's part of a whole tensor that has a DTensor's shape. Anything else stays as it is."""
    if not (isinstance(value, Tensor) and is_dtensor(pattern)) or is_dtensor(value) or value.shape != pattern.shape:
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value.to(pattern.device), pattern.device_mesh, pattern.placements, src_data_rank=None)


def sharded_along(dim: int, value: Any, pattern: Any) -> Tensor:
    """Return a tensor of any shape, divided along `dim` over the ranks that divide `pattern`."""
    if not is_dtensor(pattern):
        return whole(value)
    from torch.distributed.tensor import Shard, distribute_tensor

    placements = tuple(place if place.is_replicate() else Shard(dim) for place in pattern.placements)
    if is_dtensor(value) and (value.device_mesh, value.placements) == (pattern.device_mesh, placements):
        return value
    shards = distribute_tensor(whole(value), pattern.device_mesh, placements, src_data_rank=None)
    return shards.clone()  # A shard may be a view that keeps the whole alive.


def from_shard(shard: Tensor, pattern: Any) -> Tensor:
    """Return the tensor, sharded like `pattern`, of which this is this rank's part."""
    if not is_dtensor(pattern):
        return shard
    result = torch.empty_like(pattern.detach(), dtype=shard.dtype)
    local_shard(result).copy_(shard)
    return result
