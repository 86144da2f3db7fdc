import copy
import functools
import math

import pytest
import torch
from torch import nn

from surestep import LBFGS, AdamW, Guard, TrainStep
from tests.optim.test_adan_state import SAMPLES
from tests.support.modes import host_reads
from tests.support.steps import batches, column, lasting_state, mse, network, one_weight
from tests.support.tensors import assert_identical


def averages(step, model):
    with step.averaged():
        return [param.detach().clone() for param in model.parameters()]


@pytest.mark.parametrize("make", [AdamW, torch.optim.Adam, lambda params, lr: LBFGS(params, max_iter=2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_it_follows_the_applied_updates_from_the_initial_weights(timing, backend, make, dtype):
    model = network(dtype=dtype)
    step = TrainStep(model, make(model.parameters(), lr=0.1), mse, ema=0.75)
    model.load_state_dict(network(dtype=dtype, seed=1).state_dict())
    expected = [param.detach().clone() for param in model.parameters()]
    for x, y in batches(4, dtype):
        step(x * math.nan, y), step(x, y)
        expected = [0.75 * old + 0.25 * new for old, new in zip(expected, model.parameters(), strict=True)]
    torch.testing.assert_close(averages(step, model), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_have_a_float32_average(dtype):
    weight, step = one_weight(dtype=dtype, make=lambda params: torch.optim.SGD(params, 1.0), ema=0.999)
    for x in (1, *[0] * 99):
        step(column(x, dtype=dtype))
    (average,) = step.state_dict()["average"].values()
    assert (weight.item(), average.dtype, average.item()) == (0, torch.float32, pytest.approx(0.999**100))


def test_the_host_does_not_wait(late):
    _, step = one_weight(make=AdamW, ema=0.9, checks=None)
    with host_reads() as reads:
        step(column(1))
    assert reads == []


@pytest.mark.parametrize("own_loop", [False, True])
def test_the_swap_leaves_no_trace_and_bars_training_and_saving(own_loop, tmp_path):
    def run(swaps):
        model = network(dtype=torch.bfloat16)
        optimizer, options = AdamW(model.parameters()), {"ema": 0.5, "checks": "raise"}
        guard = Guard(model, optimizer, **options) if own_loop else TrainStep(model, optimizer, mse, **options)
        step = (lambda *batch: (guard.backward(mse(model, *batch)), guard.step())) if own_loop else guard
        for batch in batches(5, torch.bfloat16):
            step(*batch)
            guard.save(tmp_path / "saved")
            train = guard.step if own_loop else functools.partial(step, *batch)
            for call in (train, guard.state_dict, lambda: guard.load(tmp_path / "saved")) if swaps else ():
                with pytest.raises(RuntimeError, match="stands in"), guard.averaged(), guard.averaged():
                    call()
        return lasting_state(guard), averages(guard, model)

    assert_identical(run(True), run(False))


def test_evaluate_sees_the_average_under_autocast():
    _, step = one_weight(ema=0.5, precision="bf16", make=lambda params: torch.optim.SGD(params, 1.0))
    step(column(1))
    with torch.autocast("cpu"):
        losses = [step.evaluate([column(1)])["loss"]]
        with step.averaged():
            losses.append(step.evaluate([column(1)])["loss"])
        assert [*losses, step.evaluate([column(1)])["loss"]] == [0, 0.5, 0]


def test_frozen_weights_need_none_and_masks_stay():
    model = nn.Linear(1, 2, bias=True)
    model.bias.data, model.weight.requires_grad = torch.tensor([0.0, -math.inf]), False
    step = TrainStep(model, AdamW(model.parameters(), 0.5, weight_decay=0), lambda m, x: m(x).exp().mean(), ema=0.5)
    start = model.weight.detach().clone()
    step(column(1))
    assert list(step.state_dict()["average"]) == ["bias"]
    model.weight.requires_grad = True
    step(column(1))
    weight, bias = averages(step, model)
    torch.testing.assert_close((weight, bias[1].item()), ((start + model.weight) / 2, -math.inf))


def test_it_resumes_bit_for_bit_or_tells(tmp_path):
    def build(seed, ema=0.9):
        model = network(seed=seed)
        return model, TrainStep(model, AdamW(model.parameters()), mse, ema=ema)

    (model, step), (twin, resumed), (_, without), data = build(0), build(1), build(2, None), batches(4)
    step(*data[0]), resumed(*data[1]), step.save(tmp_path / "saved"), resumed.load(tmp_path / "saved")
    step(*data[2]), resumed(*data[2])
    assert_identical(averages(resumed, twin), averages(step, model))
    broken = copy.deepcopy(step.state_dict())
    broken["average"]["0.bias"] = torch.ones(1)
    with pytest.raises(ValueError, match="average of 0\\.bias"):
        resumed.load_state_dict(broken)
    assert_identical(averages(resumed, twin), averages(step, model))
    with pytest.warns(UserWarning, match="pass ema="):
        without.load(tmp_path / "saved")
    with pytest.warns(UserWarning, match="starts at the loaded"):
        resumed.load_state_dict(without.state_dict())
    assert_identical(averages(resumed, twin), [param.detach() for param in twin.parameters()])


def test_the_stored_average_loads():
    # One step of SGD from 1 to 0.9.
    weight, step = one_weight(ema=0.5)
    step.load(SAMPLES / "checkpoint_v2_with_average.pt")
    with step.averaged():
        assert weight.item() == pytest.approx(0.95)


@pytest.mark.parametrize(("ema", "error"), [(1, ValueError), (-0.1, ValueError), (True, TypeError), ("0.9", TypeError)])
def test_a_wrong_decay(ema, error):
    with pytest.raises(error, match=r"such as 0\.999"):
        one_weight(ema=ema)
    with pytest.raises(RuntimeError, match=r"ema=0\.999"), one_weight()[1].averaged():
        pass
