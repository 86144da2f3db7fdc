"""Adds up named losses and metrics over micro-batches, so that their means are exact."""

import operator
from collections.abc import Mapping

import torch
from torch import Tensor

from surestep.distributed.named_sums import Sums
from surestep.kernels import reference
from surestep.kernels.backends import wide_dtype
from surestep.loss.reading import PartLoss
from surestep.loss.weights import Weight, ratio
from surestep.runtime.readout import reads_are_free

# A row has the sum of a mean, its count, a sum that stays one, and in how many parts the name occurred.
WIDTH = 4


class MetricAccumulator:
    def __init__(self, device: torch.device, copies: int = 1) -> None:
        """`copies` is how many ranks see the same rows."""
        self._device = device
        self._copies = copies
        self.rows: dict[str, Sums] = {}

    def add(self, parts: Mapping[str, PartLoss], counts: Mapping[str, Weight]) -> None:
        for name, part in parts.items():
            count = counts[name]
            value = part.value.detach()
            number = (
                value.item()
                if reads_are_free(value.device)
                else reference.moved(value, self._device, wide_dtype(self._device))
            )
            total = number if part.is_sum else number * count
            # The mean of nothing is NaN, and must add nothing.
            total = torch.where(count == 0, 0.0, total) if isinstance(count, Tensor) else total if count else 0.0
            row = (0.0, 0.0, total / self._copies, 1.0) if part.is_total else (total, count, 0.0, 1.0)
            self.rows[name] = list(map(operator.add, self.rows[name], row)) if name in self.rows else row


def means(rows: Mapping[str, Sums]) -> dict[str, Weight]:
    """A name that occurred nowhere is left out or, where only the device knows, NaN."""
    found: dict[str, Weight] = {}
    for name, (summed, count, total, present) in rows.items():
        value = ratio(summed, count) + total
        if isinstance(present, Tensor):
            found[name] = torch.where(present == 0, torch.nan, value)
        elif present:
            found[name] = value
    return found
