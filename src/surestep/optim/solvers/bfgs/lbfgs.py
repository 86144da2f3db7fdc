"""Limited-memory BFGS, with optional bounds."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

import surestep.formats as formats
from surestep.optim.solvers.bfgs.bounded_history import BoundedHistory
from surestep.optim.solvers.bfgs.curvature import Pair
from surestep.optim.solvers.bfgs.history import History
from surestep.optim.solvers.bfgs.quasi_newton import QuasiNewton
from surestep.optim.solvers.bounds import Bounds
from surestep.optim.solvers.flat import FlatView
from surestep.optim.solvers.options import ErrorTypes, default_max_eval
from surestep.runtime.precision import full_precision
from surestep.runtime.records import as_stored, from_stored


class LBFGS(QuasiNewton, torch.optim.LBFGS):  # Frameworks test for torch's, to pass a closure.
    """L-BFGS and L-BFGS-B, in place of `torch.optim.LBFGS`.

    A step never ends at a higher loss than it began with, backs away from non-finite values, and does not depend on
    the scale of the loss. Afterwards `result` holds the final loss and the reason for stopping.

    Args:
        params: Parameters or parameter groups. Groups may differ in `lr` and `bounds`.
        lr: The first step length that each iteration tries.
        max_iter: The most iterations in one step.
        max_eval: The most calls of the closure in one step. The default is `1.25 * max_iter`, and at least 25.
        tolerance_grad: Stop once no component of the gradient is larger. None goes on to the limit of precision.
        tolerance_change: Stop once the loss or the weights change by less. None goes on to the limit of precision.
        history_size: How many pairs of vectors, each as long as all parameters together, model the curvature.
        line_search_fn: "strong_wolfe", or None to take the step `lr`, shortened only if it does not lower the loss.
        bounds: `(low, high)`, each a number, a list or tensor that broadcasts to the parameters, or None. The closure
            sees only weights within them.
        full_precision: Run the closure inside `full_precision()`, without TF32 or an enclosing autocast.
        maximize: Seek the highest value of the closure, not the lowest.
        back_away_from: Types of errors which, like `torch.linalg.LinAlgError`, only mark a trial point as a bad one.

    Example:
        >>> import torch
        >>> x = torch.tensor([-1.2, 0.2], dtype=torch.float64, requires_grad=True)
        >>> optimizer = LBFGS([x], max_iter=100, bounds=(-2, 0.5))
        >>> def closure():
        ...     optimizer.zero_grad()
        ...     loss = (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2
        ...     loss.backward()
        ...     return loss
        >>> first_loss = optimizer.step(closure)
        >>> round(optimizer.result.loss, 9), str(optimizer.result.status)
        (0.25, 'converged')
    """

    _STATE_KEY = "history"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float | None = None,
        tolerance_change: float | None = None,
        history_size: int = 100,
        line_search_fn: str | None = "strong_wolfe",
        *,
        bounds: Bounds | None = None,
        full_precision: bool = True,
        maximize: bool = False,
        back_away_from: ErrorTypes = (),
    ) -> None:
        defaults = {
            "lr": lr,
            "max_iter": max_iter,
            "max_eval": default_max_eval(max_iter) if max_eval is None else max_eval,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "history_size": history_size,
            "line_search_fn": line_search_fn,
            "bounds": bounds,
            "full_precision": full_precision,
            "maximize": maximize,
        }
        super().__init__(params, defaults, back_away_from)

    def _curvature(self, stored: dict[str, Any] | None, like: Tensor, bounded: bool) -> History:
        kind = BoundedHistory if bounded else History
        limit = int(min(self.param_groups[0]["history_size"], 2**31))
        if stored is None or bounded != ("move_gram" in stored):
            return kind.allocate(like, limit)
        history = from_stored(kind, stored)
        history.set_limit(limit)
        return history

    def _adopt(self, state: dict[str, Any]) -> dict[str, Any]:
        """Take over the pairs of torch's LBFGS."""
        if "func_evals" not in state or "version" in state:
            return super()._adopt(state)
        view = FlatView(self._params)
        like = view.read().detach()
        moves = state.get("old_stps") or []
        changes = state.get("old_dirs") or []
        if any(move.shape != like.shape for move in moves):
            raise ValueError(
                f"This state dict is for {len(moves[0])} variables, but the optimizer has {len(like)}. "
                "Load it into the model that it was saved from."
            )
        history = self._curvature(None, like, any(group["bounds"] is not None for group in self.param_groups))
        with full_precision():
            for move, change in zip(moves, changes, strict=True):
                pair = Pair.of(move.to(like, copy=True), change.to(like, copy=True))
                if pair.usable:
                    history.learn(pair)
            history.finish()
        counts = {name: state[name] for name in ("n_iter", "func_evals")}
        return {
            "version": formats.SOLVER.version,
            **counts,
            "sizes": view.sizes,
            "carry": {},
            "history": as_stored(history),
        }
