"""The rules for a block of elements.

`step` holds float64 scalars: `(lr, (β1, β2, β3), eps, weight decay, flag, t, (1 − β1ᵗ, 1 − β2ᵗ, 1 − β3ᵗ))`.
"""

import triton
import triton.language as tl


# In float32, `/` and `tl.sqrt` are approximations.
@triton.jit
def _divided(top: tl.tensor, bottom: tl.tensor) -> tl.tensor:
    return top / bottom if top.dtype == tl.float64 else tl.div_rn(top, bottom)


@triton.jit
def _root(square: tl.tensor) -> tl.tensor:
    return tl.sqrt(square) if square.dtype == tl.float64 else tl.sqrt_rn(square)


@triton.jit
def _mixed(old: tl.tensor, new: tl.tensor, beta: tl.tensor) -> tl.tensor:
    return beta.to(old.dtype) * old + (1 - beta).to(old.dtype) * new


@triton.jit
def adan(weight: tl.tensor, grad: tl.tensor, moments: tl.tuple, step: tl.tuple) -> tl.tuple:
    lr, betas, eps, weight_decay, no_prox, count, corrections = step
    rate = tl.where(no_prox != 0, lr, lr / (1 + lr * weight_decay))
    diff = tl.where(count == 1, 0.0, grad + moments[3])
    ahead = grad + betas[1].to(grad.dtype) * diff
    mean = _mixed(moments[0], grad, betas[0])
    mean_diff = _mixed(moments[1], diff, betas[1])
    mean_square = _mixed(moments[2], ahead * ahead, betas[2])
    push = (rate / corrections[0]).to(grad.dtype) * mean + (rate * betas[1] / corrections[1]).to(grad.dtype) * mean_diff
    change = _divided(push, _root(mean_square) * (1 / tl.sqrt(corrections[2])).to(grad.dtype) + eps.to(grad.dtype))
    decay = (rate * weight_decay).to(grad.dtype)
    # Triton's `-x` can be 0 − x, which has no −0.
    return weight - tl.where(decay != 0, change + decay * weight, change), (mean, mean_diff, mean_square, grad * -1.0)


@triton.jit
def _decayed(weight: tl.tensor, step: tl.tuple) -> tl.tensor:
    lr, _, _, weight_decay, _, _, _ = step
    return weight * (1 - lr * weight_decay).to(weight.dtype)


@triton.jit
def _adam_moments(grad: tl.tensor, moments: tl.tuple, step: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    _, betas, _, _, maximize, _, _ = step
    share = tl.where(maximize != 0, betas[0] - 1, 1 - betas[0]).to(grad.dtype)
    return betas[0].to(grad.dtype) * moments[0] + share * grad, _mixed(moments[1], grad * grad, betas[1])


@triton.jit
def _adam_move(weight: tl.tensor, mean: tl.tensor, square: tl.tensor, step: tl.tuple) -> tl.tensor:
    lr, _, eps, _, _, _, corrections = step
    size = _root(square) * (1 / tl.sqrt(corrections[1])).to(mean.dtype) + eps.to(mean.dtype)
    return _decayed(weight, step) - _divided((lr / corrections[0]).to(mean.dtype) * mean, size)


@triton.jit
def adamw(weight: tl.tensor, grad: tl.tensor, moments: tl.tuple, step: tl.tuple) -> tl.tuple:
    mean, square = _adam_moments(grad, moments, step)
    return _adam_move(weight, mean, square, step), (mean, square)


@triton.jit
def amsgrad(weight: tl.tensor, grad: tl.tensor, moments: tl.tuple, step: tl.tuple) -> tl.tuple:
    mean, square = _adam_moments(grad, moments, step)
    peak = tl.where(square > moments[2], square, moments[2])
    return _adam_move(weight, mean, peak, step), (mean, square, peak)


@triton.jit
def _ratio_and_root(grad: tl.tensor, moments: tl.tuple, step: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    size = tl.maximum(tl.abs(grad), moments[1])
    unit = tl.where(size > 2.0**50, 2.0**-70, tl.where(size < 2.0**-40, 2.0**90, 1.0))
    root = moments[1] * unit
    mean, square = _adam_moments(grad * unit, (moments[0] * root, root * root), step)
    root = _root(square)
    return tl.where(root == 0, 0.0, _divided(mean, root)), _divided(root, unit)


@triton.jit
def _move_by_ratio(weight: tl.tensor, ratio: tl.tensor, root: tl.tensor, peak: tl.tensor, step: tl.tuple) -> tl.tensor:
    lr, _, eps, _, _, _, corrections = step
    correction = tl.sqrt(corrections[1])
    share = _divided(root, peak + (eps * correction).to(root.dtype))
    return _decayed(weight, step) - (lr * correction / corrections[0]).to(root.dtype) * ratio * share


@triton.jit
def _unless_faded(root: tl.tensor, grad: tl.tensor, step: tl.tuple) -> tl.tensor:
    _, _, eps, _, _, _, corrections = step
    return tl.where((grad == 0) & (root < (eps / 1024 * tl.sqrt(corrections[1])).to(root.dtype)), 0.0, root)


@triton.jit
def adamw_8(weight: tl.tensor, grad: tl.tensor, moments: tl.tuple, step: tl.tuple) -> tl.tuple:
    ratio, root = _ratio_and_root(grad, moments, step)
    return _move_by_ratio(weight, ratio, root, root, step), (ratio, _unless_faded(root, grad, step))


@triton.jit
def amsgrad_8(weight: tl.tensor, grad: tl.tensor, moments: tl.tuple, step: tl.tuple) -> tl.tuple:
    ratio, root = _ratio_and_root(grad, moments, step)
    peak = tl.where(root > moments[2], root, moments[2])
    return _move_by_ratio(weight, ratio, root, peak, step), (ratio, _unless_faded(root, grad, step), peak)


@triton.jit
def momentum(weight: tl.tensor, grad: tl.tensor, moments: tl.tuple, step: tl.tuple) -> tl.tuple:
    _, betas, _, _, _, _, _ = step
    return weight, (_mixed(moments[0], grad, betas[0]),)


@triton.jit
def descent(weight: tl.tensor, grad: tl.tensor, moments: tl.tuple, step: tl.tuple) -> tl.tuple:
    lr, _, _, _, _, _, _ = step
    return _decayed(weight, step) - lr.to(grad.dtype) * grad, moments


@triton.jit
def adam_direction(weight: tl.tensor, grad: tl.tensor, moments: tl.tuple, step: tl.tuple) -> tl.tuple:
    _, betas, eps, _, _, _, corrections = step
    mean = _mixed(moments[0], grad, betas[0])
    unit = tl.where(tl.abs(grad) > moments[1], tl.abs(grad), moments[1])
    divisor = tl.where(unit == 0, 1.0, unit)
    old = _divided(moments[1], divisor)
    new = _divided(grad, divisor)
    root = _root(_mixed(old * old, new * new, betas[1])) * unit
    root = tl.where(tl.abs(mean) * betas[2].to(grad.dtype) > root, tl.abs(mean), root)
    size = root * (1 / tl.sqrt(corrections[1])).to(grad.dtype) + eps.to(grad.dtype)
    return _divided(mean, size) * (1 / corrections[0]).to(grad.dtype), (mean, root)


@triton.jit
def average(weight: tl.tensor, grad: tl.tensor, moments: tl.tuple, step: tl.tuple) -> tl.tuple:
    _, betas, _, _, _, count, corrections = step
    moved = moments[0] + ((1 - betas[0]) / corrections[0]).to(weight.dtype) * (weight - moments[0])
    moved = tl.where(count == 1, weight, moved)  # The interpreter cannot join a scalar's flag with a block's.
    return weight, (tl.where(tl.abs(moments[0]) == float("inf"), weight, moved),)
