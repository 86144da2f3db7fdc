"""One of the script's optimizers, with the engine that judges its steps."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import IO, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from surestep._torch.modules import all_modules
from surestep._torch.tensors import is_dtensor, versions
from surestep.distributed.checksums import has_plain_bits
from surestep.distributed.ranks import Ranks, world_size
from surestep.distributed.store_notes import StoreNotes
from surestep.distributed.strategies.base import Strategy
from surestep.engine.engine import Engine
from surestep.engine.plugin import Produced
from surestep.engine.record import RecordInTransit, StepRecord
from surestep.engine.state import TrainingState
from surestep.engine.verdict import Verdict
from surestep.guard.assembly import log_plugins
from surestep.kernels import reference, wide_dtype
from surestep.loss.weighting import BatchLoss
from surestep.loss.weights import as_tensor
from surestep.plugins.checks.parameters import AsTheyWere
from surestep.plugins.checks.runner import Checks
from surestep.plugins.step_logger import StepLogger
from surestep.runtime.check_names import NAMES
from surestep.runtime.findings import Findings
from surestep.runtime.text import listing, place_of
from surestep.watch.gradients import Backward, GradientHistory
from surestep.watch.options import Options, launched_rank
from surestep.watch.output import Output
from surestep.watch.replicas import Replicas, ddp_of
from surestep.watch.tally import Tally
from surestep.watch.undo import Undo, may_overflow

_INSPECTED_BACKWARDS = 8  # Of one step.
_LONG_ENOUGH = 10  # Backward passes or steps, after which a step of the optimizer or of its scheduler was due.
_RENEWALS = 2
_A_STAGE = 200  # Steps. After so many, a fresh optimizer may be meant, as for the next window of time.
_SAFE, _MAY_OVERFLOW, _NOT_FINITE = range(3)
_LENGTHS = ("total_steps", "T_max", "total_iters")  # As torch's schedulers call theirs.


class Watched:
    """The script steps the optimizer, between `judge` and `conclude`. Without `--guard`, this only reads."""

    def __init__(
        self,
        optimizer: Optimizer,
        models: Sequence[nn.Module],
        schedulers: Sequence[LRScheduler],
        options: Options,
        output: Output,
        log: IO[str] | None,
        notes: StoreNotes,
    ) -> None:
        self.optimizer = optimizer
        self.log = log
        self._schedulers = {scheduler: getattr(scheduler, "last_epoch", None) for scheduler in schedulers}
        self._options = options
        self._output = output
        self.training = training = TrainingState.of(
            models,
            optimizer,
            Strategy(),
            Findings({name: None if name in options.ignored else "warn" for name in NAMES}),
            prefixes=[f"{index}." for index in range(len(models))] if len(models) > 1 else None,
            scheduler=None,
            loss_scale=None,
            max_grad_norm=None,
            max_skips=None,
            local_norm=False,
            is_watched=True,
            own_schedulers=schedulers,
        )
        self.checks = Checks(training)
        self._tally = Tally(training)
        rank = launched_rank()
        self._replicas = [] if rank is None else [Replicas(training, self.checks, notes, rank)]
        plugins = [self.checks, self._tally, *self._replicas, *log_plugins(training, self.checks, log)]
        self._engine = Engine(training, plugins)
        self.history = GradientHistory(training)
        self.is_distributed = any(map(is_dtensor, training.parameters())) or ddp_of(training) is not None
        self._must_agree = options.guards and rank is not None and self.is_distributed
        if options.guards:
            training.step.listen()
        self._at_first: AsTheyWere | None = AsTheyWere(list(filter(has_plain_bits, training.parameters())))
        self.first_rate = _rate_of(optimizer)
        self.renewals = 0
        self.first_step = 0
        self._size = sum(param.numel() for param in training.parameters())
        self.weights_left: list[int] = []
        self.bystanders: list[weakref.ref[nn.Module]] = []
        self.place = place_of()
        self.latest_step = 0  # As all optimizers' steps are counted.
        self._all_backwards = 0  # Since its latest step.
        self._own_backwards = 0
        self.scale: Tensor | None = None
        self.is_scaled = False
        self.on_drop: Callable[[Watched], None] | None = None
        self._verdict: Verdict | None = None
        self._undo: Undo | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # The optimizer holds this object, and may be pickled or copied with all that it holds.

    def __del__(self) -> None:
        if (on_drop := getattr(self, "on_drop", None)) is not None:
            on_drop(self)

    @property
    def is_inspecting(self) -> bool:
        return self.checks.is_inspecting and self._all_backwards < _INSPECTED_BACKWARDS

    @property
    def is_judged(self) -> bool:
        return self._verdict is not None

    def succeed(self, earlier: "Watched") -> None:
        """Go on from an optimizer that held the same parameters."""
        earlier.flush()
        self.training.counter.load_state_dict(earlier.training.counter.state_dict())
        is_same = type(earlier.optimizer) is type(self.optimizer) and earlier.first_rate == self.first_rate
        has_lost_state = any(earlier.optimizer.state.values()) and not any(self.optimizer.state.values())
        has_same_weights = earlier.weights_left == self._version()
        was_brief = earlier.training.counter.steps - earlier.first_step < _A_STAGE
        self.first_step = earlier.training.counter.steps
        if is_same and was_brief and has_lost_state and has_same_weights and not self.training.by_closure:
            self.renewals = earlier.renewals + 1
        if self.renewals == _RENEWALS:
            self.training.findings.add(
                "new_optimizer",
                f"The optimizer of the step at {place_of()} is built anew again and again, and loses its momentum and "
                "other state each time. Build it once, before the loop.",
            )

    def _version(self) -> list[int]:
        return versions(self.optimizer.param_groups[-1]["params"][-1:])

    def begin(self, *, before_forward: bool) -> None:
        """Only a guard needs a copy of what forward writes."""
        modules = []
        if self._options.guards:
            others = [module for reference in self.bystanders if (module := reference()) is not None]
            modules = all_modules([*self.training.modules, *others])
        self._engine.begin(modules, may_compare=before_forward and self._options.guards)

    def after_backward(self, backward: Backward) -> None:
        self._all_backwards += 1
        self._own_backwards += self.history.after_backward(backward)

    def enter_step(self) -> None:
        if self.checks.is_inspecting:
            self.place = place_of()
        self._verdict = None
        self._undo = None
        if self._options.guards and self.training.by_closure:  # Any of its evaluations may fail.
            self._undo = Undo(self.optimizer, on_host=False)

    def cover(self, inner: Optimizer) -> None:
        if self._undo is not None:
            self._undo.cover(inner)

    def _loss(self, returned: Any) -> BatchLoss:
        device = self.training.device()
        losses = [backward.loss for backward in self.history.backwards]
        if not losses and isinstance(returned, Tensor) and returned.numel() == 1 and not is_dtensor(returned):
            losses = [returned.detach().reshape(())]
        wide = wide_dtype(device)
        known = [reference.moved(as_tensor(loss, device), device, wide) for loss in losses if loss is not None]
        if not known or len(known) < len(losses):
            return BatchLoss(as_tensor(math.nan, device), 1.0, is_known=False)
        total = sum(known[1:], known[0])
        return BatchLoss(total if self.scale is None else total / self.scale, 1.0)

    def judge(self, returned: Any = None, *, will_step: bool = True) -> None:
        """The gradients are final. `returned` is a closure's result."""
        if not self.training.step.is_open:
            self.begin(before_forward=False)
        if self.checks.is_inspecting:
            self.history.judge(is_scaled=self.is_scaled)
        scale: Any = self.scale
        verdict = self._engine.judge(Produced(self._loss(returned), self.training.parameters(), [], scaled_by=scale))
        record = self._as_the_script_sees_it(verdict.record, on_host=verdict.statistics.host_loss is not None)
        if not will_step:
            record = record._replace(skipped=True)
        elif self._options.guards:
            record = self._guarded(RecordInTransit(record, verdict.statistics.loss).read())
        elif getattr(self.optimizer, "found_inf", None) is None:  # With it, a fused optimizer skips by itself.
            record = record._replace(skipped=False)
        self._verdict = verdict._replace(record=record)

    def _guarded(self, record: StepRecord) -> StepRecord:
        """Prepare to take back a step that is not finite on some rank, or whose update may not be."""
        own = _MAY_OVERFLOW if may_overflow(self.optimizer, record.grad_norm) else _SAFE
        danger = self._largest(_NOT_FINITE if record.overflow else own)
        if danger != _SAFE:
            self._undo = self._undo or Undo(self.optimizer, on_host=True)
        is_bad = danger == _NOT_FINITE
        if is_bad and self._undo is not None:
            self._undo.hide_gradients()
        if is_bad and not record.overflow:
            message = f"Step {self.training.steps + 1} ({self.place}) was not finite on another rank."
            self.training.findings.add("non_finite", f"{message} It was skipped.")
        return record._replace(overflow=is_bad, skipped=is_bad)

    def _largest(self, number: int) -> int:
        """Over the ranks that must skip together."""
        return Ranks.among(range(world_size()), self.training.device()).largest(number) if self._must_agree else number

    def _as_the_script_sees_it(self, record: StepRecord, *, on_host: bool) -> StepRecord:
        """Give the norm from before the script's clipping, and without a scale that a fused optimizer takes out."""
        norm = record.grad_norm
        if (clip := self.history.clip) is not None and clip.norm is not None and not self.is_scaled:
            norm = clip.norm
            record = record._replace(clipped_at=clip.max_norm)
        elif self.scale is not None and getattr(self.optimizer, "grad_scale", None) is not None:
            norm = norm / self.scale
        return record._replace(grad_norm=float(norm) if on_host else norm)

    def conclude(self) -> None:
        """The optimizer has stepped, or a GradScaler has kept it from that."""
        verdict = self._verdict
        undo = self._undo
        self._verdict = self._undo = None
        assert verdict is not None
        if undo is not None and not verdict.record.skipped:
            has_overflowed = undo.has_overflowed(with_state=not self.training.by_closure)  # A solver may note an inf.
            if self._largest(int(has_overflowed)):
                verdict = verdict._replace(record=verdict.record._replace(overflow=True, skipped=True, bad_update=True))
        is_undone = self._options.guards and bool(verdict.record.skipped)
        if undo is not None and is_undone:
            undo.restore()
        backwards = self.history.backwards
        totals = self._output.totals_of(type(self.optimizer).__name__, self.place, self._size)
        self._tally.expect(totals, verdict.statistics.suspects, backwards[-1].place if backwards else self.place)
        self._engine.observe(verdict, undoes_forward=is_undone)
        self.history.note_use(is_inspected=self.checks.is_inspecting)
        self.weights_left = self._version()
        self._at_first = self.scale = None
        self.is_scaled = False
        self._all_backwards = 0
        self.begin(before_forward=False)
        self.tell()

    def give_up(self) -> None:
        """After a fault of ours, the script must get its gradients back."""
        if self._undo is not None and self._verdict is not None and self._verdict.record.skipped:
            self._undo.restore()

    def tell(self) -> None:
        for name, message in self.training.findings.take_untold():
            self._output.tell(name, message, self.place)

    def flush(self) -> None:
        self._engine.flush()
        self.tell()

    def end(self, *, is_complete: bool, is_in_first_epoch: bool) -> None:
        self.on_drop = None
        self.flush()
        self.training.step.close()
        if self.training.counter.steps:
            self.checks.end_run()
        for replicas in self._replicas:
            replicas.compare()
        if is_complete:
            self._tell_if_stepped_by_epoch()
            self._tell_if_never_stepped(is_in_first_epoch)
        self.training.findings.answer_now()
        self._engine.require_plugin(StepLogger).write_late_warnings()
        self.tell()

    def _tell_if_stepped_by_epoch(self) -> None:
        """A schedule whose length is the run's steps has hardly begun."""
        steps = self.training.counter.steps
        for scheduler, first in self._schedulers.items():
            length = next(filter(None, (getattr(scheduler, name, None) for name in _LENGTHS)), None)
            if first != 0 or not isinstance(length, int | float) or not math.isclose(length, steps, rel_tol=0.1):
                continue
            if steps >= _LONG_ENOUGH and 0 < scheduler.last_epoch <= steps / 3:
                self.training.findings.add(
                    "never_stepped",
                    f"{type(scheduler).__name__} is laid out for {length:g} steps, but was stepped only "
                    f"{scheduler.last_epoch} times in {steps}. Call scheduler.step() after each step at {self.place}.",
                )

    def _tell_if_never_stepped(self, is_in_first_epoch: bool) -> None:
        findings = self.training.findings
        if self._at_first is not None and self._own_backwards >= _LONG_ENOUGH:
            findings.add_if(
                self._at_first.are_unchanged(),
                "never_stepped",
                f"The backward pass at {self.place} has run {self._own_backwards} times, but "
                f"{type(self.optimizer).__name__} has never stepped, so these have not trained: "
                f"{listing(self.training.names.of(self._at_first.tensors))}. Call optimizer.step() after it.",
            )
        # The schedulers inside a chain, and one that another has replaced, need not all have moved.
        idle = [each for each, first in self._schedulers.items() if getattr(each, "last_epoch", None) == first == 0]
        has_one_rate = _rate_of(self.optimizer) == self.first_rate
        is_long = self.training.counter.steps >= _LONG_ENOUGH and not is_in_first_epoch
        if idle and len(idle) == len(self._schedulers) and has_one_rate and is_long:
            findings.add(
                "never_stepped",
                f"{type(idle[0]).__name__} was never stepped, so the learning rate stayed at {self.first_rate:g}. "
                f"Call scheduler.step() after the optimizer's step at {self.place}, or after each epoch.",
            )


def _rate_of(optimizer: Optimizer) -> float:
    rate = optimizer.param_groups[0].get("lr")
    return 0.0 if rate is None or torch.is_tensor(rate) else float(rate)
