"""Tells when any of some modules runs with gradients or in training mode. Its hooks are gone while the step runs."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from surestep._torch.modules import is_transformed, pre_hook_tables, run_while_compiling

_keys = itertools.count(-1, -1)
_traced: set[int] = set()


@run_while_compiling
def _note_traced(key: int) -> bool:
    _traced.add(key)
    return True


def _remove(key: int, tables: list[Any]) -> None:
    for table in tables:
        table.pop(key, None)
    tables.clear()


class ForwardPreHook:
    def __init__(self, on_forward: Callable[[nn.Module], None]) -> None:
        self._key = key = next(_keys)
        self._tables: list[Any] = []
        listener = weakref.WeakMethod(on_forward)  # The model must not keep it alive.

        def hook(module: nn.Module, _: Any) -> None:
            if torch.compiler.is_compiling():  # A call from here would break the graph.
                if torch.is_grad_enabled():
                    _note_traced(key)
            elif is_transformed():
                _traced.add(key)
            elif (torch.is_grad_enabled() or (module.training and not torch.is_inference_mode_enabled())) and (
                call := listener()
            ) is not None:
                call(module)

        self._hook = hook
        weakref.finalize(self, _remove, self._key, self._tables)

    @property
    def is_reliable(self) -> bool:
        """False once a module ran where the hook cannot act, so that the first call may come too late."""
        return self._key not in _traced

    def set(self, modules: Sequence[nn.Module]) -> None:
        self.clear()
        self._tables += pre_hook_tables(modules)
        for table in self._tables:
            table[self._key] = self._hook
            if len(table) > 1:  # Another hook may write to a buffer, as spectral norm's does.
                table.move_to_end(self._key, last=False)

    def clear(self) -> None:
        _remove(self._key, self._tables)
