"""Adds up named losses and metrics over micro-batches, so that their means are exact."""

import operator
from collections.abc import Mapping

import torch
from torch import Tensor

from surestep.distributed.collective_trace import Collective
from surestep.distributed.named_sums import NamedSums, Sums
from surestep.distributed.strategies.base import Strategy
from surestep.loss.reading import LossTerm
from surestep.loss.weights import Weight, as_tensor, as_weight, ratio

# A row has the sum of a mean, its count, a sum that stays one, and in how many micro-batches the name occurred.
WIDTH = 4


class MetricAccumulator:
    """Keeps a row of running sums for each name, which `means` turns into results."""

    def __init__(self, device: torch.device, copies: int = 1) -> None:
        """`copies` is how many ranks see the same rows."""
        self._device = device
        self._copies = copies
        self.rows: dict[str, Sums] = {}

    def add(self, terms: Mapping[str, LossTerm], counts: Mapping[str, Weight]) -> None:
        for name, term in terms.items():
            count = counts[name]
            number = as_weight(term.value, self._device)
            total = number if term.is_sum else number * count
            # The mean of nothing is NaN, and must add nothing.
            if isinstance(count, Tensor):
                total = torch.where(count == 0, 0.0, total)
            elif not count:
                total = 0.0
            row = (0.0, 0.0, total / self._copies, 1.0) if term.is_total else (total, count, 0.0, 1.0)
            self.rows[name] = list(map(operator.add, self.rows[name], row)) if name in self.rows else row


class TermCounts:
    """Adds up the counts of a loss's named terms over the ranks."""

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self._names = NamedSums(strategy.ranks, WIDTH)

    def of(self, counted: MetricAccumulator, device: torch.device) -> dict[str, Weight]:
        """Return each term's count over the whole batch, as the mean over the ranks."""
        totals: Mapping[str, Sums] = counted.rows
        if self._strategy.ranks.size > 1:
            like = as_tensor(0.0, device)
            collective = Collective("terms", lambda _: self._names.total({}, like))
            totals = self._strategy.trace.run(collective, lambda: self._names.total(counted.rows, like))
        return {name: count / self._strategy.ranks.size for name, (_, count, _, _) in totals.items()}


def means(rows: Mapping[str, Sums]) -> dict[str, Weight]:
    """Return each name's value from its sums.

    A name that occurred nowhere is left out or, where only the device knows, NaN.
    """
    found: dict[str, Weight] = {}
    for name, (summed, count, total, present) in rows.items():
        value = ratio(summed, count) + total
        if isinstance(present, Tensor):
            found[name] = torch.where(present == 0, torch.nan, value)
        elif present:
            found[name] = value
    return found
