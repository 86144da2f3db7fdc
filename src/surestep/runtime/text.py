"""Messages to the user."""

import inspect
import warnings
from collections.abc import Sequence

_NAMES_SHOWN = 8


def printable(text: str) -> str:
    """Escape what a terminal would obey, since a module or a parameter may have any name."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def listing(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return printable(", ".join(names[:_NAMES_SHOWN])) + more


def warn(message: str | Warning) -> None:
    """Warn at the line that called surestep."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in ("surestep", "torch"):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)
