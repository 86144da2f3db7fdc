"""A loss as the checks see it before its backward pass."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from surestep._torch import nodes
from surestep._torch.autograd import graph_behind, parents_of
from surestep.loss.form import LINEAR
from surestep.plugins.checks.trace import CALL, Call, Trace
from surestep.runtime.trees import reachable

_MOST_CALLS = 16
_MOST_SUMS = 64
_LINEAR_OR_SUM = {*LINEAR, "Mean", "Sum"}


def _is_linear(node: Any) -> bool:
    kind = nodes.kind_of(node)
    has_data = [up is None for up, _ in node.next_functions]
    return kind in _LINEAR_OR_SUM or (kind == "Mul" and any(has_data)) or (kind == "Div" and has_data[1:] != [False])


class LossGraph:
    """`trace` is None unless the forward pass was traced to its end."""

    def __init__(self, loss: Tensor, where: str, trace: Trace | None) -> None:
        self.loss = loss
        self.where = where
        self.trace = trace

    @functools.cached_property
    def users(self) -> dict[Any, list[Any]]:
        """Each autograd node, from the loss back, with the nodes that use its results."""
        return graph_behind([self.loss])

    @functools.cached_property
    def leaves(self) -> dict[Any, Tensor]:
        """The tensors that get a gradient, by their nodes, nearest first."""
        return {node: node.variable for node in self.users if hasattr(node, "variable")}

    @functools.cached_property
    def calls(self) -> dict[Any, Call]:
        """The calls of torch's loss functions by their nodes, taken off them so that backward can free their inputs."""
        traced = self.users if self.trace is not None and self.trace.has_losses else ()
        found = [(node, call) for node in traced if (call := node.metadata.pop(CALL, None)) is not None]
        return dict(found[:_MOST_CALLS])

    @functools.cached_property
    def only_added(self) -> set[Any]:
        """The nodes whose results reach the loss through nothing but sums and constant factors."""
        found = [] if self.loss.grad_fn is None else [self.loss.grad_fn]
        added = set(found)
        for node in found:
            for up in set(parents_of(node)) - added:
                if all(user in added and _is_linear(user) for user in self.users[up]):
                    added.add(up)
                    found.append(up)
        return added

    def has_a_zero_factor(self) -> bool:
        """Whether a term is switched off, as before a warm-up. It does not walk through the whole graph."""
        last = [] if self.loss.grad_fn is None else [self.loss.grad_fn]
        sums = itertools.islice(reachable(last, lambda node: parents_of(node) if _is_linear(node) else []), _MOST_SUMS)
        factors = (nodes.constant_of(node) for node in sums if nodes.kind_of(node) == "Mul")
        return any(not isinstance(factor, Tensor) and factor == 0 for factor in factors)

    def nodes_after(self, first: Iterable[Any]) -> set[Any]:
        """Return these nodes, and all that are computed from them."""
        return set(reachable(first, self.users.__getitem__))
