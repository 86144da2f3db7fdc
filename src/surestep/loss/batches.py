"""A call's arguments, and their division into micro-batches by rows."""

import inspect
import itertools
from collections.abc import Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from surestep.loss.stated import Whole
from surestep.runtime.trees import items_of, map_tensors, tensors_in, with_new_containers

_WITH_ROWS = (Tensor, np.ndarray, PackedSequence)
_LEAVES = (*_WITH_ROWS, Whole)


class Batch(NamedTuple):
    """The arguments of one call of the model or the loss function."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


# Micro-batches, each with its number of rows.
MicroBatches = list[tuple[Batch, int]]


class _NoRows(int):
    """The type of `FILLER`: a zero that `is` can tell from an ordinary one."""


# The row count of a micro-batch that only repeats another, to keep ranks in step. Such a one gets no weight.
FILLER = _NoRows(0)


def plain_tensors(batch: Batch) -> list[Tensor] | None:
    """Return the batch's values if all are plain tensors, which lets callers skip a slow tree walk."""
    values = [*batch.args, *batch.kwargs.values()]
    return values if set(map(type, values)) == {Tensor} else None


def with_fresh_containers(micro_batches: MicroBatches) -> MicroBatches:
    """Return the same tensors in new containers, since a loss_fn may pop or replace items of its arguments."""
    return [(Batch(*with_new_containers((args, dict(kwargs)))), rows) for (args, kwargs), rows in micro_batches]


def unmarked(batch: Batch) -> Batch:
    """Return the batch as the loss function gets it: with each `Whole` replaced by its value."""
    if plain_tensors(batch) is not None or next(tensors_in(batch, Whole), None) is None:
        return batch
    return unmarked(Batch(*map_tensors(lambda whole: whole.value, tuple(batch), Whole)))


def splittable(batch: Any) -> list[Any]:
    """Return the tensors and arrays of a batch that are not marked as `Whole`."""
    return [item for item in tensors_in(batch, _LEAVES) if not isinstance(item, Whole)]


def lengths_in(batch: Any) -> list[int]:
    """Return the size of the first dimension of each tensor and array in a batch."""
    return [
        int(item.batch_sizes[0]) if isinstance(item, PackedSequence) else item.shape[0]
        for item in splittable(batch)
        if isinstance(item, PackedSequence) or item.ndim
    ]


def _has_rows(item: Any) -> bool:
    """Whether this is a container that is no tensor but may have an item per row, such as a list."""
    return isinstance(item, Sized) and not isinstance(item, (*_WITH_ROWS, str, bytes, Mapping))


def with_rows(batches: Sequence[Batch]) -> MicroBatches:
    """Pair each micro-batch with its number of rows.

    They are read from the first tensor that has more than one row in some micro-batch, since others may be broadcast.
    """
    if len(batches) == 1:  # The usual case, at a fifth of the cost.
        args = batches[0].args
        first = args[0] if args and type(args[0]) is Tensor else next(tensors_in(batches[0], _LEAVES), None)
        if type(first) is Tensor and first.dim() and (length := first.size(0)) > 1:
            return [(batches[0], length)]
    lengths = [
        lengths_in(batch) or [len(item) for item in (*batch.args, *batch.kwargs.values()) if _has_rows(item)] or [1]
        for batch in batches
    ]
    columns = list(zip(*lengths, strict=False))
    rows = next((column for column in columns if max(column) > 1), None) or max(columns, key=any, default=())
    return list(zip(batches, rows, strict=True))


def is_empty(batch: Batch, rows: int) -> bool:
    """Whether there is nothing to compute a loss of. Another tensor may have rows where the first has none."""
    return not rows and not any(length > 1 for length in lengths_in(batch))


def doubt_about_rows(micro_batches: MicroBatches) -> str | None:
    """Say why the rows of micro-batches that the user made may be other ones than `with_rows` found."""
    real = [(batch, rows) for batch, rows in micro_batches if rows is not FILLER]
    lengths = [lengths_in(batch) for batch, _ in real]
    if not all(lengths):
        holds_objects = any(
            _has_rows(item) and not isinstance(item, tuple | list)
            for batch, _ in real
            for item in (*batch.args, *batch.kwargs.values())
        )
        return "the micro-batches are objects whose rows cannot be seen" if holds_objects else None
    total = sum(rows for _, rows in real)
    for column in zip(*lengths, strict=False):
        if max(column) > 1 and any(
            length * total != rows * sum(column) for length, (_, rows) in zip(column, real, strict=True)
        ):
            return (
                f"the micro-batches' tensors disagree on those: {[rows for _, rows in real][:8]} or {list(column[:8])}"
            )
    return None


def list_with_rows(value: Any, rows: int, name: str) -> str | None:
    """Return the name of a list in the batch that has an item per row. No rule can tell whether to split it."""
    if isinstance(value, Whole | nn.Module):
        return None
    if _has_rows(value) and not lengths_in(value):
        return name if len(value) == rows else None
    return next(filter(None, (list_with_rows(item, rows, name + key) for key, item in items_of(value) or ())), None)


def differs_in_length(batch: Batch) -> bool:
    return len(set(lengths_in(plain_tensors(batch) or batch)) - {1}) > 1


def common_rows(batch: Any) -> int:
    """Return the one length that a batch's tensors share. Scalars and single rows fit any length."""
    lengths = set(lengths_in(batch))
    remedy = "split the batch yourself and call step.accumulate(batches)"
    if not lengths:
        raise ValueError(
            "There is no tensor with rows to split into micro-batches. Pass tensors, or dicts, tuples, lists or "
            f"dataclasses of them, or {remedy}."
        )
    if len(lengths - {1}) > 1:
        raise ValueError(
            f"Cannot split into micro-batches: the tensors differ in their first dimension ({sorted(lengths)}). Pass "
            f"those that are not per row as surestep.Whole(tensor), or {remedy}."
        )
    return max(lengths - {1}, default=1)


def take_rows(batch: Batch, rows: int, chosen: slice | list[int]) -> Batch:
    """Return the `chosen` rows of each tensor that has `rows` rows. Other values stay whole."""
    # A tensor that is passed twice, as inputs and labels often are, stays one tensor.
    taken: dict[int, Any] = {}

    def take(item: Any) -> Any:
        if isinstance(item, PackedSequence):
            raise ValueError("A PackedSequence cannot be split. Pack inside loss_fn, or call step.accumulate(batches).")
        if isinstance(item, Whole) or not item.ndim or item.shape[0] != rows:
            return item
        if id(item) not in taken:
            sparse = isinstance(item, Tensor) and item.is_sparse
            taken[id(item)] = (
                item.index_select(0, torch.arange(rows, device=item.device)[chosen]) if sparse else item[chosen]
            )
        return taken[id(item)]

    return Batch(*map_tensors(take, tuple(batch), _LEAVES))


def row_ranges(rows: int, count: int) -> list[tuple[int, int]]:
    """Cut rows into runs whose lengths differ by at most one, the longer ones first."""
    size, longer = divmod(rows, count)
    edges = [index * size + min(index, longer) for index in range(count + 1)]
    return list(itertools.pairwise(edges))


def split(batch: Batch, count: int) -> MicroBatches:
    """Return up to `count` micro-batches, each with its number of rows."""
    if count == 1:
        return with_rows([batch])
    plain = plain_tensors(batch)
    rows = common_rows(plain or batch)
    ranges = row_ranges(rows, max(1, min(count, rows)))
    if plain and all(
        t.dim() and t.size(0) == rows and t.layout == torch.strided and not t.requires_grad for t in plain
    ):
        return _split_plain(batch, plain, [stop - start for start, stop in ranges])
    with torch.enable_grad():  # An argument may itself be trained.
        return [(take_rows(batch, rows, slice(start, stop)), stop - start) for start, stop in ranges]


def _split_plain(batch: Batch, tensors: list[Tensor], sizes: list[int]) -> MicroBatches:
    """The fast path of `split`, for dense tensors that need no gradient."""
    edges = list(itertools.accumulate(sizes[:-1]))
    pieces = {id(tensor): tensor.tensor_split(edges) for tensor in tensors}
    positional = len(batch.args)
    micro_batches = zip(*(pieces[id(tensor)] for tensor in tensors), strict=True)
    return [
        (Batch(values[:positional], dict(zip(batch.kwargs, values[positional:], strict=True))), size)
        for values, size in zip(micro_batches, sizes, strict=True)
    ]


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
