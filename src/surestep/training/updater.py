"""Hands a verdict to an optimizer, in the cheapest way that the optimizer understands."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from surestep._torch_private import takes_found_inf
from surestep.optim.adan import Adan, Measured
from surestep.optim.quasi_newton import LBFGS, SSBroyden
from surestep.training.measurement import Measurement
from surestep.training.wrappers import without_accelerate


def checked_optimizer(optimizer: Any, scheduler: Any) -> torch.optim.Optimizer:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, not {optimizer!r}.")
    optimizer = without_accelerate(optimizer, "optimizer")
    if scheduler is not None:
        if not all(hasattr(scheduler, method) for method in ("step", "state_dict", "load_state_dict")):
            raise TypeError(f"scheduler must be a learning-rate scheduler, not {scheduler!r}.")
        scheduled = getattr(without_accelerate(scheduler, "scheduler"), "optimizer", optimizer)
        if without_accelerate(scheduled, "optimizer") is not optimizer:
            raise ValueError("The scheduler belongs to another optimizer. Build it on the one that this step uses.")
    for group in optimizer.param_groups:
        eps, unfused = group.get("eps"), not (group.get("fused") or isinstance(optimizer, Adan))
        if (
            unfused
            and isinstance(eps, float)
            and eps < 2**-25
            and any(p.dtype == torch.float16 for p in group["params"])
        ):
            warnings.warn(
                f"eps={eps} is zero in float16, so {type(optimizer).__name__} will turn weights with small gradients "
                'into NaN. Use surestep.Adan, or float32 weights with precision="fp16".',
                stacklevel=4,
            )
    return optimizer


def needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    required = closure is not None and closure.default is inspect.Parameter.empty
    return required or isinstance(optimizer, LBFGS | SSBroyden | torch.optim.LBFGS)


def skips_on_device(optimizer: torch.optim.Optimizer) -> bool:
    if isinstance(optimizer, Adan):
        return True
    return takes_found_inf(optimizer) and all(group.get("fused") for group in optimizer.param_groups)


def update(
    optimizer: torch.optim.Optimizer, measured: Measurement, verdict: Tensor, max_norm: float, skipped: Tensor | None
) -> None:
    """Unscale, clip and step. `skipped` is for optimizers that skip on the device."""
    extras: dict[str, Any] = {}
    if skipped is not None:
        extras.update(found_inf=skipped.float(), grad_scale=None)
    if isinstance(optimizer, Adan):
        extras.update(
            _measured=Measured(measured.sums, max_norm, verdict if skipped is None else None),
            grad_scale=measured.divisor,
        )
    else:
        # torch's fused optimizers could take a divisor, but only one that float32 can hold.
        measured.grads.scale_(verdict)
    optimizer.__dict__.update(extras)
    try:
        optimizer.step()
    finally:
        for name in extras:
            del optimizer.__dict__[name]


def watch_new_state(optimizer: torch.optim.Optimizer) -> Callable[[], None]:
    """Return a function that drops the state created from now on: a skipped first step must not leave any."""
    known = {id(param) for param, state in optimizer.state.items() if state}

    def drop() -> None:
        for param in [param for param in optimizer.state if id(param) not in known]:
            del optimizer.state[param]

    return drop
