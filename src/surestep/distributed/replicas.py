"""How a DDP, FSDP2 or tensor-parallel model's gradients are held between micro-batches, and reduced once."""

import contextlib
import functools
import math
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from surestep._torch.ddp import (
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
    ddp_sorting_collectives,
    ddp_will_broadcast,
)
from surestep._torch.fsdp import fsdp_sharded_states, fsdp_unreduced_gradients
from surestep._torch.modules import all_modules
from surestep._torch.tensors import is_dtensor
from surestep.distributed import stand_ins
from surestep.distributed.collective_trace import CollectiveTrace, Stop
from surestep.distributed.dtensors import device_of
from surestep.distributed.fsdp import FsdpModules
from surestep.distributed.ranks import Copies, RankLayout, Ranks, world_size
from surestep.runtime.trees import map_tensors
from surestep.runtime.wrappers import trained_parameters

_Result = TypeVar("_Result")
_UNUSED = (
    "DDP could not reduce the gradients, because a parameter got none. Nothing was updated. Pass "
    "find_unused_parameters=True to DDP."
)
_COMPOSABLE_DDP = "torch.distributed._composable.replicate"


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


def model_order(roots: Sequence[nn.Module]) -> Callable[[Iterable[Tensor]], list[Tensor]]:
    """Return a function that sorts parameters alike on all ranks. An optimizer may have got them from a set."""
    places = {id(param): place for place, param in enumerate(p for root in roots for p in root.parameters())}
    return functools.partial(sorted, key=lambda param: places.get(id(param), math.inf))


class Replicas:
    """The ranks that train one model."""

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self._ddp = ddp_modules(roots)
        self.shards = FsdpModules(roots)
        self.fsdp = self.shards.modules
        modules = all_modules(roots)
        device = device_of(roots)
        params: Iterator[Any] = filter(is_dtensor, (param for root in roots for param in root.parameters()))
        meshes = list(dict.fromkeys(param.device_mesh for param in params))
        self.sharded = bool(meshes)
        if any(type(module).__name__ == "FullyShardedDataParallel" for module in modules):
            raise ValueError("The first FSDP is not supported. Shard with torch.distributed.fsdp.fully_shard instead.")
        if any(kind.__module__ == _COMPOSABLE_DDP for module in modules for kind in type(module).__mro__):
            raise ValueError(
                "torch's composable replicate() is not supported. Wrap in DistributedDataParallel instead."
            )
        self.ranks = self._ddp_ranks = Ranks(self._ddp[0].process_group if self._ddp else None, device)
        self._ddp_owned = {id(param) for ddp in self._ddp for param in ddp_reduced_parameters(ddp)}
        self._ddp_ignored = {id(param) for ddp in self._ddp for param in ddp_ignored_parameters(ddp)}
        self._by_hand = False
        self._in_model_order = model_order(roots)
        if meshes:
            members = {rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()}
            lines = [mesh for mesh in meshes if mesh.ndim == 1 and mesh.size() == len(members) and not self._ddp]
            everyone = range(world_size()) if self._ddp else members
            self.ranks = Ranks(lines[0].get_group(), device) if lines else Ranks.among(everyone, device)
        self.layout = RankLayout(self.ranks, copies=ddp_copies(roots))
        wrappers = list(self._ddp)
        self._reduction = functools.cache(stand_ins.reduction)
        has_strangers = self.data_ranks < self.ranks.size or any(isinstance(m, nn.SyncBatchNorm) for m in modules)
        self.trace = CollectiveTrace(self.ranks, lambda: sum(map(ddp_sorting_collectives, wrappers)), has_strangers)

    def set_out(self, params: Sequence[Tensor], kind: Hashable) -> None:
        """Begin a step's pass on several ranks. Besides `kind`, its collectives depend on what is trained."""
        self._rewind_ddp()
        stand_ins.watch(self._ddp, self.fsdp)
        self.trace.begin((kind, bytes(param.requires_grad for param in params)), may_ask=True)

    def set_out_in_own_loop(self, optimizers: Sequence[Any], before_forward: bool) -> None:
        """No roll is called, since one rank may run a forward alone. A validation changes what the next one sends."""
        if self.ranks.size == 1:
            return
        stand_ins.watch(self._ddp, self.fsdp)
        trained = bytes(param.requires_grad for param in trained_parameters(optimizers))
        self.trace.begin((self._as_left(), trained), may_ask=False, is_whole=before_forward)

    def set_out_to_evaluate(self) -> None:
        stand_ins.watch(self._ddp, self.fsdp)
        self.trace.begin(("evaluate", self._as_left(), torch.is_grad_enabled()), may_ask=True)

    def _as_left(self) -> Hashable:
        return *map(ddp_will_broadcast, self._ddp), *(
            state for each in self.fsdp for state in fsdp_sharded_states(each)
        )

    def sort_buckets_if_due(self) -> None:
        """As the other ranks' forward does, for a rank that has failed ahead of its own."""
        for ddp in self._ddp:
            if not ddp.static_graph:
                ddp_disarm(ddp)

    def total(self, vector: Tensor) -> Tensor:
        ranks = self.ranks
        stop = Stop(("total", len(vector)), lambda _: ranks.total(torch.zeros_like(vector)))
        return self.trace.visit(stop, lambda: ranks.total(vector))

    def backward(self, action: Callable[[], _Result]) -> _Result:
        """Run a backward, in which DDP reduces if its latest forward was outside `no_sync`."""
        if not (armed := tuple(ddp for ddp in self._ddp if ddp.require_forward_param_sync is True)):
            return action()
        return self.trace.visit(self._reduction(armed), action)

    @functools.cached_property
    def data_ranks(self) -> int:
        """How many ranks have rows of their own. Tensor-parallel ones share theirs."""
        return max(self._ddp_ranks.size, self.shards.data_ranks())

    @contextlib.contextmanager
    def without_backward(self) -> Iterator[None]:
        """For forwards that no backward follows."""
        with contextlib.ExitStack() as stack:
            stack.callback(self.shards.reset)
            for ddp in self._ddp:
                stack.enter_context(ddp.no_sync())
            yield

    def share_buffers(self) -> None:
        """Give all ranks the first one's buffers now, as DDP would in its next forward."""
        self._rewind_ddp()
        for ddp in self._ddp:
            ddp_broadcast_buffers(ddp)

    def broadcast_ahead(self) -> bool:
        """Make the next forward's broadcast now, so that undoing the forward keeps it. Return if there was one."""
        due = [ddp for ddp in self._ddp if ddp.will_sync_module_buffers() and ddp_may_broadcast_early(ddp)]
        for ddp in due:
            ddp_broadcast_buffers(ddp)
            ddp.require_forward_param_sync = False
        return bool(due)

    def can_be_bypassed(self) -> bool:
        """Whether the wrappers do nothing but average the gradients, so that `finish` can stand in for them."""
        return not (self.fsdp or self.sharded) and all(map(ddp_only_averages, self._ddp))

    @contextlib.contextmanager
    def bypassed(self) -> Iterator[None]:
        """Let calls of DDP go straight to the model. The ranks then send the same, whichever of them are compiled."""
        self.share_buffers()
        with contextlib.ExitStack() as stack:
            for ddp in self._ddp:
                stack.enter_context(straight_through(ddp))
            yield

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Let DDP's ranks run different numbers of forwards, all with the first rank's buffers."""
        self.share_buffers()
        for ddp in self._ddp:
            ddp.require_forward_param_sync = False
        try:
            with self.without_backward():
                yield
        finally:
            self.expect_forward()

    def equalise_(self, params: Sequence[Tensor]) -> None:
        """Give all ranks the first one's values of the parameters that no wrapper looks after."""
        if self._ddp or self.fsdp:
            known = self._ddp_owned | self._ddp_ignored
            loose = (param for param in params if id(param) not in known and not is_dtensor(param))
            self.ranks.copy_from_first_(self._in_model_order(loose))

    def begin(self, params: Sequence[Tensor], parts: int) -> None:
        """DDP reduces the parameters that were trainable when it wrapped the model. If that changed, we reduce."""
        self._rewind_ddp()
        self._by_hand = self._differs_from_ddp(params)
        if any(ddp.static_graph for ddp in self._ddp) and (self._by_hand or parts > 1):
            raise ValueError(
                "DDP's static_graph allows no micro-batches and no change of what is trained. Turn it off."
            )

    def _rewind_ddp(self) -> None:
        for ddp in self._ddp:
            ddp.require_forward_param_sync = True  # A step that ended under `no_sync` left the buffers' broadcast off.
            if not ddp.static_graph:
                ddp_disarm(ddp)

    def _differs_from_ddp(self, params: Sequence[Tensor]) -> bool:
        return bool(self._ddp) and {id(p) for p in params if p.requires_grad} - self._ddp_ignored != self._ddp_owned

    def micro_batch(self, last: bool) -> contextlib.AbstractContextManager[None]:
        return self._reducing_if(last) if self._ddp or self.fsdp else contextlib.nullcontext()

    @contextlib.contextmanager
    def _reducing_if(self, last: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._by_hand or not last:
                for ddp in self._ddp:
                    stack.enter_context(ddp.no_sync())
            for module in () if last else self.fsdp:
                module.set_requires_gradient_sync(False, recurse=False)
                stack.callback(module.set_requires_gradient_sync, True, recurse=False)
            for ddp in self._ddp:
                ddp_expect_forward(ddp)
            yield
            if not last:
                self.shards.widen_gradients()

    def held_gradients(self, params: Sequence[Tensor]) -> list[Tensor]:
        unsharded = [grad for module in self.fsdp for grad in fsdp_unreduced_gradients(module)]
        return [grad for param in params if (grad := param.grad) is not None] + unsharded

    def finish(self, params: Sequence[Tensor]) -> None:
        """Average the gradients that no wrapper has."""
        if not all(map(ddp_finished, self._ddp)):
            raise RuntimeError(_UNUSED)
        self.shards.reshard()
        for ddp in self._ddp:
            if not ddp.static_graph:
                ddp_keep_buckets(ddp)
        # A loss_fn that calls `model.module` goes past DDP.
        if self._ddp and (self._by_hand or not all(map(ddp_ran_forward, self._ddp))):
            ranks = self._ddp_ranks
            loose = [param for param in params if id(param) not in self._ddp_ignored]
        elif self.fsdp:
            ranks = self.ranks
            loose = [param for param in params if not is_dtensor(param)]
        else:
            return
        if trainable := self._in_model_order(param for param in loose if param.requires_grad):
            average = functools.partial(ranks.sum_gradients_, trainable, divisor=ranks.size)
            self.trace.visit(stand_ins.averaging(trainable, average), average)

    def focus_on(self, trained: Sequence[Tensor]) -> None:
        """Leave alone the DDP wrappers that train none of these. A generator's backward may be pending."""
        known = set(map(id, trained))
        for ddp in [ddp for ddp in self._ddp if known.isdisjoint(map(id, ddp.parameters()))]:
            self._ddp.remove(ddp)
            self._ddp_ignored |= set(map(id, ddp.parameters()))
        self._ddp_owned -= self._ddp_ignored

    def last_forward_syncs(self) -> bool:
        """A forward under `no_sync` or past the wrapper does not. A later one without gradients hides the answer."""
        return all(ddp.require_forward_param_sync is True for ddp in self._ddp)

    def finish_own_loop(self, params: Sequence[Tensor], has_synced: bool | None) -> None:
        """Like `finish`, after forwards and backwards that the user ran. `has_synced` is None if we saw no backward."""
        if self._ddp or self.fsdp:
            if any(map(fsdp_unreduced_gradients, self.fsdp)):
                raise RuntimeError(
                    "FSDP2 has not reduced the gradients, so nothing was updated. Call "
                    "set_requires_gradient_sync(True) before the step's last backward."
                )
            has_synced = self.last_forward_syncs() if has_synced is None else has_synced
            self._by_hand = self._differs_from_ddp(params) or not has_synced
            self.finish(params)
            self.expect_forward()

    def expect_forward(self) -> None:
        for ddp in self._ddp:
            ddp.require_forward_param_sync = True
            ddp_expect_forward(ddp)

    def recover(self) -> None:
        self.trace.close()
        for ddp in self._ddp:
            ddp_reset(ddp)
        self.shards.reset()
