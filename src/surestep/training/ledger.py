"""The host's side of a step: the scheduler, the log, and the count of skips."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surestep.runtime.readout import Readout
from surestep.training.divergence import Streak
from surestep.training.log import StepLog
from surestep.training.report import SCALARS, StepReport
from surestep.training.wrappers import without_accelerate

Flag = Tensor | bool


class Outcome(NamedTuple):
    """A step's verdict, still on the device."""

    report: StepReport
    spike: Flag
    bad_buffers: Flag
    scale_can_fall: Flag
    bad_update: bool = False

    def with_bad_update(self) -> "Outcome":
        true = torch.ones_like(self.report.skipped)
        return self._replace(report=dataclasses.replace(self.report, overflow=true, skipped=true), bad_update=True)

    def start_reading(self) -> Callable[[], dict[str, float]]:
        """Queue one copy to the host, and return the function that waits for it."""
        loss = self.report.loss
        values = [*(getattr(self.report, name) for name in SCALARS), *self[1:]]
        readout = Readout(
            torch.stack([v.to(loss.dtype) if isinstance(v, Tensor) else loss.new_full((), v) for v in values])
        )
        return lambda: dict(zip((*SCALARS, *Outcome._fields[1:]), readout.values(), strict=True))


def _cause(values: dict[str, Any]) -> str | None:
    if not values["skipped"]:
        return None
    if not values["overflow"]:
        return "spike" if values["spike"] else "empty"
    if values["bad_update"]:
        return "update"
    if not math.isfinite(values["loss"]):
        return "loss"
    return "buffer" if values["bad_buffers"] and math.isfinite(values["grad_norm"]) else "gradient"


class Ledger:
    def __init__(self, scheduler: Any, log: StepLog | None, max_skips: int | None, max_norm: float) -> None:
        self.scheduler, self.max_skips = scheduler, max_skips
        self._log, self._max_norm = log, max_norm
        self._wants_loss = isinstance(
            without_accelerate(scheduler, "scheduler"), torch.optim.lr_scheduler.ReduceLROnPlateau
        )
        self.needs_values = log is not None or self._wants_loss
        self.steps = self.skips = 0
        self.streak: Streak | None = None
        self._culprits: Callable[[], list[str]] | None = None

    @property
    def updates(self) -> int:
        return self.steps - self.skips

    def enter(self, values: dict[str, float], on_skip: Callable[[str], Callable[[], list[str]]] | None) -> None:
        """Book the next step. Its values may be left out if it was applied and nothing `needs_values`.

        `on_skip(cause)` returns a function that names the culprits. It makes the host wait, so it is put off.
        """
        cause = _cause(values) if values else None
        self.steps += 1
        if cause is None:
            self.streak = self._culprits = None
        else:
            culprits = None if on_skip is None else on_skip(cause)
            self.skips += 1
            if self.streak is None:
                self.streak, self._culprits = Streak(self.steps, cause, []), culprits
            self.streak.length += 1
            self.streak.overflowed |= bool(values["overflow"])
            # A scale above its floor is still searching for its level.
            self.streak.counted += not (values["overflow"] and values["scale_can_fall"])
        try:
            if cause is None and self.scheduler is not None:
                self.scheduler.step(*([values["loss"]] if self._wants_loss else []))
        finally:  # The step was taken, even if its schedule has run out.
            if self._log is not None:
                row = {name: values[name] for name in SCALARS} | {k: bool(values[k]) for k in ("overflow", "skipped")}
                self._log.write({"step": self.steps, **row, "cause": cause, "max_grad_norm": self._max_norm})

    def is_due(self) -> bool:
        return self.streak is not None and self.max_skips is not None and self.streak.counted > self.max_skips

    def name_culprits(self) -> None:
        if self.streak is not None and self._culprits is not None:
            self.streak.names, self._culprits = self._culprits(), None

    def state_dict(self) -> dict[str, Any]:
        self.name_culprits()
        return {"steps": self.steps, "skips": self.skips, "streak": self.streak and dataclasses.asdict(self.streak)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._culprits = None
        self.steps, self.skips, self.streak = (
            state["steps"],
            state["skips"],
            state["streak"] and Streak(**state["streak"]),
        )
