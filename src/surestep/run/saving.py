"""Puts a run's checkpoints together, and knows when one is due."""

import contextlib
import time
from pathlib import Path

from surestep.checkpoint import run_folder
from surestep.checkpoint.matching import State
from surestep.checkpoint.storable import REMEDY, unstorable_in
from surestep.engine.engine import Engine
from surestep.run.boundary import Boundary, with_modes, without_open_step
from surestep.run.position import Position, stored
from surestep.run.resuming import FORMAT_VERSION, Start
from surestep.run.settings import Settings
from surestep.run.writer import Writer
from surestep.saving.state import collect, tell_of_nan
from surestep.saving.unsaved import tell_of_unsaved_schedulers


class Saver:
    def __init__(self, settings: Settings, core: Engine, start: Start, boundary: Boundary) -> None:
        self._settings = settings
        self._core = core
        self._boundary = boundary
        self._position: Position = start.position
        self._went_back_to = start.went_back_to
        self._stamp = start.stamp
        self._saved_steps = start.saved_steps
        self._saved_time = time.monotonic()
        self.writer = Writer(settings.folder, settings.keep, core.run.group_for("writing", core.ranks))
        self.has_news = core.steps != start.saved_steps

    def is_due(self) -> bool:
        steps = self._core.steps
        if steps <= self._saved_steps:
            return steps < self._saved_steps  # The user has gone back, and a kill must not undo that.
        if isinstance(period := self._settings.save_every, int):
            return steps // period > self._saved_steps // period
        return time.monotonic() - self._saved_time >= period.total_seconds()

    def _own_part(self, place: State, *, rewound: bool) -> State:
        return {
            "version": FORMAT_VERSION,
            "position": stored(place, self._core.device()),
            "next_batch": None,
            "stateful": self._boundary.stateful(rewound=rewound),
            "validation": self._settings.validation.state_dict(),
            "limits": self._settings.limits,
            "went_back_to": self._went_back_to,
        }

    def refuse_unstorable(self) -> None:
        """Raise now what the first save would raise much later."""

        def check() -> None:
            content = {**collect(self._core), "run": self._own_part(self._position.note(), rewound=False)}
            if (found := unstorable_in(content)) is not None:
                raise TypeError(f"The run could not be saved: its checkpoint would hold {found}. {REMEDY}")

        self._core.ranks.together(check)

    def parts_for_users_save(self, target: Path) -> State:
        """`step.save` into the run's folder may be the latest checkpoint, so the run must be able to resume from it."""
        if target != self._settings.folder:
            return {}
        is_trained = self._core.steps != self._boundary.steps
        place = self._position.note() if is_trained else self._boundary.place
        return {"run": self._own_part(place, rewound=not is_trained)}

    def wait_for_writes(self) -> None:
        self.writer.join()

    def stage(self, *, is_leaving: bool = False, rewound: bool = False) -> State:
        """Copy the state at the boundary to host memory. With `rewound`, the loop's body has run since then."""
        self.writer.wait()
        core = self._core
        with contextlib.ExitStack() as stack:
            if is_leaving:
                stack.enter_context(without_open_step(core))
            if rewound:
                stack.enter_context(self._boundary.rewound())
            elif is_leaving:  # The body may have been cut off between an eval() and its train().
                stack.enter_context(with_modes(core.latest_modes))
            content = self._settings.step.__content__(self._settings.include_frozen, is_leaving)

            def complete() -> State:
                content["run"] = self._own_part(self._boundary.place, rewound=rewound)
                content["random"] = self._boundary.random.state_dict(core.device())
                staged = self.writer.staged(content)
                tell_of_nan(staged["run"]["stateful"], "stateful")
                tell_of_unsaved_schedulers(core, staged)
                return staged

            return core.ranks.together(complete)

    def write(self, state: State, *, as_best: bool = False, wait: bool = False) -> None:
        core = self._core
        self._stamp = core.ranks.item_of(0, run_folder.next_stamp(max(self._stamp, core.run.stamp or 0)))
        core.run.stamp = self._stamp
        state["stamp"] = self._stamp
        # A job that diverges and is restarted again and again must not push out its last good checkpoints.
        rotates = not as_best and core.stopped_at != core.steps
        (self.writer.write if wait else self.writer.start)(state, core.names.parameter_keys(), as_best, rotates)
        if not as_best:
            self._saved_steps = state["counters"]["steps"]
            self._saved_time = time.monotonic()
            self.has_news = False
