"""Mistakes in the command's input."""

from pathlib import Path


class CommandError(Exception):
    """A mistake in the command's input, shown to the user in one line."""


def require_writable_log(log: Path) -> None:
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        log.open("ab").close()
    except OSError as error:
        raise CommandError(f"cannot write {log}: {error.strerror}. Give --log another file.") from error
