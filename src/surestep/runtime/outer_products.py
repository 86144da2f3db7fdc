"""Finds a table of all pairs of rows that broadcasting has made by accident, and that a loss only averages."""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surestep._torch import nodes
from surestep.runtime.findings import TrainingWarning
from surestep.runtime.text import warn
from surestep.runtime.trees import tensors_in

_NODES = 200
_VIEWS = {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Alias", "Clone", "ToCopy", "Cat", "Stack", "_DDPSink"}
_VIEWS |= {"Slice"}  # A PDE's residual is often cut to the interior points.
_AVERAGES = {"Mean", "Sum", "Nanmean", "Nansum", "LinalgVectorNorm", "Norm"}
_LOSSES = {"MseLoss", "SmoothL1Loss", "HuberLoss", "SoftMarginLoss"}
_OF_A_PLAIN_ERROR = {"Pow", "Abs", "Sub", "Rsub", *_VIEWS, *_AVERAGES, *_LOSSES}
_NEW_AXES = ("Unsqueeze", "Permute", "T", "Transpose")
_SELECTIONS = ("MaskedFill", "Where")

# How a table came about: from shapes (N,) and (N, 1); with an axis that was added for it; or from a vector and itself.
ACCIDENT, NEW_AXIS, PAIRS = range(3)
TABLE = "surestep.table"  # The key of an autograd node's `metadata` under which a trace leaves one.


class Table(NamedTuple):
    origin: int
    column: tuple[int, ...]  # The shape (N, 1, ...) that met one without the 1.
    place: str | None = None


@functools.cache
def _is_elementwise(kind: str) -> bool:
    operator = getattr(torch.ops.aten, re.sub(r"(?<=.)([A-Z])", r"_\1", kind).lower(), None)
    overloads = [] if operator is None else [getattr(operator, name) for name in operator.overloads()]
    is_tagged = any(torch.Tag.pointwise in overload.tags for overload in overloads)
    return kind in ("Expand", "LogSigmoid") or (is_tagged and kind not in _SELECTIONS)


def is_square(shape: Sequence[int]) -> bool:
    return len(shape) == 2 and shape[0] == shape[1] > 1


def _source(node: Any) -> Any:
    while nodes.kind_of(node) in (*_NEW_AXES, "View", "Squeeze", "Select", "Slice"):
        node = node.next_functions[0][0]
    return node


def _table_made_by(node: Any, rows: int) -> Table | None:
    """Judge by the graph alone, which knows the shapes of only those operands that a gradient needs."""
    inputs = [(up, tuple(shape)) for up, shape in nodes.inputs_of(node) if up is not None]
    vectors = [(up, shape) for up, shape in inputs if shape in ((rows,), (rows, 1), (1, rows))]
    if not vectors or len(vectors) < len(inputs) or any(hasattr(_source(up), "variable") for up, _ in vectors):
        return None  # A matrix that meets its own statistics, a bias or a gain.
    shapes = {shape for _, shape in vectors}
    if len(vectors) > 1:
        if _source(vectors[0][0]) is _source(vectors[1][0]) or (1, rows) in shapes:
            return Table(PAIRS, (rows, 1))
    elif nodes.kind_of(node) in ("Mul", "Div"):
        if shapes | {tuple(nodes.data_shape(node) or ())} != {(rows,), (rows, 1)}:
            return None
    elif nodes.kind_of(node) not in ("Sub", "Rsub", "Expand"):
        return None
    return Table(NEW_AXIS if any(nodes.kind_of(up) in _NEW_AXES for up, _ in vectors) else ACCIDENT, (rows, 1))


def _weights_pairs(node: Any) -> bool:
    has_data = nodes.kind_of(node) == "Mul" and any(up is None for up, _ in node.next_functions)
    return has_data and is_square(nodes.data_shape(node) or ())


def accidental_table(loss: Tensor, *, is_traced: bool = False) -> Table | None:
    """`loss` may also be residuals."""
    # A node, its result's shape, and whether all that follows it is a plain error, or just an average.
    found: list[tuple[Any, Sequence[int], bool, bool]] = [(loss.grad_fn, loss.shape, True, not loss.dim())]
    visited = {loss.grad_fn}
    under_a_mean = set()
    accidents = []
    for node, shape, is_plain, is_averaged in itertools.islice(found, _NODES):
        if node is None:
            continue
        kind = nodes.kind_of(node)
        if kind == "Mm" and is_square(shape):  # All pairs' products, as in a table of distances.
            return None
        if nodes.takes_data(node):
            continue
        is_scalar = all(size == 1 for size in shape)
        is_elementwise = _is_elementwise(kind)
        table = node.metadata.get(TABLE) if is_traced else None
        if not is_traced and is_elementwise and is_square(shape):
            table = _table_made_by(node, shape[0])
        if table is not None:
            if table.origin == PAIRS:  # This loss is about pairs.
                return None
            is_harmless = kind in ("Add", "Sub") and node in under_a_mean  # The mean of a sum is the sum of means.
            if (table.origin == ACCIDENT or is_plain) and not is_harmless:
                accidents.append(table)
            continue
        averages = (kind in _AVERAGES and (is_scalar or is_averaged)) or kind in _LOSSES
        if not (averages or kind in _VIEWS or is_elementwise) or (is_square(shape) and _weights_pairs(node)):
            continue
        is_plain = is_plain and (is_scalar or kind in _OF_A_PLAIN_ERROR)
        is_averaged = is_scalar or (is_averaged and not is_elementwise)
        for up, of in nodes.inputs_of(node):
            if up is not None and up not in visited:
                visited.add(up)
                if kind == "Mean" and is_scalar:
                    under_a_mean.add(up)
                found.append((up, of, is_plain, is_averaged))
    return accidents[0] if accidents else None


def message_for(table: Table, where: str) -> str:
    rows, _, *rest = table.column
    return (
        f"The loss ({table.place or where}) combines each of {rows} rows with every other, since shapes {table.column} "
        f"and {(rows, *rest)} broadcast to a square that is then only averaged. The model will learn a mean over the "
        "rows. Give both one shape, as with squeeze(1)."
    )


def warn_of_accidental_table(residuals: Any, where: str) -> None:
    """For a solver that is used without a step."""
    if table := next(filter(None, map(accidental_table, tensors_in(residuals))), None):
        warn(TrainingWarning(f"broadcast: {message_for(table, where)}"))
