"""A compiled step gives the eager step's results."""

import dataclasses
import math

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import surestep
from surestep import Loss, TrainStep
from tests.support.compiling import assert_as_eager, burgers, mlp, points, sgd, slope, train, whole_graphs
from tests.support.cuda import seeded
from tests.support.modes import host_reads
from tests.support.steps import mse

pytestmark = [whole_graphs, pytest.mark.usefixtures("graphs")]


def fourth_order(model, x, y):
    x = x.detach().requires_grad_()
    u = model(x)
    for _ in range(4):
        u = slope(u, x)[:, :1]
    return (u - y).square().mean()


def terms(model, x, y):
    x = x.detach().requires_grad_()
    energy, kept = model(x), y > 0
    return {
        "energy": Loss(mean=(energy - y).square().mean()),
        "force": Loss(mean=(slope(energy, x).square() * kept).sum() / kept.sum(), count=kept.sum()),
        "atoms": Loss(sum=energy.abs().sum(), count=3 * len(x)),
        "total": Loss(sum=energy.square().sum() / 10),
        "constant": Loss(mean=0.5),
        "error": (energy - y).abs().mean().detach(),
    }


def pair(model, x, y):
    return ((model(x) - y).square() * (y > 0)).sum(), (y > 0).sum()


@dataclasses.dataclass
class Output:
    loss: torch.Tensor


LOSSES = {
    "burgers": burgers,
    "fourth order": fourth_order,
    "terms": terms,
    "pair": pair,
    "metrics": lambda m, x, y: {
        "loss": (loss := mse(m, x, y)),
        "again": loss,
        "rows": Loss(sum=len(x)),
        "columns": x.size(1),
        "output": m(x),
    },
    "attribute": lambda m, x, y: Output(mse(m, x, y)),
    "sum": lambda m, x, y: Loss(sum=m(x).square().sum()),
    "told as a sum": lambda m, x, y: m(x).square().sum(),
    "broadcast": lambda m, x, y: (m(x) - y[:, 0]).square().mean(),
    "mask": lambda m, x, y: Loss(mean=m(x)[y > 0].square().mean(), count=(y > 0).sum()),
}


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("name", LOSSES)
def test_every_form_of_loss(name, parts):
    batches = points(6, 6, 6, 6, 6)
    batches[1][1][:2], batches[4][1][:] = -1, -1  # A part and a batch that count nothing.
    assert_as_eager(mlp(), LOSSES[name], batches, micro_batches=parts)


@pytest.mark.parametrize("name", ["terms", "pair"])
def test_counts_may_stay_on_the_device(name, gpu):
    batches = points(6, 6, 6)
    batches[1][1][:3] = -1
    assert_as_eager(mlp(), LOSSES[name], batches, micro_batches=2, make=surestep.AdamW, loss_scale=4.0)
    step = TrainStep(model := mlp(), surestep.AdamW(model.parameters()), LOSSES[name], compile=True)
    step(*batches[0])
    step.check()
    with host_reads() as reads:
        step(*batches[2])
    assert not reads


def labels(*rows):
    generator = seeded(3)
    found = [(x, torch.randint(-1, 3, (len(x),), generator=generator)) for x, _ in points(*rows)]
    return [(x, y.masked_fill(y < 0, -100)) for x, y in found]


WEIGHTS = torch.tensor([1.0, 2.0, 5.0])
ENTROPIES = {
    "plain": lambda m, x, y: cross_entropy(m(x), y),
    "weighted and smooth": lambda m, x, y: 2 * cross_entropy(m(x), y, WEIGHTS, label_smoothing=0.1),
    "in a dict": lambda m, x, y: {"loss": cross_entropy(m(x), y)},
    "beside a mean": lambda m, x, y: cross_entropy(m(x), y) + m(x).square().mean(),
}


@pytest.mark.parametrize("name", ENTROPIES)
def test_a_cross_entropy_is_weighted_by_its_labels(name):
    batches = labels(11, 11, 11, 11)
    batches[0][1].clamp_(min=0)  # The check sees no ignored label.
    batches[2][1][:4] = -100
    assert_as_eager(mlp(outputs=3), ENTROPIES[name], batches, micro_batches=3)


def test_rows_of_varying_length_are_told():
    batches = [[(torch.randn(2, length, 2),) for length in (3, 4, 5)]] * 2
    options = {"call": TrainStep.accumulate, "compile": True}
    assert [each.check for each in train(mlp(), lambda m, x: m(x).mean(), batches, **options)[-1]] == ["loss_form"]


def test_a_hugging_face_model():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    tokens = torch.randint(16, (3, 4, 6))
    batches = [({"input_ids": ids, "labels": ids.masked_fill(ids < 5, -100)},) for ids in tokens]
    assert_as_eager(model, None, batches, micro_batches=2)


class Odd(nn.Module):
    """Tied, unused and transposed parameters, and two whose gradient is one tensor."""

    def __init__(self):
        super().__init__()
        self.net = mlp(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Dropout(0.3), nn.Linear(5, 5))
        self.net[5].weight = self.net[2].weight
        self.unused, self.first, self.second, self.summed = (nn.Parameter(torch.ones(2)) for _ in range(4))
        self.transposed = nn.Parameter(torch.eye(2).T)

    def forward(self, x):
        return self.net(x @ self.transposed * (self.first + self.second)) + self.summed.sum()


@pytest.mark.parametrize("parts", [1, 2])
def test_dropout_buffers_and_odd_parameters(parts):
    batches = points(*[8] * 5)
    batches[2][0][0] = math.nan
    reports = assert_as_eager(Odd(), mse, batches, micro_batches=parts, max_grad_norm=0.1)
    assert [bool(report["skipped"]) for report in reports] == [False, False, True, False, False]


def test_gradients_that_the_compiler_lets_share_memory_are_copied(monkeypatch):
    monkeypatch.setattr("surestep.steps.compiling.traced._as_grad_of", lambda leaf, grad: grad)
    model = nn.ParameterList([torch.ones(2), torch.zeros(2)])
    assert_as_eager(model, lambda m, x, y: (x * (m[0] + m[1]) - y).square().mean(), points(4, 4, 4), micro_batches=2)


@pytest.mark.parametrize(("precision", "loss_fn"), [("bf16", burgers), ("fp16", mse), ("fp16", terms)])
def test_autocast_and_loss_scales(precision, loss_fn):
    options = {"precision": precision, "micro_batches": 2, "loss_scale": 256.0}
    assert_as_eager(mlp(), loss_fn, points(8, 8, 8), tolerance=0.03 if precision == "bf16" else 0.004, **options)


def test_the_loss_scale_saves_small_gradients():
    batches, small = points(8, 8), lambda m, x, y: 1e-8 * m(x).float().mean()
    reports = train(mlp(), small, batches, precision="fp16", compile=True)[0]
    exact = train(mlp(), small, batches)[0]
    assert reports[1]["grad_norm"] == pytest.approx(exact[1]["grad_norm"], rel=0.01, abs=0)


@pytest.mark.parametrize("loss_fn", [mse, lambda m, x, y: {"only": Loss(mean=mse(m, x, y))}])
def test_sixteen_bit_weights(loss_fn):
    batches = [(x.bfloat16(), y.bfloat16()) for x, y in points(9, 9)]
    assert_as_eager(mlp().bfloat16(), loss_fn, batches, micro_batches=3, tolerance=0.02)


@pytest.mark.parametrize("kind", [surestep.LBFGS, surestep.SSBroyden, torch.optim.LBFGS])
def test_closure_optimizers(kind, graphs):
    batches = [(x.double(), y.double()) for x, y in points(8)] * 3
    assert_as_eager(mlp().double(), burgers, batches, make=lambda params: kind(params, max_iter=3), tolerance=1e-8)
    assert len(graphs) == 1


def test_gradients_reach_hooks_histories_and_captured_tensors():
    found = []
    for compile in (False, True):
        model, encoder, outside = mlp(), mlp(outputs=2), torch.ones(1, requires_grad=True)
        model[0].weight.register_hook(lambda grad: 3 * grad)
        loss_fn = lambda m, x, y, outside=outside: mse(m, x, y * outside)  # noqa: E731
        params = [*model.parameters(), *encoder.parameters()]
        step = TrainStep(model, sgd(params), loss_fn, micro_batches=2, compile=compile)
        for x, y in points(6, 6, 6):
            step(encoder(x), y)
        found.append([*params, outside.grad])
    torch.testing.assert_close(*found)


def test_activation_checkpointing():
    def loss_fn(model, x, y):
        return (checkpoint(model, x, use_reentrant=False) - y).square().mean()

    assert_as_eager(mlp(), loss_fn, points(6, 6, 6))
    step = TrainStep(model := mlp(), sgd(model.parameters()), loss_fn, compile=True)
    step(*points(6)[0])
    with torch.profiler.profile() as profile:
        step(*points(6)[0])
    assert [event.name for event in profile.events()].count("aten::tanh") != 1  # It is computed again, or fused.


def test_a_model_that_is_compiled_already():
    model = torch.compile(mlp(), backend="eager")
    assert_as_eager(model, mse, points(6, 6, 6))


def test_a_frozen_model_is_an_error_as_ever():
    step = TrainStep(model := mlp(), sgd(model.parameters()), mse, compile=True)
    model.requires_grad_(False)
    with pytest.raises(RuntimeError, match="does not depend on any trainable"):
        step(*points(4)[0])
