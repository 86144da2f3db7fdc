"""Norm, scale and update in torch operations. Other backends follow this order of operations."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from surestep.kernels.interface import BIN_UNIT, Operands
from surestep.kernels.reference.buckets import buckets, padded_matrices
from surestep.kernels.reference.update import TorchUpdate
from surestep.kernels.rules import Options, Rule, compute_dtype


def _binned_square_sums(values: Tensor, wide: torch.dtype) -> Tensor:
    """Return square sums for each row of a matrix."""
    if wide == torch.float64 and values.dtype != wide:  # These squares can neither overflow nor underflow.
        return torch.nn.functional.pad(values.to(wide).square().sum(1, keepdim=True), (1, 1))
    values = values.to(wide)
    unit = BIN_UNIT[wide]
    peak = values.abs().amax(1, keepdim=True)
    high = peak > math.sqrt(unit)
    low = peak < 1 / math.sqrt(unit)
    one = torch.ones_like(peak)
    total = (values * torch.where(high, one / unit, torch.where(low, one * unit, one))).square().sum(1, keepdim=True)
    return torch.where(torch.cat([low, ~(low | high), high], dim=1), total, one * 0)


class TorchKernels:
    """See `Kernels`. Without `batched`, an update takes one tensor at a time."""

    def __init__(self, device: torch.device, wide: torch.dtype, *, batched: bool = True) -> None:
        self._device = device
        self._wide = wide
        self._batched = batched

    @torch.no_grad()
    def square_sums(self, tensors: Operands, per_tensor: bool) -> Tensor:
        matrices: Iterable[tuple[list[int], Tensor]]
        if per_tensor:
            matrices = padded_matrices(tensors.tensors, self._device)
        else:
            matrices = (([0], bucket.read(0)[None]) for bucket in buckets(zip(tensors.tensors), self._device))
        found: list[list[Tensor]] = [[] for _ in range(len(tensors.tensors) if per_tensor else 1)]
        for indices, matrix in matrices:
            for index, row in zip(indices, _binned_square_sums(matrix, self._wide).unbind(), strict=True):
                found[index].append(row)
        sums = torch.zeros(len(found), 3, dtype=self._wide, device=self._device)
        totals = [torch.stack(rows).sum(0) if len(rows) > 1 else rows[0] if rows else sums[0] for rows in found]
        sums.copy_(torch.stack(totals))  # Copying keeps the result a plain tensor when the inputs are subclasses.
        return sums

    @torch.no_grad()
    def scale_(self, tensors: Operands, verdict: Tensor) -> None:
        dtype = compute_dtype(tensors.tensors[0].dtype)
        _, first, second, skip = verdict.to(dtype)
        keep = (skip != 0) | ((first == 1) & (second == 1))
        for bucket in buckets(([tensor] for tensor in tensors.tensors), self._device):
            values = bucket.read(0)
            bucket.write(0, torch.where(keep, values, (values.to(dtype) * first * second).to(values.dtype)))

    def load_rule(self, rule: Rule) -> None:
        self._rule = rule

    @torch.no_grad()
    def update_(
        self, params: Operands, grads: Operands, state: Operands, options: Options, verdict: Tensor | None
    ) -> None:
        update = TorchUpdate(self._rule, params.tensors, grads.tensors, state.tensors, options, verdict, self._wide)
        update.run(self._batched)
