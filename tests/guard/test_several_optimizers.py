import math
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from surestep import LBFGS, Adan, Guard, TrainStep
from tests.support.cuda import here
from tests.support.tensors import assert_identical

SAMPLE = Path(__file__).parents[1] / "samples" / "checkpoint_v2.pt"
PAIRS = {
    "sparse with dense": (torch.optim.SparseAdam, torch.optim.AdamW),
    "Muon with AdamW": (torch.optim.Muon, torch.optim.AdamW),
    "fused with Adan": (lambda params: torch.optim.AdamW(params, fused=True), Adan),
    "two Adans": (Adan, lambda params: Adan(params, eps=0.1)),
}
TOKENS = torch.arange(24).reshape(4, 6) % 5


def parts(pair, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(5, 3, sparse="sparse" in pair), nn.BatchNorm1d(3), nn.Linear(3, 1))
    first, second = PAIRS[pair][0](model[0].parameters()), PAIRS[pair][1](model[1:].parameters())
    schedulers = [
        lr_scheduler.StepLR(second, 1, 0.5),
        lr_scheduler.ExponentialLR(first, 0.9),
        lr_scheduler.ConstantLR(second, 0.5, 3),
    ]
    return model, [first, second], schedulers


def loss_fn(model, tokens, factor=1.0):
    return (model(tokens) - tokens[:, None] * factor).square().mean()


def stepper(pair, own_loop=False, seed=0):
    model, optimizers, schedulers = parts(pair, seed)
    options = {"scheduler": schedulers, "loss_scale": 256, "max_grad_norm": 0.5, "local_norm": "group"}
    if not own_loop:
        return model, (step := TrainStep(model, optimizers, loss_fn, **options)), step
    guard = Guard(model, optimizers, **options)
    return model, guard, lambda *batch: (guard.backward(loss_fn(model, *batch)), guard.step())[1]


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize("own_loop", [False, True])
def test_there_is_one_norm_and_one_verdict(device, pair, own_loop):
    (model, guard, step), (twin, optimizers, schedulers) = stepper(pair, own_loop), parts(pair)
    for tokens in here(TOKENS):
        assert step(tokens, math.nan).skipped
        report = step(tokens)
        twin.zero_grad()
        loss_fn(twin, tokens).backward()
        norm = torch.cat([param.grad.to_dense().flatten() for param in twin.parameters()]).norm()
        for param in twin.parameters():
            param.grad.mul_(0.5 / norm)
        for each in (*optimizers, *schedulers):
            each.step()
        assert [report.grad_norm.item(), report.local_norms.norm().item()] == pytest.approx([norm.item()] * 2)
    guard.check()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("pair", PAIRS)
def test_one_checkpoint_resumes_them_all(tmp_path, pair):
    (model, _, step), (other, _, resumed) = stepper(pair), stepper(pair, seed=1)
    step(TOKENS[0]), step(TOKENS[1]), step.save(tmp_path / "checkpoint")
    resumed.load(tmp_path / "checkpoint")
    for tokens in TOKENS[2:]:
        step(tokens), resumed(tokens)
    assert_identical(other.state_dict(), model.state_dict())


def test_the_stored_version_2_resumes():
    (model, _, step), (other, _, resumed) = stepper("sparse with dense"), stepper("sparse with dense", seed=1)
    resumed.load(SAMPLE)
    for index, tokens in enumerate(TOKENS):
        step(tokens)
        if index >= 2:
            resumed(tokens)
    assert (torch.load(SAMPLE, weights_only=True)["version"], resumed.steps) == (2, 4)
    torch.testing.assert_close(other.state_dict(), model.state_dict())


def test_a_checkpoint_that_fits_only_the_first_changes_neither():
    _, _, step = stepper("two Adans")
    step(TOKENS[0])
    saved, (_, _, other) = step.state_dict(), stepper("two Adans", seed=1)
    saved["further_optimizers"][0]["scheduler"] = None
    before = other.state_dict()
    with pytest.raises(ValueError, match="its scheduler is None"):
        other.load_state_dict(saved)
    assert_identical(other.state_dict(), before)
    with pytest.raises(ValueError, match="its optimizer is Adan and Adan"):
        stepper("Muon with AdamW")[2].load_state_dict(saved)


@pytest.mark.parametrize("kind", [Guard, TrainStep])
def test_lists_that_cannot_work_are_refused(kind):
    model, (first, second), schedulers = parts("two Adans")
    with pytest.raises(ValueError, match=r"more than one optimizer.*2\.bias"):
        kind(model, [first, second, Adan([model[2].bias])])
    with pytest.raises(ValueError, match="step of its own"):
        kind(model, [first, LBFGS(model[1:].parameters())])
    with pytest.raises(ValueError, match="another optimizer"):
        kind(model, [first], scheduler=schedulers)
    with pytest.raises(ValueError, match="listed twice"):
        kind(model, [first, second], scheduler=schedulers * 2)
    with pytest.raises(TypeError, match="list of them"):
        kind(model, [])
