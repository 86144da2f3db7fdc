"""Keeps the ranks of a `TrainStep` together through an evaluation, also when one fails or runs out of batches."""

import contextlib
import dataclasses
import itertools
import traceback
from collections.abc import Callable, Iterator

import torch

from surestep._torch.groups import collectives_begun, process_groups
from surestep.distributed.collective_trace import PeerFailed
from surestep.distributed.failures import Held
from surestep.distributed.strategies.base import Strategy


@dataclasses.dataclass
class Job:
    """One call of the loss function. An error that it `expects` is kept in `error`, and is not raised."""

    measure: Callable[[], Callable[[], None]]  # It returns the function that counts its result.
    expects: Callable[[Exception], bool]
    is_done: bool = False
    error: Exception | None = None

    def keeps(self, error: Exception) -> bool:
        if self.expects(error):
            traceback.clear_frames(error.__traceback__)  # They hold its memory.
            self.error = error
        return self.error is error

    def run_alone(self) -> None:
        try:
            self.measure()()
            self.is_done = True
        except Exception as error:
            if not self.keeps(error):
                raise


class Lockstep:
    """Runs each rank's jobs so that the ranks' collectives match, and any error reaches all.

    With `stops_at_collectives`, all ranks stop after their first job if the user's code made one in it.
    """

    def __init__(self, strategy: Strategy, stops_at_collectives: bool) -> None:
        self._stops_at_collectives = stops_at_collectives
        self.has_stopped = False
        self._ranks = strategy.ranks
        self._failures = strategy.failures
        self._strategy = strategy
        self._held: Held | None = None

    def _synchronize(self, has_more: bool = False, has_none: bool = False) -> bool:
        """Return whether any rank has more to do. Raise any rank's error."""
        own = torch.tensor([has_more, has_none, self._held is not None], dtype=torch.float32, device=self._ranks.device)
        more, none, failed = self._ranks.total(own).tolist()
        self._failures.release()
        if failed:
            raise self._failures.exchange(self._held, "The evaluation was given up on all ranks.")
        if more and none:
            raise ValueError("Under FSDP2, every rank needs at least one batch to evaluate. Give each its share.")
        return more > 0

    def run(self, jobs: Iterator[Job]) -> None:
        if self._ranks.size == 1:
            for job in jobs:
                job.run_alone()
            return
        if self._stops_at_collectives:
            jobs = self._until_a_collective(jobs)
        if self._strategy.gathers_shards:
            self._run_sharded(jobs)
            return
        with self._holding():
            for job in jobs:
                job.run_alone()
        if self._held is not None and self._strategy.trace.has_untraced_collectives:
            self._failures.hold(self._held.error)
            self._failures.require_all_to_fail("evaluate")
        self._synchronize()

    def _run_sharded(self, jobs: Iterator[Job]) -> None:
        """Every forward gathers shards, so a rank that has run out repeats its last job, at no weight."""
        last = None
        while True:
            job = None
            with self._holding():
                job = next(jobs, None)
                last = job or last
            if not self._synchronize(job is not None, last is None) or last is None:
                return
            self._run_traced(last)

    def _until_a_collective(self, jobs: Iterator[Job]) -> Iterator[Job]:
        for first in itertools.islice(jobs, 1):
            before = collectives_begun(process_groups())
            yield first
            if self._strategy.gathers_shards:  # Only the trace can tell FSDP2's collectives from others.
                self.has_stopped = self._strategy.trace.has_untraced_collectives
            else:
                self.has_stopped = collectives_begun(process_groups()) != before
        if not self.has_stopped:
            yield from jobs

    @contextlib.contextmanager
    def _holding(self) -> Iterator[None]:
        """Keep an error for the next `_synchronize`, which raises it on all ranks."""
        try:
            yield
        except Exception as error:
            self._held = self._held or Held(error, 0)

    def _run_traced(self, job: Job) -> None:
        """A rank that fails sends zeros for its shards, so the others' results count only if none has."""
        strategy = self._strategy
        count = None
        try:
            strategy.begin_evaluation()
            measured = job.measure()
            strategy.trace.end()
            count = measured
        except PeerFailed:
            strategy.trace.close()
        except Exception as error:
            strategy.on_error(error)
            self._held = None if not job.is_done and job.keeps(error) else self._failures.held
        if self._synchronize(has_more=count is None) or count is None:
            strategy.recover()
            strategy.shards.reshard()  # All ranks must go on with the same shards in place.
        elif not job.is_done:
            count()
            job.is_done = True
