"""Optimizers' hooks and GradScaler protocol, and the state of torch's schedulers."""

import functools
import inspect
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

# The lists in a scheduler's state that have an entry per parameter group, and the key of the schedulers inside it.
PER_GROUP = ("base_lrs", "_last_lr", "max_lrs", "min_lrs", "base_momentums", "max_momentums", "lr_lambdas")
INNER_SCHEDULERS = "_schedulers"
_SKIPS_ON_MPS = torch.__version__ >= "2.13"
_HOOK_RUNNER = Optimizer.profile_hook_step(lambda: None).__code__


class SkippingOptimizer(Optimizer):
    """GradScaler sets `grad_scale` and `found_inf` on such an optimizer, and always calls its `step`."""

    _step_supports_amp_scaling = True


def step_unless(optimizer: Any, skipped: Tensor) -> None:
    """Step one of torch's fused optimizers as GradScaler does, so that it skips on the device."""
    optimizer.found_inf, optimizer.grad_scale = skipped.float(), None
    try:
        step_lightly(optimizer)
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


def _needs_hook_runner(optimizer: Optimizer) -> object:
    return (
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or torch.autograd.profiler._is_profiler_enabled
    )


def step_lightly(optimizer: Any) -> None:
    """Call any optimizer's `step`, without torch's wrapper unless a hook or the profiler needs it."""
    wrapper, replacement = type(optimizer).step, vars(optimizer).get("step")
    is_usual = replacement is None or (
        hasattr(replacement, "_wrapped_by_lr_sched") and getattr(replacement, "__wrapped__", None) is wrapper
    )
    if is_usual and getattr(wrapper, "__code__", None) is _HOOK_RUNNER and not _needs_hook_runner(optimizer):
        if replacement is not None:
            note_as_stepped(optimizer)
        wrapper.__wrapped__(optimizer)
    else:
        optimizer.step()


def with_hooks_on_demand(step: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate an optimizer's `step` so that torch's wrapper runs only if a hook or the profiler needs it.

    The wrapper's profiler label costs as much as updating 30,000 weights.
    """
    wrapped = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def choose(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        return (wrapped if _needs_hook_runner(optimizer) else step)(optimizer, *args, **kwargs)

    choose.hooked = True  # type: ignore[attr-defined]
    return choose


def failed_hook(error: BaseException, optimizer: Optimizer) -> str | None:
    """Return "pre" or "post" if one of the optimizer's step hooks raised this error, and not its `step` itself."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is _HOOK_RUNNER and (found := frame.f_locals).get("self") is optimizer:
            if "out" in found:
                return "post"
            step = inspect.unwrap(found["func"]).__code__
            return None if any(inner.f_code is step for inner, _ in traceback.walk_tb(error.__traceback__)) else "pre"
    return None


def note_as_stepped(optimizer: Any) -> None:
    """Keep a scheduler from warning that it came before the optimizer's step."""
    optimizer._opt_called = True
