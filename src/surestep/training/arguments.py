"""Checks of numeric options, with errors that name the option."""

import math
import numbers
from typing import Any


def number(name: str, value: Any, *, above: float = 0.0, finite: bool = True, hint: str = "") -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}. {hint}".strip())
    if not float(value) > above or (finite and math.isinf(value)):
        raise ValueError(
            f"{name} must be {'finite and ' if finite else ''}above {above:g}, not {value}. {hint}".strip()
        )
    return float(value)


def whole_number(name: str, value: Any, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be {least} or more, not {value}.")
    return int(value)
