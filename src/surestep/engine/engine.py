"""The guard behind every loop. It is told when a step begins and when the gradients are ready."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from surestep._torch.groups import is_lost_connection
from surestep._torch.modules import all_modules, own_parameters
from surestep._torch.tensors import is_dtensor, versions
from surestep.checkpoint.frozen import InitialWeights
from surestep.checkpoint.names import Names
from surestep.distributed.collective_trace import CollectiveTrace, Stop
from surestep.distributed.dtensors import compute_device
from surestep.distributed.failures import Failures, Held
from surestep.distributed.fsdp import FsdpModules
from surestep.distributed.named_sums import NamedSums
from surestep.distributed.ranks import RankLayout
from surestep.distributed.stand_ins import fill_gradients
from surestep.engine.explanation import Explanation
from surestep.engine.open_step import OpenStep
from surestep.engine.optimizers import checked_optimizers, needs_closure, refuse_shared_parameters
from surestep.engine.options import GuardOptions
from surestep.engine.report import (
    cause_of,
    read_now,
    start_reading,
)
from surestep.engine.scales import DynamicScale, FixedScale
from surestep.engine.schedules import Schedules
from surestep.engine.skips import SkipCounter
from surestep.engine.statistics import Statistics, Verdict
from surestep.engine.suspects import Suspects
from surestep.engine.unmanaged import UnmanagedParameters
from surestep.engine.updater import Updater
from surestep.engine.verdict import Judge
from surestep.engine.weights import WeightWatch
from surestep.kernels import reference
from surestep.kernels.backends import wide_dtype
from surestep.loss import metrics as metric_sums
from surestep.loss.metrics import MetricAccumulator
from surestep.loss.weighting import BatchLoss
from surestep.loss.weights import Weight, as_tensor
from surestep.plugins.checks.base import Subject
from surestep.plugins.checks.runner import Checks, actions_for
from surestep.plugins.drift import Drift, Replica
from surestep.plugins.ema import Average
from surestep.plugins.same_batch import Evidence, SameBatch, tell_if_left_out
from surestep.plugins.step_logger import Journal
from surestep.runtime.arguments import one_or_many
from surestep.runtime.findings import Findings
from surestep.runtime.interrupts import StepLock, uninterrupted
from surestep.runtime.readout import Readout, reads_are_free
from surestep.runtime.wrappers import trained_parameters
from surestep.saving.configuration import Configuration
from surestep.saving.run_link import RunLink
from surestep.snapshot.module_state import ModuleState

if TYPE_CHECKING:
    from surestep.plugins.rollback.keeper import Rollback


_SKIPPED = "The step was skipped on all ranks, and nothing has changed."
_SKIPPED_EARLIER = (
    "That was in the latest step, which all ranks skipped. It has changed nothing, and nor has this call."
)


class Overflow(NamedTuple):
    """A step as it was left, in case it overflowed. `replay` is whatever its caller needs to run it again."""

    step: int
    updates: int
    weight_versions: list[int]
    modes: list[bool]
    suspects: Suspects
    replay: Any
    cause: str | None = None


class _Unread(NamedTuple):
    """A step that the device has applied or skipped, while the host does not know which."""

    readout: Readout
    as_left: Overflow
    ids_with_state: set[int]
    held: Held | None


class Engine:
    """A step is `begin`, the caller's forward and backward, `measure`, `decide` and `conclude`; or else `discard`."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        optimizer: Any,
        rank_layout: RankLayout,
        fsdp: FsdpModules,
        options: GuardOptions,
        prefixes: list[str] | None = None,
    ) -> None:
        self.modules = modules
        self.rank_layout = rank_layout
        self.ranks = rank_layout.ranks
        self.fsdp = fsdp
        self.optimizers = checked_optimizers(optimizer)
        self.by_closure = needs_closure(self.optimizers[0])
        self.schedules = Schedules(options.scheduler, self.optimizers)
        options.check()
        # Accelerate's own scaler is bypassed along with its wrapper, so ours takes over.
        if options.loss_scale is None and any(
            getattr(each, "scaler", None) is not None for each in one_or_many(optimizer)
        ):
            options = options._replace(loss_scale=DynamicScale())
        if self.by_closure:
            options = options._replace(max_grad_norm=None)
        self.names = Names(modules, self.optimizers, prefixes)
        refuse_shared_parameters(self.optimizers, self.names)
        self.findings = Findings(actions_for(options.checks))
        self.judge = Judge(modules, self.optimizers, options, self.findings)
        self.counter = SkipCounter(options.max_skips, self.names)
        self.updater = Updater(self.optimizers, self.judge.max_norm)
        self.checks = Checks(
            Subject(modules, self.optimizers, self.schedules, self.names, self.by_closure), self.findings
        )
        self.step = OpenStep(modules, self.optimizers, with_weights=not self.by_closure)
        self.lock = StepLock()
        self.bystanders = UnmanagedParameters()
        self.failures = Failures(self.ranks)
        self._same_batch = SameBatch(self.findings)
        self._drift = Drift(
            Replica(modules, self.optimizers, self.names, self.judge, self.counter), fsdp, self.findings
        )
        tell_if_left_out(rank_layout, self.findings)
        self.overflow: Overflow | None = None
        self.after_overflow: Callable[[Engine], None] | None = None  # It is called once the host knows of one.
        self.average = None if options.ema is None else Average(options.ema, modules, self.device())
        if self.average is not None:
            self.step.before_new_copies = self.average.include_buffers
        self.rollback: Rollback | None = None  # The caller sets it, since only it can run the model.
        fixed_scale = self.judge.scale.minimum if isinstance(self.judge.scale, FixedScale) else None
        own = {"max_grad_norm": options.max_grad_norm, "ema": options.ema, "loss_scale": fixed_scale}
        self.configurations = {"built": Configuration(self.optimizers, self.schedules.all, self.names, own)}
        self.initial_weights = InitialWeights(self.names)
        self.has_searched_schedulers = False
        self.has_log = options.log is not None
        self.run = RunLink()
        self.stopped_at: int | None = None  # The step of the latest `DivergenceError`.
        self.latest_modes: dict[nn.Module, bool] = {}  # Those in which the latest step was trained.
        self.latest_loss = math.nan
        self.ever_trained: set[int] = set()  # Parameters' ids.
        self._weights = WeightWatch(self.parameters())
        self._journal = Journal(options.log, self.ranks.rank, self.findings, self.judge.max_norm, self.optimizers)
        self._metric_names, self._term_names = (NamedSums(self.ranks, metric_sums.WIDTH) for _ in range(2))
        self._has_judged = False
        self._unread: _Unread | None = None

    @property
    def steps(self) -> int:
        return self.counter.steps + (self._unread is not None)

    def parameters(self) -> list[Tensor]:
        return trained_parameters(self.optimizers)

    def all_parameters(self, modules: Sequence[nn.Module]) -> tuple[list[Tensor], list[Tensor]]:
        """Return the optimizers' parameters, and these modules' others that are trainable or hold a gradient."""
        trained = self.parameters()
        known = set(map(id, trained))
        if known.issuperset(map(id, owned := own_parameters(modules))):
            return trained, []
        others = {id(param): param for param in owned if id(param) not in known}
        return trained, [param for param in others.values() if param.requires_grad or param.grad is not None]

    def device(self) -> torch.device:
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                if group["params"]:
                    return compute_device(group["params"][0])
        # A pipeline stage may have nothing to train.
        return next(map(compute_device, self.names.tensors().values()), self.ranks.device)

    def require_whole_state(self) -> None:
        """Raise unless the weights in place may be trained or saved."""
        self.updater.refuse_torn_state()
        self.refuse_averaged()

    def refuse_averaged(self) -> None:
        if self.average is not None and self.average.is_swapped_in:
            raise RuntimeError(
                "The average stands in for the weights, so nothing can be trained, saved or loaded. Do that after the "
                "`with averaged():` block. For the average's values alone, copy model.state_dict() inside it."
            )

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        if self.average is None:
            raise RuntimeError("There is no average of the weights. Pass its decay, as in ema=0.999.")
        with contextlib.ExitStack() as stack:
            self.lock.run(False, self.fsdp.reshard)
            stack.enter_context(self.average.swapped_in())
            stack.callback(self.fsdp.reshard)  # FSDP2's whole copies would keep the average.
            yield

    def begin(self, modules: Sequence[nn.Module]) -> ModuleState:
        """Open a step. `modules` are all those under the roots."""
        buffers = self.step.note_buffers(modules)
        self.step.is_open = True
        return buffers

    @uninterrupted
    def discard(self) -> None:
        """Give up the open step, if there is one, without a trace."""
        self.failures.release()
        if self.step.is_open and self.step.buffers is not None:
            self.step.buffers.restore()
            clear_gradients(own_parameters(all_modules(self.modules)) + self.parameters())
            self.step.close()

    def start_afresh(self, rollback_state: Mapping[str, float] | None = None) -> None:
        """Forget all that a loaded state has outdated."""
        if self.rollback is not None:
            self.rollback.start_afresh(rollback_state)
        self.overflow = self.updater.torn_by = None
        self.latest_modes = {}
        self._drift.start_afresh()
        self._weights.forget()
        self.checks.forget_history()
        self.step.close()

    def note_rollback(self, to_step: int, reason: str) -> None:
        self.overflow = None
        self._weights.forget()
        self.checks.forget_history()
        self.counter.forgive()
        if self.step.buffers is not None:
            self.step.note_buffers(all_modules(self.modules))
        self._journal.write_rollback(self.steps, to_step, reason)

    def term_counts(self, counted: MetricAccumulator, itinerary: CollectiveTrace) -> dict[str, Weight]:
        """Return each term's count over the whole batch, as the mean over the ranks."""
        names = self._term_names
        like = as_tensor(0.0, self.device())
        stop = Stop("terms", lambda _: names.total({}, like))
        totals = itinerary.visit(stop, lambda: names.total(counted.rows, like))
        return {name: count / self.ranks.size for name, (_, count, _, _) in totals.items()}

    def measure(
        self,
        batch: BatchLoss,
        params: Sequence[Tensor],
        scale: Tensor | None,
        buffers: ModuleState,
        evidence: Evidence | None = None,
    ) -> Statistics:
        """`evidence` is for ranks that should each have rows of their own."""
        judge = self.judge
        spread = self.rank_layout
        if self.average is not None and buffers is self.step.buffers:  # Not in a replay.
            self.average.include(params, buffers)
        lr = judge.lr(batch.loss) if spread.stages > 1 else None
        local = bool(judge.local_norm)
        lost = self._weights.lost()
        names = self._metric_names
        notes: dict[str, Weight] = {}
        if self.ranks.size > 1:
            notes["failed"] = float(self.failures.held is not None)
            notes["drift"] = self._drift.note_for_verdict(spread, batch.loss)
            notes["rows"] = self._same_batch.note_for_verdict(evidence, spread, batch.loss)
        try:
            return Statistics(
                batch, params, scale, judge.may_grow(batch), buffers, spread, local, lr, lost, names, notes
            )
        except RuntimeError as error:
            if self.ranks.size > 1 and is_lost_connection(error):
                raise self.failures.give_up(error)  # noqa: B904
            raise

    def without_a_loss(self, params: Sequence[Tensor]) -> BatchLoss:
        """Return what a rank that has failed brings to the verdict."""
        clear_gradients(params)
        if not (self.failures.is_known or reads_are_free(self.device())):
            # The others will run an update that skips itself, and Muon's has collectives.
            fill_gradients([p for p in params if p.requires_grad and (id(p) in self.ever_trained or not is_dtensor(p))])
        return BatchLoss(as_tensor(0.0, self.device()), 0.0)

    def failure_in(self, measured: Statistics) -> Exception | None:
        """Return some rank's error, to be raised, if the hosts of all ranks can know of it by now."""
        if self.ranks.size == 1 or measured.loss.is_meta:
            return None
        failures = self.failures
        failures.note_verdict()
        all_wait = failures.is_known or self.by_closure or not self._has_judged or not self._may_be_late(measured)
        count = float(measured.notes["failed"]) if all_wait or failures.held else 0
        if count and (all_wait or count == self.ranks.size):
            return failures.exchange(failures.release(), _SKIPPED)
        return None

    def _may_be_late(self, measured: Statistics) -> bool:
        """Weights that are offloaded to the host are updated by it, so it must know the verdict."""
        held_on = next((param.device for param in measured.live), measured.loss.device)
        return measured.host_loss is None and not reads_are_free(held_on) and self.updater.skips_on_device()

    def decide(self, measured: Statistics) -> Verdict:
        self.ever_trained.update(map(id, measured.live))
        if self.checks.is_looking:
            self.checks.look_at_gradients(measured.live)
        # The first step waits once on several ranks, to learn the names of the metrics.
        metrics = measured.metrics(may_wait=measured.host_loss is not None or not self._has_judged)
        self._has_judged = True
        return self.judge.verdict(measured, metrics)

    @uninterrupted
    def conclude(self, verdict: Verdict, others: Sequence[Tensor], replay: Any = None, *, wait: bool = False) -> None:
        """Update or skip, and book the step. A closure optimizer has stepped already.

        `others` are the parameters outside the optimizers. With `wait`, the host learns the verdict now.
        """
        assert self.step.buffers is not None
        measured = verdict.measured
        buffers = self.step.buffers
        self.latest_modes = {module: module.training for module in all_modules(self.modules)}
        may_be_late = not (wait or reads_are_free(verdict.factors.device)) and self._may_be_late(measured)
        on_device = may_be_late and not buffers.reshaped()
        if may_be_late and not on_device and float(measured.notes.get("failed", 0)):
            buffers.restore()  # They may have kept their shapes on another rank, whose host does not wait.
            on_device = True
        if self.rollback is not None:
            self.rollback.before_update(replay)
        # One plain backward may serve another guard too, which will judge its own part.
        is_shared = bool(others) and not verdict.measured.loss_is_known and self.step.has_company()
        self.bystanders.note(others and self.step.unclaimed(others), is_shared)
        hook_error = (self._conclude_on_device if on_device else self._conclude_on_host)(verdict, buffers, replay)
        if hook_error is not None:
            raise hook_error

    def _conclude_on_host(self, verdict: Verdict, buffers: ModuleState, replay: Any) -> BaseException | None:
        values = read_now(verdict.report)
        hook_error = None
        if values["skipped"]:
            buffers.restore()
        else:
            self.bystanders.unscale(verdict.measured.divisor, None)
            if not self.by_closure:
                hook_error = self.updater.apply(verdict, None, self.rank_layout.copies)
                self._watch_weights(verdict, None)
            if self.average is not None:
                self.average.update(None)
        self._adapt_and_close(verdict)
        self._book(values, self._as_left(verdict, replay) if values["skipped"] else None)
        return hook_error

    def _conclude_on_device(self, verdict: Verdict, buffers: ModuleState, replay: Any) -> BaseException | None:
        skipped = verdict.report.skipped
        ids_with_state = self.updater.ids_with_state()
        buffers.restore_if(skipped)
        self.bystanders.unscale(verdict.measured.divisor, skipped)
        hook_error = self.updater.apply(verdict, skipped, self.rank_layout.copies)
        lost = self._watch_weights(verdict, skipped)
        if self.average is not None:
            self.average.update(reference.skipping(skipped.to(verdict.factors.dtype)))
        # Ranks that hold other weights learn of it together, in the next verdict.
        more = {} if lost is None or self._holds_a_share() else {"loses_weights": lost}
        self._adapt_and_close(verdict)
        if (held := self.failures.release()) is not None:
            self.failures.postpone(held)
        readout = start_reading(verdict.report, **more)
        self._unread = _Unread(readout, self._as_left(verdict, replay), ids_with_state, held)
        return hook_error

    def _watch_weights(self, verdict: Verdict, skipped: Tensor | None) -> Tensor | None:
        return self._weights.note_update(verdict.measured.live if self.updater.may_lose_weights() else (), skipped)

    def _holds_a_share(self) -> bool:
        """Whether other ranks hold other weights."""
        return self.ranks.size > 1 and (self.rank_layout.stages > 1 or any(map(is_dtensor, self.parameters())))

    def _adapt_and_close(self, verdict: Verdict) -> None:
        self.judge.adapt(verdict.report)
        torch.clear_autocast_cache()  # An enclosing autocast would go on using casts of the old weights.
        self.step.close()

    def _as_left(self, verdict: Verdict, replay: Any) -> Overflow:
        counter = self.counter
        suspects = verdict.measured.suspects
        modes = list(self.latest_modes.values())
        return Overflow(counter.steps + 1, counter.updates, versions(self.parameters()), modes, suspects, replay)

    def settle(self) -> None:
        """Book the step that the host has not read yet, if there is one."""
        if self._unread is not None:
            self._book_unread(self._unread, self._unread.readout.values())

    @uninterrupted
    def _book_unread(self, unread: _Unread, values: dict[str, float]) -> None:
        self._unread = None
        if values["skipped"]:
            self.updater.drop_state(keep=unread.ids_with_state)  # A skipped first step must not leave any.
        if values.get("failed"):
            self.bystanders.drop_after_skip()
            if self.rollback is not None:
                self.rollback.forget_latest_batch()
            raise self.failures.exchange(unread.held, _SKIPPED_EARLIER)
        self._book(values, unread.as_left)

    def _book(self, values: dict[str, float], as_left: Overflow | None) -> None:
        """For an applied step, `as_left` may be None."""
        cause = cause_of(values)
        self.counter.count(cause, values, as_left and as_left.suspects)
        if cause is not None and as_left is not None:
            self.bystanders.drop_after_skip()
            if values["overflow"]:
                self.overflow = as_left._replace(cause=cause)
                if self.after_overflow is not None:
                    self.after_overflow(self)
        if values.get("loses_weights"):
            self.counter.note_lost_weights(self.counter.steps)
        if values.get("has_new_names"):
            self._metric_names.exchange_names()
        if "drift" in values:
            dtype = wide_dtype(self.device())
            self._same_batch.note(values["rows"], cause is not None, dtype)
            self._drift.note(values["drift"], self.rank_layout, dtype)
        self.checks.note(values)
        self.latest_loss = values["loss"]
        if self.rollback is not None:
            self.rollback.note(values)
        try:
            if cause is None:
                self.schedules.step(self.counter.updates, values["loss"])
        finally:  # The step was taken, even if its schedule has run out.
            self._journal.write_step(self.counter.steps, values, cause)

    def record(self, values: Mapping[str, Any]) -> None:
        self._journal.add_record(values)
        if self._unread is None and not self.lock.is_mine():  # Otherwise they wait for their step's row.
            self._journal.write_records(self.counter.steps)

    def end_step(self, explain: Callable[[], Explanation]) -> None:
        if self.rollback is not None and self.may_roll_back():
            self.rollback.after_step()
        if self.counter.is_due():
            self._stop(explain)
        self.findings.tell()

    def may_roll_back(self) -> bool:
        return not (self.step.is_open or self.updater.torn_by or (self.average and self.average.is_swapped_in))

    def check(self, explain: Callable[[], Explanation]) -> None:
        """Settle, and look at the latest update's weights, for which no next step may come."""
        self.settle()
        self.findings.answer_now()
        lost = (flag := self._weights.lost()) is not None and not flag.is_meta and bool(flag)
        if self.ranks.largest(int(lost)) if self._holds_a_share() else lost:
            self.counter.note_lost_weights(self.counter.steps)
        self.end_step(explain)

    def replicas_differ(self) -> bool:
        """Compare them for a save, and tell of a difference."""
        return self.ranks.size > 1 and self._drift.before_save(self.rank_layout, as_tensor(0.0, self.device()))

    def stop_if_due(self, explain: Callable[[], Explanation]) -> None:
        """A rollback, at the step's end, may yet mend the cause."""
        if self.counter.is_due() and self.rollback is None:
            self._stop(explain)

    def _stop(self, explain: Callable[[], Explanation]) -> None:
        self.discard()
        self.stopped_at = self.steps
        streak = self.counter.end_streak()  # Whoever catches the error may go on, or save.
        names = self.ranks.union(
            self.names.of(self._weights.take_culprits()) if streak.cause == "weights" else streak.names
        )
        try:
            explanation = explain() if streak.overflowed else None
        except Exception as failure:  # The stop matters more than its explanation.
            raise streak.error(self.counter.max_skips, names, None) from failure
        raise streak.error(self.counter.max_skips, names, explanation)

    def what_was_non_finite(self) -> Explanation:
        """Explain the latest overflow without a replay."""
        if (overflow := self.overflow) is None or overflow.cause is None:
            return Explanation()
        culprits = self.ranks.union(overflow.suspects.culprits(overflow.cause, self.names))
        return Explanation(overflow.step, cause=overflow.cause, parameters=tuple(culprits))


def clear_gradients(params: Sequence[Tensor]) -> None:
    for param in params:
        param.grad = None
