"""Tells a spike in the gradient norm from a healthy step, on the device."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from surestep.engine.plugin import Plugin
from surestep.engine.record import StepRecord
from surestep.engine.report import StepReport
from surestep.engine.state import TrainingState
from surestep.kernels import reference
from surestep.loss.weights import Weight, as_tensor
from surestep.runtime.arguments import number
from surestep.runtime.flags import Flag
from surestep.snapshot.training import Table

_CPU = torch.device("cpu")
_FACTOR = 5.0
_LEVEL_DECAY = 0.95
_WARM_UP = 10
# Each spike adds 1 to a pressure that leaks. Five in a row, or every other step for a while, make a new level.
_PRESSURE_DECAY = 0.9
_PRESSURE_LIMIT = 4.0


class SpikeFilter(Plugin):
    """A fixed threshold, or with "auto" a multiple of the recent level: the largest applied norm, fading with age."""

    def __init__(self, training: TrainingState, threshold: float | str) -> None:
        super().__init__(training)
        hint = 'Pass a norm, "auto" or None.'
        if isinstance(threshold, str) and threshold != "auto":
            raise ValueError(f"spike_threshold={threshold!r} is unknown. {hint}")
        self._fixed = None if threshold == "auto" else number("spike_threshold", threshold, finite=False, hint=hint)
        self._state: dict[str, Any] = {}
        self.latest_limit: Weight = math.inf  # The norm that the latest spike has reached.

    def _like(self, norm: Tensor) -> list[Tensor]:
        return [
            reference.moved(self._state[key], norm.device, norm.dtype) if self._state else torch.zeros_like(norm)
            for key in ("level", "pressure", "seen")
        ]

    def veto(self, grad_norm: Weight) -> Flag:
        if self._fixed is not None:
            return grad_norm >= self._fixed
        norm = as_tensor(grad_norm, _CPU)
        level, pressure, seen = self._like(norm)
        return (norm > _FACTOR * level) & (seen >= _WARM_UP) & (pressure < _PRESSURE_LIMIT)

    def after_update(self, report: StepReport, skipped: Flag) -> None:
        if self._fixed is not None:
            return
        norm = report.grad_norm
        level, pressure, seen = self._like(norm)
        spike = report.skipped & ~report.overflow & (norm > 0)  # The other such skip is a batch that counted nothing.
        informative = ~report.skipped & (norm > 0) & norm.isfinite()
        self._state = {
            "level": torch.where(informative, torch.maximum(norm, _LEVEL_DECAY * level), level),
            "pressure": torch.where(informative | spike, _PRESSURE_DECAY * pressure + spike, pressure),
            "seen": (seen + informative).clamp(max=_WARM_UP),
        }

    def on_record(self, record: StepRecord) -> None:
        if record.skipped and record.cause == "spike":
            self.latest_limit = _FACTOR * self._state["level"] if self._fixed is None else self._fixed

    def tables(self) -> list[Table]:
        return [self._state]

    def state_dict(self) -> dict[str, Any]:
        return {"spikes": dict(self._state)}

    def prepare_load(self, checkpoint: Mapping[str, Any]) -> Callable[[], None]:
        """A callback stores plain numbers."""
        saved = checkpoint.get("spikes", self._state)
        state = {key: as_tensor(value, self.training.device()) for key, value in saved.items()}
        return functools.partial(setattr, self, "_state", state)
