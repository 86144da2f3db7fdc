import copy
import functools
import math

import pytest
import torch
from torch import nn

from surestep import LBFGS, AdamW, Guard, TrainStep
from surestep.cli import main
from tests.optim.test_adan_state import SAMPLES
from tests.support.modes import host_reads
from tests.support.steps import batches, column, lasting_state, mse, network, one_weight
from tests.support.tensors import assert_identical


def averages(step, model):
    with step.averaged():
        return [param.detach().clone() for param in model.parameters()]


def state_of(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def averaged_state(step, model):
    with step.averaged():
        return state_of(model)


def by_formula(history, decay):
    """Integers keep their latest value."""
    shares = [decay**age for age in reversed(range(len(history)))]

    def mean(name):
        return sum(share * state[name].double() for share, state in zip(shares, history, strict=True)) / sum(shares)

    return {name: mean(name).to(last.dtype) if last.is_floating_point() else last for name, last in history[-1].items()}


@pytest.mark.parametrize("make", [AdamW, torch.optim.Adam, lambda params, lr: LBFGS(params, max_iter=2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_it_is_the_weighted_mean_over_the_applied_updates(device, backend, make, dtype):
    model = network(dtype=dtype)
    step = TrainStep(model, make(model.parameters(), lr=0.1), mse, ema=0.75)
    model.load_state_dict(network(dtype=dtype, seed=1).state_dict())
    history = []
    for x, y in batches(4, dtype):
        step(x * math.nan, y), step(x, y)
        history.append(state_of(model))
        torch.testing.assert_close(averaged_state(step, model), by_formula(history, 0.75))
        assert_identical(state_of(model), history[-1])


@pytest.mark.parametrize("decay", [0, 0.999])
def test_the_initial_weights_have_no_share(backend, decay):
    weight, step = one_weight(make=lambda params: torch.optim.SGD(params, 1.0), ema=decay)
    weight.detach().fill_(2.0**30)
    step(column(2.0**30 - 64))
    assert step.state_dict()["average"]["weight"].item() == weight.item() == 64


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_have_a_float32_average(dtype):
    weight, step = one_weight(dtype=dtype, make=lambda params: torch.optim.SGD(params, 1.0), ema=0.999)
    for x in (0, 1, *[0] * 98):
        step(column(x, dtype=dtype))
    (average,) = step.state_dict()["average"].values()
    expected = 0.999**99 / sum(0.999**age for age in range(100))
    assert (weight.item(), average.dtype, average.item()) == (0, torch.float32, pytest.approx(expected))


@pytest.mark.parametrize("is_added", [False, True])
def test_a_weight_that_is_trained_later_counts_with_its_frozen_value(device, is_added):
    model = network()
    model[0].requires_grad_(False)
    optimizer = AdamW(model[1:].parameters() if is_added else model.parameters(), lr=0.1)
    step = TrainStep(model, optimizer, mse, ema=0.9, checks=None)
    history = []
    for number, (x, y) in enumerate(batches(6)):
        step(x * math.nan, y)
        if number == 3:
            model[0].requires_grad_(True)
            if is_added:
                optimizer.add_param_group({"params": model[0].parameters()})
        step(x, y)
        history.append(state_of(model))
    torch.testing.assert_close(averaged_state(step, model), by_formula(history, 0.9))


class Buffered(nn.Module):
    """Its buffers move in every way. Those of 2¹⁸ values are large."""

    def __init__(self):
        super().__init__()
        self.layer = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))
        for name in ("constant", "through_data", "from_step_3", "by_the_loop"):
            self.register_buffer(name, torch.ones(2**18))
        self.register_buffer("replaced", torch.zeros(3))
        self.register_buffer("mask", torch.tensor([0, -math.inf]))
        self.register_buffer("expanded", torch.ones(1).expand(4))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        self.calls += 1
        self.replaced = self.replaced + x.mean(0)
        self.through_data.data.add_(x.mean())
        if self.calls >= 3:
            self.from_step_3.data.add_(x.mean())
        return self.layer(x)[:, :1]


@pytest.mark.parametrize("own_loop", [False, True])
def test_buffers_that_move_are_averaged_and_resume(device, own_loop, tmp_path):
    def build():
        model = Buffered()
        optimizer = AdamW(model.parameters(), lr=0.1)
        return model, Guard(model, optimizer, ema=0.8) if own_loop else TrainStep(model, optimizer, mse, ema=0.8)

    def train(model, step, data):
        for x, y in data:
            for inputs in (x * math.nan, x):
                (step.backward(mse(model, inputs, y)), step.step()) if own_loop else step(inputs, y)
            yield state_of(model)
            model.by_the_loop.data.add_(1)

    model, step = build()
    data = batches(6)
    history = list(train(model, step, data[:4]))
    step.save(tmp_path / "saved")
    history += train(model, step, data[4:])
    before = state_of(model)
    torch.testing.assert_close(averaged_state(step, model), by_formula(history, 0.8))
    assert_identical(state_of(model), before)
    spared = {"expanded", "calls", "constant"} if device == "cpu" else {"expanded", "calls"}
    assert before.keys() - step.state_dict()["average"].keys() == spared

    twin, resumed = build()
    twin.expanded = torch.ones(4)
    resumed.load(tmp_path / "saved")
    list(train(twin, resumed, data[4:]))
    assert_identical(averaged_state(resumed, twin), averaged_state(step, model))


def test_a_buffer_that_grows_starts_again(device):
    model = nn.Linear(1, 1)
    model.register_buffer("seen", torch.zeros(1))

    def loss_fn(model, x):
        model.seen = x[:, 0].clone()
        return model(x).mean()

    step = TrainStep(model, AdamW(model.parameters()), loss_fn, ema=0.5)
    for values in ((1,), (2, 2), (math.nan,) * 3, (9, 9)):
        step(column(*values))
    assert averaged_state(step, model)["seen"].tolist() == pytest.approx([(2 / 4 + 2 / 2 + 9) / 1.75] * 2)


def test_a_rollback_takes_the_average_and_its_count_back():
    model = network()
    step = TrainStep(model, AdamW(model.parameters(), 0.01), mse, ema=0.9, rollback=True, checks=None)
    data = batches(1) * 12
    history = []
    for batch in data:
        step(*batch)
        history.append(state_of(model))
    model[0].weight.data.fill_(math.nan)
    with pytest.warns(UserWarning, match="step 10 are back"):
        for batch in data:
            if not step(*batch).skipped:
                break
    torch.testing.assert_close(averaged_state(step, model), by_formula([*history[:10], state_of(model)], 0.9))


def test_export_takes_the_averaged_buffers_too(tmp_path):
    from safetensors.torch import load_file

    model = network()
    step = TrainStep(model, AdamW(model.parameters(), 0.1), mse, ema=0.9)
    history = []
    for batch in batches(3):
        step(*batch)
        history.append(state_of(model))
    step.save(tmp_path / "saved")
    assert main(["export", "--average", str(tmp_path / "saved"), str(tmp_path / "out.safetensors")]) == 0
    torch.testing.assert_close(load_file(tmp_path / "out.safetensors"), by_formula(history, 0.9))


def test_the_host_does_not_wait(gpu):
    model = network()
    step = TrainStep(model, AdamW(model.parameters()), mse, ema=0.9, checks=None)
    (batch,) = batches(1)
    with host_reads() as reads:
        step(*batch)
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
    step(column(-0.5))
    step(column(1.5))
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
    torch.testing.assert_close((weight, bias[1].item()), ((start / 2 + model.weight) / 1.5, -math.inf))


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


def test_the_stored_average_loads_as_warmed_up():
    # One step of SGD from 1 to 0.9.
    weight, step = one_weight(ema=0.5)
    step.load(SAMPLES / "checkpoint_v2_with_average.pt")
    with step.averaged():
        assert weight.item() == pytest.approx(0.95)
    step(column(1))
    step.load_state_dict(copy.deepcopy(step.state_dict()))
    step(column(1))
    with step.averaged():
        assert weight.item() == pytest.approx(((0.95 + 0.8) / 2 + 0.7) / 2)


@pytest.mark.parametrize(("ema", "error"), [(1, ValueError), (-0.1, ValueError), (True, TypeError), ("0.9", TypeError)])
def test_a_wrong_decay(ema, error):
    with pytest.raises(error, match=r"such as 0\.999"):
        one_weight(ema=ema)
    with pytest.raises(RuntimeError, match=r"ema=0\.999"), one_weight()[1].averaged():
        pass
