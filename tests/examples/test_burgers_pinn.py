import math

import pytest
import torch
from rich.progress import Progress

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


def test_the_residual_matches_autograd(points):
    model = burgers_pinn.Solution()
    torch.testing.assert_close(model.residual(*points), residual_by_autograd(model, *points), rtol=0, atol=1e-12)


def test_the_exact_solution_solves_the_problem(points):
    x, t = points
    exact = burgers_pinn.exact_solution
    assert residual_by_autograd(exact, x, t).abs().max() < 1e-9
    torch.testing.assert_close(exact(x, 0 * t), -torch.sin(math.pi * x), rtol=0, atol=1e-14)
    assert exact(x.sign(), t).abs().max() < 1e-14


def test_quick_mode(tmp_path, capsys):
    runs = burgers_pinn.main(["--quick", "--compare", "--plot", str(tmp_path / "plot.png")])
    ours, theirs = runs["SSBroyden"], runs["torch LBFGS"]
    assert ours.evaluations <= theirs.evaluations <= ours.evaluations + 2
    # So few points pin the shock only roughly, so the loss says more than the error.
    assert ours.record_error() < 0.7 * ours.errors[200]
    assert ours.closure() < theirs.closure() / 3
    assert "relative L2 error" in capsys.readouterr().out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_iterations_need_not_fill_a_step():
    (evaluations,) = burgers_pinn.run_ssbroyden(burgers_pinn.Training(20), 3, Progress(disable=True))
    assert 3 < evaluations < 20


def test_a_plot_that_cannot_be_drawn_is_refused_before_training(tmp_path, capsys):
    with pytest.raises(SystemExit):
        burgers_pinn.main(["--quick", "--plot", str(tmp_path / "plot.doc")])
    assert "--plot must name" in capsys.readouterr().err
