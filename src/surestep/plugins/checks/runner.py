"""Runs the checks: closely at first, and then so seldom that they cost nothing."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from surestep._torch.tensors import versions
from surestep.engine.plugin import Plugin, Produced, Rewind
from surestep.engine.record import StepRecord
from surestep.engine.state import TrainingState
from surestep.loss.batches import MicroBatches
from surestep.loss.reading import LossResult
from surestep.plugins.checks.base import Check
from surestep.plugins.checks.losses import Broadcast, RisenLoss
from surestep.plugins.checks.modes import EvalMode
from surestep.plugins.checks.parameters import NeverAGradient, NoGradient, ReplacedLayer, StuckWeights
from surestep.plugins.checks.rates import NegativeRate, Plateau, RateSpike, ZeroRate
from surestep.plugins.checks.stepping import ManySkips, OptimizerTwice, SchedulerTwice
from surestep.runtime.text import place_of
from surestep.runtime.trees import tensors_in

_CHECKS: tuple[type[Check], ...] = (
    ReplacedLayer,
    NoGradient,
    NeverAGradient,
    StuckWeights,
    EvalMode,
    Broadcast,
    RisenLoss,
    ZeroRate,
    NegativeRate,
    RateSpike,
    Plateau,
    SchedulerTwice,
    OptimizerTwice,
    ManySkips,
)
# The last ones are found where the batch is split, the loss is read, and so on.
NAMES = (
    *(check.name for check in _CHECKS),
    "batch_written",
    "loss_form",
    "unsplit_list",
    "repeated_write",
    "foreign_gradient",
    "cleared_gradient",
    "unseen_forward",
    "no_log",
    "no_ddp",
    "same_batch",
    "replica_drift",
    "compile",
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
_EARLY_ROWS = 8
_LATER_ROWS = 64


def actions_for(option: Any) -> dict[str, str | None]:
    """Turn the `checks` option into an action for each check."""
    named = option if isinstance(option, Mapping) else {}
    if unknown := [name for name in named if name not in NAMES]:
        raise ValueError(f"checks has no check called {unknown[0]!r}. There are: {', '.join(NAMES)}.")
    if not all(
        action is None or action in _ACTIONS[:2] for action in (named.values() if option is named else [option])
    ):
        raise ValueError(f'checks must be "warn", "raise", None, or a dict of those by check, not {option!r}.')
    # Without the checks, a result that is not exact is still told.
    actions = {
        name: named.get(name, "warn") if option is named else option or ("warn" if name in _ABOUT_EXACTNESS else None)
        for name in NAMES
    }
    return actions | {"compile": named.get("compile", "warn")}  # It is no mistake, and must not cost a run.


class Checks(Plugin):
    """The plug-in that runs all checks. `is_inspecting` says whether they see this step's loss and gradients."""

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._findings = training.findings
        self._checks = [kind(training) for kind in _CHECKS if self._findings.wants(kind.name)]
        self._rows: list[StepRecord] = []
        self._steps = 0
        self._next_plan = 1
        self.is_inspecting = True

    def _active_hooks(self, method: str) -> list[Any]:
        """Return this method of each check that defines it and is still wanted."""
        return [
            getattr(check, method)
            for check in self._checks
            if method in vars(type(check)) and self._findings.wants(check.name)
        ]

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

    def inspect_loss(self, result: LossResult, where: str | None) -> None:
        for on_loss, term in itertools.product(self._active_hooks("on_loss"), result.terms.values()):
            on_loss(term.value, where or place_of())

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
        for on_gradients in self._active_hooks("on_gradients") if self.is_inspecting else ():
            on_gradients(self._steps + 1, live)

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
            rows = self._rows
            self._rows = []
            for on_records in self._active_hooks("on_records"):
                on_records(rows)
        is_early = steps < _CLOSE_WATCH
        is_needed = is_early and any(check.needs_every_step for check in self._checks)
        self.is_inspecting = is_needed or steps % (_EARLY_PERIOD if is_early else _PERIOD) < _IN_A_ROW
        if was_inspecting and not self.is_inspecting:
            for on_inspection_end in self._active_hooks("on_inspection_end"):
                on_inspection_end()
        until_inspection = _PERIOD - steps % _PERIOD
        self._next_plan = steps + (
            1 if self.is_inspecting or is_early else min(until_inspection, _LATER_ROWS - len(self._rows))
        )
