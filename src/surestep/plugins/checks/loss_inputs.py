"""A loss function of torch's that gets another kind of input than it expects."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from surestep._torch import nodes
from surestep.plugins.checks.base import Check
from surestep.plugins.checks.graph import LossGraph
from surestep.plugins.checks.trace import Call, Trace
from surestep.runtime.flags import Flag, all_of, any_of, none_of

_ROWS = 64  # Of the input, which are read.
_TOLERANCE = 0.02
_SMALLEST_SHARE = 1e-6
_VIEWS = ("View", "UnsafeView", "Squeeze", "Unsqueeze", "Permute", "Transpose", "Slice", "Select", "Clone", "ToCopy")
_PICKS = ("Index", "MaskedSelect", "Upsample")  # Their results stay in the range of their input.
_SQUASHES = {"Softmax": "a softmax", "Sigmoid": "a sigmoid", "Relu": "a ReLU"}
_FEWEST_LABELS = 16


def _plain_calls(graph: LossGraph) -> dict[Any, Call]:
    """Return the calls of loss functions that are part of this loss, and whose tensors can be read."""
    return {
        node: call
        for node, call in graph.calls.items()
        if len(call.args) > 1 and all(type(each) is Tensor and each.numel() for each in call.args[:2])
    }


def _last_operation(tensor: Tensor) -> str:
    node = tensor.grad_fn
    while node is not None and ((kind := nodes.kind_of(node)) in _VIEWS or kind.startswith(_PICKS)):
        node = node.next_functions[0][0]
    return "" if node is None else nodes.kind_of(node)


def _is_one(sums: Tensor) -> Tensor:
    return ((sums - 1).abs() < _TOLERANCE).all()


def _faults(call: Call, is_only_added: bool) -> Iterator[tuple[Flag, str]]:
    whole, target = (each.detach() for each in call.args[:2])
    values = torch.atleast_1d(whole)[:_ROWS].float()
    classes = min(values.dim() - 1, 1)
    operation = _last_operation(call.args[0])
    if call.name in ("cross_entropy", "binary_cross_entropy_with_logits"):
        remedy = "It expects raw scores, and squashes them itself. Remove that activation."
        if operation in _SQUASHES:
            yield True, f"gets the result of {_SQUASHES[operation]}. {remedy}"
    if call.name == "cross_entropy":
        if whole.size(classes) == 1:
            yield True, "gets a single class, for which it is always 0. Use binary_cross_entropy_with_logits."
        elif whole.dim() == target.dim() == 1:
            fault = "takes its rows for the classes of one row. Use binary_cross_entropy_with_logits."
            yield target.sum() > 1 + _TOLERANCE, fault
        elif values.numel() >= _FEWEST_LABELS:
            are_shares = _is_one(values.sum(classes)) & (values >= 0).all()
            yield are_shares, "gets probabilities. It expects raw scores, and applies the softmax itself. Remove yours."
    elif call.name == "binary_cross_entropy_with_logits":
        is_outside = (target.min() < -_TOLERANCE) | (target.max() > 1 + _TOLERANCE)
        yield is_outside, "gets targets outside 0 to 1, for which it has no minimum. Map them into that range."
    else:
        remedy = "It expects log-probabilities. Apply log_softmax over the classes first."
        may_pick_entries = call.name == "nll_loss" and call.kwargs.get("reduction") == "none" and not is_only_added
        if not may_pick_entries:
            # Among many classes, every probability is small.
            are_positive = (values.max() > _TOLERANCE) | ((values.min() >= 0) & (values.max() > _SMALLEST_SHARE))
            yield are_positive, f"gets positive numbers, such as raw scores or probabilities. {remedy}"
    if call.name in ("cross_entropy", "nll_loss", "kl_div") and whole.dim() == 2 and min(whole.shape) > 1:
        by_columns = _is_one(whole[:, :_ROWS].float().exp().sum(0)) & ~_is_one(values.exp().sum(1))
        yield by_columns, "gets a log_softmax over the rows of the batch. Take it over the classes."
    if call.name == "kl_div":
        if call.kwargs.get("log_target"):
            yield target.max() > _TOLERANCE, "has log_target=True, but a positive target. Pass log-probabilities."
        else:
            yield target.min() < 0, "gets a negative target. Pass probabilities, or set log_target=True."
            yield target.max() > 1 + _TOLERANCE, "gets a target above 1. Pass probabilities, as from a softmax."


class LossInput(Check):
    """Looks at what goes into the loss functions that expect scores, probabilities or their logarithms."""

    name = "loss_input"

    def on_loss(self, graph: LossGraph) -> None:
        for node, call in _plain_calls(graph).items():
            for flag, fault in _faults(call, node in graph.only_added):
                self.report(f"{call.name} ({call.place}) {fault}", flag)


def _alignments(tokens: Tensor, labels: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield tokens and labels with time along the last axis, in each way in which their shapes allow it."""
    rows, columns = tokens.shape
    for lost in (0, 1):  # A model that shifts may drop the last position.
        if labels.numel() == rows * (columns - lost) and columns > 3:
            yield tokens, labels.reshape(rows, -1)
        if labels.numel() == (rows - lost) * columns and rows > 3:
            yield tokens.T, labels.reshape(-1, columns).T


def _lead_by(trace: Trace, calls: list[Call], shift: int) -> Flag:
    """Whether some loss's labels are the tokens that come `shift` positions later."""
    flags = []
    for call in calls:
        plain = (each for each in trace.tokens if type(each) is Tensor and not each.is_nested)
        for tokens in (each for each in plain if each.dim() == 2 and each.device == call.args[1].device):
            for inputs, labels in _alignments(tokens, call.args[1]):
                length = min(inputs.size(1) - shift, labels.size(1))
                labels = labels[:, :length]
                counted = labels != call.kwargs.get("ignore_index", -100)
                agree = (labels == inputs[:, shift : shift + length]) | ~counted
                flags.append(agree.all() & (counted.sum() >= _FEWEST_LABELS))
    return any_of(flags)


class ShiftedLabels(Check):
    """Looks for a model of sequences that is asked for the token after the next, or for the one that it is given."""

    name = "shifted_labels"

    def on_loss(self, graph: LossGraph) -> None:
        calls = [call for call in _plain_calls(graph).values() if call.name in ("cross_entropy", "nll_loss")]
        calls = [call for call in calls if not call.args[1].is_floating_point()]
        if graph.trace is None or not (calls and graph.trace.tokens):
            return
        same, following, after_that = (_lead_by(graph.trace, calls, shift) for shift in range(3))
        self.report(
            f"The labels of the loss ({calls[0].place}) are two tokens ahead of the inputs, so they were shifted "
            "twice. For a model that shifts them itself, as Hugging Face's do, pass labels=input_ids.",
            all_of([after_that, none_of([same, following])]),
        )
        if graph.trace.is_causal:
            self.report(
                f"The labels of the loss ({calls[0].place}) are the input tokens themselves, so the model learns to "
                "copy them. Use tokens[:, :-1] as the inputs, and tokens[:, 1:] as the labels.",
                all_of([same, none_of([following])]),
            )
