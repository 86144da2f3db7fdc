"""Standard test problems, most from Moré, Garbow and Hillstrom (1981) and Hock and Schittkowski (1981)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Problem:
    name: str
    loss: Callable[[Tensor], Tensor]
    start: Tensor
    bounds: tuple[Tensor, Tensor] | None = None

    def within(self, low, high) -> "Problem":
        bounds = tuple(vector(side).expand(self.start.shape) for side in (low, high))
        return replace(self, name=f"{self.name}, bounded", start=self.start.clamp(*bounds), bounds=bounds)


def vector(values) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float64)


def counting(count: int, like: Tensor) -> Tensor:
    return torch.arange(1, count + 1, dtype=like.dtype, device=like.device)


def squares(*residuals: Tensor) -> Tensor:
    return sum(residual.square().sum() for residual in residuals)


def rosenbrock(x):
    return squares(10 * (x[1:] - x[:-1] ** 2), 1 - x[:-1])


def freudenstein_roth(x):
    return squares(-13 + x[0] + ((5 - x[1]) * x[1] - 2) * x[1], -29 + x[0] + ((x[1] + 1) * x[1] - 14) * x[1])


def powell_badly_scaled(x):
    return squares(1e4 * x[0] * x[1] - 1, (-x).exp().sum() - 1.0001)


def brown_badly_scaled(x):
    return squares(x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2)


def beale(x):
    return squares(x.new_tensor([1.5, 2.25, 2.625]) - x[0] * (1 - x[1] ** counting(3, x)))


def jennrich_sampson(x):
    i = counting(10, x)
    return squares(2 + 2 * i - (i * x[0]).exp() - (i * x[1]).exp())


def helical_valley(x):
    turn = torch.atan(x[1] / x[0]) / (2 * math.pi) + 0.5 * (x[0] < 0)
    return squares(10 * (x[2] - 10 * turn), 10 * (x[:2].norm() - 1), x[2])


def box_3d(x):
    t = counting(10, x) / 10
    return squares((-t * x[0]).exp() - (-t * x[1]).exp() - x[2] * ((-t).exp() - (-10 * t).exp()))


def powell_singular(x):
    a, b, c, d = x.view(-1, 4).T
    return squares(a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2)


def wood(x):
    _, b, c, d = x
    return rosenbrock(x[:2]) + squares(90**0.5 * (d - c**2), 1 - c, 10**0.5 * (b + d - 2), (b - d) / 10**0.5)


def brown_dennis(x):
    t = counting(20, x) / 5
    return squares((x[0] + t * x[1] - t.exp()) ** 2 + (x[2] + x[3] * t.sin() - t.cos()) ** 2)


def watson(x):
    powers = (counting(29, x)[:, None] / 29) ** (counting(len(x), x) - 1)
    derivative = powers[:, :-1] @ (x[1:] * counting(len(x) - 1, x))
    return squares(derivative - (powers @ x) ** 2 - 1, x[0], x[1] - x[0] ** 2 - 1)


def penalty(x):
    return squares(1e-5**0.5 * (x - 1), x.square().sum() - 0.25)


def variably_dimensioned(x):
    weighted = (counting(len(x), x) * (x - 1)).sum()
    return squares(x - 1, weighted, weighted**2)


def trigonometric(x):
    return squares(len(x) - x.cos().sum() + counting(len(x), x) * (1 - x.cos()) - x.sin())


def broyden_tridiagonal(x):
    padded = torch.nn.functional.pad(x, (1, 1))
    return squares((3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1)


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


UNCONSTRAINED = {
    name: Problem(name, loss, vector(start))
    for name, loss, start in [
        ("Rosenbrock", rosenbrock, [-1.2, 1]),
        ("Rosenbrock 30", rosenbrock, [-1.2, 1] * 15),
        ("Freudenstein–Roth", freudenstein_roth, [0.5, -2]),
        ("Powell badly scaled", powell_badly_scaled, [0, 1]),
        ("Brown badly scaled", brown_badly_scaled, [1, 1]),
        ("Beale", beale, [1, 1]),
        ("Jennrich–Sampson", jennrich_sampson, [0.3, 0.4]),
        ("Helical valley", helical_valley, [-1, 0, 0]),
        ("Box 3D", box_3d, [0, 10, 20]),
        ("Powell singular 40", powell_singular, [3, -1, 0, 1] * 10),
        ("Wood", wood, [-3, -1, -3, -1]),
        ("Brown–Dennis", brown_dennis, [25, 5, -5, -1]),
        ("Watson 9", watson, [0] * 9),
        ("Penalty 10", penalty, range(1, 11)),
        ("Variably dimensioned 20", variably_dimensioned, [1 - i / 20 for i in range(1, 21)]),
        ("Trigonometric 20", trigonometric, [1 / 20] * 20),
        ("Broyden tridiagonal 50", broyden_tridiagonal, [-1] * 50),
        ("Ill-conditioned 60", ill_conditioned, [0] * 60),
        ("Membrane 400", membrane, [0] * 400),
        ("Least squares 40", least_squares, [0] * 40),
        ("Logistic 40", logistic, [0] * 40),
    ]
}

BOUNDED = {
    problem.name: problem
    for problem in [
        Problem("Rosenbrock", rosenbrock, vector([-1.2, 0.2])).within(-2, 0.5),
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
