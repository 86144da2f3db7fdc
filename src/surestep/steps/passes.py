"""Forward and backward over one batch's micro-batches, for `TrainStep`."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from surestep._torch.autograd import has_history, next_node_number
from surestep.diagnose.replay import Pass
from surestep.engine.state import TrainingState, clear_gradients
from surestep.loss.batches import Batch, MicroBatches, doubt_about_rows, is_empty, unmarked, with_fresh_containers
from surestep.loss.counting import LossCounter
from surestep.loss.metrics import MetricAccumulator, TermCounts
from surestep.loss.reading import Call, LossResult, read_result
from surestep.loss.weighting import BatchLoss, backward_alone, wide_copy
from surestep.loss.weights import Weight
from surestep.plugins.checks.runner import Checks
from surestep.runtime.errors import is_out_of_memory
from surestep.runtime.text import place_of
from surestep.runtime.trees import tensors_in
from surestep.runtime.wrappers import unwrapped
from surestep.steps.accumulation import Accumulation
from surestep.steps.base import autocast
from surestep.steps.compiling.graph_call import GraphCall
from surestep.steps.compiling.notices import MustRunEagerly, Notices

if TYPE_CHECKING:
    from surestep.steps.compiling.computed import ComputedGradients
    from surestep.steps.compiling.pieces import Pieces
    from surestep.steps.compiling.whole import WholeGraphs

_Used = Mapping[int, tuple[Batch, int]]


class _HasTerms(Exception):
    """Leaves a step's first micro-batch before its backward, since the terms must be counted first."""


class _Forwarded(NamedTuple):
    """A micro-batch after its forward. A compiled one has `computed` its gradients too."""

    first_node: int
    result: LossResult
    computed: "ComputedGradients | None" = None


def _from_here(run: Pass) -> Pass:
    """Return a pass that restarts from the modules' present state, with the buffers that DDP has broadcast."""
    return run._replace(start=run.start.with_modules_as_now())


class Passes:
    """Runs the loss function and backward over a step's micro-batches, eagerly or compiled."""

    def __init__(
        self, model: nn.Module, loss_fn: Callable[..., Any] | None, training: TrainingState, checks: Checks
    ) -> None:
        self._model = model
        self._inner = unwrapped(model)
        self._loss_fn = loss_fn
        self._training = training
        strategy = training.strategy
        self._strategy = strategy
        self._checks = checks
        self._term_counts = TermCounts(strategy)
        self.where = place_of(loss_fn or self._inner.forward)
        self._counter = LossCounter(training.findings, self.where, on_ranks=strategy.data_ranks > 1)
        self._has_terms = False
        self._on_ranks = strategy.ranks.group is not None
        self._runs_alone = not (self._on_ranks or strategy.is_sharded or training.by_closure)
        self._graphs: WholeGraphs | None = None
        self._pieces: Pieces | None = None

    def compile(self, *, cuda_graphs: bool) -> None:
        """Compile each micro-batch as one graph if possible, or else only the model."""
        from surestep._torch.compiler import traces_autograd
        from surestep.steps.compiling import pieces, whole

        self._checks.forgo_tracing()
        notices = Notices(self._training.findings, self.where, is_first_rank=self._training.ranks.rank == 0)
        if traces_autograd() and self._strategy.can_be_bypassed():
            self._graphs = whole.WholeGraphs(
                self._model, self._loss_fn, notices, self._strategy.data_ranks, cuda_graphs
            )
        else:
            self._pieces = pieces.Pieces(self._model, notices, self._training.device())

    @property
    def compiles(self) -> bool:
        return (self._graphs or self._pieces) is not None

    @functools.cached_property
    def signature(self) -> inspect.Signature | None:
        """The signature that a batch's arguments bind to, if it can be found."""
        try:
            return inspect.signature(
                self._inner.forward if self._loss_fn is None else functools.partial(self._loss_fn, None)
            )
        except (TypeError, ValueError):
            return None

    def forward(self, batch: Batch, device: torch.device, precision: torch.dtype | None) -> LossResult:
        args, kwargs = batch = unmarked(batch)
        with autocast(device, precision):
            result = (
                self._model(*args, **kwargs) if self._loss_fn is None else self._loss_fn(self._model, *args, **kwargs)
            )
        return self._read(batch, device, result)

    def only_forward(
        self, batch: Batch, precision: torch.dtype | None, modes: Sequence[contextlib.AbstractContextManager[Any]]
    ) -> LossResult:
        """Run a forward outside a step, on all ranks together, and under these modes."""
        strategy = self._strategy
        results = []

        def forward() -> None:
            if strategy.ranks.size > 1:
                strategy.begin_pass((), object())
            with strategy.without_backward(), contextlib.ExitStack() as stack:
                for mode in modes:
                    stack.enter_context(mode)
                results.append(self.forward(batch, self._training.device(), precision))
            strategy.trace.end()

        strategy.run_together(forward)
        return results[0]

    def _read(self, batch: Batch, device: torch.device, result: Any) -> LossResult:
        return read_result(result, device, self._training.findings, Call(batch, self._inner, self.signature))

    def _is_compiled(self, run: Pass) -> bool:
        return self._graphs is not None and run.may_compile

    def _forward_micro_batch(
        self, run: Pass, used: _Used, index: int, term_counts: Mapping[str, Weight] | None, device: torch.device
    ) -> _Forwarded:
        batch, rows = used[index]
        first_node = next_node_number()
        if self._graphs is None or not run.may_compile:
            result = self.forward(batch, device, run.precision)
            if run.check_loss is not None:
                run.check_loss([term.value for term in result.terms.values()])
            return _Forwarded(first_node, result)
        batch = unmarked(batch)
        counts = (term_counts or {}) if len(used) > 1 or self._on_ranks else None
        call = GraphCall(batch, rows, len(used), counts, run.scale, device)
        with autocast(device, run.precision):
            return _Forwarded(first_node, *self._graphs.run(call, functools.partial(self._read, batch, device)))

    def begin_pass(self, run: Pass, micro_batch_count: int) -> None:
        """Tell the strategy which collectives to expect.

        Under DDP, ranks may differ in their micro-batches. FSDP2 gathers shards for each, and again to count terms.
        """
        kind: object = (micro_batch_count, self._has_terms) if self._strategy.gathers_shards else None
        if run.before_micro_batch is not None:  # An audit's passes are all unlike.
            kind = object()
        self._strategy.begin_pass(run.params, kind if run.around is None else (kind, "in chunks"))

    def produce(self, run: Pass) -> BatchLoss:
        """Leave the scaled gradients, reduced over the ranks, in `.grad`."""
        if not run.is_distributed:
            return self._compiled_or_not(run)
        self.begin_pass(run, len(run.micro_batches))
        loss = self._compiled_or_not(run)
        self._strategy.trace.end()
        return loss

    def _compiled_or_not(self, run: Pass) -> BatchLoss:
        """Run the pass compiled if that is on, and repeat it eagerly if the compiled code cannot finish."""
        if run.around is not None:
            with run.around(run.micro_batches[0][0]) as check_loss:
                return self._produce(run._replace(may_compile=False, check_loss=check_loss))
        compiled = self._graphs or self._pieces
        if compiled is None or not run.may_compile:
            return self._produce(run)
        try:
            if self._pieces is not None:
                with self._pieces.in_use():
                    return self._produce(run)
            if not self._on_ranks:
                return self._produce(run)
            with self._strategy.bypassed():
                return self._produce(_from_here(run))
        except MustRunEagerly as stop:
            error = stop.__cause__ or stop
            if is_out_of_memory(error):
                raise error from None
            if self._on_ranks and self._graphs is not None:  # The other ranks have gone on.
                raise
        self._strategy.recover()
        clear_gradients(run.params)
        run.start.restore()
        loss = self._produce(run._replace(may_compile=False))
        compiled.switch_off(error)  # Only now, since a bad batch raises either way.
        return loss

    def _produce(self, run: Pass) -> BatchLoss:
        """Run all micro-batches, after a forward pass that only counts if the loss has named terms."""
        if (
            self._runs_alone
            and len(run.micro_batches) == 1
            and run.micro_batches[0][1]
            and run.before_micro_batch is None
        ):
            return self._produce_unsplit(run)
        # Ranks must meet in every micro-batch, but one process can leave out those that are empty.
        used = {
            index: micro_batch
            for index, micro_batch in enumerate(run.micro_batches)
            if self._on_ranks or not is_empty(*micro_batch)
        }
        self._strategy.prepare(run.params, len(used))
        if not self._counts_first(run, used):
            return self._accumulate(run, used, None)
        if not self._is_compiled(run) and self._strategy.broadcast_ahead():
            run = _from_here(run)
        spare = with_fresh_containers(list(used.values()))
        if not self._has_terms:
            with contextlib.suppress(_HasTerms):
                return self._accumulate(run, used, None)
            self._strategy.shards.reset()
            run.start.restore()
            used = dict(zip(used, with_fresh_containers(spare), strict=True))
        return self._accumulate(run, used, self._count_terms(run, dict(zip(used, spare, strict=True))))

    def _counts_first(self, run: Pass, used: _Used) -> bool:
        """Whether named terms would need a pass that only counts. A graph has no room for a collective."""
        return len(used) > 1 or (self._on_ranks and self._is_compiled(run))

    def _produce_unsplit(self, run: Pass) -> BatchLoss:
        """The fast path for one micro-batch on one process.

        A bare mean then needs no counting, which would cost a small step 4%.
        """
        used = {0: run.micro_batches[0]}
        device = self._training.device()
        forwarded = self._forward_micro_batch(run, used, 0, None, device)
        _, result, computed = forwarded
        loss = result.terms.get("")
        if loss is None or loss.source or loss.count is not None or result.metrics or self._checks.is_inspecting:
            return self._accumulate(run, used, None, forwarded)
        if computed is None:
            return BatchLoss(backward_alone(loss, run.scale, False, device), float(used[0][1]))
        computed.add_to_leaves(1.0, False)
        return BatchLoss(wide_copy(loss.value, device), float(used[0][1]))

    def _begin_counting(self, run: Pass, micro_batches: MicroBatches) -> None:
        is_alone = len(micro_batches) < 2 and self._strategy.ranks.size == 1
        doubt = None if is_alone else functools.partial(doubt_about_rows, micro_batches)
        self._counter.begin_step(len(micro_batches), doubt, thorough=self._checks.is_inspecting, audited=run.audited)

    def _count_terms(self, run: Pass, used: _Used) -> Mapping[str, Weight] | None:
        """Run all micro-batches forward only to count. Return None if the loss has no named terms after all."""
        device = self._training.device()
        metrics = MetricAccumulator(device)
        self._begin_counting(run, list(used.values()))
        with self._strategy.without_backward():
            for index, (batch, rows) in used.items():
                if run.before_micro_batch is not None:
                    run.before_micro_batch(index)
                _, result, computed = self._forward_micro_batch(run, used, index, None, device)
                self._has_terms = result.is_named
                if not result.is_named:
                    break
                counts = self._counter.counts(result.terms, batch, rows, device, computed and computed.form_of)
                metrics.add(result.terms, counts)
                del result, computed  # The graph goes with them.
        run.start.restore()
        return self._term_counts.of(metrics, device) if self._has_terms else None

    def _accumulate(
        self, run: Pass, used: _Used, term_counts: Mapping[str, Weight] | None, forwarded: _Forwarded | None = None
    ) -> BatchLoss:
        """Run forward and backward on each micro-batch. `forwarded` is a lone one whose forward has run."""
        strategy = self._strategy
        counter = self._counter
        device = self._training.device()
        keep_graph = (len(used) > 1 or self._training.by_closure or run.may_repeat) and any(
            map(has_history, tensors_in(run.micro_batches))
        )
        accumulation = Accumulation([rows for _, rows in used.values()], run, strategy, counter, device, keep_graph)
        accumulation.term_counts = term_counts
        metrics = MetricAccumulator(device, strategy.ranks.size // strategy.data_ranks)
        self._begin_counting(run, list(used.values()))
        for position, (index, (batch, rows)) in enumerate(used.items(), start=1):
            if run.before_micro_batch is not None:
                run.before_micro_batch(index)
            with strategy.accumulating(position == len(used)):
                first_node, result, computed = forwarded or self._forward_micro_batch(
                    run, used, index, term_counts, device
                )
                counts = counter.counts(result.terms, batch, rows, device, computed and computed.form_of)
                if result.metrics:
                    metrics.add(result.metrics, counter.metric_counts(result, counts, batch, rows, device))
                if result.is_named and term_counts is None and position == 1:
                    if self._counts_first(run, used):
                        raise _HasTerms
                    counted = MetricAccumulator(device)
                    counted.add(result.terms, counts)
                    accumulation.term_counts = self._term_counts.of(counted, device)
                if self._checks.is_inspecting:
                    self._checks.inspect_loss(result, self.where)
                accumulation.add(result.terms, counts, rows, first_node, computed, last=position == len(used))
                del result, computed  # A kept graph goes with them.
        accumulation.finish()
        if run.audited is not None and len(used) > 1:
            run.audited.is_learning = False
        return accumulation.total(metrics.rows)
