"""Damage is undone exactly, and whatever is no damage changes no bit."""

import copy
import functools
import io
import json
import math
import warnings

import pytest
import torch
from torch import nn

from benchmarks import rollback as benchmark
from surestep import LBFGS, AdamW, DivergenceError, DynamicScale, Guard, TrainingWarning, TrainStep
from surestep.cli import main
from tests.support.cuda import seeded
from tests.support.pairs import every_pair
from tests.support.steps import OPTIMIZERS, mse, network
from tests.support.tensors import assert_identical

pytestmark = pytest.mark.filterwarnings("error:rollback")


def batch(number, sign=1):
    x = torch.randn(32, 3, generator=seeded(number))
    return x, sign * x.sum(1, keepdim=True) / 2


class Trainer:
    def __init__(self, how="step", name="our AdamW", rollback=True, dtype=torch.float32, **options):
        self.model, self.how, self.dtype = network(0.05, dtype), how, dtype
        self.optimizer = OPTIMIZERS[name](self.model.parameters(), lr=0.02)
        options = {"max_grad_norm": 1.0, **options}
        if how == "step":
            self.step = TrainStep(self.model, self.optimizer, mse, rollback=rollback, **options)
        else:
            function = rollback and functools.partial(mse, self.model, *batch(10**6))
            self.step = Guard(self.model, self.optimizer, rollback=function, **options)

    def train(self, count, data=batch):
        for _ in range(count):
            x, y = (tensor.to(self.dtype) for tensor in data(self.step.steps))
            if self.how == "step":
                self.step(x, y)
            else:
                (self.step.backward if self.how == "guard" else torch.Tensor.backward)(mse(self.model, x, y))
                self.step.step()

    def state(self):
        state = self.step.state_dict()
        return copy.deepcopy([state["model"], state["optimizer"]["state"], state.get("average")])

    def until_rollback(self, most):
        with warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always")
            for _ in range(most):
                self.train(1)
                if found := [each.message for each in told if str(each.message).startswith("rollback")]:
                    return found[0]
        pytest.fail("there was no rollback")


FAULTS = {
    "wild": lambda model: model[4].weight.add_(50),
    "NaN": lambda model: model[0].weight[0, 0].fill_(math.nan),
    "flipped bit": lambda model: model[4].weight[0, 0].fill_(1e38),
    "buffer": lambda model: model[1].running_mean[0].fill_(1e38),
}


@every_pair(how=["step", "guard", "plain backward"], fault=FAULTS, on_devices=True)
def test_all_goes_back_to_the_snapshot(how, fault, device):
    trainer = Trainer(how, ema=0.9, max_skips=1)
    trainer.train(75)
    good = trainer.state()
    trainer.train(7)
    with torch.no_grad():
        FAULTS[fault](trainer.model)
    told = trainer.until_rollback(20 if fault == "buffer" or (how, fault) == ("plain backward", "wild") else 5)
    assert (type(told), told.check, "step 75 are back" in str(told)) == (TrainingWarning, "rollback", True)
    assert_identical(trainer.state(), good)
    trainer.train(30)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, torch.float32) for name in ("Adam", "AdamW fused", "SGD", "our Muon", "our SOAP")),
        ("our 8 bits", torch.bfloat16),
    ],
)
def test_training_goes_on_as_from_a_checkpoint_with_the_present_rate(name, dtype):
    trainer, twin = (Trainer(name=name, dtype=dtype, rollback=rollback) for rollback in (True, False))
    trainer.train(50)
    twin.step.load_state_dict(copy.deepcopy(trainer.step.state_dict()))
    trainer.optimizer.param_groups[0]["lr"] = twin.optimizer.param_groups[0]["lr"] = 0.01
    trainer.model[4].weight.data.add_(50)
    trainer.until_rollback(5)
    for each in (trainer, twin):
        torch.manual_seed(0)
        each.train(3, lambda _: batch(0))
    assert_identical(trainer.state(), twin.state())


def with_bad(first, count, change):
    return lambda n: change(*batch(n)) if first <= n < first + count else batch(n)


HEALTHY = {
    "stray": with_bad(90, 1, lambda x, y: (x, y + 1000)),
    "burst": with_bad(90, 4, lambda x, y: (x, y.flip(0) * 100)),
    "NaN batches": with_bad(90, 4, lambda x, y: (x * math.nan, y)),
    "opposite data": lambda n: batch(n, -1 if n > 90 else 1),
    "larger data": lambda n: batch(n, 100 if n > 90 else 1),
}


@pytest.mark.parametrize("how", ["step", "guard"])
@pytest.mark.parametrize("kind", HEALTHY)
def test_harder_data_changes_no_bit(how, kind):
    ends = []
    for rollback in (True, False):
        (trainer := Trainer(how, rollback=rollback, checks=None)).train(220, HEALTHY[kind])
        ends.append([trainer.state(), torch.get_rng_state()])
    assert_identical(*ends)


def test_a_converged_fit_may_wobble_and_a_loss_scale_may_search():
    model, x = network(), batch(0)
    step = TrainStep(model, torch.optim.Adam(model.parameters(), 0.03, (0.9, 0.9)), mse, rollback=True)
    losses = [step(*x).loss for _ in range(600)]
    assert max(losses[300:]) > 3 * min(losses[:300])
    trainer = Trainer(precision="fp16", loss_scale=DynamicScale(2**24))
    trainer.train(40)
    assert trainer.step.state_dict()["counters"]["skips"] > 3


def test_a_slow_blow_up_ends_like_the_undisturbed_run():
    undisturbed, *_ = benchmark.train("MLP", {})
    loss, rollbacks, _ = benchmark.train("MLP", {"rollback": True}, benchmark.slow_blow_up, 100)
    assert (loss < 1.1 * undisturbed, rollbacks > 0) == (True, True)


def test_bad_data_still_stops_the_run():
    trainer = Trainer(max_skips=3)
    with pytest.raises(DivergenceError, match="4 steps in a row"):
        trainer.train(60, with_bad(30, 30, lambda x, y: (x * math.nan, y)))


def test_damage_that_keeps_returning_stops_with_good_weights():
    trainer = Trainer()
    trainer.train(75)
    good = mse(trainer.model, *batch(0))
    trainer.optimizer.param_groups[0]["lr"] = 100.0
    with pytest.warns(TrainingWarning), pytest.raises(DivergenceError, match="times in a row") as caught:
        trainer.train(100)
    assert (caught.value.cause, mse(trainer.model, *batch(0)) < 3 * good) == ("damage", True)


@pytest.mark.parametrize("fault", ["wild", "NaN"])
def test_damage_in_the_last_step_is_not_saved(tmp_path, fault):
    trainer = Trainer()
    trainer.train(50)
    good = trainer.state()
    with torch.no_grad():
        FAULTS[fault](trainer.model)
    with pytest.warns(TrainingWarning, match="rollback"):
        trainer.step.save(tmp_path / "checkpoint")
    assert_identical(torch.load(tmp_path / "checkpoint")["model"], dict(good[0]))


def test_a_resumed_run_goes_back_to_the_checkpoint_and_no_further(tmp_path):
    trainer, resumed = Trainer(), Trainer()
    trainer.train(60)
    trainer.step.save(tmp_path / "checkpoint")
    resumed.train(3)
    resumed.step.load(tmp_path / "checkpoint")
    resumed.train(1)
    resumed.model[4].weight.data.add_(50)
    resumed.until_rollback(5)
    assert_identical(resumed.state(), trainer.state())


def test_a_solver_goes_on_from_good_weights():
    model, data = nn.Linear(3, 1), batch(0)
    step = TrainStep(model, LBFGS(model.parameters(), max_iter=2), mse, rollback=True)
    step(*data)
    model.weight.data[0, 0] = math.nan
    with pytest.warns(TrainingWarning, match="rollback"):
        losses = [step(*data).loss for _ in range(10)]
    assert losses[-1] < 1e-8


def test_the_log_and_the_report_mark_it(tmp_path, capsys):
    trainer = Trainer(log=(log := io.StringIO()))
    trainer.train(60)
    trainer.model[4].weight.data.add_(50)
    trainer.until_rollback(5)
    assert json.loads(log.getvalue().splitlines()[-1])["rollback"]["back"] == 13
    (tmp_path / "log").write_text(log.getvalue())
    assert main(["report", str(tmp_path / "log"), "-o", str(tmp_path / "log.svg")]) == 0
    assert "Rollbacks      1, at step 63 (to 50)" in capsys.readouterr().out
    assert "rollback (1)" in (tmp_path / "log.svg").read_text()


def test_each_caller_names_what_it_takes():
    model = nn.Linear(1, 1)
    with pytest.raises(TypeError, match="True or False"):
        TrainStep(model, AdamW(model.parameters()), rollback=lambda: 0)
    for wrong in (True, lambda model: 0):
        with pytest.raises(TypeError, match="fixed batch"):
            Guard(model, AdamW(model.parameters()), rollback=wrong)


def test_fine_tuning_may_disturb_converged_weights():
    model = nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 1))
    solver = TrainStep(model, LBFGS(model.parameters(), max_iter=100), mse)
    solver(*(torch.cat(each) for each in zip(*map(batch, range(10)), strict=True)))
    step = TrainStep(model, AdamW(model.parameters(), 1e-2), mse, rollback=True, checks=None)
    losses = [step(*batch(n)).loss for n in range(150)]
    assert max(losses[50:]) > 5 * losses[0]
    model[2].weight.data.add_(5)
    with pytest.warns(TrainingWarning, match="rollback"):
        [step(*batch(n)) for n in range(4)]


def test_an_annealed_weight_in_a_buffer_is_no_damage():
    (model := network()).register_buffer("penalty", torch.zeros(()))
    step = TrainStep(model, AdamW(model.parameters(), 0.02), lambda m, x, y: mse(m, x, y) + m.penalty, rollback=True)
    for n in range(100):
        model.penalty.fill_(n // 60 * 5)
        step(*batch(n))
    assert model.penalty == 5


@pytest.mark.parametrize("kind", benchmark.MOVING)
def test_an_objective_that_moves_is_no_damage(kind):
    options = [{"rollback": rollback, "checks": None} for rollback in (True, False)]
    (_, rollbacks, weights), (_, _, expected) = (benchmark.train("MLP", each, kind=kind, steps=200) for each in options)
    assert rollbacks == 0
    assert_identical(weights, expected)


def test_damage_is_found_where_all_weights_ascend():
    model = network(0.05)
    step = TrainStep(model, AdamW(model.parameters(), 0.02, maximize=True), lambda *a: -mse(*a), rollback=True)
    for number in range(60):
        step(*batch(number))
    model[4].weight.data.add_(50)
    with pytest.warns(TrainingWarning, match="step 50 are back"):
        for number in range(5):
            step(*batch(number))


def test_a_group_that_came_after_the_last_snapshot_goes_back(device):
    trainer = Trainer()
    extra = nn.Parameter(torch.ones(2))
    trainer.model.register_forward_hook(lambda _, __, output: output * extra.mean())
    trainer.train(52)
    trainer.optimizer.add_param_group({"params": [extra]})
    trainer.train(3)
    extra.data[0] = math.nan
    trainer.until_rollback(5)
    assert extra.tolist() == [1, 1]
    trainer.train(5)
