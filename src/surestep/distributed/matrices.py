"""Shares out over the ranks a function that needs whole matrices. Each matrix gets one owner."""

import collections
import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from surestep._torch.tensors import is_dtensor, local_shard
from surestep.distributed.dtensors import from_shard, sharded_like, whole
from surestep.distributed.ranks import Copies, Ranks

# A matrix, and any further tensors that its owner needs with it.
Bundle = list[Tensor]
# From bundles of whole tensors and their positions in the caller's list, to as many bundles of the same shapes.
OfWholes = Callable[[list[Bundle], list[int]], list[Bundle]]


def shared_out(function: OfWholes, shards: list[Bundle], patterns: list[Bundle], copies: Copies | None) -> list[Bundle]:
    """Return this rank's part of each result, given its parts of tensors that are spread like these patterns."""
    kinds: dict[tuple[Any, ...], list[int]] = collections.defaultdict(list)
    for index, ((first, *others), (param, *_)) in enumerate(zip(shards, patterns, strict=True)):
        travels = all(other.dtype == first.dtype for other in others)
        kinds[_spread(param, copies) if travels else (None, None), first.dtype, first.device].append(index)
    results = list(shards)
    for ((group, dim), _, device), indices in kinds.items():
        own = [shards[index] for index in indices]
        like = [patterns[index] for index in indices]
        if group is None:
            wholes = function(_each(lambda *pair: whole(from_shard(*pair)), own, like), indices)
            found = _each(lambda *pair: local_shard(sharded_like(*pair)), wholes, like)
        elif dim is None:
            found = _over_copies(function, own, indices, Ranks(group, device))
        else:
            found = _over_shards(function, own, indices, like, Ranks(group, device))
        for index, result in zip(indices, found, strict=True):
            results[index] = result
    return results


def _each(function: Callable[..., Tensor], tensors: list[Bundle], patterns: list[Bundle]) -> list[Bundle]:
    return [list(map(function, *pair)) for pair in zip(tensors, patterns, strict=True)]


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


def _over_copies(function: OfWholes, bundles: list[Bundle], positions: list[int], ranks: Ranks) -> list[Bundle]:
    owned = _owned([bundle[0].shape for bundle in bundles], ranks.size)
    mine = function([bundles[i] for i in owned[ranks.rank]], [positions[i] for i in owned[ranks.rank]])
    shapes = [[tensor.shape for i in each for tensor in bundles[i]] for each in owned]
    return _in_order(owned, ranks.gather_lists(list(itertools.chain(*mine)), shapes, bundles[0][0]), bundles)


def _over_shards(
    function: OfWholes, shards: list[Bundle], positions: list[int], patterns: list[Bundle], ranks: Ranks
) -> list[Bundle]:
    owned = _owned([bundle[0].shape for bundle in patterns], ranks.size)
    mine = owned[ranks.rank]
    everyone = range(ranks.size)
    dims: list[Any] = [_spread(pattern, None)[1] for index in mine for pattern in patterns[index]]

    def parts(indices: list[int], rank: int) -> list[torch.Size]:
        return [_part(pattern, rank, ranks.size) for index in indices for pattern in patterns[index]]

    shapes = [parts(mine, rank) for rank in everyone]
    arrived = ranks.swap_lists([[t for index in each for t in shards[index]] for each in owned], shapes, shards[0][0])
    wholes = map(torch.cat, zip(*arrived, strict=True), dims)
    results = function([[next(wholes) for _ in shards[index]] for index in mine], [positions[i] for i in mine])
    cut = [
        result.split([shapes[rank][at][dims[at]] for rank in everyone], dims[at])
        for at, result in enumerate(itertools.chain(*results))
    ]
    expected = [parts(each, ranks.rank) for each in owned]
    returned = ranks.swap_lists([[pieces[rank] for pieces in cut] for rank in everyone], expected, shards[0][0])
    return _in_order(owned, returned, shards)


def _part(pattern: Tensor, rank: int, ranks: int) -> torch.Size:
    """Return the shape of a rank's shard."""
    shape = list(pattern.shape)
    dim: Any = _spread(pattern, None)[1]
    most = -(-shape[dim] // ranks)
    shape[dim] = min(most, max(0, shape[dim] - rank * most))
    return torch.Size(shape)


def _in_order(owned: list[list[int]], by_owner: list[list[Tensor]], like: list[Bundle]) -> list[Bundle]:
    tensors = itertools.chain(*by_owner)
    found = {index: [next(tensors).view(each.shape) for each in like[index]] for index in itertools.chain(*owned)}
    return [found[index] for index in range(len(found))]
