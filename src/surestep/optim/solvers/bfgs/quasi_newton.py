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
from surestep.optim.solvers.bfgs.direction import Direction
from surestep.optim.solvers.bfgs.objective import Objective
from surestep.optim.solvers.bfgs.search import LineSearch, SearchState
from surestep.optim.solvers.bounds import Box
from surestep.optim.solvers.flat import FlatView, largest, working_dtype
from surestep.optim.solvers.randomness import RandomDraws, warn_if_random
from surestep.optim.solvers.result import Result, Status
from surestep.runtime.records import as_stored, from_stored
from surestep.runtime.text import warn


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
                status = Status.STALLED if rates else Status.BUDGET_SPENT
                message = "No parameter has a gradient and may move. Does the closure call backward()?"
                if rates and all(p.grad is None for p in self._params):
                    warn(message)
                self.result = Result(loss, 0, 1, status, message)
                return returned
            view = FlatView(moving)
            state = self._state_for(view, torch.empty(0, dtype=view.dtype, device=view.device))
            view.units = state.get("units")
            box = Box(view, bounds) if any(p in bounds for p in moving) else None
            objective = Objective(
                evaluate_trial,
                view,
                box,
                budget=self._budget,
                loss_dtype=_loss_dtype(returned, moving),
                protected=protected,
                can_retry=replicas.ranks.size == 1,
            )
            if math.isfinite(loss) and "draws" not in state and replicas.mean(float(bool(draws))):
                loss = warn_if_random(loss, evaluate, objective.precision.eps)
                state = state | {"draws": True}
                objective.evaluations += 1
            start = objective.start(loss)
            require_finite({"loss": loss, "gradient": start.grad_norm, "weights": largest(start.position).item()})
            model = self._curvature(state.get(self._STATE_KEY), start.position, box is not None)
        options = self.param_groups[0] | {"lr": max(rates[p] for p in moving)}
        direction = Direction(objective, model, _lr_factors(view, rates))
        search = LineSearch(direction, start, options, from_stored(SearchState, state.get("carry", {})))

        def finish() -> dict[str, Any]:
            objective.leave_at(search.point)
            with objective.exact_arithmetic():
                model.finish()
            return {"carry": as_stored(search.state), "units": view.units, self._STATE_KEY: as_stored(model)}

        self._descend(search, view, options, state, finish)
        return returned

    def _loss_value(self, returned: Any) -> float:
        if returned is None or (isinstance(returned, Tensor) and (returned.numel() != 1 or returned.is_complex())):
            got = "None" if returned is None else f"a {returned.dtype} tensor of shape {tuple(returned.shape)}"
            raise TypeError(f"The closure must return the loss as one real number, but returned {got}.")
        return float(returned.detach() if isinstance(returned, Tensor) else returned)


def _lr_factors(view: FlatView, rates: dict[Tensor, float]) -> Tensor | None:
    lrs = [rates[p] for p in view.parameters]
    if min(lrs) == max(lrs) or view.units is not None:
        return None
    pieces = zip(view.sizes, (math.sqrt(lr / max(lrs)) for lr in lrs), strict=True)
    return torch.cat([torch.full((size,), root, dtype=view.dtype, device=view.device) for size, root in pieces])


def _loss_dtype(loss: Any, parameters: list[Tensor]) -> torch.dtype:
    """The coarser of the loss's own and the finest among the parameters'."""
    finest = min((p.dtype.to_real() for p in parameters), key=lambda dtype: torch.finfo(dtype).eps)
    own = loss.dtype if isinstance(loss, Tensor) and loss.is_floating_point() else finest
    return max(finest, own, key=lambda dtype: torch.finfo(dtype).eps)
