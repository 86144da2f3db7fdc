"""The residuals' linear model at one point, and the damped problem min ‖r + Jδ‖² + ‖damping·δ‖² on it."""

import abc
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from surestep.distributed.ranks import Ranks
from surestep.optim.solvers.memory import require_room

# Up to this many variables, J is factored by QR, which loses half as many digits as JᵀJ and takes twice as long.
FEW_VARIABLES = 256
_KEPT_ELEMENTS = 2**24
_GRAM_BLOCK = 192
_MOST_REFINEMENTS = 12
_REFINED = 1e-3  # of the first error
_COLUMN_BLOCK = 512  # A wide J may fill most of the memory, so it is never copied whole.


class Damped(NamedTuple):
    """Both leave the variables that are held at 0."""

    move: Tensor
    solve: Callable[[Tensor], Tensor]  # (JᵀJ + damping²)⁻¹·vector, with more damping where rounding needs it


class Linear(abc.ABC):
    gradient: Tensor  # Jᵀr
    norms: Tensor  # of J's columns
    data_rows: Tensor  # How many rows of J and r are not all 0, as those are that a mask hides.
    own_rows: list[Tensor] | None = None  # This rank's J, unless it is too large to keep.

    def without_rows(self) -> "Linear":
        self.own_rows = None
        return self

    @abc.abstractmethod
    def gram_times(self, move: Tensor) -> Tensor:
        """JᵀJ·move."""

    @abc.abstractmethod
    def decrease(self, move: Tensor) -> float:
        """By how much the model's sum of squares falls."""

    @abc.abstractmethod
    def damped(self, units: Tensor, damping: float) -> Damped | None:
        """Damp `move / units` by the root of `damping`. A unit of 0 holds its variable. None if rounding wins."""

    @abc.abstractmethod
    def spectrum(self, columns: Tensor) -> tuple[Tensor, Tensor, float]:
        """Of these columns, scaled to 1: the singular values, right singular vectors as rows, and their resolution."""


class Rows(Linear):
    """J and r themselves, or their triangular factor."""

    def __init__(self, matrix: Tensor, residuals: Tensor) -> None:
        self._matrix = matrix
        self._residuals = residuals
        self.gradient = residuals @ matrix
        self.norms = _column_norms(matrix)
        self._outer: tuple[Tensor, Tensor] | None = None  # the units, and the scaled J·Jᵀ

    def gram_times(self, move: Tensor) -> Tensor:
        return self._matrix @ move @ self._matrix

    def decrease(self, move: Tensor) -> float:
        change = self._matrix @ move
        return -change.dot(2 * self._residuals + change).item()

    def damped(self, units: Tensor, damping: float) -> Damped | None:
        if len(units) > FEW_VARIABLES:
            return self._damped_by_rows(units, damping)
        size = len(units)
        ridge = torch.where(units == 0, 1, torch.full_like(units, damping**0.5)).diag()
        top = torch.column_stack([self._matrix * units, self._residuals])
        # Heavy rows go first, or QR loses the light ones.
        stacked = torch.cat([top, torch.nn.functional.pad(ridge, (0, 1))][:: 1 if damping < 1 else -1])
        factor = torch.linalg.qr(stacked, mode="r").R
        upper = factor[:size, :size]
        move = -units * torch.linalg.solve_triangular(upper, factor[:size, size:], upper=True)[:, 0]
        return Damped(move, lambda vector: units * _solve(upper.T, units * vector))

    def _damped_by_rows(self, units: Tensor, damping: float) -> Damped | None:
        """With fewer residuals than variables, J·Jᵀ is the smaller matrix to factor."""
        matrix = self._matrix
        if self._outer is None or not torch.equal(self._outer[0], units):
            self._outer = None
            outer = matrix.new_zeros(len(matrix), len(matrix))
            for block, own in zip(matrix.split(_COLUMN_BLOCK, 1), units.split(_COLUMN_BLOCK), strict=True):
                _add_lower_gram_(outer, (block * own).T)
            self._outer = units, outer
        if (lower := _cholesky(self._outer[1].clone(), damping)) is None:
            return None

        def solve(vector: Tensor) -> Tensor:
            scaled = units * (units * vector)
            return (scaled - units * (units * (_solve(lower, matrix @ scaled) @ matrix))) / damping

        return Damped(-units * (units * (_solve(lower, self._residuals) @ matrix)), solve)

    def spectrum(self, columns: Tensor) -> tuple[Tensor, Tensor, float]:
        _, values, vectors = torch.linalg.svd(
            (self._matrix / self.norms)[:, columns].nan_to_num_(0), full_matrices=False
        )
        return values, vectors, torch.finfo(values.dtype).eps


class Gram(Linear):
    """The lower triangle of JᵀJ, and Jᵀr. Where J is kept too, it resolves what rounding has taken from JᵀJ."""

    def __init__(self, lower: Tensor, gradient: Tensor, ranks: Ranks) -> None:
        self._lower = lower.tril_()
        self._ranks: Ranks | None = ranks
        self.gradient = gradient
        self.norms = lower.diagonal().sqrt()

    def without_rows(self) -> Linear:
        self._ranks = None  # A process group cannot be copied.
        return super().without_rows()

    def gram_times(self, move: Tensor) -> Tensor:
        if self.own_rows is None or self._ranks is None:
            return self._lower @ move + move @ self._lower - self._lower.diagonal() * move
        return self._ranks.sum_(sum((rows @ move @ rows for rows in self.own_rows), torch.zeros_like(move)))

    def decrease(self, move: Tensor) -> float:
        return -move.dot(2 * self.gradient + self.gram_times(move)).item()

    def damped(self, units: Tensor, damping: float) -> Damped | None:
        scaled = (self._lower * units).mul_(units[:, None])
        # With less than this on its diagonal, rounding leaves JᵀJ indefinite.
        least = scaled.diagonal() * (8 * len(units) ** 0.5 * torch.finfo(scaled.dtype).eps)
        is_refined = self.own_rows is not None and bool(least.max() > damping)
        if (lower := _cholesky(scaled, least.clamp(min=damping) if is_refined else damping)) is None:
            return None

        def solve(vector: Tensor) -> Tensor:
            return units * _solve(lower, units * vector)

        def times(vector: Tensor) -> Tensor:
            return units * self.gram_times(units * vector) + damping * vector

        if not is_refined:
            return Damped(-solve(self.gradient), solve)
        return Damped(-units * _conjugate_gradients(times, lower, units * self.gradient), solve)

    def spectrum(self, columns: Tensor) -> tuple[Tensor, Tensor, float]:
        scaled = (self._lower / self.norms / self.norms[:, None]).nan_to_num_(0)
        squares, vectors = torch.linalg.eigh(scaled[columns[:, None], columns])
        return squares.clamp(min=0).sqrt(), vectors.T, torch.finfo(squares.dtype).eps ** 0.5


def linearize(chunks: Iterable[Tensor], residuals: Tensor, size: int, counts: list[int], ranks: Ranks) -> Linear:
    """From this rank's residuals and its chunks of J. `counts` has the number of residuals on each rank."""
    is_wide = size > max(FEW_VARIABLES, sum(counts))
    kept = ranks.together(lambda: list(chunks)) if sum(counts) * size <= _KEPT_ELEMENTS and not is_wide else None
    data_rows = residuals.new_zeros(1)
    pairs = _with_residuals(chunks if kept is None else kept, residuals, data_rows)
    linear: Linear
    if size <= FEW_VARIABLES:
        factor = ranks.together(lambda: _triangle(map(torch.column_stack, pairs), residuals, size))
        factor = _triangle(ranks.stack(factor), residuals, size) if ranks.size > 1 else factor
        linear = Rows(factor[:, :size], factor[:, size])
    elif is_wide:
        table = residuals.new_zeros(sum(counts), size + 1)
        own = table.split(counts)[ranks.rank]
        ranks.together(lambda: _fill_(own, pairs))
        ranks.sum_(table)
        linear = Rows(table[:, :size], table[:, size])
        kept = [own[:, :size]]
    else:
        table = ranks.sum_(ranks.together(lambda: _gram_and_gradient(pairs, residuals, size)))
        linear = Gram(table[:size], table[size], ranks)
    linear.own_rows = kept
    linear.data_rows = ranks.sum_(data_rows)
    return linear


def _with_residuals(chunks: Iterable[Tensor], residuals: Tensor, data_rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    for chunk in chunks:
        data_rows += len(chunk) - (~chunk[residuals[: len(chunk)] == 0].any(1)).sum()
        yield chunk, residuals[: len(chunk)]
        residuals = residuals[len(chunk) :]


def _fill_(table: Tensor, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    for chunk, residuals in pairs:
        torch.column_stack([chunk, residuals], out=table[: len(chunk)])
        table = table[len(chunk) :]


def _triangle(blocks: Iterable[Tensor], like: Tensor, size: int) -> Tensor:
    """The R of the QR decomposition of [J r]."""
    factor = like.new_zeros(size + 1, size + 1)
    for block in blocks:
        factor = torch.linalg.qr(torch.cat([block, factor]), mode="r").R
    return factor


def _gram_and_gradient(pairs: Iterable[tuple[Tensor, Tensor]], like: Tensor, size: int) -> Tensor:
    table = like.new_zeros(size + 1, size)
    for chunk, residuals in pairs:
        _add_lower_gram_(table[:size], chunk)
        table[size].addmv_(chunk.T, residuals)
    return table


def require_memory(count: int, whole_count: int, size: int, device: torch.device) -> None:
    """For `count` residuals, of which `whole_count` come as one tensor."""
    side = min(count, size)
    least = 8 * (side * size + 3 * side * side + min(count * size, _KEPT_ELEMENTS))
    purpose = f"LevenbergMarquardt needs the Jacobian of {count:,} residuals by {size:,} parameters"
    require_room(least, device, purpose, "Use fewer residuals in each step, or LBFGS on their sum of squares.")
    remedy = "Return them as PerRow(function, *tensors), which takes a few rows at a time, or use LBFGS."
    require_room(least + 8 * 3 * whole_count * size, device, purpose, remedy)


def _column_norms(matrix: Tensor) -> Tensor:
    """The squares of a column in very small or large units would leave the range."""
    largest = torch.linalg.vector_norm(matrix, torch.inf, dim=0).clamp(min=torch.finfo(matrix.dtype).tiny)
    # In place, since small results between large temporaries would keep the allocator from reusing those.
    for block, own in zip(matrix.split(_COLUMN_BLOCK, 1), largest.split(_COLUMN_BLOCK), strict=True):
        own.mul_(torch.linalg.vector_norm(block / own, dim=0))
    return largest


def _add_lower_gram_(gram: Tensor, rows: Tensor) -> None:
    """torch has no symmetric product. Blocks up to the diagonal save nearly half of a general one."""
    for start in range(0, len(gram), _GRAM_BLOCK):
        stop = start + _GRAM_BLOCK
        gram[start:stop, :stop].addmm_(rows[:, start:stop].T, rows[:, :stop])


def _cholesky(gram: Tensor, damping: Tensor | float) -> Tensor | None:
    """Reads the lower triangle, and overwrites the diagonal."""
    gram.diagonal().add_(damping)
    lower, failed = torch.linalg.cholesky_ex(gram)
    return None if failed else lower


def _solve(lower: Tensor, vector: Tensor) -> Tensor:
    halfway = torch.linalg.solve_triangular(lower, vector[:, None], upper=False)
    return torch.linalg.solve_triangular(lower.T, halfway, upper=True)[:, 0]


def _conjugate_gradients(times: Callable[[Tensor], Tensor], lower: Tensor, rest: Tensor) -> Tensor:
    """Solve times(x) = rest, given the Cholesky factor of a nearby matrix."""
    solution = torch.zeros_like(rest)
    direction = _solve(lower, rest)
    first = error = rest.dot(direction).item()
    for _ in range(_MOST_REFINEMENTS):
        if not error > first * _REFINED:
            break
        product = times(direction)
        length = error / direction.dot(product)
        solution += length * direction
        rest = rest - length * product
        preconditioned = _solve(lower, rest)
        previous = error
        error = rest.dot(preconditioned).item()
        direction = preconditioned + error / previous * direction
    return solution
