"""Compiled steps beside eager ones."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch import nn

from surestep import TrainStep
from surestep._torch import compiler
from tests.support.cuda import seeded
from tests.support.findings import told
from tests.support.steps import mse

whole_graphs = pytest.mark.skipif(not compiler.traces_autograd(), reason="this torch cannot trace autograd.grad")


@contextlib.contextmanager
def cheaply(with_inductor=False):
    """Trace as Inductor does, but run the operations one by one. Yield a list of the graphs so far."""
    found, inductor = [], compiler.inductor

    def backend(graph, inputs, options):
        run = (
            inductor(graph, inputs, options)
            if with_inductor
            else torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        )
        found.append(graph)
        return run

    with mock.patch.object(compiler, "inductor", backend):
        yield found


def mlp(*between, inputs=2, outputs=1):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(inputs, 5), nn.Tanh(), *between, nn.Linear(5, outputs))


def points(*rows):
    generator = seeded(1)
    return [(torch.randn(n, 2, generator=generator), torch.randn(n, 1, generator=generator)) for n in rows]


def slope(u, x):
    return torch.autograd.grad(u.sum(), x, create_graph=True)[0]


def burgers(model, x, y):
    x.requires_grad_()
    first = slope(u := model(x), x)
    return (first[:, 1:] + u * first[:, :1] - 0.1 * slope(first[:, 0], x)[:, :1] - y).square().mean()


def advection(model, x, y):
    """For models with BatchNorm, which has no third derivative."""
    x.requires_grad_()
    first = slope(u := model(x), x)
    return (first[:, 1:] + u * first[:, :1] - y).square().mean()


def branches(model, x, y):
    loss = mse(model, x, y)
    if loss > 1:
        return loss / 2
    return loss


def sgd(params):
    return torch.optim.SGD(params, lr=0.1, momentum=0.5)


def train(model, loss_fn, batches, *, make=sgd, between=None, call=None, **options):
    """Return the reports, the final state, the random stream's next number, and what was told."""
    model, reports = copy.deepcopy(model), []
    step = TrainStep(model, make(model.parameters()), loss_fn, **options)
    torch.manual_seed(2)
    with told() as found:
        for number, batch in enumerate(copy.deepcopy(batches)):
            if between is not None:
                between(model, number)
            reports.append((step(*batch) if call is None else call(step, batch)).as_dict())
    return reports, model.state_dict(), torch.rand(()), found


def assert_as_eager(model, loss_fn, batches, *, tolerance=1e-5, stops=None, may_stop=False, **options):
    """Both tell the same, but for the reason that `stops` names. Return the reports."""
    *eager, expected = train(model, loss_fn, batches, **options)
    *compiled, found = train(model, loss_fn, batches, compile=True, **options)
    notices = [str(each) for each in found if each.check == "compile"]
    assert (
        [stops in notice for notice in notices] == [True] if stops and (notices or not may_stop) else notices == []
    ), notices
    assert [each.check for each in found if each.check != "compile"] == [each.check for each in expected]
    torch.testing.assert_close(compiled, eager, rtol=tolerance, atol=tolerance, equal_nan=True)
    return compiled[0]
