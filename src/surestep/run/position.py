"""Goes through the data epoch by epoch, and finds the same place again in another process."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from surestep.checkpoint.matching import State
from surestep.run.loaders import (
    batch_checksum,
    components_of,
    has_state,
    length_of,
    sample_of,
    samplers_on_their_device,
    takes_epoch,
)
from surestep.runtime.random_state import RandomState, load_random_state
from surestep.runtime.text import warn
from surestep.runtime.trees import map_tensors

END: Any = object()
_INEXACT = "The run goes on, but not exactly as it would have:"
_FIRST_BATCHES = 4  # So many of an epoch's first batches show whether it has the same order again.


class Position:
    """Iterates over the data, and can save and restore its place.

    `batches` of this `epoch` have been taken. Its order follows from the random state at its beginning.
    """

    def __init__(self, data: Iterable[Any], device: torch.device, ranks: int) -> None:
        self.epoch = 0
        self.batches = 0
        self.has_ended = False
        self.length = length_of(data)
        self._data: Any = data
        self._device = device
        self._ranks = ranks
        self._components = components_of(data)
        self._iterator: Iterator[Any] | None = None
        self._epoch_start_random: State = {}
        self._first_batches: list[Any] = []
        self._saved: State | None = None  # A place that the data has yet to be taken to.
        self._expected: int | None = None
        self._given_back: tuple[Any, State] | None = None  # A batch, and the place before it.

    def finished_epochs(self, *, has_taken: bool) -> int:
        """Return how many epochs are complete. With `has_taken`, the latest batch has yet to be trained on."""
        is_trained = not has_taken and self._given_back is None
        return self.epoch + (self.has_ended or (is_trained and 0 < self.batches == self.length))

    def is_past(self, epochs: int | None) -> bool:
        return epochs is not None and self.epoch + self.has_ended >= epochs

    def _generators(self) -> list[torch.Generator]:
        found = (getattr(component, "generator", None) for component in self._components)
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def _set_epoch(self) -> None:
        self._components = components_of(self._data)
        for component in self._components:
            if takes_epoch(component):
                component.set_epoch(self.epoch)
        self.length = length_of(self._data)

    def _random(self) -> State:
        streams = RandomState.capture(self._device, exact=True).state_dict(self._device)
        return {"streams": streams, "generators": [generator.get_state() for generator in self._generators()]}

    def _set_random(self, saved: State) -> None:
        load_random_state(_unpacked(saved["streams"]), self._device)
        for generator, state in zip(self._generators(), saved["generators"], strict=False):
            generator.set_state(state)

    @contextlib.contextmanager
    def keeping_random_state(self) -> Iterator[None]:
        """Put the global streams and the data's own generators back after the block."""
        before = self._random()
        try:
            yield
        finally:
            self._set_random(before)

    def take(self, epochs: int | None) -> Any:
        """Return the next batch, or `END` after the last epoch."""
        if self.is_past(epochs):
            return END
        if self._given_back is not None:
            batch, _ = self._given_back
            self._given_back = None
            return batch
        with samplers_on_their_device():
            if self._saved is not None:
                self._go_to(self._saved)
                self._saved = None
            batch = self._next(epochs)
        if self._expected is not None and batch is not END and batch_checksum(batch) != self._expected:
            _warn_of_other_data()
        self._expected = None
        return batch

    def give_back(self, batch: Any, place: State) -> None:
        """Put back a batch that was not trained on, so that it comes again."""
        if batch is not END:
            self._given_back = batch, place

    def _next(self, epochs: int | None) -> Any:
        while not self.is_past(epochs):
            if self.has_ended:
                self.epoch += 1
                self.batches = 0
                self.has_ended = False
                self._iterator = None
            if self._iterator is None:
                self._epoch_start_random = self._random()
                self._first_batches = []
                self._set_epoch()
                self._iterator = iter(self._data)
            random = (
                RandomState.capture(self._device) if self.batches == len(self._first_batches) < _FIRST_BATCHES else None
            )
            if (batch := next(self._iterator, END)) is not END:
                if random is not None:
                    self._first_batches = [*self._first_batches, _Sampled(random, sample_of(batch))]
                self.batches += 1
                return batch
            if not self.batches:
                raise ValueError(
                    f"The data gave no batch in epoch {self.epoch}. A generator or an iterator serves one epoch only: "
                    "pass a DataLoader, a list, or another object that can be iterated again."
                )
            self.has_ended = True
        return END

    def note(self) -> State:
        """Return the present place, cheaply enough for every step. `stored` makes it fit for a checkpoint."""
        if self._saved is not None:
            return self._saved
        if self._given_back is not None:
            return self._given_back[1]
        return {
            "epoch": self.epoch,
            "batches": self.batches,
            "has_ended": self.has_ended,
            "length": self.length,
            "ranks": self._ranks,
            "beginning": self._epoch_start_random,
            "opening": self._first_batches,
            "now": {"generators": [generator.get_state() for generator in self._generators()]},
            "loader": self._data.state_dict() if self._iterator is not None and has_state(self._data) else None,
        }

    def resume(self, saved: State, next_batch: int | None) -> None:
        """Go on from a stored place. The data is taken there when the next batch is needed, which may be never."""
        self.epoch = saved["epoch"]
        self.batches = saved["batches"]
        self.has_ended = saved["has_ended"]
        self._epoch_start_random = saved["beginning"]
        self._saved = saved if self._epoch_start_random else None
        self._expected = next_batch

    def _go_to(self, saved: State) -> None:
        """Take the data to a saved place. The global random streams stay as they are."""
        streams = self._random()["streams"]
        self._first_batches = saved["opening"]
        self._set_random(self._epoch_start_random)  # A sampler without a state of its own is replayed.
        self._set_epoch()
        length = self.length
        is_same = (saved["ranks"], saved["length"]) == (self._ranks, length)
        if not is_same:
            warn(
                f"{_INEXACT} it had {saved['ranks']} ranks and {saved['length']} batches an epoch, and now has "
                f"{self._ranks} and {length}. Some batches of this epoch may repeat or be left out."
            )
            self.batches = self.batches * length // saved["length"] if length and saved["length"] else self.batches
            self._first_batches = []
            self._expected = None
        if saved["loader"] is not None and has_state(self._data) and is_same:
            self._data.load_state_dict(saved["loader"])
            self._iterator = iter(self._data)  # Loading takes effect here, and may draw random numbers.
        else:
            self._replay()
        self._set_random({**saved["now"], "streams": streams})

    def _replay(self) -> None:
        """Reach the saved place by drawing the epoch's batches again.

        An epoch that has ended is replayed too, since the data may keep something of it, such as its order.
        """
        loader = getattr(self._data, "base_dataloader", self._data)  # Inside Accelerate's.
        if self.epoch and (getattr(loader, "persistent_workers", False) or has_state(loader)):
            iter(loader)  # Such a loader's first start draws other seeds than its later ones.
            self._set_random(self._epoch_start_random)
            self._set_epoch()
        self._iterator = iter(self._data)
        is_same = True
        for saved in self._first_batches:
            load_random_state(_unpacked(saved["random"]), self._device)
            is_same &= batch_checksum(sample_of(next(self._iterator, None))) == saved["mark"]
        rest = self.batches + self.has_ended - len(self._first_batches)
        next(itertools.islice(self._iterator, rest, rest), None)
        if not is_same:
            _warn_of_other_data()
            self._expected = None


class _Sampled(NamedTuple):
    """One of an epoch's first batches. Augmentation shares the random streams with the steps in between."""

    random: RandomState
    values: list[Any]

    def stored(self, device: torch.device) -> State:
        return {"random": _packed(self.random.state_dict(device)), "mark": batch_checksum(self.values)}


def stored(noted: State, device: torch.device) -> State:
    """Make what `Position.note` returned fit for a checkpoint."""
    opening = [each.stored(device) if isinstance(each, _Sampled) else each for each in noted.get("opening", [])]
    return {**noted, "beginning": _packed(noted["beginning"]), "opening": opening}


def _packed(value: Any) -> Any:
    """Turn a random state's long lists into tensors, which load much faster with `weights_only`."""
    if isinstance(value, dict):
        return {key: _packed(item) for key, item in value.items()}
    if not isinstance(value, list | tuple):
        return value
    return torch.tensor(value, dtype=torch.int64, device="cpu") if len(value) >= 624 else tuple(map(_packed, value))


def _unpacked(value: Any) -> Any:
    return map_tensors(lambda tensor: tuple(tensor.tolist()) if tensor.dtype == torch.int64 else tensor, value)


def _warn_of_other_data() -> None:
    warn(
        f"{_INEXACT} its next batch is another one, or an earlier one of this epoch was. Either the data changed, or "
        "it has a state that no checkpoint holds: a list that it shuffles in place, a generator of its own, or that of "
        "workers that were not started afresh. Derive its order and its noise from the epoch, in set_epoch, and the "
        "item's index."
    )
