"""Keeps the ranks of a `TrainStep` together through an evaluation, also when one fails or runs out of batches."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator

import torch

from surestep._torch.groups import collectives_begun, process_groups
from surestep.distributed.collective_trace import PeerFailed
from surestep.distributed.failures import Held
from surestep.distributed.strategies.base import Strategy
from surestep.loss.batches import FILLER, Batch


class Lockstep:
    """Evaluates each rank's micro-batches so that the ranks' collectives match, and any error reaches all.

    With `stops_at_collectives`, all ranks stop after their first micro-batch if the user's code made one in it.
    """

    def __init__(self, strategy: Strategy, stops_at_collectives: bool) -> None:
        self._stops_at_collectives = stops_at_collectives
        self.has_stopped = False
        self._ranks = strategy.ranks
        self._failures = strategy.failures
        self._strategy = strategy
        self._held: Held | None = None

    def _synchronize(self, has_more: bool = False, has_none: bool = False) -> bool:
        """Return whether any rank has more. Raise any rank's error."""
        own = torch.tensor([has_more, has_none, self._held is not None], dtype=torch.float32, device=self._ranks.device)
        more, none, failed = self._ranks.total(own).tolist()
        self._failures.release()
        if failed:
            raise self._failures.exchange(self._held, "The evaluation was given up on all ranks.")
        if more and none:
            raise ValueError("Under FSDP2, every rank needs at least one batch to evaluate. Give each its share.")
        return more > 0

    def run(self, micro_batches: Iterator[tuple[Batch, int]], add: Callable[[Batch, int], None]) -> None:
        """Call `add` on each of this rank's micro-batches."""
        if self._ranks.size == 1:
            for each in micro_batches:
                add(*each)
            return
        if self._stops_at_collectives:
            micro_batches = self._until_a_collective(micro_batches)
        if not self._strategy.gathers_shards:
            with self._holding():
                for each in micro_batches:
                    add(*each)
            if self._held is not None and self._strategy.trace.has_untraced_collectives:
                self._failures.hold(self._held.error)
                self._failures.require_all_to_fail("evaluate")
            self._synchronize()
            return
        last = None
        while (
            True
        ):  # Every forward gathers shards, so a rank that has run out repeats its last micro-batch, at no weight.
            micro_batch: tuple[Batch, int] | None = None
            with self._holding():
                micro_batch = next(micro_batches, None)
                last = micro_batch or last
            if not self._synchronize(micro_batch is not None, last is None) or last is None:
                return
            self._add_sharded(functools.partial(add, *micro_batch or (last[0], FILLER)))

    def _until_a_collective(self, micro_batches: Iterator[tuple[Batch, int]]) -> Iterator[tuple[Batch, int]]:
        for first in itertools.islice(micro_batches, 1):
            before = collectives_begun(process_groups())
            yield first
            if self._strategy.gathers_shards:  # Only the trace can tell FSDP2's collectives from others.
                self.has_stopped = self._strategy.trace.has_untraced_collectives
            else:
                self.has_stopped = collectives_begun(process_groups()) != before
        if not self.has_stopped:
            yield from micro_batches

    @contextlib.contextmanager
    def _holding(self) -> Iterator[None]:
        """Keep an error for the next `_synchronize`, which raises it on all ranks."""
        try:
            yield
        except Exception as error:
            self._held = self._held or Held(error, 0)

    def _add_sharded(self, add: Callable[[], None]) -> None:
        trace = self._strategy.trace
        try:
            self._strategy.begin_evaluation()
            add()
            trace.end()
        except PeerFailed:
            trace.close()
        except Exception as error:
            self._strategy.on_error(error)
            self._held = self._failures.held
