"""Modules' own tables, which are faster to read than their iterators."""

import collections
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from surestep._torch.features import Feature

_feature = Feature("Guard and the steps")

_Function = TypeVar("_Function")

# Where `torch.compile` and activation checkpointing keep the module that they wrap.
WRAPPER_ATTRIBUTES = ("_orig_mod", "_checkpoint_wrapped_module")


@_feature
def all_modules(roots: Sequence[nn.Module]) -> list[nn.Module]:
    """Like `modules()`, in another order and several times faster."""
    found, seen = list(roots), set(roots)
    for module in found:
        for child in module._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                found.append(child)
    return found


@_feature
def own_parameters(modules: Sequence[nn.Module]) -> list[Tensor]:
    return [param for module in modules for param in module._parameters.values() if param is not None]


@_feature
def buffer_tables(modules: Sequence[nn.Module]) -> dict[int, dict[str, Tensor | None]]:
    """Return each module's own live table of buffers, by the module's id."""
    return {id(module): module._buffers for module in modules}


@_feature
def pre_hook_tables(modules: Sequence[nn.Module]) -> list[Any]:
    """Return each module's live table of forward pre-hooks. Writing to them is 20 times faster than registering."""
    tables = [module._forward_pre_hooks for module in modules]
    for table in tables:
        if not vars(table):
            table.__reduce_ex__ = functools.partial(_without_passing_hooks, weakref.ref(table))  # type: ignore[method-assign]
    return tables


def _without_passing_hooks(table: Callable[[], Any], _: int) -> tuple[Any, ...]:
    """Keep hooks under negative keys, which torch never uses, out of copies and pickles of the model."""
    kept = [(key, hook) for key, hook in table().items() if not (isinstance(key, int) and key < 0)]
    return collections.OrderedDict, (), None, None, iter(kept)


@_feature
def is_transformed() -> bool:
    """Whether `vmap`, `grad` or a trace is running, under which new tensors are no ordinary ones."""
    return torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()


def run_while_compiling(function: _Function) -> _Function:
    """Like `torch.compiler.assume_constant_result`, which would import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_feature
def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or getattr(module, "_compiled_call_impl", None) is not None
