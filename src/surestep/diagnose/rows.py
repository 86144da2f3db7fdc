"""Finds the rows of a batch that make its step overflow or spike, by bisection.

A row is left out by putting a copy of another in its place. That keeps shapes, random draws and weights as they are.
If copies are themselves a fault, as under a loss of distances between rows, the batch is made shorter instead.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import surestep.kernels as kernels
from surestep.diagnose.replay import Replayer
from surestep.engine.explanation import MOST_ROWS
from surestep.loss.batches import FILLER, Batch, MicroBatches, lengths_in, splittable, take_rows
from surestep.runtime.errors import is_out_of_memory

_Row = tuple[int, int]  # The rank that has it, and its index in that rank's batch.


class Blame(NamedTuple):
    """The rows of one rank's batch. None says that they could not be searched."""

    rows: tuple[int, ...] | None = None
    rank: int | None = None
    share: float = 0.0  # Of all ranks' rows.


def _bad_rows(value: Any) -> list[int]:
    """Return the rows of a tensor or an array that hold something non-finite."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "fc":
        value = torch.from_numpy(~np.isfinite(np.atleast_1d(value)))
    elif isinstance(value, Tensor) and value.layout == torch.strided:
        value = torch.atleast_1d(~value.isfinite())
    else:
        return []
    return value.unsqueeze(-1).flatten(1).any(1).nonzero().flatten().tolist()


def gradient_norm(step: Replayer, micro_batches: MicroBatches) -> float:
    """Return the norm of the step's gradient on these micro-batches, or inf if it overflows."""
    with step.sandbox() as start:
        trained, others = step.training.all_parameters()
        run = step.as_pass(micro_batches, trained + others, step.replay.scale, start)
        assessed = step.measure(run, step.produce(run), trained).assess(math.inf)
    return math.inf if assessed[kernels.SKIP] else float(assessed[kernels.NORM])


class _Search:
    """All ranks search together. `lengths` are those of the tensors that have the rows, in each micro-batch."""

    def __init__(self, step: Replayer, lengths: Sequence[int], limit: float) -> None:
        self._step = step
        self._lengths = lengths
        self._limit = limit
        self._copies_rows = True
        self._starts = [0, *itertools.accumulate(lengths)]
        ranks = step.training.ranks
        # The stages of a pipeline, and tensor-parallel ranks, have the same rows.
        self._owner = ranks.rank if step.training.strategy.data_ranks > 1 else 0
        found = ranks.gather((self._owner, self._starts[-1], self._suspects()))
        self._counts = dict(sorted((owner, count) for owner, count, _ in found))
        self.rows = sum(self._counts.values())
        self._suspected = {(owner, row) for owner, _, rows in found for row in rows}

    def _suspects(self) -> list[int]:
        micro_batches = self._step.replay.micro_batches
        return [
            start + row
            for (batch, _), start, length in zip(micro_batches, self._starts, self._lengths, strict=False)
            for value in splittable(batch)
            if length and getattr(value, "shape", ())[:1] == (length,)
            for row in _bad_rows(value)
        ]

    def _with_only(self, kept: Collection[_Row]) -> MicroBatches:
        """A micro-batch that keeps no row is replaced by one that does."""
        made: dict[int, tuple[Batch, int]] = {}
        micro_batches = self._step.replay.copied_micro_batches()
        for index, ((batch, rows), start, length) in enumerate(
            zip(micro_batches, self._starts, self._lengths, strict=False)
        ):
            own = [row for row in range(length) if (self._owner, start + row) in kept]
            if len(own) == length > 0:
                made[index] = batch, rows
            elif own:
                donors = itertools.cycle(own)
                order = [row if (self._owner, start + row) in kept else next(donors) for row in range(length)]
                with torch.enable_grad():
                    made[index] = take_rows(batch, length, order if self._copies_rows else own), rows
        if not made:
            return micro_batches
        donor, donor_rows = next(iter(made.values()))
        return [
            made.get(index) or (donor, FILLER if rows is FILLER else donor_rows)
            for index, (_, rows) in enumerate(micro_batches)
        ]

    def norm(self, kept: Collection[_Row]) -> float:
        return gradient_norm(self._step, self._with_only(kept))

    def _healthy_part(self) -> tuple[set[_Row], float] | None:
        """Return some rows of every rank that make a healthy step, and its norm: the better half, or quarter, ..."""
        rows = [[(owner, row) for row in range(count)] for owner, count in self._counts.items()]
        rows = [[row for row in own if row not in self._suspected] or own for own in rows]
        for copies_rows in (True, False) if self._suspected else ():
            self._copies_rows = copies_rows
            if (norm := self.norm(part := {row for own in rows for row in own})) < self._limit:
                return part, norm
        self._copies_rows = True
        for level in range(1, max(map(len, rows)).bit_length() + 1):
            parts = 2**level
            found = []
            for index in sorted({level % parts, (level + parts // 2) % parts, (level + parts // 4) % parts}):
                part = {row for own in rows for row in own[index * len(own) // parts :][: max(1, len(own) // parts)]}
                found.append((self.norm(part), index, part))
                if self._limit == math.inf and found[-1][0] < math.inf:
                    break
            norm, _, part = min(found)
            if norm < self._limit:
                return part, norm
        return None

    def culprits(self) -> list[_Row]:
        """Add the other rows to a healthy part, and halve each group that spoils it."""
        if (healthy := self._healthy_part()) is None:
            return []
        kept, norm = healthy
        limit = min(self._limit, max(2 * norm, math.sqrt(norm * self._limit))) if self._limit < math.inf else math.inf
        found: list[_Row] = []

        def search(rows: list[_Row], is_known_bad: bool) -> None:
            if len(found) >= MOST_ROWS or not rows:
                return
            if not (is_known_bad and len(rows) > 1) and self.norm(kept.union(rows)) < limit:
                kept.update(rows)
            elif len(rows) == 1:
                found.extend(rows)
            else:
                before = len(found)
                search(rows[: len(rows) // 2], False)
                search(rows[len(rows) // 2 :], len(found) == before)

        every = ((owner, row) for owner, count in self._counts.items() for row in range(count))
        search([row for row in every if row not in kept], True)
        return sorted(found)


def blamed_rows(step: Replayer, limit: float, rank: int | None) -> Blame:
    """Return the rows without which the step's norm stays finite and below `limit`; those of `rank` if it has any."""
    training = step.training
    ranks = training.ranks
    if 1 < training.strategy.data_ranks < ranks.size:
        return Blame()
    micro_batches = step.replay.micro_batches
    choices = [[rows if rows in lengths_in(batch) else 0 for batch, rows in micro_batches]]
    if len(micro_batches) == 1 and ranks.size == 1:  # Such as interior points, and boundary points.
        choices += [[length] for length in sorted(set(lengths_in(micro_batches)) - {1, choices[0][0]})]
    if ranks.largest(sum(choices[0])) < 2:
        return Blame()
    for lengths in choices:
        try:
            search = _Search(step, lengths, limit)
            found = search.culprits()
        except (RuntimeError, ValueError, IndexError) as error:  # The rows belong together, as a graph's nodes do.
            if ranks.size > 1 or is_out_of_memory(error):
                raise
            return Blame()
        if found:
            owner = rank if any(each == rank for each, _ in found) else found[0][0]
            rows = tuple(row for each, row in found if each == owner)
            return Blame(rows, owner if training.strategy.data_ranks > 1 else None, len(found) / search.rows)
    return Blame(())
