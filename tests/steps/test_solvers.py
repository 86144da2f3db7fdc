"""Our solvers in TrainStep: residuals as the loss, trials that fail, and what the report and the log show."""

import copy
import json
import math

import pytest
import torch
from torch import nn

from surestep import LBFGS, AdamW, Guard, LevenbergMarquardt, PerRow, SSBroyden, TrainStep
from surestep.cli import main
from tests.support.compiling import cheaply, mlp, points, slope
from tests.support.steps import column, lasting_state, mse, one_weight
from tests.support.tensors import assert_identical

pytestmark = pytest.mark.filterwarnings("error")


def misfit(model, x, y):
    return model(x) - y


def equation_and_data(model, x, y):
    def equation(x):
        return slope(model(x.requires_grad_()), x).sum(1) - 1

    return {"equation": PerRow(equation, x), "data": model(x[:5]) - y[:5]}


def problem():
    return mlp().double(), *(tensor.double() for tensor in points(40)[0])


@pytest.mark.parametrize("loss_fn", [misfit, equation_and_data])
@pytest.mark.parametrize("options", [{}, {"micro_batches": 3, "loss_scale": 1024, "max_grad_norm": 1e-3}])
def test_residuals_give_the_bare_solvers_weights(device, loss_fn, options):
    model, x, y = problem()
    twin = copy.deepcopy(model)
    step = TrainStep(model, LevenbergMarquardt(model.parameters(), max_iter=2), loss_fn, **options)
    bare = LevenbergMarquardt(twin.parameters(), max_iter=2)
    for _ in range(2):
        report = step(x, y)
        assert report.loss.item() == pytest.approx(bare.step(lambda: loss_fn(twin, x, y)).item(), rel=1e-12)
        assert (report.status, report.evaluations) == ("budget_spent", bare.result.evaluations)
    assert_identical(model.state_dict(), twin.state_dict())


def test_terms_are_metrics_and_the_norm_is_the_sums():
    model, x, y = problem()
    step = TrainStep(model, LevenbergMarquardt(model.parameters(), max_iter=1), equation_and_data)
    terms = equation_and_data(model, x, y)
    sums = {"equation": terms["equation"].function(x.clone()).square().sum(), "data": terms["data"].square().sum()}
    norm = nn.utils.get_total_norm(torch.autograd.grad(sum(sums.values()), model.parameters()))
    expected = {name: total.item() for name, total in sums.items()}
    assert step.evaluate([(x, y)]) == pytest.approx(expected | {"loss": sum(expected.values())})
    report = step(x, y)
    assert {name: value.item() for name, value in report.metrics.items()} == pytest.approx(expected)
    assert report.grad_norm.item() == pytest.approx(norm.item())


def test_only_metrics_stand_beside_a_loss_and_the_audit_passes():
    model, x, y = problem()
    expected, optimizer = misfit(model, x, y).square().sum().item(), LevenbergMarquardt(model.parameters(), max_iter=1)
    step = TrainStep(model, optimizer, lambda model, x, y: {"loss": misfit(model, x, y), "level": y.mean()})
    assert step.audit(x, y) == []
    report = step(x, y)
    assert (report.loss.item(), report.metrics["level"].item()) == pytest.approx((expected, y.mean().item()))


def test_a_mean_square_in_place_of_residuals_is_told():
    model, x, y = problem()
    with pytest.warns(UserWarning, match="Return residuals"):
        TrainStep(model, LevenbergMarquardt(model.parameters(), max_iter=1), mse)(x, y)


def test_a_bad_batch_is_skipped_and_a_checkpoint_resumes(device, tmp_path):
    def build():
        model = problem()[0]
        return TrainStep(model, LevenbergMarquardt(model.parameters(), max_iter=2), equation_and_data)

    (_, x, y), step, resumed = problem(), build(), build()
    step(x, y)
    before = lasting_state(step)
    report = step(x, y * math.nan)
    assert (bool(report.skipped), report.status) == (True, None)
    assert_identical(lasting_state(step), before)
    step.save(tmp_path / "checkpoint")
    resumed.load(tmp_path / "checkpoint")
    assert step(x, y).loss == resumed(x, y).loss
    assert_identical(lasting_state(step), lasting_state(resumed))


def test_a_removable_singularity_skips_no_step():
    model = nn.ParameterList([torch.tensor([2, 1, 0.5], dtype=torch.float64)])
    t = torch.linspace(0, 5, 20, dtype=torch.float64)

    def curve(p, t):
        return p[0] * (-((t / p[1]) ** p[2])).exp()

    step = TrainStep(model, LevenbergMarquardt(model.parameters()), lambda model, t, y: curve(model[0], t) - y)
    report = step(t, curve([3, 1.5, 0.7], t))
    assert (report.status, model[0].tolist()) == ("converged", pytest.approx([3, 1.5, 0.7]))


def test_dropout_is_repeated_within_a_step():
    model, (x, y) = mlp(nn.Dropout(0.3)).double(), problem()[1:]
    optimizer, draws = LevenbergMarquardt(model.parameters(), max_iter=5), torch.get_rng_state()
    first = TrainStep(model, optimizer, misfit)(x, y).loss
    torch.set_rng_state(draws)
    assert first > optimizer.result.loss == pytest.approx(misfit(model, x, y).square().sum().item())


def test_a_compiled_jacobian_gives_the_same_weights():
    states = []
    for compiles in (False, True):
        model, x, y = problem()
        optimizer = LevenbergMarquardt(model.parameters(), max_iter=2)
        step = TrainStep(model, optimizer, equation_and_data, compile=compiles)
        with cheaply() as graphs:
            step(x, y)
            step(torch.cat([x + shift for shift in range(4)]), y)
        states.append(model.state_dict())
    torch.testing.assert_close(*states)
    assert len(graphs) == 1


def test_what_least_squares_cannot_use_is_refused():
    optimizer = LevenbergMarquardt((model := mlp()).parameters())
    with pytest.raises(TypeError, match="returns the residuals"):
        TrainStep(model, optimizer)
    with pytest.raises(ValueError, match="leave out precision"):
        TrainStep(model, optimizer, misfit, precision="bf16")
    with pytest.raises((TypeError, ValueError), match="TrainStep"):
        Guard(model, optimizer)


def failed_factorization():
    return torch.linalg.cholesky(-torch.ones(1, 1))


@pytest.mark.parametrize("kind", [LBFGS, SSBroyden, LevenbergMarquardt])
@pytest.mark.parametrize("fail", [lambda: torch.tensor(math.inf), lambda: math.inf, failed_factorization])
def test_a_trial_where_the_loss_is_undefined_is_backed_away_from(kind, fail):
    failures = []

    def loss_fn(model, x, y):
        if model.weight < 0.5 and len(failures) < 2:
            failures.append(None)
            return fail()
        return (misfit if kind is LevenbergMarquardt else mse)(model, x, y)

    weight, step = one_weight(loss_fn, make=kind, dtype=torch.float64)
    report = step(*column(1, 0.1, dtype=torch.float64)[:, None])
    assert (len(failures), bool(report.skipped), weight.item()) == (2, False, pytest.approx(0.1))


@pytest.mark.parametrize(("kind", "loss_fn"), [(LBFGS, mse), (LevenbergMarquardt, misfit)])
def test_a_stall_after_adam_shows_in_the_report_and_the_log(kind, loss_fn, tmp_path, capsys):
    model, log, (x, y) = nn.Linear(2, 1), tmp_path / "log.jsonl", points(30)[0]
    first = TrainStep(model, AdamW(model.parameters()), mse, log=log)(x, y)
    assert (first.status, first.evaluations) == (None, None)
    optimizer = kind(model.parameters(), max_iter=100)
    report = TrainStep(model, optimizer, loss_fn, log=log)(x[:, [0, 0]], y)  # The two weights are redundant.
    count = optimizer.result.evaluations
    assert (report.status, report.evaluations) == ("stalled", count)
    assert "stalled" in repr(report)
    row = json.loads(log.read_text().splitlines()[-1])
    assert (row["status"], row["evaluations"]) == ("stalled", count)
    main(["report", str(log)])
    printed = capsys.readouterr().out
    assert all(part in printed for part in (f"{count} evaluations in 1 step; stalled", "AdamW", kind.__name__))
