"""Picks the strategy for a model from the wrappers that it has."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from surestep._torch.modules import all_modules
from surestep._torch.tensors import is_dtensor
from surestep.distributed.dtensors import device_of
from surestep.distributed.fsdp import FsdpModules
from surestep.distributed.ranks import RankLayout, Ranks, world_size
from surestep.distributed.strategies.base import Strategy
from surestep.distributed.strategies.ddp import DDP, ddp_copies, ddp_modules
from surestep.distributed.strategies.fsdp import FSDP2
from surestep.distributed.strategies.parallel import Parallel

_COMPOSABLE_DDP = "torch.distributed._composable.replicate"


class _DDPAndFSDP2(DDP, FSDP2):
    """Some of a guard's modules are replicated, and others sharded."""


def strategy_for(roots: Sequence[nn.Module]) -> Strategy:
    _refuse_other_wrappers(all_modules(roots))
    ddp = ddp_modules(roots)
    shards = FsdpModules(roots)
    params: list[Any] = [param for root in roots for param in root.parameters() if is_dtensor(param)]
    meshes = list(dict.fromkeys(param.device_mesh for param in params))
    if not (ddp or shards.modules or meshes):
        return Strategy()
    layout = RankLayout(_all_ranks(roots, ddp, meshes), copies=ddp_copies(roots))
    if ddp:
        return (_DDPAndFSDP2 if shards.modules else DDP)(roots, layout, ddp, shards)
    return (FSDP2 if shards.modules else Parallel)(roots, layout, ddp, shards)


def _refuse_other_wrappers(modules: Sequence[nn.Module]) -> None:
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in modules):
        raise ValueError("The first FSDP is not supported. Shard with torch.distributed.fsdp.fully_shard instead.")
    if any(kind.__module__ == _COMPOSABLE_DDP for module in modules for kind in type(module).__mro__):
        raise ValueError("torch's composable replicate() is not supported. Wrap in DistributedDataParallel instead.")


def _all_ranks(roots: Sequence[nn.Module], ddp: Sequence[Any], meshes: Sequence[Any]) -> Ranks:
    device = device_of(roots)
    if not meshes:
        return Ranks(ddp[0].process_group if ddp else None, device)
    if ddp:
        return Ranks.among(range(world_size()), device)
    members = {rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()}
    lines = [mesh for mesh in meshes if mesh.ndim == 1 and mesh.size() == len(members)]
    return Ranks(lines[0].get_group(), device) if lines else Ranks.among(members, device)
