"""A run's folder: one process at a time, and the last few of the run's own checkpoints kept."""

import contextlib
import errno
import itertools
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from surestep.checkpoint import run_folder, sharded
from surestep.runtime.text import printable, warn

_LEFTOVER = re.compile(rf"\.({run_folder.STEP_NAME.pattern}|{run_folder.BEST})(\.old|\.[0-9a-f]{{32}})?\.partial")


def _lock(file: IO[bytes]) -> None:
    """Lock a file until the process ends. Unlike `flock`, this does not live on in a loader's forked workers."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Create and lock a run's folder, and remove what a killed run left half-written."""
    folder.mkdir(parents=True, exist_ok=True)
    shown = printable(str(folder))
    with (folder / ".lock").open("ab") as file:
        try:
            _lock(file)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise RuntimeError(f"Another process is training in {shown}. Stop it, or use another folder.") from None
            warn(f"{shown} cannot be locked ({error.strerror}), so a second process there would go unnoticed.")
        for leftover in [path for path in folder.iterdir() if _LEFTOVER.fullmatch(path.name)]:  # From a killed run.
            if leftover.is_dir():
                shutil.rmtree(leftover)
            else:
                leftover.unlink()
        yield


def _may_replace(path: Path) -> bool:
    if not os.path.lexists(path):
        return True
    return not path.is_symlink() and (entry := run_folder.entry_at(path)) is not None and entry.is_from_run


def _names(stem: str) -> Iterator[str]:
    return itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))


def name_for_step(folder: Path, step: int) -> str:
    """Return the name for a step's checkpoint. The usual name gets a suffix if the user has taken it."""
    return next(name for name in _names(run_folder.step_name(step)) if _may_replace(folder / name))


def has_best(folder: Path) -> bool:
    """Return whether the run's best checkpoint is there, and raise if something of the user's is in its place."""
    path = folder / run_folder.BEST
    if (entry := run_folder.entry_at(path)) is not None and not entry.is_readable:
        warn(f"{printable(str(path))} is damaged, so the next validation gives a new best checkpoint.")
        set_aside([path])
    if not _may_replace(path):
        raise FileExistsError(
            f"{printable(str(path))} was not written by a Run, and the best checkpoint would replace it. Move it away."
        )
    return path.exists()


def set_aside(damaged: Iterable[Path]) -> None:
    """Rename damaged checkpoints, so that they are told of once."""
    for path in filter(run_folder.looks_like_checkpoint, damaged):
        names = (path.with_name(name) for name in _names(f"{path.name}.damaged"))
        path.rename(next(name for name in names if not os.path.lexists(name)))


def drop_old(folder: Path, keep: int, just_written: str) -> None:
    """Remove the run's own checkpoints, all but the latest `keep`."""
    others = [entry for entry in run_folder.numbered(folder) if entry.is_from_run and entry.path.name != just_written]
    for entry in sorted(others, reverse=True)[keep - 1 :]:
        _remove(entry.path)


def _remove(checkpoint: Path) -> None:
    if not checkpoint.is_dir():
        checkpoint.unlink()
    elif all(map(sharded.is_own_entry, checkpoint.iterdir())):
        # Half a checkpoint must not pass for one.
        shutil.rmtree(checkpoint.rename(checkpoint.with_name(f".{checkpoint.name}.old.partial")))
    else:  # What the user has put beside it stays.
        (checkpoint / sharded.INDEX).unlink()
        sharded.remove_stale(checkpoint, keep=None)
