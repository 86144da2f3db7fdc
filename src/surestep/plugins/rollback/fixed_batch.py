"""Rollback for a caller that cannot replay batches, and asks the user's function instead."""

import contextlib
import inspect
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from surestep.engine.engine import Engine
from surestep.guard.sandbox import sandbox
from surestep.loss.reading import read_result
from surestep.loss.weights import as_tensor, ratio
from surestep.plugins.rollback.keeper import Rollback


def check_function(function: Any) -> None:
    if function is None or function is False:
        return
    try:
        inspect.signature(function).bind()
    except TypeError:
        raise TypeError(
            "A guard cannot replay your batches, so rollback must be a function without arguments that gives the loss "
            f"on a fixed batch, such as `lambda: criterion(model(x), y)`, not {function!r}."
        ) from None


def ask_function(
    core: Engine, function: Any, without_backward: Callable[[], Any] = contextlib.nullcontext
) -> Rollback | None:
    check_function(function)
    if not function:
        return None
    guard = weakref.proxy(core)

    def loss_on(_: None) -> float:
        device = guard.device()
        with sandbox(guard, guard.fsdp.reset), without_backward(), torch.enable_grad(), guard.findings.muted():
            result = function()
            loss = as_tensor(float(result if isinstance(result, int | float) else _total(guard, result)), device)
        guard.fsdp.reshard()
        mean = float(guard.ranks.total(loss[None])) / guard.ranks.size
        return mean if math.isfinite(mean) else math.inf

    return Rollback(core, loss_on)


def _total(core: Engine, result: Any) -> Tensor | float:
    terms = read_result(result, core.device(), core.findings).terms.values()
    values = ((term.value.detach(), term.count if term.is_sum and term.count is not None else 1.0) for term in terms)
    return sum(ratio(value, count) for value, count in values)
