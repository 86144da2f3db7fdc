"""The schedulers of a guard's optimizers: stepping them, and their state."""

import copy
import inspect
import math
import weakref
from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from surestep._torch.optimizers import INNER_SCHEDULERS
from surestep.checkpoint.matching import mismatch
from surestep.checkpoint.storable import warn_if_unstorable
from surestep.runtime.arguments import one_or_many
from surestep.runtime.trees import map_tensors, tensors_in
from surestep.runtime.wrappers import without_accelerate

# By a scheduler's id, its `last_epoch` after the latest step by any guard.
_LEFT_AT: dict[int, Any] = {}


@runtime_checkable
class _Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any) -> Any: ...


def _flattened(state: Any) -> Any:
    """Replace the schedulers that a scheduler holds by their states, and leave out its optimizer."""
    return map_tensors(
        lambda held: None if isinstance(held, Optimizer) else _flattened(held.state_dict()), state, _Stateful
    )


def _revived(live: Any, saved: Any) -> Any:
    """Undo `_flattened`: load the held schedulers, and return `saved` with them in their places."""
    if isinstance(live, _Stateful):
        if not isinstance(live, Optimizer):
            live.load_state_dict(_revived(live.state_dict(), saved))
        return live
    if next(tensors_in(live, _Stateful), None) is None:
        return saved
    if isinstance(live, dict):
        return {key: _revived(live.get(key), value) for key, value in saved.items()}
    return type(live)(map(_revived, live, saved))


class Schedule:
    def __init__(self, scheduler: Any) -> None:
        if not (isinstance(scheduler, _Stateful) and hasattr(scheduler, "step")) or isinstance(scheduler, Optimizer):
            raise TypeError(f"scheduler must be a learning-rate scheduler, or a list of them, not {scheduler!r}.")
        self.scheduler: Any = scheduler
        inner = without_accelerate(scheduler, "scheduler")
        self.inner: Any = inner
        self.foreign_steps = 0
        self._functions: dict[int, list[Any]] = {}  # By a scheduler's id, one for each group that it has ever had.
        weakref.finalize(inner, _LEFT_AT.pop, id(inner), None)
        self.name = type(inner).__name__
        self.optimizer = without_accelerate(getattr(inner, "optimizer", None), "optimizer")
        # timm's schedulers keep no count of their own, and its plateau scheduler holds torch's.
        self._wants_count = hasattr(inner, "step_update")
        held = getattr(inner, "lr_scheduler", inner) if self._wants_count else inner
        self.wants_loss = isinstance(held, ReduceLROnPlateau)
        self.wants_a_maximum = self.wants_loss and held.mode == "max"
        try:
            inspect.signature(inner.step).bind(*self._arguments(0, 0.0))
        except TypeError as error:
            raise TypeError(
                f"The scheduler {self.name} cannot be stepped for you ({error}). Leave it out, and step it yourself "
                "when the report is not skipped."
            ) from None
        warn_if_unstorable(f"The scheduler {self.name}", _flattened(scheduler))

    def _arguments(self, updates: int, loss: float) -> list[float]:
        return [updates] * self._wants_count + [loss] * self.wants_loss

    def step(self, updates: int, loss: float) -> None:
        if self.wants_loss and math.isnan(loss):
            raise RuntimeError(f"{self.name} needs the loss. Call guard.backward(loss) in place of loss.backward().")
        left_at = _LEFT_AT.get(id(self.inner))
        self.foreign_steps += left_at is not None and left_at < getattr(self.inner, "last_epoch", left_at)
        self.scheduler.step(*self._arguments(updates, loss))
        _LEFT_AT[id(self.inner)] = getattr(self.inner, "last_epoch", None)
        if self._wants_count:  # Only one of the two calls acts, according to its `t_in_epochs`.
            self.scheduler.step_update(updates)

    def repeat_step(self, updates: int) -> None:
        """Take a step that the saved run has taken."""
        self.inner.step(*self._arguments(updates, math.nan))
        if self._wants_count:
            self.inner.step_update(updates)

    @property
    def position(self) -> Any:
        """The scheduler's own count of its steps, or None if it keeps none."""
        return getattr(self.inner, "last_epoch", None)

    def drives(self, optimizer: Optimizer, among: Sequence[Optimizer]) -> bool:
        return (self.optimizer or among[0]) is optimizer

    def state_dict(self) -> Any:
        return _flattened(self.scheduler)

    def load_state_dict(self, state: Any) -> None:
        _revived(self.scheduler, copy.deepcopy(state))
        _LEFT_AT.pop(id(self.inner), None)
        for each in self._with_functions():
            known = each.lr_lambdas + self._functions.get(id(each), [])[len(each.lr_lambdas) :]
            self._functions[id(each)] = known
            each.lr_lambdas = known[: len(each.base_lrs)]

    def _with_functions(self) -> list[Any]:
        """Return the schedulers whose rates come from functions, which no state dict holds."""
        found = [self.inner]
        for each in found:
            found += getattr(each, INNER_SCHEDULERS, ())
        return [each for each in found if isinstance(each, LambdaLR) and each.last_epoch >= 0]

    def has_another_function(self) -> bool:
        """Whether a function gives another rate now than it gave the saved run."""
        return any(
            not _gives(function, each, group)
            for each in self._with_functions()
            for group, function in enumerate(each.lr_lambdas[: len(each.get_last_lr())])
        )

    def cover_added_groups(self) -> None:
        """A group that the run has added needs a function too. It takes the one that gives its saved rate."""
        for each in self._with_functions():
            for group in range(len(each.lr_lambdas), min(len(each.base_lrs), len(each.get_last_lr()))):
                if not (fitting := [function for function in each.lr_lambdas if _gives(function, each, group)]):
                    raise mismatch("its scheduler has a function for a parameter group that this one lacks")
                each.lr_lambdas.append(fitting[0])


def _gives(function: Any, scheduler: Any, group: int) -> bool:
    rate = scheduler.base_lrs[group] * function(scheduler.last_epoch)
    return math.isclose(rate, scheduler.get_last_lr()[group], rel_tol=1e-6)


class Schedules:
    def __init__(self, given: Any, optimizers: Sequence[Optimizer]) -> None:
        self.all = list(map(Schedule, one_or_many(given)))
        if len({id(schedule.scheduler) for schedule in self.all}) < len(self.all):
            raise ValueError("A scheduler is listed twice, and would run at double speed. List it once.")
        self._by_optimizer: dict[Optimizer, list[Schedule]] = {optimizer: [] for optimizer in optimizers}
        for schedule in self.all:
            if (own := self._by_optimizer.get(schedule.optimizer or optimizers[0])) is None:
                raise ValueError("The scheduler belongs to another optimizer. Build it on one that this step uses.")
            own.append(schedule)
        self.wants_loss = any(schedule.wants_loss for schedule in self.all)

    def __len__(self) -> int:
        return len(self.all)

    def step(self, updates: int, loss: float) -> None:
        for schedule in self.all:
            schedule.step(updates, loss)

    def type_name(self, optimizer: Optimizer) -> str | None:
        return " and ".join(schedule.name for schedule in self._by_optimizer[optimizer]) or None

    def state_dict(self, optimizer: Optimizer) -> dict[str, Any] | None:
        """Several schedulers of one optimizer are stored as torch stores a chain of them."""
        states = [schedule.state_dict() for schedule in self._by_optimizer[optimizer]]
        if not states:
            return None
        return {
            "type": self.type_name(optimizer),
            "state": states[0] if len(states) == 1 else {INNER_SCHEDULERS: states},
        }

    def load_state_dict(self, optimizer: Optimizer, saved: dict[str, Any] | None) -> None:
        if saved is not None:
            own = self._by_optimizer[optimizer]
            state = _flattened(saved["state"])
            for schedule, each in zip(own, [state] if len(own) == 1 else state[INNER_SCHEDULERS], strict=True):
                schedule.load_state_dict(each)
