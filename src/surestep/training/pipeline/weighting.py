"""Weights the last stage's losses.

Earlier stages can't be told the batch's count in time. So each loss is divided by an estimate of it, which all
replicas share, and the verdict corrects the result.
"""

import torch
from torch import Tensor

from surestep.kernels import reference, wide_dtype
from surestep.training.losses import Loss, Weight, contribution, ratio
from surestep.training.measurement import Produced
from surestep.training.pipeline.topology import Topology


class Weighting:
    """`rows` holds each micro-batch's. `mean_rows` and `mean_targets` are a whole batch's, averaged over replicas."""

    def __init__(
        self,
        topology: Topology,
        rows: list[int],
        mean_rows: float,
        mean_targets: float,
        scale: Tensor | None,
        device: torch.device,
    ) -> None:
        self._topology, self._scale, self._device = topology, scale, device
        self._rows, self._mean_rows, self._mean_targets = rows, mean_rows, mean_targets
        self._estimate: Weight = 0.0
        self._undecided = True
        self._terms: list[tuple[Loss, Weight]] = []

    def _estimated(self, first: Loss, count: Weight, rows: int) -> Weight:
        if first.count is None:
            return self._mean_rows
        guess = self._mean_targets or self._mean_rows
        if self._scale is None:
            return guess
        # The targets may be far fewer than what the loss counts, and then scaled gradients would overflow.
        seen = ratio(count * sum(self._rows), rows)
        for ranks in self._topology.copies:
            seen = ranks.sum_((self._zero() + seen) / ranks.size)
        return seen.clamp(min=guess) if isinstance(seen, Tensor) else max(seen, guess)

    def _zero(self) -> Tensor:
        return torch.zeros((), dtype=wide_dtype(self._device), device=self._device)

    def weighted(self, loss: Loss, count: Weight) -> Tensor:
        """Book the next micro-batch, and return a float32 value with the gradient that it should add."""
        if self._undecided:
            self._estimate = self._estimated(loss, count, self._rows[len(self._terms)])
            # Parts that counted nothing commit to nothing, but replicas would have to agree on that.
            self._undecided = not (self._topology.copies or isinstance(count, Tensor) or count)
        self._terms.append((loss._replace(value=loss.value.detach()), count))
        seed = ratio(ratio(count, count) if loss.is_sum else count, self._estimate)
        if self._scale is not None:
            seed = seed * self._scale
        if isinstance(seed, Tensor):
            seed = reference.moved(seed, self._device, loss.value.dtype)
        return (loss.value * seed).float()

    def produced(self) -> Produced:
        # The verdict takes the mean over all ranks, of which only the last stage's have a loss.
        total = self._estimate / self._topology.pipeline.size
        loss = sum((contribution(loss, count, total, self._device) for loss, count in self._terms), self._zero())
        return Produced(loss, sum(ratio(count, total) for _, count in self._terms), relative=True)
