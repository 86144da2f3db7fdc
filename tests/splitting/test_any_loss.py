"""Whatever the loss and the model, `micro_batches` gives plain autograd's gradient of the whole batch, or an error."""

import copy
import functools

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from surestep import LBFGS, Loss, TrainStep, Whole
from tests.clients.tiny_models import gpt2
from tests.support.findings import told

ROWS = 12


def mlp(inputs=3, outputs=4, *middle):
    return nn.Sequential(nn.Linear(inputs, 6), *middle, nn.Tanh(), nn.Linear(6, outputs))


def contrast(a, b):
    return functional.cross_entropy(a @ b.T, torch.arange(len(a)))


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.scale = mlp(), mlp(), nn.Parameter(torch.tensor(0.5))

    def forward(self, x, y):
        return contrast(self.left(x) * self.scale.exp(), self.right(y))


class Operator(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch, self.trunk = mlp(), mlp()

    def forward(self, functions, points):
        return self.branch(functions) @ self.trunk(points).T


class Attends(nn.Module):
    """Each row looks at all of a shared memory, which is as long as the batch."""

    def __init__(self):
        super().__init__()
        self.query = mlp(3, 3)

    def forward(self, x, memory):
        return (self.query(x) @ memory.T).softmax(1) @ memory


class KeepsATerm(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(), mlp(4, 3)

    def forward(self, x):
        self.term = (code := self.encoder(x)).square().sum()
        return self.decoder(code)


class Switched(nn.Linear):
    gain = 1.0

    def forward(self, x):
        return super().forward(x * self.gain).sin()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 4)

    def forward(self, x):
        return self.lstm(x.T[..., None])[0][-1]


class Forces(nn.Sequential):
    def forward(self, x):
        with torch.enable_grad():
            return torch.autograd.grad(super().forward(x.requires_grad_()).sum(), x, create_graph=True)[0]


class Policy(nn.Linear):
    def forward(self, x):
        return torch.distributions.Normal(super().forward(x), 1.0)


class Trims(nn.Linear):
    def forward(self, x):
        return super().forward(x)[:, : 1 + int((x[:, 0] > 1).any())]


def hooked(model, x, y):
    features = []
    with model[0].register_forward_hook(lambda module, args, output: features.append(output)):
        output = model(x)
    return output.square().mean() + features[-1].std(0).mean()


def switched(model, x, y):
    model.gain = 2.0
    first = model(x)
    model.gain = 1.0
    return contrast(first, model(y))


def with_other_weights(model, x, y):
    doubled = {name: 2 * param for name, param in model.named_parameters()}
    return contrast(torch.func.functional_call(model, doubled, (x,)), model(y))


def with_a_teacher(model, x, y):
    with torch.no_grad():
        target = model(y)
    return contrast(model(x), target)


def residual(model, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()


def dice(model, x, y):
    p, t = model(x).sigmoid()[:, :3], (y > 0).double()
    return 1 - (2 * (p * t).sum(0) / (p + t).sum(0)).mean()


CASES = {
    "two towers": (Towers, lambda m, x, y: contrast(m.left(x), m.right(y))),
    "a loss inside the model": (Towers, None),
    "a stated loss that compares rows": (Towers, lambda m, x, y: Loss(mean=m(x, y))),
    "both views in one call": (mlp, lambda m, x, y: contrast(*m(torch.cat([x, y])).chunk(2))),
    "ranking": (mlp, lambda m, x, y: functional.softplus((s := m(x)[:, 0]) - s[:, None])[y[:, 0] > y[:, :1]].mean()),
    "groups of rows": (mlp, lambda m, x, y: m(x).reshape(4, -1).logsumexp(1).mean()),
    "dice": (mlp, dice),
    "a ratio": (mlp, lambda m, x, y: (m(x)[:, :3] - y).norm() / y.norm()),
    "shared points": (Operator, lambda m, x, y: m(x, y).square().mean()),
    "a shared memory": (Attends, lambda m, x, y: m(x, y).square().mean()),
    "derivatives": (mlp, lambda m, x, y: residual(m, x).sqrt()),
    "derivatives inside the model": (lambda: Forces(mlp()), lambda m, x, y: (m(x.clone()) - y).norm()),
    "vmap": (mlp, lambda m, x, y: torch.func.vmap(torch.func.jacrev(m))(x).norm()),
    "a term in an attribute": (KeepsATerm, lambda m, x, y: (m(x) - y).square().mean() + m.term),
    "features from a hook": (mlp, hooked),
    "an attribute that the loss switches": (functools.partial(Switched, 3, 4), switched),
    "other weights": (mlp, with_other_weights),
    "a teacher": (mlp, with_a_teacher),
    "the user's checkpoint": (mlp, lambda m, x, y: checkpoint(lambda a: contrast(m(a), m(y)), x, use_reentrant=False)),
    "a transpose inside": (Recurrent, lambda m, x, y: contrast(m(x), m(y))),
    "a transpose outside": (Recurrent, lambda m, x, y: m.lstm(x.T[..., None])[0][-1].std()),
    "a distribution": (functools.partial(Policy, 3, 3), lambda m, x, y: m(x).log_prob(y).sum()),
    "a width that depends on the rows": (functools.partial(Trims, 3, 2), lambda m, x, y: m(x).norm()),
    "a write to the input": (lambda: nn.Sequential(nn.ReLU(True), mlp()), lambda m, x, y: m(x * 1).norm()),
    "no call at all": (mlp, lambda m, x, y: (x @ m[0].weight.T).std()),
    "a compiled model": (lambda: torch.compile(mlp(), backend="aot_eager"), lambda m, x, y: contrast(m(x), m(y))),
}


def pair(rows=ROWS):
    return tuple(torch.randn(2, rows, 3, dtype=torch.float64))


def still(model, loss_fn, **options):
    options = {"micro_batches": 4, "checks": None, **options}
    return TrainStep(model, torch.optim.SGD(model.parameters(), lr=0), loss_fn, **options)


def assert_exact(model, step, loss_fn, *batch, given=None):
    loss = model(*batch) if loss_fn is None else loss_fn(model, *batch)
    loss = loss.mean if isinstance(loss, Loss) else getattr(loss, "loss", loss)
    expected = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
    with told() as found:
        report = step(*given or batch)
    assert found == []
    torch.testing.assert_close(
        (report.loss, [p.grad for p in model.parameters()]), (loss, list(expected)), check_dtype=False
    )


@pytest.mark.parametrize("name", CASES)
def test_it_is_the_whole_batchs_gradient_and_value(name, capsys):
    make, loss_fn = CASES[name]
    model = make().double()
    step = still(model, loss_fn)
    x, y = pair()
    loss = model(x, y) if loss_fn is None else loss_fn(model, x, y)
    expected = {"loss": pytest.approx(getattr(loss, "mean" if isinstance(loss, Loss) else "data").item())}
    assert step.evaluate([(x, y)], grad=name == "derivatives") == expected
    for rows in (ROWS, 8, ROWS):
        assert_exact(model, step, loss_fn, *pair(rows))
    assert step.evaluate([(x, y)], grad=name == "derivatives") == expected
    assert capsys.readouterr().err.count("splits the model's calls") == 1
    assert not any("forward" in vars(module) for module in getattr(model, "_orig_mod", model).modules())


@pytest.mark.parametrize("name", ["two towers", "a loss inside the model", "derivatives", "a term in an attribute"])
def test_also_on_a_gpu_and_under_a_loss_scale(device, name):
    make, loss_fn = CASES[name]
    model = make().double()
    assert_exact(model, still(model, loss_fn, loss_scale=64), loss_fn, *pair())


def rows_seen_by(layer):
    seen = []
    layer.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    return seen


@pytest.mark.parametrize("name", ["two towers", "a loss inside the model"])
def test_the_layers_see_one_chunk_at_a_time_and_twice(name):
    model = Towers().double()
    step, seen = still(model, CASES[name][1]), rows_seen_by(model.left[0])
    step(*pair())
    assert max(seen) == 3
    seen.clear()
    step(*pair())
    assert seen == [3] * 8


def masked(model, x, mask):
    return (model(x).square() * mask).sum() / mask.sum()


LATER = {
    "a mask": masked,
    "a selection": lambda m, x, mask: m(x)[mask[:, 0] > 0].square().mean(),
    "normalised weights": lambda m, x, mask: (m(x).square() * (mask / mask.mean())).mean(),
    "a mean over a share": lambda m, x, mask: (m(x).square() * mask).mean() / mask.mean(),
    "a new term": lambda m, x, mask: m(x).square().mean() + (0 if mask.all() else contrast(m(x), m(2 * x))),
    "a weight that grows": lambda m, x, mask: m(x).mean() + (1e-12 if mask.all() else 1.0) * (m(x) @ m(x).T).mean(),
    "labels and a z-loss": lambda m, x, mask: (
        functional.cross_entropy(m(x), (mask[:, 0].long() - 1) * 100) + m(x).logsumexp(1).square().mean()
    ),
}


@pytest.mark.parametrize("name", LATER)
def test_the_first_batch_may_hide_that_the_loss_does_not_split(device, name):
    model, x, mask = mlp().double(), pair()[0], torch.ones(ROWS, 1, dtype=torch.float64)
    step = still(model, LATER[name])
    assert_exact(model, step, LATER[name], x, mask)
    mask[[0, 1, 5]] = 0
    assert_exact(model, step, LATER[name], x, mask)


def test_a_resumed_run_keeps_the_way_unless_the_loss_is_now_stated(capsys):
    model, x, mask = mlp().double(), pair()[0], torch.ones(ROWS, 1)
    step = still(model, LATER["a selection"])
    step(x, mask.index_fill(0, torch.tensor(0), 0))
    for loss_fn, words in ((LATER["a selection"], "model's calls"), (lambda m, x, _: Loss(mean=m(x).mean()), "way:")):
        capsys.readouterr()
        resumed = still(model, loss_fn)
        resumed.load_state_dict(step.state_dict())
        resumed(x, mask)
        assert words in capsys.readouterr().err


def test_a_resumed_run_draws_no_more_from_the_users_generator():
    def noisy(model, x):
        return (model(x) - torch.from_numpy(generator.normal(size=(len(x), 4)))).square().mean()

    model, x, generator = mlp().double(), pair()[0], np.random.default_rng(0)
    step, resumed = still(model, noisy), still(model, noisy)
    step(x)
    resumed.load_state_dict(step.state_dict())
    state = generator.bit_generator.state
    expected = step(x).loss
    generator.bit_generator.state = state
    assert resumed(x).loss == expected


def test_tensors_of_different_lengths():
    def loss_fn(model, interior, boundary):
        return residual(model, interior) + model(boundary).square().mean()

    model = mlp().double()
    step, seen = still(model, loss_fn), rows_seen_by(model[0])
    for rows in (ROWS, 7, 5):
        assert_exact(model, step, loss_fn, pair()[0], pair(rows)[0])
    seen.clear()
    step(pair()[0], pair(5)[0])
    assert max(seen) == 3


@pytest.mark.parametrize("micro_batches", [1, 4])
def test_a_whole_argument_keeps_the_one_forward(micro_batches, capsys):
    def loss_fn(model, functions, shared, targets):
        return (model(functions, shared["points"]) - targets).square().mean()

    model, (x, points), targets = Operator().double(), pair(), torch.randn(ROWS, ROWS).double()
    step = still(model, loss_fn, micro_batches=micro_batches)
    given = x, {"points": Whole(points)}, targets
    assert_exact(model, step, loss_fn, x, {"points": points}, targets, given=given)
    assert ("the fast way:" in capsys.readouterr().err) == (micro_batches > 1)
    assert step.evaluate([given])["loss"] == pytest.approx(step.accumulate([given]).loss.item())


@pytest.mark.parametrize(
    "make", [lambda: nn.GRU(3, 4), lambda: nn.TransformerEncoderLayer(3, 1, 8), lambda: nn.LSTM(3, 4, 2, dropout=0.5)]
)
def test_a_time_first_layout_is_refused_before_any_weight_moves(make):
    model = make()
    before = copy.deepcopy(model.state_dict())
    step = TrainStep(
        model, torch.optim.SGD(model.parameters(), lr=1), lambda m, x: m(x)[0].sin().mean(), micro_batches=2
    )
    with pytest.raises(ValueError, match="batch_first=True"):
        step(torch.randn(10, 7, 3))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


class NumpyNoise(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def forward(self, x):
        return x * torch.from_numpy(self.draw(size=x.shape))


@pytest.mark.parametrize(
    "noise", [nn.Dropout(0.5), NumpyNoise(np.random.uniform), NumpyNoise(np.random.default_rng(0).uniform)]
)
def test_the_second_forward_draws_the_same_noise(noise):
    """The output is linear in the last weights, so their gradient must fit the output that the loss saw."""
    model, outputs = nn.Sequential(nn.Linear(3, 6), noise, nn.Linear(6, 1, bias=False)).double(), []
    step = still(model, lambda m, x: outputs.append(m(x)) or outputs[-1].square().sum())
    step(pair()[0])
    weight = model[2].weight
    torch.testing.assert_close((weight * weight.grad).sum(), 2 * outputs[-1].square().sum())


def test_batch_statistics_go_by_micro_batch_and_are_written_once():
    model, (x, y) = mlp(3, 4, nn.BatchNorm1d(6)).double(), pair()
    reference = copy.deepcopy(model)
    contrast(*(torch.cat([reference(part) for part in view.split(3)]) for view in (x, y))).backward()
    with told() as found:
        still(model, lambda m, x, y: contrast(m(x), m(y)))(x, y)
    assert found == []
    torch.testing.assert_close(
        *([*each.buffers(), *(p.grad for p in each.parameters())] for each in (model, reference))
    )


def test_the_audit_sees_through_a_checkpointed_batch_norm(capsys):
    model = mlp(3, 4, nn.BatchNorm1d(6)).double()
    still(model, lambda m, x: checkpoint(m, x, use_reentrant=False).square().mean())(pair()[0])
    assert "the fast way:" in capsys.readouterr().err


class Codebook(nn.Linear):
    uses_the_update = False

    def __init__(self, keep):
        super().__init__(3, 4)
        keep(self, "codes", torch.zeros(4))

    def forward(self, x):
        self.seen = output = super().forward(x)
        before = self.codes.detach().clone()
        self.codes.data.lerp_(output.detach().mean(0), 0.1)
        return output - (self.codes.detach() if self.uses_the_update else before)


@pytest.mark.parametrize(
    "keep", [nn.Module.register_buffer, setattr, lambda m, n, t: setattr(m, n, nn.Parameter(t, False))]
)
def test_other_state_that_each_micro_batch_writes_is_told(keep):
    step = still(Codebook(keep), lambda m, x: m(x).square().mean())
    (fault,) = step.audit(x := torch.randn(ROWS, 3))
    with told() as found:
        step(x)
    assert [str(each) for each in found] == [f"repeated_write: {fault}"]
    assert "writes codes once" in fault


@pytest.mark.parametrize(("uses_the_update", "reduce"), [(True, torch.mean), (False, torch.std)])
def test_state_through_which_the_rows_meet_is_written_once(uses_the_update, reduce):
    model, x = nn.Sequential(mlp(3, 3), Codebook(nn.Module.register_buffer)), torch.randn(ROWS, 3)
    model[1].uses_the_update = uses_the_update
    reduce((reference := copy.deepcopy(model))(x).square()).backward()
    with told() as found:
        still(model, lambda m, x: reduce(m(x).square()))(x)
    assert found == []
    torch.testing.assert_close(
        *([*each.buffers(), *(p.grad for p in each.parameters())] for each in (model, reference))
    )


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_language_model_with_a_second_term(checkpointing):
    def loss_fn(model, tokens):
        output = model(tokens, labels=tokens.masked_fill(tokens == 1, -100), output_hidden_states=True)
        return output.loss + contrast(output.hidden_states[-1][:, 0], output.hidden_states[-1][:, -1])

    model = hf.GPT2LMHeadModel(gpt2()).double()
    if checkpointing:
        model.gradient_checkpointing_enable()
    step, seen = still(model, loss_fn), rows_seen_by(model.transformer.h[0].mlp)
    assert_exact(model, step, loss_fn, tokens := torch.randint(5, (8, 6)))
    seen.clear()
    step(tokens)
    assert set(seen) == {2}


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision(precision):
    model, batch = Towers(), [each.float() for each in pair(64)]
    norms = [still(model, None, precision=precision, loss_scale=8, micro_batches=n)(*batch).grad_norm for n in (1, 16)]
    torch.testing.assert_close(*norms, rtol=0.01, atol=0)


def test_a_gradient_that_is_only_rounding_is_no_error():
    model, x = mlp(64, 64), torch.randn(64, 64)
    target = model(x).detach() * (1 + 1e-7 * torch.randn(64, 64))
    assert not still(model, lambda m, x, y: (m(x) - y).square().mean())(x, target).skipped


def test_a_solver_ends_where_it_does_on_the_whole_batch():
    models, batch = [(model := Towers().double()), copy.deepcopy(model)], pair()
    for each, count in zip(models, (1, 4), strict=True):
        TrainStep(each, LBFGS(each.parameters(), max_iter=4), micro_batches=count)(*batch)
    torch.testing.assert_close(*(each.state_dict() for each in models))
