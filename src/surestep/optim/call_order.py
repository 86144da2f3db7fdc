"""Reads from a module's source in which order its forward uses its members. Nothing runs."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

from torch import nn

# Reading these does not use a member's values.
_METADATA = {"device", "dtype", "shape", "size", "ndim", "dim", "numel", "training"}


def members_in_use(module: nn.Module) -> list[str]:
    """Return the names of the attributes that forward uses, in order and with repeats. Without a source, none."""
    kind: Any = type(module)
    return list(_members(kind, "forward"))


@functools.lru_cache(maxsize=256)
def _members(kind: Any, method: str, callers: tuple[str, ...] = ()) -> tuple[str, ...]:
    try:
        function = ast.parse(textwrap.dedent(inspect.getsource(getattr(kind, method)))).body[0]
    except (OSError, TypeError, SyntaxError):
        return ()
    if not isinstance(function, ast.FunctionDef) or not function.args.args:
        return ()
    found: list[str] = []
    for statement in function.body:
        for name in _uses(statement, function.args.args[0].arg):
            is_helper = inspect.isfunction(getattr(kind, name, None)) and not hasattr(nn.Module, name)
            if not is_helper:
                found.append(name)
            elif name not in (method, *callers):
                found += _members(kind, name, (*callers, method))
    return tuple(found)


def _uses(node: ast.AST, own: str) -> Iterator[str]:
    children: list[ast.AST] = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Attribute):
        if node.attr in _METADATA or node.attr.endswith(("_features", "_channels", "_dim")):
            return
        if isinstance(node.value, ast.Name) and node.value.id == own:
            yield node.attr
    elif isinstance(node, ast.Call | ast.ListComp | ast.GeneratorExp):
        children = children[1:] + children[:1]  # A layer runs after its arguments are computed.
    for child in children:
        yield from _uses(child, own)
