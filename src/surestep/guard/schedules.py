"""The schedulers of a guard's optimizers: stepping them, and their state."""

import copy
import inspect
import math
import weakref
from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from surestep._torch.optimizers import INNER_SCHEDULERS
from surestep.checkpoint.checked_file import warn_if_unstorable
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
        self._inner, self.foreign_steps = inner, 0
        weakref.finalize(inner, _LEFT_AT.pop, id(inner), None)
        self.name, self.optimizer = (
            type(inner).__name__,
            without_accelerate(getattr(inner, "optimizer", None), "optimizer"),
        )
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
        left_at = _LEFT_AT.get(id(self._inner))
        self.foreign_steps += left_at is not None and left_at < getattr(self._inner, "last_epoch", left_at)
        self.scheduler.step(*self._arguments(updates, loss))
        _LEFT_AT[id(self._inner)] = getattr(self._inner, "last_epoch", None)
        if self._wants_count:  # Only one of the two calls acts, according to its `t_in_epochs`.
            self.scheduler.step_update(updates)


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
        states = [_flattened(schedule.scheduler) for schedule in self._by_optimizer[optimizer]]
        if not states:
            return None
        return {
            "type": self.type_name(optimizer),
            "state": states[0] if len(states) == 1 else {INNER_SCHEDULERS: states},
        }

    def load_state_dict(self, optimizer: Optimizer, saved: dict[str, Any] | None) -> None:
        if saved is not None:
            own, state = self._by_optimizer[optimizer], copy.deepcopy(_flattened(saved["state"]))
            for schedule, each in zip(own, [state] if len(own) == 1 else state[INNER_SCHEDULERS], strict=True):
                _revived(schedule.scheduler, each)
