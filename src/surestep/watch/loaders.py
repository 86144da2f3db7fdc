"""Notices a DataLoader that gives the training the same batches again."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler

from surestep._torch.loops import position_of
from surestep.runtime.text import place_of

_RESTARTS = 10


@dataclasses.dataclass
class _Pass:
    epoch: int | None
    step: int  # At its latest batch.
    batches: int = 0
    steps_fed: int = 0


class Loaders:
    def __init__(self, report: Callable[[str, str], None]) -> None:
        self._report = report
        self._passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
        self._latest: int | None = None
        self._restarts = 0
        self.is_in_first_epoch = False

    def on_batch(self, iterator: Any, steps: int) -> None:
        indices, count = position_of(iterator)
        sampler: Any = indices.sampler if isinstance(indices, BatchSampler) else indices
        if type(indices).__hash__ is not object.__hash__:  # A list of indices.
            return
        last = self._passes.get(indices)
        if last is None or count == 1:
            is_shuffled = isinstance(sampler, DistributedSampler) and sampler.shuffle
            self._passes[indices] = _Pass(sampler.epoch if is_shuffled else None, steps)
        now = self._passes[indices]
        now.batches += 1
        now.steps_fed += steps > now.step
        now.step = steps
        if last is None:
            self.is_in_first_epoch |= not steps
        elif last is not now:
            self.is_in_first_epoch &= not last.steps_fed
            self._compare(last, now, type(sampler) is SequentialSampler and len(indices) > 1)
        if count > 1 or self._latest != id(indices):
            self._restarts = 0
        self._latest = id(indices)

    def _compare(self, last: _Pass, now: _Pass, is_in_order: bool) -> None:
        if now.epoch is not None and now.epoch == last.epoch and last.steps_fed:
            self._report(
                "stale_batch",
                f"Each epoch of the loader at {place_of()} has the same batches in the same order. Call "
                "sampler.set_epoch(epoch) before each.",
            )
        self._restarts += is_in_order and last.batches == 1 and now.step > last.step
        if self._restarts == _RESTARTS:
            self._report(
                "stale_batch",
                f"The loader at {place_of()} starts again in every step, so all steps get its first batch. Loop over "
                "the loader, or keep its iterator.",
            )
