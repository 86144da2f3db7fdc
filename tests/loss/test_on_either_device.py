"""A GPU is told what a CPU is, in the same words, although its host cannot look at a number when it likes."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from surestep import AdamW, Guard, Loss, TrainStep
from surestep.runtime.trees import map_tensors
from tests.loss.test_exact_or_told import X, Y, compiled, entropy, errors
from tests.support.findings import told


class FusedEntropy(torch.autograd.Function):
    """Like a kernel library's, it computes the gradient in forward, and keeps nothing else."""

    @staticmethod
    def forward(ctx, logits, labels):
        with torch.enable_grad():
            logits = logits.detach().requires_grad_()
            loss = functional.cross_entropy(logits, labels.long())
            ctx.save_for_backward(*torch.autograd.grad(loss, logits))
        return loss.detach()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


HIDDEN = {
    "checkpointed": lambda m, x, y: checkpoint(entropy, m, x, y, use_reentrant=False),
    "reentrant": lambda m, x, y: checkpoint(functional.cross_entropy, m(x), y, use_reentrant=True),
    "fused": lambda m, x, y: FusedEntropy.apply(m(x), y),
    "compiled": compiled(entropy),
}


def findings(loss_fn, device, batches, **options):
    torch.compiler.reset()
    model = nn.Linear(4, 3).to(device, torch.float64)
    step = TrainStep(model, AdamW(model.parameters()), loss_fn, **options)
    with told() as found:
        for batch in batches:
            step.accumulate([map_tensors(lambda t, rows=rows: t[rows], batch) for rows in (slice(6), slice(6, None))])
        step.check()
    return [str(each) for each in found]


@pytest.mark.parametrize("row", [0, 10])
@pytest.mark.parametrize("name", HIDDEN)
def test_ignored_labels_that_cannot_be_counted_are_told_in_any_step(target, name, row):
    clean = X.to(target), Y.to(target)
    assert findings(HIDDEN[name], target, [clean] * 2) == []
    ignoring = clean[0], clean[1].index_fill(0, torch.tensor([row], device=target), -100)
    (message,) = findings(HIDDEN[name], target, [*[clean] * 5, ignoring])
    assert "labels of -100" in message


@pytest.mark.parametrize("name", HIDDEN)
def test_they_are_exact_in_any_step_where_the_step_splits_the_batch(target, name):
    torch.compiler.reset()
    model = nn.Linear(4, 3).to(target, torch.float64)
    step = TrainStep(model, AdamW(model.parameters(), lr=0), HIDDEN[name], micro_batches=2, checks={"zero_lr": None})
    x, y = X.to(target), Y.to(target)
    with told() as found:
        step(x, y)
        report = step(x, y := y.masked_fill(y == 2, -100))
    assert (report.loss.item(), found) == (pytest.approx(entropy(model, x, y).item()), [])


@pytest.mark.parametrize(
    "pack",
    [lambda y: {"labels": y}, lambda y: {"labels": y.int()}, lambda y: {"labels": y.cpu()}],
    ids=["in a dict", "int32", "on the host"],
)
def test_wherever_those_labels_are(target, pack):
    def loss_fn(model, x, more):
        return FusedEntropy.apply(model(x), more["labels"].to(x.device))

    labels = Y.masked_fill(Y == 2, -100).to(target)
    (message,) = findings(loss_fn, target, [(X.to(target), pack(labels))])
    assert "labels of -100" in message


def number(value, like):
    return like.new_full((), value, dtype=torch.float64)


# Each has the start of its finding, or None.
WITH_TENSOR_CONSTANTS = {
    "a full mask": (lambda m, x, y: errors(m, x, y).sum() / (y >= 0).sum(), "sums over the rows"),
    "a partial mask": (lambda m, x, y: errors(m, x, y).sum() / (y < 2).sum(), "sums over the rows"),
    "one over the rows": (lambda m, x, y: errors(m, x, y).sum() * number(1 / len(x), x), "sums over the rows"),
    "one over another number": (lambda m, x, y: errors(m, x, y).sum() * number(1 / 11, x), "sums over the rows"),
    "a weighted mean and hits": (lambda m, x, y: (entropy(m, x, y) * number(0.5, x), (y >= 0).sum()), "is a pair"),
    "a mean times its count": (lambda m, x, y: (entropy(m, x, y) * (y >= 0).sum(), (y >= 0).sum()), None),
    "a weighted table": (lambda m, x, y: ((m(x)[:, :1] - y).square() * number(2, x)).mean(), "combines each"),
}


@pytest.mark.parametrize("name", WITH_TENSOR_CONSTANTS)
def test_a_constant_may_be_a_tensor(target, name):
    loss_fn, words = WITH_TENSOR_CONSTANTS[name]
    checks = {"loss_form": None} if name == "a weighted table" else "warn"
    found = findings(loss_fn, target, [(X.to(target), Y.to(target))] * 2, checks=checks)
    assert [f") {words}" in message for message in found] == [True] * (words is not None), found


def test_a_term_whose_count_changes_between_the_passes_is_not_trained_on(target):
    calls = itertools.count(1)

    def loss_fn(model, x, y):
        return {"a": Loss(sum=errors(model, x, y).sum(), count=number(next(calls), x))}

    model = nn.Linear(4, 3).to(target, torch.float64)
    before = model.weight.detach().clone()
    step = TrainStep(model, AdamW(model.parameters()), loss_fn)
    with pytest.warns(match="same twice") if target == "cuda" else pytest.raises(ValueError, match="same twice"):
        step.accumulate(zip(X.to(target).split(6), Y.to(target).split(6), strict=True))
        step.check()
    assert torch.equal(model.weight, before)


@pytest.mark.parametrize(
    ("rates", "expected"), [((0.0, 0.01), []), ((0.0, 0.0), ["zero_lr"]), ((0.01, -1e-9), ["negative_lr"])]
)
def test_each_groups_rate_may_be_a_tensor(target, rates, expected):
    model = nn.Linear(4, 1).to(target, torch.float64)
    optimizer = AdamW([{"params": [param], "lr": torch.zeros((), device=target)} for param in model.parameters()])
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"].fill_(rate)
    step = TrainStep(model, optimizer, lambda m, x: (m(x) - 1).square().mean())
    with told() as found:
        for _ in range(110 if 0 in rates else 10):
            step(X.to(target))
        step.check()
    assert [each.check for each in found] == expected


@pytest.mark.parametrize("make", [AdamW, torch.optim.AdamW])
@pytest.mark.parametrize("steps_after", [0, 2])
def test_a_buffer_that_was_spoiled_before_any_module_ran_is_told(target, make, steps_after):
    model = nn.Linear(4, 1).to(target, torch.float64)
    model.register_buffer("peak", torch.zeros((), device=target))
    guard = Guard(model, make(model.parameters()))
    with told() as found:
        for factor in (1, 1, math.nan, *[1] * steps_after):
            x = X.to(target) * factor
            model.peak.copy_(model.peak.maximum(x.max()))
            guard.backward(model(x).mean())
            guard.step()
        if not steps_after:
            guard.check()
    assert [(each.check, "peak, which holds NaN" in str(each)) for each in found] == [("unseen_forward", True)]
