"""Measures what no rule can infer: whether splitting or scaling changes the gradient, and whether it replays."""

from collections.abc import Callable

import torch

from surestep.diagnose.auditor import SHAPE_ERRORS, Auditor, Sample, Way, auditing, samples_of
from surestep.diagnose.replay import Produce
from surestep.engine.state import TrainingState
from surestep.loss.batches import Batch
from surestep.runtime.errors import is_out_of_memory
from surestep.runtime.text import listing, warn

_SCALE = (
    "The loss scale changes the gradient of {names} by {error:.1%}. Something in backward ignores the scale: a "
    "gradient that an autograd.Function injects (add it to the loss), or a hook that clamps gradients."
)
_NOISY = (
    "Splitting could not be audited, since the gradient stays random without torch's draws and in eval() mode, or is "
    "only rounding. Draw that noise with torch, or pass it in with the batch."
)
_NOT_FINITE = "The gradient of {names} is not finite on this batch, so nothing could be measured. Audit another batch."
_NOT_SPLIT = "The audit could not measure splitting, which this step does not do either: {}"


def _replay_and_scale(training: TrainingState, auditor: Auditor, way: Way) -> tuple[list[str], bool]:
    """Return the faults, and whether any further comparison would only show the same again."""
    outcome = auditor.replay(way)
    if outcome.not_finite:
        return [_NOT_FINITE.format(names=listing(outcome.not_finite))], True
    if outcome.faults or training.scale is None:
        return outcome.faults, bool(outcome.faults)
    scale = 16.0 if any(param.dtype == torch.float16 for param in training.parameters()) else 1024.0
    return auditor.compare(way, way._replace(scale=scale), _SCALE).faults, False


def _split_loss(auditor: Auditor, samples: list[Sample]) -> list[str]:
    if not samples:
        warn(_NOT_SPLIT.format("the batch needs tensors with equally many rows, and at least two."))
        return []
    try:
        outcome = auditor.of_split_loss(samples)
    except SHAPE_ERRORS as error:
        if is_out_of_memory(error):
            raise
        warn(_NOT_SPLIT.format(error))
        return []
    return [_NOISY] if outcome.is_noisy else outcome.faults


def audit(
    training: TrainingState,
    produce: Produce,
    batch: Batch,
    count: int,
    whole: Way,
    splitting: Callable[[], list[str]] | None,
) -> list[str]:
    """Return a sentence for each fault that is found.

    `whole` takes the whole batch in the memory of one of `count` micro-batches. `splitting` gives the faults of the
    step's own way to split. Without it, the loss is split, as by `accumulate` and between ranks.
    """
    samples = samples_of(batch, count, training.ranks)
    with auditing(training, produce) as auditor:
        try:
            faults, is_last = _replay_and_scale(training, auditor, Way(samples[:1]) if samples else whole)
        except SHAPE_ERRORS as error:  # The loss may need all the rows.
            if is_out_of_memory(error) or count == 1 or not samples:
                raise
            faults, is_last = _replay_and_scale(training, auditor, whole)
        if is_last:
            return faults
        if splitting is None:
            return faults + _split_loss(auditor, samples)
    return faults + splitting()
