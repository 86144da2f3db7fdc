"""Carries derivatives forward through the autograd graph that one call of the function has left.

The graph, and not the function's code, says what was computed. So whatever autograd sees is seen here too: hooks,
dropout's masks, in-place operations and detached values. An operation without a rule is known before any work is done.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from surestep._torch.nodes import is_packed, results_of, saved
from surestep.calculus import jets, layer_norm
from surestep.calculus.graph import Edge, Path, edge_of, path_to
from surestep.calculus.jets import Jet, Key
from surestep.calculus.slopes import relative_slopes, slopes_of


def _nodes(operations: str) -> frozenset[str]:
    """Return the names of the nodes for the first overloads of these operations."""
    return frozenset(f"{name}Backward{overload}" for name in operations.split() for overload in "012")


# Elementwise, and linear between their kinks. Their backward is their own derivative.
_SCALING = _nodes("Add Sub Rsub Neg Clone Alias Relu Where")
# Linear between their kinks, in all operands together.
_LINEAR = _nodes(
    "View UnsafeView ReshapeAlias Squeeze Unsqueeze Expand Repeat T Transpose Permute Flip Roll Select Slice Index "
    "IndexSelect Gather Cat Stack Unbind Split SplitWithSizes ConstantPadNd Sum Mean Cumsum Diagonal ToCopy "
    "NativeDropout MaskedFill LeakyRelu Hardtanh Threshold Abs Clamp ClampMin ClampMax Maximum Minimum"
)
# Linear in each operand, while the others are constant.
_MULTILINEAR = _nodes("Mv Addmv Convolution PreluKernel")
_SMOOTH = _nodes(
    "Tanh Sigmoid Sin Cos Tan Exp Expm1 Log Log1P Sqrt Rsqrt Reciprocal Pow Sinh Cosh Asin Acos Atan Asinh Erf Erfc "
    "Gelu Silu Mish Softplus Elu Celu LogSigmoid"
)
_SUMS = _nodes("Add Sum Mean")
# For each matrix product, the names of its factors by their position.
_FACTORS = {
    "MmBackward0": {0: "self", 1: "mat2"},
    "BmmBackward0": {0: "self", 1: "mat2"},
    "AddmmBackward0": {1: "mat1", 2: "mat2"},
}

Rule = Callable[["Forward", Any, dict[int, Jet]], Sequence[Jet]]


def _as_tuple(gradients: Any) -> tuple[Any, ...]:
    return gradients if isinstance(gradients, tuple) else (gradients,)


def _aligned(jet: Jet, node: Any) -> Jet:
    """Prepare an operand's jet for broadcasting to the node's result."""
    result = results_of(node)[0]
    rank = len(result.shape) + 1
    return {key: _with_rank(entry, rank).to(result.dtype) for key, entry in jet.items()}


def _with_rank(entry: Tensor, rank: int) -> Tensor:
    return entry if entry.dim() == rank else entry[(slice(None), *[None] * (rank - entry.dim()))]


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    """An entry may still have to broadcast along the dimension that is summed."""
    inner = max(left.shape[-1], right.shape[-2])
    if left.shape[-1] != inner:
        left = left.expand(*left.shape[:-1], inner)
    if right.shape[-2] != inner:
        right = right.expand(*right.shape[:-2], inner, -1)
    return left @ right


class Forward:
    """The jets of the values in a graph, for these keys."""

    def __init__(self, x: Tensor, keys: Sequence[Key]) -> None:
        self._keys = keys
        self._jets: dict[Any, Sequence[Jet]] = {edge_of(x)[0]: [jets.of_input(x, keys)]}

    def jet_of(self, result: Tensor, path: Path) -> Jet:
        for node, operands in path.items():
            rule = rule_for(node, operands)
            assert rule is not None
            self._jets[node] = rule(self, node, {at: self._jets[up][index] for at, (up, index) in operands.items()})
        node, index = edge_of(result)
        return self._jets[node][index]

    def _filled(self, result: Any, value: float) -> Tensor:
        return torch.full((), value, dtype=result.dtype, device=result.device).expand(result.shape)

    def scaling(self, node: Any, operands: dict[int, Jet]) -> list[Jet]:
        parts = (
            {key: _as_tuple(node(entry))[position] for key, entry in _aligned(jet, node).items()}
            for position, jet in operands.items()
        )
        return [jets.added(parts)]

    def linear(self, node: Any, operands: dict[int, Jet]) -> list[Jet]:
        """The node's backward is the transpose of its operation, so the backward of that is the operation."""
        seeds = [self._filled(result, 0).requires_grad_() for result in results_of(node)]
        gradients = _as_tuple(node(*seeds))
        found: list[Jet] = [{} for _ in seeds]
        for key in self._keys:
            if entries := {position: jet[key] for position, jet in operands.items() if key in jet}:
                pulled = [gradients[position] for position in entries]
                inputs = [
                    _with_rank(entry, each.dim() + 1) for entry, each in zip(entries.values(), pulled, strict=True)
                ]
                for jet, entry in zip(found, _transposed(pulled, seeds, inputs), strict=True):
                    jet[key] = entry
        return found

    def smooth(self, node: Any, operands: dict[int, Jet]) -> list[Jet]:
        ((position, jet),) = operands.items()
        jet = _aligned(jet, node)
        count = max(map(len, self._keys))
        if relative := relative_slopes(node, count):
            inverse, slopes = relative
            return [jets.composed(slopes, {key: entry * inverse for key, entry in jet.items()}, self._keys)]
        ones = functools.partial(self._filled, results_of(node)[0], 1)
        return [jets.composed(slopes_of(node, position, count, ones), jet, self._keys)]

    def product(self, node: Any, operands: dict[int, Jet]) -> list[Jet]:
        left = _aligned(operands[0], node) | {(): saved(node, "self")}
        right = _aligned(operands[1], node) | {(): saved(node, "other")}
        return [jets.multiplied(torch.mul, left, right, self._keys)]

    def matrix_product(self, node: Any, operands: dict[int, Jet]) -> list[Jet]:
        (first, first_name), (second, second_name) = _FACTORS[node.name()].items()
        left = _aligned(operands.get(first, {}), node)
        right = _aligned(operands.get(second, {}), node)
        if second in operands:
            left[()] = saved(node, first_name)
        if first in operands:
            right[()] = saved(node, second_name)
        jet = jets.multiplied(_matmul, left, right, self._keys)
        if first == 0:
            return [jet]
        bias = _aligned(operands.get(0, {}), node)
        return [jets.added([jets.scaled(saved(node, "alpha"), jet), jets.scaled(saved(node, "beta"), bias)])]

    def quotient(self, node: Any, _: dict[int, Jet]) -> list[Jet]:
        return [self._of_rewritten(saved(node, "self") * saved(node, "other").reciprocal())]

    def layer_norm(self, node: Any, _: dict[int, Jet]) -> list[Jet]:
        return [self._of_rewritten(layer_norm.rewritten(node))]

    def _of_rewritten(self, result: Tensor) -> Jet:
        return self.jet_of(result, path_to(result, self._jets))


def _transposed(pulled: Sequence[Tensor], seeds: Sequence[Tensor], entries: Sequence[Tensor]) -> Sequence[Tensor]:
    def one_direction(*items: Tensor) -> tuple[Tensor, ...]:
        full = [item.to(like.dtype).expand_as(like) for item, like in zip(items, pulled, strict=True)]
        return torch.autograd.grad(pulled, seeds, full, create_graph=True, materialize_grads=True)

    # vmap would tie a compiled step to one number of rows.
    if len(entries[0]) > 1 and not any(isinstance(size, torch.SymInt) for seed in seeds for size in seed.shape):
        return torch.vmap(one_direction)(*entries)
    directions = [one_direction(*items) for items in zip(*entries, strict=True)]
    return [torch.stack(results) for results in zip(*directions, strict=True)]


def _is_root(node: Any) -> bool:
    return node.name() == "SqrtBackward0" or (node.name() == "PowBackward0" and saved(node, "exponent").real % 1 != 0)


def rule_for(node: Any, operands: Mapping[int, Edge]) -> Rule | None:
    """Return how to get the jets of the node's results, if these operands have jets."""
    name = node.name()
    is_alone = len(operands) == 1
    if name in _SCALING or (name in ("MulBackward0", "MulBackward1") and is_alone):
        return Forward.scaling
    if name in ("DivBackward0", "DivBackward1"):
        return Forward.quotient if 1 in operands else Forward.scaling
    if name == "MulBackward0":
        return Forward.product
    if name in _FACTORS:
        factors = (saved(node, factor) for factor in _FACTORS[name].values())
        return Forward.matrix_product if all(each is None or each.layout == torch.strided for each in factors) else None
    if name in _LINEAR or (name in _MULTILINEAR and is_alone):
        return Forward.linear
    if name == layer_norm.NODE and list(operands) == [0]:
        return Forward.layer_norm
    if name in _SMOOTH and is_alone:
        ((up, index),) = operands.values()
        # A root's slope is infinite at 0. Times another column's zero it is NaN, which backward passes avoid.
        if _is_root(node) and up.name() not in _SUMS:
            return None
        return Forward.smooth if results_of(up)[index].shape == results_of(node)[0].shape else None
    return None


def has_rules(path: Path) -> bool:
    return all(
        not is_packed(node) and rule_for(node, operands) and not results_of(node)[0].dtype.is_complex
        for node, operands in path.items()
    )


def differentiate(y: Tensor, x: Tensor, path: Path, wanted: Sequence[Key]) -> dict[Key, Tensor]:
    """Return those of the wanted derivatives that are not zero throughout."""
    from_gradient = {key for key in wanted if len(key) == 1} if jets.LAPLACIAN in wanted else set()
    jet = Forward(x, jets.needed_for(set(wanted) - from_gradient)).jet_of(y, path)
    found = {key: entry[0] for key, entry in jet.items() if key in wanted}
    return found | {key: jet[jets.GRADIENT][key[0]] for key in from_gradient}
