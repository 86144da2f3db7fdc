"""Notices a DataLoader that gives the training the same batches again."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler

from surestep._torch.loops import position_of, workers_of
from surestep._torch.tensors import versions
from surestep.distributed.checksums import checksum, has_plain_bits
from surestep.plugins.checks.base import sample
from surestep.runtime.text import place_of
from surestep.runtime.trees import tensors_in

_RESTARTS = 10


@dataclasses.dataclass
class _Pass:
    epoch: int | None
    step: int  # At its latest batch.
    batches: int = 0
    steps_fed: int = 0
    length: int | None = None
    backward: Any = None  # The latest before it.
    counts: list[int] = dataclasses.field(default_factory=list)  # The versions of the statistics at its start.
    first_batches: list[list[int]] = dataclasses.field(default_factory=list)  # As checksums.


class Loaders:
    """`statistics` returns the counters of the trained batch statistics, and the latest backward pass."""

    def __init__(self, report: Callable[[str, str], None], statistics: Callable[[], tuple[list[Tensor], Any]]) -> None:
        self._report = report
        self._statistics = statistics
        self._has_fed_steps = False
        self._validation: str | None = None  # The place of one that has moved the statistics.
        self._passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
        self._latest: int | None = None
        self._restarts = 0
        self.is_in_first_epoch = False

    def on_batch(self, iterator: Any, batch: Any, steps: int) -> None:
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
        if (workers := workers_of(iterator)) > 1 and count <= workers + 1:
            self._compare_workers(now.first_batches, batch, workers)
        if count == 1:
            self._note_start(now, indices)
        elif count == now.length:
            self._note_end(now)
        if last is None:
            self.is_in_first_epoch |= not steps
        elif last is not now:
            self.is_in_first_epoch &= not last.steps_fed
            self._compare(
                last, now, type(sampler) is SequentialSampler and len(indices) > 1 and torch.is_grad_enabled()
            )
        if count > 1 or self._latest != id(indices):
            self._restarts = 0
        self._latest = id(indices)

    def _note_start(self, now: _Pass, indices: Any) -> None:
        with contextlib.suppress(TypeError):  # A stream has no length.
            now.length = len(indices)
        if self._has_fed_steps and (now.length or 0) > 1:
            counters, now.backward = self._statistics()
            now.counts = versions(counters)

    def _note_end(self, now: _Pass) -> None:
        """A whole pass without a backward pass, between two that train, is a validation, with gradients or not."""
        if now.steps_fed:
            self._has_fed_steps = True
            if self._validation is not None:
                self._report(
                    "train_mode",
                    f"The loop at {self._validation} trains nothing, but runs the model in training mode, which moves "
                    "its batch statistics. Call model.eval() before validating, and model.train() afterwards.",
                )
        elif now.counts:
            counters, backward = self._statistics()
            if backward is now.backward and len(counters) == len(now.counts) and versions(counters) != now.counts:
                self._validation = place_of()

    def _compare_workers(self, batches: list[list[int]], batch: Any, workers: int) -> None:
        """The workers take turns, so the first one's next batch shows that the data is not all alike."""
        batches.append([int(checksum(sample(each))) for each in tensors_in(batch) if has_plain_bits(each)])
        if len(batches) > workers and batches[1:workers] == batches[: workers - 1] and batches[0] != batches[-1]:
            self._report(
                "stale_batch",
                f"All workers of the loader at {place_of()} yield the same batches. Give each worker its own part "
                "and its own random generator, by torch.utils.data.get_worker_info().",
            )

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
