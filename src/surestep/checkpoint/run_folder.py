"""Tells a Run's checkpoints from whatever else lies in its folder, and puts them in the order of their writing.

A name is not enough for either: the user may write `step-10` too, or go back from step 95 to step 20.
"""

import functools
import re
import time
from pathlib import Path
from typing import NamedTuple

from surestep.checkpoint import checked_file, sharded
from surestep.checkpoint.matching import State
from surestep.runtime.errors import DamagedFile

BEST = "best"
STEP_NAME = re.compile(r"step-(\d{8,})(-\d+)?")


class Entry(NamedTuple):
    stamp: int  # Larger for a later save. It is 0 in checkpoints that have none.
    steps: int
    path: Path
    is_from_run: bool
    is_readable: bool = True


def next_stamp(latest: int) -> int:
    """The clock orders saves that don't know of each other. One that runs behind cannot undo the order."""
    return max(time.time_ns(), latest + 1)


def _peek(path: Path) -> State:
    if not path.is_dir():
        return checked_file.peek(path)
    index = checked_file.peek(path / sharded.INDEX)
    if "shards" not in index:
        return index
    sharded.check_index(path / sharded.INDEX, index)
    return checked_file.peek(sharded.own_file(path, index, 0))


@functools.lru_cache(maxsize=256)
def _sound_entry(path: Path, *identity: int) -> Entry:
    """A run lists its folder after each save, and `identity` changes if the checkpoint does."""
    state = _peek(path)
    return Entry(int(state.get("stamp", 0)), int(state["counters"]["steps"]), path, "run" in state)


def entry_at(path: Path) -> Entry | None:
    """Return None if no checkpoint is there."""
    if not (any(map(sharded.is_own_entry, path.iterdir())) if path.is_dir() else path.is_file()):
        return None
    named = STEP_NAME.fullmatch(path.name)
    try:
        file = path / sharded.INDEX if path.is_dir() else path
        return _sound_entry(path, file.stat().st_ctime_ns, *checked_file.last_bytes(file))
    except (KeyError, TypeError, AttributeError):
        return None
    except (ValueError, FileNotFoundError) as error:
        is_torn = isinstance(error, DamagedFile) and named is not None
        if path.is_dir() or is_torn or (path.exists() and checked_file.is_ours(path)):
            return Entry(0, int(named[1]) if named else 0, path, is_from_run=False, is_readable=False)
        return None


def numbered(folder: Path) -> list[Entry]:
    """Return the checkpoints that have a name like a Run's."""
    paths = [path for path in folder.iterdir() if STEP_NAME.fullmatch(path.name) and not path.is_symlink()]
    return list(filter(None, map(entry_at, paths)))


def candidates(folder: Path) -> list[Entry]:
    """Return what to resume from, the best choice first. One that cannot be read may be the latest, so it leads.

    The folder may be a checkpoint itself, from `step.save(folder)`. That counts unless the run is further along: a
    script that saves before its loop must not start afresh each time.
    """
    found = [entry for entry in numbered(folder) if entry.is_from_run or not entry.is_readable]
    if (best := entry_at(folder / BEST)) is not None and best.is_from_run:
        found.append(best)
    found.sort(key=lambda entry: (not entry.is_readable, entry.stamp, entry.steps), reverse=True)
    if (own := entry_at(folder)) is not None:
        latest = next((entry for entry in found if entry.is_readable), own)
        leads = own.stamp >= latest.stamp and own.steps >= latest.steps and own.is_readable
        found.insert(found.index(latest) if leads and latest is not own else len(found), own)
    return found
