"""What DDP, FSDP2 and tensor parallelism share: every rank runs the same passes over one model."""

import functools
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from surestep._torch.ddp import ddp_sorting_collectives, ddp_will_broadcast
from surestep._torch.fsdp import fsdp_sharded_states
from surestep._torch.modules import all_modules, own_parameters
from surestep._torch.tensors import is_dtensor
from surestep.distributed import stand_ins
from surestep.distributed.collective_trace import CollectiveTrace
from surestep.distributed.fsdp import FsdpModules
from surestep.distributed.ranks import RankLayout, Ranks
from surestep.distributed.strategies.base import Strategy, model_order
from surestep.runtime.wrappers import trained_parameters


class Parallel(Strategy):
    """By itself, it serves a model that is only tensor-parallel."""

    def __init__(
        self, roots: Sequence[nn.Module], layout: RankLayout, ddp: list[DistributedDataParallel], shards: FsdpModules
    ) -> None:
        super().__init__(layout)
        modules = all_modules(roots)
        self._ddp = list(ddp)
        self._in_model_order = model_order(roots)
        self.shards = shards
        self.is_sharded = any(map(is_dtensor, own_parameters(modules)))
        self.data_ranks = max(ddp[0].process_group.size() if ddp else 1, shards.data_ranks())
        has_untraced_collectives = self.data_ranks < self.ranks.size or any(
            isinstance(m, nn.SyncBatchNorm) for m in modules
        )
        self.trace = CollectiveTrace(
            self.ranks, lambda: sum(map(ddp_sorting_collectives, ddp)), has_untraced_collectives
        )

    def begin_pass(self, params: Sequence[Tensor], kind: Hashable) -> None:
        stand_ins.watch(self._ddp, self.shards.modules)
        self.trace.begin((kind, bytes(param.requires_grad for param in params)), may_ask=True)

    def begin_own_pass(self, optimizers: Sequence[Optimizer], before_forward: bool) -> None:
        """The ranks are not asked whether one has failed, since one may run a forward alone."""
        if self.ranks.size > 1:
            stand_ins.watch(self._ddp, self.shards.modules)
            trained = bytes(param.requires_grad for param in trained_parameters(optimizers))
            self.trace.begin((self._wrappers_state(), trained), may_ask=False, is_whole=before_forward)

    def begin_evaluation(self) -> None:
        stand_ins.watch(self._ddp, self.shards.modules)
        self.trace.begin(("evaluate", self._wrappers_state(), torch.is_grad_enabled()), may_ask=True)

    def _wrappers_state(self) -> Hashable:
        """A validation changes what the next forward sends."""
        sharded = (state for module in self.shards.modules for state in fsdp_sharded_states(module))
        return *map(ddp_will_broadcast, self._ddp), *sharded

    def _average(self, params: Sequence[Tensor], ranks: Ranks) -> None:
        if trainable := self._in_model_order(param for param in params if param.requires_grad):
            average = functools.partial(ranks.sum_gradients_, trainable, divisor=ranks.size)
            self.trace.run(stand_ins.averaging(trainable, average), average)
