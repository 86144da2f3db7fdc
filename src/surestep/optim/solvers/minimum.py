"""Whether a point where no move helps is a minimum, whatever the units of the loss and of each variable.

Each variable is measured in units in which all have the same curvature, as `loss + Σ moveᵢ²`. The `extent` is the
position's norm in those units: for a sum of squares, the size of the terms that cancel in the residuals.
"""

import math
import sys

import torch
from torch import Tensor

from surestep.optim.solvers.result import Status

EPS = sys.float_info.epsilon
MARGIN = 100  # rounding errors
RUN_OFF = 1e4  # How far the extent may outgrow what it was.
FAINT = 1e-6  # A variable's whole effect, against the root of the loss, at which it may be on a plateau.
# What variables on a plateau are multiplied by, in turn, to find its edge.
PLATEAU_FACTORS = tuple(2.0 ** (sign * power) for power in (1, 3, 6, 12, 24, 48, 96) for sign in (-1, 1))
_PLAIN_SIZES = 1e3  # Weights between its inverse and it are held to the tolerances as they are given.

Stop = tuple[Status, str]

AT_A_MINIMUM = Status.CONVERGED, "The gradient has vanished, and no lower loss can be found."
ON_A_PLATEAU = (
    Status.STALLED,
    "Stalled on a plateau or a saddle: along some parameter the loss is flat here, or bends down. Start from other "
    "values, or set bounds.",
)
IN_A_VALLEY = (
    Status.STALLED,
    "Stalled in a narrow valley: parameters cancel each other. Centre the data, set bounds, or start elsewhere.",
)


def rounding(loss: float, extent: float, eps: float = EPS) -> float:
    """The root of how far rounding moves the loss."""
    root = math.sqrt(abs(loss))
    return math.sqrt(root + eps * extent) * math.sqrt(eps * (root + extent))


def near_enough(loss: float, extent: float, eps: float, first_size: float) -> float:
    """How far a variable may be from the lowest point on its own axis, at what counts as a minimum.

    Only float64 reaches that. `first_size` is the root of the first loss, or the first extent if that is known.
    """
    root = math.sqrt(abs(loss))
    # In a long narrow valley, a slope too small to matter along an axis still matters over the whole extent.
    slope = min(1e-5 if eps == EPS else 1e-8, 0.01 * root / extent if extent else 1)
    # Variables that have run off along such a valley, cancelling each other, must not excuse themselves by rounding.
    return root * slope + MARGIN * EPS * min(extent, RUN_OFF * first_size)


def beyond_plateau(position: Tensor, flat: Tensor, trial: int) -> Tensor:
    """Where to try next. Variables at 0 may be factors of a product, so they leave it together, with either sign."""
    zeros = flat & (position == 0)
    signs = torch.where(zeros.cumsum(0) == 1, (-1) ** (trial // 2), 1)
    return torch.where(flat, torch.where(zeros, signs, position) * PLATEAU_FACTORS[trial], position)


def for_tolerance_grad(gradient: Tensor, position: Tensor) -> Tensor:
    """The gradient of a huge weight is small by its units alone."""
    return gradient * (position.abs() / _PLAIN_SIZES).clamp_(min=1)


def moved_within(tolerance: float, move: Tensor, position: Tensor) -> bool:
    """The move of a tiny weight is small by its units alone."""
    return bool((move.abs() <= tolerance * (position.abs() * _PLAIN_SIZES).clamp_(max=1)).all())


def stalled(in_float64: bool, suspects: str) -> Stop:
    advice = "That is float64 already." if in_float64 else "To go further, use float64 for the model and its data."
    return Status.STALLED, (
        f"Stalled at the limit of precision: no lower loss can be found. {advice} If it seems early, check that the "
        f"closure {suspects}."
    )
