"""Goes through the data epoch by epoch, and finds the same place again in another process."""

import itertools
import numbers
import zlib
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surestep.checkpoint.frozen import fingerprint
from surestep.runtime.random_state import RandomState
from surestep.runtime.text import warn
from surestep.runtime.trees import tensors_in

END: Any = object()
_INEXACT = "The run goes on, but not exactly as it would have:"


def batch_mark(batch: Any) -> int:
    found = tensors_in(batch, (Tensor, np.ndarray, str, bytes, numbers.Number))
    return zlib.crc32(ascii(list(map(_mark, found))).encode())


def _mark(item: Any) -> Any:
    if isinstance(item, Tensor):
        return fingerprint(item) if item.layout == torch.strided and not (item.is_nested or item.is_meta) else None
    return (None if item.dtype.hasobject else zlib.crc32(item.tobytes())) if isinstance(item, np.ndarray) else item


def _parts(data: Any) -> list[Any]:
    """Return the data, and whichever of a DataLoader's parts it has."""
    found = [data, *(getattr(data, name, None) for name in ("sampler", "batch_sampler", "dataset"))]
    return list({id(part): part for part in (*found, getattr(found[2], "sampler", None))}.values())


def _has_state(data: Any) -> bool:
    """Accelerate's loaders have the methods, but their state loses the order and the end of an epoch."""
    has_methods = hasattr(data, "state_dict") and hasattr(data, "load_state_dict")
    return has_methods and not hasattr(data, "use_stateful_dataloader")


def length_of(data: Any) -> int | None:
    try:
        return len(data) if isinstance(data, Sized) else None
    except TypeError:  # A DataLoader of an iterable data set.
        return None


class Position:
    """`batches` of this `epoch` have been taken. Its order follows from the random state at its beginning."""

    def __init__(self, data: Iterable[Any], device: torch.device, ranks: int) -> None:
        self._data: Any = data
        self._device, self._ranks = device, ranks
        self.epoch = self.batches = 0
        self._iterator: Iterator[Any] | None = None
        self._beginning: dict[str, Any] = {}
        self._has_ended = False

    def _generators(self) -> list[torch.Generator]:
        found = (getattr(part, "generator", None) for part in _parts(self._data))
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def _open(self) -> Iterator[Any]:
        for part in _parts(self._data):
            if hasattr(part, "set_epoch"):
                part.set_epoch(self.epoch)
        return iter(self._data)

    def _random(self) -> dict[str, Any]:
        streams = RandomState.capture(self._device, exact=True).state_dict(self._device)
        return {"streams": streams, "generators": [generator.get_state() for generator in self._generators()]}

    def _set_random(self, saved: dict[str, Any]) -> None:
        RandomState.from_state_dict(saved["streams"], self._device).restore(self._device)
        for generator, state in zip(self._generators(), saved["generators"], strict=False):
            generator.set_state(state)

    def take(self, epochs: int | None) -> Any:
        """Return the next batch, or `END` after the last epoch."""
        while epochs is None or self.epoch + self._has_ended < epochs:
            if self._has_ended:
                self.epoch, self.batches, self._iterator, self._has_ended = self.epoch + 1, 0, None, False
            if self._iterator is None:
                self._beginning = self._random()
                self._iterator = self._open()
            if (batch := next(self._iterator, END)) is not END:
                self.batches += 1
                return batch
            if not self.batches:
                raise ValueError(
                    f"The data gave no batch in epoch {self.epoch}. A generator or an iterator serves one epoch only: "
                    "pass a DataLoader, a list, or another object that can be iterated again."
                )
            self._has_ended = True
        return END

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "batches": self.batches,
            "has_ended": self._has_ended,
            "length": length_of(self._data),
            "ranks": self._ranks,
            "beginning": self._beginning,
            "now": self._random(),
            "loader": self._data.state_dict() if _has_state(self._data) else None,
        }

    def resume(self, saved: dict[str, Any]) -> bool:
        """Go to the saved place, leave the global random streams as they are, and return whether all was as saved."""
        self.epoch, self.batches, self._has_ended = saved["epoch"], saved["batches"], saved["has_ended"]
        self._beginning, length, streams = saved["beginning"], length_of(self._data), self._random()["streams"]
        is_same = (saved["ranks"], saved["length"]) == (self._ranks, length)
        if not is_same:
            warn(
                f"{_INEXACT} it had {saved['ranks']} ranks and {saved['length']} batches an epoch, and now has "
                f"{self._ranks} and {length}. Some batches of this epoch may repeat or be left out."
            )
            self.batches = self.batches * length // saved["length"] if length and saved["length"] else self.batches
        if saved["loader"] is not None and _has_state(self._data) and is_same:
            self._set_random(self._beginning)  # A sampler without a state of its own is replayed.
            self._data.load_state_dict(saved["loader"])
            self._iterator = self._open()  # Loading takes effect here, and may draw random numbers.
        else:
            self._replay()
        self._set_random({**saved["now"], "streams": streams})
        return is_same

    def _replay(self) -> None:
        loader = getattr(self._data, "base_dataloader", self._data)  # Inside Accelerate's.
        if (self.epoch or self._has_ended) and (getattr(loader, "persistent_workers", False) or _has_state(loader)):
            iter(loader)  # Such a loader's first start draws other seeds than its later ones.
        if not self._has_ended:
            self._set_random(self._beginning)
            self._iterator = self._open()
            next(itertools.islice(self._iterator, self.batches, self.batches), None)


def tell_if_other(batch: Any, mark: int | None) -> None:
    if mark is not None and batch is not END and batch_mark(batch) != mark:
        warn(
            f"{_INEXACT} its next batch is another one. Either the data changed, or it draws from a random state that "
            "no checkpoint holds: a generator of its own, or that of workers that were not started afresh. Seed it "
            "from the epoch, in set_epoch, and the item's index."
        )
