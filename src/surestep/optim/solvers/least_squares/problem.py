"""The closure as a function of one vector, summed over the ranks."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from surestep.distributed.ranks import Ranks
from surestep.optim.solvers.flat import FlatView, widen
from surestep.optim.solvers.least_squares.differences import column, with_columns
from surestep.optim.solvers.least_squares.linear import FEW_VARIABLES, Linear, linearize
from surestep.optim.solvers.least_squares.residuals import Residuals
from surestep.optim.solvers.least_squares.row_jacobians import Compiler, RowJacobians
from surestep.optim.solvers.memory import require_room
from surestep.optim.solvers.minimum.probe import Sample
from surestep.runtime.text import warn


@dataclass
class StepClosure:
    """The closure of a `TrainStep`, which knows its ranks, and may have a compiler for the Jacobian."""

    residuals: Callable[[], Any]
    ranks: Ranks
    compile: Compiler | None

    def __call__(self) -> Any:
        return self.residuals()


@dataclass
class Point:
    position: Tensor  # in float64, as the parameters hold it
    loss: float
    values: Tensor  # this rank's residuals
    counts: list[int]  # of each rank's
    gradient: Tensor | None = None  # Jᵀr
    linear: Linear | None = None


@dataclass
class Problem:
    closure: Callable[[], Any]
    view: FlatView
    limits: tuple[Tensor, Tensor] | None
    ranks: Ranks
    records: RowJacobians
    bad_trials: tuple[type[Exception], ...]
    budget: float
    latest: Residuals
    evaluations: int = 1
    can_retry = True  # after an exception, since it reaches all ranks

    @property
    def remaining(self) -> float:
        return self.budget - self.evaluations

    @property
    def precision(self) -> torch.finfo:
        return self.view.precision(self.latest.dtype)

    @property
    def fixed(self) -> Tensor:
        """The variables whose two bounds are equal."""
        if self.limits is None:
            return torch.zeros(sum(self.view.sizes), dtype=torch.bool, device=self.view.wide_device)
        return torch.eq(*self.limits)

    def measure(self, position: Tensor, values: Tensor) -> Point:
        squares, counts = zip(*self.ranks.gather((values.dot(values).item(), len(values))), strict=True)
        return Point(position, sum(squares), values, list(counts))

    def rounded(self, position: Tensor) -> Tensor:
        return widen(self.view.narrow(position))

    def _move_to(self, position: Tensor) -> Tensor:
        return widen(self.view.write(self.view.narrow(position)))

    def _call(self, position: Tensor) -> Tensor:
        position = self._move_to(position)
        self.evaluations += 1
        self.latest = Residuals(torch.enable_grad()(self.closure)(), self.view)
        return position

    def at(self, position: Tensor) -> Point:
        def evaluate() -> tuple[Tensor, Tensor]:
            try:
                return self._call(position), self.latest.values
            except self.bad_trials:
                return position, position.new_full((1,), math.inf)

        return self.measure(*self.ranks.together(evaluate))

    def sample(self, position: Tensor) -> Sample:
        point = self.at(position)
        if math.isfinite(point.loss):
            self.differentiate(point, linear=False)
        return Sample(point.position, point.loss, position * math.nan if point.gradient is None else 2 * point.gradient)

    def differentiate(self, point: Point, *, linear: bool) -> bool:
        """Complete the point that was evaluated last. Return whether its derivatives are finite."""
        if linear and self._linearize(point, self.latest.jacobian_chunks(self.records)):
            return True
        point.gradient = gradient = self._pulled_back(point.values)
        # An infinite slope is real. NaN comes from 0 times infinity, at what may be a removable singularity.
        if not gradient.isnan().any() or gradient.isinf().any():
            return not linear and bool(gradient.isfinite().all())
        axes = gradient.isnan().nonzero()[:, 0]
        columns = self._by_differences(point, axes.tolist())
        gradient[axes] = self.ranks.sum_(point.values @ columns)
        if not linear:
            return bool(gradient.isfinite().all())
        self.budget += 1
        self.ranks.together(lambda: self._call(point.position))
        return self._linearize(point, with_columns(self.latest.jacobian_chunks(self.records), axes, columns))

    def _linearize(self, point: Point, chunks: Iterator[Tensor]) -> bool:
        point.linear = linearize(chunks, point.values, len(point.position), point.counts, self.ranks)
        point.gradient = point.linear.gradient
        return bool((point.gradient.isfinite() & point.linear.norms.isfinite()).all())

    def _pulled_back(self, weights: Tensor) -> Tensor:
        return self.ranks.sum_(self.ranks.together(lambda: self.latest.pulled_back(weights)))

    def _by_differences(self, point: Point, axes: list[int]) -> Tensor:
        def secant(axis: int, width: float) -> Tensor | None:
            position = point.position.clone()
            position[axis] += width
            if self.limits is not None and not self.limits[0][axis] <= position[axis] <= self.limits[1][axis]:
                return None
            near = self.at(position)
            move = (near.position - point.position)[axis].item()
            is_usable = move and math.isfinite(near.loss) and near.counts == point.counts
            return (near.values - point.values) / move if is_usable else None

        fault = f"The residuals' derivatives by {len(axes):,} parameters are NaN, so they are taken by differences"
        remedy = "Look for a root or a power of 0, or a NaN that torch.where hides."
        values = point.values
        self.ranks.together(lambda: require_room(8 * len(values) * len(axes), values.device, fault, remedy))
        if len(axes) > FEW_VARIABLES:
            warn(f"{fault}, which is slow. {remedy}")
        columns = values.new_zeros(len(values), len(axes))
        remaining = self.remaining
        try:
            for index, axis in enumerate(axes):
                if not self.fixed[axis]:
                    along = functools.partial(secant, axis)
                    columns[:, index] = column(
                        along, point.position[axis].item(), values, self.precision.eps, self.ranks
                    )
        finally:
            self._move_to(point.position)
        self.budget = self.evaluations + remaining  # Otherwise a small budget would never get past the first Jacobian.
        return columns

    def nonlinear_part(self, point: Point, near: Point) -> tuple[Tensor, float]:
        """Jᵀ times what the linear model misses of the residuals at `near`, and the norm of that. May evaluate."""
        linear = point.linear
        move = near.position - point.position
        assert linear is not None
        missed = near.values - point.values
        if linear.own_rows is None:
            self.ranks.together(lambda: self._call(point.position))
            return (self._pulled_back(missed) - linear.gram_times(move)).nan_to_num_(0), math.inf
        total = move.new_zeros(len(move) + 1)
        for rows, part in zip(linear.own_rows, missed.split([len(rows) for rows in linear.own_rows]), strict=False):
            part.addmv_(rows, move, alpha=-1)
            total[:-1].addmv_(rows.T, part)
        total[-1] = missed.dot(missed)
        self.ranks.sum_(total)
        return total[:-1], math.sqrt(total[-1])

    def leave_at(self, point: Point) -> None:
        """Leave the parameters and their gradients at `point`."""
        assert point.gradient is not None
        self._move_to(point.position)
        self.view.write_gradient(self.view.narrow(2 * point.gradient))
