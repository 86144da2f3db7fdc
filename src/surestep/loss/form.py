"""The form of a bare loss tensor: the means, sums and cross-entropies that it is made of."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from surestep.kernels.backends import wide_dtype
from surestep.runtime.flags import Flag, all_of, any_of, none_of

SUMMED = "sums over the rows, or divides that sum by something else than their number"
NONLINEAR = "is no mean over the rows, but a root, norm, ratio or other function of the whole micro-batch"
HIDDEN = "may be a mean over class weights or unmasked labels, whose count cannot be seen"

# A tensor is a number that only an accelerator knows, and None is anything but a number.
Constant = float | Tensor | None
Divisors = tuple[Constant, ...]


@dataclasses.dataclass
class Form:
    """The reductions that were found behind a loss, from which its count is inferred.

    `rows` are the micro-batch's, and `all_rows` those of all of this rank's micro-batches.
    """

    rows: int
    all_rows: int
    # For each mean cross-entropy: what it divided by, and its number of targets.
    cross_entropies: list[tuple[Tensor, int]] = dataclasses.field(default_factory=list)
    # The number of elements of each other mean, and of each sum that does not seem to run over the rows.
    means: list[int] = dataclasses.field(default_factory=list)
    other_sums: list[int] = dataclasses.field(default_factory=list)
    # The numbers that compiled or custom functions have kept, or None if there is no such function.
    hidden: list[Tensor] | None = None
    problem: str | None = None
    # For those of `means` that are sums whose divisor only the accelerator knows: whether they really are means.
    undecided: list[Flag] = dataclasses.field(default_factory=list)
    # Whether one of those runs over the rows, and is no mean.
    is_summed: Flag = False
    is_rescaled: Flag = False  # By what may be a count, which turns a mean into a sum.
    # The rows and `sizes` of the micro-batch that showed this form, if that was another one.
    sample: tuple[int, list[int]] | None = None

    def sizes(self) -> list[int]:
        return self.means + [targets for _, targets in self.cross_entropies]

    def copy_from(self, other: "Form") -> None:
        """Take the form that another micro-batch showed, without its cross-entropies' counts."""
        self.means = other.means
        self.other_sums = other.other_sums
        self.problem = other.problem
        self.hidden = None if other.hidden is None else []
        self.undecided = other.undecided
        self.is_summed = other.is_summed
        self.is_rescaled = other.is_rescaled
        self.sample = other.rows, other.sizes()

    def has_means(self) -> Flag:
        return any_of([len(self.means) > len(self.undecided), *self.undecided])

    def has_sums(self) -> Flag:
        return any_of([bool(self.other_sums), self.problem == SUMMED, none_of([all_of(self.undecided)])])

    def has_rows(self, shape: Sequence[int]) -> bool:
        """Whether a tensor of this shape seems to have the rows in its first dimension, perhaps flattened."""
        return bool(shape) and (shape[0] == self.rows or (len(shape) < 3 and shape[0] % self.rows == 0))

    def add_sum(self, shape: Sequence[int], divisors: Divisors, *, is_loss: bool) -> None:
        """Record a sum over a tensor of this shape.

        A sum is a mean if it is divided by the rows, or by more of its dimensions, or by twice that.
        """
        sizes = {self.rows, *itertools.accumulate(shape, operator.mul)}
        doubled = {2 * size for size in sizes if size > 1} - {self.all_rows}
        sizes |= doubled
        unread = [divisor for divisor in divisors if isinstance(divisor, Tensor)]
        if not sizes.isdisjoint(divisor for divisor in divisors if not isinstance(divisor, Tensor)):
            self.means.append(math.prod(shape))
        elif unread:
            self.means.append(math.prod(shape))
            is_mean = any_of(_widened(divisor) == size for divisor in unread for size in sizes)
            self.undecided.append(is_mean)
            if is_loss or self.has_rows(shape):
                self.is_summed = any_of([self.is_summed, none_of([is_mean])])
        elif not (is_loss or self.has_rows(shape)):
            self.other_sums.append(math.prod(shape))
        else:
            self.problem = SUMMED

    def with_factor(self, divisors: Divisors, factor: Constant) -> Divisors:
        """Return the divisors after a multiplication by `factor`.

        A factor of 0.5 is taken as a plain half, not as a division by two rows.
        """
        if isinstance(factor, Tensor):
            factor = _widened(factor)
            self.is_rescaled = any_of([self.is_rescaled, factor == 0, factor.abs() >= 1])
            return *divisors, torch.where(factor < 0.5, (1 / factor).round(decimals=3), 0)
        self.is_rescaled = any_of([self.is_rescaled, not factor or abs(factor) >= 1])
        return (*divisors, round(1 / factor, 3)) if factor and factor < 0.5 else divisors


def is_zero(constant: Constant) -> bool:
    return not isinstance(constant, Tensor) and constant == 0


def _widened(number: Tensor) -> Tensor:
    return number.to(wide_dtype(number.device))
