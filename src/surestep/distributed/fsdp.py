"""Keeps a model's FSDP2 modules sharded between steps."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from surestep._torch.fsdp import (
    fsdp_check_names,
    fsdp_ranks,
    fsdp_reduce_unused,
    fsdp_reset,
    fsdp_shards_and_copies,
    fsdp_widen_gradients,
    is_fsdp,
)
from surestep.runtime.text import warn

_AMBIGUOUS = (
    "A sharded parameter and FSDP2's whole copy of it disagree on requires_grad, and the shard's is used. After a "
    "forward outside the step, call reshard() on the FSDP2 modules before you freeze or unfreeze."
)


class FsdpModules:
    """The FSDP2 modules under some roots.

    A forward without a backward leaves whole copies in place of the parameters. Ranks that differ in that disagree on
    which gathers are due, and `requires_grad_` on such a copy is forgotten with it.
    """

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self.modules: list[Any] = [module for root in roots for module in root.modules() if is_fsdp(module)]
        for module in self.modules:
            fsdp_check_names(module)
            fsdp_reduce_unused(module)
        self._trainable: dict[int, bool] = {}
        self.reshard()

    def reshard(self) -> None:
        """Drop whole copies. A parameter is frozen or unfrozen if that was done to its shard or to its copy."""
        for module in self.modules:
            for shard, copy in fsdp_shards_and_copies(module):
                if copy is not None and copy.requires_grad != shard.requires_grad:
                    if shard.requires_grad == self._trainable.get(id(shard), shard.requires_grad):
                        shard.requires_grad_(copy.requires_grad)
                    else:
                        warn(_AMBIGUOUS)
                self._trainable[id(shard)] = shard.requires_grad
            module.reshard()

    def gathered(self) -> list[Tensor]:
        """Return the whole copies that stand in for shards now. Their memory is freed when they are dropped."""
        return [copy for module in self.modules for _, copy in fsdp_shards_and_copies(module) if copy is not None]

    def data_ranks(self) -> int:
        return max(map(fsdp_ranks, self.modules), default=1)

    def reset(self) -> None:
        for module in self.modules:
            fsdp_reset(module)

    def widen_gradients(self) -> None:
        for module in self.modules:
            fsdp_widen_gradients(module)
