"""What the script has changed takes effect; what the run has changed comes from the checkpoint."""

import copy
import math
import warnings

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers

from surestep import LBFGS, SOAP, AdamW, Muon, Run, TrainStep
from tests.support.runs import finish
from tests.support.steps import batches, lasting_state, mse, network
from tests.support.tensors import assert_identical

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
DATA = batches(4)
SCHEDULES = {
    "cosine": schedulers.CosineAnnealingLR,
    "one cycle": lambda optimizer, n: schedulers.OneCycleLR(optimizer, 5 * optimizer.defaults["lr"], total_steps=n),
    "function": lambda optimizer, n: schedulers.LambdaLR(optimizer, lambda step: 1 - step / n),
    "milestones": lambda optimizer, n: schedulers.MultiStepLR(optimizer, [n // 2, n - 2]),
    "warm-up first": lambda optimizer, n: schedulers.SequentialLR(
        optimizer, [schedulers.LinearLR(optimizer, total_iters=3), schedulers.CosineAnnealingLR(optimizer, n - 3)], [3]
    ),
    "chain": lambda optimizer, n: schedulers.ChainedScheduler(
        [schedulers.ExponentialLR(optimizer, 0.9), schedulers.PolynomialLR(optimizer, n)]
    ),
}


def build(schedule=None, length=None, make=AdamW, lr=0.01, **options):
    model = network()
    optimizer = make(model.parameters(), lr, **options)
    scheduler = schedule and SCHEDULES[schedule](optimizer, length)
    return optimizer, TrainStep(model, optimizer, mse, scheduler=scheduler, checks=None)


def trained(step, count):
    for number in range(count):
        step(*DATA[number % 4])
    return step


def plain_options(schedule, length, lr):
    """Return the rate and the betas of each step, from torch alone."""
    optimizer = torch.optim.AdamW([torch.ones(1, requires_grad=True)], lr)
    scheduler = SCHEDULES[schedule](optimizer, length)
    found = []
    for _ in range(length):
        found.append((optimizer.param_groups[0]["lr"], *optimizer.param_groups[0]["betas"]))
        optimizer.step()
        scheduler.step()
    return found


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(("length", "lr"), [(20, 0.01), (10, 0.03)])
def test_another_length_or_rate_gives_the_new_schedule(tmp_path, schedule, length, lr):
    trained(build(schedule, 10)[1], 7).save(tmp_path / "first")
    optimizer, step = build(schedule, length, lr=lr)
    with pytest.warns(UserWarning, match="takes effect after step 7") as told:
        step.load(tmp_path / "first")
    assert [len(str(each.message).splitlines()) for each in told] == [1]
    trained(step, 1).save(tmp_path / "second")
    optimizer, step = build(schedule, length, lr=lr)
    step.load(tmp_path / "second")  # It is told once.
    for expected in plain_options(schedule, length, lr)[8:]:
        assert (optimizer.param_groups[0]["lr"], *optimizer.param_groups[0]["betas"]) == pytest.approx(expected)
        trained(step, 1)


@pytest.mark.parametrize("is_stepped_by_hand", [False, True])
def test_a_finished_cosine_is_extended(tmp_path, is_stepped_by_hand):
    def run(length):
        model = nn.Linear(3, 1)
        optimizer = AdamW(model.parameters(), 0.01)
        cosine = schedulers.CosineAnnealingLR(optimizer, length)
        step = TrainStep(model, optimizer, mse, scheduler=None if is_stepped_by_hand else cosine, checks=None)
        stateful = {"cosine": cosine} if is_stepped_by_hand else {}
        rates = {}
        for batch in Run(step, DATA, tmp_path, steps=length, stateful=stateful, progress=False):
            rates[step.steps] = float(step(*batch).lr)
            if is_stepped_by_hand:
                cosine.step()
        return rates

    run(20)
    with pytest.warns(UserWarning, match="T_max from 20 to 40"):
        rates = run(40)
    assert rates == pytest.approx({n: 0.005 * (1 + math.cos(math.pi * (n - 1) / 40)) for n in range(21, 41)})


def test_a_schedule_that_ends_too_early_changes_nothing():
    state = trained(build("one cycle", 10)[1], 8).state_dict()
    step = trained(build("one cycle", 5)[1], 1)
    before = copy.deepcopy(step.state_dict())
    with pytest.raises(ValueError, match="OneCycleLR does not reach its step"):
        step.load_state_dict(state)
    assert_identical(step.state_dict(), before)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (AdamW, {"weight_decay": 0.3}),
        (AdamW, {"betas": (0.5, 0.9), "eps": 0.1}),
        (AdamW, {"amsgrad": True}),
        (AdamW, {"state_bits": 8}),
        (Muon, {"momentum": 0.5}),
        (SOAP, {"precondition_frequency": 2}),
        (LBFGS, {"max_iter": 2, "history_size": 2}),
        (torch.optim.AdamW, {"weight_decay": 0.3, "amsgrad": True, "fused": True}),
        (torch.optim.RMSprop, {"momentum": 0.5, "centered": True}),
        (torch.optim.SGD, {"momentum": 0.5, "nesterov": True}),
    ],
)
def test_an_option_takes_effect_and_one_that_the_run_set_stays(make, options):
    optimizer, step = build("milestones", 100, make)
    optimizer.param_groups[0]["lr"] = 0.005
    state = trained(step, 2).state_dict()
    optimizer, step = build("milestones", 100, make, **options)
    with pytest.warns(UserWarning, match=f"{next(iter(options))} from"):
        step.load_state_dict(state)
    trained(step, 2).check()
    assert {key: optimizer.param_groups[0][key] for key in ("lr", *options)} == {"lr": 0.005, **options}


def test_a_plateau_schedule_keeps_its_reductions():
    def plateau(lr, patience):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), lr)
        scheduler = schedulers.ReduceLROnPlateau(optimizer, factor=0.5, patience=patience, threshold=0.99)
        return scheduler, TrainStep(model, optimizer, mse, scheduler=scheduler)

    state = trained(plateau(0.08, 0)[1], 3).state_dict()
    scheduler, step = plateau(0.04, 5)
    with pytest.warns(UserWarning, match="patience from 0 to 5"):
        step.load_state_dict(state)
    assert (scheduler.patience, scheduler.last_epoch, step(*DATA[0]).lr) == (5, 3, pytest.approx(0.01))


def test_the_steps_own_options_are_the_scripts():
    def with_options(**options):
        return TrainStep(model := network(), AdamW(model.parameters()), mse, **options)

    state = trained(with_options(loss_scale=4, ema=0.9), 1).state_dict()
    step = with_options(loss_scale=8, ema=0.5)
    with pytest.warns(UserWarning, match=r"ema from 0\.9 to 0\.5, loss_scale from 4\.0 to 8\.0"):
        step.load_state_dict(state)
    assert step(*DATA[0]).loss_scale == 8


def test_a_new_step_around_a_used_optimizer_sees_no_change():
    model = network()
    optimizer = AdamW(model.parameters(), 0.1)
    scheduler = schedulers.ExponentialLR(optimizer, 0.5)
    step = trained(TrainStep(model, optimizer, mse, scheduler=scheduler), 1)
    state = copy.deepcopy(step.state_dict())
    trained(step, 2)
    again = TrainStep(model, optimizer, mse, scheduler=scheduler, micro_batches=2)
    again.load_state_dict(state)
    assert again(*DATA[0]).lr == 0.05


def test_phases_in_one_folder_keep_what_the_script_does_between_them(tmp_path):
    def run(folder, leave_at=None):
        optimizer, step = build()
        for limit in (3, 6, 9):
            for batch in Run(step, DATA, tmp_path / folder, steps=limit, progress=False):
                step(*batch)
                if step.steps == leave_at:
                    return None
            optimizer.param_groups[0]["lr"] /= 2
        assert optimizer.param_groups[0]["lr"] == 0.01 / 8
        return lasting_state(step)

    for leave_at in (2, 3, 5, 7):
        run("parts", leave_at)
    assert_identical(run("parts"), run("whole"))


def test_a_phase_that_patience_has_ended_is_not_ended_again(tmp_path):
    def run(leave_at=None):
        optimizer, step = build()
        finish(Run(step, DATA, tmp_path, steps=9, validate=lambda: 1, validate_every=1, patience=1), step)
        optimizer.param_groups[0]["lr"] /= 2
        for batch in Run(step, DATA, tmp_path, steps=6):
            rate = step(*batch).lr
            if step.steps == leave_at:
                break
        return rate

    assert (run(4), run()) == (0.005, 0.005)


def test_what_the_script_does_between_loops_survives_its_own_saves(tmp_path):
    optimizer, step = build()
    halving = schedulers.ExponentialLR(optimizer, 0.5)
    for epochs in (1, 2, 3):
        finish(Run(step, DATA, tmp_path, epochs=epochs, stateful={"s": halving}, progress=False), step)
        step.save(tmp_path, extras=halving.state_dict())
        halving.step()
    assert (step.steps, halving.last_epoch, optimizer.param_groups[0]["lr"]) == (12, 3, 0.01 / 8)


def test_a_scheduler_in_the_extras_keeps_its_progress_at_another_rate(tmp_path):
    optimizer, step = build()
    cosine = schedulers.CosineAnnealingLR(optimizer, 10)
    for _ in range(8):
        trained(step, 1)
        cosine.step()
    step.save(tmp_path / "ck", extras=cosine.state_dict())
    optimizer, step = build(lr=0.005)
    with pytest.warns(UserWarning, match="lr from 0.01 to 0.005"):
        step.load(tmp_path / "ck")
    assert optimizer.param_groups[0]["lr"] == pytest.approx(plain_options("cosine", 10, 0.005)[8][0])


def test_an_added_group_follows_the_defaults_that_it_took():
    def with_decay(decay):
        model = network()
        optimizer = AdamW(model[4].parameters(), weight_decay=decay)
        return model, optimizer, TrainStep(model, optimizer, mse, checks=None)

    model, optimizer, step = with_decay(0.01)
    optimizer.add_param_group({"params": model[0].parameters()})
    optimizer.add_param_group({"params": model[1].parameters(), "weight_decay": 0.0})
    _, optimizer, resumed = with_decay(0.3)
    with pytest.warns(UserWarning, match="weight_decay from"):
        resumed.load_state_dict(trained(step, 1).state_dict())
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.3, 0.3, 0.0]


class Unfreezing:
    """The first layer starts frozen, and joins at step 2."""

    def __init__(self, way, schedule=None):
        self.model = network()
        self.model[0].requires_grad_(False)
        self.way = way
        params = [param for param in self.model.parameters() if param.requires_grad or way == "flag"]
        self.optimizer = AdamW(params, 0.1)
        self.scheduler = schedule and schedule(self.optimizer)
        self.step = TrainStep(self.model, self.optimizer, mse, scheduler=self.scheduler, ema=0.5, checks=None)

    def train(self, until):
        while self.step.steps < until:
            if self.step.steps == 2:
                self.model[0].requires_grad_(True)
                self.model[4].bias.requires_grad_(False)
                self.model[1].eval()
            if self.step.steps == 2 and self.way == "group":
                self.optimizer.add_param_group({"params": self.model[0].parameters(), "lr": 0.02})
                if self.scheduler is not None:
                    self.scheduler.base_lrs.append(0.02)
                    self.scheduler.lr_lambdas.append(self.scheduler.lr_lambdas[0])
            self.step(*DATA[self.step.steps % 4])
        return copy.deepcopy({**lasting_state(self.step), "average": self.step.state_dict()["average"]})


@pytest.mark.parametrize(
    "arguments", [["flag"], ["group"], ["group", lambda optimizer: schedulers.LambdaLR(optimizer, lambda n: 0.9**n)]]
)
def test_what_the_run_has_unfrozen_or_added_comes_from_the_checkpoint(tmp_path, arguments):
    whole = Unfreezing(*arguments)
    for at in (1, 4):
        whole.train(at)
        whole.step.save(tmp_path / str(at))
    expected = whole.train(7)
    resumed = Unfreezing(*arguments)
    resumed.step.load(tmp_path / "4")
    assert_identical(resumed.train(7), expected)
    resumed.step.load(tmp_path / "1")
    assert_identical(resumed.train(7), expected)


def test_a_layer_that_the_script_now_freezes_stays_frozen(tmp_path):
    def run(steps, is_frozen):
        step = TrainStep(model := network(), AdamW(model.parameters()), mse)
        model[0].requires_grad_(not is_frozen)
        finish(Run(step, DATA, tmp_path, steps=steps, progress=False), step)
        return model[0].weight

    before = run(2, False)
    with pytest.warns(UserWarning, match=r"0\.weight is frozen"):
        assert torch.equal(run(4, True), before)


def test_a_checkpoint_from_a_validation_has_the_modes_of_training():
    _, step = build()
    step._training.modules[0][1].eval()
    trained(step, 1)._training.modules[0].eval()
    _, resumed = build()
    resumed.load_state_dict(step.state_dict())
    assert [module.training for module in resumed._training.modules[0]] == [True, False, True, True, True]


@pytest.mark.parametrize("with_run", [False, True])
def test_a_frozen_teacher_that_moves_is_kept(tmp_path, with_run):
    def run(folder, steps):
        torch.manual_seed(0)
        model = nn.ModuleDict({name: nn.Linear(3, 1) for name in ("student", "teacher", "base")})
        model.requires_grad_(False).student.requires_grad_()
        loss = lambda m, x, y: mse(m.student, x, y + m.teacher(x) + m.base(x))  # noqa: E731
        step = TrainStep(model, AdamW(model.student.parameters(), 0.1), loss)
        path = tmp_path / folder
        if not with_run and path.exists():
            step.load(path)
        data = Run(step, DATA, path, steps=steps, include_frozen=False, progress=False)
        for batch in data if with_run else DATA[step.steps : steps]:
            step(*batch)
            model.teacher.weight.data[0, 1].lerp_(model.student.weight.data[0, 1], 0.5)
        if not with_run:
            step.save(path, include_frozen=False)
        saved = torch.load(path / f"step-{steps:08}" if with_run else path)
        assert sorted(saved["frozen"]) == ["base.bias", "base.weight", "teacher.bias"]
        return model.state_dict()

    run("parts", 1), run("parts", 2)
    assert_identical(run("parts", 4), run("whole", 4))


@pytest.mark.parametrize("beside", [None, "milestones"])
def test_a_scheduler_that_is_given_to_nothing_is_told_at_the_first_save(tmp_path, beside):
    optimizer, step = build(beside, 100)
    by_hand = schedulers.ExponentialLR(optimizer, 0.9)
    with pytest.warns(UserWarning, match="ExponentialLR sets this optimizer's rate") as told:
        for batch in Run(step, DATA, tmp_path, save_every=1, progress=False):
            step(*batch)
            by_hand.step()
    assert len(told) == 1


def test_one_in_the_extras_is_not(tmp_path):
    optimizer, step = build()
    by_hand = schedulers.ExponentialLR(optimizer, 0.9)
    trained(step, 1)
    by_hand.step()
    with warnings.catch_warnings(record=True) as told:
        step.save(tmp_path / "with", extras={"mine": [by_hand.state_dict()]})
    assert told == []


def test_a_checkpoint_without_a_record_takes_the_rate_and_the_schedule_and_tells_of_the_rest():
    state = trained(build("cosine", 10)[1], 5).state_dict()
    del state["configurations"], state["flags"]
    state["first_rates"] = {"0.weight": 0.01}
    build("cosine", 10)[1].load_state_dict(state)
    optimizer, step = build("cosine", 20, lr=0.02, weight_decay=0.3)
    with pytest.warns(UserWarning, match="T_max from 10 to 20"), pytest.warns(UserWarning, match="decay=0.01 stays"):
        step.load_state_dict(state)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(plain_options("cosine", 20, 0.02)[5][0])
