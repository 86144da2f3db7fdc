"""What every model of the inverse Hessian has in common, and the pairs that it learns from."""

import abc
import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from surestep.optim.solvers.flat import largest


@dataclass(frozen=True)
class Pair:
    """A move `s` and the change in gradient `y` that it caused, each divided by its largest magnitude."""

    s: Tensor
    y: Tensor
    s_size: float
    y_size: float
    ss: float
    sy: float
    yy: float
    measured: bool = True  # False if `y` was made up
    # What the line search saw. Curvatures are along `s`, as multiples of the mean that `y` measures.
    predicted_curvature: float = 1.0  # by the model
    final_curvature: float = 1.0  # at the end of the move

    @classmethod
    def of(cls, move: Tensor, change: Tensor) -> "Pair":
        """Overwrites its arguments."""
        s_size = largest(move)
        y_size = largest(change)
        s = move.div_(s_size)
        y = change.div_(y_size)
        return cls(s, y, *torch.stack([s_size, y_size, s.dot(s), s.dot(y), y.dot(y)]).tolist())

    @property
    def scale(self) -> float:
        """The multiple of the identity that best maps the change to the move."""
        return self.s_size / self.y_size * (self.sy / self.yy)

    @property
    def usable(self) -> bool:
        """Whether the curvature is positive by more than rounding."""
        return self.sy > torch.finfo(self.s.dtype).eps * math.sqrt(self.ss * self.yy) and 0 < self.scale < math.inf


@dataclass(eq=False)
class Curvature(abc.ABC):
    """An inverse Hessian, kept as `scale` times a matrix of moderate size, for gradients divided by `unit`.

    Only the two floats depend on the scale of the loss, so the tensors stay in range whatever it is.
    """

    scale: float = 0.0  # 0 while nothing is known
    unit: float = 1.0

    KEYS: ClassVar = {"scale": "scale", "unit": "unit"}

    @property
    def empty(self) -> bool:
        return self.scale == 0

    def forget(self) -> None:
        self.scale = 0.0

    def use_unit(self, unit: float) -> None:
        self.scale *= unit / self.unit
        self.unit = unit
        if not 0 < self.scale < math.inf:
            self.forget()

    @abc.abstractmethod
    def direction(self, gradient: Tensor, room: tuple[Tensor, Tensor] | None) -> Tensor:
        """The move to the model's minimum, over `scale`. May overwrite `gradient`.

        `room` is how far down and up the move may go, also over `scale`.
        """

    @abc.abstractmethod
    def learn(self, pair: Pair) -> None:
        """Take in a usable pair."""

    def finish(self) -> None:  # noqa: B027
        """Complete any work that `learn` left for the next direction."""
