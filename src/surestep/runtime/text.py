"""Messages to the user."""

import inspect
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_NAMES_SHOWN = 8


def printable(text: str) -> str:
    """Escape what a terminal would obey, since a module or a parameter may have any name."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def listing(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return printable(", ".join(names[:_NAMES_SHOWN])) + more


def _users_frame() -> tuple[int, Any]:
    level = 0
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in (
        "surestep",
        "torch",
        "contextlib",
    ):
        level = level + 1
        frame = frame.f_back
    return level, frame


def warn(message: str | Warning) -> None:
    """Warn at the line that called surestep."""
    warnings.warn(message, stacklevel=_users_frame()[0])


def place_of(function: Any = None) -> str:
    """Return the file and line of a function, or else of the call to surestep."""
    if (code := getattr(function, "__code__", None)) is not None:
        return f"{Path(code.co_filename).name}, line {code.co_firstlineno}"
    frame = _users_frame()[1]
    return "an unknown line" if frame is None else f"{Path(frame.f_code.co_filename).name}, line {frame.f_lineno}"
