"""Follows the rows through a forward by their shapes, to find what a batch's values may hide from an audit.

A term may have a weight of zero so far, a mask may be full, and the rows that a loss treats differently may lie beyond
a sample's end. Two forwards on different numbers of rows still show which dimensions hold the rows: those that grow in
step with them.
"""

import collections
import re
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from surestep.loss.batches import Batch, splittable
from surestep.runtime.text import users_frame
from surestep.runtime.trees import tensors_in

PAIRS = "compares its rows with each other"
FED_BACK = "uses a number from all rows in each row's loss"
BY_POSITION = "picks rows by their position or their rank"
NUMBERED = "uses values that go by a row's position, such as those of torch.arange"
MASKED = "is a mean over what a mask selects"
_POOLED = "pooled"  # It sums up all rows. That is no fault, unless it goes back into them.
_OWN_ROWS = "own rows"  # Its rows come from the batch, or were all made alike. Any others are `NUMBERED`.

_REDUCTIONS = {"sum", "mean", "std", "var", "max", "min", "amax", "amin", "norm", "logsumexp", "median", "bincount"}
_MAKES_ROWS_ALIKE = re.compile("(new_)?(zeros|ones|full|empty)|rand|normal|multinomial|expand|repeat|tile|broadcast")
_TAKES_INDICES = re.compile("__[gs]etitem__|index_|gather|scatter")
_RANKS_ALONG = {"topk": 2, "cumsum": 1}  # The place of `dim` among the arguments.

_Shapes = list[tuple[int, ...]]


class _Call(NamedTuple):
    name: str
    args: Any
    kwargs: Any
    inputs: list[Tensor]
    outputs: list[Tensor]

    def gives_one_number(self) -> bool:
        output = self.outputs[0]
        return not output.dim() and output.dtype != torch.bool and any(each.dim() for each in self.inputs)


def _shapes(tensors: list[Tensor]) -> _Shapes:
    return [() if tensor.is_nested else tuple(tensor.shape) for tensor in tensors]


class RowFlow(TorchFunctionMode):
    """Notes the shapes in a forward on this very `batch`. Given those of a `larger` one, it also judges the calls."""

    def __init__(self, batch: Batch, rows: int, larger: "RowFlow | None" = None) -> None:
        super().__init__()
        self.rows = rows
        self._larger = larger
        self.calls: dict[Hashable, list[_Shapes]] = collections.defaultdict(list)
        given = splittable(batch)
        self._arrays = [each for each in given if isinstance(each, np.ndarray) and each.dtype.kind in "biufc"]
        self._marks = WeakIdKeyDictionary()
        for tensor in tensors_in(given):
            self._marks[tensor] = {_OWN_ROWS}

    def marks_of(self, tensor: Tensor) -> set[str]:
        """Return what has been done to the rows on the way to this tensor."""
        return self._marks.get(tensor, set())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if outputs := list(tensors_in(args[0] if name == "__setitem__" else result)):
            _, frame = users_frame()
            key = name, frame.f_code, frame.f_lineno
            inputs = list(tensors_in((args, kwargs)))
            if self._larger is not None:
                self._judge(_Call(name, args, kwargs, inputs, outputs), self._larger, key)
            self.calls[key].append(_shapes(inputs + outputs))
        return result

    def _judge(self, call: _Call, larger: "RowFlow", key: Hashable) -> None:
        own = _shapes(call.inputs + call.outputs)
        other = next(iter(larger.calls[key][len(self.calls[key]) :]), [])
        dims = _row_dims(own, self.rows, other, larger.rows)
        marks = self._inherited(call, dims).union(_new_marks(call, dims))
        if other and len(other) - len(own) == larger.rows - self.rows:  # A tensor for each row, as in a loop.
            marks.add(BY_POSITION)
        if _OWN_ROWS in marks and call.gives_one_number():
            marks.add(_POOLED)
        if call.name == "grad":  # A sum that is differentiated gives each row its own derivative.
            marks.discard(_POOLED)
        if call.name == "__setitem__":  # What a mask has selected goes back into its rows.
            marks -= {MASKED, _POOLED}
        for output, row_dims in zip(call.outputs, dims[len(call.inputs) :], strict=True):
            is_fed_back = bool(row_dims) and _POOLED in marks
            self._marks[output] = marks - {_POOLED} | {FED_BACK} if is_fed_back else marks

    def _inherited(self, call: _Call, dims: list[list[int]]) -> set[str]:
        found: set[str] = set()
        if call.name.startswith("new_"):  # It takes only a dtype and a device.
            return found
        looks_up_rows = _TAKES_INDICES.match(call.name) and dims[0]
        for tensor, row_dims in zip(call.inputs, dims, strict=False):
            marks = self.marks_of(tensor)
            if row_dims and _OWN_ROWS not in marks:
                marks = marks | {_OWN_ROWS if self._came_unseen(tensor) else NUMBERED}
            if looks_up_rows and tensor is not call.inputs[0] and tensor.dtype == torch.int64:
                marks = marks - {NUMBERED}  # As in `scores[arange(n), labels]`, where each row finds itself.
            found |= marks
        return found

    def _came_unseen(self, tensor: Tensor) -> bool:
        """Whether it comes from the batch where no mode can follow: through vmap or TorchScript, or from an array."""
        arrays = (torch.tensor(array.copy()) for array in self._arrays if array.shape == tensor.shape)
        return tensor.grad_fn is not None or any(tensor.allclose(each.to(tensor), equal_nan=True) for each in arrays)


def _row_dims(own: _Shapes, rows: int, other: _Shapes, other_rows: int) -> list[list[int]]:
    """Return the dimensions that hold the rows, for each input and output of a call that both forwards have made."""
    if list(map(len, own)) != list(map(len, other)):  # They have taken different branches.
        return [[] for _ in own]
    return [
        [dim for dim, size in enumerate(few) if size and size * other_rows == many[dim] * rows]
        for few, many in zip(own, other, strict=True)
    ]


def _new_marks(call: _Call, dims: list[list[int]]) -> Iterator[str]:
    name, args, kwargs, inputs, _ = call
    if any(len(found) > 1 for found in dims):
        yield PAIRS
    if _MAKES_ROWS_ALIKE.match(name) and dims[-1]:
        yield _OWN_ROWS
    if not dims[0]:
        return
    if name == "randperm":
        yield BY_POSITION
    if name in _REDUCTIONS and not any(dims[len(inputs) :]):
        yield _POOLED
    if name in ("__getitem__", "masked_select"):
        indices = zip(inputs[1:], dims[1:], strict=False)
        if any(index.dtype == torch.bool and found for index, found in indices):
            yield MASKED
    if name in ("__getitem__", "__setitem__") and 0 in dims[0] and _reaches_the_end(args[1], len(args[0])):
        yield BY_POSITION
    if name in _RANKS_ALONG:
        dim = next(iter(args[_RANKS_ALONG[name] :]), kwargs.get("dim", kwargs.get("axis", -1)))
        if dim % inputs[0].dim() in dims[0]:
            yield BY_POSITION


def _reaches_the_end(index: Any, length: int) -> bool:
    """Whether this slice may cut through a larger batch. The audit sees what one does that cuts through a sample."""
    first = index[0] if isinstance(index, tuple) and index else index
    bounds = (first.start, first.stop) if isinstance(first, slice) else ()
    return any(isinstance(bound, int) and abs(bound) >= length for bound in bounds)
