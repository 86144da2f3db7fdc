"""Tells a Run's checkpoints from whatever else lies in its folder, and puts them in the order of their writing.

A name is not enough for either: the user may write `step-10` too, or go back from step 95 to step 20.
"""

import functools
import re
import time
from collections.abc import Iterable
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


def step_name(steps: int) -> str:
    return f"step-{steps:08}"


def latest_stamp(entries: Iterable[Entry]) -> int:
    return max((entry.stamp for entry in entries), default=0)


def next_stamp(latest: int) -> int:
    """Return the time, which orders independent saves, but more than `latest` even if the clock runs behind."""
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
    steps = int(state["counters"]["steps"])
    # A copy under another name is the user's.
    is_from_run = "run" in state and state.get("name", step_name(steps)) == path.name
    return Entry(int(state.get("stamp", 0)), steps, path, is_from_run)


def looks_like_checkpoint(path: Path) -> bool:
    if path.is_dir():
        return any(map(sharded.is_own_entry, path.iterdir()))
    with path.open("rb") as file:
        return file.read(2) in (b"PK", b"", b"\0\0") or checked_file.is_ours(path)


def entry_at(path: Path) -> Entry | None:
    """Describe the checkpoint at `path`, or return None if there is none."""
    if not (looks_like_checkpoint(path) if path.is_dir() else path.is_file()):
        return None
    named = STEP_NAME.fullmatch(path.name)
    unreadable = Entry(0, int(named[1]) if named else 0, path, is_from_run=False, is_readable=False)
    try:
        file = path / sharded.INDEX if path.is_dir() else path
        return _sound_entry(path, file.stat().st_ctime_ns, *checked_file.last_bytes(file))
    except (KeyError, TypeError, AttributeError):
        return None
    except (DamagedFile, FileNotFoundError):
        return unreadable if path.exists() and (named or looks_like_checkpoint(path)) else None
    except ValueError:  # It holds an object that is not allowed here. Loading will say so.
        return unreadable if path.name != BEST and (path.is_dir() or checked_file.is_ours(path)) else None


def numbered(folder: Path) -> list[Entry]:
    """Return the checkpoints that have a name like a Run's."""
    paths = [path for path in folder.iterdir() if STEP_NAME.fullmatch(path.name) and not path.is_symlink()]
    return list(filter(None, map(entry_at, paths)))


def candidates(folder: Path) -> list[Entry]:
    """Return what to resume from, the best choice first. One that cannot be read may be the latest, so it leads.

    The folder may be a checkpoint itself, from `step.save(folder)`. That counts unless the run is further along: a
    script that saves before its loop must not start afresh each time.
    """
    entries = list(filter(None, [*numbered(folder), entry_at(folder / BEST)]))
    found = sorted((entry for entry in entries if entry.is_from_run), reverse=True)
    latest = found[0] if found else None
    if (own := entry_at(folder)) is not None:
        leads = latest is None or (own.is_readable and own.stamp >= latest.stamp and own.steps >= latest.steps)
        found.insert(0 if leads else len(found), own)
    # A file of another kind is the user's, unless it is where the run's next checkpoint would be.
    damaged = [
        entry
        for entry in entries
        if not entry.is_readable and (looks_like_checkpoint(entry.path) or (latest and entry.steps > latest.steps))
    ]
    return sorted(damaged, reverse=True) + found
