"""Under FSDP2, gradients stay whole and unreduced until the last micro-batch."""

import contextlib
from collections.abc import Iterator, Sequence

from torch import Tensor

from surestep._torch.fsdp import fsdp_unreduced_gradients
from surestep._torch.tensors import is_dtensor
from surestep.distributed.strategies.parallel import Parallel


class FSDP2(Parallel):
    gathers_shards = True

    @contextlib.contextmanager
    def accumulating(self, last: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module in () if last else self.shards.modules:
                module.set_requires_gradient_sync(False, recurse=False)
                stack.callback(module.set_requires_gradient_sync, True, recurse=False)
            yield
            if not last:
                self.shards.widen_gradients()

    def reduce_gradients(self, params: Sequence[Tensor]) -> None:
        self.shards.reshard()
        self._average([param for param in params if not is_dtensor(param)], self.ranks)

    def equalise_(self, params: Sequence[Tensor]) -> None:
        self.ranks.copy_from_first_(self._in_model_order(param for param in params if not is_dtensor(param)))

    def held_gradients(self, params: Sequence[Tensor]) -> list[Tensor]:
        unreduced = [grad for module in self.shards.modules for grad in fsdp_unreduced_gradients(module)]
        return super().held_gradients(params) + unreduced

    @contextlib.contextmanager
    def without_backward(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.shards.reset()

    def end_own_pass(self, params: Sequence[Tensor], has_synced: bool | None) -> None:
        if any(map(fsdp_unreduced_gradients, self.shards.modules)):
            raise RuntimeError(
                "FSDP2 has not reduced the gradients, so nothing was updated. Call "
                "set_requires_gradient_sync(True) before the step's last backward."
            )
        super().end_own_pass(params, has_synced)
