"""The host waits as often as the manual says, for every caller, optimizer and option."""

import functools
import io
import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import surestep
from surestep import AdamW, Guard, Loss, Run, TrainStep
from tests.support import compiling
from tests.support.cuda import host_waits, quick_kernels
from tests.support.steps import OPTIMIZERS, batches, mse, network

pytestmark = pytest.mark.simulated

GPU = torch.device("cuda", 1)  # It is not the current one, so "cuda" alone is a mistake.
BY_CLOSURE = [name for name in OPTIMIZERS if name.endswith(("LBFGS", "SSBroyden"))]
SKIPPING = [name for name in OPTIMIZERS if name.startswith(("Adan", "our")) or name.endswith(" fused")]


@pytest.fixture(autouse=True)
def _on_one_gpu():
    from tests.simulator.watch import only_device

    with only_device(GPU.index), quick_kernels():
        yield


def data(count=6):
    """The third batch is bad."""
    found = [(x.to(GPU), y.to(GPU)) for x, y in batches(count)]
    found[2][0].fill_(math.nan)
    return found


def trainer(caller, make=AdamW, loss_fn=mse, schedule=None, **options):
    model = network(0.1).to(GPU)
    optimizer = make(model.parameters())
    options["scheduler"] = schedule and schedule(optimizer)
    if caller == "TrainStep":
        step = TrainStep(model, optimizer, loss_fn, **options)
        return step, step
    parts = options.pop("micro_batches", 1)
    autocast = functools.partial(torch.autocast, "cuda", enabled=options.pop("precision", None) is not None)
    guard = Guard(model, optimizer, **options)

    def train(x, y):
        for part in zip(x.chunk(parts), y.chunk(parts), strict=True):
            with autocast():
                loss = loss_fn(model, *part)
            guard.backward(loss)
        return guard.step()

    return guard, train


def waits_of_each(train, given):
    found = []
    for batch in given:
        with host_waits() as waits:
            train(*batch)
        found.append(waits)
    return found


every_caller = pytest.mark.parametrize("caller", ["TrainStep", "Guard"])


@every_caller
@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name not in [*BY_CLOSURE, "our SOAP"]])
def test_an_optimizer_costs_one_wait_a_step(caller, name):
    """It is for the previous step if the optimizer can skip on the device, so the first step has none."""
    _, train = trainer(caller, lambda params: OPTIMIZERS[name]([p for p in params if name != "Muon" or p.dim() == 2]))
    found = waits_of_each(train, data())
    if name in ("Adafactor", "ASGD", "Rprop"):  # These wait in their own code too.
        found = [[wait for wait in waits if "updater.py" not in wait.place] for waits in found]
    assert found == [[] if name in SKIPPING else ["event"], *[["event"]] * 5]


@every_caller
def test_soap_waits_more_only_for_new_bases(caller):
    """The skip of step 2 puts off the refresh. The host learns of that when it asks at step 4."""
    _, train = trainer(caller, functools.partial(surestep.SOAP, precondition_frequency=4))
    found = waits_of_each(train, data(11))
    assert [index for index, waits in enumerate(found) if waits != ["event"]] == [0, 4, 5, 9]


def counted(model, x, y):
    return Loss(sum=((model(x) - y).square() * (y > 0)).sum(), count=(y > 0).sum())


def entropy(model, x, y):
    return functional.cross_entropy(functional.pad(model(x), (0, 1)), torch.where(y[:, 0] > -1, 1, -100))


OPTIONS = {
    "clipping": {"max_grad_norm": 0.1},
    "bf16": {"precision": "bf16"},
    "a dynamic scale": {"precision": "fp16", "loss_scale": lambda: surestep.DynamicScale(window=1)},
    "an adaptive scale": {"precision": "fp16", "loss_scale": lambda: surestep.AdaptiveScale(window=1)},
    "a fixed scale": {"loss_scale": lambda: 0.5},
    "micro-batches": {"micro_batches": 2},
    "a count": {"micro_batches": 2, "loss_fn": counted},
    "ignored labels": {"micro_batches": 2, "loss_fn": entropy},
    "a checkpointed loss": {"micro_batches": 2, "loss_fn": lambda *args: checkpoint(mse, *args, use_reentrant=False)},
    "a divisor on the GPU": {"micro_batches": 2, "loss_fn": lambda m, x, y: m(x).sum() / torch.ones_like(y).sum()},
    "terms": {"loss_fn": lambda *args: {"a": counted(*args), "b": Loss(mean=mse(*args))}},
    "metrics": {"loss_fn": lambda m, x, y: {"loss": mse(m, x, y), "positive": (y > 0).float().mean()}},
    "spikes": {"spike_threshold": "auto"},
    "local norms": {"local_norm": True},
    "local norms of groups": {"local_norm": "group"},
    "an average": {"ema": 0.9},
    "a log": {"log": io.StringIO},
    "a schedule": {"schedule": lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)},
    "a rate on the GPU": {"make": lambda params: AdamW(params, torch.full((), 0.01, device=GPU))},
    "no checks": {"checks": None},
}


@every_caller
@pytest.mark.parametrize("name", OPTIONS)
def test_no_option_adds_a_wait(caller, name):
    options = {key: value() if key in ("loss_scale", "log") else value for key, value in OPTIONS[name].items()}
    _, train = trainer(caller, **options)
    first, *later = waits_of_each(train, data(10))
    assert later == [["event"]] * 9
    assert first == [] or (caller == "TrainStep" and "micro_batches" in options)  # Its first split batch is audited.


def test_a_compiled_step_waits_once():
    with compiling.cheaply(False) as graphs:
        _, train = trainer("TrainStep", compile=True, micro_batches=2, loss_fn=counted)
        assert waits_of_each(train, data())[1:] == [["event"]] * 5
    assert graphs


def test_rollback_waits_for_its_snapshots_only():
    _, train = trainer("TrainStep", rollback=True)
    found = waits_of_each(train, [(x.to(GPU), y.to(GPU)) for x, y in batches(1)] * 40)
    assert sum(waits not in ([], ["event"]) for waits in found) <= 4


def test_a_run_adds_no_wait_between_saves(tmp_path):
    """After the first step, it looks once at the batch and at what it will have to store."""
    step, train = trainer("TrainStep")
    counts = []
    with host_waits() as waits:
        for batch in Run(step, data(), tmp_path, steps=6, progress=False):
            train(*batch)
            counts.append(len(waits))
    assert [count - counts[1] for count in counts[1:]] == list(range(5))


@pytest.mark.parametrize("name", ["Adan", "our AdamW", "our 8 bits", "our Muon"])
def test_tritons_kernels_take_a_step_as_the_cpu_does(name, monkeypatch):
    pytest.importorskip("triton")
    found = []
    for device, backend in ((GPU, "triton"), (torch.device("cpu"), "numba")):
        monkeypatch.setenv("SURESTEP_BACKEND", backend)
        torch.manual_seed(0)
        model = nn.Linear(3, 1).to(device)
        step = TrainStep(model, OPTIMIZERS[name](model.parameters()), mse, max_grad_norm=0.1, loss_scale=4, ema=0.5)
        waits = waits_of_each(step, [(x.to(device), y.to(device)) for x, y in data(4)[1:]])
        assert surestep.kernels.backend_name(device, torch.float32) == backend
        assert waits == ([[], ["event"], ["event"]] if device == GPU else [[]] * 3)
        found.append([param.detach().cpu().clone() for param in model.parameters()])
        with step.averaged():
            found[-1] += [param.detach().cpu().clone() for param in model.parameters()]
    torch.testing.assert_close(*found)
