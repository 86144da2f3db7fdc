"""Whatever changes between steps gives the eager result, without compiling again and again."""

import math
import types

import numpy as np
import pytest
import torch
from torch import nn

from tests.support.compiling import assert_as_eager, burgers, mlp, points, whole_graphs
from tests.support.steps import mse

pytestmark = [whole_graphs, pytest.mark.usefixtures("graphs")]

ANNEALED = 1.0
settings = types.SimpleNamespace(number=1.0)


def set_everywhere(number_at):
    def between(model, step):
        global ANNEALED
        ANNEALED = settings.number = model.number = number_at(step)

    return between


READS = {
    "global": lambda m, x, y: burgers(m, x, y) * ANNEALED,
    "attribute": lambda m, x, y: mse(m, x * settings.number, y),
    "module": lambda m, x, y: mse(m, x, y) + m.number * m(x).mean(),
    "ramp": lambda m, x, y: mse(m, x, y) * min(1.0, settings.number / 5),
}


@pytest.mark.parametrize("kind", [float, int, np.float64])
@pytest.mark.parametrize("read", READS)
def test_a_changing_number(read, kind, graphs):
    between = set_everywhere(lambda step: kind(2 + 1.25 * step))
    assert_as_eager(mlp(), READS[read], points(*[4] * 8), between=between)
    assert len(graphs) <= (3 if read == "ramp" else 2)


def test_a_number_as_an_argument(graphs):
    batches = [(x, y, 0.9**step) for step, (x, y) in enumerate(points(*[4] * 6))]
    assert_as_eager(mlp(), lambda m, x, y, weight: weight * mse(m, x, y), batches)
    assert len(graphs) == 2


@pytest.mark.parametrize("use", [math.exp, torch.tensor])
def test_a_number_that_is_built_into_each_graph_is_told(use, graphs):
    between, loss_fn = set_everywhere(lambda step: 1 / (step + 2)), lambda m, x, y: mse(m, x, y) * use(settings.number)
    assert_as_eager(mlp(), loss_fn, points(*[4] * 8), between=between, stops="keeps changing")
    assert len(graphs) <= 3


def test_the_loss_function_runs_once_for_each_part():
    def loss_fn(model, x, y):
        model.calls += 1
        model.seen.add_(1)
        model.latest = model(x)
        return (model.latest - y).square().mean() / model.calls / model.seen

    model = mlp()
    model.calls, model.seen = 0, torch.zeros(())
    assert_as_eager(model, loss_fn, points(4, 4, 4, 6, 6), micro_batches=2)


def swap(model, step):
    model.target = torch.full((1,), float(step))


def switch_mode(model, step):
    model.train(step % 4 < 2)


def freeze(model, step):
    model[0].requires_grad_(step % 4 < 2)


def add_hook(model, step):
    if step == 2:
        model[0].register_forward_hook(lambda module, args, output: 2 * output)


def replace_layer(model, step):
    if step == 2:
        model[1] = nn.Sigmoid()


def move_weights(model, step):
    model[0].weight.data = model[0].weight.data * 1.5


@pytest.mark.parametrize(
    ("change", "count"),
    [(swap, 1), (switch_mode, 2), (freeze, 2), (add_hook, 2), (replace_layer, 2), (move_weights, 1)],
)
def test_a_changed_model(change, count, graphs):
    model = mlp(nn.BatchNorm1d(5), nn.Dropout(0.3))
    model.target = torch.zeros(1)
    assert_as_eager(model, lambda m, x, y: mse(m, x, y + m.target), points(*[6] * 7), between=change)
    assert len(graphs) == count


def test_graphs_of_a_new_size_on_every_step(graphs, pytestconfig):
    def loss_fn(model, x, edges, y):
        x = x.detach().requires_grad_()
        messages = model(x[edges[0]] - x[edges[1]])
        energy = torch.zeros_like(y).index_add(0, edges[0], messages)
        return (torch.autograd.grad(energy.sum(), x, create_graph=True)[0] - y).square().mean()

    batches = [(x, torch.randint(len(x), (2, 3 * len(x) + 1)), y) for x, y in points(*range(7, 16))]
    assert_as_eager(mlp(), loss_fn, batches)
    assert len(graphs) == 2 + pytestconfig.getoption("--inductor")  # It has another kernel from 28 edges on.


def test_steps_share_neither_graphs_nor_their_limit(graphs):
    for rows in (4, 5):
        assert_as_eager(mlp(), mse, points(rows, rows))
    shapes = [node.meta["example_value"].shape for node in graphs[1].graph.find_nodes(op="placeholder")]
    assert (5, 2) in shapes
