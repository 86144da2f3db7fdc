"""Generated fits for the study of "converged". Each model runs on torch's tensors and on arrays of mpmath's numbers."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Family(NamedTuple):
    model: Callable  # (functions, parameters, times) -> values
    truth: list[float]
    times: tuple[float, float] = (0, 4)
    data: Callable | None = None  # of the times, if they do not come from the model
    odd_start: list[float] | None = None  # on a plateau or a saddle


def _decay(f, p, t):
    return f.exp(-t * p[1]) * p[0] + p[2]


def _two_decays(f, p, t):
    return f.exp(-t * p[1]) * p[0] + f.exp(-t * p[3]) * p[2]


def _gaussian(f, p, t):
    return f.exp(-(((t - p[1]) / p[2]) ** 2) / 2) * p[0]


def _logistic(f, p, t):
    return f.tanh((t - p[1]) * p[2]) * p[0] + p[3]


def _network(f, p, t):
    return f.tanh(t * p[0] + p[1]) * p[2] + f.tanh(t * p[3] + p[4]) * p[5]


def _polynomial(f, p, t):
    return sum(t**power * p[power] for power in range(len(p)))


def _beale(f, p, t):
    return sum((t == power) * (1 - p[1] ** power) * p[0] for power in (1, 2, 3))


FAMILIES = {
    "decay": Family(_decay, [3, 1.2, 0.5], odd_start=[1, 1000, 1]),
    "two decays": Family(_two_decays, [3, 4, 2, 0.5], odd_start=[1, 1, 1, 1]),
    "Gaussian": Family(_gaussian, [5, 2, 0.6], odd_start=[1, -20, 1]),
    "distant Gaussian": Family(_gaussian, [5, 28, 1.4], (25, 31), odd_start=[1, 1, 1]),
    "Lorentzian": Family(lambda f, p, t: (((t - p[1]) / p[2]) ** 2 + 1) ** -1 * p[0] + p[3], [5, 2, 0.4, 1]),
    "logistic": Family(_logistic, [2, 2, 1.5, 1], odd_start=[1, 40, 1, 0]),
    "saturation": Family(lambda f, p, t: t * p[0] / (t + p[1]), [3, 0.7], (0.1, 4)),
    "power": Family(lambda f, p, t: t ** p[1] * p[0] + p[2], [2, -1.3, 4], (0.2, 4), odd_start=[0, 0, 0]),
    "stretched decay": Family(lambda f, p, t: f.exp(-((t / p[1]) ** p[2])) * p[0], [3, 1.5, 0.7], odd_start=[2, 1, 1]),
    "wave": Family(lambda f, p, t: f.sin(t * p[1] + p[2]) * p[0], [2, 2.5, 0.6], odd_start=[0, 0, 0]),
    "rational": Family(lambda f, p, t: (t * t + t * p[1]) * p[0] / (t * t + t * p[2] + p[3]), [2, 0.3, 0.5, 1.5]),
    "Arrhenius": Family(lambda f, p, t: f.exp((t + p[2]) ** -1 * p[1]) * p[0], [0.01, 60, 7], (0.5, 4)),
    "quintic": Family(_polynomial, [1, -2, 1.5, 0.7, -0.6, 0.1], odd_start=[0] * 6),
    "parabola in years": Family(_polynomial, [4e3, -4.1, 1.05e-3], (1980, 2020), odd_start=[0] * 3),
    "network": Family(_network, [2, -2, 1, 1.5, -4.5, -2], odd_start=[1, 1, 1, 1, 1, 1]),
    "saturated network": Family(_network, [0.3, -0.2, 1, 0.5, 0.1, -2], (1998, 2002), lambda t: np.sin(t - 2000)),
    "squared offset": Family(lambda f, p, t: t * p[0] + p[1] ** 2, [2, 1], data=lambda t: 2 * t - 1, odd_start=[0, 0]),
    "redundant product": Family(lambda f, p, t: t * p[0] * p[1] + p[2], [2, 1.5, 1], odd_start=[0, 0, 0]),
    "redundant sum": Family(lambda f, p, t: f.exp(-t * p[0]) + p[1] + p[2], [1, 2, 3], odd_start=[0, 0, 0]),
    "redundant shift": Family(lambda f, p, t: f.exp(-(t - p[2]) * p[1]) * p[0], [2, 0.8, 0.5]),
    "unused parameter": Family(lambda f, p, t: f.exp(-t * p[1]) * p[0] + 0 * p[2], [2, 0.8, 1]),
    "decay on a line": Family(_decay, [3, 0.3, 1], data=lambda t: 4 - t),
    "saturation on a parabola": Family(lambda f, p, t: t * p[0] / (t + p[1] ** 2), [3, 1], (0.1, 4), lambda t: t * t),
    "logistic on a step": Family(_logistic, [1, 2, 3, 1], data=lambda t: 1 + np.sign(t - 2.03)),
    "two decays on one": Family(_two_decays, [3, 4, 2, 0.5], data=lambda t: 3 * np.exp(-t), odd_start=[1, 1, 1, 1]),
    "Beale": Family(_beale, [3, 0.5], (1, 3), odd_start=[100, 100]),
}
_STACKED = ["decay", "Gaussian", "logistic", "saturation", "wave"]


class Block(NamedTuple):
    family: str
    times: np.ndarray
    data: np.ndarray
    start: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Fit(NamedTuple):
    """The blocks are of one family, and have their own parameters. The solver sees those multiplied by `units`."""

    blocks: list[Block]
    dtype: str
    units: np.ndarray
    scale: float  # of the residuals


def _block(name: str, random: np.random.Generator, spread: float, is_bounded: bool, dtype: str) -> Block:
    family = FAMILIES[name]
    size = len(family.truth)
    times = np.linspace(*family.times, 3 if name == "Beale" else 20).astype(dtype).astype(float)
    truth = np.array(family.truth) * 1.02 ** random.uniform(-1, 1, size)
    data = family.data(times) if family.data else family.model(np, truth, times)
    data = data + random.choice([0, 1e-6, 1e-3, 1e-2, 1e-2, 0.1]) * data.std() * random.standard_normal(len(times))
    start = truth * spread ** random.uniform(-1, 1, size)
    if spread > 10:
        start = np.array(family.odd_start, float) if family.odd_start and random.random() < 0.6 else start
    low, high = np.full(size, -math.inf), np.full(size, math.inf)
    if is_bounded:  # Some cut off the minimum, some lie just beyond it, and some are far away.
        edges = start + (truth - start) * random.choice([0.8, 1, 1.001, 3], size)
        low = np.where((edges < start) & (random.random(size) < 0.6), edges, low)
        high = np.where((edges > start) & (random.random(size) < 0.6), edges, high)
    return Block(name, times, data.astype(dtype).astype(float), start, low, high)


def generated(seed: int) -> Fit:
    """A quarter are in float32 and a quarter have bounds. One in 27 stacks 20 fits, for 40 to 80 parameters."""
    random = np.random.default_rng(seed)
    dtype = "float32" if random.random() < 0.25 else "float64"
    is_bounded = random.random() < 0.25
    spread = random.choice([1.2, 3, 30])
    if (index := seed % (len(FAMILIES) + 1)) < len(FAMILIES):
        blocks = [_block(list(FAMILIES)[index], random, spread, is_bounded, dtype)]
    else:
        name = random.choice(_STACKED)
        blocks = [_block(name, random, spread if number == 0 else 1.1, is_bounded, dtype) for number in range(20)]
    decades = random.choice([0, 4 if dtype == "float32" else 10])
    units = (10 ** random.uniform(-decades, decades, 1 + sum(len(block.start) for block in blocks))).astype(dtype)
    return Fit(blocks, dtype, units[1:].astype(float), float(units[0]))
