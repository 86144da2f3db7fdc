"""Batches and random numbers that come again."""

import multiprocessing

from torch import Tensor

from surestep.distributed.checksums import has_plain_bits
from surestep.plugins.checks.base import Check, sample
from surestep.plugins.checks.graph import LossGraph
from surestep.runtime.flags import Flag, all_of, none_of

_FEWEST_VALUES = 8  # Fewer may agree by chance.
_TIMES = 2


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
        self._batch: Tensor | None = None  # Kept, so that the next one cannot get its address.
        self._values: list[Tensor] = []
        self._repeats: Tensor | int = 0
        self._changes: Tensor | int = 0
        self._draws: list[Tensor] = []
        self._drawn_in = -1
        self._same_draws: Tensor | int = 0

    def on_loss(self, graph: LossGraph) -> None:
        trace = graph.trace
        if trace is None or self.training.by_closure:
            return
        if trace.batch is not None and len(multiprocessing.active_children()) > 1:
            self._compare_batch(trace.batch, graph.where)
        if self.training.steps != self._drawn_in and (draws := _samples(trace.draws)):
            is_same = _are_equal(draws, self._draws)
            self._draws = draws
            self._drawn_in = self.training.steps
            self._same_draws = _plus(self._same_draws, is_same) * is_same
            self.report(
                f"Each step draws the same random numbers for its loss ({graph.where}). Call torch.manual_seed once, "
                "before the loop.",
                self._same_draws >= _TIMES,
            )

    def _compare_batch(self, batch: Tensor, where: str) -> None:
        if not (values := _samples([batch])):
            return
        if self._values:
            is_same = _are_equal(values, self._values)
            self._changes = _plus(self._changes, none_of([is_same]))
            if self._batch is not None and batch.data_ptr() != self._batch.data_ptr():
                self._repeats = _plus(self._repeats, is_same)
        self._batch = batch
        self._values = values
        self.report(
            f"The loss ({where}) gets each batch several times in a row, as when every worker of a DataLoader runs "
            "through all of an IterableDataset. Give each worker its own part, by torch.utils.data.get_worker_info().",
            all_of([self._repeats >= _TIMES, self._changes > 0]),
        )

    def on_inspection_end(self) -> None:
        self._batch = None
