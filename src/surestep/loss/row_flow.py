"""Follows the rows through a forward by their shapes, to find what a batch's values may hide from an audit.

A term may have a weight of zero so far, and a mask may be full. Two forwards on different numbers of rows still show
which dimensions hold the rows: those that grow in step with them.
"""

import collections
import inspect
import traceback
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from surestep.runtime.trees import tensors_in

PAIRS = "compares its rows with each other"
FED_BACK = "uses a number from all rows in each row's loss"
BY_POSITION = "picks rows by their position or their rank"
MASKED = "is a mean over what a mask selects"
_POOLED = "pooled"  # It sums up all rows. That is no fault, unless it goes back into them.
_REDUCTIONS = {"sum", "mean", "std", "var", "max", "min", "amax", "amin", "norm", "logsumexp", "median", "bincount"}

_Shapes = list[tuple[int, ...]]


def _shapes(tensors: list[Tensor]) -> _Shapes:
    return [() if tensor.is_nested else tuple(tensor.shape) for tensor in tensors]


def _call_site() -> Hashable:
    frames = traceback.walk_stack(inspect.currentframe())
    outside = (each for each in frames if not each[0].f_globals.get("__name__", "").startswith(("torch.", __name__)))
    frame, line = next(outside)
    return frame.f_code, line


class RowFlow(TorchFunctionMode):
    """Notes the shapes in a forward on so many `rows`. Given those of a `larger` one, it also judges the calls."""

    def __init__(self, rows: int, larger: "RowFlow | None" = None) -> None:
        super().__init__()
        self.rows = rows
        self._larger = larger
        self.calls: dict[Hashable, list[_Shapes]] = collections.defaultdict(list)
        self._marks = WeakIdKeyDictionary()

    def marks_of(self, tensor: Tensor) -> set[str]:
        """Return what has been done to the rows on the way to this tensor."""
        return self._marks.get(tensor, set())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        inputs = list(tensors_in((args, kwargs)))
        if name == "__setitem__":  # What a mask has selected goes back into its rows.
            self._marks[args[0]] = set().union(*map(self.marks_of, inputs)) - {MASKED, _POOLED}
        elif outputs := list(tensors_in(result)):
            key = name, _call_site()
            self.calls[key].append(_shapes(inputs + outputs))
            if self._larger is not None:
                dims = self._row_dims(self._larger, key)
                marks = {*self._new_marks(name, args, kwargs, inputs, dims)}.union(*map(self.marks_of, inputs))
                if func is torch.autograd.grad:  # A sum that is differentiated gives each row its own derivative.
                    marks.discard(_POOLED)
                for output, found in zip(outputs, dims[len(inputs) :], strict=True):
                    is_fed_back = bool(found) and _POOLED in marks
                    self._marks[output] = marks - {_POOLED} | {FED_BACK} if is_fed_back else marks
        return result

    def _row_dims(self, larger: "RowFlow", key: Hashable) -> list[list[int]]:
        """Return the dimensions that hold the rows, for each input and output of the latest such call."""
        own = self.calls[key][-1]
        other = next(iter(larger.calls[key][len(self.calls[key]) - 1 :]), [])
        if list(map(len, own)) != list(map(len, other)):  # The two forwards have taken different branches.
            return [[] for _ in own]
        return [
            [dim for dim, size in enumerate(few) if size and size * larger.rows == many[dim] * self.rows]
            for few, many in zip(own, other, strict=True)
        ]

    def _new_marks(
        self, name: str, args: Any, kwargs: Any, inputs: list[Tensor], dims: list[list[int]]
    ) -> Iterator[str]:
        if any(len(found) > 1 for found in dims):
            yield PAIRS
        if not inputs:
            return
        if name in _REDUCTIONS and dims[0] and not any(dims[len(inputs) :]):
            yield _POOLED
        if name in ("__getitem__", "masked_select"):
            indices = zip(inputs[1:], dims[1:], strict=False)
            if any(index.dtype == torch.bool and found for index, found in indices):
                yield MASKED
        if name == "__getitem__" and 0 in dims[0] and _reaches_past(args[1], len(args[0])):
            yield BY_POSITION
        if name == "topk" and dims[0]:
            dim = args[2] if len(args) > 2 else kwargs.get("dim", -1)
            if dim % inputs[0].dim() in dims[0]:
                yield BY_POSITION


def _reaches_past(index: Any, length: int) -> bool:
    """Whether this slices rows that only a larger batch has. The audit sees what other slices do."""
    first = index[0] if isinstance(index, tuple) and index else index
    bounds = (first.start, first.stop) if isinstance(first, slice) else ()
    return any(isinstance(bound, int) and abs(bound) > length for bound in bounds)
