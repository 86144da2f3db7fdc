"""Optimizers' hooks and GradScaler protocol, and the state of torch's schedulers."""

import inspect
import sys
import traceback
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from surestep._torch.features import Feature

# The lists in a scheduler's state that have an entry per parameter group, and the key of the schedulers inside it.
PER_GROUP = ("base_lrs", "_last_lr", "max_lrs", "min_lrs", "base_momentums", "max_momentums", "lr_lambdas")
INNER_SCHEDULERS = "_schedulers"
_SKIPS_ON_MPS = torch.__version__ >= "2.13"


class SkippingOptimizer(Optimizer):
    """GradScaler sets `grad_scale` and `found_inf` on such an optimizer, and always calls its `step`."""

    _step_supports_amp_scaling = True


def step_unless(optimizer: Any, skipped: Tensor) -> None:
    """Step one of torch's fused optimizers as GradScaler does, so that it skips on the device."""
    optimizer.found_inf = skipped.float()
    optimizer.grad_scale = None
    try:
        optimizer.step()
    finally:
        del optimizer.found_inf, optimizer.grad_scale


def unscales_itself(optimizer: Optimizer) -> bool:
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def obeys_found_inf(optimizer: Optimizer) -> bool:
    """Whether this is one of torch's fused optimizers. Before 2.13, they ignore the flag on MPS."""
    groups = optimizer.param_groups
    if not (unscales_itself(optimizer) and all(group.get("fused") for group in groups)):
        return False
    return _SKIPS_ON_MPS or not any(param.is_mps for group in groups for param in group["params"])


@Feature("Guard and the steps")
def is_step_observed(optimizer: Optimizer) -> bool:
    """Whether a hook, the profiler, or a stand-in other than a scheduler's would notice a call of `step`."""
    module: Any = sys.modules[Optimizer.__module__]
    stand_in = vars(optimizer).get("step")
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or module._global_optimizer_pre_hooks
        or module._global_optimizer_post_hooks
        or torch.autograd.profiler._is_profiler_enabled
        or (stand_in is not None and getattr(stand_in, "__wrapped__", None) is not type(optimizer).step)
    )


def failed_hook(error: BaseException, optimizer: Optimizer) -> str | None:
    """Return "pre" or "post" if one of the optimizer's step hooks raised this error, and not its `step` itself."""
    hook_runner = Optimizer.profile_hook_step(lambda: None).__code__
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is hook_runner and (found := frame.f_locals).get("self") is optimizer:
            if "out" in found:
                return "post"
            step = inspect.unwrap(found["func"]).__code__
            return None if any(inner.f_code is step for inner, _ in traceback.walk_tb(error.__traceback__)) else "pre"
    return None


def note_as_stepped(optimizer: Any) -> None:
    """Keep a scheduler from warning that it came before the optimizer's step."""
    optimizer._opt_called = True
