"""Walks through nested tuples, lists, mappings and dataclasses, and through graphs."""

import copy
import dataclasses
from collections import OrderedDict, UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

# Built-in types first: testing for an abstract one is slow.
_SEQUENCES = (tuple, list)
_MAPPINGS = (dict, Mapping)
_NO_CONTAINERS = frozenset({Tensor, int, float, str, type(None)})


def tensors_in(value: Any, kinds: Any = Tensor) -> Iterator[Any]:
    """Yield the tensors, or other `kinds` of value, in nested containers."""
    if isinstance(value, kinds):
        yield value
    elif isinstance(value, _SEQUENCES):
        for item in value:
            if isinstance(item, kinds):  # Most items are, and a generator for each is slow.
                yield item
            elif type(item) not in _NO_CONTAINERS:
                yield from tensors_in(item, kinds)
    elif isinstance(value, _MAPPINGS):
        for item in value.values():
            yield from tensors_in(item, kinds)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)], kinds)


def map_tensors(function: Callable[[Any], Any], value: Any, kinds: Any = Tensor) -> Any:
    """Rebuild nested containers around mapped tensors, keeping the containers' types."""
    if isinstance(value, kinds):
        return function(value)
    if type(value) not in (tuple, dict) and next(tensors_in(value, kinds), None) is None:
        return value
    if isinstance(value, _SEQUENCES):
        mapped = [map_tensors(function, item, kinds) for item in value]
        return value._make(mapped) if hasattr(value, "_make") else type(value)(mapped)
    if isinstance(value, _MAPPINGS):
        items = {key: map_tensors(function, item, kinds) for key, item in value.items()}
        # A shallow copy of another mapping could share its contents.
        if type(value) is dict or not isinstance(value, dict | UserDict):
            return items
        result = copy.copy(value)
        for key, item in items.items():
            result[key] = item
        return result
    result = copy.copy(value)
    for field in dataclasses.fields(value):
        object.__setattr__(result, field.name, map_tensors(function, getattr(value, field.name), kinds))
    return result


def copied(value: Any) -> Any:
    """Copy tensors, arrays and built-in containers. Other objects are shared, since they may hold a whole model."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = copied(item)
        return result
    if type(value) in _SEQUENCES:
        return type(value)(map(copied, value))
    return value.copy() if isinstance(value, np.ndarray | set) else value


def with_new_containers(value: Any) -> Any:
    """Return the same values in new containers. Those of unknown types stay: nothing says how to copy them."""
    if isinstance(value, Tensor):
        return value
    if type(value) is dict:
        return {key: with_new_containers(item) for key, item in value.items()}
    if type(value) in _SEQUENCES:
        return type(value)(map(with_new_containers, value))
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, (type, *_MAPPINGS))
    return copy.copy(value) if is_record or isinstance(value, UserDict) or type(value) is OrderedDict else value


def items_of(value: Any) -> list[tuple[str, Any]] | None:
    """Return a container's items, each with the way to it, such as "[0]" or ".x"; or None if it is no container."""
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    if isinstance(value, _SEQUENCES):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(f".{field.name}", getattr(value, field.name)) for field in dataclasses.fields(value)]
    return None


def leaves_of(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield all that nested containers hold, each with the way to it, such as "['inputs'][0]"."""
    if (items := items_of(value)) is None:
        yield path, value
    for key, item in items or ():
        yield from leaves_of(item, path + key)


def reachable(roots: Iterable[Any], neighbours: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    """Yield the roots and all that they lead to, nearest first and each object once."""
    waiting = list(roots)
    seen = set()
    for each in waiting:
        if id(each) not in seen:
            seen.add(id(each))
            yield each
            waiting += neighbours(each)
