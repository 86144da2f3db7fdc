"""LevenbergMarquardt against SciPy and closed forms, and its guarantees."""

import contextlib
import copy
import math
import weakref

import numpy as np
import pytest
import scipy.optimize
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from benchmarks.least_squares import by_scipy, is_solved, share_left, solve
from benchmarks.least_squares_problems import CURVES, PROBLEMS, TIMES, Problem, in_other_units, rosenbrock, vector
from surestep import LBFGS, LevenbergMarquardt, PerRow
from surestep.distributed.ranks import Ranks
from surestep.optim.solvers.least_squares import linear
from tests.optim.solvers.test_state import SAMPLES, through_a_file
from tests.support.closures import variable

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("name", PROBLEMS)
def test_standard_problems_in_any_units(name):
    problem = in_other_units(PROBLEMS[name], len(name))
    optimizer, x = solve(LevenbergMarquardt, problem)
    assert is_solved(share_left(problem, x), min(by_scipy(PROBLEMS[name], m, max_nfev=300) for m in ("lm", "trf")))
    assert optimizer.result.status == ("stalled" if name == "Linear, rank 1" else "converged")  # It is redundant.


@pytest.mark.parametrize("name", ["Rosenbrock", "Meyer", "Wood", "Kowalik–Osborne", "Watson 9", "Box 3D"])
def test_bounds_that_cut_off_the_minimum(name):
    problem = PROBLEMS[name]
    edge = torch.lerp(problem.start, solve(LevenbergMarquardt, problem)[1], 0.8)
    low, high = (
        torch.where(side, edge, far)
        for side, far in ((edge < problem.start, -math.inf), (edge > problem.start, math.inf))
    )
    optimizer, x = solve(LevenbergMarquardt, problem, bounds=(low, high))
    assert ((low <= x) & (x <= high)).all()
    assert is_solved(share_left(problem, x), by_scipy(problem, "trf", bounds=(low.numpy(), high.numpy()), max_nfev=300))
    assert optimizer.result.status == ("stalled" if name == "Box 3D" else "converged")  # Its minimum is at infinity.


def test_an_amplitude_that_starts_far_too_small():
    curve, truth, _ = CURVES["Gaussian"]
    data = curve(vector(truth))
    _, x = solve(LevenbergMarquardt, Problem(lambda p: curve(p) - data, vector([1e-4, 0.3, 0.3, 0])))
    assert x.abs().tolist() == pytest.approx(truth)


@pytest.mark.parametrize("absolute", [False, True])
@pytest.mark.parametrize("name", CURVES)
def test_covariance_is_curve_fits(name, absolute):
    curve, truth, _ = CURVES[name]
    sigma = 0.01 + 0.02 * TIMES
    data = curve(vector(truth)) + sigma * torch.randn(100)
    optimizer, x = solve(LevenbergMarquardt, Problem(lambda p: (curve(p) - data) / sigma, vector(truth)))
    expected, spread = scipy.optimize.curve_fit(
        lambda _, *p: curve(vector(p)).numpy(),
        TIMES.numpy(),
        data.numpy(),
        truth,
        sigma.numpy(),
        absolute,
        jac=lambda _, *p: torch.autograd.functional.jacobian(curve, vector(p)).numpy(),
        **dict.fromkeys(("ftol", "xtol"), 1e-15),
    )
    np.testing.assert_allclose(x, expected, rtol=1e-6)
    np.testing.assert_allclose(copy.deepcopy(optimizer).covariance(absolute_sigma=absolute), spread, rtol=1e-5)


@pytest.mark.parametrize(("rows", "size"), [(40, 5), (900, 300)])
def test_complex_regression_and_its_covariance(rows, size):
    size //= 2
    features, targets = torch.randn(rows, size, dtype=torch.complex128), torch.randn(rows, dtype=torch.complex128)
    z = torch.zeros(size, dtype=torch.complex128, requires_grad=True)
    optimizer = LevenbergMarquardt([z])
    optimizer.step(
        lambda: {
            "first": (features[:9] @ z - targets[:9]).conj(),
            "rest": [PerRow(lambda a, b: a @ z - b, features[9:], targets[9:])],
        }
    )
    torch.testing.assert_close(z.data, torch.linalg.lstsq(features, targets[:, None]).solution[:, 0])
    variances = torch.linalg.inv(features.H @ features).diag().real * optimizer.result.loss / (2 * rows - 2 * size)
    torch.testing.assert_close(optimizer.covariance().diag(), variances.repeat_interleave(2))


def test_a_covariance_that_cannot_be_had_is_told():
    x = variable([1, 2])
    optimizer = LevenbergMarquardt([x])
    with pytest.raises(RuntimeError, match="no step has left it"):
        optimizer.covariance()
    for residuals, reason in ((lambda: x.prod() * TIMES - 1, "redundant"), (lambda: x - 3, "Add data")):
        optimizer.step(residuals)
        with pytest.warns(UserWarning, match=reason):
            assert optimizer.covariance().isinf().all()
    x.data += 1
    with pytest.raises(RuntimeError, match="at these weights"):
        optimizer.covariance()


def noisy_decay(rows=40):
    t = torch.linspace(0, 4, rows, dtype=torch.float64)
    return t, 3 * (-1.2 * t).exp() + 0.5 + 0.05 * torch.randn(rows)


def by_curve_fit(model, t, y, start):
    return scipy.optimize.curve_fit(model, t.numpy(), y.numpy(), start, xtol=1e-14, ftol=1e-14)


@pytest.mark.parametrize("hide", [torch.mul, lambda kept, r: r.where(kept, 0), lambda kept, r: r[kept] + 0j])
@pytest.mark.parametrize("per_row", [False, True])
def test_masked_rows_do_not_count_as_data(hide, per_row):
    (t, y), p, kept = noisy_decay(), variable([1, 1, 1]), torch.arange(40) % 4 == 0

    def residuals(t, y, kept):
        return hide(kept, p[0] * (-p[1] * t).exp() + p[2] - y)

    rows = (t[kept], y[kept], kept[kept]) if per_row and len(residuals(t, y, kept)) < 40 else (t, y, kept)
    optimizer = LevenbergMarquardt([p], max_iter=100)
    optimizer.step(lambda: PerRow(residuals, *rows) if per_row else residuals(*rows))
    _, expected = by_curve_fit(lambda t, a, k, b: a * np.exp(-k * t) + b, t[kept], y[kept], [3, 1, 1])
    np.testing.assert_allclose(optimizer.covariance(), expected, rtol=1e-4)


@pytest.mark.parametrize("size", [3, 260])
def test_fixed_entries_have_no_error_and_masked_rows_no_weight(size):
    features, y, x = torch.randn(3 * size, size).double(), torch.randn(3 * size).double(), variable([0] * size)
    high, kept = torch.full((size,), math.inf), torch.arange(3 * size) % 3 > 0
    high[1] = 0
    (optimizer := LevenbergMarquardt([x], bounds=(-high, high))).step(lambda: (features @ x - y) * kept)
    free = features[kept][:, high > 0]
    expected = torch.linalg.inv(free.T @ free) * optimizer.result.loss / (2 * size - (size - 1))
    covariance = optimizer.covariance()
    torch.testing.assert_close(covariance[high > 0][:, high > 0], expected)
    assert not covariance[1].any()
    assert not covariance[:, 1].any()


@pytest.mark.parametrize("options", [{"max_iter": 1}, {"max_iter": 0}, {"tolerance_change": 1e3}])
def test_an_unfinished_fit_has_no_covariance(options):
    t, y = noisy_decay()
    problem = Problem(lambda p: p[0] * (-p[1] * t).exp() + p[2] - y, vector([1, 5, 2]))
    optimizer, _ = solve(LevenbergMarquardt, problem, steps=1, **options)
    with pytest.warns(UserWarning, match="has not converged"):
        assert optimizer.covariance().isinf().all()


def test_a_level_point_that_was_not_tested_has_no_silent_covariance():
    """This is a maximum, although the Gauss–Newton model has its minimum here."""
    problem = Problem(lambda x: torch.cat([x, x * x - 1]), vector([0]))
    with pytest.warns(UserWarning, match="has not been tested"):
        solve(LevenbergMarquardt, problem, tolerance_grad=1e-9)[0].covariance()


def stretched(p, t, functions=torch):
    return p[0] * functions.exp(-((t / p[1]) ** p[2]))


@pytest.mark.parametrize(
    ("model", "truth", "start", "options"),
    [
        (stretched, [3, 1.5, 0.7], [2, 1, 1], {}),
        (stretched, [3, 1.5, 0.7], [2, 1, 0.5], {"max_eval": 4}),
        (stretched, [3, 1.5, 0.7], [2, 1, 0.5], {"bounds": (0.1, [9, 1.6, 9])}),
        (stretched, [3, 1.5, 0.7], [2, 1, 0.5], {"bounds": ([0, 1, 0], None)}),
        (lambda p, t, f=torch: f.sqrt(p[0] * t) + p[1] * t, [2, 1], [1, 0], {}),
        (lambda p, t, f=torch: p[0] * f.sqrt((p[1] * t) ** 2 + t**4), [2, 3], [1, 1], {}),
    ],
)
@pytest.mark.parametrize("per_row", [False, True])
def test_a_removable_singularity_at_one_data_point(model, truth, start, options, per_row):
    t, p = torch.linspace(0, 5, 30, dtype=torch.float64), variable(start)
    y = model(vector(truth), t) + 0.01 * torch.randn(30)
    optimizer = LevenbergMarquardt([p], **options)
    for _ in range(300):
        optimizer.step(lambda: PerRow(lambda t, y: model(p, t) - y, t, y) if per_row else model(p, t) - y)
        if optimizer.result.status != "budget_spent":
            break
    expected, spread = by_curve_fit(lambda t, *p: model(p, t, np), t, y, truth)
    assert optimizer.result.status == "converged"
    np.testing.assert_allclose(p.detach(), expected, rtol=1e-6)
    np.testing.assert_allclose(optimizer.covariance(), spread, rtol=1e-3)


def test_gaps_in_the_inputs_that_a_mask_hides():
    (t, y), kept = noisy_decay(), torch.arange(40) % 4 > 0
    gappy = t.where(kept, math.nan)
    problem = Problem(lambda p: (p[0] * (-p[1] * gappy).exp() + p[2] - y).where(kept, 0), vector([1, 1, 1]))
    optimizer, p = solve(LevenbergMarquardt, problem)
    expected, spread = by_curve_fit(lambda t, a, k, b: a * np.exp(-k * t) + b, t[kept], y[kept], [3, 1, 1])
    np.testing.assert_allclose(p, expected, rtol=1e-6)
    np.testing.assert_allclose(optimizer.covariance(), spread, rtol=1e-4)


def test_differences_for_many_parameters_are_told_and_leave_no_trace():
    x, calls = variable([1] * 257), []

    def residuals():
        calls.append(1 / (len(calls) < 5))
        return (0 * x).sqrt() + x

    with pytest.warns(UserWarning, match="257 parameters are NaN"), pytest.raises(ZeroDivisionError):
        LevenbergMarquardt([x]).step(residuals)
    assert (x == 1).all()


def test_the_manuals_robust_loss_is_scipys():
    t, y = noisy_decay()
    y[::7] += 5

    def misfit(p):
        return p[0] * (-p[1] * t).exp() + p[2] - y

    problem = Problem(lambda p: misfit(p) * (2 / (1 + (1 + (misfit(p) / 0.1) ** 2).sqrt())).sqrt(), vector([1, 1, 1]))
    optimizer, p = solve(LevenbergMarquardt, problem)
    expected = scipy.optimize.least_squares(
        lambda p: misfit(vector(p)).numpy(), [1, 1, 1], loss="soft_l1", f_scale=0.1, ftol=1e-14, xtol=1e-14
    )
    assert (optimizer.result.status, p.tolist()) == ("converged", pytest.approx(expected.x, rel=1e-5))


def test_a_trial_with_an_infinite_jacobian_is_backed_away_from():
    seen = []
    problem = Problem(lambda x: seen.append(x.item()) or x.sqrt() - vector([0.01, 0.03]), vector([4]))
    optimizer, x = solve(LevenbergMarquardt, problem, bounds=(0, None), max_eval=2)
    assert (0 in seen, optimizer.result.status, x.item()) == (True, "converged", pytest.approx(0.02**2))


def test_one_large_jacobian_at_a_time_even_after_an_infinite_one(monkeypatch):
    models = []

    def linearize(*arguments):
        assert all(model() is None for model in models)
        models.append(weakref.ref(model := linear.linearize(*arguments)))
        return model

    monkeypatch.setattr("surestep.optim.solvers.least_squares.problem.linearize", linearize)
    seen = []
    optimizer = LevenbergMarquardt([x := variable([4] * 300)], bounds=(0, None), max_iter=100)
    for _ in range(2):
        optimizer.step(lambda: seen.append(x.min().item()) or x.view(3, -1).sum(1).sqrt() - 0.02)
        assert (0 in seen, optimizer.result.loss < 1e-30) == (True, True)


def test_a_damping_below_the_rounding_of_the_normal_equations():
    left, right = (torch.linalg.qr(torch.randn(rows, 300, dtype=torch.float64)).Q for rows in (400, 300))
    values = torch.logspace(0, -12, 300, dtype=torch.float64)
    matrix, residuals, damping = left * values @ right.T, left.sum(1), 1e-17
    model = linear.linearize([matrix], residuals, 300, [400], Ranks(None))
    move, by_the_factor = model.damped(torch.ones_like(values), damping)

    def excess(move):  # of the damped loss over its minimum
        error = right.T @ move + values / (values**2 + damping)
        return error.square().dot(values**2 + damping)

    assert excess(move) < excess(-by_the_factor(model.gradient)) / 3
    assert model.decrease(move) == pytest.approx(300 - (residuals + matrix @ move).square().sum().item(), rel=1e-6)


def test_more_variables_than_residuals():
    features, targets, x = torch.randn(50, 400).double(), torch.randn(50).double(), variable([0] * 400)
    optimizer = LevenbergMarquardt([x], bounds=(-0.05, None))
    optimizer.step(lambda: features @ x - targets)
    assert (optimizer.result.loss < 1e-20, x.min() >= -0.05) == (True, True)


@given(
    seed=st.integers(0, 10**6),
    max_eval=st.integers(2, 12),
    failing_call=st.integers(2, 30),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_never_ends_worse_than_it_began(seed, max_eval, failing_call, dtype):
    torch.manual_seed(seed)
    x, calls = variable(torch.randn(3).clamp(-1, 1), dtype), []
    optimizer = LevenbergMarquardt([x], max_eval=max_eval)

    def residuals():
        return torch.cat([(5 * x).sin() + 2 * x.roll(1), (4 - x.square()).sqrt(), x - 3])

    def failing():
        calls.append(None)
        if len(calls) == failing_call:
            raise KeyboardInterrupt
        return residuals()

    for _ in range(4):
        before, earlier = residuals().double().square().sum().item(), len(calls)
        with contextlib.suppress(KeyboardInterrupt):
            assert optimizer.step(failing).item() == pytest.approx(before, rel=1e-14)
        loss = residuals().double().square().sum()
        assert optimizer.result.loss == pytest.approx(loss.item(), rel=1e-14)
        assert optimizer.result.loss <= before * (1 + 1e-14)
        assert len(calls) - earlier <= max_eval
        torch.testing.assert_close(x.grad, torch.autograd.grad(loss, x)[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("options", [{"max_iter": 1}, {"max_eval": 1}, {"max_eval": 3}, {"max_iter": math.inf}])
def test_any_budget_converges_and_resumes_exactly(options):
    x, y = variable([-1.2, 1, 0.3]), variable([-1.2, 1, 0.3])
    optimizer, twin = LevenbergMarquardt([x], **options), LevenbergMarquardt([y], **options)
    while optimizer.result is None or optimizer.result.status == "budget_spent":
        saved, twin = through_a_file(twin.state_dict()), LevenbergMarquardt([y])
        twin.load_state_dict(saved)
        optimizer.step(lambda: torch.cat([rosenbrock(x), x[:1] / 10]))
        twin.step(lambda: torch.cat([rosenbrock(y), y[:1] / 10]))
        assert torch.equal(x, y)
    assert optimizer.result.status == "converged"


def test_the_stored_sample_goes_on():
    """It holds Rosenbrock's weights and state after 3 iterations, and the weights after 3 more."""
    sample = torch.load(SAMPLES / "levenberg_marquardt_state_v1.pt", weights_only=True)
    optimizer = LevenbergMarquardt([x := variable(sample["weights"])])
    optimizer.load_state_dict(sample["optimizer"])
    optimizer.step(lambda: rosenbrock(x))
    torch.testing.assert_close(x.data, sample["next_weights"])
    with pytest.raises(ValueError, match="not saved by surestep's LBFGS"):
        LBFGS([x]).load_state_dict(sample["optimizer"])


@pytest.mark.parametrize(
    ("residuals", "error", "message"),
    [
        (lambda x: x * math.nan, RuntimeError, "nan in the loss"),
        (lambda x: (x - x.detach()).sqrt() + 1, RuntimeError, "in the Jacobian"),
        (lambda x: None, TypeError, "must be a tensor or a PerRow"),
        (lambda x: [x, 1.0], TypeError, "there is a float"),
        (lambda x: {}, ValueError, "no residuals"),
        (lambda x: x.long(), TypeError, "real or complex"),
        (lambda x: (loss := x.square().sum(), loss.backward())[0], RuntimeError, "without calling backward"),
        (lambda x: PerRow(lambda t: (x[0] * t).sum(), TIMES), ValueError, "a row of residuals for each"),
        (lambda x: PerRow(torch.add, TIMES, x), ValueError, "differ in their first dimension"),
        (lambda x: PerRow(TIMES, torch.add), TypeError, "function first"),
    ],
)
def test_a_failed_start_changes_nothing(residuals, error, message):
    optimizer = LevenbergMarquardt([x := variable([-1.2, 1])], bounds=(0, None))
    with pytest.raises(error, match=message):
        optimizer.step(lambda: residuals(x))
    assert (x.tolist(), dict(optimizer.state), optimizer.result) == ([-1.2, 1], {}, None)


def test_a_loss_in_place_of_residuals_is_told():
    x = variable([1, 2])
    with pytest.warns(UserWarning, match="single numbers"):
        LevenbergMarquardt([x]).step(lambda: (x - 3).square().mean())


def test_a_term_without_a_gradient_is_told():
    x = variable([1, 2])
    with pytest.warns(UserWarning, match="Block 2 of the residuals"):
        LevenbergMarquardt([x]).step(lambda: [x - 3, x.detach() - 1])


def test_a_redundant_float32_fit_has_no_covariance():
    x, t = variable([1.3, 0.7], torch.float32), TIMES.float()
    data = 2 * t + 0.01 * torch.randn(100)
    (optimizer := LevenbergMarquardt([x])).step(lambda: x[0] * (x[1] * t) - data)
    with pytest.warns(UserWarning, match="redundant"):
        assert optimizer.covariance().isinf().all()


@pytest.mark.parametrize("degree", [1, 3])
def test_a_polynomial_in_years_converges_from_zero(degree):
    years = torch.arange(1980, 2020).double()
    data, powers = 0.02 * (years - 2000) + 0.1 * torch.randn(40), torch.linalg.vander(years, N=degree + 1)
    optimizer, _ = solve(LevenbergMarquardt, Problem(lambda p: powers @ p - data, vector([0] * (degree + 1))))
    lowest = np.polynomial.Polynomial.fit(years.numpy(), data.numpy(), degree, full=True)[1][0].item()
    assert (optimizer.result.status, optimizer.result.loss) == ("converged", pytest.approx(lowest, rel=1e-6))


def test_groups_may_be_held_but_have_no_other_lr():
    x, y, frozen = variable([1]), variable([1]), torch.ones(1)
    optimizer = LevenbergMarquardt([{"params": [x, frozen]}, {"params": [y], "lr": 0}])
    optimizer.step(lambda: x + y + frozen - 7)
    assert (x.item(), y.item()) == (pytest.approx(5), 1)
    with pytest.raises(ValueError, match="own step lengths"):
        optimizer.add_param_group({"params": [variable([1])], "lr": 1e-3})


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
def test_narrow_weights_end_at_their_own_precision(dtype, error):
    layer, x = nn.Linear(3, 1, dtype=dtype), torch.randn(50, 3, dtype=dtype)
    y = x.sum(1, keepdim=True) + 0.01 * torch.randn(50, 1, dtype=dtype)
    with torch.autocast("cpu"), torch.no_grad():
        (optimizer := LevenbergMarquardt(layer.parameters(), max_iter=100)).step(lambda: layer(x) - y)
    expected = torch.linalg.lstsq(nn.functional.pad(x.double(), (0, 1), value=1), y.double()).solution[:3].T
    torch.testing.assert_close(layer.weight.double(), expected, rtol=0, atol=error)
    assert "use float64" in optimizer.result.message


@pytest.mark.parametrize("once", [False, True])
def test_a_custom_function_without_a_second_derivative(once):
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.result = np.exp(x.detach().numpy())
            return torch.tensor(context.result)

        @staticmethod
        def backward(context, grad):
            return torch.tensor(grad.detach().numpy() * context.result)

    if once:
        Exp.backward = staticmethod(torch.autograd.function.once_differentiable(Exp.backward))
    problem = Problem(lambda p: Exp.apply(p[0] * TIMES) + p[1] - (2 * TIMES).exp(), vector([1, 1]))
    assert solve(LevenbergMarquardt, problem)[1].tolist() == pytest.approx([2, 0], abs=1e-9)


def test_too_large_a_problem_is_refused_with_the_alternative(monkeypatch):
    monkeypatch.setattr("surestep.optim.solvers.memory.available_bytes", lambda _: 2**28)
    x, t = variable([1] * 500), torch.ones(100_000)
    with pytest.raises(MemoryError, match="PerRow"):
        LevenbergMarquardt([x]).step(lambda: x.sum() * t)
