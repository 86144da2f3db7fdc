"""The log files of a script with several optimizers, whose steps would not fit into one."""

import itertools
from pathlib import Path

from surestep.plugins.log_file import LogFile
from surestep.watch.output import Output

_MOST_FILES = 16


class Logs:
    """The first optimizer that steps gets the file that was named, and later ones get `NAME.2.jsonl` and so on."""

    def __init__(self, path: Path, output: Output) -> None:
        self._path = path
        self._output = output
        self._numbers = itertools.count(1)

    def open_next(self) -> LogFile | None:
        if (number := next(self._numbers)) > _MOST_FILES:
            self._output.note(f"Only the first {_MOST_FILES} optimizers were logged.")
            return None
        path = self._path if number == 1 else self._path.with_suffix(f".{number}{self._path.suffix}")
        self._output.note(f"Log: {path}")
        return LogFile(path)


class LazyLog:
    """A text file that is opened by its first line."""

    def __init__(self, logs: Logs) -> None:
        self._logs: Logs | None = logs
        self._file: LogFile | None = None

    def write(self, line: str) -> None:
        if self._logs is not None:
            self._file = self._logs.open_next()
            self._logs = None
        if self._file is not None:
            self._file.append(line)

    def flush(self) -> None:
        """Each line is written at once."""
