"""Cuts `evaluate`'s batches into forwards whose results add up exactly, and that fit in memory."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Generator, Iterator
from typing import Any

from surestep.diagnose.auditor import SHAPE_ERRORS, copied_batch, in_two, samples_of
from surestep.diagnose.neutral import NoNoise
from surestep.distributed.ranks import ALONE
from surestep.loss.batches import (
    FILLER,
    Batch,
    MicroBatches,
    differs_in_length,
    split,
    with_fresh_containers,
    with_rows,
)
from surestep.loss.counting import AuditedForms, SplitInDoubt
from surestep.loss.reading import LossResult
from surestep.runtime.errors import is_out_of_memory
from surestep.steps.evaluation_means import EvaluationMeans
from surestep.steps.lockstep import Job
from surestep.steps.splitting.chunks import CannotSplit, ModelChunks, sure_lengths
from surestep.steps.splitting.depth import DEPTHS
from surestep.steps.splitting.memory import MemoryLimit, most_rows, one_row_does_not_fit, size_of
from surestep.steps.splitting.splitter import Splitter

# It yields jobs, and goes on once each has run.
_Jobs = Generator[Job, None, Any]


@dataclasses.dataclass
class EvaluationJobs:
    """It splits as training does. Before training has chosen, it compares values on a sample of the first batch.

    With a `memory`, that says how finely to split, in place of `count`.
    """

    means: EvaluationMeans
    forward: Callable[[Batch], LossResult]
    splitter: Splitter
    count: int
    memory: MemoryLimit | None

    def __post_init__(self) -> None:
        choice = self.splitter.choice
        self._is_chosen = self.splitter.has_chosen
        self._chunks = None
        if choice is not None and choice.reason is not None:
            self._chunks = ModelChunks(self.splitter.training, choice.depth)

    def of(self, batch: Batch, has_weight: bool, is_only: bool) -> Iterator[Job]:
        """`is_only` says that this rank has no other batch."""
        count = self.count if self.memory is None else self.memory.count_for(batch)
        try:
            yield from self._split(batch, count, has_weight, is_only)
        except _Failed as failed:  # Only the audit's sample did not fit.
            yield from self._finer(batch, count, has_weight, is_only, failed.error)

    def _split(self, batch: Batch, count: int, has_weight: bool, is_only: bool) -> _Jobs:
        samples = samples_of(batch, count, ALONE) if count > 1 else []
        is_uneven = count > 1 and differs_in_length(batch)
        if (samples and not self._is_chosen) or (is_uneven and self._chunks is None):
            yield from self._choose(batch, samples[:1], count)
        splits_loss = bool(samples) and self._chunks is None
        chunk_count = 1 if splits_loss else count
        for part, rows in split(batch, count if splits_loss else 1):
            self.means.expect(is_only and not splits_loss, part, rows)
            try:
                yield from self._run(self.means, [(part, rows if has_weight else FILLER)], self._chunks, chunk_count)
            except _Failed as failed:
                yield from self._finer(part, chunk_count, has_weight, is_only and not splits_loss, failed.error)

    def _finer(self, batch: Batch, count: int, has_weight: bool, is_only: bool, error: Exception) -> _Jobs:
        if self.memory is None:
            raise error
        if count >= most_rows(batch):
            raise one_row_does_not_fit(error, self._chunks is not None) from error
        self.memory.add(size_of(batch, count))
        yield from self.of(batch, has_weight, is_only)

    def _run(self, means: EvaluationMeans, parts: MicroBatches, chunks: ModelChunks | None, count: int) -> _Jobs:
        """Add these parts to `means`. Raise `_Failed` if one runs out of memory, or if one of a sample fails."""

        def measure(batch: Batch, rows: int) -> Callable[[], None]:
            with contextlib.nullcontext() if chunks is None or count == 1 else chunks.splitting(count, batch):
                fresh = with_fresh_containers([(batch, rows)])[0][0]
                return means.measure(functools.partial(self.forward, fresh), batch, rows)

        def expects(error: Exception) -> bool:
            is_of_sample = isinstance(error, (*SHAPE_ERRORS, SplitInDoubt)) and not isinstance(error, CannotSplit)
            return is_out_of_memory(error) or (means is not self.means and is_of_sample)

        for batch, rows in parts:
            job = Job(functools.partial(measure, batch, rows), expects)
            while not job.is_done:  # Another rank's error may have cut it short.
                yield job
                if job.error is not None:
                    raise _Failed(job.error)

    def _figures(
        self, parts: MicroBatches, chunks: ModelChunks | None = None, count: int = 1, *, with_draws: bool = False
    ) -> _Jobs:
        """Return the figures of a sample, or None if it fails, and the precision that they have."""
        noise = NoNoise(only_watches=with_draws)
        means = self.means.for_sample(noise)
        means.counter.begin_step(len(parts), None, audited=AuditedForms() if len(parts) > 1 else None)
        try:
            with noise.putting_generators_back():
                yield from self._run(means, [(copied_batch(batch), rows) for batch, rows in parts], chunks, count)
        except _Failed as failed:
            if is_out_of_memory(failed.error) and parts[0][1] > 2:
                raise
            return None, 0.0
        return means.own_figures(), noise.epsilon

    def _choose(self, batch: Batch, sample: MicroBatches, count: int) -> _Jobs:
        if sample:  # The loss function may keep its first draw.
            yield from self._figures(sample, with_draws=True)
        expected, epsilon = (yield from self._figures(sample)) if sample else (None, 0.0)
        self._is_chosen = True
        if expected is not None and _agree(expected, (yield from self._figures(in_two(sample[0])))[0], epsilon):
            return
        if sample and count >= most_rows(batch) and self.memory is not None and expected is None:
            return  # Two rows do not fit together, so the loss cannot compare them.
        self._is_chosen = False
        for depth in DEPTHS:
            chunks = ModelChunks(self.splitter.training, depth, sure_lengths(sample[0][0] if sample else batch))
            reference = expected
            if expected is None:
                reference, epsilon = yield from self._figures(with_rows([batch]), chunks, count + 1)
            found, _ = yield from self._figures(
                *((sample, chunks, 2) if expected else (with_rows([batch]), chunks, count))
            )
            if reference is None or _agree(reference, found, epsilon):
                break
        self._chunks = ModelChunks(self.splitter.training, depth)
        self._is_chosen = True


class _Failed(Exception):
    def __init__(self, error: Exception) -> None:
        self.error = error


def _agree(expected: dict[str, float], found: dict[str, float] | None, epsilon: float) -> bool:
    if found is None or expected.keys() != found.keys():
        return False
    return all(
        math.isclose(value, found[name], rel_tol=epsilon**0.6) or (math.isnan(value) and math.isnan(found[name]))
        for name, value in expected.items()
    )
