"""Resumes a run from its folder's latest checkpoint."""

import contextlib
import copy
from typing import Any, NamedTuple

from torch.optim.lr_scheduler import LRScheduler

import surestep.formats as formats
from surestep.checkpoint import location, run_folder
from surestep.checkpoint.matching import State, unless_malformed
from surestep.engine.schedules import Schedule
from surestep.engine.state import TrainingState
from surestep.run.folder import has_best, set_aside
from surestep.run.position import Position
from surestep.run.settings import Settings
from surestep.runtime.random_state import load_random_state
from surestep.runtime.text import listing, printable
from surestep.saving.checkpointer import Checkpointer
from surestep.saving.run_link import RunLink


class Start(NamedTuple):
    """Where a loop begins, and what it found in the folder."""

    position: Position
    stamp: int  # The largest in the folder.
    saved_steps: int  # Those of the latest checkpoint.
    has_loaded: bool = False
    limits: Any = None  # Those of the Run that wrote what was loaded.
    went_back_to: int | None = None  # The step whose checkpoint the script loads before its loop.


def start(settings: Settings, checkpointer: Checkpointer, position: Position | None) -> Start:
    """Load the folder's latest checkpoint if the step is not past it already, and return where to begin.

    `position` is where the same Run's last loop ended, if it can go on from there.
    """
    folder = settings.folder
    training = checkpointer.training
    link = checkpointer.link
    if link.folder != folder or not training.steps:
        checkpointer.note_start(_all_schedules(settings, training), include_frozen=settings.include_frozen)
    entries = location.candidates(folder, training.ranks)
    stamp = run_folder.latest_stamp(entries)
    # The step has gone on from the latest checkpoint, so whatever the script did to it since then is meant.
    is_current = (link.folder, link.stamp) == (folder, stamp)
    was_last = link.stateful is settings.stateful  # Otherwise another Run has moved the data on.
    is_new = position is None or not (is_current and was_last)
    if position is None or is_new:
        position = Position(settings.data, training.device(), training.ranks.size)
        settings.validation.load_state_dict({})
    found = Start(position, stamp, entries[0].steps if entries else training.steps)
    if entries and is_new:
        found = _resume(settings, training, link, found, is_current=is_current)
    link.folder = folder
    link.stateful = settings.stateful
    link.loaded = None
    if settings.validation.function is not None:
        is_there = training.ranks.on_first(lambda: has_best(folder))
        if not is_there and settings.validation.best is not None:
            settings.validation.best = None
            settings.validation.renew_patience()
    return found


def _all_schedules(settings: Settings, training: TrainingState) -> list[Schedule]:
    """Return the step's own, and those in `stateful`."""
    given = [schedule.inner for schedule in training.schedules.all]
    schedules = list(training.schedules.all)
    for held in settings.stateful.values():
        if isinstance(held, LRScheduler) and held.optimizer in training.optimizers and held not in given:
            with contextlib.suppress(TypeError):  # Its `step` takes an argument that only the user knows.
                schedules.append(Schedule(held))
    return schedules


def _resume(settings: Settings, training: TrainingState, link: RunLink, found: Start, *, is_current: bool) -> Start:
    """Load the latest checkpoint into the data position, the user's objects and, if it needs that, the step."""
    ranks = training.ranks
    training.strategy.shards.reshard()
    state, path, damaged = location.load(settings.folder, training.names, ranks, only_weights=is_current)
    ranks.on_first(lambda: set_aside(path for path in damaged if path != settings.folder))
    saved = state.get("run") or _latest_run_state(settings, training)
    found = found._replace(saved_steps=state["counters"]["steps"], went_back_to=saved.get("went_back_to"))
    earlier = link.loaded
    # The script has gone back by itself. If the folder's run did that already, this is only a restart.
    goes_back = (
        earlier is not None
        and not is_current
        and (earlier.path.parent, earlier.steps) == (settings.folder, training.steps)
        and earlier.path != path
        and earlier.steps != found.went_back_to
    )
    if earlier is not None and goes_back:
        state = location.load(earlier.path, training.names, ranks, only_weights=True).state
        saved = {**state["run"], "validation": saved.get("validation", {})}
        found = found._replace(went_back_to=earlier.steps)
    with contextlib.ExitStack() as undo:
        # These come first, since a scheduler may be among them or read them.
        in_use = link.stateful if is_current else {}
        ranks.together(lambda: _load_run_state(settings, found.position, saved, in_use, undo))
        if not (is_current or goes_back):
            settings.step.load_state_dict(state)
            found = found._replace(has_loaded=True, limits=saved.get("limits"))
        elif state["random"] is not None:
            load_random_state(state["random"], training.device())
        undo.pop_all()
    if goes_back:
        settings.validation.renew_patience()
    return found


def _latest_run_state(settings: Settings, training: TrainingState) -> State:
    """Return the "run" entry of the latest checkpoint that the run itself wrote.

    A checkpoint that `step.save` wrote after a loop goes on from where that loop left the data.
    """
    own = [entry for entry in location.candidates(settings.folder, training.ranks) if entry.path != settings.folder]
    return location.load(own[0].path, training.names, training.ranks, only_weights=True).state["run"] if own else {}


def _load_run_state(
    settings: Settings, position: Position, saved: State, in_use: State, undo: contextlib.ExitStack
) -> None:
    """Load the data position, the validation's state and the user's objects.

    The objects that are `in_use` have gone on from the checkpoint, like the step.
    """
    if not saved:
        return
    folder = printable(str(settings.folder))
    with unless_malformed():
        saved = formats.upgraded(formats.RUN, saved, f" in {folder}")
        if others := saved["stateful"].keys() ^ settings.stateful.keys():
            raise ValueError(
                f"The run in {folder} and this one differ in these names of `stateful`: "
                f"{listing(sorted(map(str, others)))}. Pass the same, or use another folder."
            )
        position.resume(saved["position"], saved["next_batch"])
        settings.validation.load_state_dict(saved["validation"])
    for name, held in settings.stateful.items():
        if in_use.get(name) is held:
            continue
        before = copy.deepcopy(held.state_dict())
        held.load_state_dict(saved["stateful"][name])
        undo.callback(held.load_state_dict, before)
