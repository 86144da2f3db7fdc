"""The part of an autograd graph that lies between an input and a result."""

from collections.abc import Collection
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

Edge = tuple[Any, int]  # A node, and which of its operation's results is meant.
Path = dict[Any, dict[int, Edge]]


def edge_of(tensor: Tensor) -> Edge:
    return get_gradient_edge(tensor)[:2]


def path_to(result: Tensor, sources: Collection[Any]) -> Path:
    """Return the nodes that depend on the sources and lead to the result, in the order of the forward pass.

    Each comes with those of its operands that depend on the sources, by their position.
    """
    path: Path = {}
    entered = set()
    stack = [(edge_of(result)[0], False)] if result.requires_grad else []
    while stack:
        node, has_operands = stack.pop()
        if has_operands:
            edges = enumerate(node.next_functions)
            if operands := {index: edge for index, edge in edges if edge[0] in path or edge[0] in sources}:
                path[node] = operands
        elif node is not None and node not in entered and node not in sources:
            entered.add(node)
            stack.append((node, True))
            stack += [(operand, False) for operand, _ in node.next_functions]
    return path
