"""What the engine and its callers ask of the ranks. On one process, nearly all of it is nothing."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surestep._torch.groups import is_lost_connection
from surestep.distributed.collective_trace import Collective, CollectiveTrace, PeerFailed
from surestep.distributed.failures import Failures
from surestep.distributed.fsdp import FsdpModules
from surestep.distributed.ranks import ALONE, RankLayout

_Result = TypeVar("_Result")
_NOTHING = contextlib.nullcontext()


def model_order(roots: Sequence[nn.Module]) -> Callable[[Iterable[Tensor]], list[Tensor]]:
    """Return a function that sorts parameters alike on all ranks. An optimizer may have got them from a set."""
    places = {id(param): place for place, param in enumerate(p for root in roots for p in root.parameters())}
    return functools.partial(sorted, key=lambda param: places.get(id(param), math.inf))


class Strategy:
    """One process; or, given a `layout`, ranks whose gradients a framework reduces.

    Attributes:
        data_ranks: How many ranks have rows of their own. Tensor-parallel ones share theirs.
        is_sharded: Whether any parameter is a DTensor.
        gathers_shards: Whether every forward is a collective, as under FSDP2.
    """

    data_ranks = 1
    is_sharded = False
    gathers_shards = False

    def __init__(self, layout: RankLayout | None = None) -> None:
        self.layout = layout or RankLayout(ALONE)
        self.ranks = self.layout.ranks
        self.shards = FsdpModules(())
        self.failures = Failures(self.ranks)
        self.trace = CollectiveTrace(self.ranks, lambda: 0, has_untraced_collectives=False)

    # What the engine needs.

    def accumulating(self, last: bool) -> contextlib.AbstractContextManager[None]:
        """For one micro-batch's forward and backward. Only the last one's reduces the gradients."""
        return _NOTHING

    def reduce_gradients(self, params: Sequence[Tensor]) -> None:
        """Average over the ranks those gradients that no wrapper has."""

    def sum_statistics(self, statistics: Tensor) -> Tensor:
        """Return the sum over the ranks of the small vector that decides a step."""
        try:
            return self.ranks.total(statistics)
        except RuntimeError as error:
            if is_lost_connection(error):
                raise self.failures.give_up(error)  # noqa: B904
            raise

    def on_error(self, error: Exception) -> None:
        """Hold an error from a pass, and make the collectives that the other ranks still make in theirs."""
        self.trace.finish_after_error(error, self.failures)

    def recover(self) -> None:
        """Reset the wrappers after a pass that did not end."""
        self.trace.close()
        self.shards.reset()

    def run_together(self, action: Callable[[], object]) -> None:
        """Run a traced pass outside a step, and raise any rank's error on all. The host waits."""
        try:
            action()
        except PeerFailed:
            self.trace.close()
        except Exception as error:
            if self.ranks.size == 1:
                self.recover()
                raise
            self.on_error(error)
        if self.ranks.size > 1:
            own = torch.tensor([float(self.failures.held is not None)], dtype=torch.float32, device=self.ranks.device)
            has_failed = bool(self.sum_statistics(own))
            held = self.failures.release()
            if has_failed:
                self.recover()
                raise self.failures.exchange(held, "Nothing has changed.")

    # Around a pass.

    def equalise_(self, params: Sequence[Tensor]) -> None:
        """Give all ranks the first one's values of the parameters that no wrapper looks after."""

    def begin_pass(self, params: Sequence[Tensor], kind: Hashable) -> None:
        """Begin tracing a step's collectives. Besides `kind`, they depend on what is trained."""

    def begin_evaluation(self) -> None:
        """Begin tracing the collectives of one batch's evaluation."""

    def prepare(self, params: Sequence[Tensor], micro_batches: int) -> None:
        """Make the wrappers ready for so many forwards and backwards."""

    def backward(self, action: Callable[[], _Result]) -> _Result:
        return action()

    def sum_in_pass(self, vector: Tensor) -> Tensor:
        """A sum over the ranks that one which has failed will join with zeros."""
        ranks = self.ranks
        collective = Collective(("total", len(vector)), lambda _: ranks.total(torch.zeros_like(vector)))
        return self.trace.run(collective, lambda: ranks.total(vector))

    def held_gradients(self, params: Sequence[Tensor]) -> list[Tensor]:
        """Return the gradients so far, wherever the wrappers keep them."""
        return [grad for param in params if (grad := param.grad) is not None]

    def without_backward(self) -> contextlib.AbstractContextManager[None]:
        """For forwards that no backward follows."""
        return _NOTHING

    def evaluating(self) -> contextlib.AbstractContextManager[None]:
        """Like `without_backward`, where the ranks may run different numbers of forwards."""
        return self.without_backward()

    def share_buffers(self) -> None:
        """Give all ranks the first one's buffers now, if the next forward would."""

    def broadcast_ahead(self) -> bool:
        """Make the next forward's broadcast now, so that undoing the forward keeps it. Return if there was one."""
        return False

    def can_be_bypassed(self) -> bool:
        """Whether the wrappers do nothing but average the gradients, so that `reduce_gradients` can stand in."""
        return not (self.is_sharded or self.gathers_shards)

    def bypassed(self) -> contextlib.AbstractContextManager[None]:
        """Let calls go straight to the model. The ranks then send the same, whichever of them are compiled."""
        return _NOTHING

    # For a loop in which the user runs forward and backward.

    def serve_own_loop(self, trained: Sequence[Tensor]) -> None:
        """Call it once, with what the loop's optimizers train."""

    def begin_own_pass(self, optimizers: Sequence[Optimizer], before_forward: bool) -> None:
        """Like `begin_pass`."""

    def last_forward_syncs(self) -> bool:
        """Whether the latest forward has armed the wrappers to reduce in backward."""
        return True

    def end_own_pass(self, params: Sequence[Tensor], has_synced: bool | None) -> None:
        """Like `reduce_gradients`. `has_synced` is None if we saw no backward."""
        self.reduce_gradients(params)
