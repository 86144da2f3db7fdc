"""Runs backward over micro-batches so that the gradients add up to the full batch's.

The total count is known only after the last forward. Each part is therefore weighted against an estimate of it, and
what has been accumulated is corrected when the estimate moves. Gradients keep the size of a mean throughout; summing
first and dividing later would overflow float16.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from surestep import kernels
from surestep._torch_private import next_node_number
from surestep.kernels import reference
from surestep.runtime.ranks import Ranks
from surestep.training.batches import Parts
from surestep.training.losses import Loss, RowCounter, Weight, contribution, is_one, mute_if_empty, ratio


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
    """One step's sum over micro-batches, given as `parts`. `held` lists the gradients accumulated so far.

    With `ranks`, the last backward averages gradients over them, so the estimate becomes their mean count. `keep_graph`
    is for inputs with a history, which every backward passes through. A part's own graph goes with its loss.
    """

    def __init__(
        self,
        parts: Parts,
        counter: RowCounter,
        scale: Tensor | None,
        device: torch.device,
        held: Callable[[], list[Tensor]],
        wide: WideGradients | None,
        ranks: Ranks | None,
        *,
        keep_graph: bool,
    ) -> None:
        self._parts, self._scale, self._device = parts, scale, device
        self._all_rows, self._counter = sum(rows for _, rows in parts), counter
        self._held, self._wide, self._ranks, self._keep_graph = held, wide, ranks, keep_graph
        self._estimate: Weight = 0.0
        self._sums: bool | None = None
        self._added = self._rows_seen = 0
        self.count: Weight = 0.0
        self._loss: Tensor | None = None

    @property
    def loss(self) -> Tensor:
        """The mean loss; with ranks, a value whose mean over them is the loss."""
        return self._tensor(0.0) if self._loss is None else self._loss

    def _tensor(self, weight: Weight) -> Tensor:
        if isinstance(weight, Tensor):
            return weight
        return torch.full((), weight, dtype=kernels.wide_dtype(self._device), device=self._device)

    def add(self, forward: Callable[[], Loss]) -> None:
        first_node, loss = next_node_number(), forward()
        (batch, rows), last = self._parts[self._added], self._added == len(self._parts) - 1
        self._added += 1
        if self._sums not in (None, loss.is_sum):
            raise ValueError("loss_fn returned a mean for one micro-batch and (sum, count) for another. Choose one.")
        self._sums = loss.is_sum
        count = self._counter.counted(loss, batch, rows, self._device)
        self.count = self.count + count
        self._rows_seen += rows
        # The remaining rows are taken to count like those so far. That is exact for a plain mean, and in the end.
        estimate = self.count if last else ratio(self.count * self._all_rows, self._rows_seen)
        if last and self._ranks is not None:
            estimate = self._ranks.sum_(self._tensor(self.count) / self._ranks.size)
            self.count = estimate
        if self._added > 1:
            self._correct(ratio(self._estimate, estimate))
        self._estimate = estimate

        share = contribution(loss, count, estimate, self._device)
        self._loss = share if self._loss is None else self._loss + share
        if self._ranks is not None or isinstance(count, Tensor) or count:  # Ranks must meet in every backward.
            mute_if_empty(loss, count, first_node)
            self._backward(loss, count, estimate, reducing=last and self._ranks is not None)
        if last and self._wide is not None:
            self._wide.release()

    def _correct(self, factor: Weight) -> None:
        if is_one(factor):
            return
        self._loss = self.loss * factor
        if held := (self._held() if self._wide is None else list(self._wide.sums.values())):
            kernels.TensorList(held).scale_(reference.multiplier(self._tensor(factor)))

    def _backward(self, loss: Loss, count: Weight, estimate: Weight, *, reducing: bool) -> None:
        value, weight = loss.value, ratio(count, estimate)
        if not value.requires_grad:
            raise RuntimeError(
                "The loss does not depend on any trainable parameter. Check that the model is not frozen, and that "
                "loss_fn neither detaches the loss nor runs under no_grad."
            )
        wide = self._wide
        if wide is not None and reducing:
            wide.release()  # The wrapper reduces what it finds in `.grad`.
            wide = None
        # With wide sums the weight is applied in float32, where a small one cannot underflow.
        seed = weight if wide is None else ratio(count, count)
        if wide is not None and self._scale is not None:
            # A scale that suits the whole batch would overflow a part. A power of two rounds nothing.
            share = 2.0 ** (1 - len(self._parts).bit_length())
            seed, weight = seed * share, weight / share
        if loss.is_sum:
            seed = ratio(seed, count)
        if self._scale is not None:
            seed = self._scale if is_one(seed) else self._scale * seed
        if isinstance(seed, Tensor):
            value.backward(reference.moved(seed, value.device, value.dtype), self._keep_graph)
        else:
            value.backward(None if seed == 1 else torch.full_like(value, seed), self._keep_graph)
        if wide is not None:
            wide.absorb(weight)
