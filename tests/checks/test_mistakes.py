"""Each mistake is told once within 200 steps, by its own check."""

import io
import itertools
import json
import math

import pytest
import torch
import transformers as hf
from torch import nn
from torch.optim import lr_scheduler

from surestep import Adan, Guard, TrainingWarning, TrainStep
from tests.support.cuda import quick_kernels
from tests.support.findings import told
from tests.support.modes import host_reads
from tests.support.steps import lasting_state
from tests.support.tensors import assert_identical


def mse(model, x, y):
    return (model(x) - y).square().mean()


class Run:
    """A healthy regression, for a mistake to be made in. `between` is called with the step's number."""

    def __init__(
        self,
        own_loop=False,
        dtype=torch.float32,
        lr=1e-2,
        schedule=None,
        loss_fn=mse,
        optimizer=None,
        device="cpu",
        **options,
    ):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Dropout(0.01), nn.Linear(16, 1)).to(device, dtype)
        self.device = device
        self.optimizer = (optimizer or torch.optim.Adam)(self.model.parameters(), lr=lr)
        self.scheduler, self.loss_fn, self.dtype = schedule and schedule(self.optimizer), loss_fn, dtype
        options = {"scheduler": self.scheduler, "log": io.StringIO(), **options}
        self.log, self.own_loop = options["log"], own_loop
        self.guard = (
            Guard(self.model, self.optimizer, **options)
            if own_loop
            else TrainStep(self.model, self.optimizer, loss_fn, **options)
        )

    def go(self, steps=200, between=lambda _: None, spoil=lambda _: 1):
        for number in range(steps):
            x = torch.randn(16, 3)
            batch = (
                x.to(self.device, self.dtype),
                ((x.sum(1, keepdim=True) + 0.3 * torch.randn(16, 1)) * spoil(number)).to(self.device, self.dtype),
            )
            if self.own_loop:
                self.guard.backward(self.loss_fn(self.model, *batch))
                self.guard.step()
            else:
                self.guard(*batch)
            between(number)
        self.guard.check()
        return self


def replaced_layer(run):
    run = run()
    run.model[3] = nn.Linear(16, 1, device=run.device)
    return run.go()


def added_layer(run):
    run = run().go(300)
    run.model[1] = nn.PReLU(device=run.device)
    return run.go()


def assigned(run):
    (run := run()).model.load_state_dict({k: v.clone() for k, v in run.model.state_dict().items()}, assign=True)
    return run.go()


def unused(run):
    return run(loss_fn=lambda m, x, y: (m[3](m[0](x).detach()) - y).square().mean()).go()


def in_eval_mode(run):
    (run := run()).model.eval()
    return run.go()


def left_in_eval_mode(run):
    (run := run()).go(300).model.eval()
    return run.go()


def stepping(run, name):
    run = run(schedule=lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.999))
    return run.go(between=lambda _: getattr(run, name).step())


def damaged(run):
    run = run().go(300)
    for param in run.model.parameters():
        param.detach().mul_(-30)
    return run.go()


def scheduled(factor):
    return lambda optimizer: lr_scheduler.LambdaLR(optimizer, factor)


MISTAKES = {
    "a replaced layer": (replaced_layer, "replaced_layer", "3.weight"),
    "a layer added later": (added_layer, "replaced_layer", "1.weight"),
    "assign=True": (assigned, "replaced_layer", "assign=True"),
    "item": (
        lambda run: run(loss_fn=lambda *args: torch.tensor(mse(*args).item(), requires_grad=True)).go(),
        "no_gradient",
        "0.weight",
    ),
    "an unused layer": (unused, "never_a_gradient", "0.weight, 0.bias"),
    "a column minus a row": (
        lambda run: run(loss_fn=lambda m, x, y: mse(m, x, y[:, 0])).go(),
        "broadcast",
        "test_mistakes.py, line",
    ),
    "a row minus a column": (
        lambda run: run(loss_fn=lambda m, x, y: (y - m(x)[:, 0]).abs().mean()).go(),
        "broadcast",
        "(16, 1)",
    ),
    "mse_loss broadcasts": (
        lambda run: run(loss_fn=lambda m, x, y: nn.functional.mse_loss(m(x), y[:, 0])).go(),
        "broadcast",
        "squeeze",
    ),
    "l1_loss broadcasts": (
        lambda run: run(loss_fn=lambda m, x, y: nn.functional.l1_loss(m(x), y[:, 0])).go(),
        "broadcast",
        "squeeze",
    ),
    "log cosh broadcasts": (
        lambda run: run(loss_fn=lambda m, x, y: (m(x) - y[:, 0]).cosh().log().mean()).go(),
        "broadcast",
        "squeeze",
    ),
    "a wild first update": (
        lambda run: run(lr=1e-5, schedule=scheduled(lambda t: 1 if t else 1000)).go(),
        "lr_spike",
        "lr=0.01",
    ),
    "bfloat16": (lambda run: run(dtype=torch.bfloat16, lr=1e-6).go(), "stuck_weights", "0.weight"),
    "lr 0": (lambda run: run(lr=0.0).go(), "zero_lr", "Set lr"),
    "a negative lr": (
        lambda run: run(lr=1e-4, schedule=scheduled(lambda t: 1 - t / 150)).go(),
        "negative_lr",
        "past its end",
    ),
    "the scheduler too": (lambda run: stepping(run, "scheduler"), "scheduler_twice", "ExponentialLR"),
    "the optimizer too": (lambda run: stepping(run, "optimizer"), "optimizer_twice", "test_mistakes.py, line"),
    "a plateau on batches": (lambda run: run(schedule=lr_scheduler.ReduceLROnPlateau).go(), "plateau", "once an epoch"),
    "a plateau of maxima": (
        lambda run: run(schedule=lambda o: lr_scheduler.ReduceLROnPlateau(o, "max")).go(),
        "plateau",
        "max",
    ),
    "eval mode": (in_eval_mode, "eval_mode", "model.train()"),
    "eval mode later": (left_in_eval_mode, "eval_mode", "'2'"),
    "mostly skips": (
        lambda run: run().go(spoil=lambda n: math.nan if n % 11 else 1),
        "many_skips",
        "loss was non-finite",
    ),
    "one wild update": (
        lambda run: run(lr=1e-5, schedule=scheduled(lambda t: 1000 if t == 50 else 1)).go(),
        "lr_spike",
        "lr=0.01",
    ),
    "damage": (damaged, "risen_loss", "earlier checkpoint"),
}


@pytest.mark.parametrize("name", MISTAKES)
@pytest.mark.parametrize("way", ["TrainStep", "Guard", pytest.param("GPU", marks=pytest.mark.simulated)])
def test_it_is_told_once_and_logged(name, way):
    make, check, words = MISTAKES[name]
    options = {"own_loop": way == "Guard"}
    if way == "GPU":
        options["device"] = "cuda"
        options["optimizer"] = lambda params, lr: torch.optim.Adam(params, lr, fused=True)
    with told() as found, quick_kernels(options.get("device")):
        run = make(lambda **more: Run(**options, **more))
    assert [(each.check, words in str(each)) for each in found] == [(check, True)], found
    rows = map(json.loads, run.log.getvalue().splitlines())
    assert [f"{each['check']}: {each['message']}" for row in rows for each in row.get("warnings", ())] == [
        str(found[0])
    ]


def test_a_pretrained_model_in_a_wrapper_with_functional_dropout_is_told():
    config = hf.OPTConfig(vocab_size=8, hidden_size=8, ffn_dim=8, num_hidden_layers=1, num_attention_heads=1)
    model, tokens = nn.ModuleList([hf.OPTForCausalLM(config).eval()]), torch.ones(2, 3, dtype=torch.int64)
    with told() as found:
        TrainStep(model, Adan(model.parameters()), lambda m, x: m[0](x, labels=x))(tokens)
    assert [each.check for each in found] == ["eval_mode"]


def test_a_write_to_the_batch_is_told():
    with told() as found:
        Run(loss_fn=lambda m, x, y: mse(m, x, y.mul_(2)), micro_batches=1).go(3)
    assert [(each.check, "argument 2" in str(each)) for each in found] == [("batch_written", True)]


def test_a_check_can_raise_or_be_silenced_alone():
    def run(checks):
        run = Run(loss_fn=lambda m, x, y: mse(m, x, y[:, 0]), checks=checks)
        run.model.eval()
        return run

    for checks, expected in (({"broadcast": None}, ["eval_mode"]), (None, []), ("warn", ["broadcast", "eval_mode"])):
        with told() as found:
            run(checks).go(3)
        assert [each.check for each in found] == expected
    with pytest.raises(TrainingWarning, match="broadcast"):
        (strict := run("raise")).go(3)
    assert strict.guard.steps == 1
    for checks in ("all", True, {"broadcasts": None}, {"broadcast": "off"}):
        with pytest.raises(ValueError, match="checks"):
            run(checks)


@pytest.mark.parametrize("own_loop", [False, True])
def test_checks_change_nothing_call_nothing_and_read_nothing(gpu, own_loop):
    outcomes = []
    for checks in ("warn", None):
        calls = itertools.count()
        run = Run(
            own_loop,
            torch.bfloat16,
            loss_fn=lambda *args, calls=calls: (next(calls), mse(*args))[1],
            optimizer=Adan,
            checks=checks,
            device=gpu,
        )
        with host_reads() as reads:
            run.go(210)
        outcomes.append((lasting_state(run.guard), next(calls), reads, torch.get_rng_state()))
    assert_identical(*outcomes)
