import random

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional

from surestep import Adan, Loss, TrainStep
from tests.clients.tiny_models import gpt2
from tests.support import terms
from tests.support.steps import batches, lasting_state, mse, network
from tests.support.tensors import assert_identical

pytestmark = pytest.mark.filterwarnings("error::surestep.TrainingWarning")
X, Y = batches(1, rows=24)[0]
SEQUENCES = torch.randn(24, 5, 3, generator=torch.Generator().manual_seed(0))


def audited(model, loss_fn, *batch, **options):
    return TrainStep(model, Adan(model.parameters()), loss_fn, **{"micro_batches": 4, **options}).audit(*batch)


class Balance(torch.autograd.Function):
    @staticmethod
    def forward(ctx, output, auxiliary):
        return output.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, torch.ones(())


def injected(model, x, y):
    return (Balance.apply(model(x), 1e-2 * model[0](x).square().mean()) - y).square().mean()


def contrastive(model, x, y):
    return functional.cross_entropy(model[0](x) @ model[0](x + y).T, torch.arange(len(x)))


def masked(model, x, y):
    return ((model(x) - y).square() * (y > -0.5)).sum() / (y > -0.5).sum().clamp(min=1)


@pytest.mark.parametrize("loss_fn", [injected, contrastive, masked, lambda *args: mse(*args).sqrt()])
def test_it_finds_what_splitting_the_loss_changes_unless_the_step_splits_the_model(loss_fn):
    (fault,) = audited(network(dropout=0.3), loss_fn, X, Y, micro_batches=1)
    assert fault.startswith("Splitting the batch changes the gradient of 0.weight")
    assert audited(network(dropout=0.3), loss_fn, X, Y, micro_batches=4) == []


@pytest.mark.parametrize("rows", [(8, -1), (6, 1)])
def test_a_loss_may_need_its_rows_in_groups(rows):
    assert audited(network(), lambda m, x: m(x).reshape(rows).logsumexp(1).mean(), X) == []


@pytest.mark.parametrize("batch_first", [False, True])
def test_it_finds_a_time_first_layout(batch_first):
    model = nn.LSTM(3, 4, 2, batch_first=batch_first, dropout=0.5)
    assert len(audited(model, lambda m, x: m(x)[0].square().mean(), SEQUENCES)) == (not batch_first)


def test_it_finds_a_gradient_that_ignores_the_loss_scale():
    assert [
        fault.split(" changes")[0] for fault in audited(network(), injected, X, Y, precision="fp16", micro_batches=1)
    ] == [
        "The loss scale",
        "Splitting the batch",
    ]


@pytest.mark.parametrize("kind", ["torch", "numpy"])
def test_it_finds_randomness_that_a_checkpoint_misses(kind):
    own, numpy = torch.Generator().manual_seed(1), np.random.default_rng(0)
    draw = {"torch": lambda: torch.rand((), generator=own), "numpy": numpy.random}[kind]
    before = own.get_state()
    (fault,) = audited(network(), lambda m, x, y: mse(m, x, y + draw()), X, Y)
    assert ("resume bit for bit" in fault, own.get_state().equal(before)) == (True, True)


class DropPath(nn.Module):
    def forward(self, x):
        return x * (torch.rand(len(x), 1) + 0.8).floor() if self.training else x


class NumpyNoise(nn.Module):
    def forward(self, x):
        return x + torch.from_numpy(np.random.randn(*x.shape)).float() if self.training else x


HEALTHY = {
    "dropout and batch norm": lambda: (network(0.5), mse, X, Y),
    "batch norm without running statistics": lambda: (
        nn.Sequential(nn.Linear(3, 1), nn.BatchNorm1d(1, track_running_stats=False)),
        mse,
        X,
        Y,
    ),
    "drop path": lambda: (nn.Sequential(nn.Linear(3, 1), DropPath()), mse, X, Y),
    "noise from NumPy": lambda: (nn.Sequential(NumpyNoise(), nn.Linear(3, 1)), mse, X, Y),
    "diffusion noise": lambda: (
        network(),
        lambda m, x, y: mse(m, x + torch.randn_like(x) * torch.randint(1, 9, (len(x), 1)), y * random.random()),
        X,
        Y,
    ),
    "spectral norm": lambda: (nn.utils.parametrizations.spectral_norm(nn.Linear(3, 2)), mse, X, Y),
    "a transformer": lambda: (
        nn.TransformerEncoderLayer(3, 1, 8, 0.3, batch_first=True),
        lambda m, x: mse(m, x, x.flip(1)),
        SEQUENCES,
    ),
    "a Hugging Face model": lambda: (
        hf.GPT2LMHeadModel(gpt2(dropout=0.2)),
        lambda m, x: m(x, labels=x.masked_fill(x == 1, -100)),
        torch.randint(5, (8, 6)),
    ),
    "a stated mask": lambda: (network(), lambda m, x, y: Loss(mean=masked(m, x, y), count=(y > -0.5).sum()), X, Y),
    "terms": lambda: (terms.fresh(), terms.stated, *terms.data(12)),
    "bfloat16 weights": lambda: (network(0.2, torch.bfloat16), mse, X.bfloat16(), Y.bfloat16()),
    "a compiled model": lambda: (torch.compile(network(0.2), backend="aot_eager"), mse, X, Y),
    "a sparse embedding": lambda: (
        nn.Embedding(5, 1, sparse=True),
        lambda m, x: m(x).square().mean(),
        torch.arange(24) % 5,
    ),
    "one row": lambda: (nn.Linear(3, 1), mse, X[:1], Y[:1]),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_models_pass(name):
    assert audited(*HEALTHY[name](), precision="fp16") == []


def test_it_changes_nothing_and_takes_one_micro_batch_at_a_time():
    model, rows = network(0.5), []
    step = TrainStep(
        model,
        Adan(model.parameters()),
        lambda m, x, y: rows.append(len(x)) or mse(m, x.mul_(1), y),
        micro_batches=4,
        checks=None,
    )
    step(X.clone(), Y)

    def everything():
        return (
            lasting_state(step),
            torch.get_rng_state(),
            np.random.get_state()[1].tolist(),
            terms.gradient(model),
            model[3].training,
            X._version,
        )

    before = everything()
    assert (step.audit(X, Y), max(rows), step.steps) == ([], 6, 1)
    assert_identical(everything(), before)
    assert ["not finite" in fault for fault in step.audit(X * torch.nan, Y)] == [True]


def test_a_batch_that_cannot_be_split_is_said_so_and_left_alone():
    class Graphs(list):
        pass

    (graphs := Graphs([0])).x = X.clone()
    with pytest.warns(UserWarning, match="could not measure splitting"):
        assert audited(network(), lambda m, g: mse(m, g.x.mul_(2), Y), graphs, micro_batches=1) == []
    with pytest.warns(UserWarning, match="could not measure splitting"):
        assert audited(network(), lambda m, x: mse(m, x, Y), X, micro_batches=1) == []
    assert graphs.x.equal(X)
