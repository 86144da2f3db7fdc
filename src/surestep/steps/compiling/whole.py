"""Runs each micro-batch's forward, loss and backward as one graph, or else as it would have run."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import surestep._torch.compiler as compiler
from surestep._torch.gradient_inputs import GradientInputs, assignments_as_calls
from surestep.calculus.derivatives import in_one_graph
from surestep.loss.form import form_of
from surestep.loss.reading import LossResult
from surestep.loss.stated import Loss
from surestep.loss.weighting import micro_batch_share
from surestep.loss.weights import as_tensor
from surestep.steps.compiling import traced
from surestep.steps.compiling.backend import Backend
from surestep.steps.compiling.computed import ComputedGradients
from surestep.steps.compiling.graph import Graph, UncheckedGraph
from surestep.steps.compiling.graph_call import GraphCall
from surestep.steps.compiling.notices import MOST_GRAPHS, MustRunEagerly, Notices
from surestep.steps.compiling.trial import Trial

_FAILED = "The compiled step failed on this batch, as it does for an index out of range. compile=False shows the cause."


def _stop_requiring_gradients(inputs: Sequence[Tensor]) -> None:
    for tensor in inputs:
        tensor.requires_grad_(False)


class WholeGraphs:
    """Compiles and runs the graphs that each hold a forward, a loss and a backward.

    A new graph's first micro-batch also runs eagerly. That checks it, and shows the loss's form to the checks.
    """

    def __init__(
        self, model: nn.Module, loss_fn: Callable[..., Any] | None, notices: Notices, ranks: int, cuda_graphs: bool
    ) -> None:
        self._model = model
        self._loss_fn = loss_fn
        self._notices = notices
        self._ranks = ranks
        backend = Backend(notices, cuda_graphs)
        self._backend = backend
        self._cached = compiler.from_cache(backend.function)
        self._compiling = torch.compile(backend.function, backend=backend, fullgraph=True)
        self._inputs = GradientInputs(backend.function)
        self._is_finished = False  # No more graphs are compiled.
        self._is_off = False  # No graph is used.

    def switch_off(self, error: BaseException) -> None:
        self._notices.stopped(*compiler.what_stopped(error))
        self._is_off = True

    def run(self, call: GraphCall, read: Callable[[Any], LossResult]) -> tuple[LossResult, ComputedGradients | None]:
        """Return a micro-batch's loss and its gradients.

        If the gradients are None, it ran eagerly: the loss has its autograd graph, and backward is still to run.
        """
        if self._is_off:
            return read(self._eagerly(call)), None
        scale, batch_totals, share = self._weights(call)
        args, kwargs = call.batch
        switched = self._inputs.switch_on(loss_fn=self._loss_fn, model=self._model, args=args, kwargs=kwargs)
        try:
            result = self._cached(self._loss_fn, self._model, args, kwargs, scale, batch_totals)
        except traced.NoGraph:
            known = self._special_input_count()
            found = self._new_graph(call, scale, batch_totals)
            if self._special_input_count() != known and not isinstance(found, UncheckedGraph):
                _stop_requiring_gradients(switched)
                return self.run(call, read)
        except UncheckedGraph as unchecked:
            found = unchecked
        except Exception as error:
            _stop_requiring_gradients(switched)
            raise MustRunEagerly(_FAILED) from error
        else:
            return self._collected(result, read, share)
        if isinstance(found, UncheckedGraph):
            return self._checked(found.graph, found.inputs, call, read)
        _stop_requiring_gradients(switched)
        loss = read(self._eagerly(call))  # The loss function's own error comes first, and stops nothing.
        if found is not None:
            self._is_finished = True  # The graphs so far stay in use.
            self._notices.stopped(*compiler.what_stopped(found))
        return loss, None

    def _weights(self, call: GraphCall) -> tuple[Tensor | None, traced.BatchTotals | None, float]:
        """Return the graph's loss scale, its totals, and the share by which that scale was multiplied."""
        if call.term_counts is None:
            return call.scale, None, 1.0
        share = 1.0 if call.term_counts else micro_batch_share(call.scale, call.micro_batch_count)
        wide = functools.partial(as_tensor, device=call.device)
        counts = {name: wide(count).clone() for name, count in sorted(call.term_counts.items())}
        batch_totals = traced.BatchTotals(counts, wide(float(call.rows)), wide(float(self._ranks)))
        return None if call.scale is None else call.scale * share, batch_totals, share

    def _eagerly(self, call: GraphCall) -> Any:
        return traced.forward(self._loss_fn, self._model, *call.batch)

    def _collected(
        self, result: Any, read: Callable[[Any], LossResult], share: float
    ) -> tuple[LossResult, ComputedGradients]:
        """Return the loss, and the gradients that the graph has just left in the slot."""
        slot = self._backend.slot
        assert slot.latest is not None
        graph, gradients, results = slot.latest
        slot.latest = None
        if graph.counts_labels and (counts := results[1]) is not None:
            result["loss"] = Loss(mean=result["loss"], count=counts[0])
        loss = read(result)
        return loss, ComputedGradients(graph, gradients, results, loss, share)

    def _special_input_count(self) -> int:
        """How many inputs the traces so far have shown to need special care."""
        return len(self._backend.varying) + len(self._inputs.sources)

    def _new_graph(
        self, call: GraphCall, scale: Tensor | None, batch_totals: traced.BatchTotals | None
    ) -> Exception | None:
        """Return `UncheckedGraph`, or what stopped the compiler, or None if compiling is switched off."""
        if self._is_finished:
            return None
        self._backend.device = call.device
        arguments = (self._loss_fn, self._model, *call.batch, scale, batch_totals)
        try:
            with (
                compiler.compiling(whole=True, limit=MOST_GRAPHS + 1),
                compiler.as_inputs(self._backend.varying),
                assignments_as_calls(),
                in_one_graph(),
                self._inputs.searching_if_stopped(arguments),
            ):
                self._compiling(*arguments)
        except traced.NoGraph:
            return None
        except Exception as error:
            return error
        raise AssertionError("A new graph ran unchecked.")

    def _checked(
        self, graph: Graph, inputs: Sequence[Any], call: GraphCall, read: Callable[[Any], LossResult]
    ) -> tuple[LossResult, ComputedGradients | None]:
        """Run a new graph and the eager loss on one micro-batch, and accept the graph if they agree."""
        trial: Trial | Exception
        try:
            trial = graph.trial(inputs, call.device)
        except Exception as error:
            trial = error
        with torch.compiler.set_stance("force_eager"):
            result = self._eagerly(call)
            loss = read(result)
        if isinstance(trial, Exception):
            self.switch_off(trial)
            return loss, None
        scale, batch_totals, share = self._weights(call)
        leaves = graph.leaves(inputs)
        with compiler.without_hooks(leaves):
            expected = traced.differentiate(*traced.arguments(result, scale, batch_totals), leaves)
        difference = trial.disagreement(expected, inputs)
        if difference:
            self._notices.disagreed(difference)
            self._is_off = True
        if difference != 0:
            return loss, None
        graph.forms = [form_of(term.value, call.rows) for term in loss.terms.values()]
        for term in loss.terms.values():
            graph.counts_labels = term.source == "labels" and not term.is_sum
        # The graph's numbers count from its first use, so that a resumed run repeats the original's bits.
        trial.apply_writes()
        for term, value in zip(loss.terms.values(), trial.results[:: traced.PER_TERM], strict=False):
            if value is not None:
                term.value.data.copy_(value.reshape(()))
        return loss, ComputedGradients(graph, graph.gradients(inputs, trial.results), trial.results, loss, share)
