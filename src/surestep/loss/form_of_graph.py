"""The form of a loss, as far as its autograd graph shows it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from surestep._torch import nodes
from surestep.loss.form import HIDDEN, NONLINEAR, Divisors, Form, is_zero

_LINEAR = {"Add", "Sub", "Rsub", "Neg", "ToCopy", "Clone", "_DDPSink", "Stack", "View", "Squeeze", "Unsqueeze", "Alias"}
_SUMS = ("Sum", "Nansum", "Dot")
_NOT_ROW_BY_ROW = {"LinalgVectorNorm", "Norm", "Max", "Min", "Amax", "Amin", "Var", "Std", "Median", "Logsumexp"}
_DEPTH = 50
_PENALTY_NODES = 400
_NEARBY = 16


def _only_of_weights(node: Any, size: int) -> bool:
    """Whether these elements depend on the weights alone, as a penalty's do, and not on the batch."""
    found = [node]
    seen = {node}
    weights = 0.0
    for each in found:
        ups = [up for up, _ in each.next_functions]
        if hasattr(each, "variable"):
            weights += (
                each.variable.numel()
                if isinstance(each.variable, nn.Parameter) or not each.variable.dim()
                else -math.inf
            )
        elif nodes.kind_of(each) == "Mm" and None not in ups:  # Such as W @ W.T, which may outgrow W.
            size = 0
        elif nodes.takes_data(each) or len(found) > _PENALTY_NODES:
            return False
        found += [up for up in ups if up is not None and up not in seen]
        seen.update(ups)
    return size <= weights


def _nearby(node: Any) -> Iterator[Any]:
    """Yield the first nodes behind this one, short of the model's layers."""
    found = [node]
    for each in itertools.islice(found, _NEARBY):
        if not nodes.takes_data(each):
            yield each
            found += [up for up, _ in each.next_functions if up is not None]


def _stacks_scalars(node: Any) -> bool:
    return nodes.kind_of(node) == "Stack" and not any(shape for _, shape in nodes.inputs_of(node))


class _Walk:
    """Goes from the loss through the operations on scalars, down to the reductions that made those."""

    def __init__(self, form: Form) -> None:
        self._form = form
        self._seen: dict[Any, bool] = {}

    def uses_batch(self, node: Any, divisors: Divisors = (), depth: int = 0) -> bool:
        """Record the reductions behind a node, and return whether any of them depends on the batch."""
        if node is not None and node not in self._seen and depth < _DEPTH:
            self._seen[node] = self._visit(node, divisors, depth + 1)
        return self._seen.get(node, False)

    def _visit(self, node: Any, divisors: Divisors, depth: int) -> bool:
        kind = nodes.kind_of(node)
        inputs = nodes.inputs_of(node)
        if (entropy := nodes.mean_cross_entropy(node)) is not None:
            return self._cross_entropy(entropy)
        if hasattr(node, "saved_tensors") and kind != "_DDPSink":
            self._form.hidden = [*(self._form.hidden or ()), *nodes.saved_scalars(node)]
            return True
        source, shape = max(inputs, key=lambda each: (each[0] is not None, math.prod(each[1])), default=(None, ()))
        if source is None:
            return False
        reduction = nodes.MEAN if kind == "Mean" else nodes.SUM if kind in _SUMS else nodes.reduction_of(node)
        # A few losses in a vector are still scalars, unless there is one for each row.
        is_scalar = not shape or (
            len(shape) == 1
            and not shape[0] == self._form.rows > 3
            and any(map(_stacks_scalars, itertools.islice(_nearby(node), 5)))
        )
        if kind in ("Mean", "Sum") and (
            is_scalar
            or nodes.kind_of(source) == kind
            or (nodes.kind_of(source) == "Mean" and nodes.reduces_first_dimension(source))
        ):
            return self.uses_batch(source, divisors, depth)
        if reduction or not (is_scalar or math.prod(shape) == 1 or kind in _LINEAR):
            return self._reduction(kind, reduction, source, shape, divisors)
        return self._of_scalars(node, kind, [up for up, _ in inputs], divisors, depth)

    def _cross_entropy(self, node: Any) -> bool:
        if (counted := nodes.counted_targets(node)) is not None:
            self._form.cross_entropies.append(counted)
        elif nodes.has_own_weighting(node):
            self._form.problem = HIDDEN
        return True

    def _reduction(
        self, kind: str, reduction: int | None, source: Any, shape: Sequence[int], divisors: Divisors
    ) -> bool:
        form = self._form
        if _only_of_weights(source, math.prod(shape)):
            return False
        if any(map(self._mixes_rows, _nearby(source))) or (kind in _NOT_ROW_BY_ROW and form.has_rows(shape)):
            form.problem = NONLINEAR
        elif reduction == nodes.MEAN:
            form.means.append(math.prod(shape))
        elif reduction == nodes.SUM:
            form.add_sum(shape, divisors, is_loss=kind not in _SUMS)
        return bool(reduction or form.problem)

    def _mixes_rows(self, node: Any) -> bool:
        """Whether this reduces the rows before the loss does, as for a per-column error or a Dice score."""
        if not (nodes.kind_of(node) in (*_SUMS, "Mean", *_NOT_ROW_BY_ROW) and nodes.reduces_first_dimension(node)):
            return False
        source, shape = nodes.inputs_of(node)[0]
        return (
            self._form.has_rows(shape)
            and nodes.kind_of(source) != "Stack"
            and not _only_of_weights(source, math.prod(shape))
        )

    def _of_scalars(self, node: Any, kind: str, inputs: list[Any], divisors: Divisors, depth: int) -> bool:
        """Follow arithmetic on scalars, collecting its divisors and noticing where it is not linear."""
        if kind == "Div":
            divisors = (*divisors, nodes.constant_of(node))
        elif kind == "Mul":
            factor = nodes.constant_of(node)
            divisors = self._form.with_factor(divisors, factor)
            if is_zero(factor) and None in inputs:  # It only keeps a parameter in the graph, for DDP.
                return False
        used = [self.uses_batch(up, divisors, depth) for up in inputs]
        is_linear = kind in _LINEAR or (kind == "Mul" and sum(used) < 2) or (kind == "Div" and not any(used[1:]))
        if any(used) and not is_linear:
            self._form.problem = NONLINEAR
        return any(used)


def fill_from_graph(form: Form, loss: Tensor, *, thorough: bool) -> None:
    """Fill `form` from the loss's autograd graph. Unless `thorough`, stop at one of torch's mean losses."""
    nodes.require_saved_attributes()
    node = nodes.producer(loss)
    if (
        not thorough
        and node is not None
        and nodes.mean_cross_entropy(node) is None
        and nodes.reduction_of(node) == nodes.MEAN
    ):
        form.means.append(max(math.prod(shape) for _, shape in nodes.inputs_of(node)))
    else:
        _Walk(form).uses_batch(node)
