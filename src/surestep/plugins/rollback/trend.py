"""Follows the loss, to say when the weights are worth examining and how large a difference matters."""

import itertools
import math
import statistics
from collections.abc import Mapping

from surestep.engine.record import StepRecord

HARMLESS, MODERATE, SEVERE = range(3)
# A difference matters from this share of all that the loss has fallen, or of the loss itself if that is more.
_SHARES = {MODERATE: (0.05, 0.1), SEVERE: (0.5, 0.5)}
_BLOCK = 10
_HIGH_IN_A_ROW = 3
_OVERFLOWS_IN_A_ROW = 2
# A fresh optimizer often overshoots, and comes back by itself.
_SETTLING = 2 * _BLOCK
_NOISES = 2.5
# The cause of damage often outlasts its first rollback.
_WARY_STEPS = 100


class Trend:
    """`top` is where the loss began, `level` its lowest median since the data last got harder."""

    def __init__(self) -> None:
        self.top = self.level = self.latest = math.nan
        self._noise = 0.0
        self._count = 0
        self._easier: list[float] | None = None  # Top and level from before harder data.
        self._block: list[float] = []
        self._high = self._overflows = self._wary_until = 0
        self.is_alarmed = self.has_risen = self._has_scale = False

    @property
    def is_uneasy(self) -> bool:
        """Whether the latest step looked wrong."""
        return bool(self._high or self._overflows)

    @property
    def is_wary(self) -> bool:
        return self._count < self._wary_until

    @property
    def lacks_a_scale(self) -> bool:
        """A run that began with good weights has not shown how bad bad ones are."""
        return not self._has_scale and self.top - self.level < 3 * abs(self.level)

    def take_scale(self, untrained: float) -> None:
        self.top = max(self.top, untrained) if math.isfinite(untrained) else self.top
        self._has_scale = True

    def margin(self, level: float, degree: int) -> float:
        of_progress, of_loss = _SHARES[degree]
        return max(of_loss * abs(level), of_progress * (self.top - level))

    def degree(self, now: float, then: float) -> int:
        """Compare the losses of the present and of older weights on one batch."""
        excess = now - then - (0 if self.is_wary else self._noise)
        return sum(excess > self.margin(then, degree) for degree in _SHARES)

    def note(self, record: StepRecord) -> None:
        if record.overflow:
            loss_fails = record.loss_is_known and not math.isfinite(record.loss)
            if loss_fails or not record.scale_can_fall:
                self._overflows += 1
                self.is_alarmed |= self._overflows == _OVERFLOWS_IN_A_ROW
        elif record.spike or not record.skipped:
            self._overflows = 0
            if record.loss_is_known:
                self._note_loss(record.loss)

    def _note_loss(self, loss: float) -> None:
        self._count += 1
        if self._count <= 2:  # The very first batch may be a stray one.
            self.top = self.level = loss if self._count == 1 else min(self.top, loss + 3 * abs(loss))
        self._block.append(loss)
        self._high = self._high + 1 if self._count > _SETTLING and self.is_high(loss) else 0
        if self._high == _HIGH_IN_A_ROW and not self.has_risen:
            self.is_alarmed = True
            self.latest = statistics.median(self._block[-_HIGH_IN_A_ROW:])
        if len(self._block) >= _BLOCK:
            block = self._block
            self._block = []
            self.note_level(statistics.median(block))
            if not self.has_risen:
                noise = statistics.median(abs(b - a) for a, b in itertools.pairwise(block))
                self._noise = (self._noise + noise) / 2 if self._noise else noise
            elif self._count < _SETTLING:
                self.is_alarmed = self.has_risen = False

    def is_high(self, loss: float, noises: float = _NOISES) -> bool:
        return loss > self.level + self.margin(self.level, MODERATE) + noises * self._noise

    def note_level(self, level: float) -> None:
        if math.isnan(self.top):
            self.top = self.level = level
        self.has_risen = self.is_high(level, 0 if self.is_wary else _NOISES)
        self.latest = max(level, self.latest) if self.is_alarmed else level
        self.is_alarmed |= self.has_risen
        self.level = min(self.level, level)
        if self._easier is not None and level <= self._easier[1] + 0.5 * (self._easier[0] - self._easier[1]):
            self.top = self._easier[0]
            self._easier = None

    def drop_alarm(self, *, stays_risen: bool) -> None:
        self.is_alarmed = False
        self.has_risen = stays_risen

    def accept(self) -> None:
        """The weights are sound, so a risen loss is the data's."""
        if self.latest > self.level:
            if self.latest > self.top:
                self._easier = self._easier or [self.top, self.level]
                self.top = self.latest
            self.level = self.latest
        self.is_alarmed = self.has_risen = False
        self._high = 0

    def go_back(self, level: float) -> None:
        self.level = self.latest = self.level if math.isnan(level) else max(self.level, level)
        self._block = []
        self._high = 0
        self._overflows = 0
        self._wary_until = self._count + _WARY_STEPS * bool(self._count)
        self.is_alarmed = self.has_risen = False

    def state_dict(self) -> dict[str, float]:
        return {"top": self.top, "level": self.level, "noise": self._noise, "count": self._count}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self.top, self.level, self._noise = (float(state[key]) for key in ("top", "level", "noise"))
        self._count = int(state["count"])
        self.latest = self.level
