"""Copies of modules that share, replace or leave out the original's tensors."""

import copy
from collections.abc import Callable
from typing import TypeVar

from torch import Tensor, nn

from surestep._torch.features import Feature

_feature = Feature("split_model")

_Module = TypeVar("_Module", bound=nn.Module)
_TABLES = [name for name, value in vars(nn.Module()).items() if isinstance(value, dict | set)]


def shallow_copy(module: _Module) -> _Module:
    """Return a module with the same children, tensors and hooks, in tables of its own."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), **{name: copy.copy(vars(module)[name]) for name in _TABLES})
    vars(twin).pop("_compiled_call_impl", None)  # It would run the original.
    return twin


@_feature
def tree_copy(module: _Module, replace: Callable[[Tensor], Tensor | None] = lambda tensor: tensor) -> _Module:
    """Copy a module and all below it, with `replace(tensor)` for each parameter and buffer."""
    twin = shallow_copy(module)
    for table in (twin._parameters, twin._buffers):
        table.update({name: replace(held) for name, held in table.items() if held is not None})  # type: ignore[misc]
    twin._modules.update({name: tree_copy(child, replace) for name, child in children_of(module).items()})
    return twin


@_feature
def children_of(module: nn.Module) -> dict[str, nn.Module]:
    """Unlike `named_children`, this lists a child under each of its names."""
    return {name: child for name, child in module._modules.items() if child is not None}


@_feature
def own_tensors(module: nn.Module) -> list[tuple[str, Tensor, bool]]:
    """Return the name of each of a module's own parameters and buffers, the tensor, and whether it is saved."""
    held = [*module._parameters.items(), *module._buffers.items()]
    unsaved = module._non_persistent_buffers_set
    return [(name, tensor, name not in unsaved) for name, tensor in held if tensor is not None]


@_feature
def put_tensor(module: nn.Module, name: str, tensor: Tensor) -> None:
    """Put any tensor in the place of a parameter or buffer."""
    (module._parameters if name in module._parameters else module._buffers)[name] = tensor  # type: ignore[assignment]


def share_contents(module: nn.Module, source: nn.Module) -> None:
    """Make the children and tensors of `source` those of `module` too, now and later."""
    for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(module)[table] = vars(source)[table]
