"""Guard in a hand-written loop."""

import concurrent.futures
import copy
import gc
import io
import math
import pickle
import types
import warnings
import weakref

import pytest
import pytorch_optimizer
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

from surestep import LBFGS, Adan, DivergenceError, DynamicScale, Guard, Loss, TrainingWarning, TrainStep
from tests.support.modes import host_reads
from tests.support.steps import OPTIMIZERS, batches, column, lasting_state, mse, network
from tests.support.tensors import assert_identical

MAKERS = ["Adan", "AdamW", "AdamW fused"]


def guarded(name="Adan", model=None, **options):
    model = network() if model is None else model
    optimizer = OPTIMIZERS[name](model.parameters())
    return model, Guard(model, optimizer, scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), **options)


def train(model, guard, x, y):
    guard.backward(mse(model, x, y))
    return guard.step()


@pytest.mark.parametrize("name", MAKERS)
@settings(max_examples=5)
@given(factors=st.lists(st.sampled_from([1, 1, math.nan, 1e25, 1e4]), min_size=1, max_size=6))
def test_it_equals_train_step(device, name, factors):
    def options():
        return {"loss_scale": DynamicScale(window=2), "spike_threshold": 50, "local_norm": True, "log": io.StringIO()}

    (model, guard), twin = guarded(name, **(ours := options())), network()
    optimizer = OPTIMIZERS[name](twin.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    step = TrainStep(twin, optimizer, mse, scheduler=scheduler, **(theirs := options()))
    for (x, y), factor in zip(batches(6), factors, strict=False):
        batch = (x, y * factor) if factor == 1e4 else (x * factor, y)
        report, expected = train(model, guard, *batch), step(*batch)
        assert (repr(report.as_dict()), report.cause) == (repr(expected.as_dict()), expected.cause)
        assert (report.cause is None) == (factor == 1)
        assert all(param.grad is None for param in model.parameters())
    assert_identical(lasting_state(guard), lasting_state(step))
    assert ours["log"].getvalue() == theirs["log"].getvalue() != ""


def test_losses_add_up_as_in_torch():
    (model, guard), twin, data = guarded("SGD", max_grad_norm=None, loss_scale=64), network(), batches(3)
    losses = [mse(twin, *batch) for batch in data]
    sum(losses).backward()
    OPTIMIZERS["SGD"](twin.parameters()).step()
    for batch in data:
        guard.backward(mse(model, *batch))
    assert guard.step().loss.item() == pytest.approx(sum(losses).item())
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=True)


WAYS = {
    "the model": lambda model: model,
    "its forward": lambda model: model.forward,
    "its layers": lambda model: lambda x: model[2:](model[:2](x)),
    "compiled apart": compiled,
    "a compiled function": lambda model: compiled(lambda x: model(x)),
    "compiled in part": lambda model: lambda x, body=compiled(model[:2]): model[2:](body(x)),  # noqa: B008
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("plain_backward", [False, True])
@pytest.mark.filterwarnings("error::UserWarning")
def test_bad_batches_leave_no_trace_however_the_model_is_run(device, way, plain_backward):
    states = []
    for factors in ([1], [math.nan, 1, 1e25]):
        model, guard = guarded()
        call = WAYS[way](model)
        for x, y in batches(2):
            for factor in factors:
                loss = mse(call, x * factor, y)
                loss.backward() if plain_backward else guard.backward(loss)
                report = guard.step()
                assert (report.skipped, report.loss.isnan()) == (factor != 1, plain_backward or math.isnan(factor))
        states.append(lasting_state(guard))
    assert_identical(*states)


@pytest.mark.parametrize("wrap", [lambda model: model, compiled])
def test_what_happens_between_steps_is_not_undone(wrap):
    (model, guard), (x, y) = guarded(model=wrap(network())), batches(1)[0]
    train(model, guard, x, y)
    with torch.no_grad():
        model(x + 5)
    before = lasting_state(guard)
    assert train(model, guard, x * math.nan, y).cause == "loss"
    assert_identical(lasting_state(guard), before)


def test_a_hook_that_writes_a_buffer_comes_after_the_note():
    model, guard = guarded(model=nn.utils.spectral_norm(nn.Linear(3, 4)))
    before = lasting_state(guard)
    train(model, guard, torch.full((2, 3), math.nan), 0)
    assert_identical(lasting_state(guard), before)


def test_an_unseen_forward_is_told_once_and_guarded_from_then_on():
    (model, guard), (x, y) = guarded(), batches(1)[0]
    train(model, guard, x, y)
    call = compiled(model)
    with pytest.warns(UserWarning, match=r"guard\.begin\(\)"):
        train(call, guard, x, y)
    before = lasting_state(guard)
    train(call, guard, x * math.nan, y)
    assert_identical(lasting_state(guard), before)


def test_a_first_forward_under_a_function_transform():
    model = nn.Sequential(nn.Linear(3, 1))
    model.register_buffer("shift", torch.ones(1))
    guard = Guard(model, Adan(model.parameters()))
    for value, cause in ((1.0, None), (math.nan, "loss"), (1.0, None)):
        guard.backward(torch.vmap(torch.func.grad(lambda x: model(x).square().sum()))(torch.full((2, 3), value)).sum())
        assert guard.step().cause == cause


def test_begin_clears_and_discard_gives_up(device):
    (model, guard), (twin, clean), (first, second) = guarded(), guarded(), batches(2)
    guard.discard()
    guard.backward(mse(model, *second))
    guard.discard()
    for param in model.parameters():
        param.grad = torch.full_like(param, math.nan)
    guard.begin()
    train(model, guard, *first), train(twin, clean, *first)
    with model[0].weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        guard.backward(mse(model, *second))
    train(model, guard, *second), train(twin, clean, *second)
    assert_identical((lasting_state(guard), guard.steps), (lasting_state(clean), 2))


def test_the_stop_and_the_explanation_say_what_was_non_finite(device):
    (model, guard), (x, y) = guarded(max_skips=1), batches(1)[0]
    assert guard.explain().step is None
    train(model, guard, x, y)
    before = lasting_state(guard)
    train(model, guard, x * 1e25, y)
    found = guard.explain()
    assert (found.step, found.cause, found.parameters) == (2, "buffer", ("1.running_var",))
    assert "1.running_var" in str(found)
    with pytest.raises(DivergenceError, match="2 steps in a row") as caught:
        for _ in range(2):
            train(model, guard, x, y * math.nan)
    assert (caught.value.step, caught.value.explanation.cause, guard.steps) == (2, "loss", 3)
    assert_identical(lasting_state(guard), before)
    assert not train(model, guard, x, y).skipped


def test_checkpoints_resume_and_move_to_train_step(tmp_path):
    (model, guard), data = guarded(loss_scale=DynamicScale(window=1)), batches(4)
    for batch in data[:2]:
        train(model, guard, *batch)
    model.eval()(data[0][0])  # Validation with gradients, as a PINN's is.
    guard.save(tmp_path / "checkpoint", extras=7)
    other, resumed = guarded(model=network(seed=1), loss_scale=DynamicScale(window=1))
    optimizer = Adan((third := network(seed=2)).parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    step = TrainStep(third, optimizer, mse, scheduler=scheduler, loss_scale=DynamicScale(window=1))
    resumed.backward(mse(other, *data[0]))
    assert resumed.load(tmp_path / "checkpoint") == step.load(tmp_path / "checkpoint") == 7
    for batch in data[2:]:
        train(model.train(), guard, *batch), train(other, resumed, *batch), step(*batch)
    assert_identical([lasting_state(resumed), lasting_state(step)], [lasting_state(guard)] * 2)


def test_half_a_step_is_not_saved(tmp_path):
    model, guard = guarded()
    loss = mse(model, *batches(1)[0])
    for _ in range(2):
        with pytest.raises(RuntimeError, match="half done"):
            guard.save(tmp_path / "checkpoint")
        guard.backward(loss, retain_graph=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", MAKERS)
def test_there_is_one_read_a_step(gpu, name):
    model, guard = guarded(name, loss_scale=DynamicScale(), log=io.StringIO(), spike_threshold="auto")
    with host_reads() as reads:
        for (x, y), factor in zip(batches(3), (1, math.nan, 1), strict=True):
            train(model, guard, x * factor, y)
    own_reads = [read for read in reads if name != "AdamW" or read == "tolist"]  # Its step counts are on the host.
    assert own_reads == ["tolist"] * (4 if name == "AdamW" else 3)  # One is the log's health by layer, at the look.


def test_whole_steps_run_on_meta_tensors():
    model, guard = guarded(model=network().to("meta"), loss_scale=DynamicScale())
    for batch in batches(3):
        train(model, guard, *(tensor.to("meta") for tensor in batch))
    guard.check()
    assert guard.steps == 3


def test_the_model_carries_nothing_of_the_guard_away():
    model, guard = guarded()
    model.register_forward_pre_hook(print)
    for clone in (copy.deepcopy(model), pickle.loads(stored := pickle.dumps(model))):
        assert [list(module._forward_pre_hooks.values()) for module in clone.modules()] == [[print], *[[]] * 5]
    assert b"surestep" not in stored
    alive = weakref.ref(guard)
    del guard
    gc.collect()
    assert (alive(), sum(len(module._forward_pre_hooks) for module in model.modules())) == (None, 1)


def gan():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)), network()


@pytest.mark.parametrize("scale", [None, 1024])
def test_a_gan_with_two_guards(device, scale):
    (maker, critic), (plain_maker, plain_critic) = gan(), gan()
    optimizers = [
        torch.optim.SGD(each.parameters(), lr=0.1, fused=True) for each in (critic, maker, plain_critic, plain_maker)
    ]
    for_critic, for_maker = (
        Guard([maker, critic], each, max_grad_norm=None, loss_scale=scale) for each in optimizers[:2]
    )
    for (real, _), noise, factor in zip(batches(3), torch.randn(3, 6, 2), (1, math.inf, 1), strict=True):
        for_critic.backward(critic(maker(noise).detach()).square().mean() + mse(critic, real, 1))
        assert not for_critic.step().skipped
        for_maker.backward(mse(critic, maker(noise) * factor, 1))
        assert for_maker.step().skipped == (factor != 1)

        optimizers[2].zero_grad()
        (plain_critic(plain_maker(noise).detach()).square().mean() + mse(plain_critic, real, 1)).backward()
        optimizers[2].step()
        if factor == 1:
            optimizers[3].zero_grad()
            mse(plain_critic, plain_maker(noise), 1).backward()
            optimizers[3].step()
    torch.testing.assert_close(
        [maker.state_dict(), critic.state_dict()], [plain_maker.state_dict(), plain_critic.state_dict()]
    )
    assert {"0.0.weight", "1.4.bias"} <= for_maker.state_dict()["model"].keys()


@pytest.mark.parametrize("own_loop", [False, True])
@pytest.mark.parametrize("make", [Adan, torch.optim.SGD])
def test_a_parameter_outside_the_optimizer_gets_its_true_gradient(device, own_loop, make):
    model, kept = nn.Linear(1, 1), lambda x: (x != 0).sum()
    options = {"optimizer": make([model.weight]), "loss_scale": 1024, "max_grad_norm": 1e-3}
    if own_loop:
        guard = Guard(model, **options)
    else:
        guard = TrainStep(model, loss_fn=lambda m, x: ((m(x) * x).sum(), kept(x)), micro_batches=2, **options)
    for x, expected in ((column(0, 3, 1, 2), 2), (column(0, 3, 1, 2), 2), (column(1, math.nan), None)):
        (guard.backward((model(x) * x).sum() / kept(x)), guard.step()) if own_loop else guard(x)
        guard.check()
        assert model.bias.grad is None if expected is None else model.bias.grad.item() == pytest.approx(expected)


def test_mistakes_are_told():
    model, guard = guarded(loss_scale=8)
    mse(model, *batches(1)[0]).backward()
    with pytest.raises(RuntimeError, match=r"in place of loss\.backward"):
        guard.step()
    guard.discard()
    guard.backward(mse(model, *batches(1)[0]))
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    with pytest.warns(UserWarning, match="multiplied by the loss scale"):
        guard.step()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        train(model, guard, *batches(1)[0])
    model, guard = guarded()
    with pytest.raises(RuntimeError, match="no gradient"):
        guard.step()
    for loss, error in ((1.0, TypeError), (model(torch.ones(2, 3)), ValueError), (torch.ones(()), RuntimeError)):
        with pytest.raises(error, match="loss"):
            guard.backward(loss)
    with pytest.raises(TypeError, match="TrainStep"):
        Guard(model, LBFGS(model.parameters()))
    with pytest.raises(TypeError, match="list of them"):
        Guard(model.parameters(), Adan(model.parameters()))


def test_a_name_cannot_steer_the_terminal():
    model = nn.Sequential()
    model.add_module("red\x1b[31m", nn.Linear(1, 1))
    step = TrainStep(model, Adan(model.parameters()), lambda m, x: m(x).sum(), max_skips=0)
    with pytest.raises(DivergenceError) as caught:
        step(column(math.nan))
    assert ("\x1b" in str(caught.value), str(caught.value).count(r"red\x1b[31m")) == (False, 2)


@pytest.mark.parametrize("way", ["reentrant", "frozen backbone"])
def test_a_first_part_without_gradients_is_undone_if_it_spoils_a_buffer(device, way):
    def call(x):
        if way == "reentrant":
            return checkpoint_sequential(model, 2, x.requires_grad_(), use_reentrant=True)
        with torch.no_grad():
            features = model[:2](x)
        return model[2:](features)

    (model, guard), (x, y) = guarded(), batches(1)[0]
    train(call, guard, x.clone(), y)
    before = lasting_state(guard)
    assert train(call, guard, x.detach() * math.nan, y).skipped
    assert_identical(lasting_state(guard), before)


def test_a_buffer_that_was_spoiled_before_any_module_ran_is_told():
    (model, guard), (x, y) = guarded(), batches(1)[0]
    train(model, guard, x, y)
    model[1].running_mean.fill_(math.nan)
    with pytest.warns(UserWarning, match=r"1\.running_mean, which holds NaN. Call guard\.begin"):
        train(model, guard, x * math.nan, y)


def test_weights_that_are_loaded_after_a_validation_with_gradients_stay():
    (model, guard), (x, y) = guarded(), batches(1)[0]
    train(model, guard, x, y)
    model.eval()(x)
    model.train().load_state_dict(network(seed=1).state_dict())
    train(model, guard, x * math.nan, y)
    assert_identical(model.state_dict(), network(seed=1).state_dict())


def test_a_guard_leaves_the_gradients_that_another_has_yet_to_step():
    (maker, critic), (x, y) = gan(), batches(1)[0]
    for_maker = Guard([maker, critic], Adan(maker.parameters()), loss_scale=1024)
    for_critic = Guard(critic, Adan(critic.parameters(), lr=0), loss_scale=1024)
    expected = torch.cat(
        [grad.flatten() for grad in torch.autograd.grad(mse(critic, x, y), critic.parameters())]
    ).norm()
    for factor in (1, math.nan):
        for_critic.backward(mse(critic, x, y)), for_maker.backward(maker(x[:, :2]).sum() * factor)
        assert (for_maker.step().skipped, for_critic.step().grad_norm.item()) == (factor != 1, pytest.approx(expected))


def test_gradients_that_leak_from_another_guard_are_told():
    (maker, critic), (x, y) = gan(), batches(1)[0]
    for_maker, for_critic = (Guard(each, Adan(each.parameters())) for each in (maker, critic))
    train(lambda z: critic(maker(z)), for_maker, x[:, :2], y)
    with pytest.warns(UserWarning, match="both guards both modules"):
        train(critic, for_critic, x, y)


def test_a_compiled_backward_heeds_a_block_without_autocast():
    class Exact(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return super().forward(x)

    model, guard = guarded(model=compiled(Exact(1, 1, bias=False)), max_grad_norm=None)
    with torch.autocast("cpu", torch.float16):
        loss = model(column(1e5)).mean()
    guard.backward(loss)
    assert (guard.step().grad_norm, torch._functorch.config.backward_pass_autocast) == (1e5, "same_as_forward")


def test_a_step_that_the_optimizer_is_not_ready_for_is_refused():
    model, (x, y) = network(), batches(1)[0]
    guard = Guard(model, optimizer := pytorch_optimizer.ScheduleFreeWrapper(torch.optim.Adam(model.parameters())))
    with pytest.raises(RuntimeError, match=r"optimizer\.train\(\)"):
        train(model, guard, x, y)
    optimizer.train()
    assert not guard.step().skipped
    (optimizer := Adan(model.parameters())).gradient_state = types.SimpleNamespace(sync_gradients=False, num_steps=1)
    with pytest.raises(RuntimeError, match="sync_gradients"):
        train(model, Guard(model, optimizer), x, y)


def test_another_thread_cannot_save_a_step_that_has_begun(tmp_path):
    _, guard = guarded()
    guard.begin()
    with concurrent.futures.ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="half done"):
        pool.submit(guard.save, tmp_path / "checkpoint").result()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_zero_grad_between_backwards_is_told(device, set_to_none):
    model = network()
    guard = Guard(model, optimizer := Adan(model.parameters()), checks={"cleared_gradient": "raise"})
    first, second = batches(2)

    def step(between):
        optimizer.zero_grad(set_to_none)
        guard.backward(Loss(mean=mse(model, *first), count=6))
        between()
        guard.backward(Loss(mean=mse(model, *second), count=6))
        guard.step(), guard.check()

    step(lambda: None)
    step(lambda: mse(model, *first).backward())
    with pytest.raises(TrainingWarning, match="Remove your zero_grad"):
        step(lambda: optimizer.zero_grad(set_to_none))
