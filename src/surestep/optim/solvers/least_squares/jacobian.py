"""The Jacobian of a vector that autograd has recorded, by rows or by columns."""

import contextlib
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from surestep.optim.solvers.flat import FlatView, widen

# Backward passes that run at once hold this many residuals or parameters in all.
_BATCH_ELEMENTS = 2**16
_MOST_PASSES = 128
_FEWEST_PASSES = 6  # For fewer, vmap costs more than it saves.


@torch.enable_grad()
def pulled_back(residuals: Tensor, weights: Tensor, view: FlatView, *, create_graph: bool = False) -> Tensor:
    """Jᵀ·weights."""
    found = [None] * len(view.parameters)
    if residuals.requires_grad:
        try:
            found = torch.autograd.grad(  # type: ignore[assignment]
                residuals, view.parameters, weights, retain_graph=True, create_graph=create_graph, allow_unused=True
            )
        except RuntimeError as error:
            if "a second time" not in str(error):
                raise
            raise RuntimeError(
                "The residuals' graph has been freed. LevenbergMarquardt's closure must return the residuals without "
                "calling backward(), and any autograd.grad inside it needs create_graph=True."
            ) from error
    return view.flatten(
        torch.zeros_like(parameter) if grad is None else grad.to_dense()
        for parameter, grad in zip(view.parameters, found, strict=True)
    )


def jacobian_of(residuals: Tensor, view: FlatView) -> Tensor:
    """Costs a backward pass for each residual or for each variable, whichever are fewer."""
    size = sum(view.sizes)
    if residuals.requires_grad and size < len(residuals):
        with contextlib.suppress(RuntimeError):  # Some operations have no second derivative.
            columns = _by_columns(residuals, view)
            if mismatch(columns, residuals, view) < 1e-3 + 8 * torch.finfo(residuals.dtype).eps:  # Or a wrong one.
                return columns
    return _stacked(lambda unit: pulled_back(residuals, unit, view), residuals, size, view)


@torch.enable_grad()
def _by_columns(residuals: Tensor, view: FlatView) -> Tensor:
    """Jᵀu is linear in u, so differentiating it gives J's columns."""
    dummy = torch.zeros_like(residuals, requires_grad=True)
    pulled = pulled_back(residuals, dummy, view, create_graph=True)

    def column(unit: Tensor) -> Tensor:
        return torch.autograd.grad(pulled, dummy, unit, retain_graph=True)[0]

    return _stacked(column, pulled, len(residuals), view).T


def _stacked(product: Callable[[Tensor], Tensor], like: Tensor, width: int, view: FlatView) -> Tensor:
    """The products with each unit vector, as rows."""
    count = len(like)
    result = torch.empty(count, width, dtype=torch.promote_types(like.dtype, view.dtype), device=view.device)
    passes = max(1, min(_MOST_PASSES, _BATCH_ELEMENTS // max(1, len(like), width)))
    batched = min(passes, count) >= _FEWEST_PASSES
    for start in range(0, count, passes):
        units = like.new_zeros(min(passes, count - start), count)
        units.diagonal(start).fill_(1)
        try:
            rows = vectorized(product, units) if batched else None
        except RuntimeError:  # A custom backward may not run under vmap.
            rows = None
            batched = False
        result[start : start + passes] = torch.stack([product(unit) for unit in units]) if rows is None else rows
    return result


def vectorized(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        return torch.vmap(function)(*tensors)


def mismatch(jacobian: Tensor, residuals: Tensor, view: FlatView) -> float:
    """How far, relative to its size, a column of `jacobian` is from what autograd says of the residuals."""
    weights = torch.arange(1, len(residuals) + 1, device=residuals.device).mul(2.4).sin().to(residuals.dtype)
    expected = widen(pulled_back(residuals, weights, view))
    jacobian = widen(jacobian)
    sizes = jacobian.abs().sum(0)
    # A column that cancels to nothing holds only rounding, which its tensor's other columns measure.
    floors = torch.cat([part.max().expand(len(part)) for part in sizes.split(view.sizes)]) * torch.finfo(view.dtype).eps
    errors = (view.widen(weights) @ jacobian - expected).abs_()
    relative = torch.where(errors == 0, 0, errors / (sizes + 1e3 * floors))
    both_fail = ~(expected.isfinite() | sizes.isfinite())
    return relative.masked_fill_(both_fail, 0).nan_to_num_(torch.inf).max().item()
