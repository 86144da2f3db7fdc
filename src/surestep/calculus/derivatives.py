"""`derivatives`: calls the function once, and differentiates its graph in the cheaper of two ways."""

import contextlib
import math
import numbers
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

from surestep.calculus import forward, nested, soundness
from surestep.calculus.costs import is_forward_cheaper
from surestep.calculus.graph import edge_of, path_to
from surestep.calculus.jets import LAPLACIAN, Key
from surestep.runtime.eager import eager

_HIGHEST_ORDER = 4
_tracing_threads: set[int] = set()


def derivatives(
    function: Callable[[Tensor], Tensor], x: Tensor, *orders: Sequence[int] | Literal["laplacian"]
) -> tuple[Tensor, ...]:
    """Return derivatives of `function(x)` by the columns of `x`, from one call of the function.

    Args:
        function: Row i of its result may depend on row i of `x` alone.
        x: The points, of shape (N, d).
        *orders: For each result, a tuple of up to four columns to differentiate by. `()` gives the value itself, and
            "laplacian" the sum of the second derivatives by each column.

    Returns:
        A tensor for each order, with the shape of `function(x)`. It can be differentiated by the weights.

    Example:
        >>> import torch
        >>> x = torch.tensor([[2.0, 5.0]])
        >>> derivatives(lambda x: x[:, 0] ** 3 * x[:, 1], x, (), (0, 1), "laplacian")[1].item()
        12.0
    """
    _check_points(function, x)
    if not orders:
        raise TypeError('derivatives needs at least one order after x, such as (0,), (0, 0) or "laplacian".')
    keys = tuple(_key(order, x.shape[1]) for order in orders)
    if torch.compiler.is_dynamo_compiling() and _is_in_one_graph():
        return _evaluate(function, x, keys, is_traced=True)
    return _evaluate_eagerly(function, x, keys)


def _check_points(function: Any, x: Any) -> None:
    if not callable(function):
        raise TypeError(f"derivatives takes the function first, but got a {type(function).__name__}.")
    if not isinstance(x, Tensor) or not x.is_floating_point():
        kind = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"x must be a tensor of real floating-point numbers, not {kind}.")
    if x.dim() != 2 or not x.shape[1]:
        raise ValueError(
            f"x must have a row for each point and a column for each coordinate, but its shape is {tuple(x.shape)}. "
            "Use x[:, None] for one coordinate, and torch.stack([x, t], 1) for several."
        )


def _key(order: Any, columns: int) -> Key:
    if isinstance(order, str):
        if order != "laplacian":
            raise ValueError(f'The only order with a name is "laplacian", not {order!r}. Others are tuples of columns.')
        return LAPLACIAN
    if not isinstance(order, tuple | list) or not all(_is_index(column) for column in order):
        raise TypeError(
            f'An order is a tuple of column numbers, such as (0,) or (0, 1), or "laplacian", not {order!r}.'
        )
    if len(order) > _HIGHEST_ORDER:
        raise ValueError(
            f"derivatives goes up to the fourth order, but {order!r} has {len(order)} columns. For more, differentiate "
            "a function that itself calls derivatives."
        )
    if not all(-columns <= column < columns for column in order):
        raise ValueError(f"The order {order!r} names a column that x lacks. Its columns are 0 to {columns - 1}.")
    return tuple(sorted(int(column % columns) for column in order))


def _is_index(column: Any) -> bool:
    return isinstance(column, numbers.Integral) and not isinstance(column, bool)


@eager
def _evaluate_eagerly(function: Callable[[Tensor], Tensor], x: Tensor, keys: Sequence[Key]) -> tuple[Tensor, ...]:
    if not torch.is_inference_mode_enabled() and not x.is_inference():
        return _evaluate(function, x, keys, is_traced=False)
    needs_graph = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(needs_graph):
        return _evaluate(function, x.clone(), keys, is_traced=False)


def _evaluate(
    function: Callable[[Tensor], Tensor], x: Tensor, keys: Sequence[Key], *, is_traced: bool
) -> tuple[Tensor, ...]:
    needs_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        if x.requires_grad and needs_graph:
            # A node of our own tells the argument from other uses of x, and a copy keeps writes away from that node.
            points = x.view_as(x)
            y = function(points.clone())
        else:
            points = x.detach().requires_grad_()
            y = function(points)
        _check_result(y, x)
        results = from_graph(y, points, keys, needs_graph, is_traced)
    return tuple(result if needs_graph else result.detach() for result in results)


def _check_result(y: Any, x: Tensor) -> None:
    if not isinstance(y, Tensor) or not (y.is_floating_point() or y.is_complex()):
        kind = y.dtype if isinstance(y, Tensor) else type(y).__name__
        raise TypeError(
            f"The function must return one tensor of real or complex numbers, not {kind}. Stack several outputs as "
            "its columns."
        )
    if y.shape[:1] != x.shape[:1] and not (x.shape[0] == 1 and y.dim() == 0):  # `squeeze()` loses a single row.
        raise ValueError(
            f"The function got {x.shape[0]} rows, but returned the shape {tuple(y.shape)}. It must return a row for "
            "each, with no sum or mean over the rows."
        )


@wrap_torch_function(lambda y, x, *_: (y, x))  # The checks follow tensors by a mode, which cannot see into nodes.
def from_graph(y: Tensor, x: Tensor, keys: Sequence[Key], needs_graph: bool, is_traced: bool) -> list[Tensor]:
    """Return y's derivatives. A compiled step traces the operations that this runs, and not its code."""
    wanted = tuple(sorted(set(keys) - {()}))
    with torch.autocast(x.device.type, enabled=False):
        found = _differentiate(y, x, wanted, needs_graph, is_traced) if wanted else {}
    return [_shaped(found.get(key), y) if key else y for key in keys]


def _differentiate(
    y: Tensor, x: Tensor, wanted: tuple[Key, ...], needs_graph: bool, is_traced: bool
) -> dict[Key, Tensor]:
    """A trace has no values to check. A compiled step also runs its first batch eagerly."""
    path = path_to(y, [edge_of(x)[0]])
    if not path and y is not x:
        if not is_traced:
            soundness.require_constant(y)
        return {}
    if not is_traced:
        soundness.require_repeatable_backward(path)
        soundness.require_row_wise(y, x, path)
        soundness.require_differentiable(y, x, path, max(map(len, wanted)) + needs_graph)
    is_forward = is_forward_cheaper(wanted, int(x.shape[1]), int(math.prod(y.shape[1:])), is_traced)
    return (forward if is_forward and forward.has_rules(path) else nested).differentiate(y, x, path, wanted)


def _shaped(derivative: Tensor | None, y: Tensor) -> Tensor:
    if derivative is None:  # These zeros stay in the graph, so that a loss of them alone has a backward pass.
        return torch.where(y.new_ones((), dtype=torch.bool), 0, y)
    return derivative.to(y.dtype).expand_as(y).contiguous()


def _is_in_one_graph() -> bool:
    return bool(_tracing_threads) and threading.get_ident() in _tracing_threads


@contextlib.contextmanager
def in_one_graph() -> Iterator[None]:
    """Around a trace without graph breaks. In any other, `derivatives` runs eagerly, as a break would hide a path."""
    torch.compiler.allow_in_graph(from_graph)
    torch.compiler.assume_constant_result(_is_in_one_graph)
    _tracing_threads.add(threading.get_ident())
    try:
        yield
    finally:
        _tracing_threads.discard(threading.get_ident())
