"""Keeps a few snapshots, and goes back to one if it does clearly better than the present weights on the same data."""

import collections
import contextlib
import copy
import functools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from surestep._torch.tensors import local_shard
from surestep.engine.divergence import DivergenceError
from surestep.engine.plugin import Plugin, Produced, Rewind
from surestep.engine.record import StepRecord
from surestep.engine.state import TrainingState
from surestep.loss.weights import as_tensor
from surestep.plugins.rollback.restore_point import Norms, RestorePoint, norms_of
from surestep.plugins.rollback.trend import HARMLESS, MODERATE, SEVERE, Trend
from surestep.runtime.findings import TrainingWarning
from surestep.runtime.interrupts import uninterrupted
from surestep.runtime.wrappers import parameter_groups
from surestep.snapshot.snapshot import Snapshot
from surestep.snapshot.training import Table, Weights, fill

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


class Rollback(Plugin):
    """`loss_on` gives the present weights' loss on a step's batch, or a fixed one for None, alike on all ranks.

    The `others` are the plug-ins whose tables go back with the weights.
    """

    def __init__(self, training: TrainingState, loss_on: Callable[[Any], float], others: Sequence[Plugin]) -> None:
        super().__init__(training)
        self._replay = loss_on
        self._tables = functools.partial(_tables_of, training, others)
        # Where all weights climb, the loss is a reward.
        self._sign = -1 if all(group.get("maximize") for group in parameter_groups(training.optimizers)) else 1
        self._start_afresh(Trend())

    def _start_afresh(self, trend: Trend) -> None:
        self._trend = trend
        self._points: list[RestorePoint] = []
        self._batches: collections.deque[Any] = collections.deque(maxlen=_BATCHES)
        self._parameter_count = 0
        self._lr = math.nan
        self._sees_loss = True
        self._next_point = self._in_a_row = 0
        self._ailing_since: int | None = None
        self._first_rollback = self._latest_rollback = -math.inf

    def state_dict(self) -> dict[str, Any]:
        return {"rollback": self._trend.state_dict()}

    def prepare_load(self, checkpoint: Mapping[str, Any]) -> Callable[[], None]:
        trend = Trend()
        if (saved := checkpoint.get("rollback")) is not None:
            trend.load_state_dict(saved)
        return functools.partial(self._start_afresh, trend)

    def before_update(self, produced: Produced, live: Sequence[Tensor]) -> None:
        if produced.replay is not None or not self._batches:
            self._batches.append(produced.replay)
        if not self._points:
            start = self.training.step.start
            assert start is not None
            buffers = copy.copy(start.forward)  # This forward may have spoiled the live ones.
            buffers.keep_for_later(only_buffers=True)
            self._add_point(Snapshot(buffers), norms_of(self.training), math.inf)
        elif len(produced.trained) != self._parameter_count:
            norms = norms_of(self.training)
            for point in self._points:
                point.include(produced.trained, norms)
        self._parameter_count = len(produced.trained)

    def on_failure(self) -> None:
        """The latest batch raised on some rank, and would again."""
        if self._batches[-1] is not None:
            self._batches.pop()

    def on_record(self, record: StepRecord) -> None:
        self._trend.note(record if self._sign > 0 else record._replace(loss=-record.loss))
        self._lr = record.lr
        self._sees_loss = record.loss_is_known
        if math.isnan(self._points[-1].lr):
            self._points[-1].lr = self._lr

    def wants_repair(self, is_saving: bool) -> bool:
        training = self.training
        is_due = is_saving or self._trend.is_alarmed or training.counter.is_due() or training.steps >= self._next_point
        return is_due and bool(self._points)

    def repair(self, is_saving: bool) -> Rewind | None:
        training = self.training
        training.strategy.shards.reshard()
        norms = norms_of(training)
        if self._are_ruined(norms):  # A rarely used weight can be, without a sign in the loss.
            return self._go_back(self._losses_of_whole_points(), "Some became non-finite or enormous")
        return self._examine_for_a_save() if is_saving else self._examine_and_keep(norms)

    def _are_ruined(self, norms: Norms) -> bool:
        is_ruined = self._points[-1].rules_out(norms)
        if self.training.ranks.size == 1:
            return is_ruined
        return bool(self.training.ranks.total(as_tensor(float(is_ruined), self.training.device())[None]))

    def _examine_and_keep(self, norms: Norms) -> Rewind | None:
        training = self.training
        trend = self._trend
        if training.steps >= self._next_point and not self._sees_loss:
            self._follow_fixed_batch()
        if trend.is_alarmed or training.counter.is_due():
            if (rewind := self._examine()) is not None:
                return rewind
        elif not trend.has_risen:
            self._ailing_since = None
        if training.steps >= self._next_point:
            self._next_point = training.steps + (1 if trend.is_uneasy and self._sees_loss else _SOON)
            if self._ailing_since is None and not trend.is_uneasy:
                self._add_point(training.lasting_snapshot(), norms, trend.latest)
        return None

    def _examine_for_a_save(self) -> Rewind | None:
        """No loss has seen the latest update, and the run may end here."""
        if self._trend.is_uneasy or self._trend.is_high(self._loss_on(self._batches[-1])):
            now, older = self._losses(self._batches)
            if self._degree(now, older) == SEVERE:
                return self._go_back(older, self._comparison(now, older))
        return None

    def _follow_fixed_batch(self) -> None:
        """Without the training loss, the user's function is all that there is to follow."""
        if math.isnan(self._trend.top):
            self._trend.note_level(self._losses([None])[1][0][0])
        self._trend.note_level(self._loss_on(None))

    def _add_point(self, modules: Snapshot, norms: Norms, level: float) -> None:
        """Keep the two newest, and the one with the lowest loss before them, in case damage creeps in."""
        steps = self.training.steps
        spare = None
        if len(self._points) == 3:
            spare = self._points.pop(int(self._points[0].level < self._points[1].level))
        self._points.append(RestorePoint(self.training, modules, self._tables, norms, level, self._lr, spare))
        period = max(period for start, period in _PERIODS.items() if steps >= start)
        self._next_point = (steps // period + 1) * period

    def _loss_on(self, batch: Any) -> float:
        loss = self._replay(batch)
        return loss if loss == math.inf else self._sign * loss

    def _descending(self) -> list[Tensor]:
        """Weights that climb the loss, as self-adaptive ones do, are part of the objective."""
        ascends = self._sign < 0
        groups = (each for each in parameter_groups(self.training.optimizers) if bool(each.get("maximize")) == ascends)
        return [param for group in groups for param in group["params"] if param.requires_grad]

    def _losses(self, batches: Sequence[Any]) -> tuple[list[float], list[list[float]]]:
        """Return the present weights' losses, and each point's, on the batches that any point can compute.

        All but the trained weights stays as it is now, so that both sides have one objective.
        """
        now = list(map(self._loss_on, batches))
        params = self._descending()
        older = []
        with self.training.snapshot(Weights(params, on_host=True)):
            for point in self._points:
                point.weights.restore(only=set(map(id, params)))
                older.append(list(map(self._loss_on, batches)))
        usable = _usable(older)
        return [now[index] for index in usable], [[row[index] for index in usable] for row in older]

    def _losses_of_whole_points(self) -> list[list[float]]:
        """For when nothing of the present can be trusted."""
        older = []
        with self.training.snapshot(Weights(self.training.parameters(), on_host=True)):
            for point in self._points:
                point.modules.plus(point.weights).restore()
                older.append(list(map(self._loss_on, self._batches)))
        return [[row[index] for index in _usable(older)] for row in older]

    def _degree(self, now: list[float], older: list[list[float]]) -> int:
        trend = self._trend
        best = min(older, key=sum)
        if now and trend.lacks_a_scale and any(map(trend.degree, now, best)):
            trend.take_scale(self._untrained_loss())
        return statistics.median_low(map(trend.degree, now, best)) if now else HARMLESS

    def _untrained_loss(self) -> float:
        """Small weights are as good as untrained. Zeros could make a scale or a matrix singular."""
        params = self._descending()
        # A loss may refuse such weights. In a pipeline, only one stage would notice.
        refusals = (ValueError, RuntimeError) if self.training.strategy.layout.stages == 1 else ()
        with contextlib.suppress(*refusals), self.training.snapshot(Weights(params, on_host=True)):
            fill(params, (local_shard(param).detach() / 100 for param in params))
            return min(map(self._loss_on, self._batches))
        return math.inf

    def _examine(self) -> Rewind | None:
        steps = self.training.steps
        trend = self._trend
        batches = list(self._batches)
        now, older = self._losses(batches[-1:])  # Most alarms end here.
        if len(batches) > 1 and (not now or self._degree(now, older)):
            now, older = self._losses(batches)
        if not now:  # The batches are bad themselves.
            trend.drop_alarm(stays_risen=trend.has_risen)
            return None
        degree = self._degree(now, older)
        best = min(older, key=sum)
        gap = statistics.median(now) - statistics.median(best)
        rise = trend.latest - trend.level
        # A fixed batch can be forgotten for other data, so the training loss must tell the same story.
        if batches[0] is None and gap < math.inf and not _EXPLAINED * rise <= gap <= rise / _EXPLAINED**2:
            degree = HARMLESS
        has_lasted = trend.is_wary or steps >= (self._ailing_since or math.inf) + _TIME_TO_HEAL
        is_expected = self._lr > _RAISED_RATE * self._points[older.index(best)].lr
        if degree == SEVERE or (degree == MODERATE and has_lasted and not is_expected):
            return self._go_back(older, self._comparison(now, older))
        if degree == MODERATE and not is_expected:
            self._ailing_since = steps if self._ailing_since is None else self._ailing_since
            trend.drop_alarm(stays_risen=True)
        else:
            if degree == HARMLESS and gap < _EXPLAINED * rise:  # Their levels were those of easier data.
                for point in self._points:
                    point.level = math.inf
            self._ailing_since = None
            trend.accept()
        return None

    def _good_one(self, older: list[list[float]]) -> int:
        """Return the newest snapshot that is nearly as good as the best."""
        means = [statistics.fmean(row) if row else 0.0 for row in older]
        slack = self._trend.margin(min(means), MODERATE) / 4 if math.isfinite(min(means)) else 0.0
        index = max(index for index, mean in enumerate(means) if mean <= min(means) + slack)
        # Damage that returns at once may lie in the snapshot's optimizer state, which no loss shows.
        returned = self._in_a_row == 1 and self.training.steps - self._latest_rollback <= _AT_ONCE
        return index - (returned and index > 0)

    def _go_back(self, older: list[list[float]], reason: str) -> Rewind:
        steps = self.training.steps
        del self._points[self._good_one(older) + 1 :]
        point = self._points[-1]
        self._in_a_row = 1 if point.step >= self._latest_rollback + _HEADWAY else self._in_a_row + 1
        self._first_rollback = steps if self._in_a_row == 1 else self._first_rollback
        self._restore(point)
        told = f"At step {steps} the weights were damaged. {reason}. Those of step {point.step} are back"
        if self._in_a_row < _TOO_MANY or steps < self._first_rollback + _TOO_LONG:
            warning = TrainingWarning(f"rollback: {told}, and training goes on with the next batch.")
            return Rewind(point.step, reason, warning, stops=False)
        message = (
            f"{told}, but the damage has now come {self._in_a_row} times in a row. Lower the learning rate, "
            "or look for what else writes to the weights."
        )
        self._in_a_row = 0
        return Rewind(point.step, reason, DivergenceError(message, steps, "damage"), stops=True)

    @uninterrupted
    def _restore(self, point: RestorePoint) -> None:
        point.restore()
        self._trend.go_back(point.level if math.isfinite(point.level) else math.nan)
        self._latest_rollback = self.training.steps
        self._ailing_since = None
        self._next_point = self.training.steps + 2 * _SOON

    def _comparison(self, now: list[float], older: list[list[float]]) -> str:
        present = self._sign * statistics.median(now)
        best = self._sign * statistics.median(min(older, key=sum))
        found = f"a loss of {present:.4g}" if math.isfinite(present) else "no finite loss or gradient"
        return f"They gave {found}, where older ones gave {best:.4g}"


def _usable(older: list[list[float]]) -> list[int]:
    return [index for index, losses in enumerate(zip(*older, strict=True)) if min(losses) < math.inf]


def _tables_of(training: TrainingState, plugins: Sequence[Plugin]) -> list[Table]:
    """A solver's curvature is large, and is learnt again within a few iterations."""
    states = [] if training.by_closure else [optimizer.state for optimizer in training.optimizers]
    return states + [table for plugin in plugins for table in plugin.tables()]
