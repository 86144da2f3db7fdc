"""What LBFGS and SSBroyden share: a closure that returns the loss and leaves its gradient, and a descent on it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from surestep.distributed.solving import ReplicaFinder
from surestep.optim.solvers.base import Solver, projected, require_finite
from surestep.optim.solvers.bfgs.curvature import Curvature
from surestep.optim.solvers.bfgs.descent import Descent, Options, SearchState, StallState
from surestep.optim.solvers.bfgs.objective import Objective, Point
from surestep.optim.solvers.bounds import Box
from surestep.optim.solvers.flat import FlatView, largest, working_dtype
from surestep.optim.solvers.randomness import RandomDraws, warn_if_random
from surestep.optim.solvers.result import Result, Status
from surestep.runtime.records import as_stored, from_stored
from surestep.runtime.text import warn
from surestep.runtime.trees import map_tensors


class QuasiNewton(Solver):
    """A subclass supplies the model of the curvature."""

    def _curvature(self, stored: dict[str, Any] | None, like: Tensor, bounded: bool) -> Curvature:
        """The model held in `stored`, or an empty one for vectors like `like`."""
        raise NotImplementedError

    def _like_state(self) -> Tensor:
        return torch.empty(0, dtype=working_dtype(self._params), device=self._params[0].device)

    def _step(self, closure: Callable[[], Any], protected: bool) -> Any:
        run = self._maximize if self.param_groups[0].get("maximize") else self._minimize
        return run(torch.enable_grad()(closure), protected)

    def _maximize(self, closure: Callable[[], Any], protected: bool) -> Any:
        """Minimize the negative, and show the caller their own signs."""
        negated = False
        earlier_result = self.result

        def set_negated(wanted: bool) -> None:
            nonlocal negated
            for parameter in self._params if wanted != negated else ():
                if parameter.grad is not None:
                    parameter.grad = -parameter.grad
            negated = wanted

        def negative() -> Any:
            set_negated(False)
            try:
                returned = closure()
                self._loss_value(returned)
            finally:
                set_negated(True)
            return -returned

        try:
            return -self._minimize(negative, protected)
        finally:
            set_negated(False)
            if self.result is not None and self.result is not earlier_result:
                self.result = dataclasses.replace(self.result, loss=-self.result.loss)

    def _minimize(self, closure: Callable[[], Any], protected: bool) -> Any:
        rates = self._learning_rates()
        bounds = self._limits(rates)
        replicas = ReplicaFinder(rates)  # Ranks stay in lockstep only if they go by the same loss.

        def evaluate() -> float:
            return replicas.mean(self._loss_value(closure()))

        def evaluate_trial() -> float:
            try:
                return evaluate()
            except self.back_away_from:
                if replicas.ranks.size > 1:  # The others are in the middle of a backward.
                    raise
                return math.inf

        with projected(bounds):
            draws = RandomDraws(self._params[0].device)
            with replicas.watching():
                returned = closure()
            loss = replicas.mean(self._loss_value(returned))
            if not (moving := [p for p in rates if p.grad is not None]):
                require_finite({"loss": loss})
                status = Status.CONVERGED if rates else Status.BUDGET_SPENT
                message = "No parameter has a gradient and may move. Does the closure call backward()?"
                if rates and all(p.grad is None for p in self._params):
                    warn(message)
                self.result = Result(loss, 0, 1, status, message)
                return returned
            view = FlatView(moving)
            state = map_tensors(lambda t: t.to(view.device, view.dtype), self._state_for(view))
            view.units = state.get("units")
            box = Box(view, bounds) if any(p in bounds for p in moving) else None
            loss_dtype = _coarser(returned, _finest(moving))
            objective = Objective(
                evaluate_trial, view, box, budget=self._budget, loss_dtype=loss_dtype, protected=protected
            )
            if math.isfinite(loss) and "draws" not in state and replicas.mean(float(bool(draws))):
                loss = warn_if_random(loss, evaluate, objective.eps)
                state = state | {"draws": True}
                objective.evaluations += 1
            start = objective.start(loss)
            require_finite({"loss": loss, "gradient": start.grad_norm, "weights": largest(start.position).item()})
            model = self._curvature(state.get(self._STATE_KEY), start.position, box is not None)
        self._descend(objective, start, self._options(view, rates), state, model)
        return returned

    def _descend(
        self, objective: Objective, start: Point, options: Options, state: dict[str, Any], model: Curvature
    ) -> None:
        search_state = from_stored(SearchState, state.get("carry", {}))
        descent = Descent(
            objective, model, start, options, search_state, StallState.from_stored(state.get("limit", {}))
        )
        status = Status.INTERRUPTED
        message = "The step was interrupted by an exception."
        try:
            status, message = descent.run()
        finally:
            objective.leave_at(descent.point)
            with objective.exact_arithmetic():
                model.finish()
            learned: dict[str, Any] = {
                "carry": as_stored(search_state),
                "limit": descent.stall.as_stored(descent.point.loss),
            }
            learned |= {"units": objective.view.units, self._STATE_KEY: as_stored(model)}
            result = Result(descent.point.loss, descent.iterations, objective.evaluations, status, message)
            self._conclude(state | learned, result)

    def _options(self, view: FlatView, rates: dict[Tensor, float]) -> Options:
        group = self.param_groups[0]
        lrs = [rates[p] for p in view.parameters]
        lr_factors = None
        if min(lrs) < max(lrs) and view.units is None:
            roots = [math.sqrt(lr / max(lrs)) for lr in lrs]
            pieces = zip(view.sizes, roots, strict=True)
            lr_factors = torch.cat([torch.full((n,), root, dtype=view.dtype, device=view.device) for n, root in pieces])
        line_search = group.get("line_search_fn", "strong_wolfe") is not None
        tolerances = group["tolerance_grad"], group["tolerance_change"]
        return Options(max(lrs), group["max_iter"], *tolerances, line_search, lr_factors)

    def _loss_value(self, returned: Any) -> float:
        if returned is None or (isinstance(returned, Tensor) and (returned.numel() != 1 or returned.is_complex())):
            got = "None" if returned is None else f"a {returned.dtype} tensor of shape {tuple(returned.shape)}"
            raise TypeError(f"The closure must return the loss as one real number, but returned {got}.")
        return float(returned.detach() if isinstance(returned, Tensor) else returned)


def _finest(parameters: list[Tensor]) -> torch.dtype:
    return min((p.dtype.to_real() for p in parameters), key=lambda dtype: torch.finfo(dtype).eps)


def _coarser(loss: Any, dtype: torch.dtype) -> torch.dtype:
    if isinstance(loss, Tensor) and loss.is_floating_point() and torch.finfo(loss.dtype).eps > torch.finfo(dtype).eps:
        return loss.dtype
    return dtype
