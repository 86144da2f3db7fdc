"""Norm, scale and Adan in torch operations. Other backends follow this order of operations."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from surestep._torch.tensors import copy_each_
from surestep.kernels.interface import BIN_UNIT, EPS_FLOOR, GRADIENT_LIMIT, AdanOptions, Operands, compute_dtype
from surestep.kernels.reference.buckets import buckets, padded_matrices
from surestep.kernels.reference.verdict import moved


def _binned_square_sums(values: Tensor, wide: torch.dtype) -> Tensor:
    """Return square sums for each row of a matrix."""
    if wide == torch.float64 and values.dtype != wide:  # These squares can neither overflow nor underflow.
        return torch.nn.functional.pad(values.to(wide).square().sum(1, keepdim=True), (1, 1))
    values, unit = values.to(wide), BIN_UNIT[wide]
    peak = values.abs().amax(1, keepdim=True)
    high, low = peak > math.sqrt(unit), peak < 1 / math.sqrt(unit)
    one = torch.ones_like(peak)
    total = (values * torch.where(high, one / unit, torch.where(low, one * unit, one))).square().sum(1, keepdim=True)
    return torch.where(torch.cat([low, ~(low | high), high], dim=1), total, one * 0)


def _adan_rule(
    weight: Tensor, grad: Tensor, moments: list[Tensor], per_step: Tensor, decay: Tensor | None, options: AdanOptions
) -> list[Tensor]:
    """Return the new moments, then the new weight."""
    _, beta1, beta2, beta3, eps, _, _ = options
    mean, mean_diff, mean_square, neg_previous = moments
    mean_rate, diff_rate, root_correction, is_first = per_step
    diff = torch.where(is_first != 0, 0.0, grad + neg_previous)
    ahead = grad + beta2 * diff
    mean = beta1 * mean + (1 - beta1) * grad
    mean_diff = beta2 * mean_diff + (1 - beta2) * diff
    mean_square = beta3 * mean_square + (1 - beta3) * (ahead * ahead)
    denominator = mean_square.sqrt() * root_correction + max(eps, EPS_FLOOR[weight.dtype])
    change = (mean_rate * mean + diff_rate * mean_diff) / denominator
    if decay is not None:
        change = change + decay * weight
    return [mean, mean_diff, mean_square, -grad, weight - change]


def _adan_coefficients(steps: Tensor, options: AdanOptions, wide: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the (4, parameters) numbers that depend on the step count, and the share of a weight that decays."""
    count = (steps + 1).to(wide)
    if isinstance(options.lr, Tensor):
        rate = moved(options.lr.reshape(()), steps.device, wide)
    else:
        rate = count.new_full((), options.lr)
    if not options.no_prox:
        rate = rate / (1 + rate * options.weight_decay)
    first, second, third = (
        -torch.expm1(count * (math.log(beta) if beta else -math.inf))
        for beta in (options.beta1, options.beta2, options.beta3)
    )
    per_step = [rate / first, rate * options.beta2 / second, 1 / third.sqrt(), (steps == 0).to(wide)]
    return torch.stack(per_step), rate * options.weight_decay


class TorchKernels:
    """See `Kernels`. Without `batched`, Adan takes one tensor at a time."""

    def __init__(self, device: torch.device, wide: torch.dtype, *, batched: bool = True) -> None:
        self._device, self._wide, self._batched = device, wide, batched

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

    @torch.no_grad()
    def adan_(
        self, params: Operands, grads: Operands, state: Operands, options: AdanOptions, verdict: Tensor | None
    ) -> None:
        dtype, width = compute_dtype(params.tensors[0].dtype), len(state.tensors) // len(params.tensors)
        step_counts, *state_columns = (state.tensors[column::width] for column in range(width))
        steps = torch.stack(list(step_counts))
        per_step, decay = (numbers.to(dtype) for numbers in _adan_coefficients(steps, options, self._wide))
        grad_dtype = torch.promote_types(dtype, compute_dtype(grads.tensors[0].dtype))  # A wider one is clipped first.
        if verdict is not None:
            _, first, second, flag = verdict.to(grad_dtype)
            skip = flag != 0
        limit = GRADIENT_LIMIT[dtype]

        rows = zip(*state_columns, params.tensors, grads.tensors, strict=True)
        for bucket in buckets(rows, self._device, join=self._batched):
            *old, stored = (bucket.read(column) for column in range(width + 1))
            stored = stored.to(grad_dtype)
            grad = stored if verdict is None else stored * first * second
            grad = (grad.clamp(-limit, limit) + (stored - stored)).to(dtype)  # The sum keeps an infinity from hiding.
            weight = old[-1].to(dtype)
            if has_master := len(old) == 6:  # A weight that was changed from outside wins over its master.
                weight = torch.where(old[4].to(old[5].dtype) == old[5], old[4], weight)
            new = _adan_rule(
                weight, grad, old[:4], bucket.spread(per_step), decay if options.weight_decay else None, options
            )
            if has_master:
                new.append(new[-1].to(old[-1].dtype))
            for column, (before, after) in enumerate(zip(old, new, strict=True)):
                bucket.write(column, after if verdict is None else torch.where(skip, before, after))

        steps = steps + 1 if verdict is None else torch.where(skip, steps, steps + 1)
        copy_each_(list(step_counts), list(steps.unbind()))
