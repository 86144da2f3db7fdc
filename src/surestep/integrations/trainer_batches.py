"""Whether the batches of a Trainer's step hold anything to learn from."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from surestep.loss.labels import counted_labels, pretrained_model
from surestep.runtime.findings import Findings

_IGNORED_LABEL = -100


def count_nothing(batches: Sequence[Any], model: nn.Module) -> bool:
    """Whether they have labels, and the model's loss leaves out every one."""
    return bool(batches) and all(isinstance(batch, Mapping) and _counts_nothing(batch, model) for batch in batches)


def _counts_nothing(batch: Mapping[str, Any], model: nn.Module) -> bool:
    labels = {name: value for name, value in batch.items() if "label" in name and isinstance(value, Tensor)}
    if not labels or any(value.is_floating_point() or not value.is_signed() for value in labels.values()):
        return False
    # A language model has no prediction for a row's first label.
    main: dict[str, Tensor] = {name: labels[name] for name in ("labels", "shift_labels") if name in labels}
    count = counted_labels(None, main, pretrained_model(model), Findings({}))
    if count is not None and count > 0:
        return False
    others = (value for name, value in labels.items() if count is None or name not in main)
    return all((value == _IGNORED_LABEL).all() for value in others)
