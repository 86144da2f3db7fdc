"""Tells a spike in the gradient norm from a healthy step, on the device."""

from typing import Any

import torch
from torch import Tensor

from surestep.kernels import reference
from surestep.runtime.arguments import number

_FACTOR = 5.0
_LEVEL_DECAY = 0.95
_WARM_UP = 10
# Each spike adds 1 to a pressure that leaks. Five in a row, or every other step for a while, make a new level.
_PRESSURE_DECAY = 0.9
_PRESSURE_LIMIT = 4.0


class SpikeFilter:
    """A fixed threshold, or with "auto" a multiple of the recent level: the largest applied norm, fading with age."""

    def __init__(self, threshold: float | str) -> None:
        hint = 'Pass a norm, "auto" or None.'
        if isinstance(threshold, str) and threshold != "auto":
            raise ValueError(f"spike_threshold={threshold!r} is unknown. {hint}")
        self._fixed = None if threshold == "auto" else number("spike_threshold", threshold, finite=False, hint=hint)
        self.state: dict[str, Any] = {}

    def _state_like(self, norm: Tensor) -> list[Tensor]:
        return [
            reference.moved(self.state[key], norm.device, norm.dtype) if self.state else torch.zeros_like(norm)
            for key in ("level", "pressure", "seen")
        ]

    def is_spike(self, norm: Tensor) -> Tensor:
        if self._fixed is not None:
            return norm >= self._fixed
        level, pressure, seen = self._state_like(norm)
        return (norm > _FACTOR * level) & (seen >= _WARM_UP) & (pressure < _PRESSURE_LIMIT)

    def update(self, norm: Tensor, overflow: Tensor, skipped: Tensor) -> None:
        if self._fixed is None:
            level, pressure, seen = self._state_like(norm)
            spike = skipped & ~overflow & (norm > 0)  # The other such skip is a batch that counted nothing.
            informative = ~skipped & (norm > 0) & norm.isfinite()
            self.state = {
                "level": torch.where(informative, torch.maximum(norm, _LEVEL_DECAY * level), level),
                "pressure": torch.where(informative | spike, _PRESSURE_DECAY * pressure + spike, pressure),
                "seen": (seen + informative).clamp(max=_WARM_UP),
            }
