"""Runs each micro-batch's forward, loss and backward as one graph, or else as it would have run."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import surestep._torch.compiler as compiler
from surestep._torch.gradient_inputs import GradientInputs, assignments_as_calls
from surestep.loss.form import Form
from surestep.loss.form_of_graph import fill_from_graph
from surestep.loss.reading import LossResult
from surestep.loss.stated import Loss
from surestep.loss.weighting import share_of_a_part
from surestep.loss.weights import as_tensor
from surestep.steps.compiling import traced
from surestep.steps.compiling.backend import Backend
from surestep.steps.compiling.computed import Computed
from surestep.steps.compiling.graph import Graph, Unchecked
from surestep.steps.compiling.notices import MOST_GRAPHS, MustRunEagerly, Notices
from surestep.steps.compiling.part import Part
from surestep.steps.compiling.trial import Trial

_FAILED = "The compiled step failed on this batch, as it does for an index out of range. compile=False shows the cause."


def _stop_requiring_gradients(inputs: Sequence[Tensor]) -> None:
    for tensor in inputs:
        tensor.requires_grad_(False)


class WholeGraphs:
    """A new graph's first micro-batch also runs eagerly. That checks it, and shows the loss's form to the checks."""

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

    def run(self, part: Part, read: Callable[[Any], LossResult]) -> tuple[LossResult, Computed | None]:
        """Without a `Computed`, the loss has its autograd graph, and backward is still to run."""
        if self._is_off:
            return read(self._eagerly(part)), None
        scale, whole, share = self._weights(part)
        switched = self._switch_on(part)
        try:
            result = self._cached(self._loss_fn, self._model, *part.batch, scale, whole)
        except traced.NoGraph:
            known = self._learned()
            found = self._new_graph(part, scale, whole)
            if self._learned() != known and not isinstance(found, Unchecked):
                _stop_requiring_gradients(switched)
                return self.run(part, read)
        except Unchecked as unchecked:
            found = unchecked
        except Exception as error:
            _stop_requiring_gradients(switched)
            raise MustRunEagerly(_FAILED) from error
        else:
            return self._collected(result, read, share)
        if isinstance(found, Unchecked):
            return self._checked(found.graph, found.inputs, part, read)
        _stop_requiring_gradients(switched)
        loss = read(self._eagerly(part))  # The loss function's own error comes first, and stops nothing.
        if found is not None:
            self._is_finished = True  # The graphs so far stay in use.
            self._notices.stopped(*compiler.what_stopped(found))
        return loss, None

    def _weights(self, part: Part) -> tuple[Tensor | None, traced.Whole | None, float]:
        if part.term_counts is None:
            return part.scale, None, 1.0
        share = 1.0 if part.term_counts else share_of_a_part(part.scale, len(part.all_rows))
        wide = functools.partial(as_tensor, device=part.device)
        counts = {name: wide(count).clone() for name, count in sorted(part.term_counts.items())}
        whole = traced.Whole(counts, wide(float(part.rows)), wide(float(self._ranks)))
        return None if part.scale is None else part.scale * share, whole, share

    def _eagerly(self, part: Part) -> Any:
        return traced.forward(self._loss_fn, self._model, *part.batch)

    def _collected(self, result: Any, read: Callable[[Any], LossResult], share: float) -> tuple[LossResult, Computed]:
        box = self._backend.box
        assert box.latest is not None
        graph, leaves, results = box.latest
        box.latest = None
        if graph.counts_labels and (counts := results[1]) is not None:
            result["loss"] = Loss(mean=result["loss"], count=counts[0])
        loss = read(result)
        return loss, Computed(graph, leaves, results, loss, share)

    def _switch_on(self, part: Part) -> list[Tensor]:
        args, kwargs = part.batch
        return self._inputs.switch_on(loss_fn=self._loss_fn, model=self._model, args=args, kwargs=kwargs)

    def _learned(self) -> int:
        """How many inputs the traces so far have shown to need special care."""
        return len(self._backend.varying) + len(self._inputs.sources)

    def _new_graph(self, part: Part, scale: Tensor | None, whole: traced.Whole | None) -> Exception | None:
        """Return `Unchecked`, or what stopped the compiler, or None if compiling is switched off."""
        if self._is_finished:
            return None
        self._backend.device = part.device
        arguments = (self._loss_fn, self._model, *part.batch, scale, whole)
        try:
            with (
                compiler.compiling(whole=True, limit=MOST_GRAPHS + 1),
                compiler.as_inputs(self._backend.varying),
                assignments_as_calls(),
                self._inputs.searching_if_stopped(arguments),
            ):
                self._compiling(*arguments)
        except traced.NoGraph:
            return None
        except Exception as error:
            return error
        raise AssertionError("A new graph ran unchecked.")

    def _checked(
        self, graph: Graph, inputs: Sequence[Any], part: Part, read: Callable[[Any], LossResult]
    ) -> tuple[LossResult, Computed | None]:
        trial: Trial | Exception
        try:
            trial = graph.trial(inputs, part.device)
        except Exception as error:
            trial = error
        with torch.compiler.set_stance("force_eager"):
            result = self._eagerly(part)
            loss = read(result)
        if isinstance(trial, Exception):
            self.switch_off(trial)
            return loss, None
        scale, whole, share = self._weights(part)
        leaves = graph.leaves(inputs)
        with compiler.without_hooks(leaves):
            expected = traced.differentiate(*traced.arguments(result, scale, whole), leaves)
        difference = trial.disagreement(expected, inputs)
        if difference:
            self._notices.disagreed(difference)
            self._is_off = True
        if difference != 0:
            return loss, None
        graph.forms = [Form(max(part.rows, 1), sum(part.all_rows)) for _ in loss.terms]
        for form, term in zip(graph.forms, loss.terms.values(), strict=True):
            fill_from_graph(form, term.value, thorough=True)
            graph.counts_labels = term.source == "labels" and not term.is_sum
        # The graph's numbers count from its first use, so that a resumed run repeats the original's bits.
        trial.apply_writes()
        for term, value in zip(loss.terms.values(), trial.results[:: traced.PER_TERM], strict=False):
            if value is not None:
                term.value.data.copy_(value.reshape(()))
        return loss, Computed(graph, leaves, trial.results, loss, share)
