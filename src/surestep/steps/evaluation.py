"""Exact means of a loss and its metrics over batches and ranks, without a change to anything."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from surestep._torch.modules import all_modules, own_parameters
from surestep.distributed.named_sums import NamedSums
from surestep.engine.state import TrainingState
from surestep.loss.batches import FILLER, Batch, MicroBatches, doubt_about_rows, is_empty, with_fresh_containers
from surestep.loss.counting import LossCounter
from surestep.loss.form_without_graph import Reductions
from surestep.loss.metrics import WIDTH, MetricAccumulator
from surestep.loss.metrics import means as means_of
from surestep.loss.reading import LossResult
from surestep.loss.weights import as_tensor
from surestep.snapshot.training import in_evaluation_mode
from surestep.steps.lockstep import Lockstep
from surestep.steps.padding import Padding


class EvaluationMeans:
    """Adds up the loss and the metrics of any number of micro-batches."""

    def __init__(self, training: TrainingState, grad: bool, where: str) -> None:
        data_ranks = training.strategy.data_ranks
        copies = training.ranks.size // training.strategy.layout.stages // data_ranks  # Ranks that see the same rows.
        self._training = training
        self._grad = grad
        self._device = training.device()
        self.counter = LossCounter(training.findings, where, on_ranks=data_ranks > 1)
        self._losses = MetricAccumulator(self._device, copies)
        self._metrics = MetricAccumulator(self._device, copies)
        self._needs_form = not grad
        self._weight_shapes = {param.shape for param in own_parameters(all_modules(training.modules))}

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Switch to evaluation mode, and restore all state afterwards."""
        with in_evaluation_mode(self._training.modules), self._training.sandbox(), torch.set_grad_enabled(self._grad):
            yield

    def add(self, forward: Callable[[], LossResult], batch: Batch, rows: int) -> None:
        grad = self._grad
        device = self._device
        reductions = Reductions(self._weight_shapes)
        with _watched(reductions) if self._needs_form else contextlib.nullcontext(), _hinting_at_grad(grad):
            result = forward()
        counts = self.counter.counts(result.terms, batch, rows, device, None if grad else reductions.fill)
        self._losses.add(result.terms, counts)
        self._metrics.add(result.metrics, self.counter.metric_counts(result, counts, batch, rows, device))
        self._needs_form = not grad and any(term.source in ("", "pair") for term in result.terms.values())

    def over_all_ranks(self) -> dict[str, float]:
        training = self._training
        like = as_tensor(0.0, self._device)
        terms, others = (
            means_of(NamedSums(training.ranks, WIDTH).total(each.rows, like)) for each in (self._losses, self._metrics)
        )
        if not terms:
            raise ValueError("evaluate got no batch with rows. If you passed a generator, it was used up.")
        training.findings.answer_now()
        training.findings.tell()
        return {"loss": float(sum(terms.values())), **{name: float(value) for name, value in others.items()}}


def evaluate(
    training: TrainingState,
    forward: Callable[[Batch], LossResult],
    batches: Iterable[Any],
    split: Callable[[Any], MicroBatches],
    grad: bool,
    where: str,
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
    means = EvaluationMeans(training, grad, where)
    if not _add_all(training, means, forward, padding, split, Lockstep(strategy, needs_watching)):
        padding.keep_for_collectives()
        means = EvaluationMeans(training, grad, where)
        _add_all(training, means, forward, padding, split, Lockstep(strategy, False))
    return means.over_all_ranks()


def _add_all(
    training: TrainingState,
    means: EvaluationMeans,
    forward: Callable[[Batch], LossResult],
    padding: Padding,
    split: Callable[[Any], MicroBatches],
    lockstep: Lockstep,
) -> bool:
    """Return whether `lockstep` went through to the end."""
    training.strategy.shards.reshard()
    batches = padding.batches()
    first_two: MicroBatches = []

    def own_micro_batches() -> Iterator[tuple[Batch, int]]:
        used = (
            (batch, rows if has_weight else FILLER)
            for item, has_weight in batches
            for batch, rows in split(item)
            if training.strategy.gathers_shards or not is_empty(batch, rows)
        )
        first_two.extend(itertools.islice(used, 2))
        means.counter.begin_step([0] * len(first_two), None)  # A single batch is exact, whatever its loss.
        yield from itertools.chain(first_two, used)

    def add(batch: Batch, rows: int) -> None:
        means.counter.doubt = functools.partial(doubt_about_rows, [first_two[0], (batch, rows)])
        means.add(functools.partial(forward, with_fresh_containers([(batch, rows)])[0][0]), batch, rows)

    with means.evaluating(), training.strategy.evaluating(), contextlib.closing(batches):
        lockstep.run(own_micro_batches(), add)
    return not lockstep.has_stopped


@contextlib.contextmanager
def _watched(reductions: Reductions) -> Iterator[None]:
    """Record the reductions that run, which needs eager execution."""
    with torch.compiler.set_stance("force_eager"), reductions:
        yield


@contextlib.contextmanager
def _hinting_at_grad(grad: bool) -> Iterator[None]:
    """Turn autograd's error about a missing graph into advice to pass `grad=True`."""
    try:
        yield
    except RuntimeError as error:
        if grad or "require grad" not in str(error):
            raise
        raise RuntimeError("The loss differentiates the model. Call evaluate(batches, grad=True).") from error
