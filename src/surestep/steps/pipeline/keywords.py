"""A pipeline's batch: positional inputs for the first stage, keywords for any that names them, and the target."""

import inspect
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from surestep.distributed.ranks import Ranks
from surestep.loss.batches import Batch, MicroBatches
from surestep.runtime.text import listing
from surestep.runtime.trees import tensors_in
from surestep.runtime.wrappers import unwrapped
from surestep.steps.pipeline.model_stage import LABELS, ModelStage

# Only the last stage's rank needs these. The target comes first among a batch's keywords.
_FOR_THE_LOSS = ("target", *LABELS)


def _shared(batch: Batch) -> dict[str, Any]:
    return {name: batch.kwargs[name] for name in sorted(batch.kwargs) if name not in _FOR_THE_LOSS}


def inputs_in(batch: Batch) -> Iterator[Tensor]:
    """Yield the tensors that decide what the first stage returns."""
    return tensors_in(batch.args if len(batch.kwargs) == 1 else (batch.args, _shared(batch)))


def checksum_of_keywords(micro_batches: MicroBatches) -> int:
    """Return a checksum of the keyword tensors that all ranks of a pipeline must share.

    Every stage reads its own rank's keywords, so ranks that drew different rows would train on nonsense.
    """
    checksum = 0
    for batch, _ in micro_batches:
        for name, value in _shared(batch).items() if len(batch.kwargs) > 1 else ():
            for tensor in tensors_in(value):
                checksum = zlib.crc32(f"{name} {tensor.shape} {tensor.dtype}".encode(), checksum)
                if tensor.layout == torch.strided and not tensor.is_meta:
                    flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
                    checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
    return checksum


def _names(stage: nn.Module) -> list[str] | None:
    """Return the names of a stage's arguments, or None if it takes any."""
    try:
        parameters = inspect.signature(stage.forward).parameters.values()
    except (TypeError, ValueError):
        return []
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
        return None
    return [parameter.name for parameter in parameters if parameter.kind != parameter.VAR_POSITIONAL]


class Keywords:
    """Builds a `Batch` from a pipeline's arguments, and picks the keywords that each stage takes."""

    def __init__(self, stages: Mapping[int, nn.Module], has_loss_fn: bool, pipeline: Ranks) -> None:
        self._has_loss_fn = has_loss_fn
        self._names = {index: _names(unwrapped(stage)) for index, stage in stages.items()}
        self._is_cut_model = isinstance(unwrapped(next(iter(stages.values()))), ModelStage)
        found = [names for own in pipeline.gather(list(self._names.values())) for names in own]
        self._known = None if None in found else {name for names in found for name in names or ()}

    def batch(self, inputs: Sequence[Any], target: Any, keywords: Mapping[str, Any]) -> Batch:
        if self._is_cut_model:
            keywords = self._by_name(inputs, target, keywords)
            inputs = ()
            if not isinstance(keywords.get("input_ids"), Tensor | None):
                raise TypeError('input_ids must be a tensor. Call the tokenizer with return_tensors="pt".')
        if keywords and self._known is not None:
            for_loss_fn = {"labels"} if self._has_loss_fn and target is None else set()
            if unknown := sorted(keywords.keys() - self._known - for_loss_fn):
                raise TypeError(
                    f"No stage takes {listing(unknown)}. Name that in a stage's forward, or leave it out. The inputs "
                    "of an nn.Sequential go by position: step(inputs, target=...)."
                )
        return Batch(tuple(inputs), {"target": keywords.get("labels") if target is None else target, **keywords})

    def _by_name(self, inputs: Sequence[Any], target: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """Return a language model's inputs as keywords."""
        if len(inputs) > 1:
            raise TypeError("Pass a language model's inputs by name, as in step(**batch).")
        first = (
            inputs[0] if inputs and isinstance(inputs[0], Mapping) else dict(zip(["input_ids"], inputs, strict=False))
        )
        return dict(**first, **keywords, **({} if self._has_loss_fn or target is None else {"labels": target}))

    def from_item(self, item: Any) -> Batch:
        """Build a batch from an item given to `accumulate` or `evaluate`."""
        if isinstance(item, Mapping):
            return self.batch((), item.get("target"), {name: item[name] for name in item if name != "target"})
        if not (isinstance(item, tuple | list) and item):
            raise ValueError(f"Each batch must be a tuple (*inputs, target) or a dict of keywords, not {type(item)}.")
        return self.batch(item[:-1], item[-1], {})

    def for_stage(self, index: int, batch: Batch, positional: int) -> dict[str, Any]:
        """Return the keywords that a stage takes after so many positional arguments."""
        if len(batch.kwargs) == 1:
            return {}
        names = self._names[index]
        wanted = batch.kwargs if names is None else names[positional if index else 0 :]
        return {name: value for name, value in batch.kwargs.items() if name in wanted and name != "target"}
