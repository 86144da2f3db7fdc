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
    found = list(roots)
    seen = set(roots)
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
def parameter_table(module: nn.Module) -> dict[str, Any]:
    """Return a module's own live table of parameters."""
    return module._parameters


@_feature
def pre_hook_tables(modules: Sequence[nn.Module]) -> list[Any]:
    """Return each module's live table of forward pre-hooks. Writing to them is 20 times faster than registering."""
    return _shielded([module._forward_pre_hooks for module in modules])


@_feature
def load_hook_tables(modules: Sequence[nn.Module]) -> list[Any]:
    """Return each module's live table of hooks that run after `load_state_dict`."""
    return _shielded([module._load_state_dict_post_hooks for module in modules])


def _shielded(tables: list[Any]) -> list[Any]:
    for table in tables:
        if not vars(table):
            table.__reduce_ex__ = functools.partial(_without_passing_hooks, weakref.ref(table))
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


@Feature("loading checkpoints", calls_hooks=True)
def load_state(root: nn.Module, state: Any) -> None:
    """Like a strict `load_state_dict`, which searches all keys once for each child, in linear time."""
    if type(root).load_state_dict is not nn.Module.load_state_dict or "load_state_dict" in vars(root):
        root.load_state_dict(state)
        return
    faults, errors, versions = torch.nn.modules.module._IncompatibleKeys([], []), [], getattr(state, "_metadata", {})  # type: ignore[var-annotated]
    _load_subtree(root, state.copy(), "", versions, faults, errors)
    errors += [f"Unexpected key: {key}." for key in faults.unexpected_keys]
    if errors := errors + [f"Missing key: {key}." for key in faults.missing_keys]:
        raise RuntimeError(" ".join(errors))


def _load_subtree(module: nn.Module, state: Any, prefix: str, versions: Any, faults: Any, errors: list[str]) -> None:
    module._load_from_state_dict(state, prefix, versions.get(prefix[:-1], {}), True, *faults, errors)  # type: ignore[call-arg]
    by_child = collections.defaultdict[str, dict[str, Any]](dict)
    for key, value in state.items():  # Only now, since a module may rename its children's keys.
        if key.startswith(prefix):
            by_child[key[len(prefix) :].partition(".")[0]][key] = value
    for name, child in module._modules.items():
        if child is not None:
            _load_subtree(child, by_child[name], f"{prefix}{name}.", versions, faults, errors)
    for hook in module._load_state_dict_post_hooks.values():
        hook(module, faults)
