"""The uncertainty of a fit, from the linear model where it ended."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from surestep.optim.solvers.least_squares.linear import Linear
from surestep.runtime.text import warn


class Fit(NamedTuple):
    linear: Linear
    loss: float
    residuals: int
    position: Tensor
    eps: float  # of the residuals and their derivatives


def covariance(fit: Fit, absolute_sigma: bool) -> Tensor:
    """(JᵀJ)⁻¹, times the variance that is left in the residuals."""
    norms = fit.linear.norms
    freedom = fit.residuals - len(norms)
    reason = "the residuals do not determine every parameter. Freeze those that are redundant"
    if freedom < 0 or not (freedom or absolute_sigma):
        reason = "there are no more residuals than parameters. Add data"
    elif norms.all():
        values, vectors, resolution = fit.linear.spectrum()
        if values.min() > max(10 * resolution, fit.eps) * math.sqrt(len(norms)) * values.max():
            root = vectors / values[:, None] * (1 if absolute_sigma else math.sqrt(fit.loss / freedom)) / norms
            return root.T @ root
    warn(f"The covariance is infinite, since {reason}.")
    return torch.full((len(norms), len(norms)), math.inf, dtype=norms.dtype, device=norms.device)
