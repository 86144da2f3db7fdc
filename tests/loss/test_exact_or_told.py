"""Under `micro_batches`, every loss is exact. Where the user has split the batch, it is exact or told once."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from surestep import Loss, TrainStep
from tests.support.cuda import here
from tests.support.findings import told
from tests.support.terms import gradient

WEIGHTS = torch.tensor([1.0, 7.0, 2.0], dtype=torch.float64)
X = torch.randn(11, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
Y = torch.tensor([0, 0, 0, 0, 1, 1, 2, 1, 0, 2, 1])


def entropy(model, x, y, **options):
    return functional.cross_entropy(model(x), y, **options)


def errors(model, x, y):
    return (model(x) - y[:, None]).square()


def penalty(model):
    return 1e-2 * sum(param.square().sum() for param in model.parameters())


def compiled(function):
    return lambda *args: torch.compile(function, backend="aot_eager", dynamic=False)(*args)


EXACT = {
    "a mean": lambda *args: errors(*args).mean(),
    "a mean of sums": lambda *args: errors(*args).sum(1).mean(),
    "a sum of means": lambda *args: errors(*args).mean(0).sum(),
    "a mean of means": lambda *args: errors(*args).mean(0).mean(),
    "a sum over the rows' number": lambda m, x, y: errors(m, x, y).sum() / (2 * len(x)),
    "a sum times its inverse": lambda m, x, y: errors(m, x, y).sum() * (1 / len(x)),
    "stacked means": lambda *args: torch.stack([errors(*args).mean(), errors(*args).sqrt().mean()]).sum(),
    "torch's losses": lambda m, x, y: functional.mse_loss(m(x), x[:, :3]) + functional.l1_loss(m(x), x[:, 1:]),
    "KL divergence": lambda m, x, y: functional.kl_div(m(x).log_softmax(1), x[:, :3].softmax(1), reduction="batchmean"),
    "a mean and penalties": lambda m, x, y: (
        errors(m, x, y).mean() + penalty(m) + m.weight.norm() + m.bias.abs().mean().sqrt()
    ),
    "a learnt weight": lambda m, x, y: errors(m, x, y).mean() * m.bias[0].exp() + m.bias[0],
    "a fixed boundary term": lambda m, x, y: errors(m, x, y).mean() + m(here(X)[:5]).square().mean(),
    "penalties of many shapes": lambda m, x, y: (
        errors(m, x, y).mean() + (m.weight.T @ m.weight - torch.eye(4)).square().sum() + m.weight.norm(dim=0).sum()
    ),
    "an output that is only kept in the graph": lambda m, x, y: errors(m, x, y).mean() + 0 * m(x).sum(),
    "stacked and weighted": lambda m, x, y: (
        torch.stack([errors(m, x, y).mean(), entropy(m, x, y)]) * m.bias[:2].exp()
    ).sum(),
    "a cross-entropy": entropy,
    "soft labels": lambda m, x, y: entropy(m, x, x[:, :3].softmax(1)),
    "smoothed and ignored": lambda *args: 2 * entropy(*args, ignore_index=0, label_smoothing=0.1),
    "class weights and a penalty": lambda m, x, y: entropy(m, x, y, weight=here(WEIGHTS)) + penalty(m),
    "class weights times a constant": lambda *args: 0.5 * entropy(*args, weight=here(WEIGHTS)) / 3,
    "two heads on the same labels": lambda m, x, y: (
        entropy(m, x, y, weight=here(WEIGHTS)) + entropy(m, 2 * x, y, weight=here(WEIGHTS))
    ),
    "a cross-entropy and a z-loss": lambda m, x, y: entropy(m, x, y) + m(x).logsumexp(1).square().mean(),
    "a compiled cross-entropy": compiled(entropy),
    "a compiled mean": compiled(lambda *args: errors(*args).mean()),
    "a checkpointed cross-entropy": lambda *args: checkpoint(entropy, *args, use_reentrant=False),
    "a sum and its count": lambda m, x, y: ((errors(m, x, y) * y[:, None]).sum(), (y * 0.3).sum()),
    "a mean times its count": lambda m, x, y: (errors(m, x, y).mean() * len(x), len(x)),
    "a loss and a metric": lambda m, x, y: {
        "loss": entropy(m, x, y, weight=here(WEIGHTS)),
        "accuracy": (y > 0).double().mean(),
    },
}
TOLD = {
    "a loss and an accuracy": lambda m, x, y: (entropy(m, x, y), (y > 0).double().mean()),
    "a loss and the number of hits": lambda m, x, y: (0.5 * entropy(m, x, y), (y >= 0).sum()),
    "two terms": lambda *args: (errors(*args).mean(), errors(*args).sum()),
    "compiled class weights": compiled(lambda *args: entropy(*args, weight=here(WEIGHTS))),
    "checkpointed class weights": lambda *args: checkpoint(entropy, *args, weight=here(WEIGHTS), use_reentrant=False),
    "ignored labels and a z-loss": lambda m, x, y: (
        entropy(m, x, y - 1, ignore_index=-1) + m(x).logsumexp(1).square().mean()
    ),
    "a summed cross-entropy": lambda *args: entropy(*args, reduction="sum"),
    "a sum": lambda *args: 0.5 * errors(*args).sum(),
    "a sum over the batch size": lambda *args: errors(*args).sum() / 11,
    "a sum in a dict": lambda *args: {"loss": errors(*args).sum()},
    "a mean over a mask": lambda m, x, y: (errors(m, x, y) * (y[:, None] < 2)).sum() / (y < 2).sum(),
    "a mean of selected rows, by hand": lambda m, x, y: errors(m, x, y)[y != 1].sum() / (3 * (y != 1).sum()),
    "a mean of selected rows and their number": lambda m, x, y: (
        errors(m, x, y)[y != 1].sum() / (3 * (y != 1).sum()),
        (y != 1).sum(),
    ),
    "class weights and a mean over a mask": lambda m, x, y: (
        entropy(m, x, y, weight=here(WEIGHTS)) + 0.1 * (errors(m, x, y) * (y[:, None] < 2)).sum() / (y < 2).sum()
    ),
    "a mean of selected rows": lambda m, x, y: errors(m, x, y)[y < 2].mean(),
    "a sum over a round number": lambda *args: errors(*args).sum() / 120,
    "a penalty on the activations": lambda m, x, y: errors(m, x, y).mean() + 1e-3 * m(x).abs().sum(),
    "a sum of selected rows": lambda m, x, y: errors(m, x, y)[y < 2].sum(),
    "a mean of column sums": lambda *args: errors(*args).sum(0).mean(),
    "a root for each column": lambda *args: errors(*args).mean(0).sqrt().mean(),
    "soft labels and an accuracy": lambda m, x, y: (entropy(m, x, x[:, :3].softmax(1)), (y > 0).double().mean()),
    "class weights called a mean over rows": lambda *args: Loss(mean=entropy(*args, weight=here(WEIGHTS))),
    "a root": lambda *args: errors(*args).mean().sqrt(),
    "a norm": lambda m, x, y: (m(x) - y[:, None]).norm(),
    "a bare term": lambda *args: {"a": Loss(mean=errors(*args).mean()), "b": errors(*args).sqrt().mean()},
}


def run(loss_fn, parts, steps=2, by_hand=False, **options):
    torch.manual_seed(0), torch.compiler.reset()
    model = nn.Linear(4, 3).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0, fused=True)
    step = TrainStep(model, optimizer, loss_fn, max_grad_norm=None, micro_batches=parts, **options)
    pieces = list(zip(*(each.tensor_split(parts) for each in here((X, Y))), strict=True))
    with told() as found:
        reports = [step.accumulate(pieces) if by_hand else step(*here((X, Y))) for _ in range(steps)]
        step.check()
    return (gradient(model), reports[0].loss), found


@pytest.mark.parametrize("name", EXACT)
def test_these_are_exact_and_quiet(device, name):
    if device == "cuda" and name == "smoothed and ignored":
        pytest.skip("a part that counts nothing runs backward there")
    (split, found), (whole, also_found) = run(EXACT[name], 3), run(EXACT[name], 1)
    by_hand, found_by_hand = run(EXACT[name], 3, by_hand=True)
    assert found + also_found + found_by_hand == []
    torch.testing.assert_close((split, by_hand), (whole, whole))


@pytest.mark.parametrize("name", TOLD)
def test_these_are_exact_too_when_the_step_splits_the_batch(device, name):
    (split, found), (whole, also_found) = run(TOLD[name], 3), run(TOLD[name], 1)
    assert [each.check for each in found] == [each.check for each in also_found]
    torch.testing.assert_close(split, whole)


@pytest.mark.parametrize("name", TOLD)
def test_these_are_told_once_with_the_line_to_write(device, name):
    result, (finding,) = run(TOLD[name], 3, by_hand=True, checks=None)
    assert (finding.check, "Loss(" in str(finding)) == ("loss_form", True)
    if device == "cuda":
        with torch.device("cpu"):
            on_cpu, found = run(TOLD[name], 3, by_hand=True, checks=None)
        assert [str(each) for each in found] == [str(finding)]
        torch.testing.assert_close(result, on_cpu, check_device=False, equal_nan=True)


@pytest.mark.parametrize("name", ["a sum", "a root", "ignored labels and a z-loss"])
def test_one_micro_batch_is_exact_as_it_is(name):
    assert run(TOLD[name], 1)[1] == []


def stepper(loss_fn, **options):
    model = nn.Linear(4, 3).double()
    return model, TrainStep(model, torch.optim.SGD(model.parameters(), lr=0), loss_fn, max_grad_norm=None, **options)


@pytest.mark.parametrize("pack", [list, tuple, lambda y: {"meta": {"labels": y}}])
def test_a_list_with_an_item_per_row_is_exact_if_the_loss_needs_it_and_else_told(pack):
    def labels(y):
        return torch.tensor(y["meta"]["labels"] if "meta" in y else y)

    model, step = stepper(lambda m, x, y, sizes: entropy(m, x, labels(y)), micro_batches=2)
    with told() as found:
        assert step(X, y=pack(Y.tolist()), sizes=(3, 3)).loss == pytest.approx(entropy(model, X, Y).item())
        stepper(lambda m, x, y, sizes: m(x).mean(), micro_batches=2)[1](X, y=pack(Y.tolist()), sizes=(3, 3))
    assert [str(each).startswith("unsplit_list: y") for each in found] == [True]


class Graphs:
    def __init__(self, x):
        self.x = x

    def __len__(self):
        return 1  # Its number of attributes.


@pytest.mark.parametrize("parts", [[Graphs(X[:6]), Graphs(X[6:8])], [(X[:6], Y[:2]), (X[6:], Y[:3])]])
@pytest.mark.parametrize("count", [False, True])
def test_rows_that_cannot_be_seen_are_told(parts, count):
    def loss_fn(model, x, *_):
        mean = model(x := getattr(x, "x", x)).square().mean()
        return Loss(mean=mean, count=len(x)) if count else mean

    with told() as found:
        stepper(loss_fn)[1].accumulate(parts)
    assert [each.check for each in found] == ["loss_form"] * (not count)


def test_a_cross_entropy_over_rows_of_different_lengths_is_the_mean_over_targets():
    model, step = stepper(lambda m, x, y: entropy(m, x.flatten(0, 1), y.flatten()))
    entropy(model, X[:10], Y[:10]).backward()
    expected = gradient(model)
    with told() as found:
        step.accumulate([(X[:2].view(2, 1, 4), Y[:2].view(2, 1)), (X[2:10].view(2, 4, 4), Y[2:10].view(2, 4))])
    torch.testing.assert_close((gradient(model), found), (expected, []))
