"""Where a checkpoint lives: one file, or on several ranks a folder whose index file names the current shards."""

import os
from pathlib import Path
from typing import Any

from surestep.checkpoint import checked_file, sharded
from surestep.checkpoint.matching import State, check_version
from surestep.checkpoint.names import Names
from surestep.checkpoint.sharded import INDEX
from surestep.distributed.ranks import Ranks


def save(path: str | os.PathLike[str], state: State, names: Names, ranks: Ranks) -> None:
    target = Path(path).resolve()  # A link keeps pointing at the checkpoint.
    if ranks.group is not None:
        sharded.save(target, state, names.parameter_keys(), ranks)
    elif target.is_dir():
        checked_file.write(target / INDEX, state)
        sharded.remove_stale(target, keep=None)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        checked_file.write(target, state)


def _read_index(target: Path) -> Any:
    file = target / INDEX if target.is_dir() else target
    if not target.exists():
        file = sharded.set_aside_name(target)
    if not file.is_file():
        raise FileNotFoundError(f"There is no checkpoint at {target}. Check the path, or start without one.")
    index = checked_file.read(file)
    check_version(index)
    return index


def load(path: str | os.PathLike[str], names: Names, ranks: Ranks) -> State:
    target = Path(path).resolve()
    index = ranks.together(lambda: _read_index(target))
    if "shards" in index:
        return sharded.load(target, index, names, ranks)
    # One process's random streams on every rank would give all the same dropout.
    return index if ranks.rank == 0 else {**index, "random": None}
