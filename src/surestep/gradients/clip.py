"""Clipping to a global norm."""

import numbers
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

import surestep.kernels as kernels
from surestep.gradients.norm import global_square_sums, native_verdict, p_norm_verdict
from surestep.runtime.arguments import check_range
from surestep.runtime.eager import eager
from surestep.runtime.text import warn


@eager
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float | Tensor,
    stable: bool = True,
    *,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Clip gradients in place to a global norm, and return the norm before clipping.

    Gradients within the limit keep every bit. If one is not finite, all stay untouched and the norm is not finite.

    Args:
        parameters: A tensor, or tensors, whose `.grad` is clipped. One that is listed twice counts once.
        max_norm: The limit, zero or more.
        stable: Compute a norm that is right for any finite gradients. False uses torch's own reduction.
        norm_type: The order of the norm; `inf` is the largest magnitude.
        error_if_nonfinite: Raise a RuntimeError for non-finite gradients. This alone makes the host wait.
        foreach: Passed to torch's reduction when `stable` is False.

    Returns:
        A float64 scalar on the first gradient's device (float32 on MPS), or a CPU zero if there is no gradient.

    Example:
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> weight.grad = torch.tensor([3e19, 4e19])
        >>> f"{clip_grad_norm_(weight, 1.0):.1e}", weight.grad
        ('5.0e+19', tensor([0.6000, 0.8000]))
    """
    if not isinstance(stable, bool):
        raise TypeError(
            f"`stable` must be True or False, not {stable!r}. torch's clip_grad_norm_ has `norm_type` in this "
            f"position; here, pass it by name: norm_type={stable!r}."
        )
    limit = _checked_limit(max_norm)
    order = float(norm_type)
    if order != order:
        raise ValueError("norm_type is NaN. Use 2.0 for the usual norm.")
    grads = _gradients_of(parameters)
    if not grads:
        return torch.zeros((), dtype=torch.float64, device="cpu")

    gradients = kernels.TensorList(grads)
    if stable and order == 2:
        verdict = gradients.assess(global_square_sums(gradients), limit)
    elif stable and order > 0:
        verdict = p_norm_verdict(grads, order, limit)
    else:
        verdict = native_verdict(grads, order, limit, foreach)
    if error_if_nonfinite and verdict[kernels.SKIP]:
        raise RuntimeError(
            f"The total norm of order {order} is non-finite, so the gradients cannot be clipped and were left as they "
            "are. surestep.raise_nonfinite_gradient_norm(model.named_parameters()) names the cause."
        )
    gradients.scale_(verdict)
    return verdict[kernels.NORM]


def _checked_limit(max_norm: float | Tensor) -> float | Tensor:
    if isinstance(max_norm, Tensor) and not max_norm.is_cpu:
        return max_norm.detach().reshape(())  # Checking it would make the host wait; a negative one clips nothing.
    if not isinstance(max_norm, numbers.Real | str) and not hasattr(max_norm, "__float__"):
        raise TypeError(f"max_norm must be a number, not {max_norm!r}. Use float('inf') to measure without clipping.")
    limit = float(max_norm)
    check_range("max_norm", limit, 0, hint="Use float('inf') to measure without clipping.")
    return limit


def _gradients_of(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    is_model = isinstance(parameters, torch.nn.Module) and not isinstance(parameters, torch.nn.ParameterList)
    if is_model or not isinstance(parameters, Iterable):
        raise _not_parameters(parameters)
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    unique = dict(zip(map(id, listed), listed, strict=True)).values()
    try:
        grads = [grad for parameter in unique if (grad := parameter.grad) is not None]
    except AttributeError:
        raise _not_parameters(next(item for item in listed if not isinstance(item, Tensor))) from None
    if not listed and isinstance(parameters, Iterator):
        problem = "`parameters` is an empty generator. One can be used only once: call model.parameters() again."
    elif listed and not grads and not any(p.requires_grad or isinstance(p, torch.nn.Parameter) for p in listed):
        problem = "No tensor in `parameters` requires a gradient. Pass the parameters, not their .grad or .data."
    else:
        return grads
    warn(f"Nothing was clipped. {problem}")
    return grads


def _not_parameters(found: object) -> TypeError:
    return TypeError(
        f"`parameters` must be a tensor or tensors, but it is or holds a {type(found).__name__}. Pass "
        "model.parameters(), not the model, its named_parameters(), its state_dict() or parameter groups."
    )
