"""Evaluates the loss around one point, in as many steps as the budget requires."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Sample(NamedTuple):
    position: Tensor  # as the parameters hold it
    loss: float
    gradient: Tensor


class OutOfBudget(Exception):
    """The step may make no further evaluation."""


@dataclass
class Probe:
    """Keeps its results on a tape. Code that ran out of budget is run again in the next step, and so goes on."""

    here: Sample
    evaluate: Callable[[Tensor], Sample]
    limits: tuple[Tensor, Tensor] | None
    precision: torch.finfo  # of the closure. The vectors here are in float64.
    tape: list[tuple[int, Any]]  # Each result, with the depth of the call that gave it.
    _cursor: int = field(default=0, init=False)
    _depth: int = field(default=0, init=False)

    def once(self, compute: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function unless its result is on the tape. The result replaces what the call itself put there."""
        start = self._cursor
        if start == len(self.tape) or self.tape[start][0] != self._depth:
            self._depth += 1
            result = compute(*arguments)
            self._depth -= 1
            # A stored state may hold no named tuple.
            self.tape[start:] = [(self._depth, tuple(result) if isinstance(result, tuple) else result)]
        self._cursor = start + 1
        return self.tape[start][1]

    def at(self, position: Tensor) -> Sample:
        """Evaluate at the nearest point within the bounds."""
        inside = position if self.limits is None else position.clamp(*self.limits)
        if not inside.abs().max() <= self.precision.max:
            return Sample(self.here.position, math.inf, self.here.gradient)
        position, loss, gradient = self.once(self.evaluate, inside)
        return Sample(position, loss if math.isfinite(loss) else math.inf, gradient)

    def near(self, move: Tensor) -> Sample:
        """Evaluate after a short move. What would cross a bound goes towards the other one instead."""
        position = self.here.position
        if self.limits is not None:
            low, high = self.limits
            inwards = torch.where(high - position > position - low, 1, -1)
            move = torch.where((position + move < low) | (position + move > high), inwards * move.abs(), move)
        return self.at(position + move)

    def centre_for(self, move: Tensor, base: Sample) -> Sample:
        """The point nearest to `base` from which the bounds allow this move both ways."""
        if self.limits is None:
            return base
        low, high = self.limits
        centre = base.position.clamp(low + move.abs(), high - move.abs())
        return base if torch.equal(centre, base.position) else self.at(centre)

    def signs(self, seed: int) -> Tensor:
        """Random, and the same on every rank."""
        bits = torch.randint(2, self.here.position.shape, generator=torch.Generator().manual_seed(seed), device="cpu")
        return (2 * bits - 1).to(self.here.position)
