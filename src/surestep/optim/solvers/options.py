"""Checking the options in parameter groups, which a user or a scheduler may change between steps."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch

from surestep._torch.tensors import is_dtensor
from surestep.optim.solvers.bounds import checked_bounds
from surestep.runtime.arguments import check_range, one_or_many

# The parameters of all groups form one problem, so only lr and bounds can differ between groups.
SHARED = (
    "max_iter",
    "max_eval",
    "tolerance_grad",
    "tolerance_change",
    "history_size",
    "line_search_fn",
    "full_precision",
    "maximize",
)

ErrorTypes = type[Exception] | Sequence[type[Exception]]


def checked_errors(given: ErrorTypes) -> tuple[type[Exception], ...]:
    kinds = one_or_many(given)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
        raise TypeError(f"back_away_from takes types of errors, such as (ValueError,), not {given!r}.")
    return (torch.linalg.LinAlgError, *kinds)


def default_max_eval(max_iter: Any) -> Any:
    """torch's default, but enough for a line search to finish when max_iter is small."""
    check_range("max_iter", max_iter, 0)
    return max(25, max_iter * 5 // 4) if max_iter < math.inf else max_iter


def check_options(groups: Sequence[dict[str, Any]]) -> None:
    """Raise if an option is invalid. NumPy's numbers become Python's, which any checkpoint can hold."""
    for group in groups:
        for name in ("lr", *SHARED):
            if hasattr(group.get(name), "item") and isinstance(group[name], numbers.Real):
                group[name] = group[name].item()
        check_range("lr", group["lr"], 0, below=math.inf)
        check_range("max_iter", group["max_iter"], 0)
        for name in ("max_eval", "tolerance_grad", "tolerance_change"):
            if group[name] is not None:
                # In torch, a negative tolerance is a way to switch it off.
                check_range(name, group[name], 0 if name == "max_eval" else -math.inf)
        if "history_size" in group:
            check_range("history_size", group["history_size"], 1)
        if group.get("line_search_fn") not in (None, "strong_wolfe"):
            raise ValueError(f"line_search_fn must be 'strong_wolfe' or None, but got {group['line_search_fn']!r}.")
        for name in SHARED:
            if group.get(name) != groups[0].get(name):
                raise ValueError(
                    f"All groups form one problem and must have the same {name}, but got {groups[0].get(name)!r} and "
                    f"{group.get(name)!r}. Only lr and bounds may differ between groups."
                )


def check_parameters(group: dict[str, Any]) -> None:
    """Raise if a group's parameters cannot be optimized or do not suit its bounds."""
    for parameter in group["params"]:
        if is_dtensor(parameter):
            raise ValueError(
                "Solvers need each parameter whole on every rank, but one is a DTensor. "
                "Use DistributedDataParallel in place of FSDP or tensor parallelism, or a first-order optimizer."
            )
        if parameter.layout != torch.strided:
            raise TypeError(f"Parameters must be dense, but one has layout {parameter.layout}. Use to_dense().")
    if "bounds" in group:
        group["bounds"] = checked_bounds(group["bounds"], group["params"])
