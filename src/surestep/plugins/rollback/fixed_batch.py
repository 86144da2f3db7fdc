"""Rollback for a caller that cannot replay batches, and asks the user's function instead."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from surestep.engine.state import TrainingState
from surestep.loss.reading import read_result
from surestep.loss.weights import as_tensor, ratio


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


def loss_on_fixed_batch(training: TrainingState, function: Callable[[], Any], _: None) -> float:
    strategy = training.strategy
    with training.sandbox(), strategy.evaluating(), torch.enable_grad(), training.findings.muted():
        result = function()
        value = float(result if isinstance(result, int | float) else _total(training, result))
    strategy.shards.reshard()
    mean = float(training.ranks.total(as_tensor(value, training.device())[None])) / training.ranks.size
    return mean if math.isfinite(mean) else math.inf


def _total(training: TrainingState, result: Any) -> Tensor | float:
    terms = read_result(result, training.device(), training.findings).terms.values()
    values = ((term.value.detach(), term.count if term.is_sum and term.count is not None else 1.0) for term in terms)
    return sum(ratio(value, count) for value, count in values)
