"""Finds a value that has left a split call by an attribute or a hook, and so holds only some chunks' rows."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from surestep._torch import nodes
from surestep._torch.autograd import graph_behind, node_number, parents_of
from surestep.loss.counting import SplitInDoubt


class Escaped(SplitInDoubt):
    """The loss uses such a value. The calls further inside must be split instead."""


class SplitCalls:
    """The autograd nodes that one pass's split calls have made."""

    def __init__(self) -> None:
        self._chunks: list[Sequence[range]] = []  # For each call, the numbers of each chunk's nodes.
        self._inputs: dict[Any, list[Any]] = {}  # For each node that joins chunks, those of the call's arguments.

    def add(self, chunks: Sequence[range], inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self._chunks.append(chunks)
        sources = [tensor.grad_fn for tensor in inputs if tensor.grad_fn is not None]
        self._inputs |= {tensor.grad_fn: sources for tensor in outputs if tensor.grad_fn is not None}

    def require_no_escape(self, losses: Sequence[Tensor]) -> None:
        """Walk back from the loss, and step over each call at its result. Any other way in must reach all chunks.

        The graph shows such a value even while its weight is zero.
        """
        behind = graph_behind(losses, lambda node: self._inputs.get(node, parents_of(node)))
        self._inputs.clear()  # They would keep the graph alive.
        reached = [node_number(node) for node in behind if nodes.takes_data(node)]
        for chunks in self._chunks:
            if len({any(number in chunk for number in reached) for chunk in chunks}) > 1:
                raise Escaped(None)
