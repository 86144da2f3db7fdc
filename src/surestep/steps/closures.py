"""A guarded step for optimizers that evaluate the loss themselves, such as L-BFGS."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import surestep.kernels as kernels
from surestep._torch.autograd import leaves_behind
from surestep._torch.modules import all_modules
from surestep._torch.tensors import versions
from surestep.diagnose.replay import Replay
from surestep.engine.engine import Engine
from surestep.engine.report import with_changes, with_outcome
from surestep.engine.statistics import Statistics, Verdict
from surestep.loss.batches import Parts, repacked
from surestep.loss.weighting import NOT_TRAINABLE
from surestep.optim.solvers.base import Solver
from surestep.runtime.interrupts import uninterrupted
from surestep.runtime.random_state import RandomState
from surestep.runtime.trees import tensors_in
from surestep.runtime.wrappers import trained_parameters
from surestep.snapshot.module_state import ModuleState
from surestep.steps.residuals import SumOfSquares


class _Skip(Exception):
    """Leaves the optimizer's step before it has moved anything."""


class _Backup:
    """Weights and state from before a closure optimizer's step, which moves them between evaluations."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._params = params = trained_parameters([optimizer])
        self._weights = [param.detach().clone() for param in params]
        # Ours keep their large matrices valid whatever happens, so those need no copy.
        self._state = None
        if not isinstance(optimizer, Solver):
            self._state = {
                param: {key: _copied(value) for key, value in state.items()} for param, state in optimizer.state.items()
            }

    def weights_are_finite(self) -> bool:
        before, now = (kernels.TensorList(weights).square_sums().sum() for weights in (self._weights, self._params))
        return bool(now.isfinite() | ~before.isfinite())

    @uninterrupted
    @torch.no_grad()
    def undo(self) -> None:
        for param, weight in zip(self._params, self._weights, strict=True):
            param.copy_(weight)
        if self._state is not None:
            self._optimizer.state.clear()
            self._optimizer.state.update(self._state)


def _copied(value: Any) -> Any:
    # torch's L-BFGS adds to and removes from its history lists, but never writes to their tensors.
    return value.clone() if isinstance(value, Tensor) else list(value) if isinstance(value, list) else value


def _marks_a_bad_trial(error: Exception, optimizer: torch.optim.Optimizer) -> bool:
    """A loss function may return a constant, such as inf, where it is not defined."""
    return isinstance(optimizer, Solver) and (
        isinstance(error, optimizer.back_away_from) or NOT_TRAINABLE in str(error)
    )


def step_by_closure(
    core: Engine,
    evaluate: Callable[[Parts], Statistics],
    parts: Parts,
    others: Sequence[Tensor],
    start: Replay,
    buffers: ModuleState,
    squares: SumOfSquares | None = None,
) -> Verdict:
    """Begin every evaluation from `start` and `buffers`. The first one is judged, and its side effects last."""
    device = core.device()
    inputs = list(tensors_in(parts))
    if set(map(id, leaves_behind(inputs))) & set(map(id, core.parameters())):
        raise ValueError(
            "An input was computed from weights that this optimizer moves between its evaluations. Compute it "
            "inside loss_fn."
        )
    optimizer = core.optimizers[0]
    backup = _Backup(optimizer)
    first: list[tuple[Verdict, ModuleState, RandomState]] = []

    def rewound() -> Parts:
        buffers.restore()
        start.random.restore(device)
        return repacked(start.parts)

    def closure() -> Tensor:
        before = versions(inputs)  # The optimizer itself moves a trained tensor that is passed in.
        # The first gets the caller's own containers, in which a loss_fn may leave results.
        try:
            measured = evaluate(rewound() if first else parts)
        except Exception as error:  # It has reached all ranks.
            if first and _marks_a_bad_trial(error, optimizer):
                return torch.tensor(math.inf)
            raise
        if versions(inputs) != before:
            raise ValueError(
                "The model or loss_fn wrote to a tensor of the batch, which this optimizer evaluates many times. "
                "Clone the tensor first, or turn off inplace=True in the first layer."
            )
        if not first:
            first.append((core.decide(measured), ModuleState(all_modules(core.modules)), RandomState.capture(device)))
            if first[0][0].report.skipped:
                raise _Skip
        if measured.divisor is not None:
            measured.grads.scale_(measured.grads.assess(None, math.inf, measured.divisor))
        return measured.loss.clone()

    try:
        with contextlib.suppress(_Skip):
            if squares is None:
                optimizer.step(closure)  # type: ignore[arg-type]
            if not first:
                closure()
            if squares is not None:
                with squares.past_ddp():
                    optimizer.step(squares.closure(rewound))
        verdict, advanced_buffers, advanced_random = first[0]
        advanced_buffers.restore()
        advanced_random.restore(device)
        if not verdict.report.skipped and not backup.weights_are_finite():
            verdict = verdict._replace(report=with_changes(verdict.report, overflow=1, skipped=1, bad_update=1))
        if verdict.report.skipped:
            backup.undo()
        elif isinstance(optimizer, Solver) and optimizer.result is not None:
            verdict = verdict._replace(report=with_outcome(verdict.report, optimizer.result))
        core.conclude(verdict, others, start, wait=True)
    except BaseException:
        if core.step.is_open:
            backup.undo()
        raise
    return verdict
