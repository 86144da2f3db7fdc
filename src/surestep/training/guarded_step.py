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
from surestep.training.batches import repacked, tensors_in
from surestep.training.buffers import BufferSnapshot
from surestep.training.closure import Lender, step_by_closure
from surestep.training.components import Components
from surestep.training.explain import Overflow, Replay, Replayer, explain, remember
from surestep.training.explanation import Explanation
from surestep.training.ledger import Ledger, Outcome
from surestep.training.local_norms import LocalNorms
from surestep.training.log import LogTarget, StepLog
from surestep.training.measurement import Evidence, Measurement, Produced, Team
from surestep.training.names import Names
from surestep.training.report import StepReport
from surestep.training.scales import DynamicScale, LossScale, as_scale
from surestep.training.shards import Shards
from surestep.training.spikes import SpikeFilter
from surestep.training.tracer import Tracer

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
        shards: Shards,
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
        self._precision, self._shards = _PRECISIONS[precision], shards
        inner = updater.checked_optimizer(optimizer, scheduler)
        by_closure = updater.needs_closure(inner)
        # Accelerate's own scaler is bypassed along with its wrapper, so ours takes over.
        if loss_scale is None and (precision == "fp16" or getattr(optimizer, "scaler", None) is not None):
            loss_scale = DynamicScale()
        scale = None if loss_scale is None else as_scale(loss_scale)
        self._max_norm = math.inf
        if max_grad_norm is not None:
            self._max_norm = number("max_grad_norm", max_grad_norm, finite=False, hint="None turns clipping off.")
        spikes = None if spike_threshold is None else SpikeFilter(spike_threshold)
        self._local_norms = LocalNorms.create(local_norm, modules, inner)
        max_skips = None if max_skips is None else whole_number("max_skips", max_skips, least=0)
        names = Names(modules, inner)
        step_log = None if log is None or (team is not None and team.ranks.rank) else StepLog(log)
        ledger = Ledger(scheduler, step_log, max_skips, math.inf if by_closure else self._max_norm)
        self._own = Components(modules, inner, by_closure, names, ledger, scale, spikes, team)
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
        return self._own.ledger.steps + (self._pending is not None)

    def check(self) -> None:
        """Settle the latest step: advance the scheduler, write its log row, and raise a `DivergenceError` if due."""
        self._settle()
        self._raise_if_due()

    @torch.inference_mode(False)
    def explain(self) -> Explanation:
        """Replay the latest overflowed batch, changing nothing, and say where its first non-finite value appeared."""
        self._settle()
        return explain(
            Replayer(self._own, self._precision, self._produce, self._measure, self._recover), self._overflow
        )

    def state_dict(self) -> dict[str, Any]:
        """Return all that resuming needs. Like a module's, it shares tensors with the live model."""
        self._settle()
        self._shards.reshard()
        return state.collect(self._own)

    @torch.inference_mode(False)
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from `state_dict()`'s result. If it does not fit, raise a ValueError and change nothing."""
        self._settle()
        self._shards.reshard()
        state.restore(self._own, state_dict)
        self._overflow = None

    def save(self, path: str | os.PathLike[str], extras: Any = None) -> None:
        """Call `check()`, then write a checkpoint atomically. Non-finite state raises a `DivergenceError`.

        Args:
            path: A file; on several ranks, a folder that all of them can reach.
            extras: Your own tensors and plain Python values, such as the data position. `load` returns them.
        """
        self.check()
        self._shards.reshard()
        state.refuse_non_finite(self._own)
        checkpoint.save(path, {**state.collect(self._own), "extras": extras}, self._own.names, self._own.ranks)

    @torch.inference_mode(False)
    def load(self, path: str | os.PathLike[str]) -> Any:
        """Resume from a checkpoint and return its extras. A damaged or unfit one raises before any change."""
        self._shards.reshard()
        loaded = checkpoint.load(path, self._own.names, self._own.ranks)
        self.load_state_dict(loaded)
        return loaded.get("extras")

    def _measure(
        self, produced: Produced, params: Sequence[Tensor], scale: Tensor | None, buffers: BufferSnapshot
    ) -> Measurement:
        own = self._own
        may_grow = (own.scale is not None and own.scale._lowest < 1) or (
            produced.relative and self._max_norm == math.inf
        )
        lr = self._lr(produced.loss) if own.team is not None and own.team.stages > 1 else None
        return Measurement(produced, params, scale, may_grow, buffers, own.team, self._local_norms is not None, lr)

    def _lr(self, like: Tensor) -> Tensor:
        lr = self._own.optimizer.param_groups[0].get("lr")
        if isinstance(lr, Tensor) and lr.device == like.device:
            return lr.detach().reshape(()).to(like.dtype, copy=True)
        return torch.full_like(like, math.nan if lr is None else float(lr))

    @eager
    def _run(self, work: Any) -> StepReport:
        own = self._own
        self._raise_if_due()
        params, modules, device = own.parameters(), all_modules(own.modules), own.device()
        if own.scale is not None and own.scale.value.device != device:
            own.scale._move(device)
        scale = None if own.scale is None else own.scale.value
        replay = Replay(repacked(work), RandomState.capture(device), scale, versions(list(tensors_in(work))))
        buffers = BufferSnapshot(modules, with_weights=not own.by_closure)
        leaves = own_parameters(modules) + params
        lender = Lender(work, replay.work, params) if own.by_closure else None

        def evaluate() -> Measurement:
            _clear_gradients(leaves)
            with torch.enable_grad(), contextlib.nullcontext(work) if lender is None else lender.lend() as batch:
                produced = self._produce(batch, params, replay.scale, self._precision)
            self._settle()  # The device has this step's work queued, so the host may wait for the one before.
            return self._measure(produced, params, replay.scale, buffers)

        try:
            if own.by_closure:
                verdict = None
                measured, outcome = step_by_closure(
                    own.optimizer, evaluate, self._judge, modules, buffers, replay.random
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
        if own.ledger.is_due():
            buffers.restore()
        else:
            self._conclude(replay, measured, outcome, buffers, verdict)
        torch.clear_autocast_cache()  # An enclosing autocast would go on using casts of the old weights.
        self._raise_if_due()
        return outcome.report

    def _judge(self, measured: Measurement, verdict: Tensor) -> Outcome:
        own = self._own
        loss = measured.loss
        norm, _, _, skip = reference.moved(verdict, loss.device, loss.dtype).unbind()
        overflow = skipped = skip.bool()
        if isinstance(empty := measured.count == 0, Tensor) or empty:
            overflow, skipped = overflow & (measured.count != 0), overflow | empty
        spike: Tensor | bool = False
        if own.spikes is not None:
            spike = own.spikes.is_spike(norm) & ~skipped
            skipped = skipped | spike
        lr = self._lr(loss) if measured.lr is None else measured.lr
        scale = torch.ones_like(loss) if own.scale is None else own.scale.value
        local = (None, None) if self._local_norms is None else self._local_norms(measured)
        bad_buffers = False if measured.bad_buffers is None else measured.bad_buffers
        report = StepReport(loss, overflow, skipped, scale, lr, norm, *local)
        return Outcome(report, spike, bad_buffers, own.scale is not None and own.scale._can_fall())

    def _conclude(
        self,
        replay: Replay,
        measured: Measurement,
        outcome: Outcome,
        buffers: BufferSnapshot,
        verdict: Tensor | None,
    ) -> None:
        """Update or skip, and book the step. Without a verdict, a closure optimizer has stepped already."""
        report, optimizer = outcome.report, self._own.optimizer
        free = reads_are_free(report.loss.device)
        if not free and verdict is not None and updater.skips_on_device(optimizer) and not buffers.reshaped():
            drop_new_state = updater.watch_new_state(optimizer)
            buffers.restore_if(report.skipped)
            updater.update(optimizer, measured, verdict, self._max_norm, report.skipped)
            self._adapt(outcome)
            self._pending = outcome.start_reading(), self._on_skip(replay, measured.evidence, drop_new_state)
            return
        values = outcome.start_reading()() if not free or self._own.ledger.needs_values or report.skipped else {}
        if skipped := values.get("skipped"):
            buffers.restore()
        elif verdict is not None:
            try:
                updater.update(optimizer, measured, verdict, self._max_norm, None)
            except Exception:
                buffers.restore()
                raise
        self._adapt(outcome)
        self._own.ledger.enter(values, self._on_skip(replay, measured.evidence) if skipped else None)

    def _adapt(self, outcome: Outcome) -> None:
        own = self._own
        report = outcome.report
        if own.scale is not None:
            own.scale._update(report.overflow, report.skipped)
        if own.spikes is not None and isinstance(outcome.spike, Tensor):
            own.spikes.update(report.grad_norm, outcome.spike, report.skipped)

    def _on_skip(
        self, replay: Replay, evidence: Evidence, undo: Callable[[], None] | None = None
    ) -> Callable[[str], Callable[[], list[str]]]:
        as_left = remember(self._own, replay)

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
        buffers = evidence.spoiled_buffers(self._own.names.modules())
        params = evidence.bad_parameters()
        if cause == "spike" or (cause == "gradient" and not params and self._own.ranks is None):
            params = evidence.largest_parameters()
        return self._own.names.of(params) + buffers

    def _settle(self) -> None:
        if self._pending is not None:
            read, on_skip = self._pending
            values, self._pending = read(), None
            self._own.ledger.enter(values, on_skip)

    def _raise_if_due(self) -> None:
        own = self._own
        streak = own.ledger.streak
        if streak is None or not own.ledger.is_due():
            return
        own.ledger.name_culprits()
        own.ledger.streak = None  # Whoever catches the error may go on, or save.
        names = names_on_any_rank(own.ranks, streak.names)
        try:
            explanation = self.explain() if streak.overflowed else None
        except Exception as failure:  # The stop matters more than its explanation.
            raise streak.error(own.ledger.max_skips, names, None) from failure
        raise streak.error(own.ledger.max_skips, names, explanation)


def _clear_gradients(params: Sequence[Tensor]) -> None:
    for param in params:
        param.grad = None
