"""Keeps a user's text, such as a file's name, from steering the terminal."""

import contextlib
import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from surestep.runtime.text import printable

_LAYOUT = re.compile(r"([\n\t])")
# What a progress bar needs: colours, hiding the cursor, and drawing its line again.
_DRAWING = re.compile(r"([\n\t\r]|\x1b\[(?:[0-9;]*m|\?25[hl]|2K|1A))")


class _Escaping:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        frame = inspect.currentframe()
        caller = frame and frame.f_back
        is_drawing = caller is not None and caller.f_globals.get("__name__") == "rich.console"
        pieces = (_DRAWING if is_drawing else _LAYOUT).split(text)
        pieces[::2] = map(printable, pieces[::2])
        self._stream.write("".join(pieces))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)


@contextlib.contextmanager
def escaped_output() -> Iterator[None]:
    """Show control characters on stdout and stderr as escapes, whoever prints them."""
    out: Any = sys.stdout and _Escaping(sys.stdout)
    err: Any = sys.stderr and _Escaping(sys.stderr)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        yield
