"""The guarantees of one step, its budgets and tolerances, and its result."""

import contextlib
import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from surestep.optim.solvers import LBFGS, SSBroyden
from tests.support.closures import Closure, minimize, rosenbrock, variable
from tests.support.modes import host_reads


def test_returns_the_first_loss_and_reports_the_last(solver):
    x = variable([-1.2, 1])
    optimizer = solver([x], max_iter=7)
    assert optimizer.result is None
    closure, returned = Closure(optimizer, lambda: rosenbrock(x)), []

    def recording():
        returned.append(closure())
        return returned[-1]

    with torch.no_grad():
        assert optimizer.step(closure=recording) is returned[0]
    result = optimizer.result
    assert (result.loss, result.iterations, result.evaluations) == (rosenbrock(x).item(), 7, len(returned))
    assert result.status == "budget_spent"
    assert (optimizer.state[x]["n_iter"], optimizer.state[x]["func_evals"]) == (7, len(returned))


def test_closure_may_return_a_float(solver):
    x = variable([-1.2, 1])
    optimizer = solver([x], max_iter=100)
    closure = Closure(optimizer, lambda: rosenbrock(x))
    assert optimizer.step(lambda: closure().item()) == closure.losses[0]
    assert optimizer.result.loss < 1e-20


@pytest.mark.parametrize("returned", [None, torch.ones(2), torch.tensor(1j)])
def test_closure_must_return_a_number(solver, returned):
    with pytest.raises(TypeError, match="one real number"):
        solver([variable([1.0])]).step(lambda: returned)


@given(
    seed=st.integers(0, 10**6),
    lr=st.sampled_from([1e-3, 1, 1e3]),
    max_eval=st.integers(2, 12),
    failing_call=st.integers(2, 40),
    noise=st.sampled_from([0, 0.5]),
)
def test_never_ends_worse_than_it_began(solver, seed, lr, max_eval, failing_call, noise):
    torch.manual_seed(seed)
    x = variable(torch.randn(3), torch.float32)
    optimizer = solver([x], lr=lr, max_eval=max_eval)

    def loss():
        value = (5 * x).sin().sum() + x.square().sum() - (4 - x.square().max()).sqrt().where(x.abs().max() > 1.5, 0)
        return value + noise * (x - x.detach()).sum()  # a wrong gradient

    def failing():
        if len(closure.losses) + 1 == failing_call:
            closure.losses.append(None)
            raise KeyboardInterrupt
        return closure()

    x.detach().clamp_(-1.4, 1.4)
    closure = Closure(optimizer, loss)
    for _ in range(4):
        before, calls = loss().item(), len(closure.losses)
        with contextlib.suppress(KeyboardInterrupt):
            optimizer.step(failing)
        assert optimizer.result.loss == loss().item() <= before
        assert len(closure.losses) - calls <= max_eval


@pytest.mark.parametrize("failing_call", [2, 3, 6, 11])
def test_an_exception_leaves_the_last_accepted_point(solver, failing_call):
    x = variable([-1.2, 1])
    optimizer = solver([x], max_iter=100)
    closure = Closure(optimizer, lambda: rosenbrock(x) if len(closure.points) != failing_call else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(closure)
    assert optimizer.result.status == "interrupted"

    twin = variable([-1.2, 1])
    minimize(solver([twin], max_iter=optimizer.result.iterations), lambda: rosenbrock(twin))
    assert torch.equal(x, twin)
    optimizer.step(closure)
    torch.testing.assert_close(x, torch.ones_like(x))


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda x: x.sum() * math.nan, "non-finite point: found nan in the loss"),
        (lambda x: x.sum() + math.inf, "non-finite point: found inf in the loss"),
        (lambda x: (x - x.detach()).sqrt().sum(), "non-finite point: found inf in the gradient"),
        (lambda x: x @ torch.ones(7), "dot|size"),
    ],
)
def test_a_failed_start_changes_nothing(solver, loss, message, warm):
    x = variable([-1.2, 1])
    optimizer = solver([x], max_iter=5)
    minimize(optimizer, lambda: rosenbrock(x), steps=warm)
    weights, state, result = x.clone(), copy.deepcopy(optimizer.state_dict()["state"]), optimizer.result
    with pytest.raises(RuntimeError, match=message):
        minimize(optimizer, lambda: loss(x))
    torch.testing.assert_close((x, optimizer.state_dict()["state"].keys() == state.keys()), (weights, True))
    for key in ("history", "inverse_hessian", "n_iter", "func_evals"):
        if warm and key in state[0]:
            torch.testing.assert_close(optimizer.state[x][key], state[0][key], rtol=0, atol=0)
    assert optimizer.result is result


def test_non_finite_weights_are_refused(solver):
    x = variable([1, math.nan])
    with pytest.raises(RuntimeError, match="nan in the weights"):
        minimize(solver([x]), lambda: x[0] ** 2)


def test_gradients_belong_to_the_final_weights(solver):
    x = variable([0.2])
    minimize(solver([x], lr=100, max_eval=2), lambda: (10 * x - x.log()).sum())
    assert (x.item(), x.grad.item()) == (0.2, 5)


@pytest.mark.parametrize("options", [{"max_iter": 0}, {"lr": 0}])
def test_no_iterations(solver, options):
    x = variable([-1.2, 1])
    optimizer = solver([x], **options)
    assert len(minimize(optimizer, lambda: rosenbrock(x)).losses) == 1
    assert (x.tolist(), optimizer.result.iterations, optimizer.result.status) == ([-1.2, 1], 0, "budget_spent")


@pytest.mark.parametrize("max_iter", [1, 2, 3])
def test_each_short_step_makes_all_its_iterations(solver, max_iter):
    x = variable([-1.2, 1])
    optimizer = solver([x], max_iter=max_iter)
    for _ in range(5):
        minimize(optimizer, lambda: rosenbrock(x))
        assert optimizer.result.iterations == max_iter


@pytest.mark.parametrize("options", [{"max_iter": 1}, {"max_eval": 1}, {"max_eval": 3}, {"max_iter": math.inf}])
def test_any_budget_converges(solver, options):
    x = variable([-1.2, 1])
    minimize(solver([x], **options), lambda: rosenbrock(x), steps=120)
    torch.testing.assert_close(x, torch.ones_like(x))


def least_squares(dtype):
    a, b, x = torch.randn(30, 10).to(dtype), torch.randn(30).to(dtype), variable([0] * 10, dtype)
    return x, lambda: (a @ x - b).square().sum()


@pytest.mark.parametrize(
    ("dtype", "tolerance", "status", "words"),
    [
        (torch.float64, None, "converged", "gradient"),
        (torch.float32, 1e-2, "converged", "tolerance_grad"),
        (torch.float32, None, "converged", "use float64"),
        (torch.float32, 1e-12, "stalled", "use float64"),
        (torch.float64, 1e-30, "stalled", "float64 already"),
    ],
)
def test_status(solver, dtype, tolerance, status, words):
    x, loss = least_squares(dtype)
    optimizer = solver([x], max_iter=1000, tolerance_grad=tolerance)
    minimize(optimizer, loss)
    assert optimizer.result.status == status
    assert words in optimizer.result.message
    assert optimizer.result.evaluations < 100 + 3 * len(x)  # The test of a minimum needs three for each variable.


def test_shrinking_the_loss_between_steps_is_not_convergence(solver):
    x, loss = least_squares(torch.float32)
    optimizer = solver([x], max_iter=1)
    minimize(optimizer, lambda: 1e10 * loss())
    optimizer.param_groups[0].update(max_iter=1000, max_eval=None)
    minimize(optimizer, loss)
    assert (optimizer.result.status, x.grad.abs().max() < 1e-3) == ("converged", True)


def test_a_rejected_trial_takes_no_gradient_away(solver):
    x, y = variable([2.0]), variable([0.0])
    optimizer = solver([x, y], lr=100, max_eval=2)
    minimize(optimizer, lambda: (x - 1) ** 2 + ((y - 1) ** 2 if x > 1 else 1))
    assert (x.item(), y.item(), x.grad.item(), y.grad.item()) == (2, 0, 2, -2)


def test_a_wrong_gradient_stalls(solver):
    x = variable([1.0])
    optimizer = solver([x], max_iter=1000)
    minimize(optimizer, lambda: (2 * x.detach() ** 2 - x**2).sum())
    assert (x.item(), optimizer.result.status) == (1, "stalled")
    assert "the gradient is wrong" in optimizer.result.message


def test_tolerance_grad_stops_at_the_first_point_within_it(solver):
    x, loss = least_squares(torch.float64)
    optimizer = solver([x], max_iter=100, tolerance_grad=1e-3)
    minimize(optimizer, loss)
    assert x.grad.abs().max() <= 1e-3
    x.detach().zero_()
    minimize(solver([x], max_iter=optimizer.result.iterations - 1), loss)
    assert x.grad.abs().max() > 1e-3


@pytest.mark.parametrize(("scale", "moves"), [(1e-10, False), (1e-8, False), (1e-4, True), (1, True)])
def test_given_tolerances_are_absolute_as_in_torch(solver, scale, moves):
    for make in (solver, torch.optim.LBFGS):
        x = variable([-1.2, 1])
        minimize(make([x], tolerance_grad=1e-7, tolerance_change=1e-9), lambda x=x: scale * rosenbrock(x))
        assert (x.tolist() != [-1.2, 1]) == moves


def test_tolerance_change_stops_early(solver):
    x, loss = least_squares(torch.float64)
    optimizer = solver([x], max_iter=100, tolerance_change=1e-3)
    minimize(optimizer, loss)
    assert "tolerance_change" in optimizer.result.message
    assert 1e-5 < x.grad.abs().max() < 1


def test_without_a_line_search_the_step_is_lr():
    x = variable([10.0])
    closure = minimize(LBFGS([x], lr=0.5, max_iter=3, line_search_fn=None), lambda: x.square().sum())
    assert torch.cat(closure.points).tolist() == pytest.approx([10, 9.5, 4.75, 2.375])


def test_schedulers_and_hooks(solver):
    x = variable([-1.2, 1])
    optimizer, calls = solver([x], lr=torch.tensor(1.0), max_iter=30), []
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 2))
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    for _ in range(4):
        minimize(optimizer, lambda: rosenbrock(x))
        scheduler.step()
    assert calls == ["before", "after"] * 4
    torch.testing.assert_close(x, torch.ones_like(x))


@pytest.mark.parametrize("factor", [1e-20, 1, 1e20])
def test_the_loss_and_the_weights_may_change_between_steps(solver, factor):
    x = variable([0] * 5, torch.float32)
    optimizer = solver([x], max_iter=60)
    for scale in (1, factor, 1):
        target, curvature = torch.randn(5), torch.rand(5) + 0.1
        x.detach().add_(1)
        minimize(optimizer, lambda: scale * (curvature * (x - target) ** 2).sum())  # noqa: B023
        torch.testing.assert_close(x, target)


def test_defaults_of_device_and_dtype_play_no_part(solver):
    def run(context):
        x = variable([-1.2, 1], torch.float32)
        bounds = {} if solver is SSBroyden else {"bounds": (None, torch.full((2,), 0.9, dtype=torch.float32))}
        y = variable([3], torch.float32)
        with context:
            minimize(solver([{"params": [x], **bounds}, {"params": [y], "lr": 0.5}]), lambda: rosenbrock(x) + y @ y, 2)
        return x

    expected = run(contextlib.nullcontext())
    torch.set_default_dtype(torch.float64)
    try:
        assert torch.equal(run(torch.device("meta")), expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_needs_no_float64(solver, like_mps):
    x = variable([-1.2, 1], torch.float32)
    minimize(solver([x], max_iter=100), lambda: rosenbrock(x))
    torch.testing.assert_close(x, torch.ones(2))


@pytest.mark.parametrize(("bounds", "per_iteration"), [(None, 2), ((-1.5, 0.8), 5)])
@pytest.mark.parametrize("history_size", [3, 30])
def test_few_host_reads(bounds, per_iteration, history_size):
    x = variable([-1.2, 0.5] * 20)
    optimizer = LBFGS([x], max_iter=30, history_size=history_size, bounds=bounds)

    def closure():
        optimizer.zero_grad()
        loss = rosenbrock(x) + (x.cumsum(0) ** 2).sum()
        loss.backward()
        return loss

    with host_reads() as reads:
        optimizer.step(closure)
    assert optimizer.result.iterations >= 25
    assert 0 < len(reads) <= 8 + per_iteration * optimizer.result.iterations + 2 * optimizer.result.evaluations
