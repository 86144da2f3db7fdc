"""A run's folder: one process at a time, the newest sound checkpoint, and the last few kept."""

import contextlib
import errno
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from surestep.checkpoint import location
from surestep.checkpoint.matching import State
from surestep.guard.core import GuardCore
from surestep.runtime.errors import DamagedFile
from surestep.runtime.text import printable, warn


def _lock(file: IO[bytes]) -> None:
    """The lock ends with the process. Unlike `flock`, it does not live on in a loader's forked workers."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("ab") as file:
        try:
            _lock(file)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise RuntimeError(
                    f"Another process is training in {folder}. Stop it, or use another folder."
                ) from None
            warn(f"{folder} cannot be locked ({error.strerror}), so a second process there would go unnoticed.")
        for leftover in folder.glob(".step-*.partial"):  # From a killed run.
            _remove(leftover)
        yield


def _remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def drop_old(folder: Path, keep: int) -> None:
    for old in location.checkpoints_in(folder)[keep:]:
        _remove(old.rename(old.with_name(f".{old.name}.old.partial")))  # Half a checkpoint must not pass for one.


def newest_sound(folder: Path, core: GuardCore) -> State | None:
    """Damaged checkpoints are renamed, so that they don't count among those kept."""
    damaged: dict[Path, str] = {}
    for path in core.ranks.item_of(0, location.checkpoints_in(folder) if core.ranks.rank == 0 else []):
        try:
            state = location.load(path, core.names, core.ranks)
        except (DamagedFile, FileNotFoundError) as error:
            damaged[path] = printable(str(error).split(". ")[0])
            continue
        for bad, problem in damaged.items():
            warn(f"{bad.name} is damaged, so the run resumes from {path.name}. {problem}.")
            if core.ranks.rank == 0:
                if (aside := bad.with_suffix(".damaged")).exists():
                    _remove(aside)
                bad.rename(aside)
        return state
    if damaged:
        raise DamagedFile(
            f"All checkpoints in {folder} are damaged. {next(iter(damaged.values()))}. Copy one back, or remove them "
            "to start afresh."
        )
    return None
