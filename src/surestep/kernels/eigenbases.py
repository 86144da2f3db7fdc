"""Eigenvectors of batches of symmetric matrices, by columns and with the largest eigenvalue first.

Where a matrix is singular, rounding alone would pick the vectors of its null space, and two runs that differ in the
last bit would part at once. So those vectors are chosen by a rule. A row of zeros keeps its own unit
vector, exactly. Otherwise Adam would turn what leaks into it into full steps for weights that have had no gradient.
"""

import collections
import contextlib
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from surestep.kernels.orthogonal import batch_length

# An eigenvalue below this share of the largest counts as zero. QR magnifies rounding, which float64 can allow for.
_NOISE = {torch.float32: 1e-6, torch.float64: 1e-11}

# From matrices and their old bases: new bases, and for each new column the old one whose place it takes.
Method = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def decomposed(matrices: Tensor, bases: Tensor) -> tuple[Tensor, Tensor]:
    """Find the bases afresh. QR fills columns of zeros from the other columns alone."""
    values, vectors = torch.linalg.eigh(matrices)
    is_used = _used_rows(matrices)
    found, _ = _qr((vectors * (_is_signal(values)[:, None] & is_used)).flip(2), is_used)
    return found, _unchanged_order(bases)


def iterated(matrices: Tensor, bases: Tensor) -> tuple[Tensor, Tensor]:
    """Improve the bases by one power iteration. A column that would come out as noise stays near its old self."""
    products = matrices @ bases
    values = (products * bases).sum(1)
    is_used = _used_rows(matrices)
    ranks = values * _is_signal(values)
    if not is_used.all():
        ranks = ranks.where((bases * is_used).any(1), -1)
    order = ranks.argsort(dim=1, descending=True, stable=True)
    columns = order[:, None].expand_as(bases)
    products = products.gather(2, columns)
    found, triangles = _qr(products, is_used)
    is_signal = _is_signal(triangles.diagonal(dim1=1, dim2=2).abs())
    if not is_signal.all():
        found, _ = _qr(torch.where(is_signal[:, None], products, bases.gather(2, columns)), is_used)
    return found, order


def renewed(method: Method, stacks: Sequence[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
    """Apply a method to stacks of lower triangles and of their bases, small ones of one size together."""
    kinds = collections.defaultdict(list)
    for index, (triangles, _) in enumerate(stacks):
        kinds[triangles.size(1), index // batch_length(triangles.device, triangles.numel())].append(index)
    found: dict[int, tuple[Tensor, Tensor]] = {}
    for indices in kinds.values():
        triangles, bases = map(torch.cat, zip(*(stacks[index] for index in indices), strict=True))
        mirrored = triangles.tril(-1).mT
        results = _unless_failed(method, triangles.tril_().add_(mirrored), bases)
        counts = [stacks[index][0].size(0) for index in indices]
        found |= zip(indices, zip(*(each.split_with_sizes(counts) for each in results), strict=True), strict=True)
    return [found[index] for index in range(len(stacks))]


def _unless_failed(method: Method, matrices: Tensor, bases: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix for which the method fails keeps its old basis. The host waits."""
    with contextlib.suppress(RuntimeError):  # It did not converge, or ran out of memory.
        try:
            found, order = method(matrices, bases)
        except NotImplementedError:  # MPS lacks some decompositions.
            found, order = (each.to(bases.device) for each in method(matrices.cpu(), bases.cpu()))
        if math.isfinite(found.sum()):
            return found, order
    if len(matrices) == 1:
        return bases, _unchanged_order(bases)
    each = [_unless_failed(method, *pair) for pair in zip(matrices.split(1), bases.split(1), strict=True)]
    return torch.cat([basis for basis, _ in each]), torch.cat([order for _, order in each])


def _used_rows(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=1, dim2=2)[:, :, None] != 0


def _qr(columns: Tensor, is_used: Tensor) -> tuple[Tensor, Tensor]:
    """Unused rows go last, where Householder's reflections mix them with no others."""
    if is_used.all():
        return torch.linalg.qr(columns)
    rows = is_used.argsort(dim=1, descending=True, stable=True).expand_as(columns)
    found, triangles = torch.linalg.qr(columns.gather(1, rows))
    return found.scatter(1, rows, found), triangles


def _is_signal(values: Tensor) -> Tensor:
    return values > values.amax(1, keepdim=True) * _NOISE[values.dtype]


def _unchanged_order(bases: Tensor) -> Tensor:
    return torch.arange(bases.size(1), device=bases.device).expand(bases.shape[:2])
