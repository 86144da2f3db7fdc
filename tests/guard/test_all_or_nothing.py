"""An update happens whole or not at all, or the user is told."""

import concurrent.futures
import contextlib
import math
import signal
import sys

import pytest
import torch
from torch import nn

from surestep import Adan, DivergenceError, Guard, TrainStep
from tests.support.pairs import every_pair
from tests.support.steps import OPTIMIZERS, batches, build, column, lasting_state, mse, network
from tests.support.tensors import assert_identical


class Halting(torch.optim.Optimizer):
    """SGD that calls `between` after its first parameter."""

    def __init__(self, params, between):
        super().__init__(params, {"lr": 0.1})
        self.between = between

    @torch.no_grad()
    def step(self, closure=None):
        for index, param in enumerate(self.param_groups[0]["params"]):
            param.sub_(param.grad, alpha=0.1)
            if index == 0:
                self.between()


def halting(between, own_loop):
    model = nn.Linear(1, 1)
    for param in model.parameters():
        nn.init.ones_(param)
    if not own_loop:
        return model, (step := TrainStep(model, Halting(model.parameters(), between), max_grad_norm=None)), step
    guard = Guard(model, Halting(model.parameters(), between), max_grad_norm=None)
    return model, guard, lambda x: (guard.backward(model(x)), guard.step())


@contextlib.contextmanager
def handled(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
        assert signal.getsignal(number) is handler
    finally:
        signal.signal(number, before)


@pytest.mark.parametrize("own_loop", [False, True])
@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_waits_for_the_end_of_the_update(own_loop, number, error, tmp_path):
    model, guard, step = halting(lambda: signal.raise_signal(number), own_loop)
    with handled(number, signal.default_int_handler if error is KeyboardInterrupt else lambda *_: sys.exit()):
        for count in (1, 2):
            with pytest.raises(error):
                step(column(1))
            guard.save(tmp_path / "checkpoint")
            assert [model.weight.item(), model.bias.item(), guard.steps] == pytest.approx(
                [1 - count / 10] * 2 + [count]
            )


@every_pair(name=["Adan unfused", "Adam", "AdamW fused"], own_loop=[False, True], on_devices=True)
def test_ctrl_c_at_any_call_leaves_a_whole_number_of_steps(target, name, own_loop):
    def fresh():
        model = network().to(target)
        optimizer = OPTIMIZERS[name](model.parameters())
        options = {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "loss_scale": 4}
        guard = Guard(model, optimizer, **options) if own_loop else TrainStep(model, optimizer, mse, **options)
        return guard, lambda: (guard.backward(mse(model, *batch)), guard.step()) if own_loop else guard(*batch)

    def run(step, interrupt_at):
        calls = 0

        def profile(frame, event, _):
            nonlocal calls
            calls += event == "call"
            if calls == interrupt_at and event == "call":
                signal.raise_signal(signal.SIGINT)

        sys.setprofile(profile)
        try:
            step()
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
            torch.set_grad_enabled(True)  # torch's own context managers can be cut short.
        return calls

    batch = [tensor.to(target) for tensor in batches(1)[0]]
    clean, clean_step = fresh()
    states = {}
    for count in (1, 2, 3):
        total = run(clean_step, None)
        states[count] = lasting_state(clean)
    outcomes = set()
    for moment in range(1, total, total // 40):
        guard, step = fresh()
        with handled(signal.SIGINT, signal.default_int_handler):  # A background job starts with it ignored.
            step(), run(step, moment)
        if own_loop:
            guard.discard()
        outcomes.add(guard.steps)
        step()
        assert_identical(lasting_state(guard), states[guard.steps])
    assert outcomes == {1, 2}


def in_a_thread(action):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(action).result(60)


@pytest.mark.parametrize("own_loop", [False, True])
@pytest.mark.parametrize(
    ("caller", "named"), [(in_a_thread, "another thread"), (lambda action: action(), "signal handler")]
)
def test_nothing_gets_in_while_a_step_runs(own_loop, caller, named, tmp_path):
    def intrude():
        refused = [lambda: guard.save(tmp_path / "checkpoint"), guard.state_dict, lambda: guard.load_state_dict(start)]
        for action in (*refused, guard.step if own_loop else lambda: guard(column(1))):
            with pytest.raises(RuntimeError, match=named):
                caller(action)

    model, guard, step = halting(intrude, own_loop)
    start = guard.state_dict()
    step(column(1))
    assert (guard.steps, model.bias.item(), list(tmp_path.iterdir())) == (1, pytest.approx(0.9), [])


def test_a_step_waits_for_a_save_in_another_thread(tmp_path):
    step, batch, started = build("Adan"), batches(1)[0], []
    with concurrent.futures.ThreadPoolExecutor(1) as pool:

        def start_a_step(*_):
            if not started:
                started.append(pool.submit(step, *batch))
                assert concurrent.futures.wait(started, 0.2).not_done

        with step._training.modules[0].register_state_dict_pre_hook(start_a_step):
            step.save(tmp_path / "checkpoint")
        assert not started[0].result(60).skipped
    assert (torch.load(tmp_path / "checkpoint", weights_only=True)["counters"]["steps"], step.steps) == (0, 1)


@pytest.mark.parametrize("own_loop", [False, True])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_a_torn_state_is_neither_trained_nor_saved(own_loop, error, tmp_path):
    failures = [error]

    def fail():
        if failures:
            raise failures.pop()

    (model, guard, step), path = halting(fail, own_loop), tmp_path / "checkpoint"
    guard.save(path)
    with pytest.raises(error), pytest.warns(UserWarning, match="torn"):
        step(column(1))
    for action in (lambda: step(column(1)), lambda: guard.save(path), guard.state_dict):
        with pytest.raises(RuntimeError, match=f"torn: Halting raised {error.__name__}.*load"):
            action()
    guard.load(path)
    step(column(1))
    assert [model.weight.item(), model.bias.item(), guard.steps] == pytest.approx([0.9, 0.9, 1])


@pytest.mark.parametrize("name", ["Adan", "Adam", "AdamW fused"])
@pytest.mark.parametrize(("moment", "steps"), [("pre", 1), ("post", 2)])
def test_an_error_in_a_step_hook_tears_nothing(device, name, moment, steps):
    step, clean, batch = build(name), build(name), batches(1)[0]
    register = getattr(step._training.optimizers[0], f"register_step_{moment}_hook")
    with register(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        step(*batch)
    for each in (step, *[clean] * steps):
        each(*batch)
    assert_identical((lasting_state(step), step.steps), (lasting_state(clean), steps))


FAULTS = {
    "freed weight": lambda group: group["params"][0].untyped_storage().resize_(0),
    "freed gradient": lambda group: group["params"][0].grad.untyped_storage().resize_(0),
    "negative lr": lambda group: group.update(lr=-1.0),
    "two rates": lambda group: group.update(lr=torch.ones(2)),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("warm", [False, True])
def test_adan_that_raises_in_a_later_group_has_changed_nothing(backend, fault, warm):
    weights = [nn.Parameter(torch.ones(3)) for _ in range(2)]
    optimizer = Adan([{"params": [weight]} for weight in weights])
    for weight in weights:
        weight.grad = torch.ones(3)
    if warm:
        optimizer.step()
    before = weights[0].detach().clone()
    FAULTS[fault](optimizer.param_groups[1])
    with pytest.raises((RuntimeError, ValueError), match=r"freed|lr"):
        optimizer.step()
    assert (weights[0].equal(before), [int(state["step"]) for state in optimizer.state.values()]) == (
        True,
        [1, 1] * warm,
    )


def test_a_later_adan_that_raises_holds_back_the_others():
    model = network()
    optimizers = [torch.optim.SGD(model[0].parameters()), Adan(model[1].parameters()), Adan(model[4].parameters())]
    step = TrainStep(model, optimizers, mse)
    optimizers[2].param_groups[0]["eps"] = -1
    with pytest.raises(ValueError, match="eps"):
        step(*batches(1)[0])
    assert_identical(step.state_dict()["model"], network().state_dict())


@pytest.mark.filterwarnings("ignore:eps=")
@pytest.mark.parametrize("ending", ["step", "check", "save"])
@pytest.mark.parametrize(
    ("dtype", "make"),
    [
        (torch.float16, torch.optim.AdamW),
        (torch.float32, lambda params: torch.optim.Adam(params, eps=0.0, fused=True)),
        (torch.float32, lambda params: Adan(params, lr=1e39)),
    ],
)
def test_an_update_that_loses_weights_stops_by_the_next_step(device, ending, dtype, make, tmp_path):
    """The lost row is never used, so no loss would show it."""
    table = nn.Embedding(2, 1, dtype=dtype)
    step = TrainStep(
        table, make(table.parameters()), lambda m, factor: m(torch.tensor([0])).sum() * factor, max_skips=None
    )
    assert step(math.nan).skipped and not step(1.0).skipped
    with pytest.raises(DivergenceError, match=r"step 2 made .* are lost: weight") as caught:
        {"step": lambda: step(1.0), "check": step.check, "save": lambda: step.save(tmp_path / "checkpoint")}[ending]()
    assert (caught.value.step, caught.value.cause, caught.value.parameters) == (2, "weights", ["weight"])


def test_weights_that_are_masked_or_mended_are_not_lost():
    model = nn.Linear(1, 3)
    model.bias.detach()[0] = -math.inf
    step = TrainStep(model, torch.optim.Adam(model.parameters(), eps=0.0), lambda m, x: -m(x).log_softmax(1)[0, 1])
    for _ in range(3):
        assert not step(column(1)).skipped
        assert model.weight[0].isnan()
        model.weight.detach().nan_to_num_(), model.bias.detach()[:1].fill_(-math.inf)
