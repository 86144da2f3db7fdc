"""Finds a scheduler that moves the rate but is in no checkpoint, so that a resumed run would start it afresh."""

from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from surestep.checkpoint.matching import State
from surestep.engine.state import TrainingState
from surestep.runtime.process import instances_of
from surestep.runtime.text import warn
from surestep.runtime.trees import tensors_in
from surestep.runtime.wrappers import without_accelerate
from surestep.saving.configuration import Configuration, comparable

_IDENTIFYING = ("last_epoch", "base_lrs", "_last_lr")


def rate_is_unexplained(built: Configuration, optimizer: Optimizer) -> bool:
    rates = comparable([group.get("lr") for group in optimizer.param_groups])
    if schedules := built.schedules[optimizer]:
        state = schedules[-1][0].state_dict()
        return isinstance(state, dict) and comparable(state.get("_last_lr", rates)) != rates
    first_rates = comparable([group.options.get("lr") for group in built.groups[optimizer]])
    return "initial_lr" in optimizer.param_groups[0] or rates[: len(first_rates)] != first_rates


def _schedulers_of(optimizers: list[Optimizer]) -> list[Any]:
    """An optimizer does not know its schedulers, so this searches all objects."""
    found = instances_of(LRScheduler)
    return [each for each in found if without_accelerate(getattr(each, "optimizer", None), "optimizer") in optimizers]


def _dicts_in(value: Any) -> Iterator[State]:
    for found in tensors_in(value, dict):
        yield found
        yield from _dicts_in(list(found.values()))


def _identity(state: State) -> Any:
    return comparable([state.get(key) for key in _IDENTIFYING])


def tell_of_unsaved_schedulers(training: TrainingState, suspects: list[Optimizer], content: State) -> None:
    """`suspects` are the optimizers whose rate is unexplained."""
    holders = [content.get("extras"), content.get("run", {}).get("stateful")]
    holders += [schedule.state_dict() for schedule in training.schedules.all]
    saved = [_identity(state) for state in _dicts_in(holders) if not state.keys().isdisjoint(_IDENTIFYING)]
    if unsaved := [each for each in _schedulers_of(suspects) if _identity(vars(each)) not in saved]:
        warn(
            f"A {type(unsaved[-1]).__name__} sets this optimizer's rate, but is not in the checkpoint, so a resumed "
            "run would start it afresh. Give it to the step as scheduler=. If you step it yourself, put it into the "
            "Run's `stateful`, or its state_dict() into `extras`."
        )
