"""A call's arguments, and their division into micro-batches by rows."""

import copy
import dataclasses
import inspect
import itertools
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

# Built-in types first: testing for an abstract one is slow.
_SEQUENCES, _MAPPINGS = (tuple, list), (dict, Mapping)


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, _SEQUENCES):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, _MAPPINGS):
        for item in value.values():
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)])


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Rebuild nested containers around mapped tensors, keeping the containers' types."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) is tuple:
        return tuple([map_tensors(function, item) for item in value])
    if type(value) is Batch:
        return Batch(map_tensors(function, value.args), {k: map_tensors(function, v) for k, v in value.kwargs.items()})
    if next(tensors_in(value), None) is None:
        return value
    if isinstance(value, Mapping):
        items = {key: map_tensors(function, item) for key, item in value.items()}
        if not isinstance(value, dict | UserDict):  # A shallow copy of another mapping could share its contents.
            return items
        result = copy.copy(value)
        for key, item in items.items():
            result[key] = item
        return result
    if isinstance(value, tuple | list):
        mapped = [map_tensors(function, item) for item in value]
        return value._make(mapped) if hasattr(value, "_make") else type(value)(mapped)
    result = copy.copy(value)
    for field in dataclasses.fields(value):
        object.__setattr__(result, field.name, map_tensors(function, getattr(value, field.name)))
    return result


def rows_of(batch: Any) -> int:
    """Return the length of the first tensor that has rows: 0 if all are empty, and 1 if there is none."""
    rows = 1
    for tensor in tensors_in(batch):
        if tensor.dim() and (rows := tensor.size(0)):
            break
    return rows


def common_rows(batch: Any) -> int:
    """Return the one length that a batch's tensors share. Scalars and single rows fit any length."""
    lengths = {tensor.size(0) for tensor in tensors_in(batch) if tensor.dim()}
    if not lengths:
        raise ValueError(
            "There is no tensor with rows to split into micro-batches. Pass tensors, or dicts, tuples, lists or "
            "dataclasses of them, or split the batch yourself and call step.accumulate(parts)."
        )
    if len(lengths - {1}) > 1:
        raise ValueError(
            f"Cannot split into micro-batches: the tensors differ in their first dimension ({sorted(lengths)}). Let "
            "loss_fn capture those that are not per row, or split the batch yourself and call step.accumulate(parts)."
        )
    return max(lengths - {1}, default=1)


def take_rows(batch: Any, rows: int, start: int, stop: int) -> Any:
    # A tensor that is passed twice, as inputs and labels often are, stays one tensor.
    taken: dict[int, Tensor] = {}

    def take(tensor: Tensor) -> Tensor:
        if not tensor.dim() or tensor.size(0) != rows:
            return tensor
        if id(tensor) not in taken:
            taken[id(tensor)] = tensor.narrow_copy(0, start, stop - start) if tensor.is_sparse else tensor[start:stop]
        return taken[id(tensor)]

    return map_tensors(take, batch)


def row_ranges(rows: int, parts: int) -> list[tuple[int, int]]:
    """Cut rows into runs whose lengths differ by at most one, the longer ones first."""
    size, longer = divmod(rows, parts)
    edges = [part * size + min(part, longer) for part in range(parts + 1)]
    return list(itertools.pairwise(edges))


def split(batch: Batch, parts: int) -> list[tuple[Batch, int]]:
    """Return up to `parts` micro-batches, each with its number of rows."""
    if parts == 1:
        return [(batch, rows_of(batch))]
    rows = common_rows(batch)
    ranges = row_ranges(rows, max(1, min(parts, rows)))
    return [(take_rows(batch, rows, start, stop), stop - start) for start, stop in ranges]


def as_batch(item: Any, signature: inspect.Signature | None) -> Batch:
    """Unpack a tuple into arguments and a mapping into keywords, unless the function takes it only as a whole."""
    if isinstance(item, Mapping):
        unpacked = Batch((), item)
    elif isinstance(item, tuple | list):
        unpacked = Batch(tuple(item), {})
    else:
        return Batch((item,), {})
    if signature is not None:
        try:
            signature.bind(*unpacked.args, **unpacked.kwargs)
        except TypeError:
            return Batch((item,), {})
    return unpacked
