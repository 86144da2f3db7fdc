"""Modules' plain attributes, as far as they hold tensors or describe them."""

import functools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from surestep.kernels import layout, reference
from surestep.snapshot.slots import MUTABLE, Slot, has_own_attributes, is_small_container, tensors_held

_ABSENT = object()


def is_alike(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None or first.is_nested or second.is_nested:
        return first is second
    return (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)


def _is_finite(value: Any) -> bool:
    readable = (tensor for tensor in tensors_held(value) if not (tensor.is_meta or tensor.is_nested))
    return not any(map(layout.holds_more_than_a_mask, readable))


def _holds_other_state(before: Any, now: Any) -> bool:
    """An activation whose shape follows the batch, such as an attention map, is kept only to be looked at."""
    if list(map(id, tensors_held(before))) == list(map(id, tensors_held(now))):
        return False
    return not (
        isinstance(before, Tensor) and isinstance(now, Tensor) and not now.is_leaf and not is_alike(before, now)
    )


def _contents(container: Any) -> Any:
    return dict(container.items()) if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    add = container.update if isinstance(container, dict) else container.extend
    add(contents)


def _can_select(before: Any, now: Any) -> bool:
    if before is now:
        return True
    if type(before) is not type(now):
        return False
    if type(now) is dict:
        return before.keys() == now.keys() and all(_can_select(before[key], now[key]) for key in now)
    if type(now) in (tuple, list):
        return len(before) == len(now) and all(map(_can_select, before, now))
    if type(now) is not Tensor or not is_alike(before, now):
        return False
    holds_a_gradient = now.retains_grad or (now.is_leaf and now.requires_grad)  # It must stay the same object.
    return not holds_a_gradient and all(layout.is_plain(each) and not each.is_inference() for each in (before, now))


def _selected(skipped: Tensor, before: Any, now: Any) -> Any:
    if before is now:
        return now
    if type(now) is dict:
        return {key: _selected(skipped, before[key], value) for key, value in now.items()}
    if type(now) in (tuple, list):
        return type(now)(map(functools.partial(_selected, skipped), before, now))
    return torch.where(reference.moved(skipped, now.device, torch.bool), before.detach(), now)


class Attributes:
    """A module's attributes go back together with a tensor of its own, as a cache's length does. A counter alone stays.

    The lists and dicts in `assigned` have their entries noted too.
    """

    def __init__(self, modules: Iterable[nn.Module], assigned: Collection[Slot]) -> None:
        self._before = {module: vars(module).copy() for module in modules}
        self._containers: dict[int, tuple[Any, Any]] = {}
        for module, name in assigned:
            if module not in self._before:
                self._before[module] = vars(module).copy()
            if isinstance(value := vars(module).get(name), MUTABLE) and is_small_container(value):
                self._containers[id(value)] = value, _contents(value)

    def retake(self, modules: Iterable[nn.Module]) -> None:
        self._before |= {module: vars(module).copy() for module in modules}

    def changes(self) -> Iterator[tuple[nn.Module, list[str]]]:
        """Yield the modules whose attributes were assigned, and the names. The mode is the user's."""
        for module, before in self._before.items():
            now = vars(module)
            if len(before) == len(now) and all(map(operator.is_, before.values(), now.values())):
                continue
            names = (before.keys() | now.keys()) - {"training"}
            changed = [name for name in names if before.get(name, _ABSENT) is not now.get(name, _ABSENT)]
            if changed and has_own_attributes(module):
                yield module, changed

    def _with_tensors(self, module: nn.Module, names: list[str]) -> list[str]:
        return [name for name in names if _holds_other_state(self._before[module].get(name), vars(module).get(name))]

    def holds_other_tensors(self, module: nn.Module, names: list[str]) -> bool:
        """A new attribute that is finite does not count: it may be an output, which the loop goes on to read."""
        before = self._before[module]
        return any(name in before or not _is_finite(vars(module)[name]) for name in self._with_tensors(module, names))

    def _changed_containers(self) -> list[tuple[Any, Any]]:
        """One that has grown collects results, which the user wants to keep."""
        return [
            (now, old)
            for now, old in self._containers.values()
            if len(now) == len(old) and _holds_other_state(old, now)
        ]

    def restore(self, goes_back: Callable[[nn.Module, list[str]], bool], *, with_containers: bool) -> None:
        """`goes_back` chooses among the `changes`."""
        for module, names in [change for change in self.changes() if goes_back(*change)]:
            before = self._before[module]
            for name in names:
                if name not in before:
                    del vars(module)[name]
                    continue
                vars(module)[name] = before[name]
                if id(before[name]) in self._containers:  # Forward may have emptied it before it took another.
                    _refill(*self._containers[id(before[name])])
        for container, contents in self._changed_containers() if with_containers else ():
            _refill(container, contents)

    def needs_the_host(self, may_go_back: Callable[[nn.Module, list[str]], bool]) -> bool:
        """Whether anything changed that no select on the device can undo."""
        for module, names in self.changes():
            tensors = self._with_tensors(module, names)
            others = [name for name in names if name not in tensors and not isinstance(vars(module).get(name), Tensor)]
            if others and (tensors or may_go_back(module, others)):
                return True
            if not all(_can_select(self._before[module].get(name), vars(module).get(name)) for name in tensors):
                return True
        return not all(_can_select(old, _contents(now)) for now, old in self._changed_containers())

    @torch.enable_grad()
    def restore_if(self, skipped: Tensor) -> None:
        for module, names in list(self.changes()):
            for name in self._with_tensors(module, names):
                vars(module)[name] = _selected(skipped, self._before[module][name], vars(module)[name])
        for container, old in self._changed_containers():
            _refill(container, _selected(skipped, old, _contents(container)))
