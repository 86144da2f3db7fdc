"""Reads what a loss function returned."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surestep._torch_private import averaged_targets, is_dtensor
from surestep.kernels import reference, wide_dtype
from surestep.runtime.readout import reads_are_free

_IGNORED_LABEL = -100

# A weight stays a Python number wherever the host knows it, which is faster.
Weight = float | Tensor


class Loss(NamedTuple):
    value: Tensor
    count: Weight | None  # type: ignore[assignment]  # None stands for the micro-batch's rows.
    is_sum: bool


def ratio(top: Weight, bottom: Weight) -> Weight:
    """Divide, giving 0 where nothing was counted."""
    if isinstance(bottom, Tensor):
        return torch.where(bottom == 0, 0.0, top / bottom)
    return top / bottom if bottom else 0.0


def contribution(loss: Loss, count: Weight, total: Weight, device: torch.device) -> Tensor:
    """Return a part's share of the mean over `total`. The mean of nothing is NaN, and must add nothing."""
    value = reference.moved(loss.value.detach(), device, wide_dtype(device))
    factor = ratio(1.0 if loss.is_sum else count, total)
    if isinstance(count, Tensor):
        return torch.where(count == 0, 0.0, value * factor) + (count - count)  # A count of NaN must show.
    return torch.zeros_like(value) if count == 0 else value * factor


def read_loss(result: Any, device: torch.device, labels: Any = None, model: Any = None) -> Loss:
    """Accept a mean, `(sum, count)`, or an output with a `.loss`."""
    if isinstance(result, Tensor):
        return Loss(_scalar(result), None, False)
    value = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
    if isinstance(value, Tensor):
        count = _counted_labels(value, labels, model)
        return Loss(_scalar(value), None if count is None else _count(count, device), False)
    if isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[0], Tensor):
        return Loss(_scalar(result[0]), _count(result[1], device), True)
    raise TypeError(
        f"The loss must be a scalar tensor, a pair (sum, count) or an output with a `.loss`, not this "
        f"{type(result).__name__}. Pass a loss_fn that returns one; a Hugging Face model needs `labels`."
    )


def _scalar(value: Any) -> Tensor:
    if value.numel() != 1 or not value.is_floating_point():
        raise ValueError(
            f"The loss must be one real number, not a {value.dtype} tensor of shape {tuple(value.shape)}. Pass a "
            "loss_fn that returns the mean over the rows, or (sum, count)."
        )
    if type(value) is not Tensor and is_dtensor(value):
        value = value.full_tensor()
    return value.reshape(()) if value.dim() else value


def _count(count: Any, device: torch.device) -> Weight:
    if isinstance(count, Tensor) and count.numel() == 1:
        count = (count.full_tensor() if is_dtensor(count) else count).detach().reshape(())  # type: ignore[attr-defined]
        if not (reads_are_free(count.device) and count.is_cpu):
            count = reference.moved(count, device, wide_dtype(device))
            return count.masked_fill(count < 0, torch.nan)  # The host can't be told, so the step overflows.
    elif not isinstance(count, numbers.Real):
        found = f"a tensor of shape {tuple(count.shape)}" if isinstance(count, Tensor) else repr(count)
        raise TypeError(f"In (sum, count), the count must be one number, not {found}. Return other results elsewhere.")
    if (number := float(count)) < 0:
        raise ValueError(f"In (sum, count), the count must be zero or more, not {number}.")
    # Weights that came out non-finite belong to a bad batch, which the tensor path turns into a skip.
    return number if number - number == 0 else torch.full((), torch.nan, dtype=wide_dtype(device), device=device)


def _counted_labels(loss: Tensor, labels: Any, model: Any) -> Tensor | None:
    """Return how many labels a Hugging Face style loss is the mean of, or None if it is a mean over rows."""
    if (count := averaged_targets(loss)) is not None:
        return count
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        return None
    # The graph is compiled, or the loss has more terms. Decoder-only models predict each label from the one before.
    names = [kind.__name__ for kind in type(getattr(model, "get_base_model", lambda: model)()).__mro__]
    generates = any(mark in name for name in names for mark in ("CausalLM", "LMHead", "ConditionalGeneration"))
    if generates and not getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        labels = labels[..., 1:]
    return (labels != _IGNORED_LABEL).sum()
