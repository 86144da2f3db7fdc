"""A Levenberg–Marquardt iteration: the search for a damping at which the move lowers the loss."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from surestep.optim.solvers.descent import Event, Search
from surestep.optim.solvers.least_squares.direction import Direction, Tuning
from surestep.optim.solvers.least_squares.linear import FEW_VARIABLES, Linear
from surestep.optim.solvers.least_squares.problem import Point, Problem
from surestep.optim.solvers.minimum.probe import Sample
from surestep.optim.solvers.minimum.scales import rounding

_FIRST_DAMPING = 1e-3
_LEAST_DAMPING = 1e-60
_MOST_AXES = 64
_SMALLEST_NETWORK = 16  # variables
# A bold move can throw a curve's parameter onto a plateau. A network has others to spare, and costly Jacobians.
_FOR_FITS = Tuning(0.75, 0.01, 0)
_FOR_NETWORKS = Tuning(3.0, 1 / 3, 8)


@dataclass
class TrustRegion:
    """How far the linear model is trusted. It is carried from step to step."""

    peaks: Tensor  # The largest that each variable has been or, in a network, its column of J.
    damping: float = _FIRST_DAMPING
    growth: float = 2.0  # of the damping, at the next failure
    # Where the normal course ends, all dampings are tried once more, with J's columns as the scales.
    is_last_resort: bool = False
    axes_tried: int = 0

    KEYS: ClassVar = {"resort": "is_last_resort"} | {key: key for key in ("peaks", "damping", "growth", "axes_tried")}

    def start_over(self) -> None:
        self.damping = _FIRST_DAMPING
        self.growth = 2.0
        self.is_last_resort = False


class DampingSearch(Search):
    is_sum_of_squares = True

    def __init__(self, problem: Problem, start: Point, max_iter: float, trust: TrustRegion) -> None:
        self.point = start
        self.problem = problem
        self.iterations = 0
        self._max_iter = max_iter
        self._trust = trust
        matrices = sum(parameter.dim() > 1 and parameter.numel() > 1 for parameter in problem.view.parameters)
        self._is_network = matrices > 1 and len(start.position) >= _SMALLEST_NETWORK
        self._tuning = _FOR_NETWORKS if self._is_network else _FOR_FITS

    @property
    def here(self) -> Sample:
        assert self.point.gradient is not None
        return Sample(self.point.position, self.point.loss, 2 * self.point.gradient)

    def _blocked(self) -> Tensor:
        """The variables that a bound holds back."""
        position, _, gradient = self.here
        if self.problem.limits is None:
            return torch.zeros_like(position, dtype=torch.bool)
        low, high = self.problem.limits
        return ((position <= low) & (gradient >= 0)) | ((position >= high) & (gradient <= 0))

    def slopes(self) -> tuple[Tensor, Tensor]:
        return self.here.gradient.masked_fill_(self._blocked(), 0), self.point.position

    def move_to(self, position: Tensor) -> bool:
        return self._accepts(self.problem.at(position))

    def iterate(self) -> Event | None:
        """Try one damping."""
        point = self.point
        trust = self._trust
        if point.linear is None:  # It made room for that of a trial, which was not finite.
            again = self.problem.at(point.position)
            if not (math.isfinite(again.loss) and self.problem.differentiate(again, linear=True)):
                return "stuck"
            point.linear = again.linear
            return None
        if trust.axes_tried < len(point.position) <= _MOST_AXES and not self._is_network:
            self._try_axis(point.linear)
            return "preparing"
        extent = _extent(point.linear, point)
        trial, expected, is_spent = self._propose(point.linear, extent)
        if trial is not None and self._accepts(trial, expected):
            # With the other residuals lost in rounding, one that is near 0 could shrink slowly for ever.
            is_zero = math.sqrt(trial.loss) < self.problem.precision.eps * extent
            return "stuck" if is_zero and 2 * trial.loss > point.loss else None
        if not is_spent:
            trust.damping *= trust.growth
            trust.growth = min(2 * trust.growth, 16)
        elif trust.is_last_resort:
            trust.start_over()
            return "stuck"
        else:  # More damping is of no use. Unsuitable units, or a damping that began too high, may be why.
            trust.is_last_resort = True
            trust.damping = self.problem.precision.eps**2
            trust.growth = 16.0
        return None

    def _propose(self, linear: Linear, extent: float) -> tuple[Point | None, float, bool]:
        """A lower point if this damping gives one, the fall that the model expected, and whether more is of no use."""
        point = self.point
        eps = self.problem.precision.eps
        direction = Direction(self.problem, point, linear, self._tuning)
        units = self._units(linear).masked_fill_(self._blocked() | (linear.norms == 0), 0)
        is_spent = self._trust.damping > 1 / _LEAST_DAMPING
        if (planned := direction.plan(units, self._trust.damping)) is None:
            return None, 0.0, is_spent
        noise = rounding(point.loss, extent, eps)
        expected = linear.decrease(planned.move)
        is_spent |= abs(expected) <= noise
        if not expected > 0 or (target := direction.target(planned, units, eps * extent)) is None:
            return None, expected, is_spent
        if torch.equal(self.problem.rounded(target), point.position):
            return None, expected, True
        trial = self.problem.at(target)
        if expected > 100 * noise:
            trial = direction.corrected(trial, planned, expected)
        # Redundant variables could run off for ever, on falls that are only their own growing rounding.
        added_noise = rounding(point.loss, _extent(linear, trial), eps) - noise
        return trial if point.loss - trial.loss > added_noise else None, expected, is_spent

    def _try_axis(self, linear: Linear) -> None:
        """At the very start, set an amplitude that is far too small, before the others distort to make up for it."""
        point = self.point
        axis = self._trust.axes_tried
        self._trust.axes_tried += 1
        move = torch.zeros_like(point.position)
        move[axis] = -linear.gradient[axis] / linear.norms[axis] / linear.norms[axis]
        if 0 < 10 * point.position[axis].abs() < move[axis].abs() < math.inf:
            trial = self.problem.at(Direction(self.problem, point, linear, self._tuning).moved(move))
            expected = linear.decrease(trial.position - point.position)
            if abs(point.loss - trial.loss - expected) < 1e-3 * expected:
                self._accepts(trial)

    def _units(self, linear: Linear) -> Tensor:
        """The moves that are damped alike, and change the residuals by about 1 at most."""
        trust = self._trust
        norms = linear.norms
        if trust.is_last_resort:
            return (1 / norms).nan_to_num_(posinf=0)
        if self._is_network:  # The weights of one tensor share their units, and any of them may pass through 0.
            trust.peaks = torch.maximum(trust.peaks, norms)
            parts = trust.peaks.split(self.problem.view.sizes)
            return torch.cat([part.square().mean().rsqrt().expand(len(part)) for part in parts]).nan_to_num_(posinf=0)
        # Damping relative changes keeps a variable with a faint effect from being thrown onto a plateau.
        sizes = self.point.position.abs()
        unknown = (sizes == 0) & (trust.peaks == 0) & (norms > 0)
        trust.peaks = torch.maximum(trust.peaks, torch.where(unknown, math.sqrt(self.point.loss) / norms, sizes))
        sizes = torch.maximum(sizes, trust.peaks * 0.01)
        sizes = torch.minimum(sizes, 10 * math.sqrt(self.point.loss) / norms)  # A position's size may be all offset.
        return (sizes / (sizes * norms).max()).nan_to_num_(posinf=0)

    def _accepts(self, trial: Point, expected: float | None = None) -> bool:
        """Move to the trial if it is lower and has a finite Jacobian. `expected` is the fall in the linear model."""
        trust = self._trust
        goes_on = self.iterations + 1 < self._max_iter and self.problem.remaining >= 1
        is_small = len(trial.position) <= FEW_VARIABLES
        if not trial.loss < self.point.loss:
            return False
        if not is_small:  # Two linear models may not fit in memory.
            self.point.linear = None
        if not self.problem.differentiate(trial, linear=goes_on or is_small):
            return False
        agreement = 0.5 if expected is None else (self.point.loss - trial.loss) / expected
        self.point = trial
        self.iterations += 1
        if agreement > 0.6:  # The more exact the model was, the sooner it is trusted.
            shrink = min(max(10 * abs(1 - agreement), self._tuning.least_shrink), 1 / 3)
            trust.damping = max(trust.damping * shrink, _LEAST_DAMPING)
        elif agreement < 0.25:
            trust.damping *= 2
        trust.growth = 2.0
        trust.is_last_resort = False
        return True


def _extent(linear: Linear, point: Point) -> float:
    """The size of the terms that cancel in the residuals."""
    return torch.linalg.vector_norm(linear.norms * point.position).item()
