"""Shares out over the ranks a function that needs whole matrices. Each matrix gets one owner."""

import collections
import heapq
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from surestep._torch.tensors import is_dtensor, local_shard
from surestep.distributed.dtensors import from_shard, sharded_like, whole
from surestep.distributed.ranks import Copies, Ranks

# From whole tensors and their positions in the caller's list, to as many tensors of the same shapes.
OfWholes = Callable[[list[Tensor], list[int]], list[Tensor]]


def shared_out(
    function: OfWholes, shards: Sequence[Tensor], params: Sequence[Tensor], copies: Copies | None
) -> list[Tensor]:
    """Return this rank's part of each result, given its parts of tensors that are spread like these parameters."""
    kinds: dict[tuple[Any, ...], list[int]] = collections.defaultdict(list)
    for index, (shard, param) in enumerate(zip(shards, params, strict=True)):
        kinds[_spread(param, copies), shard.dtype, shard.device].append(index)
    results = list(shards)
    for ((group, dim), *_), indices in kinds.items():
        own = [shards[index] for index in indices]
        patterns = [params[index] for index in indices]
        if group is None:
            wholes = function([whole(from_shard(*pair)) for pair in zip(own, patterns, strict=True)], indices)
            found = [local_shard(sharded_like(*pair)) for pair in zip(wholes, patterns, strict=True)]
        elif dim is None:
            found = _over_copies(function, own, indices, Ranks(group, own[0].device))
        else:
            shapes = [pattern.shape for pattern in patterns]
            found = _over_shards(function, own, indices, shapes, dim, Ranks(group, own[0].device))
        for index, result in zip(indices, found, strict=True):
            results[index] = result
    return results


def _spread(param: Any, copies: Copies | None) -> tuple[Any, int | None]:
    """Return the group that shares the work, and the dimension that it divides. Without one, each rank does it all."""
    if not is_dtensor(param):
        return (copies.ranks.group if copies and copies.ranks.size > 1 and id(param) in copies.ids else None), None
    divided = [(dim, place) for dim, place in enumerate(param.placements) if not place.is_replicate()]
    if len(divided) != 1 or type(divided[0][1]).__name__ != "Shard":
        return None, None
    return param.device_mesh.get_group(divided[0][0]), divided[0][1].dim


def _owned(shapes: Sequence[torch.Size], ranks: int) -> list[list[int]]:
    """Return each rank's matrices: the costliest first, each to the rank with the least work."""
    costs = [shape.numel() * min(shape[0], math.prod(shape[1:])) for shape in shapes]
    owned: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for index in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        load, rank = loads[0]
        owned[rank].append(index)
        heapq.heapreplace(loads, (load + costs[index], rank))
    return owned


def _over_copies(function: OfWholes, tensors: list[Tensor], positions: list[int], ranks: Ranks) -> list[Tensor]:
    owned = _owned([tensor.shape for tensor in tensors], ranks.size)
    mine = function([tensors[i] for i in owned[ranks.rank]], [positions[i] for i in owned[ranks.rank]])
    arrived = ranks.gather_lists(mine, [[tensors[i].shape for i in each] for each in owned], tensors[0])
    return _in_order(owned, arrived)


def _over_shards(
    function: OfWholes, shards: list[Tensor], positions: list[int], shapes: list[torch.Size], dim: int, ranks: Ranks
) -> list[Tensor]:
    owned = _owned(shapes, ranks.size)
    mine = owned[ranks.rank]
    everyone = range(ranks.size)

    def part(index: int, rank: int) -> torch.Size:
        length = shapes[index][dim]
        most = -(-shapes[index][dim] // ranks.size)
        return torch.Size((*shapes[index][:dim], min(most, max(0, length - rank * most)), *shapes[index][dim + 1 :]))

    parts = [[part(index, rank) for index in mine] for rank in everyone]
    arrived = ranks.swap_lists([[shards[index] for index in each] for each in owned], parts, shards[0])
    results = function([torch.cat(pieces, dim) for pieces in zip(*arrived, strict=True)], [positions[i] for i in mine])
    cut = [result.split([parts[rank][at][dim] for rank in everyone], dim) for at, result in enumerate(results)]
    expected = [[part(index, ranks.rank) for index in each] for each in owned]
    returned = ranks.swap_lists([[pieces[rank] for pieces in cut] for rank in everyone], expected, shards[0])
    return [tensor.view(shard.shape) for tensor, shard in zip(_in_order(owned, returned), shards, strict=True)]


def _in_order(owned: list[list[int]], by_owner: list[list[Tensor]]) -> list[Tensor]:
    found = {i: tensor for pair in zip(owned, by_owner, strict=True) for i, tensor in zip(*pair, strict=True)}
    return [found[index] for index in range(len(found))]
