"""Modules' plain attributes, as far as they hold tensors or describe them."""

import copy
import itertools
import operator
from collections.abc import Collection, Iterable, Iterator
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


def _hold_the_same(first: Any, second: Any) -> bool:
    return list(map(id, tensors_held(first))) == list(map(id, tensors_held(second)))


def _is_finite(value: Any) -> bool:
    readable = (tensor for tensor in tensors_held(value) if not (tensor.is_meta or tensor.is_nested))
    return not any(map(layout.holds_more_than_a_mask, readable))


def _can_select(before: Any, now: Any) -> bool:
    """An input that requires gradients must stay the same object."""
    if not (type(before) is Tensor and type(now) is Tensor and is_alike(before, now)):
        return False
    is_plain = all(layout.is_plain(tensor) and not tensor.is_inference() for tensor in (before, now))
    return is_plain and not (now.is_leaf and now.requires_grad)


class Attributes:
    """A cache is a tensor and the attributes that describe it, so they go back together. A counter alone stays.

    The lists and dicts in `assigned` have their entries noted too. With `everything`, counters and modes go back too.
    """

    def __init__(self, modules: Iterable[nn.Module], assigned: Collection[Slot], *, everything: bool) -> None:
        self._before = {module: vars(module).copy() for module in modules}
        self._modes = {module: module.training for module in self._before} if everything else {}
        self._contents: list[tuple[Any, Any]] = []
        for module, name in assigned:
            if module not in self._before:
                self._before[module] = vars(module).copy()
            if isinstance(value := vars(module).get(name), MUTABLE) and is_small_container(value):
                self._contents.append((value, copy.copy(value)))

    def retake(self, modules: Iterable[nn.Module]) -> None:
        self._before |= {module: vars(module).copy() for module in modules}

    def changed(self, module: nn.Module) -> list[str]:
        """Return the names of the attributes that were assigned. The mode is the user's."""
        before = self._before.get(module)
        now = vars(module)
        if before is None or (len(before) == len(now) and all(map(operator.is_, before.values(), now.values()))):
            return []
        names = before.keys() | now.keys()
        return [name for name in names - {"training"} if before.get(name, _ABSENT) is not now.get(name, _ABSENT)]

    def _with_other_tensors(self) -> Iterator[tuple[nn.Module, list[str]]]:
        for module in filter(has_own_attributes, self._before):
            before = self._before[module]
            now = vars(module)
            if names := [name for name in self.changed(module) if not _hold_the_same(before.get(name), now.get(name))]:
                yield module, names

    def _changed_containers(self) -> Iterator[tuple[Any, Any]]:
        """One that has grown collects results, which the user wants to keep."""
        return ((now, old) for now, old in self._contents if len(now) == len(old) and not _hold_the_same(now, old))

    def restore(self, with_other_buffers: Collection[nn.Module]) -> None:
        # A new attribute may be an output, which the loop goes on to read.
        with_other_tensors = [
            module
            for module, names in self._with_other_tensors()
            if any(name in self._before[module] or not _is_finite(vars(module)[name]) for name in names)
        ]
        for module in self._before.keys() & {*self._modes, *with_other_tensors, *with_other_buffers}:
            before = self._before[module]
            mode = self._modes.get(module, module.training)
            for name in vars(module).keys() - before.keys():
                del vars(module)[name]
            vars(module).update(before)
            if module.training != mode:
                module.training = mode
        for container, old in list(self._changed_containers()):
            container.clear()
            refill = container.update if isinstance(container, dict) else container.extend
            refill(old)

    def needs_the_host(self) -> bool:
        """Whether anything changed that no select on the device can undo."""
        for module, names in self._with_other_tensors():
            selectable = all(_can_select(self._before[module].get(name), vars(module).get(name)) for name in names)
            if not selectable or len(self.changed(module)) > len(names):
                return True
        return any(itertools.islice(self._changed_containers(), 1))

    @torch.enable_grad()
    def restore_if(self, skipped: Tensor) -> None:
        for module, names in list(self._with_other_tensors()):
            for name in names:
                now = vars(module)[name]
                flag = reference.moved(skipped, now.device, torch.bool)
                vars(module)[name] = torch.where(flag, self._before[module][name].detach(), now)
