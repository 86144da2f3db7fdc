"""Adds up a loss and its metrics over the forwards of an evaluation."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping

import torch

from surestep.distributed.named_sums import NamedSums, Sums
from surestep.engine.state import TrainingState
from surestep.loss.batches import Batch, MicroBatches, doubt_about_rows
from surestep.loss.counting import LossCounter
from surestep.loss.metrics import WIDTH, MetricAccumulator
from surestep.loss.metrics import means as means_of
from surestep.loss.reading import LossResult
from surestep.loss.scalar_graph import ScalarGraph
from surestep.loss.weights import as_tensor
from surestep.snapshot.training import in_evaluation_mode

_Mode = contextlib.AbstractContextManager[object]
_NOTHING = contextlib.nullcontext()


class EvaluationMeans:
    """Adds up the loss and the metrics of any number of micro-batches."""

    def __init__(self, training: TrainingState, grad: bool, where: str, mode: _Mode | None = None) -> None:
        data_ranks = training.strategy.data_ranks
        copies = training.ranks.size // training.strategy.layout.stages // data_ranks  # Ranks that see the same rows.
        self._training = training
        self._grad = grad
        self._device = training.device()
        self.counter = LossCounter(training.findings, where, on_ranks=data_ranks > 1)
        self._losses = MetricAccumulator(self._device, copies)
        self._metrics = MetricAccumulator(self._device, copies)
        self._needs_form = not grad
        self._first: MicroBatches = []
        self._mode = mode

    def for_sample(self, mode: _Mode) -> "EvaluationMeans":
        """Return an empty one whose forwards run under this mode, and which tells nothing."""
        return EvaluationMeans(self._training, self._grad, self.counter.where, mode)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Switch to evaluation mode, and restore all state afterwards."""
        with in_evaluation_mode(self._training.modules), self._training.sandbox(), torch.set_grad_enabled(self._grad):
            yield

    def expect(self, is_only: bool, batch: Batch, rows: int) -> None:
        """Say which micro-batch comes next. If it is the only one, it is exact whatever its loss."""
        if not self._losses.rows:
            self.counter.begin_step(1 if is_only else 2, None)
            self._first = [(batch, rows)]
        self.counter.doubt = functools.partial(doubt_about_rows, [*self._first, (batch, rows)])

    def add(self, forward: Callable[[], LossResult], batch: Batch, rows: int) -> None:
        self.measure(forward, batch, rows)()

    def measure(self, forward: Callable[[], LossResult], batch: Batch, rows: int) -> Callable[[], None]:
        """Run a forward, and return the function that adds its result."""
        grad = self._grad
        device = self._device
        graph = ScalarGraph()
        with contextlib.ExitStack() as stack:
            if self._needs_form or self._mode is not None:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if self._mode is not None:
                stack.enter_context(self._training.findings.muted())
            with graph if self._needs_form else _NOTHING, self._mode or _NOTHING, _hinting_at_grad(grad):
                result = forward()
            counts = self.counter.counts(result.terms, batch, rows, device, None if grad else graph.form_of)
            metric_counts = self.counter.metric_counts(result, counts, batch, rows, device)
        self._needs_form = not grad and any(term.source in ("", "pair") for term in result.terms.values())

        def add() -> None:
            self._losses.add(result.terms, counts)
            self._metrics.add(result.metrics, metric_counts)

        return add

    def own_figures(self) -> dict[str, float]:
        return _figures(self._losses.rows, self._metrics.rows)

    def over_all_ranks(self) -> dict[str, float]:
        training = self._training
        like = as_tensor(0.0, self._device)
        terms, others = (
            NamedSums(training.ranks, WIDTH).total(each.rows, like) for each in (self._losses, self._metrics)
        )
        if not means_of(terms):
            raise ValueError("evaluate got no batch with rows. If you passed a generator, it was used up.")
        training.findings.answer_now()
        training.findings.tell()
        return _figures(terms, others)


def _figures(terms: Mapping[str, Sums], metrics: Mapping[str, Sums]) -> dict[str, float]:
    named = {name: float(value) for name, value in means_of(metrics).items()}
    return {"loss": float(sum(means_of(terms).values())), **named}


@contextlib.contextmanager
def _hinting_at_grad(grad: bool) -> Iterator[None]:
    """Turn autograd's error about a missing graph into advice to pass `grad=True`."""
    try:
        yield
    except RuntimeError as error:
        if grad or "require grad" not in str(error):
            raise
        raise RuntimeError("The loss differentiates the model. Call evaluate(batches, grad=True).") from error
