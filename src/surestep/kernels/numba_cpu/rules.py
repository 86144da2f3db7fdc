"""The rules for one element. `step` holds float64, and the compiler moves what depends on it alone out of the loop."""

from typing import NamedTuple

import numpy as np

from surestep.kernels.numba_cpu.compiling import inlined
from surestep.kernels.numba_cpu.memory import like

Moments = tuple[float, ...]
Result = tuple[float, Moments]


class Step(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    beta3: float
    eps: float
    weight_decay: float
    flag: bool
    t: int
    correction1: float
    correction2: float
    correction3: float


@inlined
def _mixed(old: float, new: float, beta: float) -> float:
    return like(old, beta) * old + like(old, 1 - beta) * new


@inlined
def adan(weight: float, grad: float, moments: Moments, step: Step) -> Result:
    mean, mean_diff, mean_square, neg_previous = moments
    rate = step.lr / (1.0 if step.flag else 1 + step.lr * step.weight_decay)
    diff = like(grad, 0.0) if step.t == 1 else grad + neg_previous
    ahead = grad + like(grad, step.beta2) * diff
    mean = _mixed(mean, grad, step.beta1)
    mean_diff = _mixed(mean_diff, diff, step.beta2)
    mean_square = _mixed(mean_square, ahead * ahead, step.beta3)
    push = like(grad, rate / step.correction1) * mean + like(grad, rate * step.beta2 / step.correction2) * mean_diff
    change = push / (np.sqrt(mean_square) * like(grad, 1 / np.sqrt(step.correction3)) + like(grad, step.eps))
    decay = like(grad, rate * step.weight_decay)
    return weight - (change + decay * weight if decay != 0 else change), (mean, mean_diff, mean_square, -grad)


@inlined
def _decayed(weight: float, step: Step) -> float:
    return weight * like(weight, 1 - step.lr * step.weight_decay)


@inlined
def _adam_moments(grad: float, moments: Moments, step: Step) -> tuple[float, float]:
    mean = like(grad, step.beta1) * moments[0] + like(grad, step.beta1 - 1 if step.flag else 1 - step.beta1) * grad
    return mean, _mixed(moments[1], grad * grad, step.beta2)


@inlined
def _adam_move(weight: float, mean: float, square: float, step: Step) -> float:
    size = np.sqrt(square) * like(mean, 1 / np.sqrt(step.correction2)) + like(mean, step.eps)
    return _decayed(weight, step) - like(mean, step.lr / step.correction1) * mean / size


@inlined
def adamw(weight: float, grad: float, moments: Moments, step: Step) -> Result:
    mean, square = _adam_moments(grad, moments, step)
    return _adam_move(weight, mean, square, step), (mean, square)


@inlined
def amsgrad(weight: float, grad: float, moments: Moments, step: Step) -> Result:
    mean, square = _adam_moments(grad, moments, step)
    peak = square if square > moments[2] else moments[2]
    return _adam_move(weight, mean, peak, step), (mean, square, peak)


@inlined
def _ratio_and_root(grad: float, moments: Moments, step: Step) -> tuple[float, float]:
    size = abs(grad) if abs(grad) > moments[1] else moments[1]
    is_large = size > like(grad, 2.0**50)
    is_small = size < like(grad, 2.0**-40)
    unit = like(grad, 2.0**-70) if is_large else like(grad, 2.0**90) if is_small else like(grad, 1.0)
    inverse = like(grad, 2.0**70) if is_large else like(grad, 2.0**-90) if is_small else like(grad, 1.0)
    root = moments[1] * unit
    mean, square = _adam_moments(grad * unit, (moments[0] * root, root * root), step)
    root = np.sqrt(square)
    # A division on one side of a choice becomes a branch, which keeps the loop from being vectorised for AVX2.
    return mean / (like(grad, np.inf) if root == 0 else root), root * inverse


@inlined
def _move_by_ratio(weight: float, ratio: float, root: float, peak: float, step: Step) -> float:
    correction = np.sqrt(step.correction2)
    share = root / (peak + like(root, step.eps * correction))
    return _decayed(weight, step) - like(root, step.lr * correction / step.correction1) * ratio * share


@inlined
def _unless_faded(root: float, grad: float, step: Step) -> float:
    return like(root, 0.0) if (grad == 0) & (root < like(root, step.eps / 1024 * np.sqrt(step.correction2))) else root


@inlined
def adamw_8(weight: float, grad: float, moments: Moments, step: Step) -> Result:
    ratio, root = _ratio_and_root(grad, moments, step)
    return _move_by_ratio(weight, ratio, root, root, step), (ratio, _unless_faded(root, grad, step))


@inlined
def amsgrad_8(weight: float, grad: float, moments: Moments, step: Step) -> Result:
    ratio, root = _ratio_and_root(grad, moments, step)
    peak = root if root > moments[2] else moments[2]
    return _move_by_ratio(weight, ratio, root, peak, step), (ratio, _unless_faded(root, grad, step), peak)


@inlined
def momentum(weight: float, grad: float, moments: Moments, step: Step) -> Result:
    return weight, (_mixed(moments[0], grad, step.beta1),)


@inlined
def descent(weight: float, grad: float, moments: Moments, step: Step) -> Result:
    return _decayed(weight, step) - like(grad, step.lr) * grad, moments


@inlined
def adam_direction(weight: float, grad: float, moments: Moments, step: Step) -> Result:
    mean = _mixed(moments[0], grad, step.beta1)
    unit = abs(grad) if abs(grad) > moments[1] else moments[1]
    divisor = like(grad, 1.0) if unit == 0 else unit
    old = moments[1] / divisor
    new = grad / divisor
    root = np.sqrt(_mixed(old * old, new * new, step.beta2)) * unit
    root = abs(mean) if abs(mean) * like(grad, step.beta3) > root else root
    size = root * like(grad, 1 / np.sqrt(step.correction2)) + like(grad, step.eps)
    return mean / size * like(grad, 1 / step.correction1), (mean, root)


@inlined
def average(weight: float, grad: float, moments: Moments, step: Step) -> Result:
    old = moments[0]
    moved = old + like(old, (1 - step.beta1) / step.correction1) * (weight - old)
    return weight, (weight if (abs(old) == np.inf) | (step.t == 1) else moved,)
