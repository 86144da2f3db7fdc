"""Exact means of a pipeline's loss and metrics, by schedules that only run forward."""

import functools
from collections.abc import Callable, Iterator

import torch

from surestep.engine.state import TrainingState
from surestep.loss.batches import FILLER, Batch, MicroBatches
from surestep.loss.reading import LossResult
from surestep.steps.evaluation_means import EvaluationMeans
from surestep.steps.pipeline.passes import StageError
from surestep.steps.pipeline.runner import Runner

_UNEVEN = "This rank has {} batches to evaluate than its pipeline's first. Give all ranks of a pipeline the same."


def _in_lockstep(
    batches: Iterator[tuple[MicroBatches, bool]], runner: Runner, stage_error: StageError
) -> Iterator[tuple[MicroBatches, bool]]:
    """Yield each batch, and whether it counts. Replicas plan together, so one that has run out repeats its last."""
    planner = runner.planner
    last = None
    while True:
        try:
            micro_batches, has_weight = next(batches, (None, False))
        except Exception as error:
            micro_batches = None
            has_weight = False
            stage_error.note(error)
        first_has_more, *_ = planner.announcer.announce((micro_batches is not None, 0, 0))
        if first_has_more != (micro_batches is not None):
            stage_error.note(ValueError(_UNEVEN.format("fewer" if first_has_more else "more")), 2**30)
        last = micro_batches or last
        any_has_more = planner.host.largest(micro_batches is not None)
        planner.announcer.finish()
        if any_has_more and last is None:
            stage_error.note(ValueError("Every rank needs at least one batch to evaluate. Give each its share."), 2**30)
        runner.raise_on_all(stage_error)
        if not any_has_more or last is None:
            return
        yield last, has_weight


def evaluate(
    training: TrainingState,
    runner: Runner,
    precision: torch.dtype | None,
    batches: Iterator[tuple[MicroBatches, bool]],
    grad: bool,
) -> dict[str, float]:
    """Return the means of the loss and the metrics over all replicas, and over those batches that have weight."""
    training.strategy.shards.reshard()
    means = EvaluationMeans(training, grad, runner.where)
    stage_error = runner.stage_error(is_distributed=False)

    def record_loss(all_rows: list[int], forward: Callable[[], LossResult], batch: Batch, index: int) -> None:
        means.expect(False, batch, all_rows[index])
        means.add(forward, batch, all_rows[index])

    with means.evaluating():
        for micro_batches, has_weight in _in_lockstep(batches, runner, stage_error):
            if (plan := runner.plan(micro_batches, precision, stage_error)) is None:
                runner.raise_on_all(stage_error)
            else:
                rows = [rows if has_weight else FILLER for rows in plan.rows]
                runner.run(micro_batches, plan, precision, stage_error, functools.partial(record_loss, rows))
                training.strategy.shards.reset()
    return means.over_all_ranks()
