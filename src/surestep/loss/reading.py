"""Reads what a loss function returned."""

import inspect
import numbers
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surestep._torch.autograd import averaged_targets, scalar_tail
from surestep._torch.tensors import is_dtensor
from surestep.distributed.dtensors import whole
from surestep.kernels import reference, wide_dtype
from surestep.loss import labels
from surestep.loss.batches import Batch
from surestep.runtime.readout import reads_are_free

# A weight stays a Python number wherever the host knows it, which is faster.
Weight = float | Tensor


class PartLoss(NamedTuple):
    value: Tensor
    count: Weight | None  # type: ignore[assignment]  # None stands for the micro-batch's rows.
    is_sum: bool
    is_bare: bool = False  # A tensor by itself, which does not say what it is the mean of.


def is_one(weight: Weight) -> bool:
    return not isinstance(weight, Tensor) and weight == 1


def ratio(top: Weight, bottom: Weight) -> Weight:
    """Divide, giving 0 where nothing was counted."""
    if isinstance(bottom, Tensor):
        return torch.where(bottom == 0, 0.0, top / bottom)
    return top / bottom if bottom else 0.0


def mute_if_empty(loss: PartLoss, count: Weight, first_node: int) -> None:
    """Let a part that counts nothing run backward, although its loss may have divided by that count.

    Autograd nodes from before `first_node` may serve other parts too, and are left alone.
    """
    if not isinstance(count, Tensor) and count:
        return

    def muted(grad: Tensor | None) -> Tensor | None:
        if grad is None or grad.dim() or is_dtensor(grad):
            return grad
        if isinstance(count, Tensor):
            return grad.masked_fill(reference.moved(count == 0, grad.device, torch.bool), 0)
        return torch.zeros_like(grad)

    for node in scalar_tail(loss.value, first_node):
        node.register_hook(lambda grads, _: tuple(map(muted, grads)))


class RowCounter:
    """Counts micro-batches: means go by their rows. It warns where that may not give the whole batch's mean."""

    def __init__(self, *, on_ranks: bool) -> None:
        self._on_ranks, self._alone = on_ranks, False
        self._row_length: float | None = None

    def begin_step(self, parts: int) -> None:
        self._alone = parts == 1 and not self._on_ranks
        if not self._on_ranks:  # A length that changes from step to step is likely to differ between ranks too.
            self._row_length = None

    def counted(self, loss: PartLoss, batch: Batch, rows: int, device: torch.device) -> Weight:
        """Return the loss's own count, or else the rows, less the share of targets that a cross-entropy left out."""
        if not rows:
            return 0.0
        if loss.count is not None:
            return loss.count
        if self._alone:
            return float(rows)
        if (averaged := averaged_targets(loss.value)) is None:
            if loss.is_bare and labels.holds_ignored(batch):
                _warn_of_rows("The batch holds labels of -100, and the loss does not tell how many it counted")
            return float(rows)
        count, targets = averaged
        if self._row_length not in (None, targets / rows):
            _warn_of_rows("The number of targets in a row varies")
        self._row_length = targets / rows
        return ratio(_count(count, device) * rows, targets)


def _warn_of_rows(reason: str) -> None:
    warnings.warn(
        f"{reason}, but micro-batches and ranks are weighted by their rows. For the mean over all targets, let "
        "loss_fn return (sum, count).",
        stacklevel=1,
    )


def read_loss(
    result: Any,
    device: torch.device,
    batch: Batch | None = None,
    model: nn.Module | None = None,
    signature: inspect.Signature | None = None,
) -> PartLoss:
    """Accept a mean, `(sum, count)`, or an output with a `.loss`. `signature` names the batch's arguments."""
    if isinstance(result, Tensor):
        return PartLoss(_scalar(result), None, False, is_bare=True)
    if isinstance(value := labels.field(result, "loss"), Tensor):
        (count, _), is_sum = averaged_targets(value) or (None, 0), False
        if count is None and batch is not None and model is not None:
            pretrained = labels.pretrained_model(model)
            count = labels.counted_labels(result, labels.named_inputs(batch, signature), pretrained)
            is_sum = labels.sums_rows(pretrained)
        return PartLoss(_scalar(value), None if count is None else _count(count, device), is_sum)
    if isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[0], Tensor):
        return PartLoss(_scalar(result[0]), _count(result[1], device), True)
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
    value = value if type(value) is Tensor else whole(value)
    return value.reshape(()) if value.dim() else value


def _count(count: Any, device: torch.device) -> Weight:
    if isinstance(count, Tensor) and count.numel() == 1:
        count = whole(count)
        if not (count.is_cpu and reads_are_free(count.device)):
            count = reference.moved(count.detach().reshape(()), device, wide_dtype(device))
            return count.masked_fill(count < 0, torch.nan)  # The host can't be told, so the step overflows.
        count = count.item()
    elif not isinstance(count, numbers.Real):
        found = f"a tensor of shape {tuple(count.shape)}" if isinstance(count, Tensor) else repr(count)
        raise TypeError(f"In (sum, count), the count must be one number, not {found}. Return other results elsewhere.")
    if (number := float(count)) < 0:
        raise ValueError(f"In (sum, count), the count must be zero or more, not {number}.")
    # Weights that came out non-finite belong to a bad batch, which the tensor path turns into a skip.
    return number if number - number == 0 else torch.full((), torch.nan, dtype=wide_dtype(device), device=device)
