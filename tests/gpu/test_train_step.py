"""Whole float16 steps in which torch refuses to wait for the GPU."""

import copy
import io
import json

import pytest
import torch
from torch import nn

import surestep
from tests.support.cuda import no_waiting, quick_kernels
from tests.support.tensors import assert_identical

pytestmark = pytest.mark.cuda

OPTIMIZERS = {
    "Adan": lambda params: surestep.Adan(params, lr=0.01, fused=True),
    "Adan, tensor lr": lambda params: surestep.Adan(params, lr=torch.full((), 0.01, device="cuda"), fused=True),
    "Adan, torch operations": lambda params: surestep.Adan(params, lr=0.01, fused=False),
    "AdamW": lambda params: surestep.AdamW(params, lr=0.01, fused=True),
    "AdamW, 8 bits": lambda params: surestep.AdamW(params, lr=0.01, fused=True, state_bits=8),
    "Muon": lambda params: surestep.Muon(params, lr=0.01),
    "fused AdamW": lambda params: torch.optim.AdamW(params, lr=0.01, fused=True),
}


def mean_loss(model, x, y):
    return (model(x).float() - y).square().mean()


def counted_loss(model, x, y):
    counted = y > -1
    return ((model(x).float() - y).square() * counted).sum(), counted.sum()


OPTIONS = {
    "plain": {"loss_fn": mean_loss},
    "everything": {"loss_fn": counted_loss, "micro_batches": 3, "spike_threshold": "auto", "local_norm": True},
}


def train(model, optimizer, options, batches):
    model, log = copy.deepcopy(model), io.StringIO()
    optimizer = OPTIMIZERS[optimizer](model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    scale = surestep.FixedScale(256)
    step = surestep.TrainStep(
        model, optimizer, precision="fp16", loss_scale=scale, scheduler=scheduler, log=log, **options
    )
    with no_waiting():
        reports = [step(*batch) for batch in batches]
    step.check()
    skipped = [bool(report.skipped) for report in reports]
    assert [json.loads(line)["skipped"] for line in log.getvalue().splitlines()] == skipped
    return skipped, [report.loss.item() for report in reports], (model.state_dict(), optimizer.state_dict())


@pytest.fixture
def problem():
    model = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Tanh(), nn.Linear(64, 1)).cuda()
    x = torch.randn(64, 8, device="cuda")
    with quick_kernels():
        yield model, x, x[:, :1].sin()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("options", OPTIONS)
def test_steps_learn_and_skip_without_waiting(problem, optimizer, options):
    model, x, y = problem
    good = [(x, y)] * 15
    skipped, losses, state = train(model, optimizer, OPTIONS[options], [*good, (x * 1e6, y), *good])
    assert skipped == [index == 15 for index in range(31)]
    assert losses[-1] < losses[0] / 2
    assert_identical(state, train(model, optimizer, OPTIONS[options], good * 2)[2])


@pytest.mark.parametrize("scale", ["DynamicScale", "AdaptiveScale"])
def test_the_scale_finds_its_level_without_waiting(problem, scale):
    model, x, y = problem
    optimizer, scale = OPTIMIZERS["Adan"](model.parameters()), getattr(surestep, scale)(initial=2**24)
    step = surestep.TrainStep(model, optimizer, mean_loss, precision="fp16", loss_scale=scale)
    with no_waiting():
        reports = [step(x, y) for _ in range(40)]
    assert reports[0].skipped
    assert reports[-1].loss_scale < 2**24
    assert reports[-1].loss < reports[0].loss / 2


@pytest.mark.real_gpu
@pytest.mark.parametrize("compile", [True, "cuda-graph"])
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_compiled_step_matches_an_eager_one(compile, micro_batches):
    from tests.support import compiling

    batches = [(x.cuda(), y.cuda()) for x, y in compiling.points(*[16] * 8)]
    batches[5][0][0] = torch.nan
    options = {"make": lambda params: surestep.AdamW(params, 0.01), "micro_batches": micro_batches}
    model = compiling.mlp().cuda()
    *expected, _ = compiling.train(model, compiling.burgers, batches, **options)
    *found, told = compiling.train(model, compiling.burgers, batches, compile=compile, **options)
    assert told == []
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
