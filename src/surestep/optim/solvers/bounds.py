"""Lower and upper bounds: checking them, and the geometry of the box that they make."""

import contextlib
import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from surestep.optim.solvers.flat import FlatView, real_size

Bound = float | Tensor | None
Bounds = tuple[Bound | Sequence[Any], Bound | Sequence[Any]]


def checked_bounds(bounds: Any, parameters: Sequence[Tensor]) -> tuple[Bound, Bound] | None:
    """Return a group's bounds as floats and tensors, or None if they bound nothing. Raise if they cannot be used."""
    if bounds is None:
        return None
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise ValueError(f"bounds must be a pair (low, high) of numbers, lists, tensors or None, but got {bounds!r}.")
    low = _checked_bound(bounds[0], -math.inf)
    high = _checked_bound(bounds[1], math.inf)
    if _may_be_pairs(bounds):
        raise ValueError(
            f"bounds={bounds!r} could be (low, high), or a pair for each of two variables. Write it as a tuple of two "
            "lists: ([low, low], [high, high])."
        )
    if low is None and high is None:
        return None
    for parameter in parameters:
        if parameter.is_complex():
            raise ValueError("Complex numbers have no order: put complex parameters in a group with bounds=None.")
        for bound in (low, high):
            if isinstance(bound, Tensor) and not _broadcasts(bound.shape, parameter.shape):
                raise ValueError(
                    f"bounds of shape {tuple(bound.shape)} do not broadcast to a parameter of shape "
                    f"{tuple(parameter.shape)}. Give each parameter its own group, with its own bounds."
                )
    lowest = _exact(low, -math.inf)
    highest = _exact(high, math.inf)
    if not ((lowest <= highest) & (lowest < math.inf) & (highest > -math.inf)).all():
        raise ValueError(f"bounds leave no feasible point: they need low <= high and no NaN, but got {bounds!r}.")
    return low, high


def _checked_bound(bound: Any, default: float) -> Bound:
    if bound is None:
        return None
    if isinstance(bound, Tensor) and not bound.is_complex():
        return bound.detach() if bound.requires_grad else bound
    if isinstance(bound, int | float):
        return float(bound)
    if isinstance(bound, list | tuple) or (hasattr(bound, "__array__") and not isinstance(bound, Tensor)):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            return torch.tensor(_filled(bound, default), dtype=torch.float64, device="cpu")
    raise ValueError(f"bounds must be (low, high), each a real number, a list, a tensor or None, but one is {bound!r}.")


def _filled(bound: Any, default: float) -> Any:
    if isinstance(bound, list | tuple):
        return [_filled(item, default) for item in bound]
    return default if bound is None else bound


def _may_be_pairs(bounds: Sequence[Any]) -> bool:
    """SciPy's `minimize` takes [(low, high), (low, high)], and its `curve_fit` ([low, low], [high, high])."""
    if isinstance(bounds, tuple) and all(isinstance(side, list) for side in bounds):
        return False
    return all(
        isinstance(side, list | tuple)
        and [isinstance(item, numbers.Real | None) for item in side] == [True, True]
        and (None in side or side[0] < side[1])
        for side in bounds
    )


def _broadcasts(shape: torch.Size, target: torch.Size) -> bool:
    trailing = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in trailing)


def _exact(bound: Bound, default: float) -> Tensor:
    if isinstance(bound, Tensor):
        return bound.cpu().double()
    return torch.tensor(default if bound is None else bound, dtype=torch.float64, device="cpu")


def limits(parameter: Tensor, bounds: tuple[Bound, Bound] | None) -> tuple[Tensor, Tensor]:
    """The bounds in the parameter's dtype, rounded inwards so that they hold exactly."""
    given_low, given_high = bounds or (None, None)
    exact_low = _exact(given_low, -math.inf)
    exact_high = _exact(given_high, math.inf)
    nearest_low = exact_low.to(parameter.dtype.to_real())
    nearest_high = exact_high.to(parameter.dtype.to_real())
    infinity = nearest_low.new_tensor(math.inf)
    low = torch.where(nearest_low.double() < exact_low, nearest_low.nextafter(infinity), nearest_low)
    high = torch.where(nearest_high.double() > exact_high, nearest_high.nextafter(-infinity), nearest_high)
    empty = low > high  # As for low = high = 0.1 in float32: the nearest value is the best there is.
    low = torch.where(empty, nearest_low, low)
    high = torch.where(empty, nearest_low, high)
    return low.to(parameter.device), high.to(parameter.device)


class Box:
    """The bounds of all variables of a flat view."""

    def __init__(self, view: FlatView, known: dict[Tensor, tuple[Tensor, Tensor]]) -> None:
        def side(index: int) -> Tensor:
            return view.flatten(
                known[p][index].expand(p.shape) if p in known else limits(p, None)[index].expand(real_size(p))
                for p in view.parameters
            )

        self.low = side(0)
        self.high = side(1)
        if view.units is not None:
            self.rescale(view.units)

    def rescale(self, units: Tensor) -> None:
        # Exact, unless a tiny bound underflows.
        low = self.low / units
        high = self.high / units
        self.low = torch.where(low * units < self.low, low.nextafter(high), low)
        self.high = torch.where(high * units > self.high, high.nextafter(low), high)

    def free_part(self, gradient: Tensor, position: Tensor) -> Tensor:
        """The gradient without the components that push against a bound."""
        blocked = ((position <= self.low) & (gradient > 0)) | ((position >= self.high) & (gradient < 0))
        return gradient.masked_fill(blocked, 0)

    def resting(self, before: Tensor, after: Tensor) -> Tensor:
        """Which variables stayed on a bound during a move."""
        return (before == after) & ((after <= self.low) | (after >= self.high))

    def ahead(self, position: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
        """The bound that each variable moves towards, and the multiple of `direction` that takes it there."""
        target = torch.where(direction < 0, self.low, self.high)
        return target, ((target - position) / direction).masked_fill_(direction == 0, math.inf)
