"""Counts and weights, which stay Python numbers wherever the host knows them. That is faster."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from surestep.distributed.dtensors import whole
from surestep.kernels import reference
from surestep.kernels.backends import wide_dtype
from surestep.runtime.readout import reads_are_free

Weight = float | Tensor


def is_one(weight: Weight) -> bool:
    return not isinstance(weight, Tensor) and weight == 1


def ratio(top: Weight, bottom: Weight) -> Weight:
    """Divide, giving 0 where nothing was counted."""
    if isinstance(bottom, Tensor):
        return torch.where(bottom == 0, 0.0, top / bottom)
    return top / bottom if bottom else 0.0


def as_tensor(weight: Weight, device: torch.device) -> Tensor:
    return (
        weight if isinstance(weight, Tensor) else torch.scalar_tensor(weight, dtype=wide_dtype(device), device=device)
    )


def as_weight(value: Tensor, device: torch.device) -> Weight:
    """Return a scalar as a number, unless the host would have to wait for it. Else it is a wide tensor on `device`.

    A non-finite one stays a tensor too, so that `explain()` can follow it back.
    """
    if reads_are_free(value.device) and math.isfinite(number := value.item()):
        return number
    return reference.moved(value.detach(), device, wide_dtype(device))


def as_count(count: Any, device: torch.device) -> Weight:
    """Check a user's count, and return it as a float, or as a tensor if reading it would make the host wait."""
    if isinstance(count, Tensor) and count.numel() == 1:
        count = whole(count)
        if not (count.is_cpu and reads_are_free(count.device)):
            count = reference.moved(count.detach().reshape(()), device, wide_dtype(device))
            return count.masked_fill(count < 0, torch.nan)  # The host can't be told, so the step overflows.
        count = count.item()
    elif not isinstance(count, (int, numbers.Real)):
        found = f"a tensor of shape {tuple(count.shape)}" if isinstance(count, Tensor) else repr(count)
        raise TypeError(
            f'A loss\'s count must be one number, not {found}. Return other results as {{"loss": loss, "name": value}}.'
        )
    number = float(count)
    if number < 0:
        raise ValueError(f"A loss's count must be zero or more, not {number}.")
    # Weights that came out non-finite belong to a bad batch, which the tensor path turns into a skip.
    return number if number - number == 0 else torch.full((), torch.nan, dtype=wide_dtype(device), device=device)
