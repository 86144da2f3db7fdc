"""Checkpoints of several ranks, over `torch.distributed.checkpoint`.

A save fills a new subfolder and then replaces the index file, which is the one atomic step. Parameters and optimizer
tensors go into torch's shards, by name, so that any number of ranks can read them. Each rank's other state, its
buffers included, goes into a file of its own.
"""

import contextlib
import os
import re
import shutil
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from surestep._torch.tensors import is_dtensor
from surestep.checkpoint import checked_file
from surestep.checkpoint.matching import (
    State,
    optimizer_parts,
    regrouped_scheduler,
    unless_malformed,
    with_optimizer_parts,
)
from surestep.checkpoint.names import Names
from surestep.distributed.ranks import Ranks

INDEX = "index.pt"
METADATA = ".metadata"
_SHARDS = re.compile(r"shards-[0-9a-f]{32}")
_SHARD_FILE = re.compile(r"[\w.-]+")


def set_aside_name(target: Path) -> Path:
    """Where a one-file checkpoint waits during the moment in which a folder takes its place."""
    return target.with_name(f".{target.name}.previous")


def is_own_entry(entry: Path) -> bool:
    return entry.name == INDEX or _SHARDS.fullmatch(entry.name) is not None


def remove_stale(folder: Path, keep: str | None) -> None:
    for entry in folder.iterdir():
        if _SHARDS.fullmatch(entry.name) and entry.name != keep:
            shutil.rmtree(entry, ignore_errors=True)


@contextlib.contextmanager
def _torch_checkpoint(ranks: Ranks, failure: type[Exception], advice: str) -> Iterator[Any]:
    import torch.distributed.checkpoint as dcp

    try:
        with ranks.for_objects(), contextlib.ExitStack() as stack:
            if ranks.group is None:  # Filters are global, and several ranks may be saving on a thread.
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield dcp
    except dcp.CheckpointException as error:  # Which is no Exception.
        cause, _ = next(iter(error.failures.values()))
        raise failure(f"{advice}: {cause}") from error


def _divide(state: State, parameter_keys: set[str]) -> tuple[dict[str, Tensor], State]:
    """Return the tensors for the shards, and the rest."""
    shared = {f"model/{k}": v for k, v in state["model"].items() if k in parameter_keys or is_dtensor(v)}
    own_model = {key: value for key, value in state["model"].items() if f"model/{key}" not in shared}
    parts = [dict(part) for part in optimizer_parts(state)]
    for part in filter(_has_usual_layout, parts):
        names = part["parameter_names"]
        own = dict(part["optimizer"]["state"])
        for number, entry in [(key, entry) for key, entry in own.items() if isinstance(key, int)]:
            shared |= {f"optimizer/{names[number]}/{k}": v for k, v in entry.items() if isinstance(v, Tensor)}
            own[number] = {key: value for key, value in entry.items() if not isinstance(value, Tensor)}
        part["optimizer"] = {**part["optimizer"], "state": own}
    own_averages = {name: state["average"][name] for name in state.get("average_state", {}).get("buffers", ())}
    shared |= {f"average/{k}": v for k, v in state.get("average", {}).items() if k not in own_averages}
    rest = {**state, "model": own_model, **({"average": own_averages} if "average" in state else {})}
    return shared, with_optimizer_parts(rest, parts)


def _has_usual_layout(part: State) -> bool:
    """A wrapper such as Lookahead has a state dict of its own making, which each rank keeps whole."""
    return {"state", "param_groups"} <= part["optimizer"].keys()


def save(target: Path, state: State, parameter_keys: set[str], ranks: Ranks) -> None:
    name, is_folder = ranks.item_of(0, (f"shards-{uuid.uuid4().hex}", target.is_dir()))
    folder = target if is_folder else target.with_name(f".{target.name}.partial")
    shards = folder / name
    shared, own = _divide(state, parameter_keys)
    committing = False

    def write_own() -> None:
        shards.mkdir(parents=True, exist_ok=True)
        checked_file.write(shards / f"rank-{ranks.rank}.pt", own)

    def list_files() -> list[str]:
        found = set(os.listdir(shards))
        if not found >= (own_files := {f"rank-{rank}.pt" for rank in range(ranks.size)}):
            raise OSError(f"The ranks do not see the same {target}. Save to a file system that all of them share.")
        return sorted(found - own_files)

    def add_up() -> Tensor:
        found = torch.zeros(len(files), dtype=torch.int64, device="cpu")
        for index in range(ranks.rank, len(files), ranks.size):
            found[index] = checked_file.checksum(shards / files[index])
        return found

    def commit() -> None:
        checked_file.sync_folder(shards)
        index = {"version": state["version"], "shards": name, "ranks": ranks.size, "checksums": checksums}
        checked_file.write(folder / INDEX, index)
        if not is_folder:
            if target.exists():
                os.replace(target, set_aside_name(target))
            os.replace(folder, target)
            checked_file.sync_folder(target.parent)
            set_aside_name(target).unlink(missing_ok=True)
        remove_stale(target, keep=name)

    try:
        ranks.together(write_own)
        with _torch_checkpoint(
            ranks, OSError, "Could not write the checkpoint, and the previous one is unchanged"
        ) as dcp:
            # torch would take each replicated tensor from whichever rank has least to write, and so mix replicas.
            planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
            # Copying ahead would use the current GPU, which in a Run's writing thread is GPU 0 on every rank.
            writer = dcp.FileSystemWriter(shards, per_thread_copy_ahead=0)
            dcp.save(shared, storage_writer=writer, planner=planner, process_group=ranks.group)
        files = ranks.on_first(list_files)
        checksums = dict(zip(files, ranks.sum_(ranks.together(add_up)).tolist(), strict=True))
        committing = True
        ranks.on_first(commit)
    except Exception:
        if not committing:
            shutil.rmtree(shards if is_folder else folder, ignore_errors=True)
        raise


def check_index(file: Path, index: State) -> None:
    """Raise unless the index is well formed, and names only files in its own folder."""
    shards, ranks, checksums = (index.get(key) for key in ("shards", "ranks", "checksums"))
    is_sound = (
        isinstance(shards, str)
        and _SHARDS.fullmatch(shards)
        and isinstance(ranks, int)
        and ranks > 0
        and isinstance(checksums, dict)
        and METADATA in checksums
        and all(isinstance(name, str) and _SHARD_FILE.fullmatch(name) for name in checksums)
    )
    if not is_sound:
        raise checked_file.damaged(file, "malformed")


def own_file(target: Path, index: State, rank: int) -> Path:
    return target / index["shards"] / f"rank-{rank}.pt"


def _verify(shards: Path, index: State, ranks: Ranks) -> None:
    """Each rank takes a share of the files."""
    for own in (shards / f"rank-{saved}.pt" for saved in range(ranks.rank, index["ranks"], ranks.size)):
        if not own.is_file():
            raise checked_file.damaged(own, "missing")
    for file, expected in sorted(index["checksums"].items())[ranks.rank :: ranks.size]:
        if not (shards / file).is_file():
            raise checked_file.damaged(shards / file, "missing")
        if checked_file.checksum(shards / file) != expected:
            raise checked_file.damaged(shards / file, "truncated or corrupted")


def _merged(shards: Path, index: State, wanted: set[str], buffers: set[str] | None, ranks: Ranks) -> State:
    """Join the saved ranks' own files into one state dict. This rank's own, or else one with its parameters, leads."""
    rank = ranks.rank
    paths = [shards / f"rank-{saved}.pt" for saved in range(index["ranks"])]
    states = {rank: checked_file.read(paths[rank])} if rank < len(paths) else {}
    if (
        buffers is None
        or ranks.size != len(paths)
        or not wanted <= _trained(states[rank])
        or not buffers <= states[rank]["model"].keys()
    ):
        states = _all_that_differ(paths, rank)
    order = sorted(states, key=lambda saved: (wanted.isdisjoint(_trained(states[saved])), saved != rank))
    model = {key: value for saved in reversed(order) for key, value in states[saved]["model"].items()}
    merged = {**states[order[0]], "model": model, "random": states[rank]["random"] if rank in states else None}
    if "average" in merged:  # Those of the buffers.
        merged["average"] = {key: value for saved in reversed(order) for key, value in states[saved]["average"].items()}
    for key in {"frozen", "tied", "flags"} & merged.keys():
        merged[key] = {name: found for state in states.values() for name, found in state[key].items()}
    if "configurations" in merged:
        records = [states[saved]["configurations"] for saved in order]
        merged["configurations"] = {key: _joined_configuration([each[key] for each in records]) for key in records[0]}
    by_rank = [optimizer_parts(states[saved]) for saved in order]
    joined = [_joined([parts[at] for parts in by_rank if at < len(parts)]) for at in range(len(by_rank[0]))]
    return with_optimizer_parts(merged, joined)


def _joined_configuration(parts: list[State]) -> State:
    """Each stage of a pipeline knows its own parameters only."""
    groups = [group for part in parts for group in part["groups"]]
    flags = {name: flag for part in parts for name, flag in part["flags"].items()}
    return {**parts[0], "groups": groups, "flags": flags}


def _all_that_differ(paths: list[Path], rank: int) -> dict[int, State]:
    """Without a pipeline, any one file has all the names. Its two ends may train just one tied weight."""
    first = checked_file.read(paths[0])
    last = checked_file.read(paths[-1])
    if _trained(first) == _trained(last) and len(_trained(first)) > 1 and first["model"].keys() == last["model"].keys():
        return {rank: checked_file.read(paths[rank])} if rank < len(paths) else {0: first}
    return dict(enumerate(map(checked_file.read, paths)))


def _trained(state: State) -> set[str]:
    return {name for part in optimizer_parts(state) for name in part["parameter_names"]}


def _joined(parts: list[State]) -> State:
    """Join what several ranks saved of one optimizer."""
    lead = parts[0]
    if not _has_usual_layout(lead):
        return lead
    state = {key: value for key, value in lead["optimizer"]["state"].items() if not isinstance(key, int)}
    numbers: dict[str, int] = {}
    groups = []
    schedules = []
    for part in (part for part in parts if part["optimizer_type"] == lead["optimizer_type"]):
        names = part["parameter_names"]
        saved = part["optimizer"]
        for position, group in enumerate(saved["param_groups"]):
            new = [number for number in group["params"] if names[number] not in numbers]
            for number in new:
                numbers[names[number]] = len(numbers)
                if number in saved["state"]:
                    state[len(numbers) - 1] = saved["state"][number]
            if new or not group["params"]:
                groups.append({**group, "params": [numbers[names[number]] for number in new]})
                if part["scheduler"] is not None:
                    schedules.append((part["scheduler"]["state"], position))
    optimizer = {**lead["optimizer"], "state": state, "param_groups": groups}
    scheduler = lead["scheduler"] and {**lead["scheduler"], "state": regrouped_scheduler(schedules)}
    return {**lead, "optimizer": optimizer, "parameter_names": list(numbers), "scheduler": scheduler}


def _receiver(saved: Any, pattern: Any) -> Tensor:
    if is_dtensor(pattern) and saved.size == pattern.shape:
        return torch.empty_like(pattern.detach(), dtype=saved.properties.dtype)
    return torch.empty(saved.size, dtype=saved.properties.dtype, device="cpu")


def load(target: Path, index: State, names: Names | None, ranks: Ranks, only_weights: bool) -> State:
    """Return this rank's state dict in new tensors, so that nothing changes until all of it has been checked."""
    from surestep.checkpoint.metadata import CheckedReader  # Importing torch's checkpoints takes a second.

    shards = target / index["shards"]
    model = {} if names is None else names.model_state()
    params = {} if names is None else names.trainable()
    wanted = set() if names is None else set(names.trained())
    buffers = None if names is None else model.keys() - names.parameter_keys()
    ranks.together(lambda: _verify(shards, index, ranks))
    reader = ranks.together(lambda: CheckedReader(shards / METADATA, index["checksums"].keys()))
    state = ranks.together(unless_malformed()(lambda: _merged(shards, index, wanted, buffers, ranks)))
    places = {
        name: (part["optimizer"], number)
        for part in optimizer_parts(state)
        for number, name in enumerate(() if only_weights else part["parameter_names"])
    }
    with _torch_checkpoint(ranks, ValueError, "Could not read the checkpoint's shards") as dcp, unless_malformed():
        receivers = {}
        for key, saved in reader.read_metadata().state_dict_metadata.items():
            kind, _, name = key.partition("/")
            if kind == "model":  # Other ranks' names stay, to be checked.
                state["model"][name] = None
                if name in model or names is None:
                    receivers[key] = state["model"][name] = _receiver(saved, model.get(name))
            elif kind == "average":
                if name in params or names is None:
                    receivers[key] = state["average"][name] = _receiver(saved, params.get(name))
            elif (owner := name.rpartition("/"))[0] in params and owner[0] in places:
                optimizer, number = places[owner[0]]
                entry = optimizer["state"].setdefault(number, {})
                receivers[key] = entry[owner[2]] = _receiver(saved, params[owner[0]])
        dcp.load(receivers, storage_reader=reader, process_group=ranks.group, no_dist=ranks.group is None)
    return state
