"""How a DDP, FSDP2 or tensor-parallel model's gradients are held between micro-batches, and reduced once."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from surestep import _torch_private as private
from surestep.runtime.ranks import Ranks, world_size


def fsdp_modules(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if private.is_fsdp(module)]


class Replicas:
    """The ranks that train one model. `ranks` is None for a model that is not distributed."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._ddp = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
        self.fsdp = fsdp_modules(model)
        params: Iterator[Any] = filter(private.is_dtensor, model.parameters())
        meshes = list(dict.fromkeys(param.device_mesh for param in params))
        self.sharded = bool(meshes)
        if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
            raise ValueError("The first FSDP is not supported. Shard with torch.distributed.fsdp.fully_shard instead.")
        self._ddp_ranks = Ranks(self._ddp[0].process_group) if self._ddp else None
        self._ddp_owned = {id(param) for ddp in self._ddp for param in private.ddp_reduced_parameters(ddp)}
        self._ddp_ignored = {id(param) for ddp in self._ddp for param in private.ddp_ignored_parameters(ddp)}
        self._by_hand = False
        self.ranks = self._ddp_ranks
        if meshes:
            members = {rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()}
            lines = [mesh for mesh in meshes if mesh.ndim == 1 and mesh.size() == len(members) and not self._ddp]
            self.ranks = (
                Ranks(lines[0].get_group()) if lines else Ranks.among(range(world_size()) if self._ddp else members)
            )

    def begin(self, params: Sequence[Tensor]) -> None:
        """DDP reduces the parameters that were trainable when it wrapped the model. If that changed, we reduce."""
        for ddp in self._ddp:
            ddp.require_forward_param_sync = True  # A step that ended under `no_sync` left the buffers' broadcast off.
        if self._ddp:
            trainable = {id(param) for param in (*self._model.parameters(), *params) if param.requires_grad}
            self._by_hand = trainable - self._ddp_ignored != self._ddp_owned

    @contextlib.contextmanager
    def micro_batch(self, last: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._by_hand or not last:
                for ddp in self._ddp:
                    stack.enter_context(ddp.no_sync())
            if not last:
                for module in self.fsdp:
                    module.set_requires_gradient_sync(False, recurse=False)
                    stack.callback(module.set_requires_gradient_sync, True, recurse=False)
            yield

    def held_gradients(self, params: Sequence[Tensor]) -> list[Tensor]:
        unsharded = [grad for module in self.fsdp for grad in private.fsdp_unreduced_gradients(module)]
        return [grad for param in params if (grad := param.grad) is not None] + unsharded

    def finish(self, params: Sequence[Tensor]) -> None:
        """Average the gradients that no wrapper has."""
        if self._by_hand and self._ddp_ranks is not None:
            ranks, loose = self._ddp_ranks, [param for param in params if id(param) not in self._ddp_ignored]
        elif self.fsdp and self.ranks is not None:
            ranks, loose = self.ranks, [param for param in params if not private.is_dtensor(param)]
        else:
            return
        ranks.sum_gradients_([param for param in loose if param.requires_grad], divisor=ranks.size)

    def recover(self) -> None:
        for ddp in self._ddp:
            private.ddp_reset(ddp)
        for module in self.fsdp:
            private.fsdp_reset(module)
