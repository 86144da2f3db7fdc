"""Keeps a few snapshots, and goes back to one if it does clearly better than the present weights on the same data."""

import collections
import contextlib
import math
import statistics
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from surestep._torch.modules import all_modules
from surestep.engine.divergence import DivergenceError
from surestep.engine.engine import Engine
from surestep.loss.weights import as_tensor
from surestep.plugins.rollback.snapshot import Norms, Snapshot, norms_of, scalar_buffers, shrink_weights, weights_kept
from surestep.plugins.rollback.trend import HARMLESS, MODERATE, SEVERE, Trend
from surestep.runtime.findings import TrainingWarning
from surestep.runtime.interrupts import uninterrupted
from surestep.runtime.text import warn
from surestep.snapshot.module_state import ModuleState

# Early on, the same number of lost steps costs more.
_PERIODS = {0: 10, 20: 25, 200: 50}  # From which step on.
_SOON = 12
_BATCHES = 3
_TIME_TO_HEAL = 40
# Rollbacks are in a row unless this many steps between them are kept.
_HEADWAY = 50
_AT_ONCE = 5
# The run stops at so many in a row, once they have gone on for so many steps.
_TOO_MANY = 4
_TOO_LONG = 80
# Weights explain a rise of the loss if they account for this share of it.
_EXPLAINED = 0.2
_RAISED_RATE = 1.5


class Rollback:
    """`loss_on` gives the present weights' loss on a step's batch, or a fixed one for None, alike on all ranks."""

    def __init__(self, core: Engine, loss_on: Callable[[Any], float]) -> None:
        self._core = weakref.proxy(core)
        self._loss_on = loss_on
        self.start_afresh()

    def start_afresh(self, saved: Mapping[str, float] | None = None) -> None:
        self._trend = Trend()
        if saved is not None:
            self._trend.load_state_dict(saved)
        self._snapshots: list[Snapshot] = []
        self._batches: collections.deque[Any] = collections.deque(maxlen=_BATCHES)
        self._lr = math.nan
        self._sees_loss = True
        self._next_snapshot = self._in_a_row = 0
        self._ailing_since: int | None = None
        self._first_rollback = self._latest_rollback = -math.inf

    def state_dict(self) -> dict[str, float]:
        return self._trend.state_dict()

    def before_update(self, replay: Any) -> None:
        if replay is not None or not self._batches:
            self._batches.append(replay)
        if not self._snapshots:
            self._take_snapshot(self._core.step.give_away_buffers(), norms_of(self._core), math.inf)

    def forget_latest_batch(self) -> None:
        """It raised on some rank, and would again."""
        if self._batches[-1] is not None:
            self._batches.pop()

    def note(self, values: Mapping[str, float]) -> None:
        self._trend.note(values)
        self._lr = values["lr"]
        self._sees_loss = bool(values["loss_is_known"])
        if math.isnan(self._snapshots[-1].lr):
            self._snapshots[-1].lr = self._lr

    def after_step(self) -> None:
        core = self._core
        trend = self._trend
        if not self._snapshots or not (trend.is_alarmed or core.counter.is_due() or core.steps >= self._next_snapshot):
            return
        norms = self._unless_ruined()
        if norms is None:
            return
        is_time = core.steps >= self._next_snapshot
        if is_time and not self._sees_loss:
            self._follow_fixed_batch()
        if trend.is_alarmed or core.counter.is_due():
            self._examine()
        elif not trend.has_risen:
            self._ailing_since = None
        if core.steps >= self._next_snapshot:
            self._next_snapshot = core.steps + (1 if trend.is_uneasy and self._sees_loss else _SOON)
            if self._ailing_since is None and not trend.is_uneasy:
                self._take_snapshot(ModuleState(all_modules(core.modules)), norms, trend.latest)

    def before_save(self) -> None:
        """No loss has seen the latest update, and the run may end here."""
        if not self._snapshots or self._unless_ruined() is None:
            return
        if self._trend.is_uneasy or self._trend.is_high(self._loss_on(self._batches[-1])):
            now, older = self._losses(self._batches)
            if self._degree(now, older) == SEVERE:
                self._go_back(older, _comparison(now, older))

    def _follow_fixed_batch(self) -> None:
        """Without the training loss, the user's function is all that there is to follow."""
        if math.isnan(self._trend.top):
            self._trend.note_level(self._losses([None])[1][0][0])
        self._trend.note_level(self._loss_on(None))

    def _take_snapshot(self, buffers: ModuleState, norms: Norms, level: float) -> None:
        """Keep the two newest, and the one with the lowest loss before them, in case damage creeps in."""
        core = self._core
        spare = None
        if len(self._snapshots) == 3:
            spare = self._snapshots.pop(int(self._snapshots[0].level < self._snapshots[1].level))
        self._snapshots.append(Snapshot(core, buffers, norms, level, self._lr, spare))
        period = max(period for start, period in _PERIODS.items() if core.steps >= start)
        self._next_snapshot = (core.steps // period + 1) * period

    def _unless_ruined(self) -> Norms | None:
        """Go back if the weights are beyond doubt, as a rarely used one can be without a sign in the loss."""
        core = self._core
        core.settle()
        core.fsdp.reshard()
        norms = norms_of(core)
        is_ruined = self._snapshots[-1].rules_out(norms)
        if core.ranks.size > 1:
            is_ruined = bool(core.ranks.total(as_tensor(float(is_ruined), core.device())[None]))
        if not is_ruined:
            return norms
        self._go_back(self._losses(self._batches, with_present=False)[1], "Some became non-finite or enormous")
        return None

    def _losses(self, batches: Sequence[Any], *, with_present: bool = True) -> tuple[list[float], list[list[float]]]:
        """Return the present weights' losses, and each snapshot's, on the batches that any snapshot can compute."""
        now = [self._loss_on(batch) if with_present else math.inf for batch in batches]
        older = []
        scalars = scalar_buffers(self._core) if with_present else []
        with weights_kept(self._core):
            for snapshot in self._snapshots:
                snapshot.show(scalars)
                older.append(list(map(self._loss_on, batches)))
        usable = [index for index in range(len(now)) if any(row[index] < math.inf for row in older)]
        return [now[index] for index in usable], [[row[index] for index in usable] for row in older]

    def _degree(self, now: list[float], older: list[list[float]]) -> int:
        trend = self._trend
        best = min(older, key=sum)
        if now and trend.lacks_a_scale and any(map(trend.degree, now, best)):
            trend.take_scale(self._untrained_loss())
        return statistics.median_low(map(trend.degree, now, best)) if now else HARMLESS

    def _untrained_loss(self) -> float:
        # A loss may refuse such weights. In a pipeline, only one stage would notice.
        refusals = (ValueError, RuntimeError) if self._core.rank_layout.stages == 1 else ()
        with contextlib.suppress(*refusals), weights_kept(self._core):
            shrink_weights(self._core)
            return min(map(self._loss_on, self._batches))
        return math.inf

    def _examine(self) -> None:
        core = self._core
        trend = self._trend
        batches = list(self._batches)
        now, older = self._losses(batches[-1:])  # Most alarms end here.
        if len(batches) > 1 and (not now or self._degree(now, older)):
            now, older = self._losses(batches)
        if not now:  # The batches are bad themselves.
            return trend.drop_alarm(stays_risen=trend.has_risen)
        degree = self._degree(now, older)
        best = min(older, key=sum)
        gap = statistics.median(now) - statistics.median(best)
        rise = trend.latest - trend.level
        # A fixed batch can be forgotten for other data, so the training loss must tell the same story.
        if batches[0] is None and gap < math.inf and not _EXPLAINED * rise <= gap <= rise / _EXPLAINED**2:
            degree = HARMLESS
        has_lasted = trend.is_wary or core.steps >= (self._ailing_since or math.inf) + _TIME_TO_HEAL
        is_expected = self._lr > _RAISED_RATE * self._snapshots[older.index(best)].lr
        if degree == SEVERE or (degree == MODERATE and has_lasted and not is_expected):
            self._go_back(older, _comparison(now, older))
        elif degree == MODERATE and not is_expected:
            self._ailing_since = core.steps if self._ailing_since is None else self._ailing_since
            trend.drop_alarm(stays_risen=True)
        else:
            if degree == HARMLESS and gap < _EXPLAINED * rise:  # Their levels were those of easier data.
                for snapshot in self._snapshots:
                    snapshot.level = math.inf
            self._ailing_since = None
            trend.accept()

    def _good_one(self, older: list[list[float]]) -> int:
        """Return the newest snapshot that is nearly as good as the best."""
        means = [statistics.fmean(row) if row else 0.0 for row in older]
        slack = self._trend.margin(min(means), MODERATE) / 4 if math.isfinite(min(means)) else 0.0
        index = max(index for index, mean in enumerate(means) if mean <= min(means) + slack)
        # Damage that returns at once may lie in the snapshot's optimizer state, which no loss shows.
        returned = self._in_a_row == 1 and self._core.steps - self._latest_rollback <= _AT_ONCE
        return index - (returned and index > 0)

    def _go_back(self, older: list[list[float]], reason: str) -> None:
        core = self._core
        del self._snapshots[self._good_one(older) + 1 :]
        snapshot = self._snapshots[-1]
        self._in_a_row = 1 if snapshot.step >= self._latest_rollback + _HEADWAY else self._in_a_row + 1
        self._first_rollback = core.steps if self._in_a_row == 1 else self._first_rollback
        self._restore(snapshot, reason)
        told = f"At step {core.steps} the weights were damaged. {reason}. Those of step {snapshot.step} are back"
        if self._in_a_row >= _TOO_MANY and core.steps >= self._first_rollback + _TOO_LONG:
            count = self._in_a_row
            self._in_a_row = 0
            raise DivergenceError(
                f"{told}, but the damage has now come {count} times in a row. Lower the learning rate, "
                "or look for what else writes to the weights.",
                core.steps,
                "damage",
            )
        warn(TrainingWarning(f"rollback: {told}, and training goes on with the next batch."))

    @uninterrupted
    def _restore(self, snapshot: Snapshot, reason: str) -> None:
        core = self._core
        with torch.no_grad():
            snapshot.restore(core)
        self._trend.go_back(snapshot.level if math.isfinite(snapshot.level) else math.nan)
        self._latest_rollback = core.steps
        self._ailing_since = None
        self._next_snapshot = core.steps + 2 * _SOON
        core.note_rollback(snapshot.step, reason)


def _comparison(now: list[float], older: list[list[float]]) -> str:
    present = statistics.median(now)
    best = statistics.median(min(older, key=sum))
    found = f"a loss of {present:.4g}" if math.isfinite(present) else "no finite loss or gradient"
    return f"They gave {found}, where older ones gave {best:.4g}"
