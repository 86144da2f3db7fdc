"""Finds the ranks of a solver's closure, which may run its parameters through DDP."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from surestep.distributed.dtensors import device_of
from surestep.distributed.ranks import ALONE, Ranks, world_size
from surestep.distributed.strategies.ddp import straight_through


class ReplicaFinder:
    def __init__(self, params: Iterable[Tensor]) -> None:
        self._params = set(map(id, params))
        self.ranks = ALONE

    @contextlib.contextmanager
    def watching(self, *, bypass: bool = False) -> Iterator[None]:
        """With `bypass`, DDP only runs its model from the second forward on, so ranks may run more or fewer."""
        seen: set[nn.Module] = set()

        def inspect(module: nn.Module, _: Any) -> None:
            if isinstance(module, DistributedDataParallel) and module not in seen:
                seen.add(module)
                if not self._params.isdisjoint(map(id, module.parameters())):
                    self.ranks = Ranks(module.process_group, device_of([module]))
                    if bypass:
                        stack.enter_context(straight_through(module))
                        stack.enter_context(module.no_sync())

        with contextlib.ExitStack() as stack:
            if world_size() > 1:
                stack.enter_context(nn.modules.module.register_module_forward_pre_hook(torch.compiler.disable(inspect)))
            yield

    def mean(self, loss: float) -> float:
        """DDP averages the gradients, but not the loss."""
        if self.ranks.size == 1:
            return loss
        own = torch.tensor([loss], dtype=torch.float64, device=self.ranks.device)
        return self.ranks.total(own).item() / self.ranks.size
