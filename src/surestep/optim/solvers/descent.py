"""The iterations of one step: direction, line search, curvature update, and the reasons to stop."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from surestep.optim.solvers.curvature import Curvature, Pair
from surestep.optim.solvers.flat import largest
from surestep.optim.solvers.line_search import Found, backtrack, strong_wolfe
from surestep.optim.solvers.objective import Line, Objective, Point, Trial
from surestep.optim.solvers.result import Status

# When no move helps, a gradient that has fallen this far is called converged. This names the end and never causes it.
_VANISHED = 1e-8
# Iterations in a row that may lower neither the loss nor the gradient.
_MAX_IDLE = 10
# The widest bounds, relative to the weights, that are taken as a hint of where the solution lies.
_SMALL_BOX = 100

Stop = tuple[Status, str]


@dataclass(frozen=True)
class Options:
    lr: float
    max_iter: float
    tolerance_grad: float | None
    tolerance_change: float | None
    line_search: bool
    # The root of each variable's share of `lr`, where groups differ. The model sees variables divided by it.
    stretch: Tensor | None


@dataclass
class Carry:
    """What a step leaves for the next, besides curvature."""

    first_steepness: float = 0.0
    last_steepness: float = 0.0
    # Where a search was when the budget ran out. Without these, a small max_eval would repeat one trial for ever.
    restarting: bool = False
    untried: float | None = None

    KEYS: ClassVar = {key: key for key in ("first_steepness", "last_steepness", "restarting", "untried")}


class Descent:
    """One step's run from `start`. `point` is the last accepted point at all times."""

    def __init__(self, objective: Objective, model: Curvature, start: Point, options: Options, carry: Carry) -> None:
        self.point = start
        self.iterations = 0
        self._objective = objective
        self._model = model
        self._options = options
        self._carry = carry
        self._ceiling = start.loss
        self._lowest_loss, self._lowest_steepness = start.loss, start.steepness
        self._idle = 0
        self._loss_changed = start.steepness != carry.last_steepness
        if start.steepness < carry.last_steepness / 100:  # The loss was changed between steps, so that is no progress.
            carry.first_steepness *= start.steepness / carry.last_steepness
        carry.first_steepness = carry.first_steepness or start.steepness
        carry.last_steepness = start.steepness

    def run(self) -> Stop:
        while True:
            stop = self._reason_to_stop() or self._iterate()
            if stop is not None:
                return stop

    def _reason_to_stop(self) -> Stop | None:
        tolerance = self._options.tolerance_grad
        if self.point.steepness == 0:
            return Status.CONVERGED, "The gradient is zero."
        if tolerance is not None and self.point.steepness <= tolerance:
            return Status.CONVERGED, "The gradient is within tolerance_grad."
        if self._idle >= _MAX_IDLE:
            return self._at_the_limit()
        if self._options.lr == 0:
            return Status.BUDGET_SPENT, "lr is 0."
        if self.iterations >= self._options.max_iter:
            return Status.BUDGET_SPENT, "max_iter was reached."
        if self._objective.spent:
            return Status.BUDGET_SPENT, "max_eval was reached."
        return None

    def _iterate(self) -> Stop | None:
        """Search along the model's direction or, once that has failed, along the gradient."""
        carry, tolerance = self._carry, self._options.tolerance_change
        self._model.use_unit(self.point.unit)
        steepest = carry.restarting or self._model.empty
        across = steepest and not carry.restarting and self._in_small_box()
        line = self._line(steepest, across)
        found = Found(None)
        if line.descends:
            if tolerance is not None and self._expected_decrease(line, steepest) < tolerance:
                if self._loss_changed and not (steepest or self.iterations):  # The model is of another loss.
                    carry.restarting, carry.untried = True, None
                    return None
                return Status.CONVERGED, "The directional derivative is within tolerance_change."
            search: Callable[[Line, float], Found] = strong_wolfe if self._options.line_search else backtrack
            found = search(line, carry.untried or self._options.lr)
        carry.untried = None
        # A leap onto a plateau, such as all factors of a product at 0, would be a trap.
        if found.trial is not None and not (across and found.trial.step >= 1 and abs(found.trial.slope) < 1e-6):
            pair = self._pair(found.trial.point)
            if 0 < pair.s_size < math.inf:
                return self._accept(found.trial, line, pair, steepest)
        if found.untried is not None:
            carry.untried = found.untried
            return None
        carry.restarting = across or not steepest
        return None if carry.restarting else self._at_the_limit()

    def _in_small_box(self) -> bool:
        """Whether the bounds tell the scale of the problem. L-BFGS-B then aims its first move across the box."""
        box = self._objective.box
        if box is None or not self._options.line_search:
            return False
        return bool((box.high - box.low).max() <= _SMALL_BOX * largest(self.point.position).clamp(min=1))

    def _line(self, steepest: bool, across: bool) -> Line:
        point, box, stretch = self.point, self._objective.box, self._options.stretch
        with self._objective.exact_arithmetic():
            gradient = point.free_gradient.clone() if point.unit == 1 else point.free_gradient * (1 / point.unit)
            if stretch is not None:
                gradient *= stretch
            length = self._first_length(gradient) if steepest else self._model.scale
            if across:
                length *= _SMALL_BOX**2  # enough for all but the faintest components to reach their bounds
            room = None
            if box is not None:
                divisor = length if stretch is None else length * stretch
                room = (box.low - point.position) / divisor, (box.high - point.position) / divisor
            if steepest:
                direction = -gradient if room is None else (-gradient).clamp_(*room)
            else:
                direction = self._model.direction(gradient, room)
        if stretch is not None:
            direction *= stretch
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
        return (self.point.free_gradient / unit).square().sum().item() * unit * unit

    def _pair(self, after: Point) -> Pair:
        before, box, stretch = self.point, self._objective.box, self._options.stretch
        move = after.position - before.position
        if before.unit == 1:
            change = after.gradient - before.gradient
        else:
            change = (after.gradient * (1 / before.unit)).sub_(before.gradient, alpha=1 / before.unit)
        if box is not None:  # Curvature that involves resting variables would distort the scale of the others.
            change.masked_fill_(box.resting(before.position, after.position), 0)
        if stretch is not None:
            move /= stretch
            change *= stretch
        return Pair.of(move, change)

    def _accept(self, trial: Trial, line: Line, pair: Pair, steepest: bool) -> Stop | None:
        before, after = self.point, trial.point
        self.point = after
        self.iterations += 1
        self._carry.restarting, self._carry.last_steepness = False, after.steepness
        progressed = after.loss < self._lowest_loss or after.steepness < self._lowest_steepness
        self._idle = 0 if progressed else self._idle + 1
        self._lowest_loss = min(self._lowest_loss, after.loss)
        self._lowest_steepness = min(self._lowest_steepness, after.steepness)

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
        if tolerance is not None:
            distance = pair.s_size
            if self._options.stretch is not None:
                distance = largest(after.position - before.position).item()
            if distance <= tolerance or abs(after.loss - before.loss) < tolerance:
                return Status.CONVERGED, "The change in the weights or in the loss is within tolerance_change."
        return None

    def _annotated(self, pair: Pair, trial: Trial, line: Line) -> Pair:
        """Add what the line search saw of the curvature."""
        bend = trial.slope + 1
        if not 0 < bend < math.inf:
            return pair
        final = 1.0
        if abs(trial.rise) > 1000 * line.noise:  # From the cubic through both losses and slopes (Biggs, 1971).
            final += 6 * ((trial.slope - 1) / 2 - trial.rise / trial.step) / bend
        predicted = max(1e-30, min(trial.step / bend, 1e30))
        return replace(pair, predicted_curvature=predicted, final_curvature=max(0.5, min(final, 2.0)))

    def _damped(self, before: Point, after: Point) -> Pair:
        """A pair that makes the next move along this line longer.

        Where the loss is straight or concave there is no curvature to learn, and without a line search nothing else
        would ever lengthen the moves.
        """
        stretch = 1 if self._options.stretch is None else self._options.stretch
        change = before.free_gradient * (1 / before.unit) * (-0.25 * min(self._options.lr, 1) * stretch)
        return replace(Pair.of((after.position - before.position) / stretch, change), measured=False)

    def _at_the_limit(self) -> Stop:
        if self._options.tolerance_grad is None and self.point.steepness <= _VANISHED * self._carry.first_steepness:
            return Status.CONVERGED, "The gradient has vanished, and no lower loss can be found."
        if self._objective.loss_dtype == torch.float64 and self._objective.view.all_float64:
            advice = "That is float64 already."
        else:
            advice = "To go further, use float64 for the model and its data."
        return Status.STALLED, (
            f"Stalled at the limit of precision: no lower loss can be found. {advice} "
            "If it seems early, check that the closure clears the gradients and draws no random numbers."
        )
