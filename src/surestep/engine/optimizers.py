"""Tells at construction what cannot be guarded, before it fails in mid-run."""

import collections
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from surestep.checkpoint.names import Names
from surestep.checkpoint.storable import warn_if_unstorable
from surestep.optim.fused import FusedOptimizer
from surestep.optim.solvers.base import Solver
from surestep.runtime.arguments import one_or_many
from surestep.runtime.text import listing, warn
from surestep.runtime.wrappers import trained_parameters, without_accelerate


def checked_optimizers(given: Any) -> list[Optimizer]:
    listed = one_or_many(given)
    if not listed or not all(isinstance(optimizer, Optimizer) for optimizer in listed):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, or a list of them, not {given!r}.")
    optimizers = [without_accelerate(optimizer, "optimizer") for optimizer in listed]
    for optimizer in optimizers:
        _check(optimizer)
        if len(optimizers) > 1 and needs_closure(optimizer):
            raise ValueError(
                f"{type(optimizer).__name__} evaluates the loss itself, so it cannot share a step with another "
                "optimizer. Give it a step of its own."
            )
    return optimizers


def refuse_shared_parameters(optimizers: Sequence[Optimizer], names: Names) -> None:
    holders = collections.Counter(param for optimizer in optimizers for param in set(trained_parameters([optimizer])))
    if shared := [param for param, count in holders.items() if count > 1]:
        raise ValueError(
            f"These parameters are in more than one optimizer, and would be updated twice: "
            f"{listing(sorted(names.of(shared)))}. Give each to one optimizer."
        )


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    required = closure is not None and closure.default is inspect.Parameter.empty
    return required or isinstance(optimizer, Solver | torch.optim.LBFGS)


def _check(optimizer: Optimizer) -> None:
    name = type(optimizer).__name__
    remedy = "Use an optimizer that takes one gradient per step, or keep your own loop with surestep.clip_grad_norm_."
    if hasattr(optimizer, "first_step") and hasattr(optimizer, "second_step"):
        raise TypeError(
            f"{name} takes a second gradient in the middle of its update, which cannot be guarded. {remedy}"
        )
    if "hessian" in name.lower() or "hessian" in inspect.signature(type(optimizer).step).parameters:
        raise TypeError(f"{name} differentiates the gradients again, but a guarded step frees their graph. {remedy}")
    for group in optimizer.param_groups:
        eps = group.get("eps")
        unfused = not (group.get("fused") or isinstance(optimizer, FusedOptimizer))
        if (
            unfused
            and isinstance(eps, float)
            and eps < 2**-25
            and any(p.dtype == torch.float16 for p in group["params"])
        ):
            warn(
                f"eps={eps} is zero in float16, so {name} will turn weights with small gradients into NaN. Use "
                'surestep.AdamW, or float32 weights with precision="fp16".'
            )
    warn_if_unstorable(name, [{**group, "params": None} for group in optimizer.param_groups])
