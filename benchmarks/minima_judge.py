"""Judges the end of a fit by Newton's method in 80 digits. It shares nothing with the solvers' own test."""

import itertools
import math
from types import SimpleNamespace

import mpmath
import numpy as np

from benchmarks.minima_fits import FAMILIES, Block, Fit

mp = mpmath.mp.clone()
mp.dps = 80
_WIDTH = mp.mpf(10) ** -25
_FLATTEST = mp.mpf(10) ** -22  # The smallest pivot, on a unit diagonal, that the differences can tell from 0.
_exact = np.frompyfunc(mp.mpf, 1, 1)


def _bounded(function):
    """mpmath would spend minutes on the exponential of 1e300."""
    return np.frompyfunc(lambda x: function(max(-1e5, min(x, 1e5))), 1, 1)


_FUNCTIONS = SimpleNamespace(exp=_bounded(mp.exp), tanh=_bounded(mp.tanh), sin=np.frompyfunc(mp.sin, 1, 1))


def _residuals(block: Block, x: np.ndarray) -> np.ndarray:
    return FAMILIES[block.family].model(_FUNCTIONS, x, _exact(block.times)) - _exact(block.data)


def _loss(block: Block, x: np.ndarray):
    try:
        residuals = _residuals(block, x)
    except (ZeroDivisionError, TypeError):  # outside the model's domain
        return mp.inf
    loss = residuals @ residuals
    return loss if isinstance(loss, mp.mpf) else mp.inf


def _derivatives(block: Block, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    loss = _loss(block, x)
    moves = np.diag([_WIDTH * max(abs(value), 1e-3) for value in x])
    widths = moves.diagonal()
    ahead, behind = (np.array([_loss(block, x + sign * move) for move in moves]) for sign in (1, -1))
    bends = ahead + behind - 2 * loss
    hessian = np.diag(bends / widths**2)
    for i, j in itertools.combinations(range(len(x)), 2):
        both = sum(_loss(block, x + sign * (moves[i] + moves[j])) for sign in (1, -1)) - 2 * loss
        hessian[i, j] = hessian[j, i] = (both - bends[i] - bends[j]) / 2 / widths[i] / widths[j]
    # What is lost in the rounding of 80 digits is no curvature.
    hessian[np.diag(abs(bends) < loss * mp.mpf(10) ** -76)] = mp.zero
    return (ahead - behind) / 2 / widths, hessian


def _newton_step(gradient: np.ndarray, hessian: np.ndarray) -> tuple[np.ndarray, bool]:
    """Also return whether the Hessian is positive. If it is not, it is shifted until it is."""
    units = np.array([1 / mp.sqrt(abs(value)) if value else mp.one for value in hessian.diagonal()])
    scaled = mp.matrix((hessian * units * units[:, None]).tolist())
    for shift in [0, *(mp.mpf(10) ** power for power in range(-20, 40, 2))]:
        try:
            mp.cholesky(matrix := scaled + shift * mp.eye(len(units)), tol=_FLATTEST)
        except ValueError:
            continue
        return -units * np.array(list(mp.lu_solve(matrix, list(gradient * units)))), shift == 0
    return 0 * units, False


def _lowest_nearby(block: Block, x: np.ndarray, floor):
    """The loss at the isolated minimum that Newton's method reaches without going below `floor`, or None."""
    low, high = _exact(block.low), _exact(block.high)
    x = np.minimum(np.maximum(x, low), high)  # The units have rounded the bounds.
    loss = _loss(block, x)
    for _ in range(30):
        gradient, hessian = _derivatives(block, x)
        if not all(map(mp.isfinite, [*gradient, *hessian.flat])):
            return None
        free = ~(((x <= low) & (gradient > 0)) | ((x >= high) & (gradient < 0)))
        while True:
            if not free.any():
                return loss
            step = 0 * x
            step[free], is_positive = _newton_step(gradient[free], hessian[np.ix_(free, free)])
            if not (leaving := ((x <= low) & (step < 0)) | ((x >= high) & (step > 0))).any():
                break
            free &= ~leaving
        if all(abs(step) <= 1e-28 * np.maximum(abs(x), 1e-3)):
            return loss if is_positive else None
        reach = min([1, *((np.where(step < 0, low, high) - x)[step != 0] / step[step != 0])])
        for share in (1, reach, *(reach / 4**power for power in range(1, 12))):
            trial = np.minimum(np.maximum(x + step * (share * (1 + _WIDTH)), low), high)
            if (lower := _loss(block, trial)) < loss:
                break
        else:
            return None
        x, loss = trial, lower
        if loss < floor:
            return None
    return None


def judge(fit: Fit, end: list[float]) -> str:
    """Return "minimum" at an isolated minimum, "zero" at any other loss of 0, and else "no minimum".

    The loss may exceed the lowest by √ε of itself, and by what an error of 16 roundings in each residual adds. For a
    loss of 0, only the rounding of the data counts, so parameters that have run off excuse nothing.
    """
    eps = float(np.finfo(fit.dtype).eps)
    if not all(map(math.isfinite, end)):
        return "no minimum"
    points = np.split(_exact(np.array(end)) / _exact(fit.units), len(fit.blocks))
    losses = [_loss(block, x) for block, x in zip(fit.blocks, points, strict=True)]
    if not mp.isfinite(loss := sum(losses)):
        return "no minimum"
    data = sum(block.data @ block.data for block in fit.blocks)
    terms = data
    for block, x in zip(fit.blocks, points, strict=True):
        for move in np.diag(x * _WIDTH):
            change = (_residuals(block, x + move) - _residuals(block, x)) / _WIDTH
            terms += change @ change
    grain = 16 * eps * mp.sqrt(terms)
    slack = math.sqrt(eps) * loss + grain * (grain + mp.sqrt(loss))
    for block, x, own in zip(fit.blocks, points, losses, strict=True):
        if (lowest := _lowest_nearby(block, x, own - slack)) is None:
            return "zero" if loss <= (64 * eps) ** 2 * data else "no minimum"
        slack -= own - lowest
    return "minimum"
