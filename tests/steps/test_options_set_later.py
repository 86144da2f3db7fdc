"""An option that is set after construction works, or raises."""

import inspect

import pytest
import torch
from torch import nn

from surestep import Guard, LevenbergMarquardt, TrainingWarning, TrainStep
from tests.support.steps import column, mean_output, one_weight


def guard(kind=Guard):
    model = nn.Linear(1, 1)
    return kind(model, torch.optim.SGD(model.parameters()))


def test_micro_batches_may_be_set():
    model = nn.Linear(3, 4)
    x = torch.randn(8, 3)
    labels = torch.tensor([0, -100, -100, -100, 1, 2, -100, 3])
    rows = []

    def loss_fn(model, x, labels):
        rows.append(len(x))
        return nn.functional.cross_entropy(model(x), labels)

    (expected,) = torch.autograd.grad(loss_fn(model, x, labels), model.weight)
    step = TrainStep(model, torch.optim.SGD(model.parameters(), lr=0), loss_fn, checks=None)
    assert step.micro_batches == 1
    step.micro_batches = 3
    step(x, labels)  # The first split batch is audited.
    for count in (4, 2, 1):
        rows.clear()
        step.micro_batches = count
        step(x, labels)
        assert (step.micro_batches, rows) == (count, [8 // count] * count)
        torch.testing.assert_close(model.weight.grad, expected)


def test_a_new_split_is_checked_at_once():
    _, step = one_weight(lambda model, x, names: mean_output(model, x), checks={"unsplit_list": "warn"})
    for _ in range(210):
        step(column(1, -1), ["a", "b"])
    step.micro_batches = 2
    with pytest.warns(TrainingWarning, match="unsplit_list"):
        step(column(1, -1), ["a", "b"])


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), (2.0, TypeError), (True, TypeError), (None, TypeError)])
def test_a_wrong_count_changes_nothing(count, error):
    _, step = one_weight(micro_batches=3)
    with pytest.raises(error, match="micro_batches"):
        step.micro_batches = count
    assert step.micro_batches == 3


def test_a_solver_that_chunks_by_itself_refuses_a_count():
    _, step = one_weight(lambda model, x: model(x), make=LevenbergMarquardt)
    with pytest.raises(ValueError, match="by itself"):
        step.micro_batches = 2


@pytest.mark.parametrize("kind", [Guard, TrainStep])
def test_every_other_option_and_an_unknown_name_raise(kind):
    built = guard(kind)
    for name in inspect.signature(kind).parameters.keys() - {"micro_batches"}:
        with pytest.raises(AttributeError, match=f"{name} cannot be changed once the {kind.__name__} is built"):
            setattr(built, name, None)
    for name in ("microbatches", "lr", "steps", *["micro_batches"] * (kind is Guard)):
        with pytest.raises(AttributeError, match=name):
            setattr(built, name, 2)


@pytest.mark.parametrize("kind", [Guard, TrainStep])
def test_a_subclass_keeps_its_own_attributes(kind):
    class Counting(kind):
        def __init__(self, model, optimizer):
            self.model = model
            super().__init__(model, optimizer)
            self.calls = 0

    built = guard(Counting)
    built.calls += 1
    built.note = "mine"
    assert (type(built.model), built.calls, built.note) == (nn.Linear, 1, "mine")
    with pytest.raises(AttributeError, match="cannot be changed"):
        built.max_grad_norm = 2
