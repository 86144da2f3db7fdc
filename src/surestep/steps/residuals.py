"""`TrainStep` for a `loss_fn` that returns residuals, as `LevenbergMarquardt` needs."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surestep._torch.tracing import compiled_over_rows
from surestep.distributed.ranks import Ranks
from surestep.distributed.strategies.ddp import straight_through
from surestep.kernels.backends import wide_dtype
from surestep.loss.batches import MicroBatches, unmarked
from surestep.loss.stated import Loss
from surestep.optim.solvers import LevenbergMarquardt
from surestep.optim.solvers.flat import FlatView, narrow
from surestep.optim.solvers.least_squares.jacobian import vectorized
from surestep.optim.solvers.least_squares.per_row import real_vector
from surestep.optim.solvers.least_squares.problem import StepClosure
from surestep.optim.solvers.least_squares.residuals import Residuals, blocks_in
from surestep.optim.solvers.least_squares.row_jacobians import RowJacobian
from surestep.runtime.text import printable, warn
from surestep.runtime.wrappers import trained_parameters


class SumOfSquares:
    """Wraps a function that returns residuals as a loss function that returns the sum of their squares.

    The engine judges that loss, and the optimizer gets the residuals from `closure`.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer, loss_fn: Any, ranks: Ranks, compiles: bool) -> None:
        self._model = model
        self._optimizer = optimizer
        self._loss_fn = loss_fn
        self._ranks = ranks
        self._compiler = _compiled if compiles else None
        functools.update_wrapper(self, loss_fn, updated=())  # Its signature says how to unpack a batch.

    def __call__(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The terms of a dict are also metrics. As for any loss, only metrics stand beside a key "loss"."""
        with self.bypassing_ddp():
            returned = self._loss_fn(model, *args, **kwargs)
            residuals = _residuals_in(returned)
            if residuals is not returned:
                return {**returned, "loss": Loss(sum=sum(map(self._sum_of, blocks_in(residuals))))}
            terms = returned.items() if isinstance(returned, Mapping) and returned else [("loss", returned)]
            sums = {name: sum(map(self._sum_of, blocks_in(term))) for name, term in terms}
        metrics = {name: Loss(sum=total.detach()) for name, total in sums.items()}  # type: ignore[union-attr]
        return metrics | {"loss": Loss(sum=sum(sums.values()))}

    def _sum_of(self, block: Any) -> Tensor:
        if isinstance(block, Tensor):
            return real_vector(block).to(wide_dtype(block.device)).square().sum()
        every = trained_parameters([self._optimizer])
        view = FlatView([param for param in every if param.requires_grad] or every)
        residuals = Residuals(block, view)
        total = narrow(residuals.values.square().sum(), view.device, wide_dtype(view.device))
        if not (torch.is_grad_enabled() and view.parameters[0].requires_grad):
            return total
        gradients = view.unflatten(view.narrow(2 * residuals.pulled_back(residuals.values)))
        return _WithGradients.apply(total, gradients, *view.parameters)

    def clear_removable_nans(self) -> None:
        """The solver takes a derivative that is NaN by differences, so that alone is no reason to skip the step."""
        for param in trained_parameters([self._optimizer]):
            if param.grad is not None and not param.grad.is_sparse:
                param.grad.nan_to_num_(0, math.inf, -math.inf)

    def bypassing_ddp(self) -> contextlib.AbstractContextManager[None]:
        """Turn off DDP's collectives, since ranks may have different numbers of chunks."""
        return straight_through(self._model)

    def closure(self, micro_batches: Callable[[], MicroBatches]) -> StepClosure:
        def residuals() -> list[Any]:
            batches = (unmarked(batch) for batch, _ in micro_batches())
            return [_residuals_in(self._loss_fn(self._model, *args, **kwargs)) for args, kwargs in batches]

        return StepClosure(residuals, self._ranks, self._compiler)


def _residuals_in(returned: Any) -> Any:
    return returned.get("loss", returned) if isinstance(returned, Mapping) else returned


def sum_of_squares(
    model: nn.Module, optimizer: Optimizer, loss_fn: Any, ranks: Ranks, precision: str, compiles: bool
) -> SumOfSquares | None:
    """Wrap `loss_fn` for `LevenbergMarquardt`. Return None for any other optimizer."""
    if not isinstance(optimizer, LevenbergMarquardt):
        return None
    if loss_fn is None:
        raise TypeError("With LevenbergMarquardt, pass a loss_fn that returns the residuals.")
    if precision != "fp32":
        raise ValueError(f"LevenbergMarquardt needs exact residuals, so leave out precision={precision!r}.")
    return SumOfSquares(model, optimizer, loss_fn, ranks, compiles)


class _WithGradients(torch.autograd.Function):
    """A sum whose gradients were taken a chunk at a time, so that no graph holds all rows."""

    @staticmethod
    def forward(context: Any, total: Tensor, gradients: Sequence[Tensor], *params: Tensor) -> Tensor:
        context.gradients = gradients
        return total.clone()

    @staticmethod
    def backward(context: Any, seed: Tensor) -> Any:
        return None, None, *(gradient * seed.to(gradient.device) for gradient in context.gradients)


def _compiled(record: RowJacobian) -> RowJacobian:
    """Compile a `PerRow`'s Jacobian, falling back to eager execution if the compiler fails."""
    from surestep._torch.compiler import what_stopped

    ways: list[RowJacobian] = [compiled_over_rows(record)]

    def replay(*tensors: Tensor) -> Tensor:
        try:
            return ways[0](*tensors) if ways else vectorized(record, *tensors)
        except Exception as error:
            ways.clear()
            result = vectorized(record, *tensors)  # If this raises too, the compiler is not to blame.
            warn(f"A PerRow's Jacobian runs uncompiled: {printable(what_stopped(error)[0])}.")
            return result

    return replay
