"""What a checkpoint can hold: values that load without running code, and that are not vastly larger than their file."""

import collections
import functools
import inspect
import io
import pickle
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from surestep._torch.tensors import is_dtensor
from surestep.runtime.text import printable, warn
from surestep.runtime.trees import map_tensors

_CONTAINERS = (dict, list, tuple, set, frozenset)
_DEEPEST = 100
# One container may be held in many places, and a few bytes of those can stand for billions of values.
_REPEATED_VALUES = 10**7
_REPEATED_BYTES = 2**28
_CODE = "<code, which the script supplies>"
REMEDY = (
    "Keep to tensors, numbers, strings, lists and dicts, or allow a type with torch.serialization.add_safe_globals."
)


class _Oversized(Exception):
    pass


class _SizeCounter:
    """Counts each container once, and what it would take to write out all repetitions."""

    def __init__(self) -> None:
        self.sizes: dict[int, int] = {}
        self.distinct = 0
        self.repeated_bytes = 0

    def size(self, value: Any, depth: int = 0) -> int:
        if id(value) in self.sizes:
            return self.sizes[id(value)]
        if depth > _DEEPEST:
            raise _Oversized(f"a container that holds itself, or is nested more than {_DEEPEST} deep")
        size = 1
        if isinstance(value, Tensor):
            self.repeated_bytes += _repeated_bytes(value)
        else:
            items = list(value.values() if isinstance(value, dict) else value)
            self.distinct += len(items)
            size += len(items)
            size += sum(self.size(item, depth + 1) for item in items if isinstance(item, (Tensor, *_CONTAINERS)))
        self.sizes[id(value)] = size
        return size


def _repeated_bytes(tensor: Tensor) -> int:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
        return 0
    return max(0, tensor.nbytes - tensor.untyped_storage().nbytes())


def oversized_in(content: Any) -> str | None:
    """Describe what would take unbounded time or memory to copy, if there is such a thing."""
    counter = _SizeCounter()
    try:
        size = counter.size([content])
    except _Oversized as error:
        return str(error)
    if size > _REPEATED_VALUES + 100 * counter.distinct:
        return "containers that repeat each other millions of times"
    if counter.repeated_bytes > _REPEATED_BYTES:
        return f"expanded tensors that stand for {counter.repeated_bytes / 1e9:,.1f} GB"
    return None


def without_numpy_scalars(value: Any) -> Any:
    """Turn NumPy's scalars, which schedules often produce as values and as keys, into Python's."""
    if type(value) in (dict, collections.Counter):
        items = map_tensors(without_numpy_scalars, list(value.items()), (dict, np.generic, np.ndarray))
        return type(value)(dict(items))
    return value.item() if getattr(value, "ndim", None) == 0 else value


def unsafe_object(error: Exception) -> str:
    found = re.search(r"GLOBAL ([\w.]+)", str(error))
    return found[1] if found else "an object"


def _refusal(content: Any) -> str | None:
    """Try a save and a load, with one tensor of each unusual class and no other."""
    tried: set[type] = {Tensor, nn.Parameter}

    def sample(tensor: Tensor) -> Tensor | None:
        if type(tensor) in tried or is_dtensor(tensor):
            return None
        tried.add(type(tensor))
        return tensor

    file = io.BytesIO()
    try:
        torch.save(without_numpy_scalars({"": map_tensors(sample, content)}), file)
        torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        return unsafe_object(error)
    return None


def _entries(content: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(content, Mapping):
        return content.items()
    return enumerate(content) if isinstance(content, list | tuple) else ()


def unstorable_in(content: Any) -> str | None:
    """Name an object that a checkpoint cannot hold, and its key, if there is one."""
    if (found := oversized_in(content)) is not None or (found := _refusal(content)) is None:
        return found
    path = ""
    while culprit := _first_refused(list(_entries(content))):
        key, content = culprit
        path += f"[{key!r}]"
    found = f"a {type(content).__name__}" if found == "an object" else found
    return printable(f"{found} at {path}" if path else found)


def _first_refused(entries: list[tuple[Any, Any]]) -> tuple[Any, Any] | None:
    """Bisect, since a state dict may have thousands of entries."""
    while len(entries) > 1:
        half = entries[: len(entries) // 2]
        entries = half if _refusal([value for _, value in half]) else entries[len(half) :]
    return entries[0] if entries and _refusal(entries[0][1]) else None


def warn_if_unstorable(owner: str, content: Any) -> None:
    if (found := unstorable_in(content)) is not None:
        warn(f"{owner} holds {found}, which cannot be loaded safely, so `save` will refuse it. {REMEDY}")


def _is_code(value: Any) -> bool:
    return inspect.isroutine(value) or isinstance(value, type | functools.partial)


def without_code(value: Any) -> Any:
    """Replace functions and classes by a mark. Some models put their constructor's arguments into their state dict."""
    if _is_code(value):
        return _CODE
    if type(value) in (dict, collections.OrderedDict):
        return type(value)((key, without_code(item)) for key, item in value.items())
    return type(value)(map(without_code, value)) if type(value) in (list, tuple) else value


def with_code(saved: Any, current: Any) -> Any:
    """Undo `without_code`, with the functions and classes that `current` has in the same places."""
    if isinstance(saved, str) and saved == _CODE:
        return current
    if type(saved) in (dict, collections.OrderedDict) and isinstance(current, Mapping):
        return type(saved)((key, with_code(item, current.get(key))) for key, item in saved.items())
    if type(saved) in (list, tuple) and isinstance(current, list | tuple) and len(saved) == len(current):
        return type(saved)(map(with_code, saved, current))
    return saved
