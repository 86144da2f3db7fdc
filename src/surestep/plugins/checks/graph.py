"""A loss as the checks see it before its backward pass."""

import functools
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from surestep._torch import nodes
from surestep._torch.autograd import graph_behind
from surestep.plugins.checks.trace import Trace

_LINEAR = {"Add", "Sub", "Rsub", "Neg", "Mean", "Sum", "ToCopy", "Clone", "View", "Squeeze", "Stack", "_DDPSink"}


def _is_linear(node: Any) -> bool:
    kind = nodes.kind_of(node)
    has_data = [up is None for up, _ in node.next_functions]
    return kind in _LINEAR or (kind == "Mul" and any(has_data)) or (kind == "Div" and has_data[1:] != [False])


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
    def only_added(self) -> set[Any]:
        """The nodes whose results reach the loss through nothing but sums and constant factors."""
        found = [] if self.loss.grad_fn is None else [self.loss.grad_fn]
        added = set(found)
        for node in found:
            for up in {up for up, _ in node.next_functions if up is not None} - added:
                if all(user in added and _is_linear(user) for user in self.users[up]):
                    added.add(up)
                    found.append(up)
        return added

    def nodes_after(self, first: Iterable[Any]) -> set[Any]:
        """Return these nodes, and all that are computed from them."""
        found = list(first)
        seen = set(found)
        for node in found:
            found += [user for user in self.users[node] if user not in seen]
            seen.update(self.users[node])
        return seen


def nodes_behind(sources: Iterable[Any]) -> set[Any]:
    found = [source for source in sources if not isinstance(source, Tensor)]
    seen = set(found)
    for node in found:
        parents = {parent for parent, _ in node.next_functions if parent is not None} - seen
        found += parents
        seen |= parents
    return seen


def leaf_ids_behind(sources: list[Any]) -> set[int]:
    """`sources` are autograd nodes and leaves."""
    leaves = [node.variable for node in nodes_behind(sources) if hasattr(node, "variable")]
    return {id(leaf) for leaf in (*leaves, *sources) if isinstance(leaf, Tensor)}
