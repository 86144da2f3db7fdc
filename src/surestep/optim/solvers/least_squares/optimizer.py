"""Levenberg–Marquardt as a `torch.optim.Optimizer`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from surestep.distributed.solving import ReplicaFinder
from surestep.kernels.backends import wide_dtype
from surestep.optim.solvers.base import Limits, Solver, projected, require_finite
from surestep.optim.solvers.bounds import Bounds, Box
from surestep.optim.solvers.flat import FlatView, largest, widen
from surestep.optim.solvers.least_squares.covariance import Fit, covariance
from surestep.optim.solvers.least_squares.linear import require_memory
from surestep.optim.solvers.least_squares.problem import Point, Problem, StepClosure
from surestep.optim.solvers.least_squares.residuals import Residuals
from surestep.optim.solvers.least_squares.row_jacobians import RowJacobians
from surestep.optim.solvers.least_squares.search import DampingSearch, TrustRegion
from surestep.optim.solvers.options import ErrorTypes
from surestep.optim.solvers.randomness import RandomDraws, warn_if_random
from surestep.runtime.outer_products import warn_of_accidental_table
from surestep.runtime.records import as_stored, from_stored
from surestep.runtime.text import place_of, warn


class LevenbergMarquardt(Solver):
    """Minimizes a sum of squares, for curve fits, inverse problems and small physics-informed networks.

    The closure returns the residuals, and does not call `backward()`: a real or complex tensor, a `PerRow`, or a list
    or dict of those. `step` returns their sum of squares from before it. The guarantees and `result` are those of
    `LBFGS`. Under DDP, the sum runs over all ranks' residuals.

    Args:
        params: Parameters or parameter groups. Groups may differ in `bounds`, and one with `lr=0` is held still.
        max_iter: The most iterations in one step.
        max_eval: The most calls of the closure in one step. None sets no limit.
        tolerance_grad: Stop once no component of the gradient is larger. None goes on to the limit of precision.
        tolerance_change: Stop once the loss or the weights change by less. None goes on to the limit of precision.
        bounds: `(low, high)`, each a number, a list or tensor that broadcasts to the parameters, or None. The closure
            sees only weights within them.
        full_precision: Run the closure inside `full_precision()`, without TF32 or an enclosing autocast.
        back_away_from: Types of errors which, like `torch.linalg.LinAlgError`, only mark a trial point as a bad one.

    Raises:
        MemoryError: The Jacobian or its square would not fit on the parameters' device.

    Example:
        >>> import torch
        >>> t = torch.linspace(0, 2e-8, 100, dtype=torch.float64)
        >>> y = 1e4 * torch.exp(-t / 3e-9) + 50
        >>> p = torch.tensor([9e3, 4e-9, 40], dtype=torch.float64, requires_grad=True)
        >>> optimizer = LevenbergMarquardt([p])
        >>> first_loss = optimizer.step(lambda: p[0] * torch.exp(-t / p[1]) + p[2] - y)
        >>> f"{p[1]:.6e}", str(optimizer.result.status)
        ('3.000000e-09', 'converged')
    """

    _STATE_KEY = "trust"
    _KEPT_IN_COPIES = ("result", "back_away_from", "_fit")
    _fit: Fit | None = None

    def __init__(
        self,
        params: ParamsT,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float | None = None,
        tolerance_change: float | None = None,
        *,
        bounds: Bounds | None = None,
        full_precision: bool = True,
        back_away_from: ErrorTypes = (),
    ) -> None:
        defaults = {
            "lr": 1,
            "max_iter": max_iter,
            "max_eval": max_eval,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "bounds": bounds,
            "full_precision": full_precision,
        }
        super().__init__(params, defaults, back_away_from)

    def _like_state(self) -> Tensor:
        return widen(torch.empty(0, device=self._params[0].device))

    def _check_groups(self, groups: list[dict[str, Any]]) -> None:
        super()._check_groups(groups)
        if any(group["lr"] not in (0, 1) for group in groups):
            raise ValueError("LevenbergMarquardt chooses its own step lengths. Leave out lr, or set 0 to hold a group.")

    def _moving(self) -> list[Tensor]:
        held = {p for group in self.param_groups if not group["lr"] for p in group["params"]}
        return [p for p in self._learning_rates() if p.requires_grad and p not in held]

    @functools.cached_property
    def _records(self) -> RowJacobians:
        return RowJacobians()

    def _step(self, closure: Callable[[], Any], protected: bool) -> Tensor:
        if not (moving := self._moving()):
            raise ValueError("LevenbergMarquardt has nothing to move: each parameter is frozen, or has lr=0.")
        bounds = self._limits(dict.fromkeys(moving, 1.0))
        replicas = ReplicaFinder(moving)
        options = self.param_groups[0] | {"lr": 1}
        if isinstance(closure, StepClosure):
            replicas.ranks = closure.ranks
        self._records.begin_step(closure.compile if isinstance(closure, StepClosure) else None)
        with replicas.watching(bypass=True):
            with projected(bounds):
                problem, start, state = self._start(closure, moving, bounds, replicas)
            loss = start.loss
            trust = from_stored(TrustRegion, state.get("trust", {"peaks": torch.zeros_like(start.position)}))
            if trust.is_last_resort and state["last_loss"] != loss:
                trust.start_over()
            search = DampingSearch(problem, start, options["max_iter"], trust)

            def finish() -> dict[str, Any]:
                end = search.point
                problem.leave_at(end)
                if end.linear is not None:
                    self._fit = Fit(end.linear.without_rows(), end.position, problem.fixed, problem.precision.eps)
                return {"trust": as_stored(trust), "last_loss": end.loss}

            if self._descend(search, problem.view, options, state, finish) and self._fit is not None:
                self._fit = self._fit._replace(is_minimum=True)
        return torch.tensor(loss, dtype=wide_dtype(problem.view.device), device=problem.view.device)

    def _start(
        self, closure: Callable[[], Any], moving: list[Tensor], bounds: Limits, replicas: ReplicaFinder
    ) -> tuple[Problem, Point, dict[str, Any]]:
        draws = RandomDraws(moving[0].device)
        # The call may fill in a lazy module.
        returned = torch.enable_grad()(closure)()
        if not isinstance(closure, StepClosure) and not any(self.state.values()):  # A step has its own checks.
            warn_of_accidental_table(returned, place_of(closure))
        view = FlatView(moving)
        first = Residuals(returned, view)
        position = widen(view.read())
        state = self._state_for(view, position)
        values = first.values
        box = Box(view, bounds) if bounds else None
        limits = None if box is None else (widen(box.low), widen(box.high))
        ranks = replicas.ranks  # Only now, since a PerRow has just run its model.
        problem = Problem(closure, view, limits, ranks, self._records, self.back_away_from, self._budget, first)
        start = problem.measure(position, values)
        require_finite({"loss": start.loss, "weights": largest(position).item()})
        ranks.together(lambda: require_memory(sum(start.counts), first.whole_count, len(position), view.wide_device))
        self._fit = None  # It may hold a Jacobian as large as the next one.
        if not problem.differentiate(start, linear=True):
            require_finite({"Jacobian": math.nan})
        if "trust" not in state:
            self._warn_of_mistakes(first)
        if "draws" not in state and replicas.mean(float(bool(draws))):
            warn_if_random(start.loss, lambda: problem.at(position).loss, torch.finfo(first.dtype).eps)
            state = state | {"draws": True}
        return problem, start, state

    def _warn_of_mistakes(self, residuals: Residuals) -> None:
        if residuals.looks_like_losses:
            warn("LevenbergMarquardt got single numbers, and minimizes their squares. Return residuals, not a loss.")
        if len(self._moving()) == len(self._params) and (detached := residuals.detached_blocks()):
            warn(
                f"Block {detached[0]} of the residuals depends on none of the optimizer's parameters. "
                "Look for detach(), no_grad(), or an autograd.grad without create_graph=True."
            )

    @torch.no_grad()
    def covariance(self, *, absolute_sigma: bool = False) -> Tensor:
        """Return the covariance of the fitted parameters where the last step ended, as `scipy.optimize.curve_fit` does.

        It has a row for each number in the parameters that may move, in their order, and two for a complex one. A
        number whose bounds are equal has no error. A residual that is 0 whatever the parameters does not count as data.
        Unless the step has shown a minimum, there is a warning.

        Args:
            absolute_sigma: The residuals were divided by their true standard deviations. Otherwise, the noise is
                estimated from them.
        """
        fit = self._fit
        moving = self._moving()
        if fit is None or not moving or not torch.equal(widen(FlatView(moving).read()).to(fit.position), fit.position):
            raise RuntimeError(
                "covariance() needs the Jacobian at these weights, and no step has left it. Take steps until the "
                'status is not "budget_spent", or one with max_iter=0.'
            )
        assert self.result is not None
        return covariance(fit, self.result, absolute_sigma)
