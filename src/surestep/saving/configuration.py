"""What a script has set up before its first step: options, schedulers, and which parts are frozen.

A checkpoint holds a record of that. So `load` can tell a value that the script has changed, which must take effect,
from one that the run has changed, which comes from the checkpoint.
"""

import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

import surestep.formats as formats
from surestep._torch.optimizers import INNER_SCHEDULERS, PER_GROUP
from surestep.checkpoint.frozen import fingerprint
from surestep.checkpoint.matching import State, options_of
from surestep.checkpoint.names import Names
from surestep.engine.schedules import Schedule
from surestep.runtime.trees import copied

SCHEDULER = "the scheduler's "  # Begins the names of a scheduler's entries among a group's options.


def comparable(value: Any) -> Any:
    """Return a storable value that `==` can compare."""
    if isinstance(value, Tensor):
        return None if value.is_meta else value.item() if value.numel() == 1 else fingerprint(value)
    if isinstance(value, np.generic | np.ndarray):
        return comparable(value.tolist())
    if isinstance(value, list | tuple):
        return tuple(map(comparable, value))
    if isinstance(value, Mapping):
        return {str(key): comparable(item) for key, item in value.items()}
    if isinstance(value, numbers.Real) and value != value:
        return "nan"
    return value if value is None or type(value) in (bool, int, float, str) else type(value).__name__


def scheduler_entries(state: Any, group: int, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield what a scheduler's state says about one parameter group."""
    for key, value in state.items() if isinstance(state, Mapping) else ():
        if key == INNER_SCHEDULERS:
            for number, inner in enumerate(value):
                yield from scheduler_entries(inner, group, f"{path}{number}.")
        elif key in PER_GROUP and isinstance(value, list):
            yield from ((f"{SCHEDULER}{path}{key}", item) for item in value[group : group + 1])
        else:
            yield f"{SCHEDULER}{path}{key}", value


def flags_by_name(names: Names) -> dict[str, tuple[nn.Module | Tensor, bool]]:
    """Return whether each parameter requires gradients, and whether each module is in training mode."""
    params = {name: (param, param.requires_grad) for name, param in names.trainable().items()}
    return {**params, **{f"{name}.training": (module, module.training) for module, name in names.modules().items()}}


def flags_to_save(names: Names, roots: Sequence[nn.Module], trained_modes: Mapping[nn.Module, bool]) -> dict[str, bool]:
    """A whole model in evaluation mode is being validated, so the modes in which it was trained stand in."""
    modes = {} if all(root.training for root in roots) else trained_modes
    found = flags_by_name(names).items()
    return {name: modes.get(owner, flag) if isinstance(owner, nn.Module) else flag for name, (owner, flag) in found}


class Group(NamedTuple):
    parameter_ids: list[int]
    options: State


class Configuration:
    """A copy of the set-up as it is now. `options` are those of the step itself."""

    def __init__(
        self, optimizers: Sequence[Optimizer], schedules: Sequence[Schedule], names: Names, options: State
    ) -> None:
        self._names = names
        self.options = comparable(options)
        self.groups = {
            optimizer: [
                Group(list(map(id, each["params"])), copied(options_of(each))) for each in optimizer.param_groups
            ]
            for optimizer in optimizers
        }
        self.schedules = {
            optimizer: [(each, copied(each.state_dict())) for each in schedules if each.drives(optimizer, optimizers)]
            for optimizer in optimizers
        }
        self.ages = {
            optimizer: (
                bool(optimizer.state),
                *(comparable(each.position) for each, _ in self.schedules[optimizer][:1]),
            )
            for optimizer in optimizers
        }
        self._flags = {id(owner): flag for owner, flag in flags_by_name(names).values()}

    def entries(self, optimizer: Optimizer, group: int) -> State:
        """Return a group's options and its schedulers' entries, in the form of the record."""
        found = dict(self.groups[optimizer][group].options)
        for number, (_, state) in enumerate(self.schedules[optimizer]):
            found.update(scheduler_entries(state, group, f"{number}." if number else ""))
        return comparable(found)

    def flags(self) -> dict[str, bool]:
        owners = {name: id(owner) for name, (owner, _) in flags_by_name(self._names).items()}
        return {name: self._flags[owner] for name, owner in owners.items() if owner in self._flags}

    def record(self) -> State:
        """It goes by names, since another process may have other positions."""
        name_of = {id(param): name for name, param in self._names.trainable().items()}
        groups = [
            {
                "names": [name_of[each] for each in group.parameter_ids if each in name_of],
                "entries": self.entries(optimizer, index),
                "age": self.ages[optimizer],
            }
            for optimizer, own in self.groups.items()
            for index, group in enumerate(own)
        ]
        return {
            "version": formats.CONFIGURATION.version,
            "groups": groups,
            "flags": self.flags(),
            "options": self.options,
        }
