"""A guarded step for optimizers that evaluate the loss themselves, such as L-BFGS."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from surestep import kernels
from surestep._torch_private import leaves_behind, versions
from surestep.optim.quasi_newton import LBFGS, SSBroyden
from surestep.runtime.random_state import RandomState
from surestep.training.batches import Parts, repacked, tensors_in
from surestep.training.buffers import BufferSnapshot
from surestep.training.ledger import Outcome
from surestep.training.measurement import Measurement
from surestep.training.wrappers import trained_parameters


class _Skip(Exception):
    """Leaves the optimizer's step before it has moved anything."""


class _Rollback:
    """Weights and state from before a closure optimizer's step, which moves them between evaluations."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._params = params = trained_parameters(optimizer)
        self._weights = [param.detach().clone() for param in params]
        # Ours keep their large matrices valid whatever happens, so those need no copy.
        self._state = None
        if not isinstance(optimizer, LBFGS | SSBroyden):
            self._state = {param: _copied(state) for param, state in optimizer.state.items()}

    def weights_are_finite(self) -> bool:
        before, now = (kernels.TensorList(weights).square_sums().sum() for weights in (self._weights, self._params))
        return bool(now.isfinite() | ~before.isfinite())

    @torch.no_grad()
    def undo(self) -> None:
        for param, weight in zip(self._params, self._weights, strict=True):
            param.copy_(weight)
        if self._state is not None:
            self._optimizer.state.clear()
            self._optimizer.state.update(self._state)


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    # torch's L-BFGS adds to and removes from its history lists, but never writes to their tensors.
    return {k: v.clone() if isinstance(v, Tensor) else list(v) if isinstance(v, list) else v for k, v in state.items()}


class Lender:
    """Hands a batch to several evaluations, all of which must find it the same."""

    def __init__(self, work: Parts, pristine: Parts, params: Sequence[Tensor]) -> None:
        self._tensors = list(tensors_in(work))
        # The first gets the caller's own containers, in which a loss_fn may leave results.
        self._batches = itertools.chain([work], map(repacked, itertools.repeat(pristine)))
        if set(map(id, leaves_behind(self._tensors))) & set(map(id, params)):
            raise ValueError(
                "An input was computed from weights that this optimizer moves between its evaluations. Compute it "
                "inside loss_fn."
            )

    @contextlib.contextmanager
    def lend(self) -> Iterator[Parts]:
        before = versions(self._tensors)  # The optimizer itself moves a trained tensor that is passed in.
        yield next(self._batches)
        if versions(self._tensors) != before:
            raise ValueError(
                "The model or loss_fn wrote to a tensor of the batch, which this optimizer evaluates many times. "
                "Clone the tensor first, or turn off inplace=True in the first layer."
            )


def step_by_closure(
    optimizer: torch.optim.Optimizer,
    evaluate: Callable[[], Measurement],
    judge: Callable[[Measurement, Tensor], Outcome],
    modules: Sequence[nn.Module],
    buffers: BufferSnapshot,
    random: RandomState,
) -> tuple[Measurement, Outcome]:
    """Start every evaluation from `buffers` and `random`. The first one is judged, and its side effects last."""
    rollback = _Rollback(optimizer)
    first: list[tuple[Measurement, Outcome, BufferSnapshot, RandomState]] = []

    def closure() -> Tensor:
        if first:
            buffers.restore()
            random.restore(first[0][0].loss.device)
        measured = evaluate()
        if not first:
            outcome = judge(measured, measured.verdict(math.inf))
            first.append((measured, outcome, BufferSnapshot(modules), RandomState.capture(measured.loss.device)))
            if outcome.report.skipped:
                raise _Skip
        if measured.divisor is not None:
            measured.grads.scale_(measured.grads.assess(None, math.inf, measured.divisor))
        return measured.loss.clone()

    try:
        optimizer.step(closure)  # type: ignore[arg-type]
        if not first:
            closure()
    except _Skip:
        rollback.undo()
        return first[0][:2]
    except BaseException:
        rollback.undo()
        raise
    measured, outcome, advanced_buffers, advanced_random = first[0]
    advanced_buffers.restore()
    advanced_random.restore(measured.loss.device)
    if rollback.weights_are_finite():
        return measured, outcome
    rollback.undo()
    return measured, outcome.with_bad_update()
