"""The optimizers that are being watched: finds them, and lets go of those that the script has."""

import gc
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from surestep.distributed.store_notes import StoreNotes
from surestep.runtime.wrappers import trained_parameters
from surestep.watch.discovery import Census
from surestep.watch.logs import LazyLog, log_files
from surestep.watch.options import Options, launched_rank
from surestep.watch.output import Output
from surestep.watch.watched import Watched

_ATTRIBUTE = "surestep_watch"  # Of an optimizer. As its own attribute, the engine does not keep it alive.
_FIRST_BACKWARDS = 32  # So many after an optimizer was built, it is found by its step alone.
_MANY = 32
_MOST_WATCHED = 1024
_PAUSE = 100  # Times a vain collection of garbage, before the next. A script may build a layer in each step.


def watcher_of(optimizer: Optimizer) -> Watched | None:
    return vars(optimizer).get(_ATTRIBUTE)


class Roster:
    """`finish` is called for each one that is let go of, and told whether its run was complete.

    Attributes:
        steps: Of all optimizers.
        unbegun: Those that a guard must take a snapshot for, before the next forward pass.
    """

    def __init__(self, options: Options, output: Output, finish: Callable[[Watched, bool], None]) -> None:
        self._options = options
        self._output = output
        self._finish = finish
        self._logs = None if options.log is None or launched_rank() else log_files(options.log, output)
        self._notes = StoreNotes()
        self._watched: list[Watched] = []
        self._searches_left = 0
        self._next_collection = 0.0
        self.census = Census()
        self.steps = 0
        self.unbegun: list[Watched] = []

    def __iter__(self) -> Iterator[Watched]:
        return iter(self._watched)

    def watch(self, optimizer: Optimizer) -> Watched:
        if (watched := watcher_of(optimizer)) is not None:
            return watched
        params = list(map(id, trained_parameters([optimizer])))
        alike = (each for each in reversed(self._watched) if list(map(id, each.training.parameters())) == params)
        # One that comes back takes turns with its successor.
        earlier = None if _ATTRIBUTE in vars(optimizer) else next((each for each in alike if each.training.steps), None)
        self.census.unwatched.pop(id(optimizer), None)
        models = earlier.training.modules if earlier else self.census.models_of(optimizer)
        log: Any = earlier.log if earlier else self._logs and LazyLog(self._logs)
        schedulers = self.census.schedulers_of(optimizer)
        watched = Watched(optimizer, models, schedulers, self._options, self._output, log, self._notes)
        if earlier is not None:
            watched.succeed(earlier)
        for old in [earlier] if earlier else self._idle():
            self._finish(old, False)
            self._watched.remove(old)
            self.unbegun = [each for each in self.unbegun if each is not old]
            vars(old.optimizer)[_ATTRIBUTE] = None
        vars(optimizer)[_ATTRIBUTE] = watched
        watched.latest_step = self.steps
        self._watched.append(watched)
        if self._options.guards:
            self.unbegun.append(watched)
            bystanders = self.census.bystanders([model for each in self._watched for model in each.training.modules])
            for each in self._watched:
                each.bystanders = bystanders
        return watched

    def _idle(self) -> list[Watched]:
        """A script may have an optimizer for each tensor, or may build one after another for tensors of their own."""
        count = len(self._watched)
        if count >= _MOST_WATCHED:
            return self._watched[:1]
        return [each for each in self._watched if count >= _MANY and self.steps - each.latest_step > 2 * count]

    def count_step(self, watched: Watched) -> None:
        self.steps += 1
        watched.latest_step = self.steps
        if self._options.guards and watched not in self.unbegun:
            self.unbegun.append(watched)

    def expect(self, optimizer: Optimizer) -> None:
        self.census.unwatched[id(optimizer)] = optimizer
        self._searches_left = _FIRST_BACKWARDS

    def find_holders(self, tensors: Callable[[], Sequence[Tensor]]) -> None:
        """Watch the optimizers that hold any of these tensors, ahead of their first step."""
        if not (self._searches_left and self.census.unwatched):
            return
        self._searches_left -= 1
        ids = set(map(id, tensors()))
        for optimizer in list(self.census.unwatched.values()):
            params = trained_parameters([optimizer])
            if not (ids.isdisjoint(map(id, params)) or any(map(nn.parameter.is_lazy, params))):
                self.watch(optimizer)

    def find_all(self) -> None:
        """A guard needs a copy of the buffers before the first forward pass."""
        self.find_holders(lambda: trained_parameters(list(self.census.unwatched.values())))

    def drop_abandoned(self) -> None:
        """Let go of those that nothing else keeps alive."""
        if (start := time.perf_counter()) < self._next_collection:
            return
        dropped: list[Watched] = []
        references = self._let_go(dropped.append)
        gc.collect()
        self._watched = [watched for reference in references if (watched := reference()) is not None]
        for watched in self._watched:
            watched.on_drop = None
        if self._options.guards:
            self.unbegun = list(self._watched)
        if dropped:
            while dropped:
                self._finish(dropped.pop(), True)
            gc.collect()
        else:
            self._next_collection = start + _PAUSE * (time.perf_counter() - start)

    def _let_go(self, on_drop: Callable[[Watched], None]) -> list[weakref.ref[Watched]]:
        watched_so_far = self._watched
        self._watched = []
        self.unbegun = []
        for watched in watched_so_far:
            watched.on_drop = on_drop
        return list(map(weakref.ref, watched_so_far))

    def release(self) -> None:
        for watched in self._watched:
            vars(watched.optimizer).pop(_ATTRIBUTE, None)
