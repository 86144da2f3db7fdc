"""What one call of the closure returned: the residuals' values, and their derivatives a chunk at a time."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from surestep._torch.autograd import leaves_behind
from surestep.optim.solvers.flat import FlatView, narrow, widen
from surestep.optim.solvers.least_squares.jacobian import jacobian_of, pulled_back
from surestep.optim.solvers.least_squares.per_row import PerRow, chunks, evaluate, leaves, real_vector, row_count, take
from surestep.optim.solvers.least_squares.row_jacobians import RowJacobians

_FORWARD_ROWS = 4096
_CHUNK_ELEMENTS = 2**20  # of the Jacobian
_SAMPLE_ROWS = 32
# A record repeats its backward pass for each residual of a row, and has to beat one pass for each variable.
_WIDEST_RECORDED_ROW = 32
_VARIABLES_PER_PASS = 16


def blocks_in(returned: Any) -> list[Tensor | PerRow]:
    if not (found := leaves(returned, Tensor | PerRow, "The residuals must be a tensor or a PerRow")):
        raise ValueError(f"There are no residuals in this empty {type(returned).__name__}.")
    return found


class Residuals:
    """Valid while the weights stay as they were in that call."""

    def __init__(self, returned: Any, view: FlatView) -> None:
        self._view = view
        with torch.enable_grad():
            self._blocks = [real_vector(block) if isinstance(block, Tensor) else block for block in blocks_in(returned)]
        self.dtype = view.dtype  # The coarsest among the residuals, once they are computed.

    @property
    def whole_count(self) -> int:
        """The most residuals whose Jacobian has to be formed at once."""
        return max((len(block) for block in self._blocks if isinstance(block, Tensor)), default=0)

    @functools.cached_property
    def _values(self) -> list[Tensor]:
        return [self._joined([piece.detach() for piece in self._pieces(block)]) for block in self._blocks]

    @functools.cached_property
    def values(self) -> Tensor:
        return self._joined(self._values)

    def _joined(self, pieces: list[Tensor]) -> Tensor:
        self.dtype = max([self.dtype, *(piece.dtype for piece in pieces)], key=lambda dtype: torch.finfo(dtype).eps)
        return torch.cat([self._view.widen(piece) for piece in pieces or [torch.empty(0)]])

    def _pieces(self, block: Tensor | PerRow) -> Iterator[Tensor]:
        if isinstance(block, Tensor):
            yield block
        else:
            yield from (self._of_rows(block, rows) for rows in chunks(row_count(block), _FORWARD_ROWS))

    @torch.enable_grad()
    def _of_rows(self, block: PerRow, rows: slice | Tensor) -> Tensor:
        return evaluate(block.function, take(block, rows, self._view.parameters)).flatten()

    def pulled_back(self, weights: Tensor) -> Tensor:
        """Jᵀ·weights, without forming J."""
        total = widen(torch.zeros(sum(self._view.sizes), device=self._view.device))
        start = 0
        for piece in (piece for block in self._blocks for piece in self._pieces(block)):
            own = narrow(weights[start : start + len(piece)], piece.device, piece.dtype)
            total += widen(pulled_back(piece, own, self._view))
            start += len(piece)
        return total

    def jacobian_chunks(self, records: RowJacobians) -> Iterator[Tensor]:
        """J's rows, in the order of `values`."""
        view = self._view
        size = sum(self._view.sizes)
        for index, (block, values) in enumerate(zip(self._blocks, self._values, strict=True)):
            if not len(values):
                continue
            if isinstance(block, Tensor):
                yield from map(widen, jacobian_of(block, view).split(max(512, _CHUNK_ELEMENTS // size)))
                continue
            width = len(values) // row_count(block)
            self._require_separate_rows(block, values.view(-1, width))
            is_recorded = row_count(block) >= 4 and width <= min(_WIDEST_RECORDED_ROW, size // _VARIABLES_PER_PASS)
            for rows in chunks(row_count(block), min(_FORWARD_ROWS * 4, max(512, _CHUNK_ELEMENTS // size) // width)):
                residuals = self._of_rows(block, rows)
                chunk = None
                if is_recorded:
                    chunk = records.replay(index, block.function, take(block, rows, view.parameters), residuals, view)
                yield widen(jacobian_of(residuals, view) if chunk is None else chunk)

    def detached_blocks(self) -> list[int]:
        """The numbers, from 1, of the blocks that no moving parameter reaches."""
        moving = set(self._view.parameters)
        firsts = (next(self._pieces(block), None) for block in self._blocks)
        return [
            number
            for number, first in enumerate(firsts, 1)
            if first is not None and len(first) and moving.isdisjoint([first, *leaves_behind([first])])
        ]

    @property
    def looks_like_losses(self) -> bool:
        is_scalar = all(isinstance(block, Tensor) and len(block) == 1 for block in self._blocks)
        return is_scalar and len(self._blocks) < sum(self._view.sizes) and bool((self.values > 0).all())

    def _require_separate_rows(self, block: PerRow, values: Tensor) -> None:
        """Raise if rows give other residuals in other company."""
        if (count := len(values)) < 4:  # They are evaluated together in any case.
            return
        stride = max(2, count // _SAMPLE_ROWS)
        for first in (stride - 1, 0):  # Two samples, since one may hold the maximum that couples them.
            rows = torch.arange(first, count, stride, device="cpu").flip(0)
            try:
                residuals = self._of_rows(block, rows)
            except (RuntimeError, IndexError) as error:
                raise ValueError(
                    f"A PerRow's function fails on {len(rows)} of its {count} rows. Pass it every tensor that has "
                    "rows, and let it differentiate by its own arguments."
                ) from error
            self._require_same(residuals, values[rows].flatten())

    def _require_same(self, residuals: Tensor, expected: Tensor) -> None:
        found = self._view.widen(residuals.detach())
        if found.shape == expected.shape:
            excess = (found - expected).abs().max() / torch.finfo(self.dtype).eps ** 0.5
            if excess <= expected.abs().max():
                return
            # Near a perfect fit, rounding is that of the terms that cancel.
            if excess <= (widen(jacobian_of(residuals, self._view)).abs() @ widen(self._view.read()).abs()).max():
                return
        raise ValueError(
            "The rows of a PerRow are coupled: some give other residuals when they are computed apart from the rest. "
            "Look for a mean, a maximum or len() over the rows, a captured tensor that has rows too, BatchNorm or "
            "dropout. Compute such things outside the function, or return a plain tensor."
        )
