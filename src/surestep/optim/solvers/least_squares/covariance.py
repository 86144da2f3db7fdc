"""The uncertainty of a fit, from the linear model where it ended."""

import math
from typing import NamedTuple

from torch import Tensor

from surestep.optim.solvers.least_squares.linear import Linear
from surestep.optim.solvers.result import Result
from surestep.runtime.text import warn

_NEAR = 0.1  # standard deviations


class Fit(NamedTuple):
    linear: Linear
    position: Tensor
    fixed: Tensor  # the variables whose two bounds are equal
    eps: float  # of the residuals and their derivatives
    is_minimum: bool = False


def covariance(fit: Fit, result: Result, absolute_sigma: bool) -> Tensor:
    """(JᵀJ)⁻¹ over the variables that are not fixed, times the variance that is left in the residuals."""
    free = (~fit.fixed).nonzero()[:, 0]
    matrix = fit.position.new_zeros(len(fit.fixed), len(fit.fixed))
    if len(free):
        matrix[free[:, None], free] = _of_free_variables(fit, free, result, absolute_sigma)
    return matrix


def _of_free_variables(fit: Fit, free: Tensor, result: Result, absolute_sigma: bool) -> Tensor | float:
    norms = fit.linear.norms[free]
    freedom = int(fit.linear.data_rows) - len(norms)
    if freedom < 0 or not (freedom or absolute_sigma):
        return _refused("there are no more residuals than parameters. Add data.")
    values, vectors, resolution = fit.linear.spectrum(free)
    if not (norms.all() and values.min() > max(10 * resolution, fit.eps) * math.sqrt(len(norms)) * values.max()):
        return _refused("the residuals do not determine every parameter. Freeze those that are redundant.")
    sigma = 1 if absolute_sigma else math.sqrt(result.loss / freedom)
    root = vectors / values[:, None] / norms
    if not fit.is_minimum:
        # A Gauss–Newton step from here would have this length, in standard deviations.
        if result.status == "stalled" or not (root @ fit.linear.gradient[free]).norm() <= _NEAR * sigma:
            return _refused(f"the fit has not converged to a minimum. {result.message}")
        warn(f"The covariance holds only at a minimum, and this point has not been tested for one. {result.message}")
    return (sigma * root).T @ (sigma * root)


def _refused(reason: str) -> float:
    warn(f"The covariance is infinite, since {reason}")
    return math.inf
