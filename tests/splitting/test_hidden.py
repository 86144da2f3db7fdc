"""Losses and models whose first batch, or a sample of it, hides that they do not split."""

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional

from surestep import Loss
from tests.clients.tiny_models import gpt2
from tests.splitting.test_any_loss import ROWS, assert_exact, contrast, mlp, pair, residual, rows_seen_by, still
from tests.support.findings import told
from tests.support.memory import Limited


class Encoder(nn.Sequential):
    def forward(self, x):
        self.term = (code := super().forward(x)).square().sum()
        return code


def autoencoder(*middle):
    return nn.Sequential(Encoder(mlp(3, 4, *middle)), mlp(4, 3)).double()


def with_a_hook(model, x, weight):
    features = []
    with model[0][0][1].register_forward_hook(lambda module, args, output: features.append(output)):
        return model(x).norm() + weight * features[-1].square().mean()


def ranking(scores):
    return functional.softplus(scores - scores.T).mean(1)


WARMING_UP = {
    "an attribute": lambda m, x, weight: m(x).square().sum() + weight * m[0].term,
    "an attribute that is used later": lambda m, x, weight: m(x).square().sum() + (m[0].term if weight else 0),
    "a hook": with_a_hook,
    "pairs": lambda m, x, weight: m(x).square().mean() + weight * ranking(m(x)[:, :1]).mean(),
    "pairs inside the mean": lambda m, x, weight: (m(x)[:, 1] + weight * ranking(m(x)[:, :1])).mean(),
    "pairs in a stated loss": lambda m, x, weight: Loss(mean=(m(x)[:, 1] + weight * ranking(m(x)[:, :1])).mean()),
    "the rows' mean": lambda m, x, weight: (m(x) - weight * m(x).detach().mean(0, keepdim=True)).square().mean(),
}


@pytest.mark.parametrize("name", WARMING_UP)
def test_a_term_whose_weight_starts_at_zero(device, name):
    model = autoencoder()
    step = still(model, WARMING_UP[name])
    for weight in (0.0, 0.5):
        assert_exact(model, step, WARMING_UP[name], pair()[0], torch.tensor(weight))


def weighted(weights_for):
    return lambda m, x: (m(x).square().sum(1) * weights_for(len(x))).mean()


def first_ones(rows):
    weights = torch.ones(rows)
    weights[8:] = 0
    return weights


BY_POSITION = {
    "the first rows": lambda m, x: m(x)[:3].square().mean(),
    "the first rows and the others": lambda m, x: m(x)[:5].square().mean() + m(x)[5:].mean(),
    "the last rows": lambda m, x: m(x[-4:]).square().mean(),
    "the hardest rows": lambda m, x: m(x)[:, 0].topk(min(3, len(x))).values.mean(),
    "a mask from arange": weighted(lambda n: torch.arange(n) < 8),
    "weights from arange": weighted(lambda n: (torch.arange(n) - 4).clamp(min=1)),
    "weights that arange looks up": weighted(lambda n: first_ones(ROWS)[torch.arange(n)]),
    "a slice of a table": weighted(lambda n: first_ones(ROWS)[:n]),
    "a mask that is written": weighted(first_ones),
    "a mask from NumPy": weighted(lambda n: torch.from_numpy(np.arange(n) < 8)),
    "a mask from a list": weighted(lambda n: torch.tensor([i < 8 for i in range(n)])),
    "a running count": weighted(lambda n: torch.ones(n).cumsum(0) < 8),
    "a slice that fits itself": lambda m, x: m(x)[: min(8, len(x))].square().mean(),
    "a loop": lambda m, x: torch.stack([row * (i < 8) for i, row in enumerate(m(x))]).square().mean(),
    "labels that arange hides": lambda m, x: functional.cross_entropy(m(x), (torch.arange(len(x)) > 7) * -100),
}


@pytest.mark.parametrize("name", BY_POSITION)
def test_a_loss_that_picks_more_rows_than_a_micro_batch_has(name):
    model = mlp().double()
    assert_exact(model, still(model, BY_POSITION[name]), BY_POSITION[name], pair()[0])


@pytest.mark.parametrize("wrap", [lambda loss_fn: loss_fn, torch.compile(backend="aot_eager")])
def test_a_selection_that_leaves_each_micro_batch_equally_many_rows(wrap):
    def selected(model, x, mask):
        return model(x)[mask].square().mean()

    model, mask = mlp().double(), torch.ones(9, dtype=torch.bool)
    step = still(model, wrap(selected), micro_batches=2)
    assert_exact(model, step, selected, pair(9)[0], mask)
    assert_exact(model, step, selected, pair(9)[0], mask.index_fill(0, torch.tensor(0), False))


PLAIN = {
    "derivatives of a sum": residual,
    "features as many as the rows": lambda m, x: (m(x)[:, :3, None] * m(x)[:, None, :3]).mean(),
    "a stated metric that compares rows": lambda m, x: {"loss": m(x).mean(), "metric": Loss(mean=(x @ x.T).mean())},
    "metrics that are means": lambda m, x: {"loss": m(x).mean(), "hits": (x > 0).sum().item() / len(x), "rate": 0.1},
    "each row's own entry": lambda m, x: m(x)[torch.arange(len(x)), x.argmax(1)].mean(),
    "rows that are made alike": lambda m, x: (m(x) * torch.arange(4).expand(len(x), 4) + torch.rand(len(x), 4)).mean(),
    "vmap": lambda m, x: torch.func.vmap(torch.func.jacrev(m))(x).square().mean(),
    "two views in one call": lambda m, x: ((both := m(torch.cat([x, 2 * x])))[: len(x)] - both[len(x) :]).abs().mean(),
    "selected labels": lambda m, x: functional.cross_entropy(m(x)[x[:, 0] > -9], (x[:, 1] > 0)[x[:, 0] > -9].long()),
}


@pytest.mark.parametrize("name", PLAIN)
def test_what_only_looks_so_keeps_the_one_forward(name, capsys):
    still(mlp().double(), PLAIN[name])(pair()[0])
    assert "the fast way:" in capsys.readouterr().err


def test_arrays_and_a_language_models_masks_keep_the_one_forward(capsys):
    def next_token(model, tokens, mask):
        logits = model(tokens, attention_mask=mask).logits
        return functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())

    still(mlp(), lambda m, x: m(torch.from_numpy(x.astype("float32"))).mean())(pair()[0].numpy())
    still(hf.GPT2LMHeadModel(gpt2()), next_token)(torch.randint(5, (8, 6)), (torch.arange(6) > 0).repeat(8, 1))
    assert capsys.readouterr().err.count("the fast way:") == 2


def test_negatives_are_drawn_from_the_whole_batch():
    def loss_fn(model, x):
        torch.manual_seed(0)
        return (model(x) * model(x)[torch.randperm(len(x))]).mean()

    model = mlp().double()
    assert_exact(model, still(model, loss_fn), loss_fn, pair()[0])


@pytest.mark.parametrize(
    "metric", [torch.max, lambda e: e.min().item(), lambda e: e.mean().sqrt(), torch.sum, lambda e: (e @ e.T).mean()]
)
def test_a_metric_that_is_no_mean_is_the_whole_batchs_or_is_named(metric, capsys):
    def loss_fn(model, x, state=lambda loss: loss):
        errors = model(x).square()
        return {"loss": state(errors.mean()), "odd": metric(errors.detach())}

    model, x = mlp().double(), pair()[0]
    step, expected = still(model, loss_fn), pytest.approx(float(loss_fn(model, x)["odd"]))
    assert (step(x).metrics["odd"].item(), step.evaluate([x])["odd"]) == (expected, expected)
    still(model, loss_fn)(x, lambda loss: Loss(mean=loss))
    assert "which is not exact: odd." in capsys.readouterr().err


class Pools(nn.Module):
    def __init__(self):
        super().__init__()
        self.nodes, self.head = mlp(), mlp(4, 1)

    def forward(self, x, graph):
        hidden = self.nodes(x)
        return self.head(hidden + hidden.new_zeros(int(graph.max()) + 1, 4).index_add(0, graph, hidden)[graph])


@pytest.mark.parametrize("sizes", [[8] * 6, [4] * 12, [2] * 12, [5, 9, 7, 12, 6, 8], [1, 1, 1, 6, 6, 6, 3]])
@pytest.mark.parametrize("reduce", [torch.mean, torch.norm])
def test_rows_that_belong_together_as_a_graphs_nodes_do(sizes, reduce):
    def loss_fn(model, x, graph):
        return reduce(model(x, graph).square())

    model = Pools().double()
    step = still(model, loss_fn)
    for each in (sizes, sizes[1:]):
        graph = torch.arange(len(each)).repeat_interleave(torch.tensor(each))
        assert_exact(model, step, loss_fn, pair(len(graph))[0], graph)


class ReturnsItsInput(nn.Sequential):
    def forward(self, x):
        x = x.detach().requires_grad_()
        return super().forward(x), x


def test_a_call_that_fails_in_chunks_is_split_further_inside():
    def loss_fn(model, x):
        output, points = model(x)
        return torch.autograd.grad(output.sum(), points, create_graph=True)[0].norm() + output.sum()

    model = ReturnsItsInput(mlp()).double()
    step, seen = still(model, loss_fn), rows_seen_by(model[0][0])
    assert_exact(model, step, loss_fn, pair()[0])
    seen.clear()
    step(pair()[0])
    assert set(seen) == {3}


def test_a_routers_balancing_loss_under_an_attention_mask():
    def loss_fn(model, tokens, mask, labels):
        return model(tokens, mask, labels=labels)

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = hf.MixtralConfig(
        vocab_size=9, num_hidden_layers=1, num_local_experts=4, output_router_logits=True, **sizes
    )
    model, mask = hf.MixtralForCausalLM(config), torch.ones(8, 6, dtype=torch.long)
    mask[:3, 3:] = 0
    tokens = torch.randint(9, (8, 6))
    assert_exact(model, still(model, loss_fn), loss_fn, tokens, mask, tokens.masked_fill(mask == 0, -100))


def test_a_sequence_may_be_as_long_as_the_batch_or_a_sample():
    def loss_fn(model, x):
        return model(x[:, 1:].T[..., None])[0].norm()

    model = nn.LSTM(1, 2).double()
    step = still(model, loss_fn)
    for length in (4, ROWS + 1):
        assert_exact(model, step, loss_fn, torch.randn(ROWS, length, dtype=torch.float64))


def test_the_loss_function_keeps_a_real_draw():
    kept = []

    def loss_fn(model, x):
        kept[:] = kept or [torch.randn(4, 3, dtype=torch.float64)]
        return (model(x) @ kept[0]).square().mean()

    for call in (lambda step, x: step(x), lambda step, x: step.evaluate([x])):
        kept.clear()
        call(still(mlp().double(), loss_fn), pair()[0])
        assert torch.linalg.matrix_rank(kept[0]) == 3


def test_spectral_norm_is_told():
    model = nn.utils.parametrizations.spectral_norm(nn.Linear(30, 40)).double()
    with told() as found:
        still(model, lambda m, x: m(x).square().mean())(torch.randn(ROWS, 30, dtype=torch.float64))
    assert [str(each).partition(":")[0] for each in found] == ["repeated_write"]


def test_an_audit_that_runs_out_of_memory_is_not_taken_as_passed():
    loss_fn = WARMING_UP["an attribute"]
    model, reference = autoencoder(Limited(6, "backward")), autoencoder(Limited(99))
    reference.load_state_dict(model.state_dict())
    x = pair(24)[0]
    loss_fn(reference, x, 1.0).backward()
    still(model, loss_fn, micro_batches="auto")(x, 1.0)
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, reference)))


@pytest.mark.parametrize("loss_fn", [lambda m, x: contrast(m(x), m(2 * x)), lambda m, x: (m(x)[0] - m(x)[1]).sum()])
def test_a_loss_that_needs_two_rows_is_refused_if_only_one_fits(loss_fn):
    step = still(nn.Sequential(nn.Linear(3, 1), Limited(1)).double(), loss_fn, micro_batches="auto")
    with pytest.raises(torch.OutOfMemoryError, match="No two rows fit"):
        step(pair(4)[0])
    assert step.steps == 0


def test_a_loss_may_set_requires_grad_in_an_attempt_that_runs_out():
    def loss_fn(model, x):
        x.requires_grad = True
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()

    model, x = mlp(3, 4, Limited(6)).double(), pair()[0]
    loss = still(model, loss_fn, micro_batches="auto")(x.clone()).loss
    torch.testing.assert_close(loss, sum(loss_fn(model, part.clone()) for part in x.chunk(2)) / 2)
