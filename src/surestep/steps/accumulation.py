"""Runs backward over micro-batches so that the gradients add up to the full batch's."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

import surestep.kernels as kernels
from surestep.diagnose.replay import Pass
from surestep.distributed.named_sums import Sums
from surestep.distributed.strategies.base import Strategy
from surestep.kernels.backends import wide_dtype
from surestep.loss.counting import LossCounter
from surestep.loss.reading import LossTerm
from surestep.loss.weighting import (
    NOT_TRAINABLE,
    BatchLoss,
    Weighting,
    backward,
    micro_batch_share,
    mute_if_empty,
    rescale_,
)
from surestep.loss.weights import Weight, as_tensor, is_one, ratio
from surestep.runtime.flags import Flag, any_of
from surestep.runtime.readout import reads_are_free

if TYPE_CHECKING:
    from surestep.steps.compiling.computed import ComputedGradients

_ROUNDING = 1e-6  # A fractional count in float32 may come from kernels that add in any order.
SAME_TWICE = (
    "Named terms are counted by an extra forward, so loss_fn must give the same twice. Draw from the global random "
    "streams, or outside loss_fn."
)


class WideGradients:
    """Float32 sums of gradients. In 16 bits, the 257th equal term would add nothing."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self._params = params
        self.sums: dict[int, Tensor] = {}

    @torch.no_grad()
    def absorb(self, weight: Weight) -> None:
        """Move each `.grad` into its sum, multiplied by `weight`."""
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
        """Move the sums back into `.grad`."""
        while self.sums:
            index, total = self.sums.popitem()
            param = self._params[index]
            param.grad = total.to(getattr(param, "grad_dtype", None) or param.dtype)


def needs_wide_sums(params: Sequence[Tensor]) -> bool:
    return any(param.dtype.itemsize == 2 and param.requires_grad for param in params)


class Accumulation:
    """Runs one step's backward passes, each weighted by its micro-batch's count.

    The last backward averages over the ranks, so it uses their mean count. `keep_graph` is for inputs with a history,
    which every backward passes through.
    """

    def __init__(
        self,
        rows: Sequence[int],
        run: Pass,
        strategy: Strategy,
        counter: LossCounter,
        device: torch.device,
        keep_graph: bool,
    ) -> None:
        self._params = run.params
        self._scale = run.scale
        self._strategy = strategy
        self._counter = counter
        self._device = device
        self._keep_graph = keep_graph
        self._micro_batch_count = len(rows)
        self._all_rows = sum(rows)
        self._rows_seen = 0
        needs_sums = len(rows) > 1 and not strategy.gathers_shards and needs_wide_sums(run.params)
        self._wide = WideGradients(run.params) if needs_sums else None
        self._weightings: dict[str, Weighting] = {}
        self._count: Weight = 0.0
        self._has_trained = False
        self._is_miscounted: Flag = False
        # Named terms go by their counts over the whole batch, which must be set before the first backward.
        self.term_counts: Mapping[str, Weight] | None = None

    def total(self, metrics: Mapping[str, Sums]) -> BatchLoss:
        first, *others = [weighting.total for weighting in self._weightings.values()] or [0.0]
        loss = as_tensor(sum(others, first), self._device)
        if isinstance(self._is_miscounted, Tensor):
            loss = loss.masked_fill(self._is_miscounted, math.nan)
        return BatchLoss(loss, self._count, metrics=metrics)

    def add(
        self,
        terms: Mapping[str, LossTerm],
        counts: Mapping[str, Weight],
        rows: int,
        first_node: int,
        computed: "ComputedGradients | None",
        *,
        last: bool,
    ) -> None:
        """Weight one micro-batch's terms, and run their backward."""
        if terms and ("" in terms) != (self.term_counts is None):
            raise ValueError("loss_fn returned named terms for one micro-batch and one loss for another. Choose one.")
        on_ranks = self._strategy.ranks.group is not None
        weighted = []
        for name, loss in terms.items():
            count = counts[name]
            weighting = self._weightings.get(name) or self._weightings.setdefault(name, Weighting(self._device))
            if loss.is_total or name:
                weighting.revise(self._fixed_estimate(name, loss))
                self._count = self._count + count
            else:
                self._update_estimate(weighting, count, rows, last)
            weight = weighting.add(loss, count)
            if on_ranks or isinstance(count, Tensor) or count:  # Ranks must meet in every backward.
                mute_if_empty(loss, count, first_node)
                weighted.append((loss, count, weight))
        if self._wide is not None and last and on_ranks:
            self._wide.release()  # The wrapper reduces what it finds in `.grad`.
            self._wide = None
        # A micro-batch may hold constant terms alone, as long as some other micro-batch trains.
        trains = any(loss.value.requires_grad for loss, _, _ in weighted) if computed is None else bool(computed.pairs)
        if weighted and (trains or on_ranks or "" in terms):
            self._strategy.backward(functools.partial(self._backward, weighted, computed))
            self._has_trained = True
        elif on_ranks:
            raise ValueError("On several ranks, every micro-batch needs a term. Return one with a count of 0.")
        if self._wide is not None and last:
            self._wide.release()

    def _fixed_estimate(self, name: str, loss: LossTerm) -> Weight:
        """Return the divisor of a sum or a named term, which is known before the first backward."""
        if loss.is_total:
            return 1 / self._strategy.data_ranks
        assert self.term_counts is not None
        if name not in self.term_counts:
            raise ValueError(f"The term {name!r} was missing when the batch was counted. {SAME_TWICE}")
        return self.term_counts[name]

    def _update_estimate(self, weighting: Weighting, count: Weight, rows: int, last: bool) -> None:
        """Revise the estimate of the total count, and rescale the gradients so far to match."""
        self._rows_seen += rows
        estimate = weighting.count + count
        if not last:  # The remaining rows are taken to count like those so far. That is exact for a plain mean.
            estimate = ratio(estimate * self._all_rows, self._rows_seen) if self._rows_seen else estimate
        elif self._strategy.ranks.size > 1:
            estimate = self._mean_over_ranks(estimate)
        self._count = estimate
        factor = weighting.revise(estimate)
        if not is_one(factor):
            held = self._strategy.held_gradients(self._params) if self._wide is None else list(self._wide.sums.values())
            rescale_(held, factor, self._device)

    def _mean_over_ranks(self, count: Weight) -> Weight:
        """Return the mean of the ranks' counts.

        The same collective shows whether a mean's size, both in all and per row, differs between the ranks.
        """
        ranks = self._strategy.ranks
        rows, sizes = self._counter.first_means or (0, [])
        size = sum(sizes)
        per_row = ratio(size, rows)
        known = [0.0 if isinstance(count, Tensor) else count, bool(rows), size, size**2, per_row, per_row**2]
        own = torch.tensor(known, dtype=wide_dtype(self._device), device="cpu")
        own = own.to(self._device, non_blocking=self._device.type == "cuda")
        total = self._strategy.sum_in_pass(torch.cat([count[None], own[1:]]) if isinstance(count, Tensor) else own)
        count, seen, size, size_squared, per_row, per_row_squared = (
            total.tolist() if reads_are_free(self._device) else total
        )
        if rows:
            self._counter.warn_of_uneven_rows(
                (seen * size_squared > size**2 * (1 + 1e-12)) & (seen * per_row_squared > per_row**2 * (1 + 1e-12))
            )
        mean = count / ranks.size
        return mean if isinstance(mean, Tensor) or math.isfinite(mean) else as_tensor(mean, self._device)

    def _backward(self, terms: list[tuple[LossTerm, Weight, Weight]], computed: "ComputedGradients | None") -> None:
        later: Weight = 1.0
        if self._wide is not None and len(terms) == 1 and (computed is None or self.term_counts is None):
            # The weight is applied in float32, where a small one cannot underflow.
            ((loss, count, weight),) = terms
            share = micro_batch_share(self._scale, self._micro_batch_count)
            terms = [(loss, count, ratio(count, count) * share)]
            later = weight / share
        if computed is None:
            backward(terms, self._scale, self._keep_graph)
        else:
            computed.backward(terms, self._keep_graph)
        if self._wide is not None:
            self._wide.absorb(later)

    def finish(self) -> None:
        """Check that something was trained and that the counts held, and reduce the gradients over the ranks."""
        if not self._has_trained and (isinstance(self._count, Tensor) or self._count):
            raise RuntimeError(NOT_TRAINABLE)
        if self._strategy.ranks.size == 1:  # Only one process's own numbers can be compared without a collective.
            for name, announced in (self.term_counts or {}).items():
                self._require_same_count(name, announced)
        self._strategy.reduce_gradients(self._params)

    def _require_same_count(self, name: str, announced: Weight) -> None:
        found = self._weightings[name].count if name in self._weightings else 0.0
        gap = announced - found
        differs = (announced != 0) & ((gap > _ROUNDING * announced) | (gap < -_ROUNDING * announced))
        if isinstance(differs, Tensor):  # The host can't be told in time, so the step overflows.
            self._is_miscounted = any_of([self._is_miscounted, differs])
            self._counter.warn_of_miscount(f"The term {name!r} had another count in each pass. {SAME_TWICE}", differs)
        elif differs:
            raise ValueError(
                f"The term {name!r} counted {announced:g} in one pass and {found:g} in the next. {SAME_TWICE}"
            )
