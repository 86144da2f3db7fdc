"""In a pipeline, each rank holds other stages, and torch's schedule moves the tensors between them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from surestep._torch.ddp import ddp_broadcast_buffers
from surestep._torch.tensors import is_dtensor
from surestep.distributed.dtensors import device_of
from surestep.distributed.fsdp import FsdpModules
from surestep.distributed.ranks import Copies, RankLayout
from surestep.distributed.stages import Topology
from surestep.distributed.strategies.base import Strategy, model_order
from surestep.distributed.strategies.ddp import ddp_modules
from surestep.distributed.ties import Ties


class Pipeline(Strategy):
    """`modules` are this rank's stages."""

    ties: Ties

    def __init__(self, modules: Sequence[nn.Module], mesh: Any) -> None:
        self.topology = topology = Topology(mesh, device_of(modules))
        super().__init__(RankLayout(topology.everyone, topology.pipeline.size, topology.pipeline.rank))
        self.shards = FsdpModules(modules)
        self._in_model_order = model_order(modules)
        self._ddp = topology.everyone.together(lambda: ddp_modules(modules))

    def check_wrappers(self, trained: Sequence[Tensor]) -> None:
        self.topology.check_sharding(trained)
        if any(ddp.process_group.size() != self.topology.replicas for ddp in self._ddp):
            raise ValueError('DDP spans other ranks than this stage\'s replicas. Pass a mesh, and wrap over its "dp".')

    def connect(self, tensors: Sequence[Tensor], ties: Ties, width: int, device: torch.device) -> None:
        """Give replicas and tied weights equal values. `width` is the most tensors that any rank has."""
        topology = self.topology
        self.ties = ties
        self.is_sharded = any(map(is_dtensor, tensors))
        self.data_ranks = self.shards.data_ranks() if self.is_sharded else topology.replicas
        copies = Copies(topology.copies[0], frozenset(map(id, tensors))) if topology.copies else None
        self.layout = self.layout._replace(width=width, ties=ties.holders, copies=copies, later_ties=ties.later)
        for ranks in topology.copies:
            ranks.copy_from_first_(tensor for tensor in tensors if not is_dtensor(tensor))
        ties.equalise_(device)

    def share_buffers(self) -> None:
        for ddp in self._ddp:
            ddp_broadcast_buffers(ddp)

    def reduce_gradients(self, params: Sequence[Tensor]) -> None:
        """Average what FSDP2 has not. DDP's own reduction misses schedules that split backward."""
        whole = self._in_model_order(param for param in params if param.requires_grad and not is_dtensor(param))
        for ranks in self.topology.copies if whole else ():
            ranks.sum_gradients_(whole, divisor=ranks.size)

    def on_error(self, error: Exception) -> None:
        """A stage that fails goes on sending zeros, so this is for an error outside the stages."""
        if self.failures.has_given_up:
            raise self.failures.give_up(error)
        self.failures.hold(error)
        self.failures.require_all_to_fail()
