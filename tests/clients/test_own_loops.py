"""A Guard under Fabric, Accelerate and Lightning's manual optimization, against each library's own loop."""

import math

import pytest
import torch

from surestep import Guard, Loss
from tests.support import own_loops
from tests.support.callbacks import GOOD, with_bad
from tests.support.cuda import host_waits
from tests.support.own_loops import accelerator_for, fabric_for, loss_of, manual_module, sgd, trainer_for
from tests.support.steps import network
from tests.support.tensors import assert_identical

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests")
LIBRARIES = [own_loops.fabric, own_loops.accelerate, own_loops.lightning]
TOLERANCES = {"32-true": 1e-6, "bf16-mixed": 1e-4, "16-mixed": 1e-4, "bf16-true": 2e-2, "16-true": 2e-3}


def assert_like_their_loop(run, precision, device):
    for clip, ways in ((None, ["guard", "theirs"]), (0.1, ["guard", "theirs", "their clipping"])):
        expected = run(GOOD, "own", precision, clip, device)
        for how in ways:
            tolerance = TOLERANCES[precision] if clip else 0
            torch.testing.assert_close(run(GOOD, how, precision, clip, device), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("run", LIBRARIES)
@pytest.mark.parametrize("precision", [each for each in TOLERANCES if each != "16-mixed"])
def test_the_weights_are_those_of_their_loop(run, precision):
    assert_like_their_loop(run, precision, "cpu")


@pytest.mark.parametrize("run", LIBRARIES)
def test_with_their_scaler_the_weights_and_the_scale_are_those_of_their_loop(run, target):
    assert_like_their_loop(run, "16-mixed", target)


@pytest.mark.parametrize("run", LIBRARIES)
@pytest.mark.parametrize("how", ["guard", "theirs"])
def test_a_bad_batch_leaves_no_trace_but_a_lower_scale(run, how, target):
    (weights, scale), (found, lower) = (run(data, how, "16-mixed", 0.1, target) for data in (GOOD, with_bad(4, 2)))
    torch.testing.assert_close(found, weights, atol=1e-5, rtol=0)
    assert lower == (scale and scale / 2)


def test_a_factor_that_equals_accelerates_division_is_kept():
    with accelerator_for("32-true") as accelerator:
        model, optimizer = accelerator.prepare(model := torch.nn.Linear(1, 1, bias=False), sgd(model))
        guard = Guard(model, optimizer)
        for _ in range(2):
            with accelerator.accumulate(model):
                guard.backward(0.5 * model(torch.ones(1, 1)).mean())
        assert guard.step().grad_norm.item() == pytest.approx(0.5)


def test_guards_that_share_a_scaler_count_toward_its_growth_together():
    with accelerator_for("32-true", steps=1) as accelerator:
        accelerator.scaler = scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=2)
        for _ in range(2):
            model, optimizer = accelerator.prepare(model := torch.nn.Linear(1, 1), sgd(model))
            guard = Guard(model, optimizer)
            guard.backward(model(torch.ones(1, 1)).mean())
            guard.step()
        assert scaler.get_scale() == 8


def test_accelerates_steps_do_not_divide_a_loss_with_a_count():
    with accelerator_for("32-true") as accelerator:
        model, optimizer = accelerator.prepare(model := torch.nn.Linear(1, 1, bias=False), sgd(model))
        guard = Guard(model, optimizer)
        for x in (torch.ones(3, 1), torch.full((1, 1), 5.0)):
            with accelerator.accumulate(model):
                guard.backward(Loss(mean=model(x).mean(), count=len(x)))
        assert guard.step().grad_norm.item() == pytest.approx(2)


def test_sharing_accelerates_scaler_does_not_make_the_host_wait(gpu):
    with accelerator_for("16-mixed", gpu, steps=1) as accelerator:
        model = network()
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), fused=True))
        x, y = (tensor.to(gpu) for tensor in GOOD[0])
        counts = []
        for guard in (Guard(model, optimizer), Guard(model, optimizer, loss_scale=256)):
            for _ in range(5):
                with host_waits() as waits:
                    guard.backward(loss_of(model, x, y))
                    guard.step()
            counts.append(len(waits))
        assert counts[0] == counts[1]


def under_fabric():
    fabric = fabric_for("16-mixed")
    model, optimizer = fabric.setup(model := network(), sgd(model))
    return fabric, model, Guard(model, optimizer)


def test_either_checkpoint_restores_the_scale(tmp_path):
    (fabric, model, guard), (other, twin, resumed) = under_fabric(), under_fabric()
    fabric.strategy.precision.load_state_dict({**fabric.strategy.precision.state_dict(), "scale": 32.0})
    fabric.backward(loss_of(model, *GOOD[0]) * math.nan)
    assert guard.step().loss_scale == 32
    guard.save(tmp_path / "checkpoint"), resumed.load(tmp_path / "checkpoint")
    fabric.backward(loss_of(model, *GOOD[1])), other.backward(loss_of(twin, *GOOD[1]))
    assert guard.step().loss_scale == resumed.step().loss_scale == 16
    assert_identical(twin.state_dict(), model.state_dict())


def test_a_checkpoint_that_names_the_wrapper_of_the_optimizer_loads():
    _, _, guard = under_fabric()
    guard.load_state_dict({**guard.state_dict(), "optimizer_type": "FabricSGD"})


def test_a_discarded_step_forgets_their_unscaling():
    fabric = fabric_for("16-mixed")
    model, optimizer = fabric.setup(model := network(), sgd(model))
    guard = Guard(model, optimizer)
    fabric.backward(loss_of(model, *GOOD[0]))
    norm = fabric.clip_gradients(model, optimizer, max_norm=1e9)
    guard.discard()
    fabric.backward(loss_of(model, *GOOD[0]))
    assert guard.step().grad_norm.item() == pytest.approx(norm.item())


def fit(module):
    trainer_for("16-mixed").fit(module, torch.utils.data.DataLoader(GOOD, batch_size=None))


def test_lightning_is_found_without_its_wrapper():
    module = manual_module("theirs", None)
    module.on_train_start = lambda: setattr(module, "guard", Guard(module.net, module.trainer.optimizers))
    fit(module)
    assert_identical(list(module.state_dict().values()), own_loops.lightning(GOOD, "own", "16-mixed", None)[0])


def test_a_guard_that_cannot_know_lightnings_scale_refuses():
    module = manual_module("theirs", None)
    module.guard = Guard(module, optimizer := sgd(module))
    module.configure_optimizers, module.on_train_start = lambda: optimizer, lambda: None
    with pytest.raises(RuntimeError, match="Build it in on_train_start"):
        fit(module)


def test_a_backward_past_the_scaler_is_refused():
    module = manual_module("theirs", None)
    module.manual_backward = torch.Tensor.backward
    with pytest.raises(RuntimeError, match="No loss went through the loss scale"):
        fit(module)
