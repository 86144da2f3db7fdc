"""Checks of numeric options, with errors that name the option."""

import math
import numbers
from typing import Any

from torch import Tensor


def check_range(
    name: str, value: Any, least: float, *, strict: bool = False, below: float | None = None, hint: str = ""
) -> None:
    """Take a number or a one-element tensor. One on an accelerator passes unread, since the host would wait."""
    is_number = value.numel() == 1 if isinstance(value, Tensor) else hasattr(value, "__float__")
    if is_number and isinstance(value, Tensor) and not value.is_cpu:
        return
    if not (is_number and (value > least if strict else value >= least) and (below is None or value < below)):
        lower = "" if least == -math.inf else f" above {least:g}" if strict else f" of {least:g} or more"
        wanted = (
            f"a finite number{lower}"
            if below == math.inf
            else f"a number{lower}{f', below {below:g}' if below else ''}"
        )
        raise ValueError(f"Invalid {name}: {value!r}. It must be {wanted}. {hint}".strip())


def number(name: str, value: Any, *, above: float = 0.0, finite: bool = True, hint: str = "") -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}. {hint}".strip())
    check_range(name, value, above, strict=True, below=math.inf if finite else None, hint=hint)
    return float(value)


def whole_number(name: str, value: Any, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    check_range(name, value, least)
    return int(value)


def one_or_many(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
