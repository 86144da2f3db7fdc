"""Learning rates that cannot be meant."""

import collections
import itertools
import math
import statistics
from collections.abc import Sequence

from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from surestep.engine.record import StepRecord
from surestep.engine.state import TrainingState
from surestep.plugins.checks.base import Check
from surestep.runtime.flags import Flag, all_of
from surestep.runtime.readout import reads_are_free
from surestep.runtime.text import place_of
from surestep.runtime.wrappers import parameter_groups

_ZERO_FOR = 100
_SHORTEST_RUN = 10
_COLLAPSED = 1e-4  # Of the highest rate so far.
_COLLAPSED_FOR = 30
_CONVERGED = 0.01  # Of the first gradient norm.
_SPIKE = 30
_WINDOW = 20


def _rates(training: TrainingState) -> list[float | Tensor]:
    """Return the groups' rates. One that the host would wait for stays a tensor."""
    rates = (group.get("lr") for group in parameter_groups(training.optimizers))
    return [
        rate.detach().reshape(()) if isinstance(rate, Tensor) and not reads_are_free(rate.device) else float(rate)
        for rate in rates
        if rate is not None
    ]


def _own_plateaus(training: TrainingState) -> list[ReduceLROnPlateau]:
    return [each for each in training.own_schedulers if isinstance(each, ReduceLROnPlateau)]


class ZeroRate(Check):
    """Looks for a learning rate that stays at zero, or has been next to nothing for most of the run."""

    name = "zero_lr"
    _updates = 0
    _was_zero: Flag = True  # In all of those updates, where only the device knows.

    def forget_history(self) -> None:
        self._peak = 0.0
        self._first_norm = math.nan
        self._steps = 0
        self._low_steps = 0

    def on_records(self, rows: Sequence[StepRecord]) -> None:
        self._look_for_collapse(rows)
        is_zero = not any(row.lr for row in rows) and all_of(
            [self._was_zero, *(rate == 0 for rate in _rates(self.training))]
        )
        self._was_zero = True if is_zero is False else is_zero
        self._updates = 0 if is_zero is False else self._updates + sum(not row.skipped for row in rows)
        if self._updates >= _ZERO_FOR:
            self._report_zero()

    def on_end(self, steps: int) -> None:
        if self._updates >= max(_SHORTEST_RUN, steps / 2):
            self._report_zero()

    def _report_zero(self) -> None:
        self.report(
            f"The learning rate has been 0 for {self._updates} steps (at {place_of()}), so nothing trains. Set lr, "
            "see that a warm-up's scheduler is stepped, or end the run with its schedule.",
            self._was_zero,
        )
        self._updates = 0
        self._was_zero = True

    def _look_for_collapse(self, rows: Sequence[StepRecord]) -> None:
        if not self._steps:
            self._first_norm = rows[0].grad_norm
        self._steps += len(rows)
        self._peak = max(self._peak, rows[0].lr)
        limit = _COLLAPSED * self._peak
        self._low_steps = self._low_steps + sum(row.lr < limit for row in rows) if 0 <= rows[-1].lr < limit else 0
        if self._low_steps < max(_COLLAPSED_FOR, self._steps / 2):
            return
        if self.training.schedules.wants_loss or _own_plateaus(self.training):  # The loss has asked for it.
            return
        if not rows[-1].grad_norm < _CONVERGED * self._first_norm:
            self.report(
                f"The learning rate fell from {self._peak:.3g} to next to nothing within "
                f"{self._steps - self._low_steps} steps (at {place_of()}), so nothing trains any more. If the schedule "
                "counts epochs, step it once an epoch, or give it the run's length in steps.",
                all_of(rate < limit for rate in _rates(self.training)),
            )


class RateCycle(Check):
    """Looks for a decay that has run past its end, and climbs back along the way that it came.

    A cycle that is meant has a corner at its lowest point, or starts again with a jump.
    """

    name = "lr_cycle"

    def forget_history(self) -> None:
        self._rates: collections.deque[float] = collections.deque(maxlen=5)  # Each differs from the one before.
        self._peak = 0.0
        self._trough: float | None = None

    def on_records(self, rows: Sequence[StepRecord]) -> None:
        rates = self._rates
        for rate, _ in itertools.groupby([row.lr for row in rows]):
            is_new = not rates or rate != rates[-1]
            if is_new:
                rates.append(rate)
            if rate > self._peak:
                self._peak = rate
            if is_new and len(rates) == 5 and rates[1] > rates[2] < rates[3]:
                self._trough = rates[2] if self._is_mirrored(*rates) else None
            if self._trough is not None and rate - self._trough > 0.1 * (self._peak - self._trough):
                self.report(
                    f"The learning rate fell to {self._trough:.3g}, and has climbed back to {rate:.3g} (at "
                    f"{place_of()}). A cosine does so once it has passed its end. If its T_max counts epochs, step it "
                    "once an epoch, or give it the run's length in steps."
                )
                return

    def _is_mirrored(self, *rates: float) -> bool:
        far_before, before, _, after, far_after = (rate - rates[2] for rate in rates)
        if not (math.isclose(before, after, rel_tol=0.01) and math.isclose(far_before, far_after, rel_tol=0.01)):
            return False
        is_round = far_after > 2.5 * after
        is_too_short_to_tell = max(rates) > 0.99 * self._peak and rates[2] < 0.01 * self._peak
        return is_round or is_too_short_to_tell


class NegativeRate(Check):
    """Looks for a learning rate below zero."""

    name = "negative_lr"

    def on_records(self, rows: Sequence[StepRecord]) -> None:
        # The last row's rate was used. A schedule that only ends below zero does no harm.
        used = rows[-1].lr
        for rate in _rates(self.training) if used > 0 else [used]:
            is_negative = rate < -1e-15
            if is_negative is not False:
                amount = "negative" if isinstance(rate, Tensor) else f"{rate:.3g}"
                self.report(
                    f"The learning rate is {amount} (at {place_of()}), so the loss is being maximized. The schedule "
                    "has run past its end: give it the run's true length, or clamp it with max(0, ...).",
                    is_negative,
                )


class RateSpike(Check):
    """Looks for one update whose learning rate is far above those before and after it."""

    name = "lr_spike"

    def forget_history(self) -> None:
        self._last: list[float] = []

    def on_records(self, rows: Sequence[StepRecord]) -> None:
        rates = self._last + [row.lr for row in rows if not row.skipped]
        rates = rates if self._last else rates[1:2] + rates  # The first update has one neighbour.
        self._last = rates[-2:]
        if not rates or max(rates) <= _SPIKE * min(rates):
            return
        for before, rate, after in zip(rates, rates[1:], rates[2:], strict=False):
            if rate > _SPIKE * max(before, after) and min(before, after) > 0:
                self.report(
                    f"One update ran at lr={rate:.3g}, between {before:.3g} and {after:.3g} (at {place_of()}). It may "
                    "have damaged the weights: mend the schedule, and load a checkpoint from before it."
                )


class Plateau(Check):
    """Looks for a `ReduceLROnPlateau` that maximizes the training loss, or cuts the rate because of its noise.

    A loss that jitters as much after the rate has fallen does so because of the batches.
    """

    name = "plateau"

    def forget_history(self) -> None:
        self._before: collections.deque[float] = collections.deque(maxlen=_WINDOW)
        self._after: list[float] = []
        self._first_rate = math.nan
        self._first_loss = math.nan

    def on_records(self, rows: Sequence[StepRecord]) -> None:
        if self.training.schedules.wants_loss:
            remedy = "Leave it out of scheduler=, and call its step(validation_loss) yourself once an epoch."
        elif any(each.last_epoch > self.training.steps / 2 for each in _own_plateaus(self.training)):
            remedy = "Call its step(validation_loss) once an epoch."
        else:
            return
        if any(schedule.wants_a_maximum for schedule in self.training.schedules.all):
            self.report(f'ReduceLROnPlateau has mode="max", but gets the training loss, which should fall. {remedy}')
        for row in (row for row in rows if not row.skipped):
            if not self._before:
                self._first_rate = row.lr
                self._first_loss = row.loss
            if row.lr < self._first_rate / 8:
                self._after.append(row.loss)
            else:
                self._before.append(row.loss)
        if len(self._after) >= _WINDOW:
            after = self._after
            self._after = []
            before, now = ([b - a for a, b in itertools.pairwise(losses)] for losses in (self._before, after))
            jitter = statistics.median(map(abs, now))
            turns = sum(a * b < 0 for a, b in itertools.pairwise(now))  # Momentum swings slowly, and noise at once.
            is_noise = turns >= 0.4 * len(now) and jitter > 1e-6 * abs(self._first_loss)
            if is_noise and before and jitter > 0.3 * statistics.median(map(abs, before)):
                self.report(
                    f"ReduceLROnPlateau gets each step's loss, which varies with the batch, and has cut the rate from "
                    f"{self._first_rate:.3g} to {rows[-1].lr:.3g} on that noise. {remedy}"
                )
