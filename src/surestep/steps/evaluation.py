"""Exact means of a loss and its metrics over batches and ranks, without a change to anything."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from surestep.engine.state import TrainingState
from surestep.loss.batches import Batch, is_empty, with_rows
from surestep.steps.evaluation_means import EvaluationMeans
from surestep.steps.lockstep import Job, Lockstep
from surestep.steps.padding import Padding
from surestep.steps.splitting.evaluation import EvaluationJobs


def evaluate(
    training: TrainingState,
    batches: Iterable[Any],
    as_batch: Callable[[Any], Batch],
    begin: Callable[[], EvaluationJobs],
) -> dict[str, float]:
    """Return the means of the loss and the metrics over these batches and all ranks."""
    strategy = training.strategy
    padding = Padding(batches, strategy.data_ranks > 1)
    # Collectives of the user's own need equal batches. Tensor parallelism's are among ranks with the same rows.
    needs_watching = padding.can_be_removed and strategy.data_ranks == strategy.ranks.size
    if needs_watching and padding.may_reach_first_batch:
        needs_watching = False
        if strategy.trace.has_untraced_collectives:
            padding.keep_for_collectives()
    means = _add_all(training, begin(), padding, as_batch, Lockstep(strategy, needs_watching))
    if means is None:
        padding.keep_for_collectives()
        means = _add_all(training, begin(), padding, as_batch, Lockstep(strategy, False))
    assert means is not None
    return means.over_all_ranks()


def _add_all(
    training: TrainingState,
    jobs: EvaluationJobs,
    padding: Padding,
    as_batch: Callable[[Any], Batch],
    lockstep: Lockstep,
) -> EvaluationMeans | None:
    """Return None if `lockstep` stopped before the end."""
    training.strategy.shards.reshard()
    items = padding.batches()

    def own_jobs() -> Iterator[Job]:
        batches = ((as_batch(item), has_weight) for item, has_weight in items)
        used = (each for each in batches if training.strategy.gathers_shards or not is_empty(*with_rows([each[0]])[0]))
        first_two = list(itertools.islice(used, 2))
        for batch, has_weight in itertools.chain(first_two, used):
            yield from jobs.of(batch, has_weight, len(first_two) == 1)

    with jobs.means.evaluating(), training.strategy.evaluating(), contextlib.closing(items):
        lockstep.run(own_jobs())
    return None if lockstep.has_stopped else jobs.means
