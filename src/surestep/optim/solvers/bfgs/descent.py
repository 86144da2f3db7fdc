"""The iterations of one step: direction, line search, curvature update, and the reasons to stop."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

import surestep.optim.solvers.minimum as minimum
from surestep.optim.solvers.bfgs.curvature import Curvature, Pair
from surestep.optim.solvers.bfgs.line_search import Found, backtrack, strong_wolfe
from surestep.optim.solvers.bfgs.objective import Line, Objective, Point, Trial
from surestep.optim.solvers.bfgs.probe import CurvatureProbe, suggests_mixed_units
from surestep.optim.solvers.flat import largest
from surestep.optim.solvers.minimum import Stop
from surestep.optim.solvers.result import Status
from surestep.runtime.records import as_stored, from_stored

# Iterations in a row that may lower neither the loss nor the gradient.
_MAX_IDLE = 10
# The widest bounds, relative to the weights, that are taken as a hint of where the solution lies.
_SMALL_BOX = 100
# Units that differ by less are not worth the curvature that changing them forgets.
_WORTH_RESCALING = 4
_WORTH_RESCALING_EARLY = 1000
# So many iterations in a row that each gain less than this share of the loss suggest bad units.
_SLOW_ITERATIONS = 20
_SLOW_GAIN = 1e-5


@dataclass(frozen=True)
class Options:
    lr: float
    max_iter: float
    tolerance_grad: float | None
    tolerance_change: float | None
    line_search: bool
    # The root of each variable's share of `lr`, where groups differ. The model sees variables divided by it.
    lr_factors: Tensor | None


@dataclass
class SearchState:
    """What the line search leaves for the next step."""

    last_grad_norm: float = 0.0
    # Where a search was when the budget ran out. Without these, a small max_eval would repeat one trial for ever.
    restarting: bool = False
    untried: float | None = None

    KEYS: ClassVar = {"last_steepness": "last_grad_norm", "restarting": "restarting", "untried": "untried"}


@dataclass
class StallState:
    """The state of the tests for slow or no progress. It holds while the loss and the weights stay as they are."""

    first_loss: float = 0.0
    loss: float = 0.0
    probe: CurvatureProbe | None = None
    is_reached: bool = False  # If not, the probe only looks for better units.
    slow_iterations: int = 0
    patience: int = _SLOW_ITERATIONS
    rescaled_at: float | None = None  # the loss
    verdict: str | None = None  # the probe's

    KEYS: ClassVar = {"survey": "probe", "crawled": "slow_iterations"} | {
        key: key for key in ("first_loss", "loss", "is_reached", "patience", "rescaled_at", "verdict")
    }

    def as_stored(self, loss: float) -> dict[str, Any]:
        return as_stored(self) | {"loss": loss, "survey": self.probe and as_stored(self.probe)}

    @classmethod
    def from_stored(cls, state: dict[str, Any]) -> "StallState":
        probe = from_stored(CurvatureProbe, state["survey"]) if state.get("survey") else None
        return from_stored(cls, state | {"survey": probe})


class Descent:
    """One step's run from `start`. `point` is the last accepted point at all times."""

    def __init__(
        self,
        objective: Objective,
        model: Curvature,
        start: Point,
        options: Options,
        search_state: SearchState,
        stall: StallState,
    ) -> None:
        self.point = start
        self.iterations = 0
        self._objective = objective
        self._model = model
        self._options = options
        self._search_state = search_state
        self._ceiling = start.loss
        self._lowest_loss = start.loss
        self._lowest_grad_norm = start.grad_norm
        self._idle = 0
        self._loss_changed = start.grad_norm != search_state.last_grad_norm
        self.stall = StallState(start.loss) if self._loss_changed or start.loss != stall.loss else stall
        if not search_state.last_grad_norm and model.empty and options.line_search and suggests_mixed_units(start):
            self.stall.probe = CurvatureProbe.begin(objective, start)
        search_state.last_grad_norm = start.grad_norm

    def run(self) -> Stop:
        while True:
            stop = self._reason_to_stop() or (self._run_probe if self.stall.probe else self._iterate)()
            if stop is not None:
                return stop

    def _reason_to_stop(self) -> Stop | None:
        tolerance = self._options.tolerance_grad
        if self.point.grad_norm == self.point.loss == 0:
            return Status.CONVERGED, "The loss and the gradient are zero."
        if tolerance is not None and self._gradient_is_within(tolerance):
            return Status.CONVERGED, "The gradient is within tolerance_grad."
        if self.stall.verdict is not None:
            return self._stop_for(self.stall.verdict)
        if self.stall.probe is None and (self._idle >= _MAX_IDLE or self.point.grad_norm == 0):
            self._mark_stalled()
        if self._options.lr == 0:
            return Status.BUDGET_SPENT, "lr is 0."
        if self.iterations >= self._options.max_iter:
            return Status.BUDGET_SPENT, "max_iter was reached."
        if self._objective.spent:
            return Status.BUDGET_SPENT, "max_eval was reached."
        return None

    def _unscaled(self) -> tuple[Tensor, Tensor]:
        """The free gradient and the position, in the caller's units."""
        point = self.point
        units = self._objective.view.units
        if units is None:
            return point.free_gradient, point.position
        return point.free_gradient / units, point.position * units

    def _gradient_is_within(self, tolerance: float) -> bool:
        if self._objective.view.units is None and self.point.grad_norm > tolerance:
            return False
        return bool(largest(minimum.for_tolerance_grad(*self._unscaled())) <= tolerance)

    def _iterate(self) -> Stop | None:
        """Search along the model's direction or, once that has failed, along the gradient."""
        search_state = self._search_state
        tolerance = self._options.tolerance_change
        self._model.use_unit(self.point.unit)
        steepest = search_state.restarting or self._model.empty
        across = steepest and not search_state.restarting and self._in_small_box()
        line = self._line(steepest, across)
        found = Found(None)
        if line.descends:
            if tolerance is not None and self._expected_decrease(line, steepest) < tolerance:
                if self._loss_changed and not (steepest or self.iterations):  # The model is of another loss.
                    search_state.restarting = True
                    search_state.untried = None
                    return None
                return Status.CONVERGED, "The directional derivative is within tolerance_change."
            search: Callable[[Line, float], Found] = strong_wolfe if self._options.line_search else backtrack
            found = search(line, search_state.untried or self._options.lr)
        search_state.untried = None
        # A leap onto a plateau, such as all factors of a product at 0, would be a trap.
        if found.trial is not None and not (across and found.trial.step >= 1 and abs(found.trial.slope) < 1e-6):
            pair = self._pair(found.trial.point)
            if 0 < pair.s_size < math.inf:
                return self._accept(found.trial, line, pair, steepest)
        if found.untried is not None:
            search_state.untried = found.untried
            return None
        search_state.restarting = across or not steepest
        if not search_state.restarting:
            self._mark_stalled()
        return None

    def _in_small_box(self) -> bool:
        """Whether the bounds tell the scale of the problem. L-BFGS-B then aims its first move across the box."""
        box = self._objective.box
        if box is None or not self._options.line_search:
            return False
        return bool((box.high - box.low).max() <= _SMALL_BOX * largest(self.point.position).clamp(min=1))

    def _line(self, steepest: bool, across: bool) -> Line:
        point = self.point
        box = self._objective.box
        lr_factors = self._options.lr_factors
        with self._objective.exact_arithmetic():
            gradient = point.free_gradient.clone() if point.unit == 1 else point.free_gradient * (1 / point.unit)
            if lr_factors is not None:
                gradient *= lr_factors
            length = self._first_length(gradient) if steepest else self._model.scale
            if across:
                length *= _SMALL_BOX**2  # enough for all but the faintest components to reach their bounds
            room = None
            if box is not None:
                divisor = length if lr_factors is None else length * lr_factors
                room = (box.low - point.position) / divisor, (box.high - point.position) / divisor
            if steepest:
                direction = -gradient if room is None else (-gradient).clamp_(*room)
            else:
                direction = self._model.direction(gradient, room)
        if lr_factors is not None:
            direction *= lr_factors
        return Line(self._objective, point, direction, length, self._ceiling)

    def _first_length(self, gradient: Tensor) -> float:
        """With no curvature to go by, move by a distance of 1, or by enough to register on large weights."""
        norm, extent = torch.stack([gradient.square().sum().sqrt(), largest(self.point.position)]).tolist()
        return max(1.0, extent * math.sqrt(torch.finfo(gradient.dtype).eps)) / max(norm, 1e-30)

    def _expected_decrease(self, line: Line, steepest: bool) -> float:
        """-gᵀd for the direction that torch would take: without a history, that is -g itself."""
        if not steepest:
            return line.expected_decrease
        unit = self.point.unit
        return (minimum.for_tolerance_grad(*self._unscaled()) / unit).square().sum().item() * unit * unit

    def _pair(self, after: Point) -> Pair:
        before = self.point
        box = self._objective.box
        lr_factors = self._options.lr_factors
        move = after.position - before.position
        if before.unit == 1:
            change = after.gradient - before.gradient
        else:
            change = (after.gradient * (1 / before.unit)).sub_(before.gradient, alpha=1 / before.unit)
        if box is not None:  # Curvature that involves resting variables would distort the scale of the others.
            change.masked_fill_(box.resting(before.position, after.position), 0)
        if lr_factors is not None:
            move /= lr_factors
            change *= lr_factors
        return Pair.of(move, change)

    def _accept(self, trial: Trial, line: Line, pair: Pair, steepest: bool) -> Stop | None:
        before = self.point
        after = trial.point
        self.point = after
        self.iterations += 1
        self._search_state.restarting = False
        self._search_state.last_grad_norm = after.grad_norm
        progressed = after.loss < self._lowest_loss or after.grad_norm < self._lowest_grad_norm
        self._idle = 0 if progressed else self._idle + 1
        self._lowest_loss = min(self._lowest_loss, after.loss)
        self._lowest_grad_norm = min(self._lowest_grad_norm, after.grad_norm)
        self._watch_for_slow_progress(before.loss - after.loss)

        if steepest:
            self._model.forget()
        if pair.usable:
            pair = self._annotated(pair, trial, line)
        elif not self._options.line_search:
            pair = self._damped(before, after)
        if pair.usable:
            with self._objective.exact_arithmetic():
                self._model.learn(pair)

        tolerance = self._options.tolerance_change
        if tolerance is not None and self._changed_within(tolerance, before, pair):
            return Status.CONVERGED, "The change in the weights or in the loss is within tolerance_change."
        return None

    def _changed_within(self, tolerance: float, before: Point, pair: Pair) -> bool:
        if abs(self.point.loss - before.loss) < tolerance:
            return True
        units = self._objective.view.units
        if units is None and self._options.lr_factors is None and pair.s_size > tolerance:
            return False
        move = self.point.position - before.position
        return minimum.moved_within(tolerance, move if units is None else move * units, self._unscaled()[1])

    def _annotated(self, pair: Pair, trial: Trial, line: Line) -> Pair:
        """Add what the line search saw of the curvature."""
        slope_change = trial.slope + 1
        if not 0 < slope_change < math.inf:
            return pair
        final = 1.0
        if abs(trial.rise) > 1000 * line.noise:  # From the cubic through both losses and slopes (Biggs, 1971).
            final += 6 * ((trial.slope - 1) / 2 - trial.rise / trial.step) / slope_change
        predicted = max(1e-30, min(trial.step / slope_change, 1e30))
        return replace(pair, predicted_curvature=predicted, final_curvature=max(0.5, min(final, 2.0)))

    def _damped(self, before: Point, after: Point) -> Pair:
        """A pair that makes the next move along this line longer.

        Where the loss is straight or concave there is no curvature to learn, and without a line search nothing else
        would ever lengthen the moves.
        """
        lr_factors = 1 if self._options.lr_factors is None else self._options.lr_factors
        change = before.free_gradient * (1 / before.unit) * (-0.25 * min(self._options.lr, 1) * lr_factors)
        return replace(Pair.of((after.position - before.position) / lr_factors, change), measured=False)

    def _watch_for_slow_progress(self, gain: float) -> None:
        stall = self.stall
        stall.slow_iterations = stall.slow_iterations + 1 if gain < _SLOW_GAIN * abs(self.point.loss) else 0
        if stall.slow_iterations >= stall.patience:
            stall.probe = CurvatureProbe.begin(self._objective, self.point)
            stall.slow_iterations = 0
            stall.patience = 2 * stall.patience

    def _mark_stalled(self) -> None:
        self.stall.probe = CurvatureProbe.begin(self._objective, self.point)
        self.stall.is_reached = True

    def _run_probe(self) -> Stop | None:
        """Make the curvature probe's next evaluation, or act on what it has found."""
        objective = self._objective
        point = self.point
        stall = self.stall
        probe = stall.probe
        assert probe is not None
        if not probe.is_measured:
            probe.measure_next(objective, point)
            if not probe.is_measured:
                return None
        if not probe.plateau_trials and self._rescale(probe):
            return None
        if not stall.is_reached:
            stall.probe = None
            return None
        if probe.plateau_trials < len(minimum.PLATEAU_FACTORS) and probe.flat(point).any():
            if not objective.spent and (lower := probe.try_beyond_plateau(objective, point)) is not None:
                self.iterations += 1
                self._start_over(lower)
            return None
        stall.probe = None
        stall.verdict = probe.verdict(objective, point, stall.first_loss)
        return self._stop_for(stall.verdict)

    def _rescale(self, probe: CurvatureProbe) -> bool:
        """Change to the probe's units, unless they are much the same, or the last change brought nothing."""
        objective = self._objective
        point = self.point
        before = self.stall.rescaled_at
        noise = minimum.rounding(point.loss, probe.extent(point), objective.eps) ** 2
        if point.grad_norm == 0 or (before is not None and before - point.loss <= noise):
            return False
        units, distance = probe.units(objective, point)
        if units.max() <= (_WORTH_RESCALING if self.stall.is_reached else _WORTH_RESCALING_EARLY) * units.min():
            return False
        self._options = replace(self._options, lr_factors=None)
        self._start_over(objective.rescale(point, units))
        self.stall.rescaled_at = point.loss
        self._search_state.untried = distance or None
        return True

    def _start_over(self, point: Point) -> None:
        self.point = point
        self._idle = 0
        self.stall.probe = None
        self.stall.is_reached = False
        self._lowest_loss = point.loss
        self._lowest_grad_norm = point.grad_norm
        self._search_state.restarting = True
        self._search_state.untried = None
        self._search_state.last_grad_norm = point.grad_norm
        self._model.forget()

    def _stop_for(self, verdict: str) -> Stop:
        if verdict in ("plateau", "valley"):
            return minimum.ON_A_PLATEAU if verdict == "plateau" else minimum.IN_A_VALLEY
        tolerance = self._options.tolerance_grad
        if verdict == "minimum" and (tolerance is None or largest(self._unscaled()[0]) <= tolerance):
            return minimum.AT_A_MINIMUM
        return minimum.stalled(self._objective.eps == minimum.EPS, "clears the gradients and draws no random numbers")
