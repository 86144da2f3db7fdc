"""Our solvers under DDP, against one process that has all the rows."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

from surestep import LBFGS, LevenbergMarquardt, PerRow, TrainStep
from tests.ranks.common import assert_same_weights, gathered, wrapped
from tests.support.compiling import slope
from tests.support.steps import column, mse


def residuals(model, x, y):
    return [PerRow(lambda x: slope(model(x.requires_grad_()), x)[:, 0] - 1, x), model(x) - y]


def least_squares_match_one_process(width, rows, in_a_step):
    """The three sizes are solved by QR, by JᵀJ and by JJᵀ. The first rank has few rows."""
    torch.manual_seed(0)
    alone = nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, 1)).double()
    x, y = torch.randn(rows, 3).double().split(2, 1)
    own = slice(3) if dist.get_rank() == 0 else slice(2 + dist.get_rank(), None, dist.get_world_size() - 1)
    model = wrapped(copy.deepcopy(alone), "ddp")
    optimizer, reference = (LevenbergMarquardt(each.parameters(), max_iter=2) for each in (model, alone))
    step = TrainStep(model, optimizer, residuals) if in_a_step else None
    for _ in range(2):
        loss = step(x[own], y[own]).loss if step else optimizer.step(lambda: residuals(model, x[own], y[own]))
        assert loss.item() == pytest.approx(reference.step(lambda: residuals(alone, x, y)).item(), rel=1e-7)
    assert_same_weights([model], alone, 1e-6)
    assert len(set(gathered(repr((optimizer.result, [p.tolist() for p in model.parameters()]))))) == 1
    if not in_a_step:  # DDP averages again afterwards.
        model.zero_grad()
        model(x[own]).sum().backward()
        assert len(set(gathered(repr(model.module[0].weight.grad.tolist())))) == 1


def a_trial_that_fails_on_one_rank(kind, error):
    """All ranks back away from a failed factorization, and all raise another error."""
    model, failures = wrapped(nn.Linear(1, 1, bias=False).double(), "ddp"), []
    nn.init.ones_(model.module.weight)

    def loss_fn(model, x, y):
        if dist.get_rank() == 1 and model.module.weight < 0.9 and not failures:
            failures.append(None)
            if error == "inf":
                return torch.tensor(math.inf)
            raise torch.linalg.LinAlgError if error == "factorization" else KeyError
        return mse(model, x, y) if kind == "LBFGS" else model(x) - y

    optimizer = (LBFGS if kind == "LBFGS" else LevenbergMarquardt)(model.parameters())
    step, batch = TrainStep(model, optimizer, loss_fn), column(1, 0.2 * dist.get_rank()).double()[:, None]
    if error == "other":
        with pytest.raises((KeyError, RuntimeError)):
            step(*batch)
        assert model.module.weight == 1
    step(*batch)
    assert gathered(len(failures))[1] == 1
    assert model.module.weight.item() == pytest.approx(0.1 * (dist.get_world_size() - 1))


def all_ranks_leave_a_saddle_for_the_same_minimum(kind):
    """Two decays start out equal. Each rank has its own rows, and hides some of them."""
    t = torch.linspace(0, 4, 24, dtype=torch.float64)
    y = 3 * (-4 * t).exp() + 2 * (-0.5 * t).exp() + 0.01 * (50 * t).sin()

    class Decays(nn.Module):
        def __init__(self):
            super().__init__()
            self.p = nn.Parameter(torch.ones(4, dtype=torch.float64))

        def forward(self, t):
            return self.p[0] * (-self.p[1] * t).exp() + self.p[2] * (-self.p[3] * t).exp()

    def loss_fn(model, t, y):
        misfit = (model(t) - y) * (t < 3)
        return misfit.square().mean() if kind == "LBFGS" else misfit

    model, own = wrapped(Decays(), "ddp"), slice(dist.get_rank(), None, dist.get_world_size())
    optimizer = (LBFGS if kind == "LBFGS" else LevenbergMarquardt)(model.parameters(), max_iter=200)
    assert TrainStep(model, optimizer, loss_fn)(t[own], y[own]).status == "converged"
    assert len(set(gathered(repr((optimizer.result, model.module.p.tolist()))))) == 1
    alone = Decays()
    alone.load_state_dict(model.module.state_dict())
    (reference := LevenbergMarquardt(alone.parameters())).step(lambda: (alone(t) - y)[t < 3])
    assert reference.result.loss < 1e-3
    assert_same_weights([model], alone, 1e-6)
    if kind != "LBFGS":
        torch.testing.assert_close(optimizer.covariance(), reference.covariance(), rtol=1e-5, atol=0)


def a_removable_singularity_on_one_rank():
    """Only the first rank has the row with t = 0."""

    class Stretched(nn.Module):
        def __init__(self):
            super().__init__()
            self.p = nn.Parameter(torch.tensor([2, 1, 0.5], dtype=torch.float64))

        def forward(self, t):
            return self.p[0] * (-((t / self.p[1]) ** self.p[2])).exp()

    t = torch.linspace(0, 5, 20, dtype=torch.float64)[dist.get_rank() :: dist.get_world_size()]
    model = wrapped(Stretched(), "ddp")
    step = TrainStep(model, LevenbergMarquardt(model.parameters()), lambda model, t, y: model(t) - y)
    assert step(t, 3 * (-((t / 1.5) ** 0.7)).exp()).status == "converged"
    assert model.module.p.tolist() == pytest.approx([3, 1.5, 0.7])
