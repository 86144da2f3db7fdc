"""Applies a rule in torch operations: clipping, exact weights, coded moments, and the skip."""

import functools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from surestep._torch.tensors import copy_each_
from surestep.kernels.interface import CODE_BLOCK
from surestep.kernels.reference import coding, rules
from surestep.kernels.reference.buckets import Bucket, bucket_size, buckets, memory_order
from surestep.kernels.reference.verdict import moved
from surestep.kernels.rules import Options, Rule, compute_dtype


class TorchUpdate:
    """One call's work. Its rows are `(weight, gradient, *moments, refinement if any)`."""

    def __init__(
        self,
        rule: Rule,
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        state: Sequence[Tensor],
        options: Options,
        verdict: Tensor | None,
        wide: torch.dtype,
    ) -> None:
        self._rule = rule
        self._device = params[0].device
        self._dtype = compute_dtype(params[0].dtype)
        width = len(state) // len(params)
        self._counters, *columns = (list(state[column::width]) for column in range(width))
        self._grids = columns.pop(len(rule.moments)) if rule.is_coded else []
        self._rows = list(zip(params, grads, *columns, strict=True))
        self._counts = torch.stack(self._counters) + rule.counts_steps
        count = self._counts.to(wide)
        least_eps, self._limit = rule.limits(self._dtype)
        lr = options.lr
        lr = moved(lr.reshape(()), self._device, wide) if isinstance(lr, Tensor) else count.new_full((), lr)
        self._options = options._replace(lr=lr, eps=max(options.eps, least_eps))
        logs = (math.log(beta) if beta else -math.inf for beta in options[1:4])
        self._per_parameter = torch.stack([count, *(-torch.expm1(count * log) for log in logs)])
        # A wider gradient is clipped before it is narrowed.
        self._grad_dtype = torch.promote_types(self._dtype, compute_dtype(grads[0].dtype))
        self._factors = None if verdict is None else verdict.to(self._grad_dtype)[1:3].unbind()
        self._skip = None if verdict is None else verdict[3] != 0

    def run(self, batched: bool) -> None:
        if self._rule.is_coded:
            for index in range(len(self._rows)):
                self._update_coded(index)
        else:
            for bucket in buckets(self._rows, self._device, join=batched):
                old = [bucket.read(column) for column in range(len(self._rows[0]))]
                self._write(bucket, old, self._applied(bucket, old, None))
        if self._rule.counts_steps:
            copy_each_(self._counters, list(self._unless_skipped(self._counts, self._counts - 1).unbind()))

    def _unless_skipped(self, new: Tensor, old: Tensor) -> Tensor:
        return new if self._skip is None else torch.where(self._skip, old, new)

    def _write(self, bucket: Bucket, old: Sequence[Tensor], new: dict[int, Tensor]) -> None:
        for column, values in new.items():
            bucket.write(column, self._unless_skipped(values, old[column]))

    def _each(self, bucket: Bucket, values: Tensor) -> Tensor:
        return bucket.spread(values.to(self._dtype)) if values.dim() else values.to(self._dtype)

    def _applied(self, bucket: Bucket, old: Sequence[Tensor], noise: Tensor | None) -> dict[int, Tensor]:
        """Return the new values by column."""
        stored_weight, stored, *moments = old
        refinement = moments.pop() if len(moments) > len(self._rule.moments) else None
        weight = stored_weight.to(self._dtype) if refinement is None else coding.refined(stored_weight, refinement)
        grad = stored = stored.to(self._grad_dtype)
        if self._factors is not None:
            grad = stored * self._factors[0] * self._factors[1]
        # The sum keeps an infinity from hiding.
        grad = (grad.clamp(-self._limit, self._limit) + (stored - stored)).to(self._dtype)
        numbers = self._per_parameter[:, bucket.row_indices[0] : bucket.row_indices[-1] + 1]
        step = rules.Step._make((*self._options, *numbers, functools.partial(self._each, bucket)))
        weight, moments = getattr(rules, self._rule.name)(weight, grad, moments, step)
        new = dict(enumerate(moments, start=2))
        if refinement is not None:
            new[0], new[len(old) - 1] = coding.split(weight, stored_weight.dtype, refinement.dtype, noise)
        elif self._rule.refinement is not None:
            new[0] = weight
        return new

    def _update_coded(self, index: int) -> None:
        order = memory_order(self._rows[index][2])  # Blocks follow the codes' memory.
        row = [tensor.permute(order) for tensor in self._rows[index]]
        flat = [tensor.reshape(-1) for tensor in row]
        for start, bucket in self._whole_blocks(index, flat):
            old = [bucket.read(column) for column in range(len(flat))]
            stop = start + len(old[0])
            grids = self._grids[index][start // CODE_BLOCK : -(-stop // CODE_BLOCK)]
            noise = coding.random_bits(torch.arange(start, stop, device=self._device), self._counts[index])
            new = self._applied(bucket, [*old[:2], *coding.decode(old[2], old[3], grids), *old[4:]], noise)
            new[2], new[3], new_grids = coding.encode(new[2], new[3], noise)
            self._write(bucket, old, new)
            grids.copy_(self._unless_skipped(new_grids, grids))
        for column, (tensor, values) in enumerate(zip(row, flat, strict=True)):
            if column != 1 and not tensor.is_contiguous():  # Flattening may have made a copy.
                tensor.copy_(values.view(tensor.shape).clone())

    def _whole_blocks(self, index: int, flat: Sequence[Tensor]) -> Iterator[tuple[int, Bucket]]:
        size = bucket_size(self._device)
        for start in range(0, len(flat[0]), size):
            bucket = Bucket()
            bucket.add(index, [values[start : start + size] for values in flat])
            yield start, bucket
