"""The guard behind every loop. It is told when a step begins and when the gradients are ready."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

import surestep.kernels as kernels
from surestep._torch.modules import all_modules, own_parameters
from surestep._torch.tensors import versions
from surestep.checkpoint.names import Names
from surestep.distributed.fsdp import FsdpModules
from surestep.distributed.ranks import RankLayout
from surestep.guard import updater
from surestep.guard.buffers import BufferSnapshot
from surestep.guard.explanation import Explanation
from surestep.guard.local_norms import local_norms
from surestep.guard.log import StepLog
from surestep.guard.measurement import Measurement, Verdict
from surestep.guard.options import GuardOptions
from surestep.guard.report import Signs, StepReport, cause_of, start_reading
from surestep.guard.scales import DynamicScale, as_scale
from surestep.guard.skips import SkipCounter
from surestep.guard.spikes import SpikeFilter
from surestep.guard.suspects import Suspects
from surestep.kernels import reference
from surestep.loss.weighting import BatchLoss
from surestep.runtime.readout import Readout, reads_are_free
from surestep.runtime.wrappers import trained_parameters, without_accelerate


class Overflow(NamedTuple):
    """The latest step that overflowed. `replay` is whatever its caller needs to run it again."""

    step: int
    updates: int
    weight_versions: list[int]
    replay: Any


class _Unread(NamedTuple):
    """A step that the device has applied or skipped, while the host does not know which."""

    readout: Readout
    suspects: Suspects
    as_left: Overflow
    ids_with_state: set[int]


class GuardCore:
    """A step is `begin`, the caller's forward and backward, `measure`, `judge` and `conclude`; or else `discard`."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        optimizer: Optimizer,
        rank_layout: RankLayout,
        fsdp: FsdpModules,
        options: GuardOptions,
    ) -> None:
        self.modules, self.rank_layout, self.ranks = modules, rank_layout, rank_layout.ranks
        self.fsdp = fsdp
        self.optimizer, self.scheduler = updater.checked_optimizer(optimizer, options.scheduler), options.scheduler
        self.by_closure = updater.needs_closure(self.optimizer)
        self.scale = None if options.loss_scale is None else as_scale(options.loss_scale)
        # Accelerate's own scaler is bypassed along with its wrapper, so ours takes over.
        if self.scale is None and getattr(optimizer, "scaler", None) is not None:
            self.scale = DynamicScale()
        self._max_norm = max(options.clip_limit(), math.inf if self.by_closure else 0)
        self._local_norm = options.local_norm
        if not isinstance(self._local_norm, bool) and self._local_norm != "group":
            raise ValueError(f'local_norm must be False, True or "group", not {self._local_norm!r}.')
        self.spikes = None if options.spike_threshold is None else SpikeFilter(options.spike_threshold)
        self.names = Names(modules, self.optimizer)
        self.counter = SkipCounter(options.max_skips, self.names)
        self._updater = updater.Updater(self.optimizer, self._max_norm)
        self._log = None if options.log is None or self.ranks.rank else StepLog(options.log)
        self._wants_loss = isinstance(without_accelerate(self.scheduler, "scheduler"), ReduceLROnPlateau)
        self._buffers: BufferSnapshot | None = None
        self._unread: _Unread | None = None
        self.overflow: Overflow | None = None

    @property
    def steps(self) -> int:
        return self.counter.steps + (self._unread is not None)

    def parameters(self) -> list[Tensor]:
        return trained_parameters(self.optimizer)

    def device(self) -> torch.device:
        for group in self.optimizer.param_groups:
            if group["params"]:
                return group["params"][0].device
        # A pipeline stage may have nothing to train.
        return next((tensor.device for tensor in self.names.tensors().values()), self.ranks.device)

    def loss_scale(self, device: torch.device) -> Tensor | None:
        return None if self.scale is None else reference.moved(self.scale.value, device, kernels.wide_dtype(device))

    def begin(self, modules: Sequence[nn.Module]) -> BufferSnapshot:
        """Note the buffers of `modules`, which are all those under the roots."""
        self._buffers = BufferSnapshot(modules, with_weights=not self.by_closure)
        return self._buffers

    def discard(self) -> None:
        """Give up the open step, if there is one, without a trace."""
        if self._buffers is not None:
            self._buffers.restore()
            clear_gradients(own_parameters(all_modules(self.modules)) + self.parameters())
            self._buffers = None

    def measure(
        self, batch: BatchLoss, params: Sequence[Tensor], scale: Tensor | None, buffers: BufferSnapshot
    ) -> Measurement:
        may_grow = (self.scale is not None and self.scale.minimum < 1) or (
            batch.relative and self._max_norm == math.inf
        )
        lr = self._lr(batch.loss) if self.rank_layout.stages > 1 else None
        return Measurement(batch, params, scale, may_grow, buffers, self.rank_layout, bool(self._local_norm), lr)

    def _lr(self, like: Tensor) -> Tensor:
        lr = self.optimizer.param_groups[0].get("lr")
        if isinstance(lr, Tensor) and lr.device == like.device:
            return lr.detach().reshape(()).to(like.dtype, copy=True)
        return torch.full_like(like, math.nan if lr is None else float(lr))

    def judge(self, measured: Measurement) -> Verdict:
        loss, factors = measured.loss, measured.assess(self._max_norm)
        norm, _, _, non_finite = reference.moved(factors, loss.device, loss.dtype).unbind()
        overflow = skipped = non_finite.bool()
        if isinstance(empty := measured.count == 0, Tensor) or empty:
            overflow, skipped = overflow & (measured.count != 0), overflow | empty
        spike: Tensor | bool = False
        if self.spikes is not None:
            spike = self.spikes.is_spike(norm) & ~skipped
            skipped = skipped | spike
        lr = self._lr(loss) if measured.lr is None else measured.lr
        scale = self.loss_scale(loss.device)
        local: tuple[Tensor, ...] = ()
        if self._local_norm:
            groups = [group["params"] for group in self.optimizer.param_groups]
            local = local_norms(measured, self.modules, groups, self._local_norm == "group")
        report = StepReport(
            loss, overflow, skipped, torch.ones_like(loss) if scale is None else scale, lr, norm, *local
        )
        can_fall = isinstance(self.scale, DynamicScale) and report.loss_scale > self.scale.minimum
        bad_buffers = False if measured.bad_buffers is None else measured.bad_buffers
        return Verdict(report, Signs(spike, bad_buffers, can_fall), measured, factors)

    def conclude(self, verdict: Verdict, replay: Any) -> None:
        """Update or skip, and book the step. A closure optimizer has stepped already."""
        assert self._buffers is not None
        report, buffers, suspects = verdict.report, self._buffers, verdict.measured.suspects
        free = reads_are_free(report.loss.device)
        if not free and self._updater.skips_on_device() and not buffers.reshaped():
            ids_with_state = self._updater.ids_with_state()
            buffers.restore_if(report.skipped)
            self._updater.apply(verdict, report.skipped)
            self._close(verdict)
            self._unread = _Unread(
                start_reading(report, verdict.signs), suspects, self._as_left(replay), ids_with_state
            )
            return
        needs_values = not free or self._log is not None or self._wants_loss or report.skipped
        values = start_reading(report, verdict.signs).values() if needs_values else {}
        if values.get("skipped"):
            buffers.restore()
        elif not self.by_closure:
            self._updater.apply(verdict, None)
        self._close(verdict)
        if values.get("overflow"):
            self.overflow = self._as_left(replay)
        self._book(values, suspects)

    def _close(self, verdict: Verdict) -> None:
        report, spike, self._buffers = verdict.report, verdict.signs.spike, None
        torch.clear_autocast_cache()  # An enclosing autocast would go on using casts of the old weights.
        if self.scale is not None:
            self.scale.update(report.overflow, report.skipped)
        if self.spikes is not None and isinstance(spike, Tensor):
            self.spikes.update(report.grad_norm, spike, report.skipped)

    def _as_left(self, replay: Any) -> Overflow:
        return Overflow(self.counter.steps + 1, self.counter.updates, versions(self.parameters()), replay)

    def settle(self) -> None:
        """Book the step that the host has not read yet, if there is one."""
        if (unread := self._unread) is not None:
            values, self._unread = unread.readout.values(), None
            if values["skipped"]:
                self._updater.drop_state(keep=unread.ids_with_state)  # A skipped first step must not leave any.
            if values["overflow"]:
                self.overflow = unread.as_left
            self._book(values, unread.suspects)

    def _book(self, values: dict[str, float], suspects: Suspects) -> None:
        """`values` may be empty for an applied step, unless the log or the scheduler needs them."""
        cause = cause_of(values)
        self.counter.count(cause, values, suspects)
        try:
            if cause is None and self.scheduler is not None:
                self.scheduler.step(*([values["loss"]] if self._wants_loss else []))
        finally:  # The step was taken, even if its schedule has run out.
            if self._log is not None:
                self._log.write(self.counter.steps, values, cause, self._max_norm)

    def stop_if_due(self, explain: Callable[[], Explanation]) -> None:
        if not self.counter.is_due():
            return
        self.discard()
        streak = self.counter.end_streak()  # Whoever catches the error may go on, or save.
        names = self.ranks.union(streak.names)
        try:
            explanation = explain() if streak.overflowed else None
        except Exception as failure:  # The stop matters more than its explanation.
            raise streak.error(self.counter.max_skips, names, None) from failure
        raise streak.error(self.counter.max_skips, names, explanation)


def clear_gradients(params: Sequence[Tensor]) -> None:
    for param in params:
        param.grad = None
