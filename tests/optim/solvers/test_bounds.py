import math

import numpy as np
import pytest
import scipy.optimize
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.least_squares import solve
from benchmarks.least_squares_problems import Problem, vector
from benchmarks.quasi_newton_evaluations import run_scipy
from benchmarks.quasi_newton_problems import BOUNDED
from surestep import LBFGS, LevenbergMarquardt, SSBroyden
from tests.support.closures import minimize, rosenbrock, variable

line_searches = pytest.mark.parametrize("line_search_fn", ["strong_wolfe", None])


@line_searches
@pytest.mark.parametrize("high", [0.5, torch.tensor([0.5, math.inf])], ids=["box", "one_side"])
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(torch.float32, s) for s in (1e-30, 1, 1e30)] + [(torch.float64, s) for s in (1e-300, 1, 1e300)],
)
def test_rosenbrock(line_search_fn, high, dtype, scale):
    x = variable([-1.2, 0.2], dtype)
    minimize(LBFGS([x], max_iter=100, line_search_fn=line_search_fn, bounds=(-2, high)), lambda: scale * rosenbrock(x))
    assert x.tolist() == [0.5, pytest.approx(0.25)]


@pytest.mark.parametrize("problem", BOUNDED.values(), ids=BOUNDED)
def test_standard_problems_match_scipy(problem):
    x = variable(problem.start)
    optimizer = LBFGS([x], max_iter=500, bounds=problem.bounds)
    points = torch.stack(minimize(optimizer, lambda: problem.loss(x)).points)
    assert torch.equal(points, points.clamp(*problem.bounds))
    assert optimizer.result.loss == pytest.approx(min(run_scipy(problem, 1.0)), rel=1e-8, abs=1e-15)


@given(
    seed=st.integers(0, 10**6),
    size=st.integers(1, 25),
    history_size=st.sampled_from([2, 7, 100]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    line_search_fn=st.sampled_from(["strong_wolfe", None]),
)
def test_least_squares_match_an_exact_solver(seed, size, history_size, dtype, line_search_fn):
    torch.manual_seed(seed)
    a, b = torch.randn(3 * size + 2, size).to(dtype), 3 * torch.randn(3 * size + 2).to(dtype)
    low = (-torch.rand(size)).masked_fill(torch.rand(size) < 0.3, -math.inf)
    high = torch.rand(size).masked_fill(torch.rand(size) < 0.3, math.inf)
    x = variable(torch.randn(size), dtype)
    optimizer = LBFGS([x], max_iter=300, history_size=history_size, line_search_fn=line_search_fn, bounds=(low, high))
    points = torch.stack(minimize(optimizer, lambda: (a @ x - b).square().sum()).points)
    assert ((low <= points) & (points <= high)).all()

    a, b, low, high = (tensor.double().numpy() for tensor in (a, b, low, high))
    exact = scipy.optimize.lsq_linear(a, b, (low, high), method="bvls", tol=1e-14)
    np.testing.assert_allclose(x.detach(), exact.x, atol=10 * torch.finfo(dtype).eps ** 0.5)


def test_bounds_per_group():
    a, b, c, z = variable([0.0, 0.0]), variable([[0.0, 0.0]] * 2), variable(0.0), variable([0], torch.complex128)
    groups = [
        {"params": [a]},
        {"params": [b], "bounds": (None, np.array([2, 4])), "lr": 0.3},
        {"params": [c, z], "bounds": None},
    ]
    optimizer = LBFGS(groups, max_iter=100, bounds=(-1, 1))
    minimize(optimizer, lambda: sum((p - 3).abs().square().sum() for p in (a, b, c, z)))
    assert (a.tolist(), b[:, 0].tolist()) == ([1, 1], [2, 2])
    assert [*b[:, 1].tolist(), c.item(), z.item()] == pytest.approx([3] * 4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_bounds_that_the_dtype_cannot_hold_are_rounded_inwards(dtype):
    x = variable([0.2, 0.2], dtype)
    points = torch.stack(minimize(LBFGS([x], bounds=(0.1, 0.3)), lambda: x[0] - x[1]).points).double()
    assert 0.1 <= points.min() <= points.max() <= 0.3
    assert x.tolist() == pytest.approx([0.1, 0.3], rel=torch.finfo(dtype).eps)


def test_equal_bounds_fix_a_variable():
    x = variable([-1.2, 1], torch.float32)
    low, high = torch.tensor([[0.1, -5], [0.1, 5]], dtype=torch.float64)
    minimize(LBFGS([x], bounds=(low, high)), lambda: rosenbrock(x))
    assert x.tolist() == pytest.approx([0.1, 0.01])


@line_searches
@pytest.mark.parametrize(("loss", "minimum"), [(torch.sqrt, 0), (lambda x: x * x.log(), 1 / math.e), (torch.clone, 0)])
def test_losses_that_are_awkward_on_the_bound(line_search_fn, loss, minimum):
    x = variable([2, 3000])
    optimizer = LBFGS([x], max_iter=100, line_search_fn=line_search_fn, bounds=(0, None))
    minimize(optimizer, lambda: loss(x).sum())
    assert x.tolist() == pytest.approx([minimum] * 2, abs=0)


def test_the_first_move_does_not_leap_onto_a_saddle():
    x = variable([0.9, 0.8])
    minimize(LBFGS([x], bounds=(0, 1)), lambda: (x.prod() - 0.1) ** 2)
    assert x.prod().item() == pytest.approx(0.1)


def test_tolerance_grad_ignores_blocked_components():
    x = variable([0.0, 0.0])
    optimizer = LBFGS([x], tolerance_grad=1e-6, bounds=(0, None))
    minimize(optimizer, lambda: 1e30 * x[0] + (x[1] - 2).cosh())
    assert (x.tolist(), optimizer.result.status) == ([0, pytest.approx(2)], "converged")


def test_an_infeasible_start_is_projected_unless_the_closure_fails():
    x, frozen = variable([5.0, -5.0]), torch.tensor([7.0])
    optimizer = LBFGS([x, frozen], bounds=(-1, 1))
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    assert x.tolist() == [5, -5]
    assert minimize(optimizer, lambda: x.square().sum()).points[0].tolist() == [1, -1, 7]


def test_bounds_may_change_between_steps():
    x = variable([-1.2, 0.2])
    optimizer = LBFGS([x], max_iter=100)
    for bounds, first in [((None, 0.5), 0.5), ((None, 0.7), 0.7), (None, 1), ((1.5, None), 1.5)]:
        optimizer.param_groups[0]["bounds"] = bounds
        minimize(optimizer, lambda: rosenbrock(x))
        assert x.tolist() == pytest.approx([first, first**2])


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ((1, 0), "low <= high"),
        ((torch.tensor([0, 2]), 1), "low <= high"),
        ((math.nan, None), "no NaN"),
        ((math.inf, None), "no feasible point"),
        ((torch.zeros(3), None), "broadcast"),
        ((torch.zeros(2, 2), None), "broadcast"),
        (0, "pair"),
        ((0, 1, 2), "pair"),
        ([(0, 1), (0, 1)], "a tuple of two lists"),
        (((0, None), (0, 1)), "a tuple of two lists"),
        (([0, "1"], None), "each a real number"),
        (([0, 0, 0], None), "broadcast"),
        ((1j, None), "each a real number"),
    ],
)
def test_bad_bounds(bounds, message):
    with pytest.raises(ValueError, match=message):
        LBFGS([variable([0.0, 0.0])], bounds=bounds)


@pytest.mark.parametrize("kind", [LBFGS, LevenbergMarquardt])
@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        (([0, 1], [2, 5]), [2, 1]),
        ([[0, 0], [1, 1]], [1, 0]),
        (((0, 0), (np.inf, 4)), [3, 0]),
        (([None, -1], [2.5, None]), [2.5, -1]),
        (([[4], [0]], 9), [4, 0]),
    ],
)
def test_bounds_as_lists(kind, bounds, expected):
    start = torch.ones(np.shape(bounds[0]), dtype=torch.float64)
    optimizer, x = solve(kind, Problem(lambda x: x.flatten() - vector([3, -3]), start), bounds=bounds)
    assert (optimizer.result.status, x.flatten().tolist()) == ("converged", pytest.approx(expected))


def test_bounds_that_cannot_be_honoured_are_refused():
    with pytest.raises(ValueError, match="no order"):
        LBFGS([variable([0], torch.complex64)], bounds=(0, 1))
    with pytest.raises(ValueError, match="Use LBFGS"):
        SSBroyden([{"params": [variable([0.0])], "bounds": (0, 1)}])
