"""Loss scales. Their state lives on the model's device and moves by selects, so the host never waits for it."""

import numbers
from typing import Any

import torch
from torch import Tensor

import surestep.formats as formats
from surestep.kernels import reference, wide_dtype
from surestep.runtime.arguments import number, whole_number

_WINDOWS = (20, 30, 40, 50, 100, 200, 500, 1000)
_EVENTS_PER_MOVE = 3


class _Scale:
    # Updates replace these tensors and never write to them, so reports and state dicts can share them.
    _state: dict[str, Tensor]
    minimum: float

    def _start(self, **values: float) -> None:
        self._state = {key: torch.tensor(value, dtype=torch.float64, device="cpu") for key, value in values.items()}

    @property
    def value(self) -> Tensor:
        """The scale that the next step will use."""
        return self._state["value"]

    def _update(self, overflow: Tensor, skipped: Tensor) -> None:
        """Take in a step's verdict."""

    def update(self, overflow: Tensor | bool, skipped: Tensor | None = None) -> None:
        """Take in whether a step overflowed, without reading it. A step or a guard does this itself.

        Args:
            overflow: Whether the step's gradients were not finite.
            skipped: Whether the step was skipped, by default `overflow`. A skip without an overflow moves nothing.
        """
        flag = overflow if isinstance(overflow, Tensor) else self.value.new_full((), overflow)
        flag = (flag.reshape(()) if flag.dim() else flag).bool()
        device = flag.device
        if self.value.device != device or self.value.dtype != wide_dtype(device):
            self._state = {key: reference.moved(old, device, wide_dtype(device)) for key, old in self._state.items()}
        self._update(flag, flag if skipped is None else skipped)

    def state_dict(self) -> dict[str, Any]:
        """Return the scale's value and counters."""
        return {"version": formats.LOSS_SCALE.version, "type": type(self).__name__, **self._state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from a saved state. The options stay this object's own.

        Args:
            state: What `state_dict()` of a scale of the same class returned.
        """
        state = formats.upgraded(formats.LOSS_SCALE, state)
        if state.get("type") != type(self).__name__:
            raise ValueError(f"This state is for a {state.get('type')}, not a {type(self).__name__}. Use that class.")
        self._take(state)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(value={self.value if self.value.is_meta else self.value.item()})"

    def _take(self, state: dict[str, Any]) -> None:
        self._state = {key: reference.moved(state[key], old.device, old.dtype) for key, old in self._state.items()}


class FixedScale(_Scale):
    """A loss scale that never moves. Steps that overflow are still skipped.

    Args:
        value: A positive number, or a tensor of shape () or (1,) that holds one.
    """

    def __init__(self, value: float | Tensor) -> None:
        if isinstance(value, Tensor):
            if value.shape not in ((), (1,)):
                raise ValueError(f"A loss scale tensor must have shape () or (1,), not {tuple(value.shape)}.")
            value = value.item()
        self.minimum = number("The loss scale", value)
        self._start(value=self.minimum)

    def _take(self, state: dict[str, Any]) -> None:
        super()._take(state)
        if not state["value"].is_meta:
            self.minimum = float(state["value"])


class DynamicScale(_Scale):
    """A loss scale that falls on overflow and rises after a run of clean steps.

    Args:
        initial: The first step's scale.
        factor: What the scale is divided or multiplied by.
        window: Clean steps in a row that raise the scale.
        hysteresis: Overflows in a row that lower it.
        minimum: The scale never falls below this.
        maximum: The scale never rises above this.
    """

    def __init__(
        self,
        initial: float = 2**16,
        factor: float = 2,
        window: int = 2000,
        hysteresis: int = 1,
        minimum: float = 1,
        maximum: float = 2**24,
    ) -> None:
        self._factor = number("factor", factor, above=1)
        self._hysteresis = whole_number("hysteresis", hysteresis)
        self.minimum = number("minimum", minimum)
        self._highest = number("maximum", maximum)
        if not minimum <= number("initial", initial) <= maximum:
            raise ValueError(f"initial ({initial}) must lie between minimum ({minimum}) and maximum ({maximum}).")
        self._start(value=initial, window=whole_number("window", window), clean_steps=0, overflows=0)

    @property
    def window(self) -> Tensor:
        """How many clean steps in a row raise the scale."""
        return self._state["window"]

    def _update(self, overflow: Tensor, skipped: Tensor) -> None:
        state = self._state
        value = self.value
        clean = ~skipped
        clean_steps = (state["clean_steps"] + clean) * ~overflow
        overflows = (state["overflows"] + overflow) * skipped
        grow = clean & (clean_steps >= self.window)
        fall = overflow & (overflows >= self._hysteresis)
        value = torch.where(grow, value * self._factor, torch.where(fall, value / self._factor, value))
        self._state = {
            **state,
            "value": value.clamp(self.minimum, self._highest),
            "clean_steps": clean_steps * ~grow,
            "overflows": overflows * ~fall,
            **self._adapted(grow, overflow),
        }

    def _adapted(self, grow: Tensor, overflow: Tensor) -> dict[str, Tensor]:
        return {}

    def _take(self, state: dict[str, Any]) -> None:
        # The window is an option here, and state only where it adapts.
        kept = {} if "growths" in self._state else {"window": self.window}
        super()._take({**state, **kept, "value": state["value"].clamp(self.minimum, self._highest)})


class AdaptiveScale(DynamicScale):
    """A `DynamicScale` whose window adapts, through the sizes 20, 30, 40, 50, 100, 200, 500 and 1000.

    After the scale has grown three times, the window moves to the next larger size. Three overflows with no growth
    between them drop a window above 20 to 1; three growths from there return it to 20.

    Args:
        initial: The first step's scale.
        factor: What the scale is divided or multiplied by.
        window: Clean steps in a row that raise the scale, at first.
        hysteresis: Overflows in a row that lower it.
        minimum: The scale never falls below this.
        maximum: The scale never rises above this.
    """

    def __init__(
        self,
        initial: float = 2**16,
        factor: float = 2,
        window: int = _WINDOWS[0],
        hysteresis: int = 1,
        minimum: float = 1,
        maximum: float = 2**24,
    ) -> None:
        super().__init__(initial, factor, window, hysteresis, minimum, maximum)
        zero = self._state["overflows"]
        self._state |= {"growths": zero, "overflows_since_growth": zero}

    def _adapted(self, grow: Tensor, overflow: Tensor) -> dict[str, Tensor]:
        growths = self._state["growths"] + grow
        overflows = (self._state["overflows_since_growth"] + overflow) * ~grow
        widen = growths >= _EVENTS_PER_MOVE
        is_unstable = overflows >= _EVENTS_PER_MOVE
        drop = is_unstable & (self.window > _WINDOWS[0])
        next_window = self.window
        for size in reversed(_WINDOWS):
            next_window = next_window.masked_fill(self.window < size, size)
        return {
            "window": torch.where(widen, next_window, self.window).masked_fill(drop, 1),
            "growths": growths * ~(widen | drop),
            "overflows_since_growth": overflows * ~is_unstable,
        }


LossScale = FixedScale | DynamicScale


def as_scale(loss_scale: Any) -> LossScale:
    if isinstance(loss_scale, FixedScale | DynamicScale):
        return loss_scale
    if isinstance(loss_scale, Tensor | numbers.Real) and not isinstance(loss_scale, bool):
        return FixedScale(loss_scale)  # type: ignore[arg-type]
    raise TypeError(
        "The loss scale must be a FixedScale, DynamicScale or AdaptiveScale object, a positive number, or a tensor of "
        f"shape () or (1,), not {loss_scale!r}."
    )
