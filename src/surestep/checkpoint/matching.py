"""Matches saved state to a step by parameter name, since other ranks or another order give other positions."""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from surestep._torch.optimizers import INNER_SCHEDULERS, PER_GROUP
from surestep._torch.tensors import is_dtensor
from surestep.checkpoint.names import Names
from surestep.checkpoint.storable import with_code
from surestep.distributed.dtensors import sharded_like
from surestep.runtime.text import listing, printable

State = dict[str, Any]

OPTIMIZER_KEYS = ("optimizer", "optimizer_type", "parameter_names", "scheduler")


def optimizer_parts(state: State) -> list[State]:
    """Return the entries of each optimizer. The first one's are at the top, as version 1 has them."""
    return [{key: state[key] for key in OPTIMIZER_KEYS}, *state.get("further_optimizers", [])]


def with_optimizer_parts(state: State, parts: Sequence[State]) -> State:
    """Return the state with these entries for its optimizers, under the keys that its version has."""
    return {**state, **parts[0], **({"further_optimizers": list(parts[1:])} if state["version"] > 1 else {})}


@contextlib.contextmanager
def unless_malformed() -> Iterator[None]:
    try:
        yield
    except (KeyError, IndexError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"The checkpoint is malformed ({printable(repr(error))}). Use another one.") from error


def mismatch(what: str) -> ValueError:
    return ValueError(
        f"The checkpoint does not match this step: {printable(what)}. Build the step as it was when it was saved."
    )


def matched_model(saved: State, current: State, everywhere: Iterable[str], *, any_float: bool = False) -> State:
    if missing := [name for name in current if name not in saved]:
        raise mismatch(f"it lacks {listing(missing)}")
    if unexpected := sorted(saved.keys() - everywhere):
        raise mismatch(f"the model lacks {listing(unexpected)}")
    for name, tensor in current.items():
        if isinstance(tensor, Tensor):
            found, wanted = ((getattr(t, "dtype", None), list(getattr(t, "shape", []))) for t in (saved[name], tensor))
            if any_float and tensor.is_floating_point() and getattr(found[0], "is_floating_point", False):
                found = wanted[0], found[1]
            # Some modules resize their buffers as they load, and the others refuse.
            if found[0] != wanted[0] or (found != wanted and isinstance(tensor, nn.Parameter)):
                raise mismatch(f"{name} was saved as {found[0]} {found[1]}, but is {wanted[0]} {wanted[1]}")
    return {name: sharded_like(with_code(saved[name], tensor), tensor) for name, tensor in current.items()}


def options_of(group: State) -> State:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def matched_optimizer(
    saved: State, saved_names: list[str], optimizer: torch.optim.Optimizer, names: Names, *, whole: bool, ordered: bool
) -> tuple[State, list[int] | None]:
    """Return a state dict for this optimizer and, unless the groups are as saved, the saved group behind each.

    With `whole`, the optimizer must have all the saved parameters, and with `ordered` also their order.
    """
    groups = optimizer.param_groups
    trained = names.trained(optimizer)
    sizes, saved_sizes = (
        [len(group["params"]) for group in some] for some in (groups, saved.get("param_groups", groups))
    )
    as_saved = (list(trained), sizes) == (saved_names, saved_sizes)
    if as_saved and not ("state" in saved and any(map(is_dtensor, trained.values()))):
        return copy.deepcopy(saved), None  # Whatever else the optimizer keeps in there stays.
    known = set(saved_names)
    if missing := [name for name in trained if name not in known]:
        raise mismatch(f"its optimizer did not train {listing(missing)}")
    if whole and len(trained) != len(saved_names):
        raise mismatch(f"its optimizer trained {len(saved_names)} tensors, but this one trains {len(trained)}")
    if ordered and list(trained) != saved_names:
        raise mismatch("its optimizer had the parameters in another order")
    saved_groups = saved["param_groups"]
    numbered = [(number, index) for index, group in enumerate(saved_groups) for number in group["params"]]
    by_name = dict(zip(saved_names, numbered, strict=True))
    state = {key: copy.deepcopy(value) for key, value in saved["state"].items() if not isinstance(key, int)}
    matched_groups = []
    sources = []
    count = 0
    name_of = {param: name for name, param in trained.items()}
    for index, group in enumerate(groups):
        own = [name_of[param] for param in group["params"]]
        source, *others = [by_name[name][1] for name in own] or [min(index, len(saved_groups) - 1)]
        if any(options_of(saved_groups[other]) != options_of(saved_groups[source]) for other in set(others) - {source}):
            raise mismatch("its optimizer grouped the parameters differently")
        sources.append(source)
        matched_groups.append({**options_of(saved_groups[source]), "params": list(range(count, count + len(own)))})
        for name, param in zip(own, group["params"], strict=True):
            if (entry := saved["state"].get(by_name[name][0])) is not None:
                state[count] = {key: sharded_like(value, param) for key, value in copy.deepcopy(entry).items()}
            count += 1
    return {"state": state, "param_groups": matched_groups}, sources


def regrouped_scheduler(sources: Sequence[tuple[State, int]]) -> State:
    """Return the first scheduler state, with each group's entries taken from a given state and position."""
    result = dict(sources[0][0])
    for key in PER_GROUP:
        if isinstance(result.get(key), list):
            result[key] = [state[key][index] for state, index in sources]
    if INNER_SCHEDULERS in result:
        result[INNER_SCHEDULERS] = [
            regrouped_scheduler([(state[INNER_SCHEDULERS][inner], index) for state, index in sources])
            for inner in range(len(result[INNER_SCHEDULERS]))
        ]
    return result
