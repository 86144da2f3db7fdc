"""Residuals that can be computed a few rows at a time."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


class PerRow:
    """The residuals `function(*tensors)`, whose row i depends only on row i of the tensors, and on the weights.

    `LevenbergMarquardt` calls the function on a few rows at a time, so its time is linear in the rows and its memory
    hardly depends on them. Rows that turn out to be coupled, as by a mean over them, are an error.

    Args:
        function: It takes some rows of each tensor, and returns a tensor with as many rows, or a list or dict of such.
            It may call `torch.autograd.grad`.
        *tensors: The data, with equally many rows each.

    Example:
        >>> import torch
        >>> slope, x = torch.tensor(1.0, requires_grad=True), torch.linspace(0, 1, 100)
        >>> residuals = PerRow(lambda x, y: slope * x - y, x, 3 * x)
    """

    def __init__(self, function: Callable[..., Any], *tensors: Tensor) -> None:
        if not callable(function):
            raise TypeError(f"PerRow takes the function first, then its tensors, but got a {type(function).__name__}.")
        if not tensors or not all(isinstance(tensor, Tensor) and tensor.dim() for tensor in tensors):
            raise TypeError("PerRow takes one or more tensors with rows. Let the function capture anything else.")
        lengths = {len(tensor) for tensor in tensors}
        if len(lengths) > 1:
            raise ValueError(
                f"PerRow's tensors differ in their first dimension ({sorted(lengths)}). Let the function capture those "
                "that are not per row."
            )
        self.function = function
        self.tensors = tensors


def leaves(returned: Any, kinds: Any, expected: str) -> list[Any]:
    if isinstance(returned, kinds):
        return [returned]
    if isinstance(returned, float) and not math.isfinite(returned):  # How a closure says that it is not defined here.
        return [torch.tensor([returned])]
    if not isinstance(returned, list | tuple | Mapping):
        raise TypeError(f"{expected}, or a list or dict of those, but there is a {type(returned).__name__}.")
    items = returned.values() if isinstance(returned, Mapping) else returned
    return [leaf for item in items for leaf in leaves(item, kinds, expected)]


def real_vector(residuals: Tensor) -> Tensor:
    if residuals.is_complex():
        return torch.stack([residuals.real, residuals.imag], -1).flatten()
    if not residuals.is_floating_point():
        raise TypeError(f"Residuals must be real or complex numbers, not {residuals.dtype}.")
    return residuals.flatten()


def row_count(block: PerRow) -> int:
    return len(block.tensors[0])


def chunks(rows: int, most: int) -> Iterator[slice]:
    """Runs of equal length, so that none has a single row, which `squeeze()` in a function would lose."""
    count = -(-rows // max(most, 4))
    return itertools.starmap(slice, itertools.pairwise(rows * part // max(count, 1) for part in range(count + 1)))


@torch.enable_grad()
def take(block: PerRow, rows: slice | Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """A copy of some rows. An input that only awaits `autograd.grad` becomes a leaf of its own again."""
    return [
        tensor[rows].clone()
        if tensor.grad_fn is not None or any(tensor is parameter for parameter in parameters)
        else tensor.detach()[rows].clone().requires_grad_(tensor.requires_grad)
        for tensor in block.tensors
    ]


@torch.enable_grad()
def evaluate(function: Callable[..., Any], tensors: Sequence[Tensor]) -> Tensor:
    """The real residuals, as a matrix with a row for each row of the tensors."""
    rows = len(tensors[0])
    outputs = leaves(function(*tensors), Tensor, "PerRow's function must return a tensor")
    if not outputs or any(rows > 1 and output.shape[:1] != (rows,) for output in outputs):
        raise ValueError(
            f"PerRow's function got {rows} rows, but returned shapes {[tuple(output.shape) for output in outputs]}. "
            "It must return a row of residuals for each, with no sum or mean over the rows."
        )
    columns = [real_vector(output).view(rows, -1) for output in outputs]
    return columns[0] if len(columns) == 1 else torch.cat(columns, 1)
