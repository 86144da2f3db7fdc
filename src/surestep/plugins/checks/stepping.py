"""Steps that are taken twice, or hardly at all."""

import contextlib
import inspect
import itertools
import traceback
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from surestep.engine.explanation import CAUSES
from surestep.engine.record import StepRecord
from surestep.engine.state import TrainingState
from surestep.plugins.checks.base import Check
from surestep.runtime.text import place_of

_SKIP_WINDOW = 64
_SKIP_SHARE = 0.6
_GUARDS_OWN = ("surestep.engine.updater", "surestep.steps.closures")


class SchedulerTwice(Check):
    """Looks for a scheduler that the user's code steps too."""

    name = "scheduler_twice"

    def on_records(self, rows: Sequence[StepRecord]) -> None:
        for schedule in self.training.schedules.all:
            if schedule.foreign_steps > 1:  # Once may be a state that was loaded.
                self.report(
                    f"{schedule.name} is stepped by your code too, so the schedule runs ahead. Remove your "
                    f"scheduler.step() near {place_of()}, or leave the scheduler out of scheduler=."
                )


class _ForeignCalls:
    """An optimizer hook that records where the user's code has called `step`.

    It holds nothing of the guard, which the optimizer must not keep alive.
    """

    place: str | None = None

    def __call__(self, *_: Any) -> None:
        frames = traceback.walk_stack(inspect.currentframe())
        if not any(frame.f_globals.get("__name__") in _GUARDS_OWN for frame, _ in itertools.islice(frames, 12)):
            self.place = place_of()


class OptimizerTwice(Check):
    """Looks for an optimizer that the user's code steps too."""

    name = "optimizer_twice"

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._calls = _ForeignCalls()
        self._hooks = contextlib.ExitStack()
        self._seen = 0
        self._is_hooked = False
        weakref.finalize(self, self._hooks.close)

    def on_gradients(self, step: int, live: Sequence[Tensor]) -> None:
        if not (self._is_hooked or self.training.is_watched):
            self._is_hooked = True
            for optimizer in self.training.optimizers:
                with contextlib.suppress(AttributeError):  # Some wrappers never set up torch's hooks.
                    self._hooks.enter_context(optimizer.register_step_pre_hook(self._calls))
        place = self._calls.place
        self._calls.place = None
        self._seen += place is not None
        if self._seen > 1:  # Once may be a phase of the user's own between two guarded ones.
            self.on_inspection_end()
            self.report(
                f"The optimizer is also stepped by your code ({place}), unguarded. Remove that optimizer.step()."
            )

    def on_inspection_end(self) -> None:
        self._is_hooked = False
        self._hooks.close()


class ManySkips(Check):
    """Looks for a run in which most steps are skipped."""

    name = "many_skips"

    def forget_history(self) -> None:
        self._steps = 0
        self._skips = 0

    def on_records(self, rows: Sequence[StepRecord]) -> None:
        skips = [row for row in rows if row.skipped]
        if not self._steps and len(skips) == len(rows) and skips[-1].scale_can_fall:
            return  # A loss scale is searching for its level.
        self._steps += len(rows)
        self._skips += len(skips)
        if self._steps >= _SKIP_WINDOW:
            if self._skips > _SKIP_SHARE * self._steps and skips:
                self.report(
                    f"{self._skips} of the last {self._steps} steps were skipped (at {place_of()}), the latest because "
                    f"{CAUSES[skips[-1].cause or 'gradient']}. Call explain() and check the data, or raise "
                    "spike_threshold."
                )
            self.forget_history()
