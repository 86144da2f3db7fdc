"""The last pairs of L-BFGS in two matrices, and the direction from their compact representation.

Byrd, Nocedal and Schnabel, Representations of quasi-Newton matrices and their use in limited memory methods (1994).
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from surestep.optim.quasi_newton.curvature import Curvature, Pair
from surestep.optim.quasi_newton.products import add_rows_, add_then_dot_rows_, dot_rows

# A history_size beyond this often means "keep everything", so the matrices double from here as they fill.
_FIRST_CAPACITY = 128


@dataclass(eq=False, kw_only=True)
class History(Curvature):
    """A ring of at most `limit` pairs, one a row. Everything is indexed by row, and the first `count` are in use."""

    moves: Tensor  # S
    changes: Tensor  # Y
    cross: Tensor  # sᵢ·yⱼ, wherever pair i is no newer than pair j
    weights: Tensor  # sᵢ·yᵢ times the ratio of sizes that normalising took from the pair, over `scale`
    limit: int
    count: int = 0
    oldest: int = 0
    boldness: float = 0.0

    def __post_init__(self) -> None:
        self._last_products: tuple[Tensor, float] | None = None  # S·g of the last direction, and g's unit
        self._column_due: Pair | None = None

    @classmethod
    def allocate(cls, like: Tensor, limit: int) -> "History":
        rows = min(limit, _FIRST_CAPACITY)
        large = {name: like.new_zeros(rows, len(like)) for name in ("moves", "changes")}
        small = {name: like.new_zeros(rows, rows) for name in cls._square_fields()}
        return cls(**large, **small, weights=like.new_zeros(rows), limit=limit)  # type: ignore[arg-type]

    @classmethod
    def _square_fields(cls) -> list[str]:
        return ["cross"]

    def set_limit(self, limit: int) -> None:
        if limit != self.limit:
            self.limit = limit
            self._reallocate(min(limit, max(self.count, _FIRST_CAPACITY)))

    def forget(self) -> None:
        super().forget()
        self.count = self.oldest = 0
        self._last_products = self._column_due = None

    def learn(self, pair: Pair) -> None:
        self.finish()
        self._store(pair)
        self._column_due = pair

    def finish(self) -> None:
        if self._column_due is not None:
            self._set_column(dot_rows(self.moves[: self.count], self._column_due.y))

    def direction(self, gradient: Tensor, room: tuple[Tensor, Tensor] | None) -> Tensor:
        count, shift = self.count, self.oldest
        moves, changes = self.moves[:count], self.changes[:count]
        products = dot_rows(moves, gradient)
        self._derive_column(products)
        self._last_products = products, self.unit

        # The two loops of the usual recursion are two triangular solves, with the pairs in order of age.
        triangle = self.cross[:count, :count].roll((-shift, -shift), (0, 1))
        first = torch.linalg.solve_triangular(triangle, products.roll(-shift)[:, None], upper=True)[:, 0].roll(shift)
        residual = add_then_dot_rows_(gradient, -first, changes).addcmul_(self.weights[:count], first, value=-1)
        second = torch.linalg.solve_triangular(triangle, residual.roll(-shift)[None], upper=True, left=False)
        return add_rows_(gradient, second[0].roll(shift), moves, beta=-1)

    @property
    def _newest(self) -> int:
        return (self.oldest - 1) % self.count

    def _store(self, pair: Pair) -> None:
        # The usual scale, sᵀy/yᵀy, is often timid in the directions that no pair covers. Lean towards |s|/|y| while
        # the model's steps fall well short of the minimum on their lines, and back when they do not.
        shortfall = math.log(max(0.15, min(pair.predicted_curvature / 1.2, 2.7)))
        self.boldness = max(0.0, min(self.boldness + 0.1 * shortfall, 1.0))
        boost = (math.sqrt(pair.ss * pair.yy) / pair.sy) ** self.boldness
        scale = pair.scale / pair.final_curvature * boost
        shrink = self.scale / scale
        if not 1e-20 < shrink < 1e20:  # The old pairs describe another problem, and their weights would overflow.
            self.forget()
        if self.count == len(self.moves) < self.limit:
            self._reallocate(min(self.limit, 2 * self.count))
        if self.count:
            self.weights.mul_(shrink).clamp_(max=1e30)
        if self.count < len(self.moves):
            self.count += 1
        else:
            self.oldest = (self.oldest + 1) % self.count
        row = self._newest
        self.moves[row] = pair.s
        self.changes[row] = pair.y
        self.weights[row] = pair.yy / boost
        self.scale = scale

    def _derive_column(self, products: Tensor) -> None:
        """Get S·y as the change in S·g, which spares a pass over S."""
        pair = self._column_due
        if pair is None or self._last_products is None or not pair.measured:
            self.finish()
            return
        before, unit = self._last_products
        column = products * (self.unit / unit)
        column[: len(before)] -= before
        self._set_column(column.div_(pair.y_size))

    def _set_column(self, column: Tensor) -> None:
        assert self._column_due is not None
        column[self._newest] = self._column_due.sy
        self.cross[: self.count, self._newest] = column
        self._last_products = self._column_due = None

    def _reallocate(self, rows: int) -> None:
        """Move the newest pairs that fit into matrices of that many rows."""
        count = min(self.count, rows)
        kept = (torch.arange(self.count - count, self.count, device=self.moves.device) + self.oldest) % self.count
        fresh = {}
        for name in ("moves", "changes", "weights"):
            old = getattr(self, name)
            fresh[name] = old.new_zeros(rows, *old.shape[1:])
            torch.index_select(old, 0, kept, out=fresh[name][:count])
        for name in self._square_fields():
            fresh[name] = self.cross.new_zeros(rows, rows)
            fresh[name][:count, :count] = getattr(self, name)[kept][:, kept]
        vars(self).update(fresh, count=count, oldest=0, _last_products=None)
