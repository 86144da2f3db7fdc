"""The last pairs of L-BFGS in two matrices, and the direction from their compact representation.

Byrd, Nocedal and Schnabel, Representations of quasi-Newton matrices and their use in limited memory methods (1994).
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from surestep.optim.solvers.bfgs.curvature import Curvature, Pair
from surestep.optim.solvers.bfgs.products import add_rows_, add_then_dot_rows_, dot_rows

# A history_size beyond this often means "keep everything", so the matrices double from here as they fill.
_FIRST_CAPACITY = 128


@dataclass(eq=False, kw_only=True)
class History(Curvature):
    """A ring of at most `limit` pairs, one a row. Everything is indexed by row, and the first `count` are in use."""

    moves: Tensor  # S
    changes: Tensor  # Y
    inverse: Tensor  # R⁻¹, where R holds sᵢ·yⱼ if pair i is no newer than pair j, and else 0
    weights: Tensor  # sᵢ·yᵢ times the ratio of sizes that normalising took from the pair, over `scale`
    limit: int
    count: int = 0
    oldest: int = 0
    scale_blend: float = 0.0  # where `scale` lies between sᵀy/yᵀy (0) and |s|/|y| (1)

    KEYS: ClassVar = {
        **Curvature.KEYS,
        **{key: key for key in ("moves", "changes", "inverse", "weights", "limit", "count", "oldest")},
        "boldness": "scale_blend",
    }
    _SQUARE: ClassVar[tuple[str, ...]] = ("inverse",)

    def __post_init__(self) -> None:
        self._last_products: tuple[Tensor, float] | None = None  # S·g of the last direction, and g's unit
        self._column_due: Pair | None = None

    @classmethod
    def allocate(cls, like: Tensor, limit: int) -> "History":
        rows = min(limit, _FIRST_CAPACITY)
        large = {name: like.new_zeros(rows, len(like)) for name in ("moves", "changes")}
        small = {name: like.new_zeros(rows, rows) for name in cls._SQUARE}
        return cls(**large, **small, weights=like.new_zeros(rows), limit=limit)  # type: ignore[arg-type]

    def set_limit(self, limit: int) -> None:
        if limit != self.limit:
            self.limit = limit
            self._reallocate(min(limit, max(self.count, _FIRST_CAPACITY)))

    def forget(self) -> None:
        super().forget()
        self.count = self.oldest = 0
        self.inverse.zero_()
        self._last_products = self._column_due = None

    def learn(self, pair: Pair) -> None:
        self.finish()
        self._store(pair)
        self._column_due = pair

    def finish(self) -> None:
        if self._column_due is not None:
            self._extend_inverse(dot_rows(self.moves[: self.count], self._column_due.y), self._column_due)

    def direction(self, gradient: Tensor, room: tuple[Tensor, Tensor] | None) -> Tensor:
        moves = self.moves[: self.count]
        changes = self.changes[: self.count]
        inverse = self._inverse_in_use
        products = dot_rows(moves, gradient)
        self._derive_column(products)
        self._last_products = products, self.unit

        # Each loop of the usual two-loop recursion is one product with R⁻¹.
        first = inverse.mv(products)
        direction = gradient.neg_()
        residual = add_then_dot_rows_(direction, first, changes).addcmul_(self.weights[: self.count], first)
        return add_rows_(direction, inverse.T.mv(residual).neg_(), moves)

    @property
    def _inverse_in_use(self) -> Tensor:
        return self.inverse if self.count == self._capacity else self.inverse[: self.count, : self.count]

    @property
    def _capacity(self) -> int:
        return self.moves.shape[0]

    @property
    def _newest(self) -> int:
        return (self.oldest - 1) % self.count

    def _store(self, pair: Pair) -> None:
        # The usual scale, sᵀy/yᵀy, is often too small in the directions that no pair covers. Lean towards |s|/|y| while
        # the model's steps fall well short of the minimum on their lines, and back when they do not.
        shortfall = math.log(max(0.15, min(pair.predicted_curvature / 1.2, 2.7)))
        self.scale_blend = max(0.0, min(self.scale_blend + 0.1 * shortfall, 1.0))
        boost = (math.sqrt(pair.ss * pair.yy) / pair.sy) ** self.scale_blend
        scale = pair.scale / pair.final_curvature * boost
        shrink = self.scale / scale
        if not 1e-20 < shrink < 1e20:  # The old pairs describe another problem, and their weights would overflow.
            self.forget()
        if self.count == self._capacity < self.limit:
            self._reallocate(min(self.limit, 2 * self.count))
        if self.count:
            self.weights.mul_(shrink).clamp_(max=1e30)
        if self.count < self._capacity:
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
        if pair is not None and pair.measured and self._last_products is not None:
            before, unit = self._last_products
            if before.shape != products.shape:
                before = torch.nn.functional.pad(before, (0, 1))
            after = products if unit == self.unit else products * (self.unit / unit)
            self._extend_inverse((after - before).div_(pair.y_size), pair)
        self.finish()

    def _extend_inverse(self, column: Tensor, pair: Pair) -> None:
        """Give R⁻¹ the newest pair, whose column of R is S·y. Dropping the oldest only clears its row."""
        inverse = self._inverse_in_use
        row = self._newest
        inverse[row].zero_()
        inverse[:, row] = torch.addmv(column, inverse, column, beta=0, alpha=-1 / pair.sy)
        inverse[row, row] = 1 / pair.sy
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
        for name in self._SQUARE:
            fresh[name] = self.inverse.new_zeros(rows, rows)
            fresh[name][:count, :count] = getattr(self, name)[kept][:, kept]
        vars(self).update(fresh, count=count, oldest=0, _last_products=None)
