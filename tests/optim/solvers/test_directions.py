"""The models of curvature against dense textbook formulas."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from surestep.optim.solvers import LBFGS, SSBroyden
from surestep.optim.solvers.bfgs import bounded_history, products, ssbroyden
from surestep.optim.solvers.bfgs.bounded_history import BoundedHistory
from surestep.optim.solvers.bfgs.curvature import Pair
from surestep.optim.solvers.bfgs.history import History
from tests.support.closures import minimize, rosenbrock, variable
from tests.support.modes import LargestAllocation


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def random_pair(size):
    s = randn(size)
    return s, s * (0.2 + 3 * torch.rand(size))


def dense_bfgs(pairs, scale):
    identity = torch.eye(len(pairs[0][0]), dtype=torch.float64)
    inverse = scale * identity
    for s, y in pairs:
        projection = identity - y.outer(s) / y.dot(s)
        inverse = projection.T @ inverse @ projection + s.outer(s) / y.dot(s)
    return inverse


@given(seed=st.integers(0, 10**6), size=st.integers(1, 12), limit=st.integers(1, 8), new_limit=st.integers(1, 8))
def test_compact_direction_is_the_bfgs_direction(seed, size, limit, new_limit):
    torch.manual_seed(seed)
    gradient, pairs = randn(size), []
    history = History.allocate(gradient, limit)
    for iteration in range(16):
        if iteration == 10:
            history.set_limit(new_limit)
        s, y = random_pair(size)
        pairs = [*pairs, (s, y)][-history.limit :]
        gradient += y
        history.learn(Pair.of(s.clone(), y.clone()))
        if iteration % 5 == 4:
            history.finish()
        direction = history.direction(gradient.clone(), None) * history.scale
        torch.testing.assert_close(direction, -dense_bfgs(pairs, history.scale) @ gradient)


def test_a_huge_history_grows_as_it_fills():
    history, pairs = History.allocate(randn(6), 10**9), [random_pair(6) for _ in range(140)]
    for s, y in pairs:
        history.learn(Pair.of(s.clone(), y.clone()))
    gradient = randn(6)
    direction = history.direction(gradient.clone(), None) * history.scale
    torch.testing.assert_close(direction, -dense_bfgs(pairs, history.scale) @ gradient)
    assert (history.count, len(history.moves)) == (140, 256)


def cauchy_point(hessian, gradient, down, up):
    """Walk the projected path one breakpoint at a time."""
    times, time = torch.where(gradient > 0, down, up) / -gradient, 0.0
    for end in times.sort().values.tolist():
        move, velocity = (-time * gradient).clamp(down, up), -gradient * (times > time)
        flat_at = time + max(0.0, (-(gradient + hessian @ move).dot(velocity) / (velocity @ hessian @ velocity)).item())
        if flat_at < end:
            return (-flat_at * gradient).clamp(down, up)
        time = end
    return torch.where(gradient > 0, down, up)


@given(seed=st.integers(0, 10**6), size=st.integers(2, 40), width=st.sampled_from([0.05, 1, 5, 100]))
def test_bounded_direction_is_the_subspace_minimum_at_the_cauchy_point(monkeypatch, seed, size, width):
    monkeypatch.setattr(bounded_history, "_BREAKPOINT_STAGES", (2, 9, math.inf))
    monkeypatch.setattr(bounded_history, "_BLOCK_COLUMNS", 4)
    monkeypatch.setattr(bounded_history, "_FEW_COLUMNS", 3)
    torch.manual_seed(seed)
    history, pairs = BoundedHistory.allocate(randn(size), 4), []
    down, up = -width * randn(size).abs(), width * randn(size).abs()
    down[0], up[0] = -math.inf, math.inf
    for _ in range(7):
        pairs.append(random_pair(size))
        history.learn(Pair.of(*map(torch.clone, pairs[-1])))
        gradient, hessian = randn(size), dense_bfgs(pairs[-4:], history.scale).inverse() * history.scale
        expected = cauchy_point(hessian, gradient, down, up)
        free = (down < expected) & (expected < up)
        expected[free] -= torch.linalg.solve(hessian[free][:, free], (gradient + hessian @ expected)[free])
        torch.testing.assert_close(history.direction(gradient, (down, up)), expected.clamp(down, up))


def published_update(inverse, s, y, b):
    size, hy, ys = len(s), inverse @ y, y.dot(s).item()
    yhy = y.dot(hy).item()
    h = yhy / ys
    a = b * h - 1
    rho_minus, rho_plus = min(1, h * (1 - math.sqrt(a / (1 + a)))), min(1, 1 / b)
    theta = max((rho_minus - 1) / a, min(1 / rho_minus, (1 - b) / b))
    sigma = 1 + theta * a
    q = abs(sigma) ** (1 / (1 - size))
    tau = min(rho_plus * q, sigma) if theta <= 0 else rho_plus * min(q, 1 / theta)
    w = s / ys - hy / yhy
    return (inverse - hy.outer(hy) / yhy + (1 - theta) / (1 + a * theta) * yhy * w.outer(w)) / tau + s.outer(s) / ys


def test_ssbroyden_follows_the_published_update():
    x = variable([-1.2, 1, 0.4, -0.3, 2])
    optimizer, inverse = SSBroyden([x], max_iter=1), None
    for _ in range(25):
        before, (gradient,) = x.detach().clone(), torch.autograd.grad(rosenbrock(x), x)
        minimize(optimizer, lambda: rosenbrock(x))
        s, y = x.detach() - before, x.grad - gradient
        if inverse is None:
            inverse = torch.eye(5, dtype=torch.float64) * s.dot(y) / y.dot(y)
        expected = published_update(inverse, s, y, b=(s @ inverse.inverse() @ s / y.dot(s)).item())
        stored = optimizer.state[x]["inverse_hessian"]
        inverse = stored["matrix"] * stored["scale"] / stored["unit"]
        torch.testing.assert_close(inverse, expected, rtol=1e-7, atol=1e-12)


def test_ssbroyden_recovers_from_an_indefinite_matrix():
    model = ssbroyden.InverseHessian(scale=1.0, matrix=-torch.eye(4, dtype=torch.float64))
    s, y = random_pair(4)
    model.learn(replace(Pair.of(s.clone(), y.clone()), predicted_curvature=2.0))
    torch.testing.assert_close(model.scale * model.matrix @ y, s)
    assert torch.linalg.eigvalsh(model.matrix).min() > 0


@pytest.mark.parametrize("make", [LBFGS, SSBroyden])
def test_updates_are_in_place(make):
    x = variable([-1.2, 1] * 150)
    optimizer = make([x], max_iter=4, **({"history_size": 5} if make is LBFGS else {}))
    minimize(optimizer, lambda: rosenbrock(x))
    with LargestAllocation() as allocation:
        minimize(optimizer, lambda: rosenbrock(x), steps=2)
    assert len(x) <= allocation.elements <= 3 * len(x)


def test_ssbroyden_refuses_a_matrix_that_cannot_fit():
    huge, small = torch.zeros(3_000_000, requires_grad=True), variable([1.0], torch.float32)
    with pytest.raises(MemoryError, match=r"3,000,000 × 3,000,000 .* 33,527.6 GiB.* Use LBFGS"):
        SSBroyden([huge])
    optimizer = SSBroyden([huge.requires_grad_(False), small])
    with pytest.raises(MemoryError, match="3,000,001"):
        optimizer.add_param_group({"params": [torch.zeros(3_000_000, requires_grad=True)]})
    huge.requires_grad_(True)
    with pytest.raises(MemoryError, match="3,000,001"):
        minimize(optimizer, lambda: (huge.sum() + small.sum()) ** 2)
    assert (small.item(), len(optimizer.param_groups), len(optimizer.state)) == (1, 1, 0)


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(1, 600_001), (6, 100_003), (7, 90_000), (101, 6001), (800, 800)])
def test_products(monkeypatch, backend, dtype, shape):
    monkeypatch.setenv("SURESTEP_BACKEND", backend)
    # Small integers, so that any order of summation is exact.
    matrix, vector, coefficients = (torch.randint(-2, 3, size).to(dtype) for size in (shape, shape[1:], shape[:1]))
    added = vector + coefficients @ matrix
    assert torch.equal(products.dot_rows(matrix, vector), matrix @ vector)
    assert torch.equal(products.add_rows_(vector.clone(), coefficients, matrix), added)
    assert torch.equal(products.add_then_dot_rows_(vector, coefficients, matrix), matrix @ added)
    assert torch.equal(vector, added)
    strided = torch.stack([vector, -vector], 1)[:, 0]
    assert torch.equal(products.dot_rows(matrix, strided), matrix @ vector)


@pytest.mark.parametrize("bounds", [None, (-0.5, 0.5)])
def test_a_large_problem(bounds):
    target, curvature, x = randn(60_000), torch.linspace(1, 20, 60_000), variable([0] * 60_000)
    minimize(LBFGS([x], max_iter=50, history_size=10, bounds=bounds), lambda: (curvature * (x - target) ** 2).sum())
    torch.testing.assert_close(x, target.clamp(*bounds) if bounds else target, rtol=0, atol=1e-5)
