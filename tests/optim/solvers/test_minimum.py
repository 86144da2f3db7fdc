"""A solver converges only where the loss rises on all sides. Elsewhere it goes on down, or names the cause."""

import math

import pytest
import scipy.optimize
import torch
from torch import distributions, nn

from benchmarks.least_squares import solve
from benchmarks.least_squares_problems import Problem, beale, vector
from benchmarks.minima import KINDS, outcomes
from benchmarks.minima_fits import FAMILIES, generated
from benchmarks.minima_judge import judge
from surestep import LBFGS, LevenbergMarquardt, SSBroyden
from tests.optim.solvers.test_state import SAMPLES, through_a_file
from tests.support.closures import minimize, variable

EVERY = pytest.mark.parametrize("kind", KINDS)
TIMES = torch.linspace(0, 5, 30, dtype=torch.float64)
NOISE = 0.02 * (40 * TIMES**2).sin()


def fit(kind, residuals, start, dtype=torch.float64, **options):
    optimizer, x = solve(kind, Problem(residuals, vector(start).to(dtype)), **{"max_iter": 1000} | options)
    return optimizer.result, x


def lowest(residuals, start):
    return 2 * scipy.optimize.least_squares(lambda p: residuals(vector(p)).numpy(), start, xtol=1e-14).cost


def decay(p):
    return p[0] * (-p[1] * TIMES.to(p[0])).exp() + p[2] - (3 * (-1.2 * TIMES).exp() + 0.5 + NOISE).to(p[0])


def two_decays(p):
    data = 3 * (-4 * TIMES).exp() + 2 * (-0.5 * TIMES).exp() + NOISE
    return p[0] * (-p[1] * TIMES.to(p)).exp() + p[2] * (-p[3] * TIMES.to(p)).exp() - data.to(p)


def gaussian(p):
    return p[0] * (-((torch.arange(25, 32) - p[1]) ** 2) / (2 * p[2] ** 2)).exp() - vector([1, 2, 4, 5, 4, 2, 1])


def test_a_part_of_the_study():
    rows = [row for seed in range(len(FAMILIES)) for row in outcomes([seed], [KINDS[seed % 3]])]
    stopped = [(status == "converged", verdict) for *_, status, verdict in rows if status != "budget_spent"]
    assert {pair for pair in stopped if pair[1] != "zero"} == {(True, "minimum"), (False, "no minimum")}


@pytest.mark.parametrize(("seed", "expected"), [(27645, ("stalled", "no minimum")), (27915, ("converged", "minimum"))])
def test_hard_cases_of_the_study(seed, expected):
    """A flat valley that ends on a bound, and a true minimum with an amplitude of 3e-31."""
    assert next(outcomes([seed], [LevenbergMarquardt]))[3:] == expected


def test_the_judge_knows_closed_forms():
    seed = list(FAMILIES).index("quintic")
    quintic = next(each for each in map(generated, range(seed, 999, len(FAMILIES) + 1)) if each.dtype == "float64")
    block = quintic.blocks[0]._replace(low=[-math.inf] * 6, high=[math.inf] * 6)
    block = block._replace(data=block.data + NOISE[:20].numpy())
    best = torch.linalg.lstsq(torch.linalg.vander(vector(block.times), N=6), vector(block.data)).solution.numpy()
    quintic = quintic._replace(blocks=[block])
    verdicts = [judge(quintic, (best * quintic.units * factor).tolist()) for factor in (1, 1.00001)]
    assert verdicts == ["minimum", "no minimum"]


@EVERY
@pytest.mark.parametrize(("residuals", "start", "best"), [(gaussian, [1, 1, 1], 0.161), (beale, [100, 100], 0)])
def test_a_run_towards_infinity_is_not_converged(kind, residuals, start, best):
    result, _ = fit(kind, residuals, start)
    assert (result.status == "converged") == (result.loss == pytest.approx(best, abs=1e-3))


def test_the_shape_of_the_parameters_plays_no_part():
    def run(shape):
        parameters = [variable(value).detach().reshape(shape).requires_grad_() for value in (1, 1000, 1)]
        (optimizer := LevenbergMarquardt(parameters, max_iter=1000)).step(lambda: decay(parameters))
        return optimizer.result

    assert run((1, 1)) == run(())
    assert (run(()).status, run(()).loss) == ("converged", pytest.approx(lowest(decay, [3, 1, 1])))


@pytest.mark.parametrize("width", [2, 8])
def test_a_saturated_network_is_not_converged(width):
    net = nn.Sequential(nn.Linear(1, width), nn.Tanh(), nn.Linear(width, 1)).double()
    optimizer = LevenbergMarquardt(net.named_parameters(), max_iter=30)
    optimizer.step(lambda: net(2000 + TIMES[:, None])[:, 0] - TIMES.sin())
    assert optimizer.result.status == "budget_spent" or "0.weight[" in optimizer.result.message


@EVERY
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_saddle_is_left_for_the_minimum(kind, dtype):
    result, _ = fit(kind, two_decays, [1, 1, 1, 1], dtype)
    assert (result.status, result.loss) == ("converged", pytest.approx(lowest(two_decays, [3, 4, 2, 1]), rel=1e-4))


@pytest.mark.parametrize(
    ("loss", "start", "best"),
    [
        (lambda x: x[0] ** 2 - x[1] ** 2 + x[1] ** 4, [0, 0], -1 / 4),
        (lambda x: (x**3 + x**4).sum(), [0], -27 / 256),
        (lambda x: x.prod() + (x**4).sum(), [0, 0, 0], -1 / 256),
        (lambda x: 1 + (x**4).sum() - 3 * (x**2).prod() + (x**6).sum(), [0, 0], 26 / 27),
        (lambda x: (x[2:] - 1).square().sum() + (x[0] * x[1] - 1) ** 2 + x[:2].square().sum() / 2, [0] * 3000, 3 / 4),
        (lambda x: ((x - 1) ** 4).sum() + 1, [3], 1),
        (lambda x: ((x - 1).cosh() - 1).sum(), [3, 2], 0),
        (lambda x: x.square().sum(), [0, 0], 0),
    ],
)
def test_level_points_of_any_order(loss, start, best):
    optimizer = LBFGS([x := variable(start)], max_iter=1000)
    minimize(optimizer, lambda: loss(x))
    assert (optimizer.result.status, optimizer.result.loss) == ("converged", pytest.approx(best))


@pytest.mark.parametrize(("kind", "size"), [(LevenbergMarquardt, 40), (LBFGS, 40), (LBFGS, 3000)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("first", [lambda x: x.tanh() - 2, lambda x: 1 / x + 1, lambda x: x - 2])
def test_one_of_many_parameters_on_a_plateau(kind, size, dtype, first):
    targets = torch.randn(size - 1, dtype=dtype)
    result, x = fit(kind, lambda x: torch.cat([first(x[:1]), x[1:] - targets, x[1:]]), [1] * size, dtype)
    if first(x[0]).abs() < 0.1:
        assert result.status == "converged"
    else:
        assert (result.status, "plateau: changing params[0][0] has" in result.message) == ("stalled", True)


@EVERY
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("combine", [torch.add, torch.mul, torch.hypot])
def test_redundant_parameters_are_named(kind, dtype, combine):
    result, x = fit(kind, lambda p: decay([combine(p[0], p[3]), p[1], p[2]]), [1, 1, 1, 2], dtype)
    assert x.abs().max() < 100
    assert (result.status, result.loss) == ("stalled", pytest.approx(lowest(decay, [3, 1, 1]), rel=1e-4))
    assert "changes in params[0][0] and params[0][3] cancel" in result.message


@pytest.mark.parametrize(
    ("loss", "start", "words"),
    [
        (lambda x: -(-((x[0] - 100) ** 2)).exp() + (x[1] - 1) ** 2, [1, 2], "plateau: changing params[0][0] has"),
        (lambda x: ((x - 1) ** 4).sum() + 1, [3, 2], "not as a parabola"),
        (lambda x: x.square().sum() + (x.detach() - 1).square().sum(), [3, 2], "the gradient is wrong"),
        (lambda x: (x[0] * TIMES + x[1] - TIMES - NOISE).abs().sum(), [3, 2], "at a kink"),
        (lambda x: (x[1] - x[0] ** 2) * (x[1] - 2 * x[0] ** 2), [0, 1], "Stalled"),
        (lambda x: torch.where(x < 1, math.inf, x * x).sum(), [1], "but is not finite there"),
        (lambda x: ((-((TIMES / x[0]) ** x[1])).exp() - (-TIMES.sqrt()).exp()).square().sum(), [1, 1], "singularity"),
    ],
)
def test_the_cause_of_a_stall(loss, start, words):
    optimizer = LBFGS([x := variable(start)], max_iter=1000)
    minimize(optimizer, lambda: loss(x))
    assert (optimizer.result.status, words in optimizer.result.message) == ("stalled", True)


@pytest.mark.parametrize(
    ("loss", "start", "best"),
    [
        (lambda x: x.square().sum() - 3 * x.prod(), [0, 0], -1),
        (lambda x: 1 - x.square().sum(), [0], 0),
        (lambda x: 1 + x.square().sum() + x.prod(), [0.5, 0.7], 1),
        (lambda x: 1 + (x - 1e-6).square().sum(), [0.5], 1),
        (lambda x: x.sqrt().sum(), [0.5, 0.7], 0),
    ],
)
def test_a_bound_without_a_slope_is_no_excuse(loss, start, best):
    optimizer = LBFGS([x := variable(start)], max_iter=100, bounds=(0, 1))
    points = torch.stack(minimize(optimizer, lambda: loss(x)).points)
    assert torch.equal(points, points.clamp(0, 1))
    assert (optimizer.result.status, optimizer.result.loss) == ("converged", pytest.approx(best))


@EVERY
def test_a_good_float32_fit_converges_on_any_device(kind, device):
    result, _ = fit(kind, decay, [1, 1, 1], torch.float32)
    assert result.status == "converged"


@pytest.mark.parametrize(
    ("residuals", "start", "dtype"),
    [
        (lambda x: (-x).exp(), [365], torch.float64),
        (lambda x: torch.stack([(-x[0]).exp(), x[1] - 1]), [365, 2], torch.float64),
        (lambda x: x.tanh() - 1, [15], torch.float64),
        (lambda x: x[2] * (x[0] * TIMES.float() + x[1]).sigmoid() - (TIMES > 2).float(), [100, -200, 1], torch.float32),
    ],
)
def test_a_loss_that_vanishes_towards_infinity_is_not_converged(residuals, start, dtype):
    result, _ = fit(LevenbergMarquardt, residuals, start, dtype)
    assert (result.status, "plateau" in result.message) == ("stalled", True)


@pytest.mark.parametrize(
    ("kind", "dtype"), [(LBFGS, torch.float32), (SSBroyden, torch.float32), (SSBroyden, torch.float64)]
)
def test_distant_rounding_is_no_way_down_and_no_rise(kind, dtype):
    """The counts vary too little, so the best fit is Poisson's, at infinity. On the way, huge log-gammas cancel."""
    counts = torch.linspace(2, 4, 40, dtype=dtype).round()
    optimizer = kind([x := variable([1, 0.1], dtype)], max_iter=200)
    minimize(optimizer, lambda: -distributions.NegativeBinomial(x[0].exp(), logits=x[1] - x[0]).log_prob(counts).sum())
    best = -distributions.Poisson(counts.mean()).log_prob(counts).sum().item()
    assert (optimizer.result.status, optimizer.result.loss) == ("stalled", pytest.approx(best, rel=1e-2))


@pytest.mark.parametrize("kind", [LBFGS, SSBroyden])
@pytest.mark.parametrize("seed", range(4))
def test_a_line_search_does_not_follow_rounding(kind, seed):
    """The tails are light, so the best fit is the normal one. Far out, float32 gives about half of its loss."""
    torch.manual_seed(seed)
    data = 2 + 2 * torch.rand(60)
    optimizer = kind([x := variable(torch.rand(2), torch.float32)], max_iter=200, back_away_from=ValueError)
    minimize(optimizer, lambda: -distributions.StudentT(x[0].exp(), x[1], 0.6).log_prob(data).sum())
    best = -distributions.Normal(data.mean(), 0.6).log_prob(data).sum().item()
    assert optimizer.result.loss == pytest.approx(best, rel=1e-2)


def test_a_true_jump_is_still_approached():
    optimizer = LBFGS([x := variable([0.1])], max_iter=200)
    minimize(optimizer, lambda: torch.where(x < 5, -(x**2), 1).sum())
    assert optimizer.result.loss == pytest.approx(-25)


@EVERY
def test_a_distant_point_that_the_closure_refuses_is_left_out(kind):
    def residuals(x):
        return x[0] - vector([1, 2]) + 0 * distributions.Normal(0, x[1].exp()).stddev

    result, _ = fit(kind, residuals, [0, -1])
    assert (result.status, "plateau: changing params[0][1] has" in result.message) == ("stalled", True)


def test_a_large_well_conditioned_fit_converges_in_few_evaluations():
    data = torch.randn(20_000)
    result, _ = fit(LBFGS, lambda x: torch.cat([x - data, x.diff()]), [0] * len(data), torch.float32)
    assert (result.status, result.evaluations < 300) == ("converged", True)


@EVERY
def test_a_run_that_ends_on_its_budget_makes_no_test(kind, monkeypatch):
    monkeypatch.setattr("surestep.optim.solvers.descent.measure_scales", lambda _: pytest.fail("It was begun."))
    net = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1)).double()
    optimizer = kind(net.parameters())
    if kind is LevenbergMarquardt:
        optimizer.step(lambda: net(TIMES[:, None])[:, 0] - TIMES.sin())
    else:
        minimize(optimizer, lambda: (net(TIMES[:, None])[:, 0] - TIMES.sin()).square().sum())
    assert optimizer.result.status == "budget_spent"


@EVERY
def test_the_test_needs_no_float64(kind, like_mps):
    t = torch.linspace(0, 5, 30)
    problem = Problem(lambda p: p[0] * (-((t / p[1]) ** p[2])).exp() - (-t).exp() - t.sin() / 50, torch.ones(3))
    t += 0 if kind is LevenbergMarquardt else 0.1
    assert solve(kind, problem)[0].result.status == "converged"


@EVERY
def test_a_tolerance_says_that_it_is_only_that(kind):
    result, _ = fit(kind, lambda p: 1e-6 * decay(p), [1, 3, 1], tolerance_change=1e-9)
    assert result.message.startswith("Only a tolerance was met")


@EVERY
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_test_spans_steps_and_reloads_bit_for_bit(kind, dtype):
    def step(optimizer, x):
        if kind is LevenbergMarquardt:
            optimizer.step(lambda: two_decays(x))
        else:
            minimize(optimizer, lambda: two_decays(x).square().sum())
        return optimizer.result

    x, y = variable([1, 1, 1, 1], dtype), variable([1, 1, 1, 1], dtype)
    optimizer, twin = kind([x], max_eval=8), kind([y], max_eval=8)
    for _ in range(300):
        saved, twin = through_a_file(twin.state_dict()), kind([y])
        twin.load_state_dict(saved)
        assert (step(optimizer, x), x.tolist()) == (step(twin, y), y.tolist())
        assert optimizer.result.evaluations <= 8
        if optimizer.result.status != "budget_spent":
            break
    assert (step(optimizer, x).status, optimizer.result.evaluations) == ("converged", 2)


def test_a_verdict_does_not_outlast_the_bounds():
    optimizer = LBFGS([x := variable([0.0])], bounds=(0, 0))
    for bounds, best in (((0, 0), 1), ((0, 1), 0)):
        optimizer.param_groups[0]["bounds"] = bounds
        minimize(optimizer, lambda: 1 - x.square().sum(), steps=4)
        assert (optimizer.result.status, optimizer.result.loss) == ("converged", best)


@pytest.mark.parametrize(
    ("kind", "options"),
    [*((kind, {}) for kind in KINDS), (LBFGS, {"bounds": (0, None)}), (LBFGS, {"bounds": (None, 0)})],
)
def test_a_verdict_does_not_outlast_a_loss_that_changes_only_around_the_point(kind, options):
    """Whatever the load, the loss at 0 is 1 and its gradient 0. Above a load of 1/2, that is a maximum."""
    optimizer = kind([x := variable([0.0])], max_iter=100, **options)
    for load, best in ((0.25, 1), (1, 0.75)):

        def residuals(load=load):
            return torch.cat([x, load * x * x - 1])

        if kind is LevenbergMarquardt:
            optimizer.step(residuals)
        else:
            minimize(optimizer, lambda: residuals().square().sum())
        assert (optimizer.result.status, optimizer.result.loss) == ("converged", pytest.approx(best))


def test_a_parameters_name_stays_text():
    optimizer = LevenbergMarquardt([("a", a := variable([1])), ("b\x1b[2J", variable([1]))])
    optimizer.step(lambda: a - vector([1, 2]))
    assert r"changing b\x1b[2J has no effect" in optimizer.result.message


@pytest.mark.parametrize("version", [2, 3])
def test_the_stored_samples_go_on(version):
    """They were saved in the middle of a test at the saddle of x² - y² + y⁴. The older one begins it again."""
    sample = torch.load(SAMPLES / f"lbfgs_state_v{version}.pt", weights_only=True)
    optimizer = LBFGS([x := variable(sample["weights"])])
    optimizer.load_state_dict(sample["optimizer"])
    closure = minimize(optimizer, lambda: x[0] ** 2 - x[1] ** 2 + x[1] ** 4, steps=20)
    assert torch.allclose(closure.points[1], sample["next_trial"], atol=0, rtol=1e-6) == (version == 3)
    assert (optimizer.result.status, optimizer.result.loss) == ("converged", pytest.approx(-0.25))


@EVERY
@pytest.mark.parametrize("start", [1e6, 1e9])
def test_the_rounding_of_parameters_that_cancel_is_no_zero(kind, start):
    times = TIMES.float()
    result, _ = fit(
        kind, lambda p: p[0] * times + p[1] * (3 * times + 1) + p[2] - times.sin(), [start] * 3, torch.float32
    )
    assert result.status == "stalled"
