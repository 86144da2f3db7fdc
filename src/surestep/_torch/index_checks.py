"""An Inductor pass that makes a bad index an error, as it is in eager execution.

Inductor's own check throws inside an OpenMP region, which aborts the process, and it wraps every negative index.
"""

import operator
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._inductor.custom_graph_pass import CustomGraphPass

aten = torch.ops.aten
_ALONG_ONE_DIMENSION = (aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce)
_WITHOUT_NEGATIVES = (aten.index_select, aten.index_add, aten.index_copy, aten.embedding_dense_backward)


def _packet(target: Any) -> Any:
    return getattr(target, "overloadpacket", None)


def _indices(node: Any) -> Iterator[tuple[int, fx.Node, int, bool]]:
    """Yield each index's place among those of the node, itself, its dimension, and whether it may be negative."""
    if _packet(node.target) is aten.embedding:
        yield 0, node.args[1], 0, False
    elif _packet(node.target) in _ALONG_ONE_DIMENSION and node.args[0].meta["val"].dim():
        yield 0, node.args[2], node.args[1] % node.args[0].meta["val"].dim(), False
    elif _packet(node.target) in (aten.index, aten.index_put):
        dimension = 0
        wraps = _packet(node.meta.get("original_aten")) not in _WITHOUT_NEGATIVES
        for place, index in enumerate(node.args[1]):
            is_mask = index is not None and index.meta["val"].dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield place, index, dimension, wraps
            dimension += index.meta["val"].dim() if is_mask else 1


def _checked(graph: fx.Graph, source: Any, index: fx.Node, dimension: int, wraps: bool) -> fx.Node:
    """Return the same index, computed by way of an operation outside any kernel, which raises if an entry is bad."""

    def call(target: Any, *args: Any, **meta: Any) -> fx.Node:
        node = graph.call_function(target, args)
        node.meta.update(meta)
        return node

    size = source.meta["val"].shape[dimension]
    lowest = -size if wraps else 0
    if not isinstance(size, int):
        size = call(aten.sym_size.int, source, dimension, val=size)
        lowest = call(operator.neg, size, val=lowest) if wraps else 0
    is_bad = call(aten.logical_or.default, call(aten.lt.Scalar, index, lowest), call(aten.ge.Scalar, index, size))
    flag = call(torch.ops.prims.convert_element_type.default, call(aten.any.default, is_bad), index.meta["val"].dtype)
    # [0][0] is 0, and [1][1] raises. An assertion has no C interface, and would triple the time to compile.
    zero = call(aten.index.Tensor, call(aten.unsqueeze.default, flag, 0), [flag], should_fallback=True)
    return call(aten.add.Tensor, index, zero)


class IndexChecks(CustomGraphPass):
    def __call__(self, graph: fx.Graph) -> None:
        checked: dict[tuple[fx.Node, str, bool], fx.Node] = {}
        for node in list(graph.nodes):
            for place, index, dimension, wraps in list(_indices(node)):
                key = index, str(node.args[0].meta["val"].shape[dimension]), wraps
                if key not in checked:
                    with graph.inserting_before(node):
                        checked[key] = _checked(graph, node.args[0], index, dimension, wraps)
                listed = node.args[1]
                if isinstance(listed, list | tuple):
                    node.update_arg(1, [*listed[:place], checked[key], *listed[place + 1 :]])
                else:
                    node.update_arg(1 if listed is index else 2, checked[key])

    def uuid(self) -> Any:
        return Path(__file__).read_bytes()
