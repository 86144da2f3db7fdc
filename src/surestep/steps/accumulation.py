"""Runs backward over micro-batches so that the gradients add up to the full batch's."""

from collections.abc import Sequence

import torch
from torch import Tensor

import surestep.kernels as kernels
from surestep.distributed.replicas import Replicas
from surestep.kernels import reference
from surestep.loss.batches import Parts
from surestep.loss.reading import PartLoss, Weight, is_one, ratio
from surestep.loss.weighting import BatchLoss, Weighting, as_tensor, backward_part


class WideGradients:
    """Float32 sums of gradients. In 16 bits, the 257th equal term would add nothing."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self._params = params
        self.sums: dict[int, Tensor] = {}

    @torch.no_grad()
    def absorb(self, weight: Weight) -> None:
        for index, param in enumerate(self._params):
            if (grad := param.grad) is not None:
                param.grad = None
                term = grad.to(kernels.compute_dtype(grad.dtype))
                if not is_one(weight):
                    term = term * (weight.to(term.device) if isinstance(weight, Tensor) else weight)
                if (total := self.sums.get(index)) is not None:
                    term = term + total if total.is_sparse else total.add_(term)
                self.sums[index] = term

    def release(self) -> None:
        while self.sums:
            index, total = self.sums.popitem()
            param = self._params[index]
            param.grad = total.to(getattr(param, "grad_dtype", None) or param.dtype)


def needs_wide_sums(params: Sequence[Tensor]) -> bool:
    return any(param.dtype.itemsize == 2 and param.requires_grad for param in params)


class Accumulation:
    """One step's sum over micro-batches. The last backward averages over the ranks, so it goes by their mean count.

    `keep_graph` is for inputs with a history, which every backward passes through.
    """

    def __init__(
        self,
        parts: Parts,
        params: Sequence[Tensor],
        replicas: Replicas,
        scale: Tensor | None,
        device: torch.device,
        keep_graph: bool,
    ) -> None:
        self._params, self._replicas, self._scale, self._device = params, replicas, scale, device
        self._parts, self._keep_graph = len(parts), keep_graph
        self._all_rows, self._rows_seen = sum(rows for _, rows in parts), 0
        needs_sums = len(parts) > 1 and not replicas.fsdp and needs_wide_sums(params)
        self._wide = WideGradients(params) if needs_sums else None
        self._weighting = Weighting(device)

    def total(self) -> BatchLoss:
        return BatchLoss(self._weighting.loss, self._weighting.estimate)

    def add(self, loss: PartLoss, count: Weight, rows: int, *, last: bool) -> None:
        weighting, ranks, wide = self._weighting, self._replicas.ranks, self._wide
        self._rows_seen += rows
        estimate = weighting.count + count
        if not last:  # The remaining rows are taken to count like those so far. That is exact for a plain mean.
            estimate = ratio(estimate * self._all_rows, self._rows_seen)
        elif ranks.size > 1:
            estimate = ranks.sum_(as_tensor(estimate, self._device) / ranks.size)
        if not is_one(factor := weighting.revise(estimate)):
            self._rescale(factor)
        weight = weighting.add(loss, count)
        if wide is not None and last and ranks.group is not None:
            wide.release()  # The wrapper reduces what it finds in `.grad`.
            wide = None
        if ranks.group is not None or isinstance(count, Tensor) or count:  # Ranks must meet in every backward.
            if wide is None:
                backward_part(loss, count, weight, self._scale, self._keep_graph)
            else:
                # The weight is applied in float32, where a small one cannot underflow. A scale that suits the whole
                # batch would overflow a part, and a power of two rounds nothing.
                share = 1.0 if self._scale is None else 2.0 ** (1 - self._parts.bit_length())
                backward_part(loss, count, ratio(count, count) * share, self._scale, self._keep_graph)
                wide.absorb(weight / share)
        if wide is not None and last:
            wide.release()

    def _rescale(self, factor: Weight) -> None:
        held = self._replicas.held_gradients(self._params) if self._wide is None else list(self._wide.sums.values())
        if held:
            kernels.TensorList(held).scale_(reference.multiplier(as_tensor(factor, self._device)))
