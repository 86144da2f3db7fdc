"""A column of the Jacobian by finite differences, for where autograd multiplies 0 by infinity."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from surestep.distributed.ranks import Ranks

# The change in this rank's residuals over that in the variable, on the way to a value. None if that cannot be reached.
Secant = Callable[[float], Tensor | None]


def column(along: Secant, start: float, values: Tensor, eps: float, ranks: Ranks) -> Tensor:
    """The variable's size may be all offset, or next to 0, so try other widths if its residuals are not straight."""
    best = values * math.nan
    least_bend = math.inf
    for factor in (1, 1e-3, 1e3, 1e6):
        width = eps ** (1 / 3) * factor * (abs(start) or 1)
        first, second = (along(start + sign * width) for sign in (1, -1))
        if first is None or second is None:  # At a bound or an edge, take two moves on the other side.
            width *= -1 if first is None else 1
            first, second = along(start + width), along(start + width / 2)
            weight = -1.0
        else:
            weight = 0.5
        if first is None or second is None:
            continue
        mean = torch.lerp(second, first, weight)
        gap, size = ranks.sum_(torch.stack([(first - second).square().sum(), mean.square().sum()])).tolist()
        bend = math.sqrt(gap / size) if size else 1
        if bend < least_bend:
            best = mean
            least_bend = bend
        if bend < 60 * eps ** (1 / 3):
            break
    return best
