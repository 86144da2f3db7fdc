"""The optimizers that are being watched: finds them, and lets go of those that the script has."""

import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer

from surestep.distributed.store_notes import StoreNotes
from surestep.runtime.wrappers import trained_parameters
from surestep.watch.discovery import Budget, Census
from surestep.watch.logs import LazyLog, Logs
from surestep.watch.options import Options, launched_rank
from surestep.watch.output import Output
from surestep.watch.watched import Watched

_ATTRIBUTE = "surestep_watch"  # Of an optimizer. As its own attribute, the engine does not keep it alive.
_FIRST_BACKWARDS = 32  # After these, an optimizer is found by its step alone.
_MANY = 32
_MOST_WATCHED = 1024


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
        self._logs = None if options.log is None or launched_rank() else Logs(options.log, output)
        self._notes = StoreNotes()
        self._watched: list[Watched] = []
        self._budget = Budget()
        self._candidates: list[weakref.ref[Optimizer]] | None = None  # None until all objects have been searched.
        self._searches_left = _FIRST_BACKWARDS
        self.steps = 0
        self.unbegun: list[Watched] = []

    def __iter__(self) -> Iterator[Watched]:
        return iter(self._watched)

    def watch(self, optimizer: Optimizer, census: Census | None = None) -> Watched:
        if (watched := watcher_of(optimizer)) is not None:
            return watched
        params = list(map(id, trained_parameters([optimizer])))
        alike = (each for each in reversed(self._watched) if list(map(id, each.training.parameters())) == params)
        earlier = next((each for each in alike if each.training.steps), None)
        if census is None and (earlier is None or "initial_lr" in optimizer.param_groups[0]):
            census = self._budget.spend(Census)
        models = earlier.training.modules if earlier else census.models_of(optimizer) if census else []
        log: Any = earlier.log if earlier else self._logs and LazyLog(self._logs)
        schedulers = census.schedulers_of(optimizer) if census else []
        watched = Watched(optimizer, models, schedulers, self._options, self._output, log, self._notes)
        if earlier is not None:
            watched.succeed(earlier)
        for old in [earlier] if earlier else self._idle():
            self._finish(old, False)
            self._watched.remove(old)
            self.unbegun = [each for each in self.unbegun if each is not old]
            del vars(old.optimizer)[_ATTRIBUTE]
        vars(optimizer)[_ATTRIBUTE] = watched
        watched.latest_step = self.steps
        self._watched.append(watched)
        if self._options.guards:
            self.unbegun.append(watched)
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

    def find_all(self) -> bool:
        """Watch every optimizer that exists, unless that has been done. Return whether there is any."""
        if self._candidates is None:
            self._discover(None)
            self._candidates = self._candidates if self._watched else None
        return bool(self._watched)

    def find_holders(self, leaves: Callable[[], set[int]]) -> None:
        """Watch the optimizers that hold any tensor with these ids, ahead of their first step."""
        if self._searches_left and self._candidates != []:
            self._searches_left -= 1
            self._discover(leaves())

    def _discover(self, leaves: set[int] | None) -> None:
        census = None
        if self._candidates is None and (census := self._budget.spend(Census)) is not None:
            self._candidates = list(map(weakref.ref, census.optimizers))
        waiting = []
        for reference in self._candidates or ():
            params = [] if (optimizer := reference()) is None else trained_parameters([optimizer])
            if optimizer is None or not params or watcher_of(optimizer):
                continue
            if any(map(nn.parameter.is_lazy, params)) or (leaves is not None and leaves.isdisjoint(map(id, params))):
                waiting.append(reference)
            else:
                self.watch(optimizer, census)
        self._candidates = waiting

    def drop_abandoned(self) -> None:
        """Let go of those that nothing else keeps alive, if there is time to find out."""
        self._budget.spend(self._drop_abandoned)

    def _drop_abandoned(self) -> None:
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
        self._candidates = None
        self._searches_left = _FIRST_BACKWARDS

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
