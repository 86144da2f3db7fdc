"""The closure as a function of one vector, and its restriction to a line."""

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from surestep.optim.solvers.bounds import Box
from surestep.optim.solvers.flat import FlatView, largest, widen
from surestep.optim.solvers.minimum.probe import Sample
from surestep.runtime.precision import full_precision

# Losses that differ by fewer units in the last place than this say nothing about which point is lower.
_NOISE_ULPS = 4


@dataclass(frozen=True)
class Point:
    position: Tensor
    loss: float
    gradient: Tensor
    free_gradient: Tensor  # without the components that push against a bound
    grad_norm: float  # of free_gradient, in the maximum norm

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)

    @functools.cached_property
    def unit(self) -> float:
        """A power of two within a factor of 2¹⁶ of the gradient's size. For most losses it is 1, which costs nothing.

        Gradients are divided by it before any product is formed, so the loss's scale cannot overflow or underflow one.
        """
        limit = 1021 if self.gradient.dtype == torch.float64 else 125
        return math.ldexp(1.0, max(-limit, min(limit, 32 * round(math.frexp(self.grad_norm)[1] / 32))))


class Objective:
    """Evaluates the closure at flat positions, within a budget. The step's first evaluation is already made."""

    def __init__(
        self,
        evaluate: Callable[[], float],
        view: FlatView,
        box: Box | None,
        *,
        budget: float,
        loss_dtype: torch.dtype,
        protected: bool,
        can_retry: bool,
    ) -> None:
        self._evaluate = evaluate
        self.view = view
        self.box = box
        self.budget = budget
        self.can_retry = can_retry  # after an exception
        self.loss_dtype = loss_dtype
        self.precision = view.precision(loss_dtype)
        # The optimizer's own matrix products need IEEE float32 even where the closure is left unprotected.
        self.exact_arithmetic: Callable[[], AbstractContextManager[None]] = nullcontext if protected else full_precision
        self.evaluations = 1
        self._held: Tensor | None = None

    @property
    def spent(self) -> bool:
        return self.evaluations >= self.budget

    @property
    def limits(self) -> tuple[Tensor, Tensor] | None:
        return None if self.box is None else (widen(self.box.low), widen(self.box.high))

    def start(self, loss: float) -> Point:
        self._held = position = self.view.read()
        return self.point(position, loss, self.view.read_gradient())

    def rescale(self, point: Point, units: Tensor) -> Point:
        """Measure the variables in these units from now on. Return the point in them."""
        self.view.units = units if self.view.units is None else self.view.units * units
        if self.box is not None:
            self.box.rescale(units)
        return self.point(point.position / units, point.loss, point.gradient * units)

    def point(self, position: Tensor, loss: float, gradient: Tensor) -> Point:
        free = self._free_part(gradient, position)
        return Point(position, loss, gradient, free, largest(free).item())

    def evaluated(self, position: Tensor) -> tuple[Tensor, float, Tensor]:
        self._held = None
        self._held = position = self.view.write(position)
        self.evaluations += 1
        return position, self._evaluate(), self.view.read_gradient()

    def sample(self, position: Tensor) -> Sample:
        held, loss, gradient = self.evaluated(self.view.narrow(position))
        return Sample(widen(held), loss, widen(gradient))

    def at_with_slope(self, position: Tensor, direction: Tensor, unit: float) -> tuple[Point, float]:
        """Evaluate at `position`. Also return the derivative along `direction`, in gradient units of `unit`."""
        position, loss, gradient = self.evaluated(position)
        free = self._free_part(gradient, position)
        measures = [largest(free), self.slope(gradient, direction, unit)]
        grad_norm, slope = torch.stack(measures).tolist()
        return Point(position, loss, gradient, free, grad_norm), slope

    def slope(self, gradient: Tensor, direction: Tensor, unit: float) -> Tensor:
        if self.box is None and unit == 1:
            return gradient.dot(direction)
        scaled = gradient * (1 / unit)
        if self.box is not None:  # A blocked component can exceed the unit by any factor, and 0 × inf is NaN.
            scaled.masked_fill_(direction == 0, 0)
        return scaled.dot(direction)

    def noise(self, loss: float) -> float:
        """How far rounding alone may move a loss of this size."""
        limits = torch.finfo(self.loss_dtype)
        return _NOISE_ULPS * limits.eps * max(abs(loss), limits.tiny)

    def leave_at(self, point: Point) -> None:
        """Leave the parameters and their gradients at `point`."""
        if self._held is not point.position:
            self._held = self.view.write(point.position)
            self.view.write_gradient(point.gradient)

    def _free_part(self, gradient: Tensor, position: Tensor) -> Tensor:
        return gradient if self.box is None else self.box.free_part(gradient, position)


@dataclass(frozen=True)
class Trial:
    """A point on a line, in units where the line starts at 0 with a slope of -1."""

    step: float
    rise: float  # inf if anything at the point is not finite
    slope: float
    point: Point


class Line:
    """The feasible points `start + step · length · direction`, for steps up to `longest`.

    A point whose loss is lost in rounding may count as lower than the start, but never if it is above `ceiling`.
    """

    def __init__(self, objective: Objective, start: Point, direction: Tensor, length: float, ceiling: float) -> None:
        self.objective = objective
        self.origin = Trial(0.0, 0.0, -1.0, start)
        self._direction = direction
        self._length = length
        self._ceiling = ceiling
        self._unit = start.unit
        self._slack = 8 * torch.finfo(direction.dtype).eps

        slope = objective.slope(start.gradient, direction, self._unit)
        longest = torch.finfo(direction.dtype).max / 2  # torch takes the factor in the vectors' dtype.
        if objective.box is None:
            self._descent = -slope.item()
        else:
            self._target, self._reach = objective.box.ahead(start.position, direction)
            self._descent, nearest = torch.stack([-slope, self._reach.min()]).tolist()
            longest = min(longest, length if math.isclose(nearest, length, rel_tol=self._slack / 2) else nearest)
        self.descends = 0 < self._descent < math.inf and 0 < length < math.inf and longest > 0
        if self.descends:
            self.longest = min(longest / length, 1e300)
            self.expected_decrease = self._descent * length * self._unit
            self.noise = self._in_own_units(objective.noise(start.loss))

    def at(self, step: float) -> Trial:
        start = self.origin.point
        box = self.objective.box
        factor = step * self._length
        position = torch.add(start.position, self._direction, alpha=factor)
        if box is not None:  # Rounding must neither cross a bound nor stop just short of it.
            arrived = self._reach <= factor * (1 + self._slack)
            position = torch.where(arrived, self._target, position).clamp_(box.low, box.high)
        point, slope = self.objective.at_with_slope(position, self._direction, self._unit)
        slope /= self._descent
        if not point.finite or math.isnan(slope):
            return Trial(step, math.inf, math.nan, point)
        rise = self._in_own_units(point.loss - start.loss)
        if abs(rise) <= self.noise and point.loss <= self._ceiling:
            # The losses cannot tell the two points apart, but the slopes can: use the trapezoid rule.
            estimate = step * (slope - 1) / 2
            # An exact tie suggests cancellation, as in log(1 + tiny), which hides far more than `noise`.
            rise = estimate if rise == 0 else max(-self.noise, min(estimate, self.noise))
        return Trial(step, rise, slope, point)

    def _in_own_units(self, loss: float) -> float:
        return loss / self._unit / self._length / self._descent
