"""What a graph has computed for one micro-batch, which stands in for its autograd graph."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from surestep._torch.compiler import need_autograd
from surestep._torch.tensors import add_each_, multiply_each_
from surestep.loss.form import Form
from surestep.loss.reading import LossResult, LossTerm
from surestep.loss.weighting import NOT_TRAINABLE
from surestep.loss.weights import Weight, is_one, ratio
from surestep.steps.compiling.graph import Graph
from surestep.steps.compiling.traced import PER_TERM
from surestep.steps.compiling.trial import Results


class ComputedGradients(NamedTuple):
    """The gradients that a compiled graph returned for one micro-batch, not yet added to `.grad`.

    A lone loss's gradients are those of its mean, times the loss scale and `share`.
    """

    graph: Graph
    pairs: list[tuple[Tensor, Tensor]]  # Each leaf that got a gradient, with that gradient.
    results: Results
    loss: LossResult
    share: float

    def form_of(self, value: Tensor, rows: int) -> Form:
        """Return the form that a term had when the graph was checked, with this micro-batch's counts."""
        assert self.graph.forms is not None
        index = next(index for index, term in enumerate(self.loss.terms.values()) if term.value is value)
        checked = self.graph.forms[index]
        _, counts, targets = self.results[PER_TERM * index :][:PER_TERM]
        cross_entropies = []
        if checked.cross_entropies and counts is not None and targets is not None:
            cross_entropies = list(zip(counts, targets.shape[1:], strict=True))
        return dataclasses.replace(checked, cross_entropies=cross_entropies, hidden=checked.hidden and [])

    def backward(self, terms: Sequence[tuple[LossTerm, Weight, Weight]], keep_graph: bool) -> None:
        """Add the gradients to `.grad`, with the weight that an eager backward would give them."""
        loss, count, weight = terms[0]
        if loss.is_sum and loss.source == "labels":  # The graph took it for a mean.
            weight = ratio(weight, count)
        self.add_to_leaves(1.0 if self.loss.is_named else weight / self.share, keep_graph)

    def add_to_leaves(self, factor: Weight, keep_graph: bool) -> None:
        """Add `factor` times each gradient to its leaf, through autograd if that has hooks or a history."""
        pairs = self.pairs
        if not pairs:
            raise RuntimeError(NOT_TRAINABLE)
        if isinstance(factor, Tensor) or not factor:  # The mean of nothing is NaN, and must add nothing.
            moved = ((leaf, grad, torch.as_tensor(factor).to(grad.device)) for leaf, grad in pairs)
            pairs = [(leaf, torch.where(by == 0, 0, grad * by).to(grad.dtype)) for leaf, grad, by in moved]
            factor = 1.0
        if need_autograd(pairs):
            leaves, grads = zip(*pairs, strict=True)
            torch.autograd.backward(leaves, grads if is_one(factor) else [grad * factor for grad in grads], keep_graph)
            return
        held = []
        added = []
        new = []
        for leaf, grad in pairs:
            if (found := leaf.grad) is None:
                leaf.grad = grad
                new.append(grad)
            else:
                held.append(found)
                added.append(grad)
        if held:
            add_each_(held, added, alpha=factor)
        if new and factor != 1:
            multiply_each_(new, factor)
