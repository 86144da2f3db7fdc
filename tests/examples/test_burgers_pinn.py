import json
import math

import pytest
import torch

from examples import burgers_pinn
from examples.burgers_pinn import NU


def residual_by_autograd(solution, x, t):
    x, t = x.clone().requires_grad_(), t.clone().requires_grad_()
    u = solution(x, t)
    u_x, u_t = torch.autograd.grad(u.sum(), (x, t), create_graph=True)
    return u_t + u * u_x - NU * torch.autograd.grad(u_x.sum(), x)[0]


@pytest.fixture
def points():
    x, t = torch.rand(2, 300, dtype=torch.float64)
    return (2 * x - 1) ** 5, t  # crowded at the shock


def test_the_residual_matches_differences(points):
    (x, t), model, h = points, burgers_pinn.Solution(), 1e-4

    def differences(at, h):
        u = model(at)
        along_x, along_t = h * torch.eye(2, dtype=at.dtype)
        left, right = model(at - along_x), model(at + along_x)
        u_t = (model(at + along_t) - model(at - along_t)) / 2 / h
        return u_t + u * (right - left) / 2 / h - NU * (right - 2 * u + left) / h**2

    at = torch.stack([x, t], 1)
    extrapolated = (4 * differences(at, h / 2) - differences(at, h)) / 3
    torch.testing.assert_close(model.residual(at), extrapolated, rtol=0, atol=1e-6)


def test_half_of_the_domain_stands_for_the_whole(points):
    model, at = burgers_pinn.Solution(), torch.stack(points, 1)
    torch.testing.assert_close(model.residual(at * torch.tensor([-1, 1])), -model.residual(at))


def test_the_exact_solution_solves_the_problem(points):
    x, t = points
    exact = burgers_pinn.exact_solution
    assert residual_by_autograd(exact, x, t).abs().max() < 1e-9
    torch.testing.assert_close(exact(x, 0 * t), -torch.sin(math.pi * x), rtol=0, atol=1e-14)
    assert exact(x.sign(), t).abs().max() < 1e-14


def test_quick_mode(tmp_path, capsys):
    plot, log = tmp_path / "plot.png", tmp_path / "log.jsonl"
    runs = burgers_pinn.main(["--quick", "--compare", "--iterations", "20", "--plot", str(plot), "--log", str(log)])
    *_, adam, _, solver = map(json.loads, log.read_text().splitlines())
    assert (adam["step"], solver["status"]) == (300, "budget_spent")
    for run in runs.values():  # So few iterations pin the shock only roughly, so the loss says more than the error.
        assert burgers_pinn.mean_square(run.model, run.lattice(1000)) < adam["loss"] / 2
    assert list(runs) == ["LevenbergMarquardt", "torch LBFGS"]
    assert "relative L2 error" in capsys.readouterr().out
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_iterations_need_not_fill_a_step():
    assert list(burgers_pinn.Training(20).run_solver("SSBroyden", 3, compile=False)) == [3]


def test_a_plot_that_cannot_be_drawn_is_refused_before_training(tmp_path, capsys):
    with pytest.raises(SystemExit):
        burgers_pinn.main(["--quick", "--plot", str(tmp_path / "plot.doc")])
    assert "--plot must name" in capsys.readouterr().err
