"""Reads what a loss function returned."""

import inspect
import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surestep._torch.nodes import counted_targets, mean_cross_entropy, producer
from surestep.distributed.dtensors import whole
from surestep.kernels.backends import wide_dtype
from surestep.loss import labels
from surestep.loss.batches import Batch
from surestep.loss.stated import Loss
from surestep.loss.weights import Weight, as_count, as_tensor
from surestep.runtime.findings import Findings

_NOTHING: Mapping[str, Any] = {}


class LossTerm(NamedTuple):
    """One micro-batch's value of a loss, a named term or a metric, with what is known of its count."""

    value: Tensor
    count: Weight | None  # type: ignore[assignment]  # None stands for the micro-batch's rows.
    is_sum: bool
    # What said so: "Loss", "pair" for (sum, count), "labels" for a Hugging Face model's, or "" if nothing did.
    source: str = ""
    is_total: bool = False  # A sum that stays one.
    given_count: Any = None  # A pair's second item, as it came.


class LossResult(NamedTuple):
    """What a loss function returned: one loss under the name "", or named terms, which are metrics too."""

    terms: Mapping[str, LossTerm]
    metrics: Mapping[str, LossTerm] = _NOTHING

    @property
    def is_named(self) -> bool:
        return "" not in self.terms


class Call(NamedTuple):
    """What a model was called with. `signature` names the batch's arguments."""

    batch: Batch
    model: nn.Module
    signature: inspect.Signature | None


def is_pair(result: Any) -> bool:
    return isinstance(result, (tuple, list)) and len(result) == 2 and isinstance(result[0], Tensor)


def read_result(result: Any, device: torch.device, findings: Findings, call: Call | None = None) -> LossResult:
    """Convert anything that a loss function may return to a `LossResult`."""
    if isinstance(result, Tensor):
        return LossResult({"": LossTerm(_scalar(result), None, False)})
    if isinstance(result, Loss):
        return LossResult({"": _stated(result, device)})
    if isinstance(result, float) and not math.isfinite(result):  # How a loss_fn says that it is not defined here.
        return read_result(as_tensor(result, device), device, findings)
    if is_pair(result):
        return LossResult(
            {"": LossTerm(_scalar(result[0]), as_count(result[1], device), True, "pair", given_count=result[1])}
        )
    value = labels.field(result, "loss")
    named = {name: item for name, item in result.items() if name != "loss"} if isinstance(result, Mapping) else {}
    terms = {
        _name(name): _stated(item, device) for name, item in named.items() if value is None and isinstance(item, Loss)
    }
    metrics = {_name(name): term for name, item in named.items() if (term := terms.get(name) or _metric(item, device))}
    if isinstance(value, Tensor):
        return LossResult({"": _of_an_output(result, _scalar(value), device, findings, call)}, metrics)
    if value is not None:
        return LossResult(read_result(value, device, findings).terms, metrics)
    if not terms and (named or not isinstance(result, dict)):
        raise TypeError(
            'The loss must be a scalar tensor, a Loss, a pair (sum, count), a dict of Loss terms, or have a "loss", '
            f"not this {type(result).__name__}. Pass a loss_fn that returns one; a Hugging Face model needs `labels`."
        )
    for name, item in named.items():
        if isinstance(item, Tensor) and item.requires_grad and not item.dim():
            findings.add(
                "loss_form",
                f"{name!r} is a bare tensor among Loss terms, so it is reported but not trained on. Write "
                f"Loss(mean=value) to train on it, or value.detach() if it is a metric.",
            )
    return LossResult(terms, metrics)


def _name(key: Any) -> str:
    """Return a key as a name that is never "", which stands for an unnamed loss."""
    return str(key) or "''"


def _stated(loss: Loss, device: torch.device, *, is_metric: bool = False) -> LossTerm:
    """Convert a user's `Loss` to a term."""
    value = loss.mean if loss.sum is None else loss.sum
    if not isinstance(value, Tensor):
        if not isinstance(value, numbers.Real):
            raise TypeError(f"A Loss holds a scalar tensor or a number, not {value!r}.")
        value = as_tensor(float(value), device)
    elif is_metric and not (value.is_floating_point() or value.is_complex()):
        value = value.to(wide_dtype(value.device))
    count = None if loss.count is None else as_count(loss.count, device)
    is_sum = loss.sum is not None
    return LossTerm(_scalar(value), count, is_sum, "Loss", is_total=is_sum and count is None)


def _metric(item: Any, device: torch.device) -> LossTerm | None:
    """Return an output's item as a metric, or None if it is no scalar."""
    if isinstance(item, numbers.Real) or (
        isinstance(item, Tensor) and not (item.dim() or item.is_complex() or item.is_meta)
    ):
        return _stated(Loss(mean=item), device, is_metric=True)._replace(source="")  # type: ignore[arg-type]
    return _stated(item, device, is_metric=True) if isinstance(item, Loss) else None


def _of_an_output(output: Any, value: Tensor, device: torch.device, findings: Findings, call: Call | None) -> LossTerm:
    """Return the term for a model output's `.loss`, counted by its labels where possible."""
    entropy = mean_cross_entropy(producer(value))
    if entropy is not None and (counted := counted_targets(entropy)) is not None:
        return LossTerm(value, as_count(counted[0], device), False, "labels")
    if call is None:
        return LossTerm(value, None, False)
    pretrained = labels.pretrained_model(call.model)
    count = labels.counted_labels(output, labels.named_inputs(call.batch, call.signature), pretrained, findings)
    is_sum = labels.sums_rows(pretrained)
    return LossTerm(value, None if count is None else as_count(count, device), is_sum, "labels" if is_sum else "")


def _scalar(value: Any) -> Tensor:
    if value.numel() != 1 or not value.is_floating_point():
        raise ValueError(
            f"The loss must be one real number, not a {value.dtype} tensor of shape {tuple(value.shape)}. Pass a "
            "loss_fn that returns the mean over the rows, or a Loss."
        )
    value = value if type(value) is Tensor else whole(value)
    return value.reshape(()) if value.dim() else value
