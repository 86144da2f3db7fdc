"""Problems on which torch's LBFGS diverges, stalls or stops early."""

import functools
import math

import pytest
import torch

from benchmarks.quasi_newton_evaluations import evaluations_to_solve
from benchmarks.quasi_newton_problems import BOUNDED, UNCONSTRAINED
from surestep import LBFGS
from tests.support.closures import minimize, rosenbrock, variable
from tests.support.tf32 import EmulatedTF32, fit_curve, tf32_allowed

FLOATS = [torch.float32, torch.float64]


def test_curve_fit_under_tf32(solver):
    assert max(fit_curve(solver, seed) for seed in range(8)) < 5e-3


@pytest.mark.parametrize(
    "unprotected",
    [
        functools.partial(torch.optim.LBFGS, line_search_fn="strong_wolfe"),
        functools.partial(LBFGS, full_precision=False),
    ],
    ids=["torch", "protection_off"],
)
def test_tf32_ruins_the_curve_fit_without_protection(unprotected):
    losses = [fit_curve(unprotected, seed) for seed in range(8)]
    assert sum(not loss < 5e-3 for loss in losses) >= 5
    assert not all(loss < 6e-3 for loss in losses)


def test_own_arithmetic_ignores_tf32_and_autocast_with_protection_off(solver):
    def run():
        x = variable([-1.2, 1, 0.3], torch.float32)
        minimize(solver([x], full_precision=False), lambda: rosenbrock(x))
        return x

    plain = run()
    with tf32_allowed(), EmulatedTF32(), torch.autocast("cpu"):
        assert torch.equal(run(), plain)


@pytest.mark.parametrize(("protected", "dtype"), [(True, torch.float32), (False, torch.bfloat16)])
def test_under_autocast(solver, protected, dtype):
    layer, x, seen = torch.nn.Linear(3, 1), torch.randn(20, 3), set()

    def loss():
        output = layer(x)
        seen.add(output.dtype)
        return (output.float() - x.sum(1, keepdim=True)).square().mean()

    with torch.autocast("cpu"):
        minimize(solver(layer.parameters(), full_precision=protected), loss)
    assert seen == {dtype}
    torch.testing.assert_close(layer.weight, torch.ones(1, 3), atol=0.02, rtol=0)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("loss", "start", "minimum"),
    [
        pytest.param(lambda x: x.cosh().log(), 4, 0, id="log_cosh"),
        pytest.param(lambda x: x.cosh().log(), 60, 0, id="log_cosh_from_afar"),
        pytest.param(lambda x: x - x.log(), 5, 1, id="nan_below_zero"),
        pytest.param(lambda x: x - x.log(), 1e4, 1, id="nan_below_zero_from_afar"),
        pytest.param(lambda x: x - 2 * x.sqrt(), 300, 1, id="nan_gradient"),
        pytest.param(lambda x: torch.where(x < 0.9, -math.inf, (x - 1) ** 2), 1.5, 1, id="minus_infinity"),
        pytest.param(lambda x: torch.nn.functional.huber_loss(x, torch.ones_like(x)), 1e5, 1, id="straight"),
        pytest.param(lambda x: (x - 0.25).abs(), 50, 0.25, id="kink"),
        pytest.param(lambda x: -(-(x**2)).exp(), 3, 0, id="concave"),
    ],
)
def test_one_variable(solver, loss, start, minimum, dtype):
    x = variable(start, dtype)
    minimize(solver([x], max_iter=200), lambda: loss(x))
    assert x.item() == pytest.approx(minimum, abs=1e-6)


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(torch.float32, scale) for scale in (1e-37, 1e-30, 1e-8, 1, 1e30, 1e36)]
    + [(torch.float64, scale) for scale in (1e-310, 1e-300, 1e-8, 1, 1e300, 5e305)],
)
def test_any_scale_of_the_loss(solver, dtype, scale):
    x = variable([-1.2, 1], dtype)
    closure = minimize(solver([x], max_iter=200), lambda: scale * rosenbrock(x))
    torch.testing.assert_close(x, torch.ones_like(x), rtol=0, atol=1e-5 if dtype == torch.float32 else 1e-10)
    assert len(closure.losses) < 100


@pytest.mark.parametrize(("dtype", "exponent"), [(torch.float32, 80), (torch.float64, 900)])
def test_scaling_by_a_power_of_two_changes_no_bit(solver, dtype, exponent):
    def path(scale):
        x = variable([-1.2, 1, 0.5, 2], dtype)
        return torch.stack(minimize(solver([x], max_iter=8), lambda: scale * rosenbrock(x), steps=2).points)

    for scale in (2.0**exponent, 2.0**-exponent, 2.0**-7):
        assert torch.equal(path(scale), path(1.0))


@pytest.mark.parametrize("size", [1e-15, 1e15])
def test_any_scale_of_the_weights(solver, size):
    x = variable([-1.2 * size, size])
    minimize(solver([x], max_iter=200), lambda: rosenbrock(x / size))
    torch.testing.assert_close(x / size, torch.ones_like(x))


def test_gradients_lead_on_where_the_loss_is_flat_to_rounding(solver):
    x = variable([-1.2, 1], torch.float32)
    minimize(solver([x], max_iter=200), lambda: 1000 + rosenbrock(x))
    torch.testing.assert_close(x, torch.ones(2))


@pytest.mark.parametrize("dtype", FLOATS)
def test_an_unbounded_loss_leaves_finite_weights(solver, dtype):
    x = variable([5, 3], dtype)
    optimizer = solver([x], max_iter=150)
    minimize(optimizer, x.sum)
    assert x.isfinite().all()
    assert -math.inf < optimizer.result.loss < -1e30


@pytest.mark.parametrize(
    ("problems", "names", "peers"),
    [
        (UNCONSTRAINED, ["Rosenbrock", "Beale", "Wood", "Watson 9", "Least squares 40"], ["SciPy", "torch"]),
        (BOUNDED, ["Wood, bounded", "Least squares 40, bounded", "Membrane 400, bounded"], ["SciPy"]),
    ],
    ids=["unconstrained", "bounded"],
)
def test_no_more_evaluations_than_peers(problems, names, peers):
    counts = [evaluations_to_solve(problems[name], ["LBFGS", *peers], scales=[1.0]) for name in names]
    total = {name: sum(count[name][0] or math.inf for count in counts) for name in counts[0]}
    assert total["LBFGS"] == min(total.values()) < math.inf
