"""A resumed Muon sorts its parameters as the checkpoint's did, since their state fits no other rule."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from surestep.checkpoint.matching import State, optimizer_parts, with_optimizer_parts
from surestep.engine.state import TrainingState
from surestep.optim.muon import Muon
from surestep.saving.configuration import Configuration


@contextlib.contextmanager
def sorted_as_saved(
    training: TrainingState, configurations: Mapping[str, Configuration], state: State
) -> Iterator[State]:
    """Yield the state to load. If that fails, the groups are as they were."""
    groups = [group for each in training.optimizers if isinstance(each, Muon) for group in each.param_groups]
    before = [group["params"] for group in groups]
    try:
        if groups:
            # Loading says what is wrong with a malformed state.
            with contextlib.suppress(KeyError, TypeError, AttributeError, ValueError):
                pairs = zip(training.optimizers, optimizer_parts(state), strict=True)
                state = with_optimizer_parts(state, [_taken_over(training, *pair) for pair in pairs])
        note_sorting(configurations.values())
        yield state
    except BaseException:
        for group, params in zip(groups, before, strict=True):
            group["params"] = params
        note_sorting(configurations.values())
        raise


def note_sorting(configurations: Iterable[Configuration]) -> None:
    """A parameter that a checkpoint has moved to another group is no change of the script's."""
    for optimizer, built in (pair for each in configurations for pair in each.groups.items()):
        if isinstance(optimizer, Muon):
            known = {each for group in built for each in group.parameter_ids}
            built[:] = [
                group._replace(parameter_ids=[id(param) for param in now["params"] if id(param) in known])
                for group, now in zip(built, optimizer.param_groups, strict=False)
            ]


def _taken_over(training: TrainingState, optimizer: Any, part: State) -> State:
    if not (isinstance(optimizer, Muon) and part["optimizer_type"] == type(optimizer).__name__):
        return part
    trained = training.names.trained(optimizer)
    params = [trained.get(name) for name in part["parameter_names"]]
    return {**part, "optimizer": optimizer.sort_as_in(part["optimizer"], params)}
