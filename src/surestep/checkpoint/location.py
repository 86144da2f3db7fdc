"""Where a checkpoint lives: one file, or on several ranks a folder whose index file names the current shards.

A run's folder holds several of those.
"""

import os
from pathlib import Path
from typing import Any, NamedTuple

import surestep.formats as formats
from surestep.checkpoint import checked_file, run_folder, sharded
from surestep.checkpoint.matching import State
from surestep.checkpoint.names import Names
from surestep.checkpoint.sharded import INDEX
from surestep.distributed.ranks import Ranks
from surestep.runtime.errors import DamagedFile
from surestep.runtime.text import printable, warn

PathLike = str | os.PathLike[str]


class Loaded(NamedTuple):
    state: State
    path: Path
    damaged: list[Path]  # Those of a run's folder that were passed over.


def resolved(path: PathLike) -> Path:
    return Path(path).expanduser().resolve()  # A link keeps pointing at the checkpoint.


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


def with_stamp(target: Path, state: State, ranks: Ranks) -> State:
    """Add the time of the save if the target is a folder. It may be a Run's, whose checkpoints are ordered by that."""
    if not ranks.item_of(0, target.is_dir()):
        return state
    others = candidates(target, ranks)
    latest = next((entry.steps for entry in others if entry.path != target), 0)
    if latest > state["counters"]["steps"]:
        warn(
            printable(
                f"The Run in {target} is further along, so loading that folder gives its step {latest}. To get this "
                f"checkpoint back, load {target / INDEX}, or save it somewhere else."
            )
        )
    return {**state, "stamp": ranks.item_of(0, run_folder.next_stamp(run_folder.latest_stamp(others)))}


def candidates(target: Path, ranks: Ranks) -> list[run_folder.Entry]:
    """Return a run's checkpoints as the first rank sees them, the latest first. Any other path has none."""
    first_target, found = ranks.on_first(lambda: (target, run_folder.candidates(target) if target.is_dir() else []))
    return [entry._replace(path=target / entry.path.relative_to(first_target)) for entry in found]


def _read_index(target: Path) -> tuple[Path, Any]:
    file = target / INDEX if target.is_dir() else target
    if not target.exists():
        file = sharded.set_aside_name(target)
    if not file.is_file():
        raise FileNotFoundError(printable(f"There is no checkpoint at {target}. Check the path, or start without one."))
    index = checked_file.read(file)
    formats.check_version(formats.CHECKPOINT, index)
    if "shards" in index:
        sharded.check_index(file, index)
    return file, index


def _warn_if_ranks_differ(target: Path, file: Path, index: State, ranks: Ranks) -> None:
    """Shards from two checkpoints make a wrong model, and no replica exists that would show it."""
    if ranks.size == 1:
        return
    own = index.get("shards") or checked_file.last_bytes(file)
    first, first_path = ranks.item_of(0, (own, str(target)))
    if odd := ranks.largest((ranks.rank + 1) * (own != first)):
        path = ranks.item_of(odd - 1, str(target))
        warn(
            printable(
                f"The ranks load different checkpoints: rank 0 has {first_path}, and rank {odd - 1} has {path}. Their "
                "weights will not fit together. Give all the same path, on a file system that they share."
            )
        )


def _load_one(target: Path, names: Names | None, ranks: Ranks, only_weights: bool) -> State:
    file, index = ranks.together(lambda: _read_index(target))
    _warn_if_ranks_differ(target, file, index, ranks)
    if "shards" in index:
        return sharded.load(file.parent, index, names, ranks, only_weights)
    # One process's random streams on every rank would give all the same dropout.
    return index if ranks.rank == 0 else {**index, "random": None}


def load(path: PathLike, names: Names | None, ranks: Ranks, *, only_weights: bool = False) -> Loaded:
    """Read a checkpoint, or the latest sound one of a run's folder.

    Without `names`, one process gets all ranks' weights and averages, whole.
    """
    target = resolved(path)
    choices = [entry.path for entry in candidates(target, ranks)]
    if choices in ([], [target]):
        return Loaded(_load_one(target, names, ranks, only_weights), target, [])
    damaged: dict[Path, str] = {}
    user = "the weights come" if only_weights else "the run resumes"
    for choice in choices:
        try:
            state = _load_one(choice, names, ranks, only_weights)
        except (DamagedFile, FileNotFoundError) as error:
            damaged[choice] = printable(str(error).split(". ")[0])
            continue
        for bad, problem in damaged.items():
            warn(printable(f"{bad.name} is damaged, so {user} from {choice.name}. {problem}."))
        return Loaded(state, choice, list(damaged))
    raise DamagedFile(
        f"All checkpoints in {printable(str(target))} are damaged. {next(iter(damaged.values()))}. Copy one back, or "
        "remove them to start afresh."
    )
