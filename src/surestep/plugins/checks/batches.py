"""Batches and random numbers that come again."""

import multiprocessing
from typing import NamedTuple

from torch import Tensor

from surestep.distributed.checksums import has_plain_bits
from surestep.plugins.checks.base import Check, sample
from surestep.plugins.checks.graph import LossGraph
from surestep.runtime.flags import Flag, all_of, none_of

_FEWEST_VALUES = 8  # Fewer may agree by chance.
_TIMES = 2


class _Seen(NamedTuple):
    step: int
    batch: Tensor | None  # Kept, so that the next one cannot get its address.
    values: list[Tensor]
    draws: list[Tensor]


def _samples(tensors: list[Tensor]) -> list[Tensor]:
    kept = [sample(tensor).clone() for tensor in tensors if has_plain_bits(tensor)]
    return kept if sum(map(len, kept)) >= _FEWEST_VALUES else []


def _are_equal(first: list[Tensor], second: list[Tensor]) -> Flag:
    if not first or [(each.shape, each.device) for each in first] != [(each.shape, each.device) for each in second]:
        return False
    return all_of((one == other).all() for one, other in zip(first, second, strict=True))


def _plus(count: Tensor | int, flag: Flag) -> Tensor | int:
    return count + (flag.int() if isinstance(flag, Tensor) else flag)


class StaleBatch(Check):
    """Looks for a loader's workers that each yield the same stream, and for a seed that is set again in every step.

    Training on one batch throughout, or on each for several steps, is no mistake.
    """

    name = "stale_batch"

    def forget_history(self) -> None:
        self._last: _Seen | None = None
        self._repeats: Tensor | int = 0
        self._changes: Tensor | int = 0
        self._same_draws: Tensor | int = 0

    def on_loss(self, graph: LossGraph) -> None:
        trace = graph.trace
        if trace is None or self.training.by_closure:
            return
        has_workers = trace.batch is not None and len(multiprocessing.active_children()) > 1
        batch = trace.batch if has_workers and has_plain_bits(trace.batch) else None  # type: ignore[arg-type]
        last = self._last
        now = _Seen(self.training.steps, batch, _samples([] if batch is None else [batch]), _samples(trace.draws))
        self._last = now
        if last is None:
            return
        if now.values and last.values:
            is_same = _are_equal(now.values, last.values)
            self._changes = _plus(self._changes, none_of([is_same]))
            if batch is not None and last.batch is not None and batch.data_ptr() != last.batch.data_ptr():
                self._repeats = _plus(self._repeats, is_same)
            self.report(
                f"The loss ({graph.where}) gets each batch several times in a row, as when every worker of a "
                "DataLoader runs through all of an IterableDataset. Give each worker its own part, by "
                "torch.utils.data.get_worker_info().",
                all_of([self._repeats >= _TIMES, self._changes > 0]),
            )
        if now.step > last.step and now.draws:
            is_same = _are_equal(now.draws, last.draws)
            self._same_draws = _plus(self._same_draws, is_same) * is_same
            self.report(
                f"Each step draws the same random numbers for its loss ({graph.where}). Call torch.manual_seed once, "
                "before the loop.",
                self._same_draws >= _TIMES,
            )

    def on_inspection_end(self) -> None:
        if self._last is not None:
            self._last = self._last._replace(batch=None)
