"""Columns of the Jacobian by finite differences, for where autograd multiplies 0 by infinity."""

import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from surestep.distributed.ranks import Ranks

# The change in this rank's residuals over a move of the variable. None if that move cannot be made.
Secant = Callable[[float], Tensor | None]


def column(along: Secant, start: float, values: Tensor, eps: float, ranks: Ranks) -> Tensor:
    """The variable's size may be all offset, or next to 0, so try other widths if its residuals are not straight."""
    best = values * math.nan
    least_bend = math.inf
    for factor, sign in itertools.product((1, 1e-3, 1e3, 1e6), (1, -1)):
        width = eps ** (1 / 3) * factor * sign * (abs(start) or 1)
        if (far := along(width)) is None or (near := along(width / 2)) is None:
            continue
        gap, size = ranks.sum_(torch.stack([(far - near).square().sum(), near.square().sum()])).tolist()
        bend = math.sqrt(gap / size) if size else 1
        if bend < least_bend:
            best = 2 * near - far
            least_bend = bend
        if bend < 15 * eps ** (1 / 3):
            break
    return best


def with_columns(chunks: Iterator[Tensor], axes: Tensor, columns: Tensor) -> Iterator[Tensor]:
    for chunk in chunks:
        yield chunk.index_copy(1, axes, columns[: len(chunk)])
        columns = columns[len(chunk) :]
