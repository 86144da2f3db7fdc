"""The log files of a script with several optimizers, whose steps would not fit into one."""

from collections.abc import Iterator
from pathlib import Path

from surestep.plugins.log_file import LogFile
from surestep.watch.output import Output

_MOST_FILES = 16


def log_files(path: Path, output: Output) -> Iterator[LogFile]:
    """The first optimizer that steps gets the file that was named, and later ones get `NAME.2.jsonl` and so on."""
    for number in range(1, _MOST_FILES + 1):
        own = path if number == 1 else path.with_suffix(f".{number}{path.suffix}")
        output.note(f"Log: {own}")
        yield LogFile(own)
    output.note(f"Only the first {_MOST_FILES} optimizers were logged.")


class LazyLog:
    """A text file that becomes the next of `files` with its first line."""

    def __init__(self, files: Iterator[LogFile]) -> None:
        self._files = files
        self._file: LogFile | None = None

    def write(self, line: str) -> None:
        self._file = self._file or next(self._files, None)
        if self._file is not None:
            self._file.append(line)

    def flush(self) -> None:
        """Each line is written at once."""
