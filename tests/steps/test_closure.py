import functools
import math

import pytest
import torch

from surestep import LBFGS, DynamicScale, SSBroyden, TrainStep
from tests.support.steps import batches, column, mse, network, one_weight
from tests.support.tensors import assert_identical

pytestmark = pytest.mark.filterwarnings("error")
KINDS = [LBFGS, SSBroyden, functools.partial(torch.optim.LBFGS, line_search_fn="strong_wolfe")]


@pytest.mark.parametrize("make", KINDS)
def test_closure_optimizers_see_true_unclipped_gradients(device, make):
    (x, y), models = batches(1, torch.float64, rows=7)[0], [network(dtype=torch.float64).eval() for _ in range(2)]
    step = TrainStep(
        models[0],
        make(models[0].parameters(), max_iter=5),
        mse,
        loss_scale=DynamicScale(),
        micro_batches=3,
        max_grad_norm=1e-3,
    )
    optimizer = make(models[1].parameters(), max_iter=5)

    def closure():
        optimizer.zero_grad()
        (loss := mse(models[1], x, y)).backward()
        return loss.detach()

    for _ in range(2):
        assert step(x, y).loss.item() == pytest.approx(optimizer.step(closure).item(), rel=1e-8)
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())


@pytest.mark.parametrize("make", KINDS)
def test_evaluations_share_one_random_state_and_buffers_advance_once(make):
    draws, states = [], []
    for build in (make, torch.optim.SGD):
        model = network(dropout=0.5)
        step = TrainStep(
            model, build(model.parameters()), lambda m, x, y: draws.append(torch.rand(()).item()) or mse(m, x, y)
        )
        step(*batches(1)[0])
        states.append((list(model.buffers()), torch.get_rng_state()))
    assert (len(draws) > 3, len(set(draws))) == (True, 1)
    assert_identical(*states)


def test_torchs_lbfgs_cannot_leave_nan_weights():
    weight, step = one_weight(lambda model, x: (model(x) + 3).cosh().log().mean(), make=torch.optim.LBFGS)
    assert (step(column(1)).overflow, weight, step.state_dict()["optimizer"]["state"]) == (True, 1, {})


def test_an_overflowing_trial_is_backed_away_from():
    weight, step = one_weight(lambda model, x: (model(x) - model(x).log()).mean(), make=LBFGS, loss_scale=1024)
    assert not step(column(5)).skipped
    assert math.isclose(weight.item(), 0.2, rel_tol=1e-3)


@pytest.mark.parametrize("parts", [1, 2])
def test_each_evaluation_gets_the_batch_as_it_was_passed(parts):
    def loss_fn(model, batch):
        batch["x"] = batch["x"] / 2
        return mse(model, batch["x"], batch.pop("y"))

    weight, step = one_weight(loss_fn, make=LBFGS, micro_batches=parts)
    step({"x": column(1, 2), "y": column(1, 2)})
    assert weight.item() == pytest.approx(2)


def test_writing_to_the_batch_is_refused():
    weight, step = one_weight(lambda model, x: model(x.mul_(2)).square().mean(), make=LBFGS)
    with pytest.raises(ValueError, match="wrote to a tensor of the batch"):
        step(column(1, 2))
    assert (weight, step.steps) == (1, 0)


def test_an_input_computed_from_the_trained_weights_is_refused():
    weight, step = one_weight(mse, make=LBFGS)
    with pytest.raises(ValueError, match="inside loss_fn"):
        step(weight * 2, column(1))
    assert not step(torch.ones(1, 1, requires_grad=True).exp(), column(1)).skipped


@pytest.mark.parametrize("make", [None, LBFGS])
def test_the_callers_own_containers_arrive(make):
    class Pair(list):
        def __init__(self, x, y):
            super().__init__([x, y])
            self.factor = 2

    def loss_fn(model, pair, metrics):
        metrics["loss"] = (loss := mse(model, *pair) * pair.factor).detach()
        return loss

    (_, step), metrics = one_weight(loss_fn, make=make), {}
    for target in (3, 7):
        assert step(Pair(column(1), column(target)), metrics).loss == metrics["loss"]


def test_a_trained_tensor_may_be_passed_in():
    weight, step = one_weight(lambda _, w: (w - 3).square().mean(), make=LBFGS)
    step(weight)
    assert weight.item() == pytest.approx(3)
