"""The direction of L-BFGS-B: a Cauchy point chooses the variables to hold, and the model is minimised over the rest.

Byrd, Lu, Nocedal and Zhu (1995), with the projection of Morales and Nocedal (2011). In units of `scale` the model's
Hessian is B = I - Wᵀ·middle⁻¹·W, where W is Y stacked on S.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from surestep.optim.solvers.bfgs.curvature import Pair
from surestep.optim.solvers.bfgs.history import History
from surestep.optim.solvers.bfgs.products import add_rows_, dot_rows
from surestep.optim.solvers.flat import widen

# The Cauchy point is nearly always among the first few breakpoints. Each stage costs one host read.
_BREAKPOINT_STAGES = (64, 4096, math.inf)
_BLOCK_COLUMNS = 8192
_FEW_COLUMNS = 256


@dataclass(eq=False, kw_only=True)
class BoundedHistory(History):
    """A history that also keeps S·Yᵀ, S·Sᵀ and Y·Yᵀ."""

    cross: Tensor
    move_gram: Tensor
    change_gram: Tensor

    _SQUARE: ClassVar = ("inverse", "cross", "move_gram", "change_gram")
    KEYS: ClassVar = History.KEYS | {key: key for key in _SQUARE}

    def __post_init__(self) -> None:
        super().__post_init__()
        self._last_free: tuple[Tensor, Tensor] | None = None  # the last free variables, and W·Wᵀ over their columns

    def forget(self) -> None:
        super().forget()
        self._last_free = None

    def _reallocate(self, rows: int) -> None:
        super()._reallocate(rows)
        self._last_free = None

    def learn(self, pair: Pair) -> None:
        self._store(pair)
        count = self.count
        row = self._newest
        moves = self.moves[:count]
        changes = self.changes[:count]
        self.cross[row, :count] = dot_rows(changes, pair.s)
        self.cross[:count, row] = dot_rows(moves, pair.y)
        self.cross[row, row] = pair.sy
        self._extend_inverse(self.cross[:count, row], pair)
        self.move_gram[row, :count] = self.move_gram[:count, row] = dot_rows(moves, pair.s)
        self.change_gram[row, :count] = self.change_gram[:count, row] = dot_rows(changes, pair.y)
        if self._last_free is not None:
            free, gram = self._last_free
            growth = count - len(gram) // 2
            gram = pad(gram.view(2, count - growth, 2, -1), (0, growth, 0, 0, 0, growth)).view(2 * count, -1)
            for index, vector in ((row, pair.y), (count + row, pair.s)):
                gram[index] = gram[:, index] = self._times(vector * free)
            self._last_free = free, gram

    def direction(self, gradient: Tensor, room: tuple[Tensor, Tensor] | None) -> Tensor:
        assert room is not None
        down, up = room
        middle, gram = self._small_matrices()
        cauchy = (gradient * -self._cauchy_time(gradient, room, middle)).clamp_(down, up)
        held = (cauchy <= down) | (cauchy >= up)
        free_gram = self._free_gram(~held, gram)
        if free_gram is gram:
            minimum = super().direction(gradient.clone(), None)
        else:
            products = self._times(torch.where(held, cauchy, -gradient))
            solution = torch.linalg.solve_ex(middle - free_gram, products)[0].to(gradient.dtype).to(gradient.device)
            on_changes, on_moves = solution.chunk(2)
            minimum = add_rows_(-gradient, on_changes, self.changes[: self.count])
            minimum = torch.where(held, cauchy, add_rows_(minimum, on_moves, self.moves[: self.count]))

        # If projecting the minimum turns the move uphill, go towards it only as far as the first bound.
        projected = minimum.clamp(down, up)
        onward = minimum - cauchy
        fraction = torch.where(projected == minimum, 1, (projected - cauchy) / onward).min()
        shortened = torch.addcmul(cauchy, onward, fraction).clamp_(down, up)
        return torch.where(gradient.dot(projected) < 0, projected, shortened)

    def _small_matrices(self) -> tuple[Tensor, Tensor]:
        """`middle` and W·Wᵀ."""
        count = self.count
        cross, moves, changes = (widen(m[:count, :count]) for m in (self.cross, self.move_gram, self.change_gram))
        rank = (torch.arange(count, device=cross.device) - self.oldest) % count
        newer = cross * (rank[:, None] > rank)
        middle = _symmetric(-widen(self.weights[:count]).diag(), newer, moves)
        return middle, _symmetric(changes, cross, moves)

    def _cauchy_time(self, gradient: Tensor, room: tuple[Tensor, Tensor], middle: Tensor) -> float:
        """The first local minimum of the model along clamp(-t·gradient), which bends at each variable's breakpoint."""
        times = (torch.where(gradient > 0, *room) / -gradient).masked_fill_(gradient == 0, math.inf)
        middle_inverse = torch.linalg.inv_ex(middle)[0]
        for stage in _BREAKPOINT_STAGES:
            ends, columns = times.topk(int(min(stage, len(times))), largest=False)
            time, last_end = self._walk(gradient, ends, columns, middle_inverse).tolist()
            if time < math.inf or last_end == math.inf or len(columns) == len(times):
                break
        return min(time, last_end, torch.finfo(gradient.dtype).max)

    def _walk(self, gradient: Tensor, ends: Tensor, columns: Tensor, middle_inverse: Tensor) -> Tensor:
        """Examine the segments that end at the given breakpoints. Return the minimum's time (or inf) and the last end.

        On a segment the move is `stopped + t·velocity`, so the model's slope is linear in t. Running sums give the
        coefficients of all segments at once.
        """
        # Summed from the far end, the speed suffers no cancellation when a few variables hold most of the gradient.
        later_gradient = gradient.index_fill(0, columns, 0)
        speed = widen(later_gradient.square().sum())
        velocity = -self._times(later_gradient)
        ends = widen(ends)
        slopes = widen(gradient[columns])
        blocks = [slice(start, start + _BLOCK_COLUMNS) for start in range(0, len(columns), _BLOCK_COLUMNS)]
        velocities_after = [velocity]
        for block in blocks[:0:-1]:
            velocities_after.append(velocities_after[-1] - self._columns(columns[block]).T @ slopes[block])
        speeds = speed + _suffix_sums(slopes.square())
        starts = torch.cat([ends.new_zeros(1), ends[:-1]])

        stopped_before = torch.zeros_like(velocity)
        candidates = []
        for block in blocks:
            shares = self._columns(columns[block]) * -slopes[block, None]
            velocities = velocities_after.pop() + _suffix_sums(shares)
            travelled = shares * ends[block, None].nan_to_num(posinf=0)
            stopped = torch.cat([stopped_before[None], travelled]).cumsum(0)
            stopped_before = stopped[-1]
            bent = velocities @ middle_inverse
            curvature = (speeds[block] - (bent * velocities).sum(1)).maximum(
                torch.finfo(ends.dtype).eps * speeds[block]
            )
            flat_at = (
                ((speeds[block] + (bent * stopped[:-1]).sum(1)) / curvature).nan_to_num(nan=0).maximum(starts[block])
            )
            candidates.append(flat_at.masked_fill(flat_at >= ends[block], math.inf).min())
        return torch.stack([torch.stack(candidates).min(), ends[-1]])

    def _times(self, vector: Tensor) -> Tensor:
        """W·vector."""
        return widen(torch.cat([dot_rows(rows[: self.count], vector) for rows in (self.changes, self.moves)]))

    def _columns(self, columns: Tensor) -> Tensor:
        """The given columns of W, as rows."""
        return widen(torch.cat([rows[: self.count].index_select(1, columns) for rows in (self.changes, self.moves)])).T

    def _free_gram(self, free: Tensor, whole: Tensor) -> Tensor:
        """W·Wᵀ over the free columns; `whole` itself if all are. Only those that changed sides need be visited."""
        was_free, gram = self._last_free or (torch.ones_like(free), whole)
        free_count, changed_count = torch.stack([free.sum(), (free != was_free).sum()]).tolist()
        if free_count == len(free):
            self._last_free = None
            return whole
        if free_count <= max(changed_count, _FEW_COLUMNS):  # Summing afresh is cheap, and free of cancellation.
            was_free = torch.zeros_like(free)
            gram = torch.zeros_like(whole)
        for columns in (free != was_free).nonzero()[:, 0].split(_BLOCK_COLUMNS):
            block = self._columns(columns)
            gram = gram.addmm(block.T * (2 * widen(free[columns]) - 1), block)
        self._last_free = (free, gram) if free_count > _FEW_COLUMNS else None
        return gram


def _symmetric(top_left: Tensor, bottom_left: Tensor, bottom_right: Tensor) -> Tensor:
    return torch.cat([torch.cat([top_left, bottom_left.T], 1), torch.cat([bottom_left, bottom_right], 1)])


def _suffix_sums(values: Tensor) -> Tensor:
    return values.flip(0).cumsum(0).flip(0)
