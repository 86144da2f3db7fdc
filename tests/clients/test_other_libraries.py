"""Schedulers and optimizers that bend torch's conventions work, or are refused at construction."""

import math
import warnings

import pytest
import pytorch_optimizer
import torch
from torch.optim import lr_scheduler

from benchmarks.peers import timm_module
from surestep import Adan, TrainStep
from tests.support.steps import batches, column, mse, network, one_weight
from tests.support.tensors import assert_identical


@pytest.mark.parametrize("in_epochs", [True, False])
def test_a_timm_scheduler_counts_applied_updates(device, in_epochs, tmp_path):
    cosine = timm_module("scheduler.cosine_lr").CosineLRScheduler
    (_, step), (_, resumed) = (one_weight(schedule=lambda o: cosine(o, 8, t_in_epochs=in_epochs)) for _ in range(2))
    rates = [step(column(x)).lr.item() for x in (1, math.nan, 1)]
    step.save(tmp_path / "checkpoint"), resumed.load(tmp_path / "checkpoint")
    rates += [resumed(column(1)).lr.item() for _ in range(2)]
    assert rates == pytest.approx([0.05 * (1 + math.cos(math.pi * t / 8)) for t in (0, 1, 1, 2, 3)])


def test_timms_plateau_scheduler_gets_the_loss():
    plateau = timm_module("scheduler.plateau_lr").PlateauLRScheduler
    _, step = one_weight(schedule=lambda optimizer: plateau(optimizer, patience_t=0, mode="min"))
    assert [step(column(x)).lr.item() for x in (1, 5, 1)] == pytest.approx([0.1, 0.1, 0.01])


class WarmUpThen(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, after):
        self.after = after
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch > 1:
            self.after.step()


@pytest.mark.parametrize("wrap", [lambda _, scheduler: scheduler, lambda o, s: lr_scheduler.ChainedScheduler([s], o)])
@pytest.mark.filterwarnings("error:.*cannot be loaded")
def test_a_scheduler_that_holds_another_resumes(wrap, tmp_path):
    def schedule(optimizer):
        return wrap(optimizer, WarmUpThen(optimizer, lr_scheduler.LambdaLR(optimizer, lambda t: 1 / (1 + t))))

    (_, step), (_, resumed) = one_weight(schedule=schedule), one_weight(schedule=schedule)
    for _ in range(3):
        step(column(1))
    step.save(tmp_path / "checkpoint"), resumed.load(tmp_path / "checkpoint")
    assert [resumed(column(1)).lr.item() for _ in range(3)] == pytest.approx([0.1 / 3, 0.1 / 4, 0.1 / 5])


def test_schedulers_that_cannot_be_stepped_or_saved_are_told():
    class NeedsMetric(lr_scheduler.ExponentialLR):
        def __init__(self, optimizer):
            self.optimizer = optimizer

        def step(self, accuracy):
            pass

    with pytest.raises(TypeError, match=r"NeedsMetric cannot be stepped.*accuracy"):
        one_weight(schedule=NeedsMetric)
    with pytest.warns(UserWarning, match="`save` will refuse"):
        one_weight(schedule=lambda optimizer: WarmUpThen(optimizer, lambda: None))


@pytest.mark.parametrize("wrapper", [pytorch_optimizer.ScheduleFreeWrapper, pytorch_optimizer.Lookahead])
def test_a_wrapper_of_an_optimizer_skips_and_resumes(wrapper, tmp_path):
    def fresh(seed):
        model = network(seed=seed)
        return model, TrainStep(model, wrapper(torch.optim.AdamW(model.parameters())), mse)

    (model, step), (other, resumed), data = fresh(0), fresh(1), batches(8)
    for batch in data[:3]:
        step(*batch)
    step.save(tmp_path / "checkpoint"), resumed.load(tmp_path / "checkpoint")
    for x, y in data[3:]:
        step(x, y), resumed(x * math.nan, y), resumed(x, y)
    assert_identical(other.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    "make",
    [
        lambda params: pytorch_optimizer.SAM(params, torch.optim.SGD, lr=0.1),
        pytorch_optimizer.AdaHessian,
        pytorch_optimizer.SophiaH,
        lambda params: timm_module("optim.adahessian").Adahessian(params),
    ],
)
def test_optimizers_that_need_more_than_a_gradient_are_refused(make):
    with pytest.raises(TypeError, match="one gradient per step"):
        one_weight(make=make)


def test_a_subclass_of_adan_may_have_its_own_step(device):
    class Counting(Adan):
        def step(self, closure=None):
            return super().step(closure)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        (weight, step), (expected, plain) = (
            one_weight(make=kind, loss_scale=8, max_grad_norm=1) for kind in (Counting, Adan)
        )
        for x in (3, math.nan, 0.5):
            step(column(x)), plain(column(x))
    assert weight.item() == pytest.approx(expected.item()) != 1
