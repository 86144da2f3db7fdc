"""Builds an engine, with the plug-ins that the options ask for."""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from surestep.distributed.strategies.base import Strategy
from surestep.engine.engine import Engine
from surestep.engine.explanation import Explanation
from surestep.engine.plugin import Plugin
from surestep.engine.scales import DynamicScale
from surestep.engine.state import TrainingState
from surestep.guard.options import GuardOptions
from surestep.plugins.checks.runner import Checks, actions_for
from surestep.plugins.drift import ReplicaDrift
from surestep.plugins.ema import EMA
from surestep.plugins.huge_gradients import HugeGradients
from surestep.plugins.layer_health import LayerHealth
from surestep.plugins.rollback.fixed_batch import check_function, loss_on_fixed_batch
from surestep.plugins.rollback.rollback import Rollback
from surestep.plugins.same_batch import SameBatch, tell_if_left_out
from surestep.plugins.spikes import SpikeFilter
from surestep.plugins.step_logger import LogTarget, StepLogger
from surestep.runtime.arguments import one_or_many
from surestep.runtime.findings import Findings


def build_engine(
    modules: Sequence[nn.Module],
    optimizer: Any,
    strategy: Strategy,
    options: GuardOptions,
    *,
    prefixes: list[str] | None = None,
    own_plugins: Sequence[type[Plugin]] = (),
    loss_on: Callable[[Any], float] | None = None,
    explain: Callable[[], Explanation] | None = None,
    on_close: Callable[[], None] | None = None,
) -> Engine:
    """`loss_on` and `explain` are methods of a caller that can replay its batches."""
    options.check()
    # Accelerate's own scaler is bypassed along with its wrapper, so ours takes over.
    has_scaler = any(getattr(each, "scaler", None) is not None for each in one_or_many(optimizer))
    training = TrainingState.of(
        modules,
        optimizer,
        strategy,
        Findings(actions_for(options.checks)),
        prefixes=prefixes,
        scheduler=options.scheduler,
        loss_scale=DynamicScale() if options.loss_scale is None and has_scaler else options.loss_scale,
        max_grad_norm=options.max_grad_norm,
        max_skips=options.max_skips,
        local_norm=options.local_norm,
    )
    tell_if_left_out(training)
    plugins = [kind(training) for kind in own_plugins]
    if training.ranks.size > 1:
        plugins += [SameBatch(training), ReplicaDrift(training)]
    checks = Checks(training)
    plugins.append(checks)
    if options.spike_threshold is not None:
        plugins.append(SpikeFilter(training, options.spike_threshold))
    if (huge := HugeGradients(training)).limit < math.inf:
        plugins.append(huge)
    if options.ema is not None:
        plugins.append(EMA(training, options.ema))
    if (replay := _replay_for(training, options.rollback, loss_on)) is not None:
        plugins.append(Rollback(training, replay, list(plugins)))
    plugins += log_plugins(training, checks, options.log)
    return Engine(training, plugins, explain=explain, on_close=on_close)


def log_plugins(training: TrainingState, checks: Checks, log: LogTarget | None) -> list[Plugin]:
    """They come last, to log what the others have found."""
    if log is None or training.ranks.rank:
        return [StepLogger(training, log)]
    health = LayerHealth(training, checks)
    return [health, StepLogger(training, log, health)]


def _replay_for(training: TrainingState, rollback: Any, loss_on: Any) -> Callable[[Any], float] | None:
    if loss_on is None:
        check_function(rollback)
        return functools.partial(loss_on_fixed_batch, training, rollback) if rollback else None
    if not isinstance(rollback, bool):
        raise TypeError(f"A step replays its own batches, so rollback is True or False, not {rollback!r}.")
    method: Any = weakref.WeakMethod(loss_on)  # The snapshots go as soon as the step does.
    return (lambda replay: method()(replay)) if rollback else None
