"""The one rule that weights micro-batches: a part's gradient counts as its count over an estimate of the total.

The total is known only after the last forward, and summing first and dividing later would overflow float16. Where the
estimate can follow, it ends exact and the gradients are rescaled as it moves. A pipeline's early stages cannot learn of
that in time, so there it stays fixed, and the verdict divides by the remainder.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from surestep.kernels import reference
from surestep.kernels.backends import wide_dtype
from surestep.loss.reading import PartLoss, Weight, is_one, ratio


class BatchLoss(NamedTuple):
    """What a forward and backward left, besides the gradients. Over ranks, the true values are the means.

    If `relative`, all three of loss, gradients and count were divided by one estimate of the count.
    """

    loss: Tensor
    count: Weight  # type: ignore[assignment]
    relative: bool = False
    is_known: bool = True  # A caller that never sees the loss gives NaN.


def as_tensor(weight: Weight, device: torch.device) -> Tensor:
    return weight if isinstance(weight, Tensor) else torch.full((), weight, dtype=wide_dtype(device), device=device)


class Weighting:
    """Adds up one step's parts, each divided by `estimate`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._loss: Tensor | None = None
        self._is_sum: bool | None = None
        self.estimate: Weight = 0.0
        self.count: Weight = 0.0

    @property
    def loss(self) -> Tensor:
        return as_tensor(0.0, self._device) if self._loss is None else self._loss

    def revise(self, estimate: Weight) -> Weight:
        """Take a new estimate, and return the factor by which the gradients so far must follow it."""
        factor = 1.0 if self._loss is None else ratio(self.estimate, estimate)
        if not is_one(factor):
            self._loss = self.loss * factor
        self.estimate = estimate
        return factor

    def add(self, loss: PartLoss, count: Weight) -> Weight:
        """Book a part, and return the weight of its mean. The mean of nothing is NaN, and must add nothing."""
        if self._is_sum not in (None, loss.is_sum):
            raise ValueError("loss_fn returned a mean for one micro-batch and (sum, count) for another. Choose one.")
        self._is_sum, self.count, weight = loss.is_sum, self.count + count, ratio(count, self.estimate)
        share = reference.moved(loss.value.detach(), self._device, wide_dtype(self._device))
        factor = ratio(1.0, self.estimate) if loss.is_sum else weight
        if isinstance(count, Tensor):
            share = torch.where(count == 0, 0.0, share * factor) + (count - count)  # A count of NaN must show.
        elif not is_one(factor) or count == 0:
            share = share * factor if count else torch.zeros_like(share)
        self._loss = share if self._loss is None else self._loss + share
        return weight


def seed_for(loss: PartLoss, count: Weight, weight: Weight, scale: Tensor | None) -> Weight:
    """Return the gradient that backward starts from, so that the part's mean counts `weight` times."""
    seed = ratio(weight, count) if loss.is_sum else weight
    if scale is not None:
        seed = scale if is_one(seed) else scale * seed
    return reference.moved(seed, loss.value.device, loss.value.dtype) if isinstance(seed, Tensor) else seed


def backward_part(loss: PartLoss, count: Weight, weight: Weight, scale: Tensor | None, keep_graph: bool) -> None:
    if not loss.value.requires_grad:
        raise RuntimeError(
            "The loss does not depend on any trainable parameter. Check that the model is not frozen, and that "
            "the loss is neither detached nor computed under no_grad."
        )
    seed = seed_for(loss, count, weight, scale)
    if isinstance(seed, Tensor):
        loss.value.backward(seed, keep_graph)
    else:
        loss.value.backward(None if seed == 1 else torch.full_like(loss.value, seed), keep_graph)
