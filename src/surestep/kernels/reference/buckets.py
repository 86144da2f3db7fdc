"""Cuts large tensors and joins small ones into flat buckets: few operations, and temporaries of a bounded size."""

import collections
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from surestep._torch.tensors import copy_each_

# A CPU's buckets should stay in its cache; an accelerator's must outweigh the launches.
_CPU_BUCKET = 2**16
_ACCELERATOR_BUCKET = 2**22

Row = Sequence[Tensor]


class Bucket:
    """Pieces of rows, where a row is a few tensors of one shape that are cut alike."""

    def __init__(self) -> None:
        self.row_indices: list[int] = []
        self.sizes: list[int] = []
        self._pieces: list[Row] = []

    def add(self, row_index: int, piece: Row) -> None:
        self.row_indices.append(row_index)
        self.sizes.append(piece[0].numel())
        self._pieces.append(piece)

    def read(self, column: int) -> Tensor:
        """Return one column as a flat tensor, which may be a view."""
        flat = [piece[column].reshape(-1) for piece in self._pieces]
        return flat[0] if len(flat) == 1 else torch.cat(flat)

    def write(self, column: int, flat: Tensor) -> None:
        targets = [piece[column] for piece in self._pieces]
        sources = [part.view(target.shape) for part, target in zip(flat.split(self.sizes), targets, strict=True)]
        if any(target.is_neg() for target in targets):  # The batched copy refuses lazily negated tensors.
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source)
        else:
            copy_each_(targets, sources)

    def spread(self, per_row: Tensor) -> Tensor:
        """Turn a value per row, from the bucket's first to its last, into a tensor that broadcasts to its elements."""
        if len(per_row) == 1:
            return per_row
        first = self.row_indices[0]
        return torch.cat([per_row[i - first].expand(n) for i, n in zip(self.row_indices, self.sizes, strict=True)])


def bucket_size(device: torch.device) -> int:
    return _CPU_BUCKET if device.type == "cpu" else _ACCELERATOR_BUCKET


def memory_order(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


def _in_memory_order(row: Row) -> Row:
    """Permute the dimensions so that flattening a channels-last or transposed tensor is a view, and no copy."""
    if row[0].is_contiguous():
        return row
    order = memory_order(row[0])
    return [tensor.permute(order) for tensor in row]


def _cut(row: Row, limit: int) -> Iterator[Row]:
    size = row[0].numel()
    if size <= limit:
        if size:
            yield row
        return
    # Cutting the outermost dimension in memory keeps each piece compact.
    dim = max((d for d in range(row[0].dim()) if row[0].size(d) > 1), key=row[0].stride)
    length = max(1, limit // (size // row[0].size(dim)))
    for piece in zip(*(tensor.split(length, dim) for tensor in row), strict=True):
        yield from _cut(piece, limit)


def buckets(rows: Iterable[Row], device: torch.device, *, join: bool = True) -> Iterator[Bucket]:
    """Yield every element once. Without `join`, a bucket holds a piece of one row."""
    limit = bucket_size(device)
    bucket = Bucket()
    filled = 0
    for index, row in enumerate(rows):
        for piece in _cut(_in_memory_order(row), limit):
            if filled and (not join or filled + piece[0].numel() > limit):
                yield bucket
                bucket = Bucket()
                filled = 0
            bucket.add(index, piece)
            filled += piece[0].numel()
    if filled:
        yield bucket


def padded_matrices(tensors: Sequence[Tensor], device: torch.device) -> Iterator[tuple[list[int], Tensor]]:
    """Yield every element once, in matrices with a zero-padded piece of one tensor per row, and each row's tensor."""
    limit = bucket_size(device)
    by_width = collections.defaultdict(list)
    for index, tensor in enumerate(tensors):
        for (piece,) in _cut(_in_memory_order([tensor]), limit):
            by_width[1 << (piece.numel() - 1).bit_length()].append((index, piece))
    for width, pieces in by_width.items():
        for start in range(0, len(pieces), limit // width):
            indices, batch = zip(*pieces[start : start + limit // width], strict=True)
            if len(batch) == 1:
                yield list(indices), batch[0].reshape(1, -1)
            else:
                zeros = batch[0].new_zeros(width // 2)
                parts = [part for piece in batch for part in (piece.reshape(-1), zeros[: width - piece.numel()])]
                yield list(indices), torch.cat(parts).view(-1, width)
