"""The sequence of a step. Its callers only produce the gradients, between `begin` and `finish`."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from surestep._torch.modules import all_modules, own_parameters
from surestep._torch.tensors import is_dtensor, versions
from surestep.distributed.collective_trace import PeerFailed
from surestep.distributed.named_sums import NamedSums
from surestep.distributed.stand_ins import fill_gradients
from surestep.engine.explanation import Explanation
from surestep.engine.plugin import Hooks, Plugin, Produced, Rewind
from surestep.engine.record import RecordInTransit, StepRecord
from surestep.engine.report import StepReport
from surestep.engine.scales import DynamicScale
from surestep.engine.state import TrainingState, clear_gradients
from surestep.engine.statistics import Statistics
from surestep.engine.suspects import Overflow
from surestep.engine.unmanaged import UnmanagedParameters
from surestep.engine.updater import Updater
from surestep.engine.verdict import Verdict, decide, learning_rate
from surestep.engine.weights import WeightWatch
from surestep.loss.metrics import WIDTH
from surestep.loss.weighting import BatchLoss
from surestep.loss.weights import as_tensor
from surestep.runtime.interrupts import StepLock, uninterrupted
from surestep.runtime.readout import reads_are_free
from surestep.runtime.text import warn
from surestep.snapshot.snapshot import Snapshot
from surestep.snapshot.writes import Comparison

_Plugin = TypeVar("_Plugin", bound=Plugin)

_SKIPPED = "The step was skipped on all ranks, and nothing has changed."
_SKIPPED_EARLIER = (
    "That was in the latest step, which all ranks skipped. It has changed nothing, and nor has this call."
)


class _Unread(NamedTuple):
    """A step that the device has applied or skipped, while the host does not know which."""

    record: RecordInTransit
    as_left: Overflow
    comparison: Comparison | None
    ids_with_state: set[int] | None  # Before the step, if the engine took it.
    held: Any  # This rank's error in it, if any.


class Engine:
    """A step is `begin`, the caller's forward and backward, and `finish`; after an exception, `abort`.

    Args:
        training: What is trained.
        plugins: In the order in which they are called.
        explain: A method of the caller's that replays the latest overflow, if it can.
        on_close: A method of the caller's, to be called as each step ends, while signals wait.
    """

    def __init__(
        self,
        training: TrainingState,
        plugins: Sequence[Plugin],
        *,
        explain: Callable[[], Explanation] | None = None,
        on_close: Callable[[], None] | None = None,
    ) -> None:
        self.training = training
        self.plugins = plugins
        self.lock = StepLock()
        self.updater = Updater(training.optimizers, training.max_norm)
        self.unmanaged = UnmanagedParameters()
        self.overflow: Overflow | None = None
        self.stopped_at: int | None = None  # The step of the latest `DivergenceError`.
        self.latest_loss = math.nan
        self.latest_modes: dict[nn.Module, bool] = {}  # Those in which the latest step was trained.
        self._hooks = Hooks(plugins)
        # The caller owns the engine, and a cycle would keep their memory past its last use.
        self._explain = explain and weakref.WeakMethod(explain)
        self._on_close = on_close and weakref.WeakMethod(on_close)
        self._weights = WeightWatch(training.parameters())
        self._metric_names = NamedSums(training.ranks, WIDTH)
        self._ever_trained: set[int] = set()  # Parameters' ids.
        self._is_first = True
        self._unread: _Unread | None = None

    # The sequence.

    def begin(self, modules: Sequence[nn.Module], *, may_compare: bool = True) -> Snapshot:
        """Open a step, and note what its forward may write. `modules` are all those under the roots."""
        start = self.take_snapshot(modules, may_compare=may_compare)
        self.training.step.open()
        for plugin in self._hooks["on_begin"]:
            plugin.on_begin()
        return start

    def finish(self, produced: Produced) -> StepReport:
        """Take the step whose scaled gradients are in `.grad`, or skip it."""
        report = self.conclude(self.judge(produced))
        self.end_step()
        return report

    def judge(self, produced: Produced) -> Verdict:
        """The first half of `finish`, which changes nothing. A solver runs between the two."""
        comparison = self.training.step.take_comparison()
        written = None if comparison is None else comparison.end(produced.loss.loss.device)
        statistics = self.measure(produced)
        self._ever_trained.update(map(id, statistics.live))
        for plugin in self._hooks["before_update"]:
            plugin.before_update(produced, statistics.live)
        for plugin in self._hooks["on_statistics"]:
            plugin.on_statistics(statistics)
        # The first step waits once on several ranks, to learn the names of the metrics.
        metrics = statistics.metrics(may_wait=statistics.host_loss is not None or self._is_first)
        self._is_first = False
        verdict = decide(self.training, produced, statistics, metrics, self._hooks["veto"])
        if written is not None:
            flags = written if statistics.host_loss is None else written.tolist()
            verdict = verdict._replace(record=verdict.record._replace(written=flags))
        return verdict if comparison is None else verdict._replace(comparison=comparison)

    def measure(self, produced: Produced) -> Statistics:
        """Read the gradients once, and agree with the other ranks. Raise the error of any that has failed."""
        training = self.training
        assert training.step.start is not None
        self.flush()  # The device has this step's work queued, so the host may wait for the one before.
        if training.counter.is_due() and not self._hooks["repair"]:  # A repair may yet mend the cause.
            self._stop()
        contributors = self._hooks["contribute"] if training.ranks.size > 1 else ()
        loss = produced.loss
        statistics = Statistics(
            training,
            loss,
            produced.trained,
            training.loss_scale(loss.loss.device),
            training.step.start,
            metric_names=self._metric_names,
            lr=learning_rate(training, loss.loss) if training.strategy.layout.stages > 1 else None,
            lost_weights=self._weights.lost(),
            contributions={plugin.name: plugin.contribute(produced) for plugin in contributors},
        )
        if training.ranks.size > 1 and not statistics.loss.is_meta:
            self._raise_if_a_rank_failed(statistics)
        return statistics

    @uninterrupted
    def conclude(self, verdict: Verdict) -> StepReport:
        """The second half of `finish`: update or skip, and close the step."""
        training = self.training
        assert training.step.start is not None
        start = training.step.start.forward
        self.latest_modes = {module: module.training for module in start.modules}
        self._note_unmanaged(verdict.produced)

        # Where the host does not wait, the device undoes the forward or not, and the update skips itself.
        is_late = self._is_left_to_the_device(verdict)
        record = verdict.record
        if not is_late and verdict.statistics.host_loss is None:
            record = RecordInTransit(record, verdict.statistics.loss).read()
        report = StepReport(record, verdict.statistics.loss, verdict.local_norms)
        skipping = report.skipped if is_late else None
        ids_with_state = self.updater.ids_with_state() if is_late else set()
        if skipping is not None:
            start.restore_if(skipping)
        is_skipped = skipping is None and bool(record.skipped)
        hook_error = None
        if is_skipped:
            start.restore()
        else:
            hook_error, record = self._update(verdict, record, skipping)

        if isinstance(training.scale, DynamicScale):
            training.scale.update(report.overflow, report.skipped)
        for plugin in self._hooks["after_update"]:
            plugin.after_update(report, is_skipped if skipping is None else skipping)
        torch.clear_autocast_cache()  # An enclosing autocast would go on using casts of the old weights.
        self._close()

        if skipping is None:
            self._record(record, self._as_left(verdict) if is_skipped else None, verdict.comparison)
        else:
            held = training.strategy.failures.postpone()
            in_transit = RecordInTransit(record, report.loss)
            self._unread = _Unread(in_transit, self._as_left(verdict), verdict.comparison, ids_with_state, held)
            training.counter.expect_one()
        if hook_error is not None:
            raise hook_error
        return report

    def observe(self, verdict: Verdict, *, undoes_forward: bool) -> None:
        """In place of `conclude`, for a caller whose optimizer has had its turn. The record says what became of it."""
        record = verdict.record
        loss = verdict.statistics.loss
        if undoes_forward and self.training.step.start is not None:
            self.training.step.start.forward.restore()
        for plugin in self._hooks["after_update"]:
            plugin.after_update(StepReport(record, loss, None), record.skipped)
        self._close()
        as_left = self._as_left(verdict)
        if verdict.statistics.host_loss is None:
            self._unread = _Unread(RecordInTransit(record, loss), as_left, verdict.comparison, None, None)
            self.training.counter.expect_one()
        else:
            self._record(record, as_left if record.skipped else None, verdict.comparison)

    def flush(self) -> None:
        """Record the step that the host has not read yet, if there is one."""
        if self._unread is not None:
            self._record_unread(self._unread, self._unread.record.read())

    def end_step(self) -> None:
        """Do what may raise or take long, now that the state is whole."""
        if self._hooks["repair"]:
            self.repair(is_saving=False)
        if self.training.counter.is_due():
            self._stop()
        self.training.findings.tell()

    @uninterrupted
    def abort(self) -> None:
        """Give up the open step, if there is one, without a trace."""
        training = self.training
        training.strategy.failures.release()
        if training.step.is_open and training.step.start is not None:
            training.step.take_comparison()
            training.step.start.restore()
            clear_gradients(own_parameters(all_modules(training.modules)) + training.parameters())
            self._close()

    def loss_after(self, error: BaseException | None, params: Sequence[Tensor]) -> BatchLoss:
        """Take an error in forward or backward to the other ranks. Return what this one brings to the verdict.

        `error` is None if the caller has held it already. One that concerns no other rank is raised.
        """
        strategy = self.training.strategy
        try:
            if isinstance(error, PeerFailed):
                strategy.failures.note_known()
            elif isinstance(error, Exception) and strategy.ranks.size > 1:
                strategy.on_error(error)
            elif error is not None:
                raise error
        finally:
            strategy.recover()
        clear_gradients(params)
        device = self.training.device()
        if not (strategy.failures.is_known or reads_are_free(device)):
            # The others will run an update that skips itself, and Muon's and SOAP's have collectives.
            ever = self._ever_trained
            fill_gradients([p for p in params if p.requires_grad and (id(p) in ever or not is_dtensor(p))])
        return BatchLoss(as_tensor(0.0, device), 0.0)

    # Its parts.

    def take_snapshot(self, modules: Sequence[nn.Module], *, may_compare: bool = False) -> Snapshot:
        """Note the state that the open or the next step goes back to."""
        for plugin in self._hooks["before_snapshot"]:
            plugin.before_snapshot()
        return self.training.step.take_snapshot(modules, may_compare=may_compare)

    def _raise_if_a_rank_failed(self, statistics: Statistics) -> None:
        """The hosts of all ranks must raise together, so where some do not wait, they do it in the next call."""
        failures = self.training.strategy.failures
        failures.note_verdict()
        all_wait = failures.is_known or self.training.by_closure or self._is_first or not self._may_be_late(statistics)
        count = float(statistics.failures) if all_wait or failures.held else 0
        if count and (all_wait or count == self.training.ranks.size):
            raise failures.exchange(failures.release(), _SKIPPED)

    def _may_be_late(self, statistics: Statistics) -> bool:
        """Weights that are offloaded to the host are updated by it, so it must know the verdict."""
        if statistics.host_loss is not None:
            return False
        held_on = next((param.device for param in statistics.live), statistics.loss.device)
        return not reads_are_free(held_on) and self.updater.skips_on_device()

    def _is_left_to_the_device(self, verdict: Verdict) -> bool:
        training = self.training
        # Solvers read every loss, and frameworks must know whether to step their schedulers.
        if training.by_closure or verdict.produced.scaled_by is not None or not self._may_be_late(verdict.statistics):
            return False
        if reads_are_free(verdict.factors.device):
            return False
        assert training.step.start is not None
        if not training.step.start.forward.needs_the_host():
            return True
        if verdict.record.has_failed:  # Another rank's host may not be waiting, and all must raise together.
            training.step.start.restore()
            return True
        return False

    def _note_unmanaged(self, produced: Produced) -> None:
        step = self.training.step
        # One plain backward may serve another guard too, which will judge its own part.
        is_shared = bool(produced.others) and not produced.loss.is_known and step.has_company()
        self.unmanaged.note(produced.others and step.unclaimed(produced.others), is_shared)

    def _update(
        self, verdict: Verdict, record: StepRecord, skipping: Tensor | None
    ) -> tuple[BaseException | None, StepRecord]:
        """Return an error from an optimizer's hook, to be raised once the step is complete, and the final record."""
        training = self.training
        self.unmanaged.unscale(verdict.statistics.divisor, skipping)
        if training.by_closure:  # It has stepped already.
            return None, record
        hook_error = self.updater.apply(verdict.statistics, verdict.factors, skipping, training.strategy.layout.copies)
        lost = self._weights.note_update(verdict.statistics.live if self.updater.may_lose_weights() else (), skipping)
        # Ranks that hold other weights learn of it together, in the next verdict.
        if skipping is not None and lost is not None and not self._holds_a_share():
            record = record._replace(loses_weights=lost)
        return hook_error, record

    def _holds_a_share(self) -> bool:
        """Whether other ranks hold other weights."""
        training = self.training
        is_split = training.strategy.layout.stages > 1
        return training.ranks.size > 1 and (is_split or any(map(is_dtensor, training.parameters())))

    def _close(self) -> None:
        self.training.step.close()
        for plugin in self._hooks["on_close"]:
            plugin.on_close()
        if self._on_close is not None and (on_close := self._on_close()) is not None:
            on_close()

    def _as_left(self, verdict: Verdict) -> Overflow:
        counter = self.training.counter
        return Overflow(
            step=counter.steps + 1,
            updates=counter.updates,
            weight_versions=versions(verdict.produced.trained),
            modes=self.latest_modes,
            suspects=verdict.statistics.suspects,
            replay=verdict.produced.replay,
        )

    @uninterrupted
    def _record_unread(self, unread: _Unread, record: StepRecord) -> None:
        self._unread = None
        self.training.counter.expect_none()
        if record.skipped and unread.ids_with_state is not None:
            self.updater.drop_state(keep=unread.ids_with_state)  # A skipped first step must not leave any.
        if record.has_failed:
            self.unmanaged.drop_after_skip()
            for plugin in self._hooks["on_failure"]:
                plugin.on_failure()
            raise self.training.strategy.failures.exchange(unread.held, _SKIPPED_EARLIER)
        self._record(record, unread.as_left if record.skipped else None, unread.comparison)

    def _record(self, record: StepRecord, skipped: Overflow | None, comparison: Comparison | None) -> None:
        """Count a step that the host has read, tell the plug-ins, and step the schedulers."""
        training = self.training
        training.counter.count(record, skipped and skipped.suspects)
        if skipped is not None:
            self.unmanaged.drop_after_skip()
            if record.overflow or record.cause == "spike":
                self.overflow = skipped._replace(cause=record.cause)
        if record.has_new_names:
            self._metric_names.exchange_names()
        if record.answers:
            training.findings.take_answers(record.answers)
        training.writes.count_step(skipped is not None)
        if comparison is not None:
            training.learn_from(comparison, record.written, is_undone=skipped is not None)
        self.latest_loss = record.loss
        for plugin in self._hooks["on_record"]:
            plugin.on_record(record)
        if skipped is None:
            training.schedules.step(training.counter.updates, record.loss)

    def _stop(self) -> None:
        training = self.training
        self.abort()
        self.stopped_at = training.steps
        streak = training.counter.end_streak()  # Whoever catches the error may go on, or save.
        culprits = training.names.of(self._weights.take_culprits()) if streak.cause == "weights" else streak.names
        names = training.ranks.union(culprits)
        spoiled = training.ranks.union(training.names.parameters_with_nan())
        try:
            explanation = self.explain() if streak.overflowed or streak.cause == "spike" else None
        except Exception as failure:  # The stop matters more than its explanation.
            raise streak.error(training.counter.max_skips, names, spoiled, None) from failure
        raise streak.error(training.counter.max_skips, names, spoiled, explanation)

    # Between steps.

    def plugin(self, kind: type[_Plugin]) -> _Plugin | None:
        return next((plugin for plugin in self.plugins if isinstance(plugin, kind)), None)

    def require_plugin(self, kind: type[_Plugin]) -> _Plugin:
        """For those that every engine has."""
        found = self.plugin(kind)
        assert found is not None
        return found

    def require_whole_state(self) -> None:
        """Raise unless the weights in place may be trained or saved."""
        self.updater.refuse_torn_state()
        self.require_own_weights()

    def require_own_weights(self) -> None:
        for plugin in self._hooks["obstacle"]:
            if (obstacle := plugin.obstacle()) is not None:
                raise RuntimeError(obstacle)

    def check(self) -> None:
        """Flush, and look at the latest update's weights, for which no next step may come."""
        training = self.training
        self.flush()
        training.findings.answer_now()
        flag = self._weights.lost()
        is_lost = flag is not None and not flag.is_meta and bool(flag)
        if training.ranks.largest(int(is_lost)) if self._holds_a_share() else is_lost:
            training.counter.note_lost_weights(training.counter.steps)
        self.end_step()

    def repair(self, *, is_saving: bool) -> None:
        if self.training.step.is_open or self.updater.torn_by or any(p.obstacle() for p in self._hooks["obstacle"]):
            return
        for plugin in self._hooks["repair"]:
            if plugin.wants_repair(is_saving):
                self.flush()
                if (rewind := plugin.repair(is_saving)) is not None:
                    self._after_rewind(rewind)
                    if rewind.stops:
                        raise rewind.notice
                    warn(rewind.notice)

    @uninterrupted
    def _after_rewind(self, rewind: Rewind) -> None:
        self.overflow = None
        self._weights.forget()
        self.training.counter.forgive()
        if self.training.step.start is not None:
            self.take_snapshot(all_modules(self.training.modules))
        for plugin in self._hooks["on_rewind"]:
            plugin.on_rewind(rewind)

    def after_load(self, *, with_optimizers: bool) -> None:
        """Forget all that a loaded state has outdated."""
        self.overflow = None
        self.latest_modes = {}
        self._weights.forget()
        self.training.step.close()
        if with_optimizers:
            self.updater.mend()
            self._ever_trained |= self.updater.ids_with_state()

    def explain(self) -> Explanation:
        """Explain the latest overflow or spike: by the caller's replay, or else by naming what was non-finite."""
        if self._explain is not None and (replay := self._explain()) is not None:
            return replay()
        if (overflow := self.overflow) is None or overflow.cause is None:
            return Explanation()
        culprits = self.training.ranks.union(overflow.suspects.culprits(overflow.cause, self.training.names))
        return Explanation(overflow.step, cause=overflow.cause, parameters=tuple(culprits))
