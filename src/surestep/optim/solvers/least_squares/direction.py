"""A damped Gauss–Newton move within the bounds, bent along the residuals' curve.

Moré (1978); the geodesic acceleration is Transtrum and Sethna's (arXiv 1201.5885).
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from surestep.optim.solvers.least_squares.linear import Damped, Linear
from surestep.optim.solvers.least_squares.problem import Point, Problem

_PROBE = 0.1  # of the move
_BOUND_ROUNDS = 4


class Tuning(NamedTuple):
    most_acceleration: float  # The acceleration that is still followed, over the move.
    least_shrink: float  # of the damping, after one success
    corrections: int


@dataclass
class Direction:
    """The moves from one point."""

    problem: Problem
    point: Point
    linear: Linear
    tuning: Tuning

    def plan(self, units: Tensor, damping: float) -> Damped | None:
        """The damped move. Variables that would cross a bound stop on it, and the others make up for that."""
        damped = self.linear.damped(units, damping)
        if damped is None or self.problem.limits is None:
            return damped
        down, up = (limit - self.point.position for limit in self.problem.limits)
        move = damped.move
        for _ in range(_BOUND_ROUNDS):
            if not (crossing := (move < down) | (move > up)).any():
                break
            units = units.masked_fill(crossing, 0)
            if (damped := self.linear.damped(units, damping)) is None:
                return None
            held = move.clamp(down, up).masked_fill_(units != 0, 0)
            move = held + damped.move - damped.solve(self.linear.gram_times(held))
        return damped._replace(move=move.clamp(down, up))

    def target(self, planned: Damped, units: Tensor, resolution: float) -> Tensor | None:
        """Where the move ends if it follows the residuals' curve. None if that bends too much to be followed."""
        move = planned.move
        is_clear = torch.linalg.vector_norm(self.linear.norms * move) > 1e4 * resolution
        if is_clear and self._can_accelerate():
            near = self.problem.at(self.moved(_PROBE * move))
            if not math.isfinite(near.loss):
                return None
            if near.counts == self.point.counts:
                pulled, missed = self.problem.nonlinear_part(self.point, near)
                if missed > 4 * resolution:
                    acceleration = planned.solve(pulled) * (-2 / _PROBE**2)
                    if not _length(acceleration, units) <= self.tuning.most_acceleration * _length(move, units):
                        return None
                    move = move + acceleration / 2
        return self.moved(move)

    def corrected(self, trial: Point, planned: Damped, expected: float) -> Point:
        """Steer a trial towards the residuals that the model expected. That needs no new Jacobian or factor."""
        point = self.point
        problem = self.problem
        for _ in range(self.tuning.corrections):
            gap = trial.loss - (point.loss - expected)
            if not (
                0.2 * expected < gap < 1e6 * point.loss and trial.counts == point.counts and self._can_accelerate()
            ):
                break
            other = problem.at(self.moved(planned.move - planned.solve(problem.nonlinear_part(point, trial)[0])))
            if not other.loss < trial.loss:  # Only the latest evaluation can be differentiated.
                return problem.at(trial.position) if trial.loss < point.loss else trial
            gain = trial.loss - other.loss
            trial = other
            if gain < 0.3 * gap:
                break
        return trial

    def _can_accelerate(self) -> bool:
        """Whether the budget allows geodesic acceleration, and two evaluations besides."""
        return self.problem.remaining >= (3 if self.linear.own_rows is None else 2)

    def moved(self, move: Tensor) -> Tensor:
        position = self.point.position
        if self.problem.limits is None:
            return position + move
        low, high = self.problem.limits  # Rounding must neither cross a bound nor stop just short of it.
        inside = (position + move).clamp_(low, high)
        return torch.where(move <= low - position, low, torch.where(move >= high - position, high, inside))


def _length(move: Tensor, units: Tensor) -> float:
    return torch.linalg.vector_norm(torch.where(units > 0, move / units, 0)).item()
