"""Finds the outermost calls of a model whose split is exact."""

import functools
from collections.abc import Collection
from typing import NamedTuple

from surestep.diagnose.auditor import SHAPE_ERRORS, Outcome, Sample, Way, in_two
from surestep.loss.batches import Batch, with_rows
from surestep.runtime.errors import is_out_of_memory
from surestep.steps.splitting.chunks import CannotSplit, ModelChunks, sure_lengths
from surestep.steps.splitting.escapes import Escaped
from surestep.steps.splitting.trials import Trials

DEPTHS = (*range(6), 2**31)  # At the last, no call is split.
_SIDE_CHANNEL = (
    "Splitting the batch changes the gradient of {names} by {error:.1%}, whether the loss or the model's calls are "
    "split. Look for a value that leaves a module by an attribute or a hook (return it), or a gradient that is "
    "injected in backward (add it to the loss). Otherwise use micro_batches=1."
)
_ESCAPED = (
    "The loss uses a value that leaves a layer by an attribute or a hook, so that layer's calls cannot be split, and "
    "there are no others to split. Return the value from forward, or use micro_batches=1."
)


class Depth(NamedTuple):
    depth: int
    saves_memory: bool
    repeated_writes: tuple[str, ...]
    has_own_noise: bool


class DepthSearch:
    """Goes one level deeper until the gradients agree. Raises `CannotSplit` if they never do.

    `writes_state` says that forward writes some each time it runs.
    """

    def __init__(self, trials: Trials, batch: Batch, count: int, writes_state: bool) -> None:
        self._trials = trials
        self._ranks = trials.training.ranks
        self._batch = batch
        self._count = count
        self._writes_state = writes_state

    def find(self, sample: Sample | None) -> Depth:
        """Without a sample, the whole batch is split in two ways."""
        if sample is not None:
            try:
                return self._on_a_sample(sample)
            except (RuntimeError, MemoryError) as error:  # The sample runs unsplit, and the step will not.
                if not is_out_of_memory(error):
                    raise
        return self._search(None, sure_lengths(self._batch))

    def _on_a_sample(self, sample: Sample) -> Depth:
        smaller = in_two(sample)[1]
        if min(self._ranks.gather(smaller[1])) < 2:
            return self._search(sample, sure_lengths(sample[0]))
        try:
            return self._search(sample, {sample[1]})
        except CannotSplit:  # A sequence may be as long as one sample by chance, but not as both.
            if self._trials.unless_it_fails(lambda: self._search(smaller, {smaller[1]})) is None:
                raise
        return self._search(sample, ())

    def _search(self, sample: Sample | None, refused: Collection[int]) -> Depth:
        fault = None
        for depth in DEPTHS:
            chunks = ModelChunks(self._trials.training, depth, refused)
            try:
                outcome, has_own_noise = self._compare(chunks, sample)
            except Escaped:
                fault = _ESCAPED
                continue
            except SHAPE_ERRORS as error:  # Such as a module that returns its input, to be differentiated by.
                fails_anyway = not self._ranks.largest(chunks.attempts) or (sample is None and depth == DEPTHS[-2])
                if self._trials.is_final(error) or fails_anyway:
                    raise
                continue
            saves_memory = bool(self._ranks.largest(chunks.split_calls))
            if not outcome.faults and (saves_memory or fault is None or self._writes_state):
                written = self._trials.written_more_often(sample[0], chunks) if sample and self._writes_state else ()
                return Depth(depth, saves_memory, written, has_own_noise)
            if not outcome.faults:
                break
            fault = outcome.faults[0]
        raise CannotSplit(fault)

    def _compare(self, chunks: ModelChunks, sample: Sample | None) -> tuple[Outcome, bool]:
        """Return whether these chunks change the gradient, and whether there is noise that cannot be replayed."""
        in_chunks = functools.partial(functools.partial, chunks.splitting)
        if sample is None:  # The whole batch may not fit, so two splits are compared.
            reference = Way(with_rows([self._batch]), in_chunks(self._count))
            other = Way(with_rows([self._batch]), in_chunks(self._count + 1))
        else:
            reference = Way([sample])
            other = Way([sample], in_chunks(2))
        with self._trials.auditing() as auditor:
            outcome = auditor.compare(reference, other, _SIDE_CHANNEL)
            return outcome, outcome.is_noisy and bool(auditor.replay(reference).faults)
