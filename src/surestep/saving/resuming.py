"""Makes a loaded step the one that the script describes, from a checkpoint that an older script may have written."""

import inspect
import math
import re
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import surestep.formats as formats
from surestep._torch.optimizers import PER_GROUP
from surestep.checkpoint.matching import State, mismatch, optimizer_parts, options_of
from surestep.engine.scales import FixedScale
from surestep.engine.schedules import Schedule
from surestep.engine.state import TrainingState
from surestep.optim.adamw import AdamW
from surestep.runtime.text import listing, warn
from surestep.runtime.trees import copied
from surestep.saving.configuration import SCHEDULER, Configuration, comparable, flags_by_name, scheduler_entries

# The entries of a parameter group from which torch's schedulers compute the rate and the momentum.
_SCHEDULED = {"lr", "initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum"}
# State that Adam and RMSprop create in their first step only, and only if this option is set. It starts at zero.
_OPTIONAL_STATE = {"amsgrad": "max_exp_avg_sq", "centered": "grad_avg", "momentum": "momentum_buffer"}
_DERIVED = re.compile(r"[ .](base_lrs|_\w+)$")
_LONGEST_VALUE = 60


class Resumption:
    """Compares this script's set-up with that of the script which wrote a checkpoint."""

    def __init__(self, training: TrainingState, configurations: Mapping[str, Configuration], state: State) -> None:
        self._training = training
        self._state = state
        self._has_trained = training.steps > 0
        records = state["configurations"]
        started = configurations.get("started")
        # The moments at which two Runs began compare only if their steps had come equally far.
        is_comparable = started and "started" in records and _ages(started.record()) == _ages(records["started"])
        moment = "started" if is_comparable else "built"
        self._now: Configuration = configurations[moment]
        self._before = formats.upgraded(formats.CONFIGURATION, records[moment]) if records else self._guessed_record()
        self._groups_before = {name: group for group in self._before["groups"] for name in group["names"]}
        self._changes: dict[str, None] = {}
        self._overruled: dict[str, None] = {}

    def _guessed_record(self) -> State:
        """An older checkpoint shows the rates that its run began with, and its schedulers' arguments."""
        record = self._now.record()
        rates = self._state.get("first_rates", {})
        groups = iter(record["groups"])
        for optimizer, part in zip(self._training.optimizers, optimizer_parts(self._state), strict=False):
            arguments = {}
            if part["scheduler"] is not None and len(schedules := self._now.schedules[optimizer]) == 1:
                taken = inspect.signature(type(schedules[0][0].inner)).parameters.keys() - {"last_epoch", *PER_GROUP}
                arguments = {key: value for key, value in part["scheduler"]["state"].items() if key in taken}
            for _, group in zip(self._now.groups[optimizer], groups, strict=False):
                group["age"] = (False, *(0 if age else age for age in group["age"][1:]))
                entries = group["entries"]
                entries.update(comparable(dict(scheduler_entries(arguments, 0))))
                key = "initial_lr" if "initial_lr" in entries else "lr"
                rate = rates.get(next(iter(group["names"]), None))
                if rate is not None and not math.isclose(rate, entries.get(key) or 0, rel_tol=1e-6):
                    entries[key] = rate
        return {**record, "is_guessed": True}

    def match_groups(self, optimizer: Optimizer, part: State) -> None:
        """Give the optimizer the parameter groups that the run had added by then, and no later ones."""
        names = self._training.names
        saved_names = set(part["parameter_names"])
        own = len(self._now.groups[optimizer])
        later = [
            group for group in optimizer.param_groups[own:] if not saved_names.isdisjoint(names.of(group["params"]))
        ]
        optimizer.param_groups[own:] = later  # In place, since a wrapper shares this list with its optimizer.
        available = names.trainable()
        taken = names.trained().keys() | self._groups_before.keys() | self._state.get("first_rates", {}).keys()
        has_record = bool(self._state["configurations"]) or "first_rates" in self._state
        remaining = iter(part["parameter_names"])
        for group in part["optimizer"].get("param_groups", ()) if has_record else ():
            members = [name for _, name in zip(group["params"], remaining, strict=False)]
            if taken.isdisjoint(members) and (found := [name for name in members if name in available]):
                params = [(name, available[name]) if "param_names" in group else available[name] for name in found]
                optimizer.add_param_group({**copied(options_of(group)), "params": params})

    def apply_to(self, optimizer: Optimizer) -> bool:
        """Put the script's changes into the loaded optimizer and schedulers. Return whether a switch was among them."""
        schedules = [schedule for schedule, _ in self._now.schedules[optimizer]]
        for schedule in schedules:
            schedule.cover_added_groups()
        changes = [self._changes_in(optimizer, index) for index in range(len(self._now.groups[optimizer]))]
        keys = {key for changed in changes for key in changed}
        is_scheduled = bool(schedules) or "initial_lr" in optimizer.param_groups[0]
        is_rescheduled = any(key in _SCHEDULED or key.startswith(SCHEDULER) for key in keys)
        if not is_rescheduled and any(schedule.has_another_function() for schedule in schedules):
            self._changes["the scheduler's function gives other rates"] = None
            is_rescheduled = True
        for group, built, changed in zip(optimizer.param_groups, self._now.groups[optimizer], changes, strict=False):
            for key in changed.keys() & built.options.keys():
                if not (is_scheduled and key in _SCHEDULED):
                    _set_option(optimizer, group, key, copied(built.options[key]))
        self._pass_on_defaults(optimizer, changes, is_scheduled)
        if is_rescheduled and is_scheduled and (not schedules or any(each.wants_loss for each in schedules)):
            self._rescale(optimizer, changes)
        elif is_rescheduled and schedules:
            self._replay(optimizer)
        return any(isinstance(before, bool | None) for changed in changes for before in changed.values())

    def _pass_on_defaults(self, optimizer: Optimizer, changes: Sequence[State], is_scheduled: bool) -> None:
        """A group that the run has added took the optimizer's defaults, so it follows a change of those."""
        for built, changed in zip(self._now.groups[optimizer], changes, strict=True):
            for key in changed.keys() & optimizer.defaults.keys() - (_SCHEDULED if is_scheduled else set()):
                default = optimizer.defaults[key]
                for group in optimizer.param_groups[len(changes) :]:
                    if comparable([built.options[key], group[key]]) == comparable([default, changed[key]]):
                        _set_option(optimizer, group, key, copied(default))

    def _changes_in(self, optimizer: Optimizer, index: int) -> State:
        """Return the earlier values of what the script has changed for one group."""
        group = optimizer.param_groups[index]
        now = self._now.entries(optimizer, index)
        name = next(iter(self._training.names.of(group["params"][:1])), "")
        recorded = self._groups_before.get(name)
        # A step that is built around a used optimizer finds the run's values in it, not the script's.
        if recorded is None or recorded["age"] != self._now.ages[optimizer]:
            return {}
        before = recorded["entries"]
        changed = {key: before[key] for key, value in now.items() if before.get(key, value) != value}
        # What a scheduler derives from its arguments would only repeat them.
        named = [key for key in changed if not _DERIVED.search(key)] or changed
        for key in (key for key in named if key != "initial_lr" or "lr" not in changed):
            self._changes[f"{key} from {_shown(changed[key])} to {_shown(now[key])}"] = None
        if "is_guessed" in self._before:
            moving = _SCHEDULED | {"momentum", "betas"} if "initial_lr" in group else _SCHEDULED
            for key in optimizer.defaults.keys() & now.keys() & group.keys() - moving:
                if comparable(group[key]) != now[key]:
                    self._overruled[f"{key}={comparable(group[key])}"] = None
        return changed

    def _replay(self, optimizer: Optimizer) -> None:
        """Run the script's schedulers from their start up to the checkpoint. Most compute each rate from the last."""
        built = self._now.groups[optimizer]
        groups = list(optimizer.param_groups)
        loaded = [(schedule, copied(schedule.state_dict())) for schedule, _ in self._now.schedules[optimizer]]
        positions = [schedule.position for schedule, _ in loaded]
        optimizer.param_groups[:] = [group | copied(first.options) for group, first in zip(groups, built, strict=False)]
        try:
            counts = {}
            for (schedule, first_state), position in zip(self._now.schedules[optimizer], positions, strict=True):
                schedule.load_state_dict(first_state)
                counts[schedule] = self._training.counter.updates if position is None else position - schedule.position
            _step_each(counts)
            for group, first, replayed in zip(groups, built, optimizer.param_groups, strict=False):
                for key, value in options_of(replayed).items():
                    if key in _SCHEDULED or comparable(value) != comparable(first.options.get(key, value)):
                        group[key] = value
        finally:
            optimizer.param_groups[:] = groups
        for schedule, state in loaded:
            schedule.load_state_dict(_with_added_groups(schedule.state_dict(), state))

    def _rescale(self, optimizer: Optimizer, changes: Sequence[State]) -> None:
        """A schedule that depends on past losses, or that only the user holds, keeps the reductions it has made."""
        for group, built, changed in zip(optimizer.param_groups, self._now.groups[optimizer], changes, strict=False):
            for key in changed.keys() & _SCHEDULED:
                value = built.options[key]
                group[key] = group[key] * value / changed[key] if changed[key] else copied(value)
            if changed.get("lr") and "initial_lr" in group.keys() - built.options.keys():
                group["initial_lr"] = group["initial_lr"] * built.options["lr"] / changed["lr"]
        keys = {key for changed in changes for key in changed}
        for number, (schedule, first_state) in enumerate(self._now.schedules[optimizer]):
            path = f"{SCHEDULER}{number}." if number else SCHEDULER
            own = {key: value for key, value in first_state.items() if f"{path}{key}" in keys and key != "_last_lr"}
            state = schedule.state_dict()
            schedule.load_state_dict(_with_added_groups(state | own, state))

    def finish(self) -> None:
        """Do what cannot fail, once all else is loaded, and tell of the changes."""
        self._apply_flags()
        for key, value in self._now.options.items():
            if (before := self._before["options"].get(key, value)) != value:
                self._changes[f"{key} from {before} to {value}"] = None
                if key == "loss_scale" and value is not None and isinstance(scale := self._training.scale, FixedScale):
                    scale.load_state_dict(FixedScale(value).state_dict())
        if self._changes:
            warn(
                f"The script has changed since the checkpoint was saved, and this takes effect after step "
                f"{self._training.steps}: {listing(list(self._changes))}."
            )
        if self._overruled:
            warn(
                f"The checkpoint does not say what its script had set, so its {listing(sorted(self._overruled))} "
                "stays. To keep yours, set it in optimizer.param_groups after loading."
            )

    def _apply_flags(self) -> None:
        saved = self._state["flags"]
        before = self._before["flags"]
        now = self._now.flags()
        found = flags_by_name(self._training.names)
        # A model that is in evaluation mode now is loaded for inference.
        roots = [name for name, (owner, _) in found.items() if any(owner is root for root in self._training.modules)]
        takes_modes = all(found[name][1] and saved.get(name, True) for name in roots)
        for name, (owner, _) in found.items():
            if name in now and before.get(name, now[name]) != now[name]:
                if isinstance(owner, Tensor):
                    self._changes[f"{name} is {'trained' if now[name] else 'frozen'}"] = None
            elif name in saved and (self._has_trained or saved[name] != before.get(name)):
                if not isinstance(owner, nn.Module):
                    owner.requires_grad_(bool(saved[name]))
                elif takes_modes:
                    owner.training = bool(saved[name])


def _ages(record: State) -> set[Any]:
    return {group["age"] for group in record["groups"]}


def _shown(value: Any) -> str:
    return textwrap.shorten(str(value), _LONGEST_VALUE, placeholder=" ...")


def _set_option(optimizer: Optimizer, group: State, key: str, value: Any) -> None:
    if isinstance(optimizer, AdamW | torch.optim.Adam | torch.optim.RMSprop) and key in _OPTIONAL_STATE and value:
        for param in group["params"]:
            if state := optimizer.state.get(param):
                state.setdefault(_OPTIONAL_STATE[key], torch.zeros_like(state.get("exp_avg_sq", param)))
    group[key] = value


def _step_each(counts: dict[Schedule, int]) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of a scheduler that steps before its optimizer.
        for update in range(1, max(counts.values()) + 1):
            for schedule in (schedule for schedule, count in counts.items() if update <= count):
                try:
                    schedule.repeat_step(update)
                except ValueError as error:
                    raise mismatch(f"{schedule.name} does not reach its step ({str(error).rstrip('.')})") from error


def _with_added_groups(state: State, loaded: State) -> State:
    """Groups that the run has added keep their entries."""
    lists = [key for key in PER_GROUP if isinstance(state.get(key), list) and key in loaded]
    return state | {key: state[key] + loaded[key][len(state[key]) :] for key in lists}
