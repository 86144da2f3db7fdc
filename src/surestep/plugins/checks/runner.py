"""Runs the checks: closely at first, and then so seldom that they cost nothing."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from surestep._torch.dispatch import compiled_frames, may_compile
from surestep._torch.modules import all_modules, is_compiled
from surestep._torch.tensors import versions
from surestep.engine.plugin import Plugin, Produced, Rewind
from surestep.engine.record import StepRecord
from surestep.engine.state import TrainingState
from surestep.loss.batches import MicroBatches
from surestep.loss.reading import LossResult
from surestep.plugins.checks import tracer
from surestep.plugins.checks.base import Check
from surestep.plugins.checks.batches import StaleBatch
from surestep.plugins.checks.graph import LossGraph
from surestep.plugins.checks.loss_inputs import LossInput, ShiftedLabels
from surestep.plugins.checks.losses import Broadcast, DetachedTerm
from surestep.plugins.checks.modes import EvalMode, TrainMode
from surestep.plugins.checks.movement import NoGradient, RisenLoss, StuckWeights
from surestep.plugins.checks.parameters import NeverAGradient, UntiedWeights, Untrained
from surestep.plugins.checks.rates import NegativeRate, Plateau, RateCycle, RateSpike, ZeroRate
from surestep.plugins.checks.stepping import ManySkips, OptimizerTwice, SchedulerTwice
from surestep.plugins.checks.trace import Trace
from surestep.runtime.check_names import NAMES
from surestep.runtime.text import place_of
from surestep.runtime.trees import tensors_in

_CHECKS: tuple[type[Check], ...] = (
    Untrained,
    NoGradient,
    NeverAGradient,
    UntiedWeights,
    StuckWeights,
    EvalMode,
    TrainMode,
    Broadcast,
    DetachedTerm,
    LossInput,
    ShiftedLabels,
    StaleBatch,
    RisenLoss,
    ZeroRate,
    NegativeRate,
    RateSpike,
    RateCycle,
    Plateau,
    SchedulerTwice,
    OptimizerTwice,
    ManySkips,
)
_ABOUT_EXACTNESS = (
    "loss_form",
    "unsplit_list",
    "repeated_write",
    "cleared_gradient",
    "unseen_forward",
    "replica_drift",
)
_ACTIONS = ("warn", "raise", None)

# A few steps in a row are inspected out of each period, which is short up to the first number.
_CLOSE_WATCH = 200
_EARLY_PERIOD = 24
_PERIOD = 192
_IN_A_ROW = 3
_TRACED_IN_FULL = 3 * _EARLY_PERIOD  # Up to this step, each inspected step is traced. Then only a look's first.
_TRACE_PERIOD = 4 * _PERIOD
_EARLY_ROWS = 8
_LATER_ROWS = 64


def actions_for(option: Any) -> dict[str, str | None]:
    """Turn the `checks` option into an action for each check."""
    named = option if isinstance(option, Mapping) else {}
    default = "warn" if option is named else option
    if unknown := [name for name in named if name not in NAMES]:
        raise ValueError(f"checks has no check called {unknown[0]!r}. There are: {', '.join(NAMES)}.")
    if not all(action in _ACTIONS for action in (default, *named.values())):
        raise ValueError(f'checks must be "warn", "raise", None, or a dict of those by check, not {option!r}.')
    # Without the checks, a result that is not exact is still told.
    actions = dict.fromkeys(NAMES, default) | dict.fromkeys(_ABOUT_EXACTNESS, default or "warn")
    actions["compile"] = "warn"  # It is no mistake, and must not cost a run.
    return actions | dict(named)


class Checks(Plugin):
    """The plug-in that runs all checks. The steps that it inspects in a row are a look.

    Attributes:
        is_inspecting: Whether the checks see this step's loss and gradients.
        is_looking: Whether this step is the first of a look.
        has_adversary: Whether the loss has passed through weights that are not trained here, as a generator's does.
    """

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._findings = training.findings
        self._checks = [check for kind in _CHECKS if (check := kind(training)).is_wanted()]
        self._hooks: dict[tuple[str, int], list[Any]] = {}
        self._between = next(
            (each for each in self._checks if isinstance(each, TrainMode) and each.norm is not None), None
        )
        self._rows: list[StepRecord] = []
        self._steps = 0
        self._next_plan = 1
        self.is_inspecting = self.is_looking = True
        self.has_adversary = False
        self._has_seen_a_loss = False
        self._tracer: tracer.Tracer | None = None
        self._may_trace = bool(self._active_hooks("on_loss"))
        self._frames = compiled_frames()
        self._is_trace_due = True

    def _active_hooks(self, method: str) -> list[Any]:
        """Return this method of each check that defines it and is still wanted."""
        key = method, self._findings.open_count
        if key not in self._hooks:
            own = (check for check in self._checks if method in vars(type(check)))
            self._hooks[key] = [getattr(check, method) for check in own if check.is_wanted()]
        return self._hooks[key]

    def on_rewind(self, rewind: Rewind) -> None:
        self._forget_history()

    def prepare_load(self, checkpoint: Mapping[str, Any]) -> Callable[[], None]:
        return self._forget_history

    def _forget_history(self) -> None:
        self._rows = []
        for forget in self._active_hooks("forget_history"):
            forget()

    def inspect_next_step(self) -> None:
        """Inspect the next step, whatever the schedule says."""
        self.is_inspecting = True
        self._next_plan = self._steps + 1

    def forgo_tracing(self) -> None:
        """The caller compiles the forward pass."""
        self._may_trace = False

    def wants_trace(self) -> bool:
        """A function mode would make compiled code compile again, and only a first step shows what is compiled."""
        if not (self._is_trace_due and self._may_trace):
            return False
        has_compiled = compiled_frames() > self._frames or any(map(is_compiled, all_modules(self.training.modules)))
        self._may_trace = not has_compiled
        return self._may_trace and (self._steps > 0 or self.training.by_closure or not may_compile())

    def on_begin(self) -> None:
        if self._between is not None:
            self._between.before_step(self.has_adversary)
        if self._is_trace_due:
            self.start_tracing()

    def start_tracing(self) -> None:
        """A forward pass that may belong to the next step is about to run."""
        if self._tracer is not None and self._tracer.is_noting:
            return
        self._take_trace()
        if not self.training.is_watched and self.wants_trace():
            method = weakref.WeakMethod(self._on_plain_backward)
            self._tracer = tracer.Tracer.start(lambda loss: (call := method()) and call(loss))
            if self._tracer is not None:  # A user's loop may end in the middle of a step.
                self._stop_with_us = weakref.finalize(self, self._tracer.stop)

    def on_close(self) -> None:
        if self._tracer is not None:
            self._take_trace()
        if self._between is not None:
            self._between.after_step()

    def _take_trace(self) -> Trace | None:
        own = self._tracer
        self._tracer = None
        if own is None:
            return None
        trace = own.take()
        self._stop_with_us.detach()
        self._may_trace &= not own.met_the_compiler
        return trace

    def _on_plain_backward(self, loss: Any) -> None:
        """This runs inside the traced call, so the tracer can leave torch's stack only afterwards."""
        if self._tracer is not None and isinstance(loss, Tensor):
            self.inspect_graph(LossGraph(loss, place_of(), self._tracer.take()))

    def inspect_loss(self, result: LossResult, where: str | None) -> None:
        trace = self._take_trace()
        for term in result.terms.values():
            self.inspect_graph(LossGraph(term.value, where or place_of(), trace))

    def inspect_graph(self, graph: LossGraph) -> None:
        if self._steps >= _CLOSE_WATCH and not self.is_looking:  # By now, one loss of each look is enough.
            return
        if not self._has_seen_a_loss and self._checks:  # The graph's nearest weights are the last layer's.
            self._has_seen_a_loss = True
            nearest = next((leaf for leaf in graph.leaves.values() if isinstance(leaf, nn.Parameter)), None)
            self.has_adversary = nearest is not None and not any(nearest is p for p in self.training.parameters())
        for on_loss in self._active_hooks("on_loss"):
            on_loss(graph)

    def inspect_batch(self, micro_batches: MicroBatches, versions_before: Sequence[int]) -> None:
        """Report a tensor of the batch that the step has written to."""
        tensors = list(tensors_in(micro_batches))
        for tensor, before, now in zip(tensors, versions_before, versions(tensors), strict=True):
            if before != now:
                named = (
                    (name, value)
                    for (args, kwargs), _ in micro_batches
                    for name, value in (*enumerate(args, start=1), *kwargs.items())
                )
                name = next(name for name, value in named if any(found is tensor for found in tensors_in(value)))
                self._findings.add(
                    "batch_written",
                    f"The model or loss_fn wrote to argument {name!r} of the batch, so your data changes on every pass "
                    "over it. Clone it first, write x = x + y for x += y, or turn off inplace=True in the first layer.",
                )

    def before_update(self, produced: Produced, live: Sequence[Tensor]) -> None:
        if self._tracer is not None:
            self._take_trace()
        if self.is_inspecting:
            for hook in self._active_hooks("on_gradients") + self._active_hooks("on_look") * self.is_looking:
                hook(self._steps + 1, live)

    def end_run(self) -> None:
        """Judge what a longer run would have been judged by."""
        self._hand_over_records()
        for on_end in self._active_hooks("on_end"):
            on_end(self._steps)

    def _hand_over_records(self) -> None:
        rows = self._rows
        self._rows = []
        for on_records in self._active_hooks("on_records") if rows else ():
            on_records(rows)

    def on_record(self, record: StepRecord) -> None:
        """Keep the record for later. Most steps pay for nothing else."""
        self._steps += 1
        self._rows.append(record)
        if self._steps >= self._next_plan:
            self._plan_ahead()

    def _plan_ahead(self) -> None:
        """Hand the kept records to the checks if there are enough, and decide when to inspect next."""
        steps = self._steps
        was_inspecting = self.is_inspecting
        if len(self._rows) >= (_EARLY_ROWS if steps <= _CLOSE_WATCH else _LATER_ROWS):
            self._hand_over_records()
        is_early = steps < _CLOSE_WATCH
        is_needed = is_early and any(check.needs_every_step for check in self._checks)
        position = steps % (_EARLY_PERIOD if is_early else _PERIOD)
        self.is_inspecting = is_needed or position < _IN_A_ROW
        self.is_looking = position == 0
        self._is_trace_due = (position < _IN_A_ROW and steps < _TRACED_IN_FULL) or (
            self.is_looking and (is_early or steps % _TRACE_PERIOD == 0)
        )
        if was_inspecting and not self.is_inspecting:
            for on_inspection_end in self._active_hooks("on_inspection_end"):
                on_inspection_end()
        until_inspection = _PERIOD - steps % _PERIOD
        self._next_plan = steps + (
            1 if self.is_inspecting or is_early else min(until_inspection, _LATER_ROWS - len(self._rows))
        )
