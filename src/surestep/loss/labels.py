"""What a Hugging Face style `.loss` is the mean of, where its autograd graph does not tell.

That is so when the model is compiled, and when the loss has several terms.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from surestep._torch.tensors import local_shard
from surestep.loss.batches import Batch
from surestep.runtime.findings import Findings
from surestep.runtime.flags import Flag, any_of
from surestep.runtime.readout import reads_are_free
from surestep.runtime.trees import tensors_in

_IGNORED_LABEL = -100
_LABEL_DTYPES = (torch.int64, torch.int32)
# Most models that generate predict each label from the token before it. These, and the decoders of translation
# models, take labels that line up with their logits.
_UNSHIFTED = ("cpmant", "flaubert", "musicgen_decoder", "musicgen_melody_decoder", "xlm", "xlnet")


def field(output: Any, name: str) -> Any:
    """Return an output's item or attribute of this name, or None."""
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def holds_ignored(batch: Batch) -> Flag:
    """Whether there is a label of −100."""
    dense = (tensor for tensor in tensors_in(batch) if tensor.layout == torch.strided and not tensor.is_nested)
    flags = ((local_shard(tensor) == _IGNORED_LABEL).any() for tensor in dense if tensor.dtype in _LABEL_DTYPES)
    return any_of(bool(flag) if reads_are_free(flag.device) else flag for flag in flags)


def holds_integers(batch: Batch) -> bool:
    return any(tensor.dtype in _LABEL_DTYPES for tensor in tensors_in(batch))


def named_inputs(batch: Batch, signature: inspect.Signature | None) -> dict[str, Any]:
    """Return the arguments by name, along with the items of those that are mappings."""
    named = dict(zip(() if signature is None else signature.parameters, batch.args, strict=False)) | dict(batch.kwargs)
    nested = (value for value in (*batch.args, *batch.kwargs.values()) if isinstance(value, Mapping))
    return {key: item for mapping in nested for key, item in mapping.items()} | named


def pretrained_model(model: nn.Module) -> Any:
    """Return the outermost Hugging Face model, inside adapters and the user's own wrappers, or None."""
    return next((module for module in model.modules() if hasattr(type(module), "can_generate")), None)


def _is_named(model: Any, *marks: str) -> bool:
    return any(mark in kind.__name__ for kind in type(model).__mro__ for mark in marks)


def sums_rows(model: Any) -> bool:
    """Whether the model's loss is a sum over the rows, and no mean."""
    return _is_named(model, "ForCTC") and getattr(model.config, "ctc_loss_reduction", None) == "sum"


def _shifts_labels(model: Any) -> bool:
    """Whether the model predicts each label from the token before it, so that the first does not count."""
    if model is None or not (_is_named(model, "CausalLM", "LMHead") or model.can_generate()):
        return False
    config = model.config
    translates = getattr(config, "is_encoder_decoder", False) or any(
        hasattr(config, name) for name in ("decoder_layers", "num_decoder_layers")
    )
    return not translates and config.model_type not in _UNSHIFTED


def counted_labels(output: Any, inputs: Mapping[str, Any], model: Any, findings: Findings) -> Tensor | None:
    """Return how many labels the output's loss is the mean of, or None if it is taken over rows."""
    if inputs.get("num_items_in_batch") is not None:
        raise ValueError("The step counts the labels of the whole batch itself. Leave out num_items_in_batch.")
    if _is_named(model, "ForCTC"):
        return None
    start = inputs.get("start_positions")
    end = inputs.get("end_positions")
    scores = field(output, "start_logits")
    if isinstance(start, Tensor) and isinstance(end, Tensor) and isinstance(scores, Tensor):
        # An answer past the end of a truncated passage is ignored.
        return ((start < scores.size(1)).sum() + (end < scores.size(1)).sum()) / 2
    mask = inputs.get("attention_mask")
    if _is_named(model, "ElectraForPreTraining") and isinstance(mask, Tensor):
        return (mask == 1).sum()
    shifted = inputs.get("shift_labels")
    if isinstance(shifted, Tensor):
        return (shifted != _IGNORED_LABEL).sum()
    labels = inputs.get("labels")
    if labels is None and model is not None and getattr(field(output, "logits"), "ndim", 0) == 3:
        findings.add(
            "loss_form",
            "The labels behind this loss cannot be counted, so micro-batches and ranks are weighted by their rows. "
            "Pass them to the step under the name `labels`, or let loss_fn return Loss(sum=total, count=tokens).",
        )
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        return None
    # Prompt tuning puts virtual tokens in front, and the last of them predicts the first label.
    logits = field(output, "logits")
    is_prompted = getattr(logits, "ndim", 0) == 3 and logits.size(1) > labels.size(-1)
    if _shifts_labels(model) and not is_prompted:
        labels = labels[..., 1:]
    return (labels != getattr(getattr(model, "config", None), "semantic_loss_ignore_index", _IGNORED_LABEL)).sum()
