"""The iterations of one step: a damped Gauss–Newton move, bent along the residuals' curve, and the reasons to stop.

Moré (1978); the geodesic acceleration is Transtrum and Sethna's (arXiv 1201.5885).
"""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

import surestep.optim.solvers.minimum as minimum
from surestep.optim.solvers.flat import largest, widen
from surestep.optim.solvers.least_squares.linear import FEW_VARIABLES, Damped, Linear
from surestep.optim.solvers.least_squares.problem import Point, Problem
from surestep.optim.solvers.minimum import Stop
from surestep.optim.solvers.result import Status

_FIRST_DAMPING = 1e-3
_LEAST_DAMPING = 1e-60
_PROBE = 0.1  # of the move
_BOUND_ROUNDS = 4
_MOST_AXES = 64


class _Tuning(NamedTuple):
    most_acceleration: float  # The acceleration that is still followed, over the move.
    least_shrink: float  # of the damping, after one success
    corrections: int


# A bold move can throw a curve's parameter onto a plateau. A network has others to spare, and costly Jacobians.
_FOR_FITS = _Tuning(0.75, 0.01, 0)
_FOR_NETWORKS = _Tuning(3.0, 1 / 3, 8)


class Options(NamedTuple):
    max_iter: float
    tolerance_grad: float | None
    tolerance_change: float | None


@dataclass
class TrustRegion:
    """How far the linear model is trusted. It is carried from step to step."""

    peaks: Tensor  # The largest that each variable has been or, in a network, its column of J.
    damping: float = _FIRST_DAMPING
    growth: float = 2.0  # of the damping, at the next failure
    # 0 in the normal course. Where that ends, 1 while all dampings are tried with J's columns as the scales, and then
    # one more for each trial beyond a plateau.
    fallback_stage: int = 0
    on_plateau: bool = False
    first_extent: float = 0.0  # The size of the residuals, and of the terms in them, at the very start.
    axes_tried: int = 0

    KEYS: ClassVar = {"resort": "fallback_stage"} | {
        key: key for key in ("peaks", "damping", "growth", "on_plateau", "first_extent", "axes_tried")
    }

    def start_over(self) -> None:
        self.damping = _FIRST_DAMPING
        self.growth = 2.0
        self.fallback_stage = 0
        self.on_plateau = False


class Descent:
    """One step's run from `start`. `point` is the last accepted point at all times."""

    def __init__(self, problem: Problem, start: Point, options: Options, trust: TrustRegion) -> None:
        self.point = start
        self.iterations = 0
        self._problem = problem
        self._options = options
        self._trust = trust
        self.eps = problem.view.resolution(problem.latest.dtype)
        self._limits = None if problem.box is None else (widen(problem.box.low), widen(problem.box.high))
        self._is_network = sum(parameter.dim() > 1 for parameter in problem.view.parameters) > 1
        self._tuning = _FOR_NETWORKS if self._is_network else _FOR_FITS

    def run(self) -> Stop:
        while True:
            stop = self._reason_to_stop() or self._iterate()
            if stop is not None:
                return stop

    def _reason_to_stop(self) -> Stop | None:
        tolerance = self._options.tolerance_grad
        if self.point.loss == 0 and not self._free_gradient().any():
            return Status.CONVERGED, "The residuals are zero."
        if tolerance is not None and (
            2 * largest(minimum.for_tolerance_grad(self._free_gradient(), self.point.position)) <= tolerance
        ):
            return Status.CONVERGED, "The gradient is within tolerance_grad."
        if self.iterations >= self._options.max_iter:
            return Status.BUDGET_SPENT, "max_iter was reached."
        if self._problem.remaining < 1:
            return Status.BUDGET_SPENT, "max_eval was reached."
        return None

    def _free(self) -> Tensor:
        """The variables that no bound holds back."""
        position = self.point.position
        gradient = self.point.gradient
        assert gradient is not None
        if self._limits is None:
            return torch.ones_like(position, dtype=torch.bool)
        low, high = self._limits
        return ~(((position <= low) & (gradient >= 0)) | ((position >= high) & (gradient <= 0)))

    def _free_gradient(self) -> Tensor:
        assert self.point.gradient is not None
        return self.point.gradient * self._free()

    def _iterate(self) -> Stop | None:
        """Try one damping."""
        point = self.point
        linear = self.point.linear
        trust = self._trust
        assert linear is not None
        extent = torch.linalg.vector_norm(linear.norms * point.position).item()
        trust.first_extent = trust.first_extent or extent + math.sqrt(point.loss)
        if trust.axes_tried < len(point.position) <= _MOST_AXES and not self._is_network:
            self._try_axis(linear)
            return None
        if trust.fallback_stage > 1:
            return self._when_stalled(linear, extent)
        units = self._units(linear).masked_fill_(~self._free() | (linear.norms == 0), 0)
        noise = minimum.rounding(point.loss, extent, self.eps) ** 2
        planned = self._plan(linear, units)
        is_spent = trust.damping > 1 / _LEAST_DAMPING
        if planned is not None:
            expected = linear.decrease(planned.move)
            target = self._target(planned, units, self.eps * extent) if expected > 0 else None
            is_still = target is not None and torch.equal(self._problem.rounded(target), point.position)
            if target is not None and not is_still:
                trial = self._problem.at(target)
                trial = self._corrected(trial, planned, expected) if expected > minimum.MARGIN * noise else trial
                if self._improves(trial):
                    self._accept(trial, (point.loss - trial.loss) / expected)
                    return self._stop_for_change(point)
            is_spent |= is_still or abs(expected) <= noise
        if is_spent:  # More damping is of no use. Unsuitable units, or a damping that began too high, may be why.
            trust.fallback_stage = trust.fallback_stage + 1
            trust.damping = self.eps**2
            trust.growth = 16.0
        else:
            trust.damping = trust.damping * trust.growth
            trust.growth = min(2 * trust.growth, 16)
        return None

    def _try_axis(self, linear: Linear) -> None:
        """At the very start, set an amplitude that is far too small, before the others distort to make up for it."""
        point = self.point
        axis = self._trust.axes_tried
        self._trust.axes_tried += 1
        move = torch.zeros_like(point.position)
        move[axis] = -linear.gradient[axis] / linear.norms[axis] / linear.norms[axis]
        if 0 < 10 * point.position[axis].abs() < move[axis].abs() < math.inf:
            trial = self._problem.at(self._moved(move))
            expected = linear.decrease(trial.position - point.position)
            if abs(point.loss - trial.loss - expected) < 1e-3 * expected and self._improves(trial):
                self._accept(trial, 0.5)

    def _units(self, linear: Linear) -> Tensor:
        """The moves that are damped alike, and change the residuals by about 1 at most."""
        trust = self._trust
        norms = linear.norms
        if trust.fallback_stage:
            return (1 / norms).nan_to_num_(posinf=0)
        if self._is_network:  # The weights of one tensor share their units, and any of them may pass through 0.
            trust.peaks = torch.maximum(trust.peaks, norms)
            parts = trust.peaks.split(self._problem.view.sizes)
            return torch.cat([part.square().mean().rsqrt().expand(len(part)) for part in parts]).nan_to_num_(posinf=0)
        # Damping relative changes keeps a variable with a faint effect from being thrown onto a plateau.
        sizes = self.point.position.abs()
        unknown = (sizes == 0) & (trust.peaks == 0) & (norms > 0)
        trust.peaks = torch.maximum(trust.peaks, torch.where(unknown, math.sqrt(self.point.loss) / norms, sizes))
        sizes = torch.maximum(sizes, trust.peaks * 0.01)
        sizes = torch.minimum(sizes, 10 * math.sqrt(self.point.loss) / norms)  # A position's size may be all offset.
        return (sizes / (sizes * norms).max()).nan_to_num_(posinf=0)

    def _plan(self, linear: Linear, units: Tensor) -> Damped | None:
        """The damped move. Variables that would cross a bound stop on it, and the others make up for that."""
        damped = linear.damped(units, self._trust.damping)
        position = self.point.position
        if damped is None or self._limits is None:
            return damped
        down, up = (limit - position for limit in self._limits)
        move = damped.move
        for _ in range(_BOUND_ROUNDS):
            if not (crossing := (move < down) | (move > up)).any():
                break
            units = units.masked_fill(crossing, 0)
            if (damped := linear.damped(units, self._trust.damping)) is None:
                return None
            held = move.clamp(down, up).masked_fill_(units != 0, 0)
            move = held + damped.move - damped.solve(linear.gram_times(held))
        return damped._replace(move=move.clamp(down, up))

    def _target(self, planned: Damped, units: Tensor, resolution: float) -> Tensor | None:
        """Where the move ends if it follows the residuals' curve. None if that bends too much to be followed."""
        point = self.point
        problem = self._problem
        move = planned.move
        assert point.linear is not None
        is_clear = torch.linalg.vector_norm(point.linear.norms * move) > 1e4 * resolution
        if is_clear and self._can_accelerate():
            near = problem.at(self._moved(_PROBE * move))
            if not math.isfinite(near.loss):
                return None
            if near.counts == point.counts:
                pulled, missed = problem.nonlinear_part(point, near)
                if missed > 4 * resolution:
                    acceleration = planned.solve(pulled) * (-2 / _PROBE**2)
                    if not _length(acceleration, units) <= self._tuning.most_acceleration * _length(move, units):
                        return None
                    move = move + acceleration / 2
        return self._moved(move)

    def _corrected(self, trial: Point, planned: Damped, expected: float) -> Point:
        """Steer a trial towards the residuals that the model expected. That needs no new Jacobian or factor."""
        point = self.point
        problem = self._problem
        for _ in range(self._tuning.corrections):
            gap = trial.loss - (point.loss - expected)
            if not (
                0.2 * expected < gap < 1e6 * point.loss and trial.counts == point.counts and self._can_accelerate()
            ):
                break
            other = problem.at(self._moved(planned.move - planned.solve(problem.nonlinear_part(point, trial)[0])))
            if not other.loss < trial.loss:  # Only the latest evaluation can be differentiated.
                return problem.at(trial.position) if trial.loss < point.loss else trial
            gain = trial.loss - other.loss
            trial = other
            if gain < 0.3 * gap:
                break
        return trial

    def _can_accelerate(self) -> bool:
        """Whether the budget allows geodesic acceleration, and two evaluations besides."""
        assert self.point.linear is not None
        return self._problem.remaining >= (3 if self.point.linear.own_rows is None else 2)

    def _moved(self, move: Tensor) -> Tensor:
        position = self.point.position
        if self._limits is None:
            return position + move
        low, high = self._limits  # Rounding must neither cross a bound nor stop just short of it.
        inside = (position + move).clamp_(low, high)
        return torch.where(move <= low - position, low, torch.where(move >= high - position, high, inside))

    def _improves(self, trial: Point) -> bool:
        if not trial.loss < self.point.loss:
            return False
        goes_on = self.iterations + 1 < self._options.max_iter and self._problem.remaining >= 1
        return self._problem.differentiate(trial, linear=goes_on or len(trial.position) <= FEW_VARIABLES)

    def _accept(self, trial: Point, agreement: float) -> None:
        """`agreement` is the fall in the loss, over what the model expected."""
        self.point = trial
        trust = self._trust
        self.iterations += 1
        if trust.fallback_stage > 1:
            trust.damping = _FIRST_DAMPING
        elif agreement > 0.6:  # The more exact the model was, the sooner it is trusted.
            shrink = min(max(10 * abs(1 - agreement), self._tuning.least_shrink), 1 / 3)
            trust.damping = max(trust.damping * shrink, _LEAST_DAMPING)
        elif agreement < 0.25:
            trust.damping *= 2
        trust.growth = 2.0
        trust.fallback_stage = 0
        trust.on_plateau = False

    def _stop_for_change(self, before: Point) -> Stop | None:
        tolerance = self._options.tolerance_change
        after = self.point
        if tolerance is not None and (
            before.loss - after.loss <= tolerance
            or minimum.moved_within(tolerance, after.position - before.position, after.position)
        ):
            return Status.CONVERGED, "The change in the weights or in the loss is within tolerance_change."
        return None

    def _when_stalled(self, linear: Linear, extent: float) -> Stop | None:
        """Make one trial beyond a plateau or, if none is left, say where the descent has ended."""
        point = self.point
        trust = self._trust
        free = self._free()
        root = math.sqrt(self.point.loss)
        is_exact = root <= minimum.near_enough(0, extent, self.eps, trust.first_extent)
        distances = torch.where(linear.norms > 0, self._free_gradient() / linear.norms, 0).abs_()
        settled = distances <= minimum.near_enough(point.loss, extent, self.eps, trust.first_extent)
        flat = free & (linear.norms * trust.peaks <= minimum.FAINT * root) & (not self._is_network)
        if not is_exact and flat.any() and trust.fallback_stage - 2 < len(minimum.PLATEAU_FACTORS):
            self._try_beyond_plateau(flat, extent)
            return None
        if is_exact:
            return Status.CONVERGED, "The residuals are zero, to rounding."
        is_pinned = self._is_pinned(linear, free, extent)
        if extent > minimum.RUN_OFF * trust.first_extent and not is_pinned:
            return minimum.IN_A_VALLEY
        if trust.on_plateau or linear.norms[flat].any() or not linear.norms.any():
            return minimum.ON_A_PLATEAU
        tolerance = self._options.tolerance_grad
        if (settled.all() or is_pinned) and (tolerance is None or 2 * largest(self._free_gradient()) <= tolerance):
            return minimum.AT_A_MINIMUM
        return minimum.stalled(self.eps == minimum.EPS, "draws no random numbers")

    def _try_beyond_plateau(self, flat: Tensor, extent: float) -> None:
        point = self.point
        trust = self._trust
        target = minimum.beyond_plateau(point.position, flat, trust.fallback_stage - 2)
        trust.fallback_stage += 1
        trial = self._problem.at(target if self._limits is None else target.clamp_(*self._limits))
        if not abs(trial.loss - point.loss) <= minimum.MARGIN * minimum.rounding(point.loss, extent, self.eps) ** 2:
            trust.on_plateau = True
            if self._improves(trial):
                self._accept(trial, 1.0)

    def _is_pinned(self, linear: Linear, free: Tensor, extent: float) -> bool:
        """Whether even the undamped move is short, and promises nothing but rounding."""
        damped = linear.damped((free / linear.norms).nan_to_num_(posinf=0), minimum.EPS**2)
        if damped is None or not torch.linalg.vector_norm(damped.move * linear.norms) <= 0.01 * extent:
            return False
        limit = min(minimum.MARGIN * minimum.rounding(self.point.loss, extent) ** 2, 1e-4 * self.point.loss)
        return abs(linear.decrease(damped.move)) <= limit


def _length(move: Tensor, units: Tensor) -> float:
    return torch.linalg.vector_norm(torch.where(units > 0, move / units, 0)).item()
