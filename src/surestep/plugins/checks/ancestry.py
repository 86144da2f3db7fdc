"""The leaves that values were computed from, kept without their graphs.

A traced pass may be a long validation with gradients on, whose graphs would fill the memory. So nothing holds an
autograd node: what is known of one is written into its `metadata`, and goes with it.
"""

import itertools
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from surestep._torch.autograd import parents_of

_NEAR = 32  # Nodes.


class Ancestry:
    """A set of leaves is a number with a bit for each."""

    def __init__(self) -> None:
        self._bits: dict[int, int] = {}  # By a leaf's id.
        self._leaves_key = object()
        self._marks_key = object()

    def bits_of(self, leaves: Iterable[Tensor]) -> int:
        return sum(self._bits.get(key, 0) for key in set(map(id, leaves)))

    def leaves_behind(self, tensors: Iterable[Tensor]) -> int:
        found = 0
        for tensor in tensors:
            found |= self._bit(tensor) if tensor.grad_fn is None else self._behind(tensor.grad_fn)
        return found

    def _bit(self, leaf: Tensor) -> int:
        return self._bits.setdefault(id(leaf), 1 << len(self._bits))

    def _known(self, node: Any) -> int | None:
        return self._bit(node.variable) if hasattr(node, "variable") else node.metadata.get(self._leaves_key)

    def _behind(self, last: Any) -> int:
        stack = [last]
        while stack:
            node = stack.pop()
            if self._known(node) is not None:
                continue
            found = 0
            unknown = []
            for parent in parents_of(node):
                if (bits := self._known(parent)) is None:
                    unknown.append(parent)
                found |= bits or 0
            if unknown:
                stack += [node, *unknown]
            else:
                node.metadata[self._leaves_key] = found
        return self._known(last) or 0

    def mark_near(self, tensors: Iterable[Tensor], mark: int) -> None:
        """Set a bit on the last few nodes that led to these tensors."""
        found: list[Any] = [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]
        for node in itertools.islice(found, _NEAR):
            node.metadata[self._marks_key] = node.metadata.get(self._marks_key, 0) | mark
            found += [parent for parent in parents_of(node) if not hasattr(parent, "variable")]

    def marks_on(self, nodes: Iterable[Any]) -> int:
        found = 0
        for node in nodes:
            found |= node.metadata.get(self._marks_key, 0)
        return found
