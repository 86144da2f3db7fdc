"""From a step's statistics to its verdict: in Python's numbers where reads are free, and else on the device."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surestep.engine.local_norms import local_norms
from surestep.engine.plugin import Plugin, Produced
from surestep.engine.record import StepRecord
from surestep.engine.scales import DynamicScale
from surestep.engine.state import TrainingState
from surestep.engine.statistics import Statistics
from surestep.kernels import reference
from surestep.loss.weights import Weight
from surestep.runtime.flags import Flag, any_of, unless
from surestep.snapshot.writes import Comparison


class Verdict(NamedTuple):
    """What is to be done with a step. `factors` is `Statistics.assess`'s result."""

    record: StepRecord
    factors: Tensor
    local_norms: tuple[Tensor, Tensor] | None
    statistics: Statistics
    produced: Produced
    comparison: Comparison | None = None


def learning_rate(training: TrainingState, like: Tensor) -> Weight:
    lr = training.optimizers[0].param_groups[0].get("lr")
    if isinstance(lr, Tensor) and lr.device == like.device:
        return lr.detach().reshape(()).to(like.dtype, copy=True)
    return math.nan if lr is None else float(lr)


def _on_host(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value


def _as_it_is(value: Any) -> Any:
    return value


def decide(
    training: TrainingState,
    produced: Produced,
    statistics: Statistics,
    metrics: Mapping[str, Weight],
    vetoes: Sequence[Plugin],
) -> Verdict:
    loss = statistics.loss
    factors = statistics.assess(training.max_norm)
    if statistics.host_loss is None:
        read = _as_it_is
        norm, _, _, non_finite = reference.moved(factors, loss.device, loss.dtype).unbind()
    else:  # Each tensor operation would cost a small step 1%.
        read = _on_host
        norm, _, _, non_finite = factors.tolist()
    has_failed = read(statistics.failures) != 0
    is_non_finite = non_finite != 0
    is_void = (read(statistics.count) == 0) | has_failed  # Such a step must not move the loss scale.
    skipped = is_non_finite if is_void is False else is_non_finite | is_void
    spike: Flag = False
    if vetoes:
        spike = unless(read(any_of(plugin.veto(norm) for plugin in vetoes)), skipped)
        skipped = any_of([skipped, spike])
    scale, scale_can_fall = _scale_in_use(training, produced, loss.device)
    findings = training.findings
    if findings.has_asked and read is _on_host:  # Part of the model or of the batch is on an accelerator.
        findings.answer_now()
    record = StepRecord(
        loss=loss if statistics.host_loss is None else statistics.host_loss,
        overflow=is_non_finite if is_void is False else unless(is_non_finite, is_void),
        skipped=skipped,
        loss_scale=read(scale),
        lr=read(learning_rate(training, loss) if statistics.lr is None else statistics.lr),
        grad_norm=norm,
        spike=spike,
        bad_buffers=statistics.bad_buffers is not None and read(statistics.bad_buffers),
        lost_weights=statistics.lost_weights is not None and read(statistics.lost_weights),
        has_failed=has_failed,
        scale_can_fall=read(scale_can_fall),
        loss_is_known=statistics.loss_is_known,
        has_new_names=statistics.has_new_names is not None and statistics.has_new_names,
        metrics=metrics and {name: read(value) for name, value in metrics.items()},
        sums=statistics.contributions,
        answers=findings.take_questions() if findings.has_asked else {},
    )
    norms = local_norms(training, statistics) if training.local_norm else None
    return Verdict(record, factors, norms, statistics, produced)


def _scale_in_use(training: TrainingState, produced: Produced, device: torch.device) -> tuple[Weight, Flag]:
    """Return the loss scale, and whether it is still above its floor."""
    if produced.scaled_by is not None:
        return produced.scaled_by, produced.scaled_by > 1
    if (value := training.loss_scale(device)) is None:
        return 1.0, False
    return value, isinstance(training.scale, DynamicScale) and value > training.scale.minimum
