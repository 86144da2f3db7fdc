"""A quasi-Newton iteration: a line search along the model's direction, and a change of units where progress is slow."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from surestep.optim.solvers.bfgs.curvature import Pair
from surestep.optim.solvers.bfgs.direction import Direction
from surestep.optim.solvers.bfgs.line_search import Found, backtrack, strong_wolfe
from surestep.optim.solvers.bfgs.objective import Line, Point, Trial
from surestep.optim.solvers.descent import Event, Search, for_tolerance_grad
from surestep.optim.solvers.flat import largest, widen
from surestep.optim.solvers.minimum.probe import Sample
from surestep.optim.solvers.minimum.scales import Scales, rounding

# Iterations in a row that may lower neither the loss nor the gradient.
_MAX_IDLE = 10
# Units that differ by less are not worth the curvature that changing them forgets.
_WORTH_RESCALING = 4
_WORTH_RESCALING_EARLY = 1000
# So many iterations in a row that each gain less than this share of the loss suggest bad units.
_SLOW_ITERATIONS = 20
_SLOW_GAIN = 1e-5
_MOST_NON_PIXELS = 2048  # More variables may be pixels, whose faint gradients are no matter of units.


@dataclass
class SearchState:
    """What the search leaves for the next step."""

    last_grad_norm: float = 0.0
    # Where a search was when the budget ran out. Without these, a small max_eval would repeat one trial for ever.
    restarting: bool = False
    untried: float | None = None
    # These hold while the loss and the weights stay as they are.
    loss: float = 0.0
    slow_iterations: int = 0
    patience: int = _SLOW_ITERATIONS
    rescaled_at: float | None = None  # the loss

    KEYS: ClassVar = {"last_steepness": "last_grad_norm", "crawled": "slow_iterations"} | {
        key: key for key in ("restarting", "untried", "loss", "patience", "rescaled_at")
    }


class LineSearch(Search):
    is_sum_of_squares = False

    def __init__(self, direction: Direction, start: Point, options: dict[str, Any], state: SearchState) -> None:
        self.problem = direction.objective
        self.iterations = 0
        self._direction = direction
        self._lr = options["lr"]
        self._tolerance = options["tolerance_change"]
        self._searches = options.get("line_search_fn", "strong_wolfe") is not None
        self._ceiling = start.loss
        self._loss_changed = start.grad_norm != state.last_grad_norm
        self._is_first = not state.last_grad_norm and direction.model.empty and self._searches
        if self._loss_changed or start.loss != state.loss:
            state = SearchState(restarting=state.restarting, untried=state.untried)
        self.state = state
        self._begin_at(start)
        if self._is_first:  # A step that only evaluates must leave it so.
            state.last_grad_norm = 0.0

    def _begin_at(self, point: Point) -> None:
        self._stand_at(point)
        self._idle = 0
        self._lowest_loss = point.loss
        self._lowest_grad_norm = point.grad_norm

    def _stand_at(self, point: Point) -> None:
        self.point = point
        self.state.loss = point.loss
        self.state.last_grad_norm = point.grad_norm

    @property
    def here(self) -> Sample:
        return Sample(widen(self.point.position), self.point.loss, widen(self.point.gradient))

    def slopes(self) -> tuple[Tensor, Tensor]:
        point = self.point
        units = self.problem.view.units
        if units is None:
            return point.free_gradient, point.position
        return point.free_gradient / units, point.position * units

    def iterate(self) -> Event | None:
        """Search along the model's direction or, once that has failed, along the gradient."""
        state = self.state
        direction = self._direction
        if self._is_first:
            self._is_first = False
            self._stand_at(self.point)
            if _suggests_mixed_units(self.point):
                return "slow"
        if self._idle >= _MAX_IDLE or self.point.grad_norm == 0:
            return "stuck"
        direction.model.use_unit(self.point.unit)
        steepest = state.restarting or direction.model.empty
        across = steepest and not state.restarting and self._searches and direction.in_small_box(self.point)
        line = direction.line(self.point, steepest, across, self._ceiling)
        found = Found(None)
        if line.descends:
            if self._tolerance is not None and self._expected_decrease(line, steepest) < self._tolerance:
                if steepest or self.iterations or not self._loss_changed:
                    return "within_tolerance"
            else:  # Otherwise the model is of another loss.
                found = (strong_wolfe if self._searches else backtrack)(line, state.untried or self._lr)
        state.untried = None
        # A leap onto a plateau, such as all factors of a product at 0, would be a trap.
        if found.trial is not None and not (across and found.trial.step >= 1 and abs(found.trial.slope) < 1e-6):
            pair = direction.pair(self.point, found.trial.point)
            if 0 < pair.s_size < math.inf:
                return self._accept(found.trial, line, pair, steepest)
        if found.untried is not None:
            state.untried = found.untried
            return None
        state.restarting = across or not steepest
        return None if state.restarting else "stuck"

    def _expected_decrease(self, line: Line, steepest: bool) -> float:
        """-gᵀd for the direction that torch would take: without a history, that is -g itself."""
        if not steepest:
            return line.expected_decrease
        unit = self.point.unit
        return (for_tolerance_grad(*self.slopes()) / unit).square().sum().item() * unit * unit

    def _accept(self, trial: Trial, line: Line, pair: Pair, steepest: bool) -> Event | None:
        state = self.state
        before = self.point
        after = trial.point
        self._stand_at(after)
        self.iterations += 1
        state.restarting = False
        progressed = after.loss < self._lowest_loss or after.grad_norm < self._lowest_grad_norm
        self._idle = 0 if progressed else self._idle + 1
        self._lowest_loss = min(self._lowest_loss, after.loss)
        self._lowest_grad_norm = min(self._lowest_grad_norm, after.grad_norm)
        if steepest:
            self._direction.model.forget()
        self._direction.learn(pair, trial, line, None if self._searches else self._lr)

        is_slow = before.loss - after.loss < _SLOW_GAIN * abs(after.loss)
        state.slow_iterations = state.slow_iterations + 1 if is_slow else 0
        if state.slow_iterations >= state.patience:
            state.slow_iterations = 0
            state.patience *= 2
            return "slow"
        return "stuck" if self._idle >= _MAX_IDLE else None

    def move_to(self, position: Tensor) -> bool:
        point = self.problem.point(*self.problem.evaluated(self.problem.view.narrow(position)))
        if is_lower := point.finite and point.loss < self.point.loss:
            self.iterations += 1
            self._start_over(point)
        return is_lower

    def rescale(self, scales: Scales, is_stuck: bool) -> bool:
        """Change to powers of two in which all variables have the same curvature."""
        point = self.point
        roots, widths = map(self.problem.view.narrow, scales[:2])
        extent = scales.extent
        before = self.state.rescaled_at
        if point.grad_norm == 0 or (
            before is not None and before - point.loss <= rounding(point.loss, extent, self.problem.precision.eps)
        ):
            return False
        reference = extent + math.sqrt(abs(point.loss))
        units = torch.where(roots == 0, widths / self.problem.precision.eps ** (2 / 3), reference / roots)
        units.masked_fill_((roots == 0) & (point.gradient == 0), 1)
        limit = torch.finfo(units.dtype).max ** 0.25
        units = torch.ldexp(torch.ones_like(units), units.clamp_(1 / limit, limit).frexp().exponent)
        if units.max() <= (_WORTH_RESCALING if is_stuck else _WORTH_RESCALING_EARLY) * units.min():
            return False
        distance = largest(torch.where(point.free_gradient == 0, 0, point.free_gradient / roots / 2)).item()
        self._direction.lr_factors = None
        self._start_over(self.problem.rescale(point, units))
        self.state.rescaled_at = point.loss
        self.state.untried = (min(1, distance / reference) if reference else 1) or None
        return True

    def _start_over(self, point: Point) -> None:
        self._begin_at(point)
        self.state.restarting = True
        self.state.untried = None
        self._direction.model.forget()


def _suggests_mixed_units(point: Point) -> bool:
    """Whether the gradient's components differ far more than their products with the position, which have no units."""
    slopes = point.gradient.abs().log_()
    sizes = point.position.abs().log_()
    if len(slopes) <= _MOST_NON_PIXELS and not point.position.any():  # The gradient is the only hint.
        slopes = slopes[slopes.isfinite()]
        return len(slopes) > 1 and slopes.std().item() > math.log(1000)
    logs = torch.stack([slopes, slopes + sizes]).nan_to_num_(math.nan, math.nan, math.nan)
    logs[0].masked_fill_(logs[1].isnan(), math.nan)
    plain, relative = (logs - logs.nanmean(1, keepdim=True)).square_().nanmean(1).sqrt_().tolist()
    return plain - relative > math.log(20)
