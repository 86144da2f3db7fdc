"""What a loss tensor that says nothing of itself is made of, as far as its autograd graph shows."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from surestep._torch import nodes

_LINEAR = {"Add", "Sub", "Rsub", "Neg", "ToCopy", "Clone", "_DDPSink", "Stack", "View", "Squeeze", "Unsqueeze", "Alias"}
_NOT_ROW_BY_ROW = {"LinalgVectorNorm", "Norm", "Max", "Min", "Amax", "Amin", "Var", "Std", "Median", "Logsumexp"}
_TAKES_DATA = re.compile("(?i)mm|mv|conv|embedding|linear|function")
_DEPTH, _PENALTY_NODES = 50, 400

SUMMED = "sums over the rows, or divides that sum by something else than their number"
CURVED = "is no mean over the rows, but a root, norm, ratio or other function of the whole micro-batch"
HIDDEN = "may be a mean over class weights or unmasked labels, whose count cannot be seen"


@dataclasses.dataclass
class Form:
    # For each mean cross-entropy: what it divided by, and its number of targets.
    entropies: list[tuple[Tensor, int]] = dataclasses.field(default_factory=list)
    # For each other mean over the batch: its number of elements.
    means: list[int] = dataclasses.field(default_factory=list)
    # The numbers that compiled or custom functions have kept, or None if there is no such function.
    hidden: list[Tensor] | None = None
    problem: str | None = None
    is_rescaled: bool = False  # By what may be a count, which turns a mean into a sum.
    has_sum: bool = False


def _only_of_weights(node: Any, size: int) -> bool:
    """Whether these elements are a function of as many weights, as a penalty's are. Every part has the same."""
    found, weights = [node], 0
    for each in found:
        if hasattr(each, "variable"):
            weights += each.variable.numel()
        elif _TAKES_DATA.search(nodes.kind_of(each)) or len(found) > _PENALTY_NODES:
            return False
        found += [up for up, _ in each.next_functions if up is not None and up not in found]
    return weights == size


class _Walk:
    """Goes from the loss through the operations on scalars, down to the reductions that made those."""

    def __init__(self, rows: int, all_rows: int) -> None:
        self.form, self._rows, self._all_rows = Form(), rows, all_rows
        self._seen: dict[Any, bool] = {}

    def uses_batch(self, node: Any, divisors: tuple[float | None, ...] = (), depth: int = 0) -> bool:
        if node is not None and node not in self._seen and depth < _DEPTH:
            self._seen[node] = self._visit(node, divisors, depth + 1)
        return self._seen.get(node, False)

    def _visit(self, node: Any, divisors: tuple[float | None, ...], depth: int) -> bool:
        kind, inputs = nodes.kind_of(node), nodes.inputs_of(node)
        if (entropy := nodes.mean_cross_entropy(node)) is not None:
            return self._cross_entropy(entropy)
        if hasattr(node, "saved_tensors") and kind != "_DDPSink":
            self.form.hidden = [*(self.form.hidden or ()), *nodes.saved_scalars(node)]
            return True
        source, shape = max(inputs, key=lambda each: (each[0] is not None, math.prod(each[1])), default=(None, ()))
        reduction = nodes.MEAN if kind == "Mean" else nodes.SUM if kind in ("Sum", "Dot") else nodes.reduction_of(node)
        if source is None:
            return False
        if kind in ("Mean", "Sum") and (
            not shape or nodes.kind_of(source) in ("Stack", kind) or nodes.averages_rows(source)
        ):
            return self.uses_batch(source, divisors, depth)
        if reduction or (math.prod(shape) != 1 and kind not in _LINEAR):
            return self._reduction(kind, reduction, source, shape, divisors)
        return self._of_scalars(node, kind, [up for up, _ in inputs], divisors, depth)

    def _cross_entropy(self, node: Any) -> bool:
        if (counted := nodes.counted_targets(node)) is not None:
            self.form.entropies.append(counted)
        elif nodes.has_own_weighting(node):
            self.form.problem = HIDDEN
        return True

    def _reduction(
        self, kind: str, reduction: int | None, source: Any, shape: Sequence[int], divisors: tuple[float | None, ...]
    ) -> bool:
        size, rows = math.prod(shape), self._rows
        if _only_of_weights(source, size):
            return False
        if reduction == nodes.MEAN:
            self.form.means.append(size)
            return True
        self.form.has_sum = True
        is_loss = kind not in ("Sum", "Dot") and reduction == nodes.SUM
        if not (is_loss or (shape and (shape[0] == rows or (len(shape) < 3 and shape[0] % rows == 0)))):
            return False
        if reduction != nodes.SUM:
            self.form.problem = CURVED if kind in _NOT_ROW_BY_ROW else self.form.problem
        elif any(
            divisor and divisor % rows == 0 and (divisor != self._all_rows or divisor in (rows, size))
            for divisor in divisors
        ):
            self.form.means.append(size)
        else:
            self.form.problem = SUMMED
        return True

    def _of_scalars(
        self, node: Any, kind: str, inputs: list[Any], divisors: tuple[float | None, ...], depth: int
    ) -> bool:
        if kind == "Div":
            divisors = (*divisors, nodes.constant_of(node))
        elif kind == "Mul":
            factor = nodes.constant_of(node)
            self.form.is_rescaled |= not factor or abs(factor) >= 1
            divisors = (*divisors, round(1 / factor, 6) if factor else None)
        used = [self.uses_batch(up, divisors, depth) for up in inputs]
        is_linear = kind in _LINEAR or (kind == "Mul" and sum(used) < 2) or (kind == "Div" and not any(used[1:]))
        if any(used) and not is_linear:
            self.form.problem = CURVED
        return any(used)


def form_of(loss: Tensor, rows: int, all_rows: int) -> Form:
    """`rows` are the micro-batch's, and `all_rows` those of all of this rank's micro-batches."""
    walk = _Walk(rows, all_rows)
    walk.uses_batch(nodes.producer(loss))
    return walk.form
