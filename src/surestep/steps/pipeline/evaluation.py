"""Exact means of a pipeline's loss and metrics, by schedules that only run forward."""

import functools
from collections.abc import Callable, Iterator

import torch

from surestep.engine.state import TrainingState
from surestep.loss.batches import FILLER, Batch, Parts, doubt_about_rows
from surestep.loss.reading import LossResult
from surestep.steps.evaluation import Means
from surestep.steps.pipeline.passes import StageError
from surestep.steps.pipeline.runner import Runner

_UNEVEN = "This rank has {} batches to evaluate than its pipeline's first. Give all ranks of a pipeline the same."


def _in_lockstep(batches: Iterator[Parts], runner: Runner, stage_error: StageError) -> Iterator[tuple[Parts, bool]]:
    """Yield each batch, and whether it counts. Replicas plan together, so one that has run out repeats its last."""
    planner = runner.planner
    last = None
    while True:
        try:
            parts = next(batches, None)
        except Exception as error:
            parts = None
            stage_error.note(error)
        first_has_more, *_ = planner.announcer.announce((parts is not None, 0, 0))
        if first_has_more != (parts is not None):
            stage_error.note(ValueError(_UNEVEN.format("fewer" if first_has_more else "more")), 2**30)
        last = parts or last
        any_has_more = planner.host.largest(parts is not None)
        planner.announcer.finish()
        if any_has_more and last is None:
            stage_error.note(ValueError("Every rank needs at least one batch to evaluate. Give each its share."), 2**30)
        runner.raise_on_all(stage_error)
        if not any_has_more or last is None:
            return
        yield last, parts is not None


def evaluate(
    training: TrainingState, runner: Runner, precision: torch.dtype | None, batches: Iterator[Parts], grad: bool
) -> dict[str, float]:
    training.strategy.shards.reshard()
    means = Means(training, grad, runner.where)
    stage_error = runner.stage_error(is_shared=False)
    first_part = list[tuple[Batch, int]]()
    means.counter.begin_step([0, 0], None)

    def book(all_rows: list[int], forward: Callable[[], LossResult], batch: Batch, part: int) -> None:
        first_part[:] = first_part or [(batch, all_rows[part])]
        means.counter.doubt = functools.partial(doubt_about_rows, [*first_part, (batch, all_rows[part])])
        means.add(forward, batch, all_rows[part])

    with means.evaluating():
        for parts, counts in _in_lockstep(batches, runner, stage_error):
            if (plan := runner.plan(parts, precision, stage_error)) is None:
                runner.raise_on_all(stage_error)
            else:
                rows = [rows if counts else FILLER for rows in plan.rows]
                runner.run(parts, plan, precision, stage_error, functools.partial(book, rows))
                training.strategy.shards.reset()
    return means.over_all_ranks()
