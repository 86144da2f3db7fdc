"""Where a checkpoint lives: one file, or on several ranks a folder whose index file names the current shards.

A run's folder holds several of those, each named after its step.
"""

import os
import re
from pathlib import Path
from typing import Any

from surestep.checkpoint import checked_file, sharded
from surestep.checkpoint.matching import State, check_version
from surestep.checkpoint.names import Names
from surestep.checkpoint.sharded import INDEX
from surestep.distributed.ranks import Ranks
from surestep.runtime.text import printable, warn

PathLike = str | os.PathLike[str]
_IN_A_RUN = re.compile(r"step-(\d+)")


def resolved(path: PathLike) -> Path:
    return Path(path).expanduser().resolve()  # A link keeps pointing at the checkpoint.


def name_in_a_run(step: int) -> str:
    return f"step-{step:08}"


def checkpoints_in(folder: Path) -> list[Path]:
    """Return a run's checkpoints, the newest first."""
    found = {int(match[1]): entry for entry in folder.iterdir() if (match := _IN_A_RUN.fullmatch(entry.name))}
    return [found[step] for step in sorted(found, reverse=True)]


def save(path: PathLike, state: State, parameter_keys: set[str], ranks: Ranks) -> None:
    target = resolved(path)
    if ranks.group is not None:
        sharded.save(target, state, parameter_keys, ranks)
    elif target.is_dir():
        checked_file.write(target / INDEX, state)
        sharded.remove_stale(target, keep=None)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        checked_file.write(target, state)


def _read_index(target: Path) -> tuple[Path, Any]:
    if target.is_dir() and not (target / INDEX).exists():
        target = next(iter(checkpoints_in(target)), target)
    file = target / INDEX if target.is_dir() else target
    if not target.exists():
        file = sharded.set_aside_name(target)
    if not file.is_file():
        raise FileNotFoundError(f"There is no checkpoint at {target}. Check the path, or start without one.")
    index = checked_file.read(file)
    check_version(index)
    return target, index


def _tell_if_others_differ(target: Path, index: State, ranks: Ranks) -> None:
    """Shards from two checkpoints make a model that never was, and no replica is there to differ from it."""
    if ranks.size == 1:
        return
    file = target / INDEX if target.is_dir() else target
    own = index.get("shards") or checked_file.last_bytes(file if file.exists() else sharded.set_aside_name(target))
    first, first_path = ranks.item_of(0, (own, str(target)))
    if odd := ranks.largest((ranks.rank + 1) * (own != first)):
        path = ranks.item_of(odd - 1, str(target))
        warn(
            printable(
                f"The ranks load different checkpoints: rank 0 has {first_path}, and rank {odd - 1} has {path}. Their "
                "weights will not fit together. Give all the same path, on a file system that they share."
            )
        )


def load(path: PathLike, names: Names | None, ranks: Ranks, *, only_weights: bool = False) -> State:
    """Without `names`, one process gets all ranks' weights and averages, whole."""
    target, index = ranks.together(lambda: _read_index(resolved(path)))
    _tell_if_others_differ(target, index, ranks)
    if "shards" in index:
        return sharded.load(target, index, names, ranks, only_weights)
    # One process's random streams on every rank would give all the same dropout.
    return index if ranks.rank == 0 else {**index, "random": None}
