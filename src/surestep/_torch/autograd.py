"""Reads of the autograd graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from surestep._torch.features import Feature

_feature = Feature("reading a loss's autograd graph")


@_feature
def next_node_number() -> int:
    """Return the number that the next autograd node made on this thread will get."""
    return torch.autograd._get_sequence_nr()


@_feature
def node_number(node: Any) -> int:
    return node._sequence_nr()


@_feature
def running_node() -> tuple[int, str] | None:
    """Return the number and name of the autograd node that is running backward, if one is."""
    node = torch._C._current_autograd_node()
    return None if node is None else (node._sequence_nr(), node.name())


@_feature
def has_history(tensor: Tensor) -> bool:
    """Whether a tensor was computed from others that need gradients. A view of a leaf was not."""
    return tensor.grad_fn is not None and (tensor._base is None or tensor._base.grad_fn is not None)


def parents_of(node: Any) -> list[Any]:
    return [parent for parent, _ in node.next_functions if parent is not None]


def graph_behind(
    roots: Sequence[Tensor | GradientEdge], parents: Callable[[Any], list[Any]] = parents_of
) -> dict[Any, list[Any]]:
    """Return the autograd nodes that lead to these tensors or edges, each with the nodes that use its results."""
    last = (root.grad_fn if isinstance(root, Tensor) else root.node for root in roots)
    users: dict[Any, list[Any]] = {node: [] for node in last if node is not None}
    nodes = list(users)
    for node in nodes:
        for parent in parents(node):
            if parent not in users:
                nodes.append(parent)
            users.setdefault(parent, []).append(node)
    return users


def leaves_behind(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the tensors that need gradients, and that these were computed from."""
    computed = [tensor for tensor in tensors if has_history(tensor)]
    return [node.variable for node in graph_behind(computed) if hasattr(node, "variable")]


@_feature
def scalar_tail(loss: Tensor, first_node: int) -> list[Any]:
    """Return the autograd nodes, from the number `first_node` on, that compute a loss from other scalars."""

    def scalar_parents(node: Any) -> list[Any]:
        edges = [(up, up._input_metadata[index]) for up, index in node.next_functions if up is not None]
        is_new = node._sequence_nr() >= first_node
        return [up for up, output in edges if is_new and not output.is_nested_tensor and not output.shape]

    return list(filter(scalar_parents, graph_behind([loss], scalar_parents)))
