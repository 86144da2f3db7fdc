"""All that follows backward, shared by `TrainStep` and `PipelineStep`."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from surestep._torch_private import all_modules, own_parameters, versions
from surestep.kernels import reference
from surestep.runtime.eager import eager
from surestep.runtime.random_state import RandomState
from surestep.runtime.ranks import names_on_any_rank
from surestep.runtime.readout import reads_are_free
from surestep.training import checkpoint, state, updater
from surestep.training.arguments import number, whole_number
from surestep.training.batches import tensors_in
from surestep.training.buffers import BufferSnapshot
from surestep.training.closure import step_by_closure
from surestep.training.explain import Overflow, Replay, explain, remember
from surestep.training.explanation import Explanation
from surestep.training.ledger import Ledger, Outcome
from surestep.training.local_norms import LocalNorms
from surestep.training.log import LogTarget, StepLog
from surestep.training.measurement import Evidence, Measurement, Produced, Team
from surestep.training.names import Names
from surestep.training.report import StepReport
from surestep.training.scales import DynamicScale, LossScale, as_scale
from surestep.training.spikes import SpikeFilter
from surestep.training.tracer import Tracer
from surestep.training.wrappers import trained_parameters

_PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def autocast(device: torch.device, dtype: torch.dtype | None) -> contextlib.AbstractContextManager[Any]:
    if dtype is None or not torch.amp.is_autocast_available(device.type):
        return contextlib.nullcontext()
    return torch.autocast(device.type, dtype)


class GuardedStep:
    """Subclasses say how gradients are produced. On several ranks, all of them must call every method."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        optimizer: torch.optim.Optimizer,
        team: Team | None,
        *,
        precision: str,
        max_grad_norm: float | None,
        loss_scale: LossScale | float | Tensor | None,
        scheduler: Any,
        spike_threshold: float | str | None,
        max_skips: int | None,
        local_norm: bool | str,
        log: LogTarget | None,
    ) -> None:
        if not isinstance(precision, str) or precision not in _PRECISIONS:
            raise ValueError(f'precision must be "fp32", "bf16" or "fp16", not {precision!r}.')
        self._modules, self._precision = modules, _PRECISIONS[precision]
        self._team, self._ranks = team, None if team is None else team.ranks
        self._stage_index = 0 if team is None else team.stage
        self._optimizer = updater.checked_optimizer(optimizer, scheduler)
        self._by_closure = updater.needs_closure(self._optimizer)
        # Accelerate's own scaler is bypassed along with its wrapper, so ours takes over.
        if loss_scale is None and (precision == "fp16" or getattr(optimizer, "scaler", None) is not None):
            loss_scale = DynamicScale()
        self._scale = None if loss_scale is None else as_scale(loss_scale)
        self._max_norm = math.inf
        if max_grad_norm is not None:
            self._max_norm = number("max_grad_norm", max_grad_norm, finite=False, hint="None turns clipping off.")
        self._spikes = None if spike_threshold is None else SpikeFilter(spike_threshold)
        self._local_norms = LocalNorms.create(local_norm, modules, self._optimizer)
        max_skips = None if max_skips is None else whole_number("max_skips", max_skips, least=0)
        self._names = Names(modules, self._optimizer)
        step_log = None if log is None or (self._ranks is not None and self._ranks.rank) else StepLog(log)
        self._ledger = Ledger(scheduler, step_log, max_skips, math.inf if self._by_closure else self._max_norm)
        self._pending: tuple[Callable[[], dict[str, float]], Callable[[str], Callable[[], list[str]]]] | None = None
        self._overflow: Overflow | None = None

    def _produce(
        self,
        work: Any,
        params: Sequence[Tensor],
        scale: Tensor | None,
        precision: torch.dtype | None,
        tracer: Tracer | None = None,
    ) -> Produced:
        """Run forward and backward, and leave the scaled gradients, reduced over the ranks, in `.grad`."""
        raise NotImplementedError

    def _recover(self) -> None:
        """Reset the engine after an exception in `_produce`."""

    @property
    def steps(self) -> int:
        """How many steps were taken, skipped ones included. A checkpoint restores it."""
        return self._ledger.steps + (self._pending is not None)

    def check(self) -> None:
        """Settle the latest step: advance the scheduler, write its log row, and raise a `DivergenceError` if due."""
        self._settle()
        self._raise_if_due()

    @torch.inference_mode(False)
    def explain(self) -> Explanation:
        """Replay the latest overflowed batch, changing nothing, and say where its first non-finite value appeared."""
        self._settle()
        return explain(self, self._overflow, self._ledger.steps - self._ledger.skips)

    def state_dict(self) -> dict[str, Any]:
        """Return all that resuming needs. Like a module's, it shares tensors with the live model."""
        self._settle()
        return state.collect(self)

    @torch.inference_mode(False)
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from `state_dict()`'s result. If it does not fit, raise a ValueError and change nothing."""
        state.restore(self, state_dict)

    def save(self, path: str | os.PathLike[str], extras: Any = None) -> None:
        """Call `check()`, then write a checkpoint atomically. Non-finite state raises a `DivergenceError`.

        Args:
            path: A file; on several ranks, a folder that all of them can reach.
            extras: Your own tensors and plain Python values, such as the data position. `load` returns them.
        """
        self.check()
        state.refuse_non_finite(self)
        checkpoint.save(path, {**state.collect(self), "extras": extras}, self._names, self._ranks)

    @torch.inference_mode(False)
    def load(self, path: str | os.PathLike[str]) -> Any:
        """Resume from a checkpoint and return its extras. A damaged or unfit one raises before any change."""
        loaded = checkpoint.load(path, self._names, self._ranks)
        state.restore(self, loaded)
        return loaded.get("extras")

    def _parameters(self) -> list[Tensor]:
        return trained_parameters(self._optimizer)

    def _device(self) -> torch.device:
        for group in self._optimizer.param_groups:
            if group["params"]:
                return group["params"][0].device
        # A pipeline stage may have nothing to train.
        held = next(iter(self._names.tensors().values()), None)
        return held.device if held is not None else self._ranks.device if self._ranks else torch.get_default_device()

    def _measure(
        self, produced: Produced, params: Sequence[Tensor], scale: Tensor | None, buffers: BufferSnapshot
    ) -> Measurement:
        may_grow = (self._scale is not None and self._scale._lowest < 1) or (
            produced.relative and self._max_norm == math.inf
        )
        lr = self._lr(produced.loss) if self._team is not None and self._team.stages > 1 else None
        return Measurement(produced, params, scale, may_grow, buffers, self._team, self._local_norms is not None, lr)

    def _lr(self, like: Tensor) -> Tensor:
        lr = self._optimizer.param_groups[0].get("lr")
        if isinstance(lr, Tensor) and lr.device == like.device:
            return lr.detach().reshape(()).to(like.dtype, copy=True)
        return torch.full_like(like, math.nan if lr is None else float(lr))

    @eager
    def _run(self, work: Any) -> StepReport:
        self._raise_if_due()
        params, modules, device = self._parameters(), all_modules(self._modules), self._device()
        if self._scale is not None and self._scale.value.device != device:
            self._scale._move(device)
        scale = None if self._scale is None else self._scale.value
        replay = Replay(work, RandomState.capture(device), scale, versions(list(tensors_in(work))))
        buffers, leaves = BufferSnapshot(modules, with_weights=not self._by_closure), own_parameters(modules) + params

        def evaluate() -> Measurement:
            _clear_gradients(leaves)
            with torch.enable_grad():
                produced = self._produce(work, params, replay.scale, self._precision)
            self._settle()  # The device has this step's work queued, so the host may wait for the one before.
            return self._measure(produced, params, replay.scale, buffers)

        try:
            if self._by_closure:
                verdict = None
                measured, outcome = step_by_closure(
                    self._optimizer, evaluate, self._judge, modules, buffers, replay.random
                )
            else:
                measured = evaluate()
                verdict = measured.verdict(self._max_norm)
                outcome = self._judge(measured, verdict)
        except BaseException:
            self._recover()
            buffers.restore()
            _clear_gradients(leaves)
            raise
        if self._ledger.is_due():
            buffers.restore()
        else:
            self._conclude(replay, measured, outcome, buffers, verdict)
        torch.clear_autocast_cache()  # An enclosing autocast would go on using casts of the old weights.
        self._raise_if_due()
        return outcome.report

    def _judge(self, measured: Measurement, verdict: Tensor) -> Outcome:
        loss = measured.loss
        norm, _, _, skip = reference.moved(verdict, loss.device, loss.dtype).unbind()
        overflow = skipped = skip.bool()
        if isinstance(empty := measured.count == 0, Tensor) or empty:
            overflow, skipped = overflow & (measured.count != 0), overflow | empty
        spike: Tensor | bool = False
        if self._spikes is not None:
            spike = self._spikes.is_spike(norm) & ~skipped
            skipped = skipped | spike
        lr = self._lr(loss) if measured.lr is None else measured.lr
        scale = torch.ones_like(loss) if self._scale is None else self._scale.value
        local = (None, None) if self._local_norms is None else self._local_norms(measured)
        bad_buffers = False if measured.bad_buffers is None else measured.bad_buffers
        report = StepReport(loss, overflow, skipped, scale, lr, norm, *local)
        return Outcome(report, spike, bad_buffers, self._scale is not None and self._scale._can_fall())

    def _conclude(
        self,
        replay: Replay,
        measured: Measurement,
        outcome: Outcome,
        buffers: BufferSnapshot,
        verdict: Tensor | None,
    ) -> None:
        """Update or skip, and book the step. Without a verdict, a closure optimizer has stepped already."""
        report, optimizer = outcome.report, self._optimizer
        free = reads_are_free(report.loss.device)
        if not free and verdict is not None and updater.skips_on_device(optimizer) and not buffers.reshaped():
            drop_new_state = updater.watch_new_state(optimizer)
            buffers.restore_if(report.skipped)
            updater.update(optimizer, measured, verdict, self._max_norm, report.skipped)
            self._adapt(outcome)
            self._pending = outcome.start_reading(), self._on_skip(replay, measured.evidence, drop_new_state)
            return
        values = outcome.start_reading()() if not free or self._ledger.needs_values or report.skipped else {}
        if skipped := values.get("skipped"):
            buffers.restore()
        elif verdict is not None:
            try:
                updater.update(optimizer, measured, verdict, self._max_norm, None)
            except Exception:
                buffers.restore()
                raise
        self._adapt(outcome)
        self._ledger.enter(values, self._on_skip(replay, measured.evidence) if skipped else None)

    def _adapt(self, outcome: Outcome) -> None:
        report = outcome.report
        if self._scale is not None:
            self._scale._update(report.overflow, report.skipped)
        if self._spikes is not None and isinstance(outcome.spike, Tensor):
            self._spikes.update(report.grad_norm, outcome.spike, report.skipped)

    def _on_skip(
        self, replay: Replay, evidence: Evidence, undo: Callable[[], None] | None = None
    ) -> Callable[[str], Callable[[], list[str]]]:
        as_left = remember(self, replay)

        def note(cause: str) -> Callable[[], list[str]]:
            if undo is not None:
                undo()
            if cause not in ("spike", "empty"):
                self._overflow = as_left
            return functools.partial(self._culprits, evidence, cause)

        return note

    def _culprits(self, evidence: Evidence, cause: str) -> list[str]:
        if cause in ("empty", "update"):
            return []
        buffers = evidence.spoiled_buffers(self._names.modules())
        params = evidence.bad_parameters()
        if cause == "spike" or (cause == "gradient" and not params and self._ranks is None):
            params = evidence.largest_parameters()
        return self._names.of(params) + buffers

    def _settle(self) -> None:
        if self._pending is not None:
            read, on_skip = self._pending
            values, self._pending = read(), None
            self._ledger.enter(values, on_skip)

    def _raise_if_due(self) -> None:
        streak = self._ledger.streak
        if streak is None or not self._ledger.is_due():
            return
        self._ledger.name_culprits()
        self._ledger.streak = None  # Whoever catches the error may go on, or save.
        names = names_on_any_rank(self._ranks, streak.names)
        try:
            explanation = self.explain() if streak.overflowed else None
        except Exception as failure:  # The stop matters more than its explanation.
            raise streak.error(self._ledger.max_skips, names, None) from failure
        raise streak.error(self._ledger.max_skips, names, explanation)


def _clear_gradients(params: Sequence[Tensor]) -> None:
    for param in params:
        param.grad = None
