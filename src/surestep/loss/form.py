"""What a loss tensor that says nothing of itself is made of."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Sequence

from torch import Tensor

SUMMED = "sums over the rows, or divides that sum by something else than their number"
CURVED = "is no mean over the rows, but a root, norm, ratio or other function of the whole micro-batch"
HIDDEN = "may be a mean over class weights or unmasked labels, whose count cannot be seen"

Divisors = tuple[float | None, ...]


@dataclasses.dataclass
class Form:
    """`rows` are the micro-batch's, and `all_rows` those of all of this rank's micro-batches."""

    rows: int
    all_rows: int
    # For each mean cross-entropy: what it divided by, and its number of targets.
    entropies: list[tuple[Tensor, int]] = dataclasses.field(default_factory=list)
    # The number of elements of each other mean, and of each sum that does not seem to run over the rows.
    means: list[int] = dataclasses.field(default_factory=list)
    other_sums: list[int] = dataclasses.field(default_factory=list)
    # The numbers that compiled or custom functions have kept, or None if there is no such function.
    hidden: list[Tensor] | None = None
    problem: str | None = None
    is_rescaled: bool = False  # By what may be a count, which turns a mean into a sum.
    # The rows and `sizes` of the micro-batch that showed this form, if that was another one.
    sample: tuple[int, list[int]] | None = None

    def sizes(self) -> list[int]:
        return self.means + [targets for _, targets in self.entropies]

    def take_over(self, other: "Form") -> None:
        self.means, self.other_sums, self.problem = other.means, other.other_sums, other.problem
        self.hidden = None if other.hidden is None else []
        self.is_rescaled, self.sample = other.is_rescaled, (other.rows, other.sizes())

    def has_rows(self, shape: Sequence[int]) -> bool:
        return bool(shape) and (shape[0] == self.rows or (len(shape) < 3 and shape[0] % self.rows == 0))

    def add_sum(self, shape: Sequence[int], divisors: Divisors, *, is_loss: bool) -> None:
        """A sum is a mean if it is divided by the rows, or by more of its dimensions, or by twice that."""
        sizes = {self.rows, *itertools.accumulate(shape, operator.mul)}
        doubled = {2 * size for size in sizes if size > 1} - {self.all_rows}
        if not (sizes | doubled).isdisjoint(divisors):
            self.means.append(math.prod(shape))
        elif is_loss or self.has_rows(shape):
            self.problem = SUMMED
        else:
            self.other_sums.append(math.prod(shape))

    def with_factor(self, divisors: Divisors, factor: float | None) -> Divisors:
        """A half is taken for what it is, and not for one over two rows."""
        self.is_rescaled |= not factor or abs(factor) >= 1
        return (*divisors, round(1 / factor, 3)) if factor and factor < 0.5 else divisors
