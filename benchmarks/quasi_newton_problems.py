"""Standard test problems, most from Moré, Garbow and Hillstrom (1981) and Hock and Schittkowski (1981)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from benchmarks.least_squares_problems import PROBLEMS, counting, vector


@dataclass(frozen=True)
class Problem:
    name: str
    loss: Callable[[Tensor], Tensor]
    start: Tensor
    bounds: tuple[Tensor, Tensor] | None = None

    def within(self, low, high) -> "Problem":
        bounds = tuple(vector(side).expand(self.start.shape) for side in (low, high))
        return replace(self, name=f"{self.name}, bounded", start=self.start.clamp(*bounds), bounds=bounds)


def squares(*residuals: Tensor) -> Tensor:
    return sum(residual.square().sum() for residual in residuals)


def _squared(name: str) -> tuple[str, Callable[[Tensor], Tensor], Tensor]:
    return name, lambda x: squares(PROBLEMS[name].residuals(x)), PROBLEMS[name].start


def ill_conditioned(x):
    return (1e4 ** (counting(len(x), x) / len(x)) * (x - counting(len(x), x).sin()) ** 2).sum()


def membrane(x):
    """A loaded square membrane. With bounds, it is the obstacle problem."""
    side = math.isqrt(len(x))
    grid = torch.nn.functional.pad(x.view(side, side), (1, 1, 1, 1))
    return squares(grid.diff(dim=0), grid.diff(dim=1)) / 2 - 5 * x.sum() / (side + 1) ** 2


def _regression_data(like: Tensor) -> tuple[Tensor, Tensor]:
    table = torch.randn(120, len(like) + 1, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).to(like)
    return table[:, 1:].cumsum(1) / len(like) ** 0.5, table[:, 0]


def least_squares(x):
    features, targets = _regression_data(x)
    return squares(features @ x - targets)


def logistic(x):
    features, targets = _regression_data(x)
    return torch.nn.functional.softplus(-targets.sign() * (features @ x), threshold=50).mean() + 1e-4 * squares(x)


def hock_schittkowski_5(x):
    return (x[0] + x[1]).sin() + (x[0] - x[1]) ** 2 - 1.5 * x[0] + 2.5 * x[1] + 1


def hock_schittkowski_45(x):
    return 2 - x.prod() / 120


def hock_schittkowski_110(x):
    return squares((x - 2).log(), (10 - x).log()) - x.prod() ** 0.2


_SUMS_OF_SQUARES = ["Rosenbrock", "Rosenbrock 30", "Freudenstein–Roth", "Powell badly scaled", "Brown badly scaled"]
_SUMS_OF_SQUARES += ["Beale", "Jennrich–Sampson", "Helical valley", "Box 3D", "Powell singular 40", "Wood"]
_SUMS_OF_SQUARES += ["Brown–Dennis", "Watson 9", "Penalty 10", "Variably dimensioned 20"]
_SUMS_OF_SQUARES += ["Trigonometric 20", "Broyden tridiagonal 50"]
UNCONSTRAINED = {
    name: Problem(name, loss, vector(start))
    for name, loss, start in [
        *map(_squared, _SUMS_OF_SQUARES),
        ("Ill-conditioned 60", ill_conditioned, [0] * 60),
        ("Membrane 400", membrane, [0] * 400),
        ("Least squares 40", least_squares, [0] * 40),
        ("Logistic 40", logistic, [0] * 40),
    ]
}

BOUNDED = {
    problem.name: problem
    for problem in [
        replace(UNCONSTRAINED["Rosenbrock"], start=vector([-1.2, 0.2])).within(-2, 0.5),
        UNCONSTRAINED["Rosenbrock 30"].within([-2, -2, 1.1] * 10, 3),
        UNCONSTRAINED["Beale"].within([0.6, 0.6], 10),
        UNCONSTRAINED["Powell singular 40"].within([0.1, -20, -1, -1] * 10, 50),
        UNCONSTRAINED["Wood"].within(-10, 10),
        UNCONSTRAINED["Brown–Dennis"].within([-10, 0, -100, -20], [100, 15, 0, 0.2]),
        UNCONSTRAINED["Watson 9"].within(-1, 1),
        UNCONSTRAINED["Ill-conditioned 60"].within(-0.5, 0.5),
        UNCONSTRAINED["Membrane 400"].within(0, 0.2),
        UNCONSTRAINED["Least squares 40"].within(0, math.inf),
        UNCONSTRAINED["Logistic 40"].within(-1, 1),
        Problem("Hock–Schittkowski 5", hock_schittkowski_5, vector([0, 0])).within([-1.5, -3], [4, 3]),
        Problem("Hock–Schittkowski 45", hock_schittkowski_45, vector([2] * 5)).within(0, range(1, 6)),
        Problem("Hock–Schittkowski 110", hock_schittkowski_110, vector([9] * 10)).within(2.001, 9.999),
    ]
}
