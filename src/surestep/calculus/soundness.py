"""Refuses functions whose derivatives would be silently wrong."""

from collections.abc import Collection, Hashable
from typing import Any

import torch
from torch import Tensor

from surestep._torch.nodes import dimensions_of, uses_own_statistics

# The sequences of operations that were seen to keep the rows apart. Seeing it costs two passes and a host read.
_row_wise: set[Hashable] = set()
_MOST_REMEMBERED = 1024


def require_constant(y: Tensor) -> None:
    """For a result that has no path to the input in the graph, which is right only if it is a constant."""
    if y.dim() and (y != y[:1]).any():
        raise ValueError(
            "The function's result differs between rows, but autograd does not connect it to x. Compute it from the "
            "tensor that the function is given, without .detach(), torch.no_grad() or NumPy."
        )


def require_sound(y: Tensor, x: Tensor, path: Collection[Any], order: int) -> None:
    normalizes = any(map(uses_own_statistics, path))
    operations = normalizes, *((node.name(), dimensions_of(node)) for node in path)
    if len(x) > 1 and y.numel() and operations not in _row_wise:
        if _mixes_rows(y, x):
            raise ValueError(
                "derivatives needs each row of the function's result to depend on the same row of x alone, but this "
                "function mixes the rows. Replace BatchNorm, and a mean, minimum or maximum over the rows, with fixed "
                "numbers."
            )
        if len(_row_wise) == _MOST_REMEMBERED:
            _row_wise.clear()
        _row_wise.add(operations)
    if normalizes and order > 1:
        raise ValueError(
            "torch cannot differentiate InstanceNorm three times, as training on a second derivative needs. Use "
            "LayerNorm or GroupNorm."
        )


def _mixes_rows(y: Tensor, x: Tensor) -> bool:
    """Whether the first row depends on the others, or they on it."""
    # Equal seeds would cancel in outputs that have a fixed sum.
    seeds = torch.arange(y.numel(), device=y.device).cos().to(y.dtype).reshape(y.shape)
    is_first = torch.arange(len(x), device=x.device) == 0
    for rows in (is_first, ~is_first):
        seed = seeds * rows.to(y.device).reshape(-1, *[1] * (y.dim() - 1))
        (gradient,) = torch.autograd.grad(y, x, seed, retain_graph=True, materialize_grads=True)
        if ((gradient.abs() > 0) & ~rows[:, None]).any():
            return True
    return False
