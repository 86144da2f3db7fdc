"""Hands a verdict to an optimizer, in the cheapest way that the optimizer understands."""

import inspect
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from surestep._torch.optimizers import step_unless, takes_found_inf
from surestep.guard.measurement import Verdict
from surestep.optim.adan import Adan, Measured
from surestep.optim.solvers import LBFGS, SSBroyden
from surestep.runtime.wrappers import without_accelerate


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


def _takes_measured(optimizer: Optimizer) -> bool:
    """A subclass of ours may have replaced `step` by one without the argument."""
    return isinstance(optimizer, Adan) and "measured" in inspect.signature(optimizer.step).parameters


class Updater:
    def __init__(self, optimizer: Optimizer, max_norm: float) -> None:
        self._optimizer, self._max_norm, self._is_ours = optimizer, max_norm, _takes_measured(optimizer)

    def skips_on_device(self) -> bool:
        optimizer = self._optimizer
        return isinstance(optimizer, Adan) or (
            takes_found_inf(optimizer) and all(group.get("fused") for group in optimizer.param_groups)
        )

    def apply(self, verdict: Verdict, skipped: Tensor | None) -> None:
        """Unscale, clip and step. `skipped` is for optimizers that skip on the device."""
        measured, optimizer = verdict.measured, self._optimizer
        if self._is_ours:
            factors = verdict.factors if skipped is None else None
            optimizer.step(measured=Measured(measured.sums, self._max_norm, measured.divisor, factors, skipped))  # type: ignore[call-overload]
            return
        # torch's fused optimizers could take a divisor, but only one that float32 can hold.
        measured.grads.scale_(verdict.factors)
        optimizer.step() if skipped is None else step_unless(optimizer, skipped)

    def ids_with_state(self) -> set[int]:
        return {id(param) for param, state in self._optimizer.state.items() if state}

    def drop_state(self, keep: set[int]) -> None:
        for param in [param for param in self._optimizer.state if id(param) not in keep]:
            del self._optimizer.state[param]
