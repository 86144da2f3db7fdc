"""Overflow-safe norms of other orders than 2. They are rare, so only the reference backend has them."""

import collections
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from surestep.kernels.reference.buckets import buckets
from surestep.kernels.reference.verdict import moved

Combine = Callable[[Tensor], Tensor]


def _pieces(
    tensors: Sequence[Tensor], weights: Sequence[float] | None, wide: torch.dtype
) -> Iterator[tuple[float, Tensor]]:
    kinds = collections.defaultdict(list)
    for index, tensor in enumerate(tensors):
        kinds[tensor.device, tensor.dtype, 1.0 if weights is None else weights[index]].append([tensor])
    for (device, _, weight), rows in kinds.items():
        for bucket in buckets(rows, device):
            piece = bucket.read(0).resolve_conj()
            yield weight, torch.view_as_real(piece).to(wide) if piece.is_complex() else piece.to(wide)[:, None]


@torch.no_grad()
def p_norm(
    tensors: Sequence[Tensor],
    order: float,
    device: torch.device,
    wide: torch.dtype,
    weights: Sequence[float] | None = None,
    gather: Combine = lambda value: value,
) -> tuple[Tensor, Tensor]:
    """Return `(root, unit)`, whose product is the norm of positive `order` over strided tensors.

    Tensor i counts `weights[i]` times. `gather` stacks a value with those of other processes.
    """
    zero = torch.zeros((), dtype=wide, device=device)

    def collect(values: list[Tensor]) -> Tensor:
        return torch.stack([zero, *(moved(value, device, wide) for value in values)])

    peak = gather(collect([piece.abs().amax() for _, piece in _pieces(tensors, None, wide)]).amax()).amax()
    unit = torch.where(peak.isfinite() & (peak > 0), peak, zero + 1)
    terms = []
    for weight, piece in _pieces(tensors, weights, wide):
        ratios = piece / moved(unit, piece.device, wide)
        sizes = ratios[:, 0].abs() if ratios.size(1) == 1 else torch.hypot(*ratios.unbind(1))
        terms.append(sizes.amax() if order == math.inf else sizes.pow(order).sum() * weight)
    if order == math.inf:
        return gather(collect(terms).amax()).amax(), unit
    return gather(collect(terms).sum()).sum().pow(1 / order), unit
