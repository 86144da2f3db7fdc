import collections
import copy
import math
import random

import numpy as np
import pytest
import torch
from torch import nn

from surestep import Adan, TrainStep
from tests.support.steps import batches, build, column, mean_output, one_weight
from tests.support.tensors import assert_identical


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def around(*functions, wrap=lambda model: model, loss_fn=mean_output, **options):
    first, last = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    nn.init.ones_(first.weight), nn.init.ones_(last.weight)
    model = nn.Sequential(collections.OrderedDict(first=first, block=nn.Sequential(*map(Apply, functions)), last=last))
    return TrainStep(wrap(model), Adan(model.parameters(), lr=0), loss_fn, **options)


def explained(step, x):
    assert step(x).overflow
    return step.explain()


def test_nothing_overflowed(device):
    _, step = one_weight(spike_threshold=4)
    step(column(1)), step(column(3))
    assert (step.explain().module, str(step.explain())) == (None, "Nothing overflowed, so there is nothing to explain.")


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: torch.compile(model, backend="aot_eager")])
def test_a_forward_fault(device, wrap):
    found = explained(around(torch.tanh, torch.log, wrap=wrap, micro_batches=3), column(1, 2, -1))
    assert (found.module, found.operation, found.phase, found.micro_batch) == ("block.1", "log", "forward", 2)
    assert (found.bad_input, found.higher_precision_cures, found.weights_moved) == (False, False, False)
    assert "module 'block.1', at log, in the forward pass of micro-batch 2" in str(found)


def test_a_backward_fault(device):
    found = explained(around(torch.sqrt, torch.tanh, micro_batches=3), column(1, 0, 1))
    assert (found.module, found.phase, found.micro_batch) == ("block.0", "backward", 1)
    assert "Sqrt" in found.operation


def test_a_fault_in_the_loss_function():
    found = explained(around(loss_fn=lambda model, x: (1 / model(x)).mean()), column(0))
    assert (found.module, found.operation, "the loss function" in str(found)) == (None, "reciprocal", True)


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_bad_input(poison):
    found = explained(around(micro_batches=2), column(1, poison))
    assert (found.module, found.micro_batch, found.bad_input, "check the data" in str(found)) == (
        "first",
        1,
        True,
        True,
    )


def test_a_bad_weight():
    step = around()
    nn.init.constant_(step._training.modules[0].last.weight, math.nan)
    found = explained(step, column(1))
    assert (found.module, found.bad_state, found.bad_input) == ("last", "last.weight", False)


@pytest.mark.parametrize(
    ("precision", "x", "cure"), [("fp16", 20, "float32"), ("fp32", 100, "float64"), ("bf16", 1000, None)]
)
def test_higher_precision(precision, x, cure):
    found = explained(around(torch.exp, precision=precision, loss_scale=1), column(x))
    assert (found.module, found.cured_by, found.higher_precision_cures) == ("block.0", cure, cure is not None)


def test_a_scale_that_is_too_high():
    found = explained(around(precision="fp16", loss_scale=2**15), column(4))
    assert (found.module, found.phase, found.lower_scale_cures) == ("last", "backward", True)
    found = explained(around(precision="fp16"), column(1))
    assert (found.operation, found.phase) == ("the cast of the loss scale to float16", "backward")


@pytest.mark.parametrize(
    "harmless",
    [
        lambda x: x.expand(-1, 2).masked_fill(torch.tensor([False, True]), -math.inf).softmax(1)[:, :1] * x,
        lambda x: x + torch.tensor(math.nan).nan_to_num(),
        lambda x: torch.empty(1, 1).fill_(math.nan).copy_(x),
    ],
)
def test_harmless_non_finite_values_get_no_blame(harmless):
    assert explained(around(harmless, torch.log), column(-1)).module == "block.1"


def test_a_mask_is_not_blamed_for_an_overflow_that_meets_it():
    mask = torch.tensor([0, -math.inf])
    step = around(
        lambda x: (x, mask * 1),
        lambda pair: (pair[0].exp(), pair[1]),
        lambda pair: (pair[1] + pair[0]).softmax(1)[:, :1],
    )
    assert explained(step, column(100)).module == "block.1"
    assert (
        explained(around(lambda x: x.masked_fill(x > 0, -math.inf), lambda x: x.softmax(1)), column(1)).module
        == "block.1"
    )


@pytest.mark.parametrize("draw", [lambda: torch.rand(()).item(), random.random, lambda: np.random.rand()])
def test_the_replay_has_the_steps_random_state(device, draw):
    random.seed(0), np.random.seed(0)
    step = around(lambda x: x * (math.inf if draw() < 0.1 else 1))
    next(index for index in range(1000) if step(column(1)).overflow)
    assert [step.explain().module for _ in range(3)] == ["block.0"] * 3


def test_it_changes_nothing_and_says_when_things_moved(device):
    step, ((x, y), good) = build("Adan", dropout=0.5, precision="bf16", loss_scale=4), batches(2)
    step(x, y * 1e30)

    def everything():
        model = step._training.modules[0]
        return copy.deepcopy((step.state_dict(), [p.grad for p in model.parameters()], model.training, x))

    before = everything()
    assert not step.explain().weights_moved
    assert_identical(everything(), before)
    step(*good)
    x.add_(1)
    assert "weights have moved" in str(step.explain())
    assert "overwritten" in str(step.explain())


def test_values_from_outside_the_batchs_tensors():
    step = around(loss_fn=lambda model, x: model(torch.as_tensor(x)).mean())
    assert explained(step, column(math.nan).numpy()).bad_input
    captured = column(math.nan)
    assert "neither the model's nor" in str(explained(around(lambda x: x * captured), column(1)))
    assert explained(around(loss_fn=lambda model, x: model(x.log_()).mean()), column(-1)).batch_changed


def test_zero_times_a_mask_is_blamed_on_the_product():
    step = around(lambda x: x + step._training.modules[0].mask, lambda x: (x.exp() * x).sum(1, keepdim=True))
    step._training.modules[0].register_buffer("mask", torch.tensor([0, -math.inf]))
    found = explained(step, column(1))
    assert (found.module, found.operation, found.bad_state) == ("block.1", "mul", None)


def test_the_earliest_micro_batch_is_named():
    found = explained(around(torch.sqrt, micro_batches=2), column(0, -1))
    assert (found.micro_batch, found.phase) == (0, "backward")


def test_the_replay_has_the_steps_mode_whatever_came_since(device):
    step = around(lambda x: x * (math.nan if step._training.modules[0].training else 1))
    step(column(1))
    step._training.modules[0].eval().last.weight.detach().add_(1)
    with torch.inference_mode():
        found = step.explain()
    assert (found.module, found.weights_moved, step._training.modules[0].training) == ("block.0", True, False)


def slope_by_backward(model, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(model(x).abs().sum(), x, create_graph=True)[0].square().mean()


def slope_by_forward_mode(model, x):
    return torch.func.jvp(lambda x: model(x) * 2, (x,), (torch.ones_like(x),))[1].square().mean()


@pytest.mark.parametrize("loss_fn", [slope_by_backward, slope_by_forward_mode])
def test_derivatives_that_are_known_to_be_zero(loss_fn):
    found = explained(around(torch.tanh, loss_fn=loss_fn), column(math.nan))
    assert (found.bad_input, found.module) == (True, "first")


def test_a_fault_inside_control_flow():
    def branch(x):
        return torch.cond(x.sum() < 0, lambda x: (x.log(),), lambda x: (x.exp(),), (x,))[0]

    found = explained(around(branch), column(-1))
    assert (found.module, found.phase) == ("block.0", "forward")


def test_a_loss_function_may_edit_its_dict():
    def loss_fn(model, batch):
        batch["x"] = batch["x"].log()
        return model(batch["x"]).mean() * batch.pop("factor")

    found = explained(around(loss_fn=loss_fn), {"x": column(-1), "factor": 2})
    assert (found.operation, found.bad_input) == ("log", False)
