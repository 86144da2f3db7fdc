"""A loss of several terms, stated and in plain torch."""

import torch
from torch import nn

from surestep import Loss
from tests.support.cuda import seeded


def fresh():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()


def data(rows, seed=0):
    generator = seeded(seed)
    x, y = (torch.randn(rows, width, generator=generator, dtype=torch.float64) for width in (3, 1))
    return x, y, (torch.rand(rows, generator=generator) < 0.5).index_fill(0, torch.tensor([rows - 1]), True)


def errors(model, x, y):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad((energy := model(x)).sum(), x, create_graph=True)
    return (energy - y).square(), (slope - y).square()


def stated(model, x, y, mask):
    energy, force = errors(model, x, y)
    return {
        "energy": Loss(mean=energy.mean()),
        "force": Loss(mean=force[mask].mean(), count=mask.sum()),
        "total": Loss(sum=0.1 * energy.sqrt().sum()),
        "share": mask.double().mean(),
    }


def gradient(model):
    return torch.cat([param.grad.flatten() for param in model.parameters()])


def whole_batch(model, x, y, mask):
    energy, force = errors(model, x, y)
    terms = {"energy": energy.mean(), "force": force[mask].mean(), "total": 0.1 * energy.sqrt().sum()}
    grads = torch.autograd.grad(sum(terms.values()), list(model.parameters()))
    metrics = {name: value.item() for name, value in terms.items()} | {"share": mask.double().mean().item()}
    return torch.cat([grad.flatten() for grad in grads]), metrics
