"""Weights micro-batches: each gradient is multiplied by its count, and divided by an estimate of the total count.

The total is known only after the last forward, and summing first and dividing later would overflow float16. So the
estimate is revised after each forward, the gradients are rescaled with it, and it ends exact. A pipeline's early stages
cannot learn of a revision in time, so there it stays fixed, and the verdict divides by the remainder.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import surestep.kernels as kernels
from surestep._torch.autograd import scalar_tail
from surestep._torch.tensors import is_dtensor
from surestep.distributed.named_sums import Sums
from surestep.kernels import reference
from surestep.loss.reading import LossTerm
from surestep.loss.weights import Weight, as_tensor, as_weight, is_one, ratio

NOT_TRAINABLE = (
    "The loss does not depend on any trainable parameter. Check that the model is not frozen, and that the loss is "
    "neither detached nor computed under no_grad."
)


class BatchLoss(NamedTuple):
    """What a forward and backward left, besides the gradients. Over ranks, the true values are the means.

    If `relative`, all three of loss, gradients and count were divided by one estimate of the count.
    """

    loss: Tensor
    count: Weight  # type: ignore[assignment]
    relative: bool = False
    is_known: bool = True  # A caller that never sees the loss gives NaN.
    metrics: Mapping[str, Sums] = {}


class Weighting:
    """Adds up one step's micro-batches, each divided by `estimate`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._kind: str | None = None
        self.total: Weight = 0.0
        self.estimate: Weight = 0.0
        self.count: Weight = 0.0

    @property
    def loss(self) -> Tensor:
        return as_tensor(self.total, self._device)

    def revise(self, estimate: Weight) -> Weight:
        """Take a new estimate, and return the factor by which the gradients so far must follow it."""
        factor = 1.0 if self._kind is None else ratio(self.estimate, estimate)
        if not is_one(factor):
            self.total = self.total * factor
        self.estimate = estimate
        return factor

    def add(self, loss: LossTerm, count: Weight) -> Weight:
        """Record a micro-batch's loss, and return its weight. The mean of nothing is NaN, and must add nothing."""
        kind = "a sum" if loss.is_total else "(sum, count)" if loss.is_sum and loss.source != "Loss" else "a mean"
        if self._kind not in (None, kind):
            raise ValueError(f"The loss is {self._kind} for one micro-batch and {kind} for another. Choose one.")
        is_first = self._kind is None
        self._kind = kind
        self.count = self.count + count
        weight = ratio(count, self.estimate)
        share = as_weight(loss.value, self._device)
        factor = ratio(1.0, self.estimate) if loss.is_sum else weight
        if isinstance(count, Tensor):
            share = as_tensor(share * factor, self._device)
            share = torch.where(count == 0, 0.0, share) + (count - count)  # A count of NaN must show.
        elif not is_one(factor) or count == 0:
            share = share * factor if count else 0.0
        self.total = share if is_first else self.total + share
        return weight


def seed_for(loss: LossTerm, count: Weight, weight: Weight, scale: Tensor | None) -> Weight:
    """Return the gradient that backward starts from, so that the micro-batch's mean counts `weight` times."""
    seed = ratio(weight, count) if loss.is_sum else weight
    if scale is not None:
        seed = scale if is_one(seed) else scale * seed
    return reference.moved(seed, loss.value.device, loss.value.dtype) if isinstance(seed, Tensor) else seed


def micro_batch_share(scale: Tensor | None, micro_batch_count: int) -> float:
    """Return a power of two near 1 / `micro_batch_count`, to multiply the loss scale by.

    A loss scale that suits the whole batch would overflow a micro-batch, and a power of two rounds nothing.
    """
    return 1.0 if scale is None else 2.0 ** (1 - micro_batch_count.bit_length())


def backward(terms: Sequence[tuple[LossTerm, Weight, Weight]], scale: Tensor | None, keep_graph: bool) -> None:
    """Run one backward for terms, each with its count and its weight."""
    values = []
    seeds = []
    for loss, count, weight in terms:
        if loss.value.requires_grad:
            seed = seed_for(loss, count, weight, scale)
            values.append(loss.value)
            seeds.append(seed if isinstance(seed, Tensor) else None if seed == 1 else torch.full_like(loss.value, seed))
    if not values:
        raise RuntimeError(NOT_TRAINABLE)
    torch.autograd.backward(values, seeds, keep_graph)


def backward_alone(loss: LossTerm, scale: Tensor | None, keep_graph: bool, device: torch.device) -> Tensor:
    """Run backward for a loss that needs no weight, and return a wide copy of its value."""
    value = loss.value
    if not value.requires_grad:
        raise RuntimeError(NOT_TRAINABLE)
    seed = None if scale is None else reference.moved(scale, value.device, value.dtype)
    torch.autograd.backward(value, seed, keep_graph)
    return wide_copy(value, device)


def wide_copy(value: Tensor, device: torch.device) -> Tensor:
    """Return a detached copy of a scalar, in the widest float dtype of `device`."""
    weight = as_weight(value, device)
    return weight.clone() if isinstance(weight, Tensor) else as_tensor(weight, device)


def mute_if_empty(loss: LossTerm, count: Weight, first_node: int) -> None:
    """Let a micro-batch that counts nothing run backward, although its loss may have divided by that count.

    Autograd nodes from before `first_node` may serve other micro-batches too, and are left alone.
    """
    if not isinstance(count, Tensor) and count:
        return

    def muted(grad: Tensor | None) -> Tensor | None:
        if grad is None or grad.dim() or is_dtensor(grad):
            return grad
        if isinstance(count, Tensor):
            return grad.masked_fill(reference.moved(count == 0, grad.device, torch.bool), 0)
        return torch.zeros_like(grad)

    for node in scalar_tail(loss.value, first_node):
        node.register_hook(lambda grads, _: tuple(map(muted, grads)))


def rescale_(gradients: Sequence[Tensor], factor: Weight, device: torch.device) -> None:
    if gradients:
        kernels.TensorList(gradients).scale_(reference.multiplier(as_tensor(factor, device)))
