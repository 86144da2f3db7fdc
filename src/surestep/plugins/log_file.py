"""Appends lines to a log. A line that cannot be written is dropped, since the run matters more than its log."""

import contextlib
import errno
import io
import os
import weakref
from pathlib import Path
from typing import IO

from surestep.runtime.text import printable, warn

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT)


class LogFile:
    def __init__(self, target: str | os.PathLike[str] | IO[str]) -> None:
        self._has_told = False
        self._sink: _OwnFile | _UsersFile
        if isinstance(target, str | os.PathLike):
            self._name = str(Path(target).expanduser())
            self._sink = _OwnFile(Path(self._name))
        elif hasattr(target, "write"):
            self._name = str(getattr(target, "name", target))
            self._sink = _UsersFile(target)
        else:
            raise TypeError(f"log must be a path or an open text file, not {target!r}.")

    def append(self, line: str) -> None:
        try:
            self._sink.append(line)
        except OSError as error:
            if not self._has_told:
                self._has_told = True
                problem = printable(f"Could not write the log {self._name}: {error.strerror or error}.")
                warn(f"{problem} Training goes on, and the log lacks its rows until it can be written again.")


class _OwnFile:
    """Unbuffered, so that a killed run keeps its rows, and a live one can be watched."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._file: io.FileIO | None = None
        self._rest = b""  # Of a line that was written in part.
        try:
            self._open()
        except OSError as error:
            if error.errno not in _NO_SPACE:  # A wrong path is refused before the run starts.
                raise

    def _open(self) -> io.FileIO:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._rest = b"\n" if _ends_mid_line(self._path) else b""
        self._file = self._path.open("ab", buffering=0)
        weakref.finalize(self, _close, self._file)
        return self._file

    def append(self, line: str) -> None:
        file = self._file or self._open()
        self._finish_line(file)
        data = line.encode()
        self._rest = data[file.write(data) :]
        self._finish_line(file)

    def _finish_line(self, file: io.FileIO) -> None:
        while self._rest:
            self._rest = self._rest[file.write(self._rest) :]


class _UsersFile:
    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self._may_be_torn = False

    def append(self, line: str) -> None:
        text = "\n" + line if self._may_be_torn else line
        self._may_be_torn = True  # A buffered file does not say how much of a failed write arrived.
        self._file.write(text)
        self._file.flush()
        self._may_be_torn = False


def _close(file: io.FileIO) -> None:
    with contextlib.suppress(OSError):  # A network file system may report a lost write only now.
        file.close()


def _ends_mid_line(path: Path) -> bool:
    """Whether a killed run left a torn row, which must not swallow the next one."""
    if not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read(1) != b"\n"
