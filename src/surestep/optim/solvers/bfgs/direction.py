"""The line along which a quasi-Newton method searches, and what its model learns from the move."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from surestep.optim.solvers.bfgs.curvature import Curvature, Pair
from surestep.optim.solvers.bfgs.objective import Line, Objective, Point, Trial
from surestep.optim.solvers.flat import largest

# The widest bounds, relative to the weights, that are taken as a hint of where the solution lies.
_SMALL_BOX = 100


@dataclass
class Direction:
    objective: Objective
    model: Curvature
    # The root of each variable's share of `lr`, where groups differ. The model sees variables divided by it.
    lr_factors: Tensor | None

    def in_small_box(self, point: Point) -> bool:
        """Whether the bounds tell the scale of the problem. L-BFGS-B then aims its first move across the box."""
        box = self.objective.box
        return box is not None and bool((box.high - box.low).max() <= _SMALL_BOX * largest(point.position).clamp(min=1))

    def line(self, point: Point, steepest: bool, across: bool, ceiling: float) -> Line:
        box = self.objective.box
        lr_factors = self.lr_factors
        with self.objective.exact_arithmetic():
            gradient = point.free_gradient.clone() if point.unit == 1 else point.free_gradient * (1 / point.unit)
            if lr_factors is not None:
                gradient *= lr_factors
            length = _first_length(gradient, point.position) if steepest else self.model.scale
            if across:
                length *= _SMALL_BOX**2  # enough for all but the faintest components to reach their bounds
            room = None
            if box is not None:
                divisor = length if lr_factors is None else length * lr_factors
                room = (box.low - point.position) / divisor, (box.high - point.position) / divisor
            if steepest:
                direction = -gradient if room is None else (-gradient).clamp_(*room)
            else:
                direction = self.model.direction(gradient, room)
        if lr_factors is not None:
            direction *= lr_factors
        return Line(self.objective, point, direction, length, ceiling)

    def pair(self, before: Point, after: Point) -> Pair:
        box = self.objective.box
        move = after.position - before.position
        if before.unit == 1:
            change = after.gradient - before.gradient
        else:
            change = (after.gradient * (1 / before.unit)).sub_(before.gradient, alpha=1 / before.unit)
        if box is not None:  # Curvature that involves resting variables would distort the scale of the others.
            change.masked_fill_(box.resting(before.position, after.position), 0)
        if self.lr_factors is not None:
            move /= self.lr_factors
            change *= self.lr_factors
        return Pair.of(move, change)

    def learn(self, pair: Pair, trial: Trial, line: Line, fixed_step: float | None) -> None:
        """`fixed_step` is the step length if there is no line search."""
        if pair.usable:
            pair = _annotated(pair, trial, line)
        elif fixed_step is not None:
            # Where the loss is straight or concave there is no curvature to learn, and without a line search nothing
            # else would ever lengthen the moves. So make up a pair that does.
            before = line.origin.point
            lr_factors = 1 if self.lr_factors is None else self.lr_factors
            change = before.free_gradient * (1 / before.unit) * (-0.25 * min(fixed_step, 1) * lr_factors)
            pair = replace(Pair.of((trial.point.position - before.position) / lr_factors, change), measured=False)
        if pair.usable:
            with self.objective.exact_arithmetic():
                self.model.learn(pair)


def _first_length(gradient: Tensor, position: Tensor) -> float:
    """With no curvature to go by, move by a distance of 1, or by enough to register on large weights."""
    norm, extent = torch.stack([gradient.square().sum().sqrt(), largest(position)]).tolist()
    return max(1.0, extent * math.sqrt(torch.finfo(gradient.dtype).eps)) / max(norm, 1e-30)


def _annotated(pair: Pair, trial: Trial, line: Line) -> Pair:
    """Add what the line search saw of the curvature."""
    slope_change = trial.slope + 1
    if not 0 < slope_change < math.inf:
        return pair
    final = 1.0
    if abs(trial.rise) > 1000 * line.noise:  # From the cubic through both losses and slopes (Biggs, 1971).
        final += 6 * ((trial.slope - 1) / 2 - trial.rise / trial.step) / slope_change
    predicted = max(1e-30, min(trial.step / slope_change, 1e30))
    return replace(pair, predicted_curvature=predicted, final_curvature=max(0.5, min(final, 2.0)))
