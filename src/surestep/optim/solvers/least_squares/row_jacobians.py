"""The Jacobian of a `PerRow` at the cost of one backward pass for each residual of a row."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from surestep._torch.tracing import recorded
from surestep.optim.solvers.flat import FlatView
from surestep.optim.solvers.least_squares.jacobian import mismatch, pulled_back, vectorized
from surestep.optim.solvers.least_squares.per_row import evaluate
from surestep.runtime.text import printable, warn

RowJacobian = Callable[..., Tensor]
Compiler = Callable[[RowJacobian], RowJacobian]


class RowJacobians:
    """Records the operations behind one row's gradients, and replays them on many rows under vmap.

    vmap cannot run `autograd.grad`, but a record holds plain operations. It also holds, as constants, whatever the
    function captured, so each chunk that it gives is checked against autograd.
    """

    def __init__(self) -> None:
        self._records: dict[int, tuple[RowJacobian, float]] = {}  # each with its first mismatch
        self._failed: set[int] = set()
        self._has_warned = False
        self._compiler: Compiler | None = None

    def begin_step(self, compiler: Compiler | None) -> None:
        self._compiler = compiler
        self._failed.clear()

    def replay(
        self, index: int, function: Callable[..., Any], rows: Sequence[Tensor], residuals: Tensor, view: FlatView
    ) -> Tensor | None:
        """The Jacobian of these rows of block `index`, which have these residuals. None if no record gives it."""
        if index in self._failed:
            return None
        eps = max(torch.finfo(residuals.dtype).eps, torch.finfo(view.dtype).eps)
        with contextlib.suppress(Exception):  # The record may be of another function altogether.
            record, rounding = self._records[index]
            jacobian = record(*rows)
            if mismatch(jacobian, residuals, view) < min(max(eps**0.75, 100 * rounding), eps**0.4):
                return jacobian
        try:
            # A record that has once gone out of date would be compiled over and over.
            record = _record(function, rows, view, None if index in self._records else self._compiler)
            jacobian = record(*rows)
            rounding = mismatch(jacobian, residuals, view)
            if rounding < eps**0.4:
                self._records[index] = record, rounding
                return jacobian
            reason = "a record of one row gives other derivatives than autograd"
        except Exception as error:
            reason = printable(str(error).strip().partition("\n")[0][:200])
        self._failed.add(index)
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"This PerRow's Jacobian takes a backward pass for each parameter, which is exact but slow: {reason}. "
                "For speed, let its function work on one row too, call the model itself, and avoid NumPy, .item() and "
                "boolean masks."
            )
        return None


def _record(
    function: Callable[..., Any], sample: Sequence[Tensor], view: FlatView, compiler: Compiler | None
) -> RowJacobian:
    @torch.enable_grad()
    def gradients(*row: Tensor) -> Tensor:
        tensors = [item[None].requires_grad_(like.requires_grad) for item, like in zip(row, sample, strict=True)]
        residuals = evaluate(function, tensors)[0]
        return torch.stack([pulled_back(each, torch.ones_like(each), view) for each in residuals])

    graph = recorded(gradients, [tensor.detach()[0].clone() for tensor in sample])
    replay = functools.partial(vectorized, graph) if compiler is None else compiler(graph)
    return torch.no_grad()(lambda *tensors: replay(*(each.detach().clone() for each in tensors)).flatten(0, 1))
