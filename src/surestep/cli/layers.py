"""Which of a run's tensors stand out, in the later half of the steps at which they were logged."""

import warnings

import numpy as np

from surestep.cli.log_extras import Layers

DEAD = "no gradient"
STILL = "not moving"
EXPLODING = "exploding"
_FAR = 100  # Times the median tensor's gradient norm, or its own first one.
_LARGE_UPDATE = 0.3  # Of the weight.


def update_ratios(layers: Layers) -> np.ndarray:
    """Return each update's norm over its weight's. A weight that is still zero has none."""
    with np.errstate(all="ignore"):
        ratios = layers.update_norms / layers.weight_norms
    return np.where(layers.update_norms == 0, 0, np.where(np.isfinite(ratios), ratios, np.nan))


def _median(values: np.ndarray, axis: int) -> np.ndarray:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # A row may have no value.
        return np.nanmedian(values, axis)


def standing_out(layers: Layers) -> dict[str, list[int]]:
    """Return the rows under each verdict, those that explode most first."""
    later = slice(len(layers.steps) // 2, None)
    grads = layers.grad_norms[:, later]
    ratios = update_ratios(layers)[:, later]
    is_dead = (grads == 0).any(1) & ~(grads > 0).any(1)
    is_still = (ratios == 0).any(1) & ~(ratios > 0).any(1) & ~is_dead & (ratios > 0).any()
    with np.errstate(all="ignore"):
        excess = np.nan_to_num(grads / _median(np.where(grads > 0, grads, np.nan), 0)).max(1) / _FAR
        growth = np.nan_to_num(grads / layers.grad_norms[:, :1], posinf=0).max(1) / _FAR
        size = np.nan_to_num(_median(ratios, 1)) / _LARGE_UPDATE * (len(layers.steps) > 1)
    # A gradient that was always large may only belong to a large tensor, unless it is larger still.
    score = np.maximum.reduce([np.minimum(excess, growth), excess / 10, size])
    exploding = [row for row in np.argsort(-score, kind="stable").tolist() if score[row] > 1]
    return {EXPLODING: exploding, DEAD: np.flatnonzero(is_dead).tolist(), STILL: np.flatnonzero(is_still).tolist()}
