"""Under DDP, the last micro-batch's backward reduces the gradients. Where DDP cannot, we do."""

import contextlib
import functools
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from surestep._torch.ddp import (
    ddp_awaits_static_graph,
    ddp_broadcast_buffers,
    ddp_disarm,
    ddp_expect_forward,
    ddp_finished,
    ddp_hides_shards,
    ddp_ignored_parameters,
    ddp_keep_buckets,
    ddp_may_broadcast_early,
    ddp_only_averages,
    ddp_ran_forward,
    ddp_reduced_parameters,
    ddp_reset,
)
from surestep._torch.tensors import is_dtensor
from surestep.distributed import stand_ins
from surestep.distributed.dtensors import device_of
from surestep.distributed.fsdp import FsdpModules
from surestep.distributed.ranks import Copies, RankLayout, Ranks
from surestep.distributed.strategies.parallel import Parallel
from surestep.runtime.trees import map_tensors

_Result = TypeVar("_Result")
_UNUSED = (
    "DDP could not reduce the gradients, because a parameter got none. Nothing was updated. Pass "
    "find_unused_parameters=True to DDP."
)


def ddp_in(roots: Sequence[nn.Module]) -> list[DistributedDataParallel]:
    return [module for root in roots for module in root.modules() if isinstance(module, DistributedDataParallel)]


def ddp_modules(roots: Sequence[nn.Module]) -> list[DistributedDataParallel]:
    found = ddp_in(roots)
    if any(map(ddp_hides_shards, found)):
        raise ValueError(
            "DDP hides how a tensor-parallel model is sharded, so its gradient norm cannot be taken. Use "
            'fully_shard(model, mesh=mesh["dp"]) in place of DDP.'
        )
    return found


def ddp_copies(roots: Sequence[nn.Module]) -> Copies | None:
    """Return the ranks over which DDP keeps these modules equal."""
    found = ddp_in(roots)
    if not found or any(ddp.process_group is not found[0].process_group for ddp in found):
        return None
    reduced = frozenset(id(param) for ddp in found for param in ddp_reduced_parameters(ddp))
    return Copies(Ranks(found[0].process_group, device_of(roots)), reduced)


@contextlib.contextmanager
def straight_through(root: nn.Module) -> Iterator[None]:
    """Let calls of DDP go straight to the model, without any collective."""
    with contextlib.ExitStack() as stack:
        for ddp in ddp_in([root]):
            if "forward" not in vars(ddp):
                vars(ddp)["forward"] = types.MethodType(_forward, ddp)
                stack.callback(vars(ddp).pop, "forward")
        yield


def _forward(ddp: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
    if ddp.device_ids:
        args, kwargs = map_tensors(lambda tensor: tensor.to(ddp.device), (args, kwargs))
    return ddp.module(*args, **kwargs)


class DDP(Parallel):
    def __init__(
        self, roots: Sequence[nn.Module], layout: RankLayout, ddp: list[DistributedDataParallel], shards: FsdpModules
    ) -> None:
        super().__init__(roots, layout, ddp, shards)
        self._ddp_ranks = Ranks(ddp[0].process_group, device_of(roots))
        self._owned = {id(param) for each in ddp for param in ddp_reduced_parameters(each)}
        self._ignored = {id(param) for each in ddp for param in ddp_ignored_parameters(each)}
        self._reduction = functools.cache(stand_ins.reduction)
        self._by_hand = False
        self._is_own_loop = False
        self._unrecorded: list[DistributedDataParallel] = []

    @contextlib.contextmanager
    def accumulating(self, last: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for ddp in self._ddp:
                if self._by_hand or not last:
                    stack.enter_context(ddp.no_sync())
                ddp_expect_forward(ddp)
            stack.enter_context(super().accumulating(last))
            yield

    def reduce_gradients(self, params: Sequence[Tensor]) -> None:
        if not all(map(ddp_finished, self._ddp)):
            raise RuntimeError(_UNUSED)
        for ddp in self._ddp:
            if not ddp.static_graph:
                ddp_keep_buckets(ddp)
        # A loss_fn that calls `model.module` goes past DDP.
        if self._ddp and (self._by_hand or not all(map(ddp_ran_forward, self._ddp))):
            self.shards.reshard()
            self._average([param for param in params if id(param) not in self._ignored], self._ddp_ranks)
        else:
            super().reduce_gradients(params)

    def on_error(self, error: Exception) -> None:
        # In a user's loop, a rank may fail ahead of the forward in which the others sort their buckets.
        self.trace.finish_after_error(error, self.failures, self._disarm if self._is_own_loop else None)

    def recover(self) -> None:
        self.trace.close()
        for ddp in self._ddp:
            ddp_reset(ddp)
        super().recover()

    def equalise_(self, params: Sequence[Tensor]) -> None:
        known = self._owned | self._ignored
        loose = (param for param in params if id(param) not in known and not is_dtensor(param))
        self.ranks.copy_from_first_(self._in_model_order(loose))

    def begin_pass(self, params: Sequence[Tensor], kind: Hashable) -> None:
        self._rewind()
        super().begin_pass(params, kind)

    def prepare(self, params: Sequence[Tensor], micro_batches: int) -> None:
        self._rewind()
        self._by_hand = self._trains_others(params)
        self._unrecorded = self._unrecorded or list(filter(ddp_awaits_static_graph, self._ddp))
        if any(ddp.static_graph for ddp in self._ddp) and (self._by_hand or micro_batches > 1):
            raise ValueError(
                "DDP's static_graph allows no micro-batches and no change of what is trained. Turn it off."
            )

    def _disarm(self) -> None:
        for ddp in self._ddp:
            if not ddp.static_graph:
                ddp_disarm(ddp)

    def _rewind(self) -> None:
        for ddp in self._ddp:
            ddp.require_forward_param_sync = True  # A step that ended under `no_sync` left the buffers' broadcast off.
        self._disarm()

    def _trains_others(self, params: Sequence[Tensor]) -> bool:
        """DDP reduces the parameters that were trainable when it wrapped the model."""
        return bool(self._ddp) and {id(p) for p in params if p.requires_grad} - self._ignored != self._owned

    def backward(self, action: Callable[[], _Result]) -> _Result:
        """DDP reduces in it if its latest forward was outside `no_sync`."""
        if not all(map(ddp_awaits_static_graph, self._unrecorded)):
            raise ValueError(
                "The loss differentiates the model. DDP's static_graph mistakes that for the step's backward pass, and "
                "then averages no gradient. Turn it off."
            )
        self._unrecorded = []
        if not (armed := tuple(ddp for ddp in self._ddp if ddp.require_forward_param_sync is True)):
            return action()
        return self.trace.run(self._reduction(armed), action)

    @contextlib.contextmanager
    def without_backward(self) -> Iterator[None]:
        with super().without_backward(), contextlib.ExitStack() as stack:
            for ddp in self._ddp:
                stack.enter_context(ddp.no_sync())
            yield

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        self.share_buffers()
        for ddp in self._ddp:
            ddp.require_forward_param_sync = False
        try:
            with self.without_backward():
                yield
        finally:
            self._expect_forward()

    def share_buffers(self) -> None:
        self._rewind()
        for ddp in self._ddp:
            ddp_broadcast_buffers(ddp)

    def broadcast_ahead(self) -> bool:
        due = [ddp for ddp in self._ddp if ddp.will_sync_module_buffers() and ddp_may_broadcast_early(ddp)]
        for ddp in due:
            ddp_broadcast_buffers(ddp)
            ddp.require_forward_param_sync = False
        return bool(due)

    def can_be_bypassed(self) -> bool:
        return super().can_be_bypassed() and all(map(ddp_only_averages, self._ddp))

    @contextlib.contextmanager
    def bypassed(self) -> Iterator[None]:
        self.share_buffers()
        with contextlib.ExitStack() as stack:
            for ddp in self._ddp:
                stack.enter_context(straight_through(ddp))
            yield

    def serve_own_loop(self, trained: Sequence[Tensor]) -> None:
        """Leave alone the wrappers that train none of these. A generator's backward may be pending."""
        self._is_own_loop = True
        known = set(map(id, trained))
        for ddp in [ddp for ddp in self._ddp if known.isdisjoint(map(id, ddp.parameters()))]:
            self._ddp.remove(ddp)
            self._ignored |= set(map(id, ddp.parameters()))
        self._owned -= self._ignored
        self._expect_forward()

    def last_forward_syncs(self) -> bool:
        """A forward under `no_sync` or past the wrapper does not. A later one without gradients hides the answer."""
        return all(ddp.require_forward_param_sync is True for ddp in self._ddp)

    def end_own_pass(self, params: Sequence[Tensor], has_synced: bool | None) -> None:
        has_synced = self.last_forward_syncs() if has_synced is None else has_synced
        self._by_hand = self._trains_others(params) or not has_synced
        super().end_own_pass(params, has_synced)
        self._expect_forward()

    def _expect_forward(self) -> None:
        for ddp in self._ddp:
            ddp.require_forward_param_sync = True
            ddp_expect_forward(ddp)
