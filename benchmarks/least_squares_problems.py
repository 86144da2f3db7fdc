"""Standard least-squares problems as residuals, most from Moré, Garbow and Hillstrom (1981)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Problem(NamedTuple):
    residuals: Callable[[Tensor], Tensor]
    start: Tensor


def vector(values) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float64)


def counting(count: int, like: Tensor) -> Tensor:
    return torch.arange(1, count + 1, dtype=like.dtype, device=like.device)


def joined(*residuals: Tensor) -> Tensor:
    return torch.cat([residual.reshape(-1) for residual in residuals])


def rosenbrock(x):
    return joined(10 * (x[1:] - x[:-1] ** 2), 1 - x[:-1])


def freudenstein_roth(x):
    return joined(-13 + x[0] + ((5 - x[1]) * x[1] - 2) * x[1], -29 + x[0] + ((x[1] + 1) * x[1] - 14) * x[1])


def powell_badly_scaled(x):
    return joined(1e4 * x[0] * x[1] - 1, (-x).exp().sum() - 1.0001)


def brown_badly_scaled(x):
    return joined(x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2)


def beale(x):
    return x.new_tensor([1.5, 2.25, 2.625]) - x[0] * (1 - x[1] ** counting(3, x))


def jennrich_sampson(x):
    i = counting(10, x)
    return 2 + 2 * i - (i * x[0]).exp() - (i * x[1]).exp()


def helical_valley(x):
    turn = torch.atan(x[1] / x[0]) / (2 * math.pi) + 0.5 * (x[0] < 0)
    return joined(10 * (x[2] - 10 * turn), 10 * (x[:2].norm() - 1), x[2])


def bard(x):
    y = x.new_tensor([14, 18, 22, 25, 29, 32, 35, 39, 37, 58, 73, 96, 134, 210, 439]) / 100
    u = counting(15, x)
    return y - x[0] - u / ((16 - u) * x[1] + torch.minimum(u, 16 - u) * x[2])


def gaussian(x):
    y = x.new_tensor([9, 44, 175, 540, 1295, 2420, 3521, 3989, 3521, 2420, 1295, 540, 175, 44, 9]) / 1e4
    return x[0] * (-x[1] * ((8 - counting(15, x)) / 2 - x[2]) ** 2 / 2).exp() - y


def meyer(x):
    y = [34780, 28610, 23650, 19630, 16370, 13720, 11540, 9744, 8261, 7030, 6005, 5147, 4427, 3820, 3307, 2872]
    return x[0] * (x[1] / (45 + 5 * counting(16, x) + x[2])).exp() - x.new_tensor(y)


def gulf(x):
    t = counting(99, x) / 100
    return (-((25 + (-50 * t.log()) ** (2 / 3) - x[1]).abs() ** x[2]) / x[0]).exp() - t


def box_3d(x):
    t = counting(10, x) / 10
    return (-t * x[0]).exp() - (-t * x[1]).exp() - x[2] * ((-t).exp() - (-10 * t).exp())


def powell_singular(x):
    a, b, c, d = x.view(-1, 4).T
    return joined(a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2)


def wood(x):
    _, b, c, d = x
    return joined(rosenbrock(x[:2]), 90**0.5 * (d - c**2), 1 - c, 10**0.5 * (b + d - 2), (b - d) / 10**0.5)


def kowalik_osborne(x):
    y = x.new_tensor([1957, 1947, 1735, 1600, 844, 627, 456, 342, 323, 235, 246]) / 1e4
    u = x.new_tensor([4, 2, 1, 0.5, 0.25, 0.167, 0.125, 0.1, 0.0833, 0.0714, 0.0625])
    return y - x[0] * (u**2 + u * x[1]) / (u**2 + u * x[2] + x[3])


def brown_dennis(x):
    t = counting(20, x) / 5
    return (x[0] + t * x[1] - t.exp()) ** 2 + (x[2] + x[3] * t.sin() - t.cos()) ** 2


def biggs(x):
    t = counting(13, x) / 10
    y = (-t).exp() - 5 * (-10 * t).exp() + 3 * (-4 * t).exp()
    return x[2] * (-t * x[0]).exp() - x[3] * (-t * x[1]).exp() + x[5] * (-t * x[4]).exp() - y


def watson(x):
    powers = (counting(29, x)[:, None] / 29) ** (counting(len(x), x) - 1)
    derivative = powers[:, :-1] @ (x[1:] * counting(len(x) - 1, x))
    return joined(derivative - (powers @ x) ** 2 - 1, x[0], x[1] - x[0] ** 2 - 1)


def penalty(x):
    return joined(1e-5**0.5 * (x - 1), x.square().sum() - 0.25)


def penalty_2(x):
    grown, targets = (x / 10).exp(), (counting(len(x), x) / 10).exp()
    small = joined(grown[1:] + grown[:-1] - targets[1:] - targets[:-1], grown[1:] - math.exp(-0.1))
    return joined(x[0] - 0.2, 1e-5**0.5 * small, counting(len(x), x).flip(0) @ x.square() - 1)


def variably_dimensioned(x):
    weighted = (counting(len(x), x) * (x - 1)).sum()
    return joined(x - 1, weighted, weighted**2)


def trigonometric(x):
    return len(x) - x.cos().sum() + counting(len(x), x) * (1 - x.cos()) - x.sin()


def brown_almost_linear(x):
    return joined(x[:-1] + x.sum() - len(x) - 1, x.prod() - 1)


def boundary_value(x):
    padded, width = pad(x, (1, 1)), 1 / (len(x) + 1)
    return 2 * x - padded[:-2] - padded[2:] + width**2 * (x + counting(len(x), x) * width + 1) ** 3 / 2


def integral_equation(x):
    t = counting(len(x), x) / (len(x) + 1)
    kernel = torch.minimum(t, t[:, None]) * (1 - torch.maximum(t, t[:, None]))
    return x + t[0] * kernel @ (x + t + 1) ** 3 / 2


def broyden_tridiagonal(x):
    padded = pad(x, (1, 1))
    return (3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1


def broyden_banded(x):
    band = x.new_ones(len(x), len(x)).tril(1).triu(-5).fill_diagonal_(0)
    return x * (2 + 5 * x**2) + 1 - band @ (x * (1 + x))


def linear_rank_1(x):
    return counting(2 * len(x), x) * (counting(len(x), x) @ x) - 1


def chebyquad(x):
    values = [torch.ones_like(x), 2 * x - 1]
    while len(values) <= len(x):
        values.append(2 * values[1] * values[-1] - values[-2])
    degrees = counting(len(x), x)
    return torch.stack(values[1:]).mean(1) + torch.where(degrees % 2 == 0, 1 / (degrees**2 - 1), 0)


_ARCH = [i / 11 * (i / 11 - 1) for i in range(1, 11)]
PROBLEMS = {
    name: Problem(residuals, vector(start))
    for name, residuals, start in [
        ("Rosenbrock", rosenbrock, [-1.2, 1]),
        ("Rosenbrock 30", rosenbrock, [-1.2, 1] * 15),
        ("Freudenstein–Roth", freudenstein_roth, [0.5, -2]),
        ("Powell badly scaled", powell_badly_scaled, [0, 1]),
        ("Brown badly scaled", brown_badly_scaled, [1, 1]),
        ("Beale", beale, [1, 1]),
        ("Jennrich–Sampson", jennrich_sampson, [0.3, 0.4]),
        ("Helical valley", helical_valley, [-1, 0, 0]),
        ("Bard", bard, [1, 1, 1]),
        ("Gaussian", gaussian, [0.4, 1, 0]),
        ("Meyer", meyer, [0.02, 4000, 250]),
        ("Gulf", gulf, [5, 2.5, 0.15]),
        ("Box 3D", box_3d, [0, 10, 20]),
        ("Powell singular 40", powell_singular, [3, -1, 0, 1] * 10),
        ("Wood", wood, [-3, -1, -3, -1]),
        ("Kowalik–Osborne", kowalik_osborne, [0.25, 0.39, 0.415, 0.39]),
        ("Brown–Dennis", brown_dennis, [25, 5, -5, -1]),
        ("Biggs", biggs, [1, 2, 1, 1, 1, 1]),
        ("Watson 9", watson, [0] * 9),
        ("Watson 12", watson, [0] * 12),
        ("Penalty 10", penalty, range(1, 11)),
        ("Penalty II 10", penalty_2, [0.5] * 10),
        ("Variably dimensioned 20", variably_dimensioned, [1 - i / 20 for i in range(1, 21)]),
        ("Trigonometric 10", trigonometric, [1 / 10] * 10),
        ("Trigonometric 20", trigonometric, [1 / 20] * 20),
        ("Brown almost linear 10", brown_almost_linear, [0.5] * 10),
        ("Brown almost linear 40", brown_almost_linear, [0.5] * 40),
        ("Boundary value 10", boundary_value, _ARCH),
        ("Integral equation 10", integral_equation, _ARCH),
        ("Broyden tridiagonal 50", broyden_tridiagonal, [-1] * 50),
        ("Broyden banded 10", broyden_banded, [-1] * 10),
        ("Linear, rank 1", linear_rank_1, [1] * 5),
        ("Chebyquad 8", chebyquad, [i / 9 for i in range(1, 9)]),
        ("Chebyquad 10", chebyquad, [i / 11 for i in range(1, 11)]),
    ]
}


TIMES = torch.linspace(0, 1, 100, dtype=torch.float64)
# Each curve, its true parameters, and those of them that are a position along the times.
CURVES = {
    "decay": (lambda p: p[0] * (-TIMES / p[1]).exp() + p[2], [1e4, 0.15, 50], []),
    "two decays": (lambda p: p[0] * (-TIMES / p[1]).exp() + p[2] * (-TIMES / p[3]).exp(), [3, 0.05, 2, 0.6], []),
    "Gaussian": (lambda p: p[0] * (-(((TIMES - p[1]) / p[2]) ** 2) / 2).exp() + p[3], [5, 0.5, 0.15, 1], [1]),
    "far Lorentzian": (lambda p: p[0] / (1 + ((TIMES + 1e5 - p[1]) / p[2]) ** 2) + p[3], [5, 1e5 + 0.5, 0.1, 1], [1]),
    "logistic": (lambda p: p[0] * ((TIMES - p[1]) / p[2]).sigmoid() + p[3], [4, 0.5, 0.08, -1], [1]),
    "saturation": (lambda p: p[0] * TIMES / (p[1] + TIMES) + p[2] * TIMES, [3, 0.1, 0.5], []),
    "power": (lambda p: p[0] * (TIMES + 0.1) ** p[1] + p[2], [2, -1.3, 4], []),
}


def in_other_units(problem: Problem, seed: int) -> Problem:
    """Each parameter, and the residuals, get units between 1e-10 and 1e10."""
    draws = torch.rand(len(problem.start) + 1, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    units = 10 ** (20 * draws - 10)
    return Problem(lambda x: problem.residuals(x / units[1:]) * units[0], problem.start * units[1:])


def generated_fit(name: str, seed: int, spread: float = 2) -> Problem:
    """Exact data, and a start whose parameters are off by up to a factor of `spread`."""
    curve, truth, positions = CURVES[name]
    truth = vector(truth)
    errors = 2 * torch.rand(len(truth), dtype=torch.float64, generator=torch.Generator().manual_seed(-seed - 1)) - 1
    start, data = truth * spread**errors, curve(truth)
    start[positions] = truth[positions] + 0.2 * errors[positions]
    return Problem(lambda p: curve(p) - data, start)
