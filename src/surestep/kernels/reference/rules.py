"""The rules in torch operations. The other backends follow this order of operations."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Result = tuple[Tensor, Sequence[Tensor]]


class Step(NamedTuple):
    """The options, and per parameter the step count t and each beta's 1 − βᵗ. Its tensors are in the wide dtype."""

    lr: Tensor
    beta1: float
    beta2: float
    beta3: float
    eps: float
    weight_decay: float
    flag: bool
    t: Tensor
    correction1: Tensor
    correction2: Tensor
    correction3: Tensor
    # Rounds such a tensor to the compute dtype, and gives each element its parameter's value.
    each: Callable[[Tensor], Tensor]


def adan(weight: Tensor, grad: Tensor, moments: Sequence[Tensor], step: Step) -> Result:
    mean, mean_diff, mean_square, neg_previous = moments
    rate = step.lr if step.flag else step.lr / (1 + step.lr * step.weight_decay)
    diff = torch.where(step.each(step.t) == 1, 0.0, grad + neg_previous)
    ahead = grad + step.beta2 * diff
    mean = step.beta1 * mean + (1 - step.beta1) * grad
    mean_diff = step.beta2 * mean_diff + (1 - step.beta2) * diff
    mean_square = step.beta3 * mean_square + (1 - step.beta3) * (ahead * ahead)
    push = step.each(rate / step.correction1) * mean + step.each(rate * step.beta2 / step.correction2) * mean_diff
    change = push / (mean_square.sqrt() * step.each(1 / step.correction3.sqrt()) + step.eps)
    if step.weight_decay:
        change = change + step.each(rate * step.weight_decay) * weight
    return weight - change, (mean, mean_diff, mean_square, -grad)


def _decayed(weight: Tensor, step: Step) -> Tensor:
    return weight * step.each(1 - step.lr * step.weight_decay)


def _adam_moments(grad: Tensor, moments: Sequence[Tensor], step: Step) -> tuple[Tensor, Tensor]:
    mean = step.beta1 * moments[0] + (step.beta1 - 1 if step.flag else 1 - step.beta1) * grad
    return mean, step.beta2 * moments[1] + (1 - step.beta2) * (grad * grad)


def _adam_move(weight: Tensor, mean: Tensor, square: Tensor, step: Step) -> Tensor:
    size = square.sqrt() * step.each(1 / step.correction2.sqrt()) + step.eps
    return _decayed(weight, step) - step.each(step.lr / step.correction1) * mean / size


def adamw(weight: Tensor, grad: Tensor, moments: Sequence[Tensor], step: Step) -> Result:
    mean, square = _adam_moments(grad, moments, step)
    return _adam_move(weight, mean, square, step), (mean, square)


def amsgrad(weight: Tensor, grad: Tensor, moments: Sequence[Tensor], step: Step) -> Result:
    mean, square = _adam_moments(grad, moments, step)
    peak = torch.where(square > moments[2], square, moments[2])
    return _adam_move(weight, mean, peak, step), (mean, square, peak)


def _ratio_and_root(grad: Tensor, moments: Sequence[Tensor], step: Step) -> tuple[Tensor, Tensor]:
    """Adam's moments, in units in which no square overflows or underflows."""
    size = torch.maximum(grad.abs(), moments[1])
    unit = torch.where(size > 2.0**50, 2.0**-70, torch.where(size < 2.0**-40, 2.0**90, torch.ones_like(size)))
    root = moments[1] * unit
    mean, square = _adam_moments(grad * unit, (moments[0] * root, root * root), step)
    root = square.sqrt()
    return torch.where(root == 0, 0.0, mean / root), root / unit


def _move_by_ratio(weight: Tensor, ratio: Tensor, root: Tensor, peak: Tensor, step: Step) -> Tensor:
    correction = step.correction2.sqrt()
    share = root / (peak + step.each(step.eps * correction))
    return _decayed(weight, step) - step.each(step.lr * correction / step.correction1) * ratio * share


def _unless_faded(root: Tensor, grad: Tensor, step: Step) -> Tensor:
    """The root of a weight that gets no gradient would sink for ever, and stretch its block's grid."""
    return torch.where((grad == 0) & (root < step.each(step.eps / 1024 * step.correction2.sqrt())), 0.0, root)


def adamw_8(weight: Tensor, grad: Tensor, moments: Sequence[Tensor], step: Step) -> Result:
    ratio, root = _ratio_and_root(grad, moments, step)
    return _move_by_ratio(weight, ratio, root, root, step), (ratio, _unless_faded(root, grad, step))


def amsgrad_8(weight: Tensor, grad: Tensor, moments: Sequence[Tensor], step: Step) -> Result:
    ratio, root = _ratio_and_root(grad, moments, step)
    peak = torch.where(root > moments[2], root, moments[2])
    return _move_by_ratio(weight, ratio, root, peak, step), (ratio, _unless_faded(root, grad, step), peak)


def momentum(weight: Tensor, grad: Tensor, moments: Sequence[Tensor], step: Step) -> Result:
    return weight, (step.beta1 * moments[0] + (1 - step.beta1) * grad,)


def descent(weight: Tensor, grad: Tensor, moments: Sequence[Tensor], step: Step) -> Result:
    return _decayed(weight, step) - step.each(step.lr) * grad, ()


def adam_direction(weight: Tensor, grad: Tensor, moments: Sequence[Tensor], step: Step) -> Result:
    mean = step.beta1 * moments[0] + (1 - step.beta1) * grad
    unit = torch.maximum(grad.abs(), moments[1])
    divisor = torch.where(unit == 0, 1.0, unit)
    old = moments[1] / divisor
    new = grad / divisor
    root = (step.beta2 * (old * old) + (1 - step.beta2) * (new * new)).sqrt() * unit
    # A mean that was carried to a new basis can land where no gradient has been. Its step would have no bound.
    root = torch.where(mean.abs() * step.beta3 > root, mean.abs(), root)
    size = root * step.each(1 / step.correction2.sqrt()) + step.eps
    return mean / size * step.each(1 / step.correction1), (mean, root)


def average(weight: Tensor, grad: Tensor, moments: Sequence[Tensor], step: Step) -> Result:
    (old,) = moments  # A trainable mask holds −inf, and must keep it.
    moved = old + step.each((1 - step.beta1) / step.correction1) * (weight - old)
    return weight, (torch.where(old.isinf() | (step.each(step.t) == 1), weight, moved),)
