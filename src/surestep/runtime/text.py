"""Messages to the user."""

import functools
import inspect
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import Any

NOWHERE = "an unknown line"
_NAMES_SHOWN = 8
_PASSED_OVER = ("surestep", "torch", "contextlib")
_LAUNCHER = "surestep.cli.watch"  # What lies outside it is no part of the watched script.
_PYTHONS_OWN = ("<frozen", os.path.dirname(os.__file__) + os.sep, os.path.join(sys.prefix, "bin", ""))


def printable(text: str) -> str:
    """Escape what a terminal would obey, since a module or a parameter may have any name."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def listing(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return printable(", ".join(names[:_NAMES_SHOWN])) + more


def users_frame() -> tuple[int, Any]:
    """Return the innermost frame outside torch and surestep, and how many lie inside it."""
    level = 0
    frame = inspect.currentframe()
    while frame is not None and _package_of(frame) in _PASSED_OVER:
        level += 1
        frame = frame.f_back
    return level, frame


def warn(message: str | Warning) -> None:
    """Warn at the line that called surestep."""
    warnings.warn(message, stacklevel=users_frame()[0])


@functools.cache
def _is_installed(file: str) -> bool:
    """Whether a file belongs to a library, or to Python itself."""
    folders = Path(file).parts
    return file.startswith(_PYTHONS_OWN) or "site-packages" in folders or "dist-packages" in folders


def place_of(function: Any = None) -> str:
    """Return the file and line of a function, or else of the innermost caller in the user's own code.

    If all callers are in libraries, it is the innermost one in the package that runs as the program, or else outside
    torch and surestep.
    """
    if (code := getattr(function, "__code__", None)) is not None:
        return f"{Path(code.co_filename).name}, line {code.co_firstlineno}"
    frames = []
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != _LAUNCHER:
        if _package_of(frame) not in _PASSED_OVER:
            if not _is_installed(frame.f_code.co_filename):
                return _place(frame)
            frames.append(frame)
        frame = frame.f_back
    program = (getattr(sys.modules.get("__main__"), "__package__", None) or "").partition(".")[0]
    own = (program, "__main__") if program else ()  # A console script only calls its package.
    frames.sort(key=lambda frame: _package_of(frame) not in own)
    return _place(frames[0]) if frames else NOWHERE


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _place(frame: FrameType) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)}, line {frame.f_lineno}"
