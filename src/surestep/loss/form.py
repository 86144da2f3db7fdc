"""Whether a bare loss is plainly a mean over rows or a cross-entropy, by the last nodes of its autograd graph.

What lies behind those reductions is not read here. The audit measures it.
"""

import dataclasses
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from surestep._torch import nodes
from surestep._torch.autograd import parents_of
from surestep.runtime.flags import Flag, any_of
from surestep.runtime.trees import reachable

SUMMED = "sums over the rows, or divides that sum by something else than their number"
NONLINEAR = "is no mean over the rows, but a root, norm, ratio or other function of the whole micro-batch"
HIDDEN = "may be a mean over class weights or unmasked labels, whose count cannot be seen"
SEVERAL_COUNTS = "adds up means over different numbers of things, such as labels and all positions"

LINEAR = {"Add", "Sub", "Rsub", "Neg", "ToCopy", "Clone", "_DDPSink", "Stack", "View", "Squeeze", "Unsqueeze", "Alias"}
_SUMS = ("Sum", "Nansum", "Dot")
_REDUCING = {*_SUMS, "Mean", "LinalgVectorNorm", "Norm", "Max", "Min", "Amax", "Amin", "Var", "Std", "Median"}
_DEPTH = 50
_PENALTY_NODES = 400
_NEARBY = 16


@dataclasses.dataclass
class Form:
    """The reductions behind the loss of a micro-batch with so many `rows`. It is plain if there is no `problem`."""

    rows: int
    # For each mean cross-entropy: what it divided by, and its number of targets.
    cross_entropies: list[tuple[Tensor, int]] = dataclasses.field(default_factory=list)
    means: list[int] = dataclasses.field(default_factory=list)  # The number of elements of each other mean.
    # The numbers that compiled or custom functions have kept, or None if there is no such function.
    hidden: list[Tensor] | None = None
    problem: str | None = None
    is_divided_by_a_count: bool = False
    factors: list[float | Tensor | None] = dataclasses.field(default_factory=list)  # None stands for a learnt one.

    def sizes(self) -> list[int]:
        return self.means + [targets for _, targets in self.cross_entropies]

    def has_one_count(self) -> bool:
        """Whether one count weights it rightly, whatever the data."""
        return self.problem is None and (not self.cross_entropies or len(self.sizes()) == 1)

    def is_rescaled(self) -> Flag:
        """Whether it was multiplied by what may be a count, which turns a mean into a sum."""
        return any_of(factor is None or (factor == 0) | (factor >= 1) | (factor <= -1) for factor in self.factors)

    def outline(self) -> tuple[Any, ...]:
        """Return what must stay the same for an audit to hold. A term whose weight has grown may have been unseen."""
        known = [factor for factor in self.factors if isinstance(factor, int | float)]
        sizes = [factor and math.frexp(factor)[1] // 4 for factor in known] if len(self.sizes()) > 1 else []
        return len(self.means), len(self.cross_entropies), self.hidden is None, *sizes


def _only_of_weights(node: Any, size: int) -> bool:
    """Whether these elements depend on the weights alone, as a penalty's do, and not on the batch."""
    weights = 0
    for count, each in enumerate(reachable([node], parents_of)):
        if hasattr(each, "variable"):
            if each.variable.dim() and not isinstance(each.variable, nn.Parameter):
                return False
            weights += each.variable.numel()
        elif nodes.kind_of(each) == "Mm" and len(parents_of(each)) == 2:  # Such as W @ W.T, which may outgrow W.
            size = 0
        elif nodes.takes_data(each) or count > _PENALTY_NODES:
            return False
    return size <= weights


def _nearby(node: Any, count: int = _NEARBY) -> Iterator[Any]:
    """Return the first nodes behind this one, up to the model's layers."""
    return itertools.islice(reachable([node], lambda each: [] if nodes.takes_data(each) else parents_of(each)), count)


def _stacks_scalars(node: Any) -> bool:
    return nodes.kind_of(node) == "Stack" and not any(shape for _, shape in nodes.inputs_of(node))


class _Walk:
    """Goes from the loss through the operations on scalars, down to the reductions that made those."""

    def __init__(self, form: Form) -> None:
        self._form = form
        self._seen: dict[Any, bool] = {}

    def uses_batch(self, node: Any, divisors: tuple[float, ...] = (), depth: int = 0) -> bool:
        """Record the reductions behind a node, and return whether any of them depends on the batch."""
        if depth > _DEPTH:
            self._form.problem = NONLINEAR
        elif node is not None and node not in self._seen:
            self._seen[node] = self._visit(node, divisors, depth + 1)
        return self._seen.get(node, False)

    def _visit(self, node: Any, divisors: tuple[float, ...], depth: int) -> bool:
        form = self._form
        kind = nodes.kind_of(node)
        if (entropy := nodes.mean_cross_entropy(node)) is not None:
            if (counted := nodes.counted_targets(entropy)) is not None:
                form.cross_entropies.append(counted)
                return True
            form.problem = HIDDEN if nodes.has_own_weighting(entropy) else form.problem
        if entropy is not None or (hasattr(node, "saved_tensors") and kind != "_DDPSink"):
            form.hidden = [*(form.hidden or ()), *nodes.saved_scalars(node)]
            return True
        inputs = nodes.inputs_of(node)
        source, shape = max(inputs, key=lambda each: (each[0] is not None, math.prod(each[1])), default=(None, ()))
        if source is None:
            return False
        reduction = nodes.MEAN if kind == "Mean" else nodes.SUM if kind in _SUMS else nodes.reduction_of(node)
        # A few losses in a vector are still scalars, unless there is one for each row.
        is_stack = len(shape) == 1 and not shape[0] == form.rows > 3 and any(map(_stacks_scalars, _nearby(node, 5)))
        goes_on = nodes.kind_of(source) == kind or (
            nodes.kind_of(source) == "Mean" and nodes.reduces_first_dimension(source)
        )
        if kind in ("Mean", "Sum") and (is_stack or not shape or goes_on):
            return self.uses_batch(source, divisors, depth)
        if reduction or not (is_stack or math.prod(shape) == 1 or kind in LINEAR):
            return self._reduction(reduction, source, shape, divisors)
        return self._of_scalars(node, kind, [up for up, _ in inputs], divisors, depth)

    def _reduction(self, reduction: int | None, source: Any, shape: Sequence[int], divisors: tuple[float, ...]) -> bool:
        form = self._form
        if _only_of_weights(source, math.prod(shape)):
            return False
        sizes = {form.rows, *itertools.accumulate(shape, operator.mul)}
        if not reduction or any(map(self._mixes_rows, _nearby(source))):
            form.problem = NONLINEAR
        elif reduction == nodes.MEAN or any(divisor in sizes or divisor / 2 in sizes for divisor in divisors):
            form.means.append(math.prod(shape))
        else:
            form.problem = form.problem or SUMMED
        return True

    def _mixes_rows(self, node: Any) -> bool:
        """Whether this reduces the rows before the loss does, as for a per-column error or a Dice score."""
        if nodes.kind_of(node) not in _REDUCING or not nodes.reduces_first_dimension(node):
            return False
        source, shape = nodes.inputs_of(node)[0]
        has_rows = bool(shape) and not shape[0] % self._form.rows and nodes.kind_of(source) != "Stack"
        return has_rows and not _only_of_weights(source, math.prod(shape))

    def _of_scalars(self, node: Any, kind: str, inputs: list[Any], divisors: tuple[float, ...], depth: int) -> bool:
        """Follow arithmetic on scalars, collecting its divisors and noticing where it is not linear."""
        constant = nodes.constant_of(node) if kind in ("Mul", "Div") else None
        if kind == "Mul":
            self._form.factors.append(constant)
        elif isinstance(constant, Tensor) and not constant.is_floating_point():
            self._form.is_divided_by_a_count = True
        if isinstance(constant, int | float):  # A tensor may be a count from the batch.
            if not constant and None in inputs:  # It only keeps a parameter in the graph, for DDP.
                return False
            if kind == "Div" or 0 < constant < 0.5:  # A factor of 0.5 is a plain half, not a division by two rows.
                divisors = (*divisors, constant if kind == "Div" else round(1 / constant, 3))
        used = [self.uses_batch(up, divisors, depth) for up in inputs]
        is_linear = kind in LINEAR or (kind == "Mul" and sum(used) < 2) or (kind == "Div" and not any(used[1:]))
        if any(used) and not is_linear:
            self._form.problem = self._form.problem or NONLINEAR
        return any(used)


def form_of(loss: Tensor, rows: int, *, thorough: bool = True) -> Form:
    """Read a loss's form from its autograd graph. Unless `thorough`, stop at one of torch's mean losses."""
    nodes.require_saved_attributes()
    form = Form(max(rows, 1))
    node = nodes.producer(loss)
    if not thorough and nodes.reduction_of(node) == nodes.MEAN and nodes.mean_cross_entropy(node) is None:
        form.means.append(max(math.prod(shape) for _, shape in nodes.inputs_of(node)))
    else:
        _Walk(form).uses_batch(node)
    return form
