"""The first few derivatives of the elementwise function behind an autograd node."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from surestep._torch.nodes import saved


def _tanh(node: Any) -> Iterator[Tensor]:
    value = saved(node, "result")
    square = value * value
    first = 1 - square
    yield first
    second = -2 * value * first
    yield second
    yield (6 * square - 2) * first
    yield (12 * square - 8) * second


def _sin(node: Any) -> Iterator[Tensor]:
    cosine = saved(node, "self").cos()
    yield cosine
    sine = saved(node, "self").sin()
    yield -sine
    yield -cosine
    yield sine


_CLOSED_FORMS: dict[str, Callable[[Any], Iterator[Tensor]]] = {"TanhBackward0": _tanh, "SinBackward0": _sin}
_POWERS = {"ReciprocalBackward0": -1, "RsqrtBackward0": -0.5, "SqrtBackward0": 0.5}


def _by_autograd(node: Any, position: int, ones: Tensor) -> Iterator[Tensor]:
    slopes = node(ones)
    slope = slopes[position] if isinstance(slopes, tuple) else slopes
    operand = GradientEdge(*node.next_functions[position])
    while slope is not None:
        yield slope
        if not slope.requires_grad:
            return
        (slope,) = torch.autograd.grad(slope, [operand], ones, create_graph=True, allow_unused=True)


def slopes_of(node: Any, position: int, count: int, ones: Callable[[], Tensor]) -> list[Tensor]:
    """Return up to `count` derivatives by the operand at this position. Those left out are zero."""
    closed_form = _CLOSED_FORMS.get(node.name())
    return list(itertools.islice(closed_form(node) if closed_form else _by_autograd(node, position, ones()), count))


def relative_slopes(node: Any, count: int) -> tuple[Tensor, list[Tensor]] | None:
    """For a logarithm, root or reciprocal of a, return 1/a and each k-th derivative times aᵏ.

    The derivatives themselves leave the range of floats long before their products with those of a do.
    """
    name = node.name()
    if name in ("LogBackward0", "Log1PBackward0"):
        operand = saved(node, "self")
        inverse = (operand if name == "LogBackward0" else 1 + operand).reciprocal()
        return inverse, [inverse.new_full((), (-1) ** k * math.factorial(k)) for k in range(count)]
    if (power := _POWERS.get(name)) is None:
        return None
    result = saved(node, "result")
    inverse = result if power == -1 else (result if power < 0 else result.reciprocal()).square()
    return inverse, [math.prod(power - j for j in range(k + 1)) * result for k in range(count)]
