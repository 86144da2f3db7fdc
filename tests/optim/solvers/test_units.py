"""What "converged" means, whatever the units, and trial points that cannot be evaluated."""

import copy
import itertools
import math
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

from benchmarks.least_squares import by_scipy, share_left, solve
from benchmarks.least_squares_problems import CURVES, Problem, generated_fit, in_other_units, vector
from surestep import LBFGS, AdamW, Adan, LevenbergMarquardt, SSBroyden
from tests.optim.solvers.test_state import SAMPLES
from tests.support.closures import Closure, minimize, rosenbrock, variable

EVERY = pytest.mark.parametrize("kind", [LBFGS, SSBroyden, LevenbergMarquardt])
TIMES = torch.linspace(0, 2e-8, 100, dtype=torch.float64)


def decay(p):
    return p[0] * (-TIMES / p[1]).exp() + p[2] - (1e4 * (-TIMES / 3e-9).exp() + 50)


@EVERY
def test_a_decay_in_nanoseconds(kind):
    truth = vector([1e4, 3e-9, 50])
    starts = [vector([9e3, 4e-9, 40]), *(truth * 3 ** (2 * torch.rand(19, 3) - 1))]
    ends = [solve(kind, Problem(decay, start), steps=20) for start in starts]
    solved = [torch.allclose(x, truth, rtol=1e-9, atol=0) for _, x in ends]
    assert [optimizer.result.status == "converged" for optimizer, _ in ends] == solved
    assert solved[0]
    assert sum(solved) >= 18


@EVERY
def test_fits_over_twenty_orders_of_magnitude(kind):
    missed = 0
    for name, seed in itertools.product(CURVES, range(3)):
        plain = generated_fit(name, seed)
        problem = in_other_units(plain, seed)
        optimizer, x = solve(kind, problem, steps=20)
        if share_left(problem, x) >= 1e-16:
            missed += 1
            if optimizer.result.status == "converged":  # Then it must be a local minimum.
                assert by_scipy(plain._replace(start=x / problem.start * plain.start), "lm") > 1 - 1e-9
    assert missed <= 0.1 * 3 * len(CURVES)


@EVERY
@pytest.mark.parametrize("size", [3, 30, 300])
def test_noisy_regressions_in_any_units_converge_to_the_closed_form(kind, size):
    table = torch.randn(3 * size + 10, size + 1, dtype=torch.float64)
    features, targets = table[:, 1:], table[:, 0]
    problem = in_other_units(Problem(lambda x: features @ x - targets, torch.ones(size).double()), size)
    for start in (problem.start, 0 * problem.start):
        optimizer, x = solve(kind, problem._replace(start=start))
        expected = torch.linalg.lstsq(features, targets[:, None]).solution[:, 0]
        torch.testing.assert_close(x / problem.start, expected, rtol=0, atol=1e-6)
        assert optimizer.result.status == "converged"


@EVERY
@pytest.mark.parametrize("time", [1e-13, 1e-22])
def test_a_plateau_is_left_or_told(kind, time):
    optimizer, x = solve(kind, Problem(decay, vector([9e3, time, 40])))
    is_solved = x[1].item() == pytest.approx(3e-9)
    assert optimizer.result.status == ("converged" if is_solved else "stalled")
    assert is_solved or (time < 1e-20 and "plateau" in optimizer.result.message)


@EVERY
def test_a_line_through_timestamps_is_solved_or_told(kind):
    times = 1.7e12 + 1e3 * torch.arange(100).double()
    data = 2e-3 * (times - times[0]) + torch.randn(100)
    optimizer, _ = solve(kind, Problem(lambda p: p[0] * times + p[1] - data, vector([0, 0])))
    lowest = np.polynomial.Polynomial.fit(times.numpy(), data.numpy(), 1, full=True)[1][0].item()
    assert optimizer.result.status == "stalled" or optimizer.result.loss == pytest.approx(lowest, rel=1e-6)
    assert optimizer.result.status == "converged" or kind is not LevenbergMarquardt


@EVERY
def test_factors_that_start_at_zero_are_moved(kind):
    times = torch.linspace(0, 1, 50).double()
    optimizer, _ = solve(kind, Problem(lambda p: p[0] * (p[1] * times).sin() + p[2] - times.sin(), vector([0, 0, 0])))
    assert (optimizer.result.status, optimizer.result.loss < 1e-20) == ("converged", True)


@EVERY
def test_a_tiny_weights_first_move_does_not_meet_torchs_tolerance(kind):
    _, x = solve(kind, Problem(lambda p: decay([1e4, p[0], 50]), vector([3.5e-9])), tolerance_change=1e-9)
    assert x.item() == pytest.approx(3e-9, rel=1e-5)


@EVERY
def test_a_saddle_is_left_and_an_unused_variable_is_named(kind):
    saddle = Problem(lambda x: (x[0] * x[1] - 1)[None], vector([0, 0]))
    result = solve(kind, saddle)[0].result
    assert (result.status, result.loss) == ("converged", pytest.approx(0, abs=1e-25))
    optimizer, x = solve(kind, Problem(lambda x: x[0] - vector([1, 2]), vector([0, 7])))
    assert (optimizer.result.status, x.tolist()) == ("stalled", pytest.approx([1.5, 7]))
    assert "changing params[0][1] has no effect" in optimizer.result.message


@pytest.mark.parametrize("kind", [LBFGS, LevenbergMarquardt])
def test_bounds_hold_in_other_units(kind):
    low, high, seen = vector([0, 1e-300, 60]), vector([math.inf, 1e-8, 1e3]), []
    problem = Problem(lambda p: decay(seen.append(p.detach().clone()) or p), vector([9e3, 4e-9, 400]))
    optimizer, x = solve(kind, problem, bounds=(low, high))
    assert all(((low <= point) & (point <= high)).all() for point in seen)
    free = solve(LevenbergMarquardt, Problem(lambda p: decay([*p, 60]), vector([9e3, 4e-9])))[1]
    assert (optimizer.result.status, x.tolist()) == ("converged", pytest.approx([*free.tolist(), 60], rel=1e-7))


@pytest.mark.parametrize("kind", [LBFGS, SSBroyden])
def test_rescaling_survives_any_budget_and_a_reload_at_any_moment(kind):
    x, y = variable([9e3, 4e-9, 40]), variable([9e3, 4e-9, 40])
    optimizer, state = kind([x], max_eval=2), None
    for _ in range(200):
        assert len(minimize(optimizer, lambda: decay(x).square().sum()).losses) <= 2
        twin = kind([y], max_eval=2)
        if state is not None:
            twin.load_state_dict(state)
        minimize(twin, lambda: decay(y).square().sum())
        state = twin.state_dict()
        assert torch.equal(x, y)
        if optimizer.result.status != "budget_spent":
            break
    assert (optimizer.result.status, x[1].item()) == ("converged", pytest.approx(3e-9))
    assert torch.equal(x.grad, torch.autograd.grad(decay(x).square().sum(), x)[0])


def test_a_stored_state_in_other_units_goes_on():
    """It holds the decay's weights and state after 3 iterations, and the weights after 3 more."""
    sample = torch.load(SAMPLES / "lbfgs_rescaled_state_v1.pt", weights_only=True)
    optimizer = LBFGS([x := variable(sample["weights"])])
    optimizer.load_state_dict(sample["optimizer"])
    minimize(optimizer, lambda: decay(x).square().sum())
    torch.testing.assert_close(x.data, sample["next_weights"], rtol=1e-9, atol=0)


@pytest.mark.parametrize("kind", [LBFGS, SSBroyden])
def test_tolerances_keep_their_units_after_rescaling(kind):
    optimizer, x = solve(kind, Problem(decay, vector([9e3, 4e-9, 40])), tolerance_grad=1e9)
    (gradient,) = torch.autograd.grad(decay(x.requires_grad_()).square().sum(), x)
    assert "tolerance_grad" in optimizer.result.message
    assert 1e2 < gradient.abs().max() <= 1e9


@EVERY
@pytest.mark.parametrize(
    ("error", "listed"), [(torch.linalg.LinAlgError, ()), (ValueError, ValueError), (KeyError, [LookupError])]
)
def test_errors_at_a_trial_are_backed_away_from(kind, error, listed):
    failures = []

    def residuals(x):
        if x < 0.01 or (x < 0.5 and len(failures) < 2):
            failures.append(x.item())
            raise error
        return 1 / (x + 1) - 1 / 1.02

    optimizer, x = solve(kind, Problem(residuals, vector([0.9])), back_away_from=listed)
    assert (len(failures) >= 2, optimizer.result.status, x.item()) == (True, "converged", pytest.approx(0.02))
    with pytest.raises(error):
        solve(kind, Problem(residuals, vector([0.0])), back_away_from=listed)


def test_only_types_of_errors_can_be_listed():
    with pytest.raises(TypeError, match="types of errors"):
        LBFGS([variable([1])], back_away_from=["ValueError"])


def test_a_gaussian_process_in_float32(solver):
    x = torch.linspace(0, 1, 60)
    y, logs, failures = (6 * x).sin(), variable([-2, -2], torch.float32), []

    def loss():
        kernel = (-((x[:, None] - x) / logs[0].exp()).square()).exp() + logs[1].exp().square() * torch.eye(60)
        failures.append(bool(torch.linalg.cholesky_ex(kernel).info))
        lower = torch.linalg.cholesky(kernel)
        return y @ torch.cholesky_solve(y[:, None], lower)[:, 0] / 2 + lower.diag().log().sum()

    closure = minimize(solver([logs]), loss, steps=3)
    assert any(failures)
    assert loss() < closure.losses[0] - 100


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_loop_that_waits_for_one_iteration_ends(solver, dtype):
    x, counts = variable([-1.2, 1], dtype), [0]
    optimizer = solver([x], max_iter=50)
    while len(counts) < 8 and (len(counts) < 2 or counts[-1] != counts[-2] + 1):
        minimize(optimizer, lambda: rosenbrock(x) + x.sum().sin())
        counts.append(optimizer.state_dict()["state"][0]["n_iter"])
    assert len(counts) < 8
    assert optimizer.result.status != "budget_spent"


def test_lbfgs_passes_for_torchs():
    assert isinstance(LBFGS([variable([1])]), torch.optim.LBFGS)


@pytest.mark.parametrize(
    ("kind", "option"),
    [
        (Adan, {"bounds": (0, 1)}),
        (AdamW, {"momentum": 0.9}),
        (AdamW, {"weight_deacy": 0.1}),
        (LBFGS, {"weight_decay": 0.1}),
        (SSBroyden, {"history_size": 5}),
        (LevenbergMarquardt, {"maximize": True}),
    ],
)
def test_an_option_that_would_be_ignored_is_told(kind, option, recwarn):
    with pytest.warns(UserWarning, match=f"no option {next(iter(option))!r}"):
        kind([{"params": [variable([1])], **option}])
    recwarn.clear()
    kind([{"params": [variable([1])], "weight_decay": 0.0, "name": "head", "initial_lr": 1, "lr_scale": 2}])
    assert not recwarn


@EVERY
@pytest.mark.parametrize("draw", [lambda: torch.rand(()), np.random.rand])
def test_a_random_closure_is_told_once(kind, draw):
    with pytest.warns(UserWarning, match="draws random numbers") as told:
        solve(kind, Problem(lambda x: x - vector([1, 2]) * draw(), vector([5])), steps=3, max_iter=1)
    assert len(told) == 1


@EVERY
@pytest.mark.filterwarnings("error")
def test_draws_that_change_nothing_are_not_told(kind):
    problem = Problem(lambda x: (x - vector([1, 2, 6]))[torch.randperm(3)], vector([5]))
    assert solve(kind, problem)[1].item() == pytest.approx(3)


@EVERY
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_keeps_the_result(kind, clone):
    optimizer, _ = solve(kind, Problem(decay, vector([9e3, 4e-9, 40])), back_away_from=KeyError)
    assert (clone(optimizer).result, KeyError in clone(optimizer).back_away_from) == (optimizer.result, True)


def test_an_exception_while_maximizing_leaves_the_true_gradient():
    x = variable([1.0])
    closure = Closure(optimizer := LBFGS([x], maximize=True), lambda: 1 / (len(closure.points) < 2) * -(x @ x))
    with pytest.raises(ZeroDivisionError):
        optimizer.step(closure)
    assert (x.item(), x.grad.item()) == (1, -2)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_refusals_heed_an_address_space_limit():
    script = """
import resource, pytest, torch, surestep
x = torch.zeros(20_000, dtype=torch.float64, requires_grad=True)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, resource.RLIM_INFINITY))
pytest.raises(MemoryError, surestep.SSBroyden, [x]).match("Use LBFGS")
pytest.raises(MemoryError, surestep.LevenbergMarquardt([x]).step, lambda: x - 1).match("LBFGS")
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
