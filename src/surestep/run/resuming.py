"""Takes a run up from its folder's latest checkpoint."""

import contextlib
import copy
from typing import NamedTuple

from torch.optim.lr_scheduler import LRScheduler

from surestep.checkpoint import location
from surestep.checkpoint.frozen import InitialWeights
from surestep.checkpoint.matching import State, unless_malformed
from surestep.guard.configuration import Configuration
from surestep.guard.core import GuardCore
from surestep.guard.schedules import Schedule
from surestep.run.folder import has_best, set_aside
from surestep.run.position import Position
from surestep.run.settings import Settings
from surestep.runtime.random_state import RandomState
from surestep.runtime.text import listing, printable

FORMAT_VERSION = 2


class Start(NamedTuple):
    position: Position
    stamp: int  # The largest in the folder.
    saved_steps: int  # Those of the latest checkpoint.
    has_loaded: bool


def start(settings: Settings, core: GuardCore, position: Position | None) -> Start:
    """`position` is where the same Run's last loop ended, if it can go on from there."""
    folder = settings.folder
    if not core.steps:
        _note_configuration(settings, core)
    entries = location.candidates(folder, core.ranks)
    stamp = max((entry.stamp for entry in entries), default=0)
    # The step has gone on from the latest checkpoint, so whatever the script did to it since then is meant.
    is_current = core.run_checkpoint == (folder, entries[0].stamp if entries else 0)
    saved_steps = entries[0].steps if entries else core.steps
    has_loaded = bool(entries) and not is_current
    if position is None or not is_current:
        position = Position(settings.data, core.device(), core.ranks.size)
        settings.validation.load_state_dict({})
        if entries:
            saved_steps = _resume(settings, core, position, with_step=has_loaded)
    if settings.validation.function is not None:
        is_there = core.ranks.together(lambda: core.ranks.rank == 0 and has_best(folder))
        if not core.ranks.item_of(0, is_there) and settings.validation.best is not None:
            settings.validation.forget_best()
    return Start(position, stamp, saved_steps, has_loaded)


def _note_configuration(settings: Settings, core: GuardCore) -> None:
    """The script may have gone on setting things up after it built the step."""
    given = [schedule.inner for schedule in core.schedules.all]
    schedules = list(core.schedules.all)
    for held in settings.stateful.values():
        if isinstance(held, LRScheduler) and held.optimizer in core.optimizers and held not in given:
            with contextlib.suppress(TypeError):  # Its `step` takes an argument that only the user knows.
                schedules.append(Schedule(held))
    options = core.configurations["built"].options
    core.configurations["started"] = Configuration(core.optimizers, schedules, core.names, options)
    if not settings.include_frozen:
        core.initial_weights = InitialWeights(core.names)


def _resume(settings: Settings, core: GuardCore, position: Position, *, with_step: bool) -> int:
    ranks = core.ranks
    core.fsdp.reshard()
    state, _, damaged = location.load(settings.folder, core.names, ranks, only_weights=not with_step)
    ranks.together(lambda: set_aside(path for path in damaged if ranks.rank == 0 and path != settings.folder))
    saved = state.get("run") or _latest_own_part(settings, core)
    with contextlib.ExitStack() as undo:
        # These come first, since a scheduler may be among them or read them.
        ranks.together(lambda: _take_own_part(settings, position, saved, undo))
        if with_step:
            settings.step.load_state_dict(state)
        elif state["random"] is not None:
            RandomState.from_state_dict(state["random"], core.device()).restore(core.device())
        undo.pop_all()
    return state["counters"]["steps"]


def _latest_own_part(settings: Settings, core: GuardCore) -> State:
    """A checkpoint that `step.save` wrote after a loop goes on from where that loop left the data."""
    own = [entry for entry in location.candidates(settings.folder, core.ranks) if entry.path != settings.folder]
    return location.load(own[0].path, core.names, core.ranks, only_weights=True).state["run"] if own else {}


def _take_own_part(settings: Settings, position: Position, saved: State, undo: contextlib.ExitStack) -> None:
    if not saved:
        return
    folder = printable(str(settings.folder))
    with unless_malformed():
        if saved["version"] > FORMAT_VERSION:
            raise ValueError(f"The run in {folder} has the newer version {saved['version']}. Upgrade surestep.")
        if others := saved["stateful"].keys() ^ settings.stateful.keys():
            raise ValueError(
                f"The run in {folder} and this one differ in these names of `stateful`: "
                f"{listing(sorted(map(str, others)))}. Pass the same, or use another folder."
            )
        position.resume(saved["position"], saved["next_batch"])
        settings.validation.load_state_dict(saved.get("validation", {}))
    for name, held in settings.stateful.items():
        before = copy.deepcopy(held.state_dict())
        held.load_state_dict(saved["stateful"][name])
        undo.callback(held.load_state_dict, before)
