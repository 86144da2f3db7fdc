"""Counts steps and skips, and knows when too many came in a row."""

from typing import Any

from surestep.checkpoint.names import Names
from surestep.engine.divergence import Streak
from surestep.engine.record import StepRecord
from surestep.engine.suspects import Suspects
from surestep.runtime.records import as_stored, from_stored


class SkipCounter:
    def __init__(self, max_skips: int | None, names: Names) -> None:
        self.max_skips = max_skips
        self.steps = self.skips = 0
        self.unread = 0  # A step that the device has taken, and the host not yet counted.
        self._names = names
        self._streak: Streak | None = None
        self._suspects: Suspects | None = None

    @property
    def updates(self) -> int:
        return self.steps - self.skips

    def expect_one(self) -> None:
        self.unread = 1

    def expect_none(self) -> None:
        self.unread = 0

    def count(self, record: StepRecord, suspects: Suspects | None) -> None:
        self.steps += 1
        if (cause := record.cause) is None:
            self._streak = self._suspects = None
            if record.loses_weights:
                self.note_lost_weights(self.steps)
            return
        self.skips += 1
        if cause == "weights":
            return self.note_lost_weights(self.steps - 1)
        if self._streak is None:
            self._streak = Streak(self.steps, cause, [])
            self._suspects = suspects
        self._streak.length += 1
        self._streak.overflowed |= bool(record.overflow)
        # A scale above its floor is still searching for its level.
        self._streak.counted += not (record.overflow and record.scale_can_fall)

    def note_lost_weights(self, step: int) -> None:
        self._streak = Streak(step, "weights", [])
        self._suspects = None

    def forgive(self) -> None:
        self._streak = self._suspects = None

    def is_due(self) -> bool:
        if self._streak is None:
            return False
        return self._streak.cause == "weights" or (self.max_skips is not None and self._streak.counted > self.max_skips)

    def _named_streak(self) -> Streak | None:
        """Naming the culprits makes the host wait, so it is put off until they are needed."""
        if self._streak is not None and self._suspects is not None:
            self._streak.names = self._suspects.culprits(self._streak.cause, self._names)
            self._suspects = None
        return self._streak

    def end_streak(self) -> Streak:
        streak = self._named_streak()
        self._streak = None
        assert streak is not None
        return streak

    def state_dict(self) -> dict[str, Any]:
        streak = self._named_streak()
        return {"steps": self.steps, "skips": self.skips, "streak": streak and as_stored(streak)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        self.skips = state["skips"]
        self._streak = state["streak"] and from_stored(Streak, state["streak"])
        self._suspects = None
