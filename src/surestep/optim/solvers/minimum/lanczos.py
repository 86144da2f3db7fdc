"""Estimates the eigenvectors of the Hessian, scaled to a unit diagonal, from differences of the gradient."""

import math

import torch
from torch import Tensor

from surestep.optim.solvers.minimum.probe import Probe

_FEWEST = 32
_ALWAYS_WORTHWHILE = 100  # vectors
_WORTHWHILE_ELEMENTS = 2**22  # of all vectors. Their cost grows with the square of their number.
_MOST_ELEMENTS = 2**25  # for the sake of memory
_KEPT_IF_UNSURE = 4
_MISS_CHANCE = 1e-4
_PER_ENTRY = 16  # vectors on the tape. Kept one by one, they fragment the memory that the closure works in.


def eigenvectors(probe: Probe, units: Tensor, width: float) -> tuple[Tensor, Tensor, bool]:
    """Return eigenvalues, their vectors as rows, and whether no other direction can be flatter than them by much.

    `units` are moves of equal effect, and 0 for variables that stay. That needs a vector for each variable, unless
    fewer solve Hx = b for a random b. For then b has next to no part along an eigenvector whose value is not positive.
    """
    size = int(units.count_nonzero())
    worthwhile = max(_ALWAYS_WORTHWHILE, _WORTHWHILE_ELEMENTS // len(units))
    most = min(size, worthwhile, max(_KEPT_IF_UNSURE, _MOST_ELEMENTS // len(units)))
    vectors = units.new_zeros(most, len(units))
    matrix = units.new_zeros(most, most)
    product = torch.zeros_like(units)

    def extend(start: int, stop: int, rest: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        for row in range(start, stop):
            vectors[row], rest, matrix[: row + 1, row] = probe.once(_extend, probe, vectors[:row], rest, units, width)
        return vectors[start:stop].clone(), rest, matrix[:stop, start:stop].clone()

    count = 0
    check_at = min(_FEWEST, most)
    while count < most:
        start = count
        count = min(start + _PER_ENTRY, check_at)
        vectors[start:count], product, matrix[:count, start:count] = probe.once(extend, start, count, product)
        if count < check_at:
            continue
        check_at = min(count * 3 // 2, most)
        if count == size or probe.once(_is_enough, matrix[:count, :count], product, size):
            break
    values, rotation, _, is_complete = _spectrum(matrix[:count, :count], product, size)
    kept = count if is_complete else _KEPT_IF_UNSURE
    return values[:kept], rotation.T[:kept] @ vectors[:count], is_complete


def _extend(probe: Probe, vectors: Tensor, rest: Tensor, units: Tensor, width: float) -> tuple[Tensor, Tensor, Tensor]:
    """The next vector, the part of its product that is new, and the coefficients of the other parts."""
    if not rest.norm() > 1e-12:
        generator = torch.Generator().manual_seed(len(vectors))
        rest = torch.randn(len(units), generator=generator, dtype=units.dtype, device="cpu").to(units) * (units != 0)
    for _ in range(2):
        rest = rest - vectors @ rest @ vectors
        rest = rest / rest.norm()
    move = rest * units * width
    centre = probe.centre_for(move, probe.here)
    moved = probe.at(centre.position + move)
    product = ((moved.gradient - centre.gradient) * units / (2 * width)).nan_to_num_(0, 0, 0).clamp_(-1e6, 1e6)
    product *= moved.loss < math.inf
    column = torch.cat([vectors @ product, (rest @ product)[None]])
    return rest, product - column[:-1] @ vectors - column[-1] * rest, column


def _is_enough(matrix: Tensor, rest: Tensor, size: int) -> bool:
    values, _, error, is_complete = _spectrum(matrix, rest, size)
    return is_complete or values[0].item() < -error


def _spectrum(upper: Tensor, rest: Tensor, size: int) -> tuple[Tensor, Tensor, float, bool]:
    # In exact arithmetic the matrix is tridiagonal, so what lies beyond that measures the error.
    values, rotation = torch.linalg.eigh(upper.tril(1).T)
    error = 4 * upper.triu(2).norm(dim=0).max().item()
    residual = rest.norm().item() * (rotation[0] * rotation[-1] / values).sum().abs().item()
    is_solved = values[0].item() > error and residual * math.sqrt(size) < _MISS_CHANCE
    return values, rotation, error, is_solved or len(upper) == size
