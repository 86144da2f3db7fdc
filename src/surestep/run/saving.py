"""Puts a run's checkpoints together, and knows when one is due."""

import contextlib
import time
from pathlib import Path

import surestep.formats as formats
from surestep.checkpoint import run_folder
from surestep.checkpoint.matching import State
from surestep.checkpoint.storable import REMEDY, unstorable_in
from surestep.run.boundary import Boundary, with_modes
from surestep.run.position import stored
from surestep.run.resuming import Start
from surestep.run.settings import Settings
from surestep.run.writer import Writer
from surestep.saving.checkpointer import Checkpointer
from surestep.saving.collecting import tell_of_nan


class Saver:
    """Collects the step's and the run's state into checkpoints, and hands them to the `Writer`."""

    def __init__(self, settings: Settings, checkpointer: Checkpointer, start: Start, boundary: Boundary) -> None:
        self._settings = settings
        self._checkpointer = checkpointer
        training = checkpointer.training
        self._training = training
        self._link = checkpointer.link
        self._boundary = boundary
        self._position = start.position
        self._went_back_to = start.went_back_to
        self._stamp = start.stamp
        self._saved_steps = start.saved_steps
        self._saved_time = time.monotonic()
        self.writer = Writer(settings.folder, settings.keep, self._link.group_for("writing", training.ranks))
        self.has_unsaved_changes = training.steps != start.saved_steps

    def is_due(self) -> bool:
        steps = self._training.steps
        if steps <= self._saved_steps:
            return steps < self._saved_steps  # The user has gone back, and a kill must not undo that.
        period = self._settings.save_every
        if isinstance(period, int):
            return steps // period > self._saved_steps // period
        return time.monotonic() - self._saved_time >= period.total_seconds()

    def _run_state(self, place: State, *, rewound: bool) -> State:
        """Return the checkpoint's "run" entry."""
        return {
            "version": formats.RUN.version,
            "position": stored(place, self._training.device()),
            "next_batch": None,
            "stateful": self._boundary.stateful(rewound=rewound),
            "validation": self._settings.validation.state_dict(),
            "limits": self._settings.limits,
            "went_back_to": self._went_back_to,
        }

    def refuse_unstorable(self) -> None:
        """Raise now what the first save would raise much later."""

        def check() -> None:
            content = {**self._checkpointer.collect(), "run": self._run_state(self._position.note(), rewound=False)}
            if (found := unstorable_in(content)) is not None:
                raise TypeError(f"The run could not be saved: its checkpoint would hold {found}. {REMEDY}")

        self._training.ranks.together(check)

    def entries_for_user_save(self, target: Path) -> State:
        """Return what the run adds to a checkpoint that `step.save` writes.

        One in the run's folder may be the latest, so the run must be able to resume from it.
        """
        if target != self._settings.folder:
            return {}
        is_trained = self._training.steps != self._boundary.steps
        place = self._position.note() if is_trained else self._boundary.place
        return {"run": self._run_state(place, rewound=not is_trained)}

    def wait_for_writes(self) -> None:
        self.writer.join()

    def stage(self, *, is_leaving: bool = False, rewound: bool = False) -> State:
        """Copy the state at the boundary to host memory. With `rewound`, the loop's body has run since then."""
        self.writer.wait()
        training = self._training
        with contextlib.ExitStack() as stack:
            if is_leaving:
                stack.enter_context(training.without_open_step())
            if rewound:
                stack.enter_context(self._boundary.rewound())
            elif is_leaving:  # The body may have been cut off between an eval() and its train().
                stack.enter_context(with_modes(self._checkpointer.engine.latest_modes))
            content = self._settings.step.__content__(self._settings.include_frozen, is_leaving)

            def complete() -> State:
                content["run"] = self._run_state(self._boundary.place, rewound=rewound)
                content["random"] = self._boundary.random.state_dict(training.device())
                staged = self.writer.staged(content)
                tell_of_nan(staged["run"]["stateful"], "stateful")
                self._checkpointer.tell_of_unsaved_schedulers(staged)
                return staged

            return training.ranks.together(complete)

    def write(self, state: State, *, as_best: bool = False, wait: bool = False) -> None:
        """Write a staged checkpoint, in the background unless `wait`."""
        training = self._training
        self._stamp = training.ranks.item_of(0, run_folder.next_stamp(max(self._stamp, self._link.stamp or 0)))
        self._link.stamp = self._stamp
        state["stamp"] = self._stamp
        # A job that diverges and is restarted again and again must not push out its last good checkpoints.
        rotates = not as_best and self._checkpointer.engine.stopped_at != training.steps
        self.writer.write(state, training.names.parameter_keys(), as_best=as_best, rotates=rotates, wait=wait)
        if not as_best:
            self._saved_steps = state["counters"]["steps"]
            self._saved_time = time.monotonic()
            self.has_unsaved_changes = False
