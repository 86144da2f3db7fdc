"""A guarded step for optimizers that evaluate the loss themselves, such as L-BFGS."""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import surestep.kernels as kernels
from surestep._torch.autograd import leaves_behind
from surestep._torch.tensors import versions
from surestep.diagnose.replay import Replay
from surestep.engine.engine import Engine
from surestep.engine.plugin import Produced
from surestep.engine.report import StepReport
from surestep.engine.verdict import Verdict
from surestep.loss.batches import MicroBatches, with_fresh_containers
from surestep.loss.weighting import NOT_TRAINABLE
from surestep.optim.solvers.base import Solver
from surestep.runtime.interrupts import uninterrupted
from surestep.runtime.trees import tensors_in
from surestep.snapshot.snapshot import Snapshot
from surestep.snapshot.training import RandomStreams, Table, Tables, Weights
from surestep.steps.residuals import SumOfSquares


class _Skip(Exception):
    """Leaves the optimizer's step before it has moved anything."""


class _FirstEvaluation(NamedTuple):
    """The verdict on the closure's first evaluation, and the state right after it."""

    verdict: Verdict
    snapshot: Snapshot


def _have_turned_non_finite(weights: Weights) -> bool:
    before, now = (kernels.TensorList(each).square_sums().sum() for each in (weights.values, weights.params))
    return bool(before.isfinite() & ~now.isfinite())


def _marks_a_bad_trial(error: Exception, optimizer: torch.optim.Optimizer) -> bool:
    """Whether this error only means that the loss is not defined at the solver's trial point.

    A loss function may return a constant, such as inf, where it is not defined.
    """
    return isinstance(optimizer, Solver) and (
        isinstance(error, optimizer.back_away_from) or NOT_TRAINABLE in str(error)
    )


def step_by_closure(
    engine: Engine,
    produce: Callable[[MicroBatches], Produced],
    micro_batches: MicroBatches,
    replay: Replay,
    start: Snapshot,
    squares: SumOfSquares | None = None,
) -> StepReport:
    """Take one step with an optimizer that calls a closure.

    Every evaluation begins from `start`. The first one is judged, and only what its forward writes is kept.
    """
    training = engine.training
    (optimizer,) = training.optimizers
    params = training.parameters()
    inputs = list(tensors_in(micro_batches))
    if set(map(id, leaves_behind(inputs))) & set(map(id, params)):
        raise ValueError(
            "An input was computed from weights that this optimizer moves between its evaluations. Compute it "
            "inside loss_fn."
        )
    weights = Weights(params, on_host=False)
    # Our solvers keep their large matrices valid whatever happens, so those need no copy.
    states: list[Table] = [] if isinstance(optimizer, Solver) else [optimizer.state]
    before = Snapshot(start.forward, weights, Tables(lambda: states, params, on_host=False, shares_lists=True))
    first: _FirstEvaluation | None = None

    def rewound() -> MicroBatches:
        start.restore()
        return with_fresh_containers(replay.micro_batches)

    def closure() -> Tensor:
        nonlocal first
        batch_versions = versions(inputs)  # The optimizer itself moves a trained tensor that is passed in.
        try:
            # The first gets the caller's own containers, in which a loss_fn may leave results.
            produced = produce(micro_batches if first is None else rewound())
            if squares is not None:
                squares.clear_removable_nans()
            verdict = engine.judge(produced) if first is None else None
            statistics = engine.measure(produced) if verdict is None else verdict.statistics
        except Exception as error:  # It has reached all ranks.
            if first is not None and _marks_a_bad_trial(error, optimizer):
                return torch.tensor(math.inf)
            raise
        if versions(inputs) != batch_versions:
            raise ValueError(
                "The model or loss_fn wrote to a tensor of the batch, which this optimizer evaluates many times. "
                "Clone the tensor first, or turn off inplace=True in the first layer."
            )
        if verdict is not None:
            first = _FirstEvaluation(verdict, start.of_now(RandomStreams.now(training.device())))
            if verdict.record.skipped:
                raise _Skip
        if statistics.divisor is not None:
            statistics.grads.scale_(statistics.grads.assess(None, math.inf, statistics.divisor))
        return statistics.loss.clone()

    try:
        with contextlib.suppress(_Skip):
            if squares is None:
                optimizer.step(closure)  # type: ignore[arg-type]
            if first is None:
                closure()
            if squares is not None:
                with squares.bypassing_ddp():
                    optimizer.step(squares.closure(rewound))
        assert first is not None
        first.snapshot.restore()
        record = first.verdict.record
        if not record.skipped and _have_turned_non_finite(weights):
            record = record._replace(overflow=True, skipped=True, bad_update=True)
        if record.skipped:
            _undo(before)
        elif isinstance(optimizer, Solver):
            record = record._replace(solver=optimizer.result)
        report = engine.conclude(first.verdict._replace(record=record))
    except BaseException:
        if training.step.is_open:
            _undo(before)
        raise
    engine.end_step()
    return report


@uninterrupted
def _undo(before: Snapshot) -> None:
    before.restore()
