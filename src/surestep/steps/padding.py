"""Keeps a loader from repeating rows, as `DistributedSampler` and Accelerate do to give all ranks equally many.

Their padding is switched off while they are read. Cutting it from the batches would depend on the collate function.
"""

import contextlib
import gc
import math
from collections.abc import Generator, Iterable, Iterator, Mapping
from types import CellType
from typing import Any

from torch import Tensor, nn
from torch.utils.data import BatchSampler, DistributedSampler

from surestep.loss.batches import Batch, with_rows
from surestep.runtime.text import warn
from surestep.runtime.trees import reachable

_NO_LOADERS = (Tensor, nn.Module, str, bytes, list, tuple, set, Mapping)
_UNPADDED = "Give each rank its own rows, as with Subset(data, range(rank, len(data), world_size))."


class Padding:
    """The rows that these batches repeat. With `is_shared_out` False, no other rank has rows, and none are sought."""

    def __init__(self, batches: Iterable[Any], is_shared_out: bool) -> None:
        self._batches = batches
        self._parts = list(reachable([batches], _sources_of)) if is_shared_out else []
        self._samplers = [part for part in self._parts if _pads(part)]
        self._dispatcher = next((part for part in self._parts if _is_a(part, "DataLoaderDispatcher")), None)
        self._may_exist = bool(self._samplers) or self._dispatcher is not None
        self.may_reach_first_batch = self._may_exist and (_length(batches) or 1) == 1
        self._obstacle: str | None = None
        if isinstance(batches, Iterator):  # It may have drawn its indices already.
            self._obstacle = "it got an iterator over the loader. Pass the loader itself, and do the rest in loss_fn."

    @property
    def can_be_removed(self) -> bool:
        """Whether the ranks' last batches may come to differ in size or number."""
        return self._obstacle is None and self._may_exist

    def keep_for_collectives(self) -> None:
        self._obstacle = f"the model or the loss talks to other ranks, which needs equal batches. {_UNPADDED}"

    def batches(self) -> Generator[tuple[Any, bool], None, None]:
        """Yield each batch, and whether it counts. A rank that has only padding keeps it, to run beside the others."""
        with contextlib.ExitStack() as restore:
            has_rows = True
            for sampler in self._samplers:
                has_rows &= self._switch_off(sampler, restore)
            for batch in self._batches:
                is_last = self._dispatcher is not None and self._dispatcher.end_of_dataloader
                yield self._cut(batch) if is_last else (batch, has_rows)

    def _switch_off(self, sampler: Any, restore: contextlib.ExitStack) -> bool:
        """Return whether this rank has rows of its own."""
        if self._obstacle is not None:
            return _tell(self._obstacle)
        if _is_a(sampler, "IterableDatasetShard"):
            return _tell("Accelerate does not say which they are. Leave dispatch_batches at its default.")
        with contextlib.ExitStack() as changes:
            if isinstance(sampler, DistributedSampler):
                rows = _length(sampler.dataset) or 0
                own = len(range(sampler.rank, rows, sampler.num_replicas))
                for part in self._parts:
                    # A batch that was full with the padding must not be dropped without it.
                    is_over_it = isinstance(part, BatchSampler) and getattr(part, "sampler", None) is sampler
                    if is_over_it and part.drop_last and not len(sampler) % part.batch_size:
                        _change(part, changes, drop_last=False)
                is_usual = len(sampler) == math.ceil(rows / sampler.num_replicas)
                _change(sampler, changes, total_size=rows, num_samples=own)
                if type(sampler) is not DistributedSampler and not (is_usual and _yields(sampler, own)):
                    return _tell(f"{type(sampler).__name__} repeats them in a way of its own. {_UNPADDED}")
                has_rows = own > 0
            else:
                _change(sampler, changes, even_batches=False)
                has_rows = not (self.may_reach_first_batch and _yields(sampler, 0))
            if has_rows:
                restore.push(changes.pop_all())
            return has_rows

    def _cut(self, batch: Any) -> tuple[Any, bool]:
        """Accelerate's dispatcher deals each batch out in equal slices, and notes how many rows the last one had."""
        dispatcher: Any = self._dispatcher
        place = {"process_index": dispatcher.state.process_index, "num_processes": dispatcher.state.num_processes}
        ((_, rows),) = with_rows([Batch((batch,), {})])
        if rows * place["num_processes"] <= dispatcher.remainder:
            return batch, True
        if self._obstacle is not None:
            return batch, _tell(self._obstacle)
        own = dispatcher.remainder - rows * place["process_index"]
        return (dispatcher.slice_fn(batch, slice(0, own), **place), True) if own > 0 else (batch, False)


def _tell(reason: str) -> bool:
    """Return that the batches count as they are."""
    warn(f"The loader repeats rows to give all ranks equally many. evaluate counts those twice, since {reason}")
    return True


def _change(target: Any, restore: contextlib.ExitStack, **values: Any) -> None:
    for name, value in values.items():
        restore.callback(setattr, target, name, getattr(target, name))
        setattr(target, name, value)


def _yields(sampler: Any, count: int) -> bool:
    try:
        return sum(1 for _ in sampler) == count
    except AssertionError:  # A subclass checks its sizes.
        return False


def _is_a(value: Any, name: str) -> bool:
    """Whether it is of this class of Accelerate's, which need not be installed."""
    return any(kind.__name__ == name and kind.__module__.startswith("accelerate.") for kind in type(value).__mro__)


def _length(value: Any) -> int | None:
    try:
        return len(value)
    except TypeError:
        return None


def _pads(part: Any) -> bool:
    """Whether it repeats rows on any rank, or may."""
    if isinstance(part, DistributedSampler):
        rows = _length(getattr(part, "dataset", None))
        return rows is not None and getattr(part, "total_size", 0) > rows
    if _is_a(part, "IterableDatasetShard"):
        rows = _length(part.dataset)
    elif _is_a(part, "BatchSamplerShard") and part.even_batches:
        rows = _length(part.batch_sampler.sampler) if type(part.batch_sampler) is BatchSampler else None
    else:
        return False
    if rows is None:
        return not part.drop_last
    return not part.drop_last and rows % (part.batch_size * (1 if part.split_batches else part.num_processes)) != 0


def _sources_of(part: Any) -> list[Any]:
    """Return what it iterates over. That leads through wrappers, generators and loaders, to the samplers."""
    held = [] if isinstance(part, _NO_LOADERS) else _held_by(part)
    return [each for each in held if isinstance(each, Iterable) and not isinstance(each, _NO_LOADERS)]


def _held_by(part: Any) -> list[Any]:
    try:
        return list(vars(part).values())
    except TypeError:  # A generator or a `map` has no attributes, and may keep its sources in a tuple or a closure.
        held = gc.get_referents(part) if isinstance(part, Iterator) else []
        return held + gc.get_referents(*(each for each in held if isinstance(each, tuple | CellType)))
