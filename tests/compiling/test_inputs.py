"""Inputs that the loss makes require gradients, in the ways that people write."""

import dataclasses
import types

import pytest
import torch
from torch import nn

from surestep import TrainStep
from tests.support.compiling import assert_as_eager, burgers, mlp, points, sgd, slope, whole_graphs
from tests.support.steps import mse

pytestmark = [whole_graphs, pytest.mark.usefixtures("graphs")]


@dataclasses.dataclass
class Atoms:
    positions: torch.Tensor


class Graphs:
    """Keeps its tensors in a store, as torch_geometric's batches do."""

    def __init__(self, **tensors):
        self.store = types.SimpleNamespace(mapping=tensors)

    def __getattr__(self, name):
        if name == "store" or name.startswith("__"):
            raise AttributeError(name)
        return self.store.mapping[name]


def steepness(model, x):
    return (slope(model(x), x) - 1).square().mean()


def by_assignment(model, x):
    x.requires_grad = True
    return steepness(model, x)


WAYS = {
    "given": (steepness, lambda x: (x.requires_grad_(),)),
    "on a copy": (lambda m, x: steepness(m, x.detach().requires_grad_()), lambda x: (x,)),
    "by assignment": (by_assignment, lambda x: (x,)),
    "passed twice": (lambda m, a, b: slope(m(a.requires_grad_()), b).square().mean(), lambda x: (x, x)),
    "in a dataclass": (lambda m, batch: by_assignment(m, batch.positions), lambda x: (Atoms(x),)),
    "in an object": (lambda m, batch: steepness(m, batch.pos.requires_grad_()), lambda x: (Graphs(pos=x),)),
    "beside names": (lambda m, batch: by_assignment(m, batch["x"]), lambda x: ({"x": x, "names": names(x)},)),
}


def names(x):
    return ["argon"] * int(x.abs().sum() * 10)


@pytest.mark.parametrize("way", WAYS)
def test_one_graph_serves(way, graphs):
    loss_fn, pack = WAYS[way]
    assert_as_eager(mlp(), loss_fn, [pack(x) for x, _ in points(*[6] * 4)])
    assert len(graphs) == 1


def test_captured_points_that_are_drawn_again(graphs):
    held = {}

    def resample(_, step):
        if step % 2 == 0:
            held["x"] = torch.rand(6, 2)

    assert_as_eager(mlp(), lambda m, _, y: burgers(m, held["x"], y), points(*[6] * 6), between=resample)
    assert len(graphs) == 1


def test_an_input_that_comes_with_and_without_gradients(graphs):
    batches = [(x.requires_grad_(number < 2), y) for number, (x, y) in enumerate(points(*[6] * 4))]
    assert_as_eager(mlp(), burgers, batches)
    assert len(graphs) == 1


def test_what_was_computed_before_stays_a_constant():
    def loss_fn(model, x, _):
        constant = x.sin() * 1e-5  # Too small for the check against eager execution.
        return slope(model(x.requires_grad_()) + constant, x).square().mean()

    assert_as_eager(mlp(), loss_fn, points(4, 4), tolerance=0, stops="requires_grad_")


def test_the_batch_is_left_as_in_eager_execution():
    def loss_fn(model, batch):
        loss = batch["weight"] * by_assignment(model, batch["x"])
        batch["weight"] = (batch["weight"] + loss.detach()) / 2
        return loss

    found = []
    for compile in (False, True):
        model, batch = mlp(), {"x": points(4)[0][0], "weight": torch.ones(())}
        step = TrainStep(model, sgd(model.parameters()), loss_fn, checks=None, compile=compile)
        for _ in range(3):
            step(batch)
        found.append((batch, batch["x"].grad))
    torch.testing.assert_close(*found)


def test_a_new_tensor_that_requires_gradients_is_told_with_the_remedy():
    loss_fn = lambda m, *_: steepness(m, torch.rand(4, 2, requires_grad=True))  # noqa: E731
    assert_as_eager(mlp(), loss_fn, points(4, 4), stops="Call .requires_grad_() on it")


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, grad):
        return 2 * context.saved_tensors[0] * grad


class Squares(nn.Module):
    def forward(self, x):
        return Square.apply(x)


def test_a_custom_function_compiles_to_first_order_only():
    assert_as_eager(mlp(Squares()), mse, points(4, 4))
    faint = lambda m, x, y: 1e-6 * burgers(m, x, y) + mse(m, x, y)  # noqa: E731
    assert_as_eager(mlp(Squares()), faint, points(4, 4), tolerance=0, stops="custom autograd.Function")
