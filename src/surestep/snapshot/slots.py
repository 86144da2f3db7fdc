"""The places in a module, besides its buffers, where forward may keep a tensor: parameters and plain attributes."""

import collections
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from surestep._torch.modules import parameter_table

# A slot goes by its module and name, since forward may put another tensor there.
Slot = tuple[nn.Module, str]

MUTABLE = (list, dict, collections.deque)
_CONTAINERS = (tuple, *MUTABLE)
_MOST_ENTRIES = 64  # A longer container holds data or a history.
_DEEPEST = 3
_TORCHS_OWN = frozenset(vars(nn.Module()))


class Tracked(NamedTuple):
    """What a snapshot covers besides the buffers: slots whose tensors it copies, and those that it only points to."""

    copied: Collection[Slot] = ()
    assigned: Collection[Slot] = ()


def is_parameter(slot: Slot) -> bool:
    module, name = slot
    return name in parameter_table(module)


def has_own_attributes(module: nn.Module) -> bool:
    return _keeps_model_state(type(module))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _keeps_model_state(kind: type) -> bool:
    """DDP's attributes are its bookkeeping, and a metric's are results that the user is collecting."""
    is_metric = any(base.__module__.startswith("torchmetrics.") for base in kind.__mro__)
    return not (is_metric or issubclass(kind, DistributedDataParallel))


def tensors_held(value: Any, depth: int = 0) -> Iterator[Tensor]:
    """Yield an attribute's tensors. Parameters have slots of their own, and what `vmap` or `jvp` left has no memory."""
    if isinstance(value, Tensor):
        if not isinstance(value, nn.Parameter) and torch.func.debug_unwrap(value) is value:
            yield value
    elif is_small_container(value) and depth < _DEEPEST:
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_held(item, depth + 1)


def is_small_container(value: Any) -> bool:
    """A subclass may refuse `len`, as e3nn's `Irrep` does, so its base is asked."""
    if not isinstance(value, _CONTAINERS):
        return False
    base: Any = next(kind for kind in _CONTAINERS if isinstance(value, kind))
    return base.__len__(value) <= _MOST_ENTRIES


def tensors_at(slot: Slot) -> list[Tensor]:
    module, name = slot
    param = parameter_table(module)[name] if is_parameter(slot) else None
    return list(tensors_held(vars(module).get(name))) if param is None else [param]


def all_slots(modules: Sequence[nn.Module]) -> Iterator[Slot]:
    """Yield the slots that hold a tensor, or are waiting for one."""
    for module in filter(has_own_attributes, modules):
        for name, _ in parameter_table(module).items():  # A scripted module's table is no dict.
            yield module, name
        for name, value in vars(module).items():
            if name not in _TORCHS_OWN and (value is None or isinstance(value, Tensor) or is_small_container(value)):
                yield module, name
