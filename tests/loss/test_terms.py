"""Loss, named terms and metrics, against the whole batch in plain torch."""

import io
import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from surestep import LBFGS, Adan, Guard, Loss, TrainStep
from tests.support.findings import told
from tests.support.modes import host_reads
from tests.support.steps import batches, lasting_state, mse, network
from tests.support.tensors import assert_identical
from tests.support.terms import data, fresh, gradient, stated, whole_batch

pytestmark = pytest.mark.filterwarnings("error::surestep.TrainingWarning")


def still(model, loss_fn, **options):
    return TrainStep(
        model, torch.optim.SGD(model.parameters(), lr=0, fused=True), loss_fn, max_grad_norm=None, **options
    )


def assert_whole_batch(report, model, expected, metrics):
    torch.testing.assert_close(gradient(model), expected)
    assert {name: value.item() for name, value in report.metrics.items()} == pytest.approx(metrics)
    assert report.loss.item() == pytest.approx(metrics["energy"] + metrics["force"] + metrics["total"])


@given(edges=st.lists(st.integers(0, 12), max_size=4), seed=st.integers(0, 9), scale=st.sampled_from([None, 64]))
def test_terms_give_the_whole_batchs_gradient(device, edges, seed, scale):
    model, batch = fresh(), data(12, seed)
    expected = whole_batch(model, *batch)
    step = still(model, stated, loss_scale=scale)
    parts = list(zip(*(tensor.tensor_split(sorted(edges)) for tensor in batch), strict=True))
    for _ in range(2):
        assert_whole_batch(step.accumulate(parts), model, *expected)


def test_so_they_do_when_the_step_splits_the_batch(device):
    step = still(model := fresh(), stated, micro_batches=5)
    for batch in (data(12, seed) for seed in range(10)):
        expected = whole_batch(fresh(), *batch)
        assert_whole_batch(step(*batch), model, *expected)


def test_a_term_may_be_missing_and_a_part_may_have_no_first_rows(device):
    def loss_fn(model, inside, edge):
        terms = {"pde": inside, "boundary": edge}
        return {name: Loss(mean=model(x).square().mean(), count=len(x)) for name, x in terms.items() if len(x)}

    model, (x, *_) = fresh(), data(9)
    (model(x[:6]).square().mean() + model(x[6:]).square().mean()).backward()
    expected = gradient(model)
    still(model, loss_fn).accumulate([(x[:2], x[:0]), (x[:0], x[6:]), (x[2:6], x[:0])])
    torch.testing.assert_close(gradient(model), expected)


@pytest.mark.parametrize(
    ("stated_as", "plain"),
    [
        (lambda e: Loss(mean=e.mean()), torch.mean),
        (lambda e: Loss(sum=e.sum()), torch.sum),
        (lambda e: Loss(mean=e[e > 0.5].mean(), count=(e > 0.5).sum()), lambda e: e[e > 0.5].mean()),
        (lambda e: {"loss": Loss(sum=e.sum(), count=e.numel()), "name": "ignored", "errors": e}, torch.mean),
    ],
)
def test_one_loss_of_each_form_needs_one_forward_a_part(device, stated_as, plain):
    model, (x, y, _), calls = fresh(), data(7), []
    (loss := plain((model(x) - y).square())).backward()
    expected = gradient(model)
    step = still(model, lambda m, x, y: calls.append(1) or stated_as((m(x) - y).square()), micro_batches=3)
    step(x, y)  # This one is audited.
    calls.clear()
    report = step(x, y)
    torch.testing.assert_close((gradient(model), report.loss, len(calls), report.metrics), (expected, loss, 3, {}))


def test_the_counting_pass_leaves_no_trace():
    states = []
    for loss_fn in (mse, lambda *args: {"only": Loss(mean=mse(*args))}):
        model = network(dropout=0.5)
        step = TrainStep(model, Adan(model.parameters()), loss_fn, micro_batches=2)
        for batch in batches(3):
            step(*batch)
        states.append((lasting_state(step), torch.get_rng_state()))
    assert_identical(*states)


def test_terms_with_a_closure_optimizer():
    models = fresh(), fresh()
    for model, parts in zip(models, (1, 3), strict=True):
        report = TrainStep(model, LBFGS(model.parameters(), max_iter=4), stated, micro_batches=parts)(*data(10))
        assert report.metrics["force"].item() == pytest.approx(whole_batch(fresh(), *data(10))[1]["force"])
    torch.testing.assert_close(*(model.state_dict() for model in models))


def test_terms_of_sixteen_bit_weights_are_added_in_float32():
    model = nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    step = still(model, lambda m, x: {name: Loss(mean=m(x).float().mean()) for name in "ab"}, micro_batches=512)
    step(torch.ones(512, 1, dtype=torch.bfloat16))
    assert model.weight.grad == 2


def test_counts_that_differ_between_the_passes_are_an_error():
    counts = iter(range(1, 99))
    step = still(fresh(), lambda m, x: {"a": Loss(sum=m(x).sum(), count=next(counts))})
    with pytest.raises(ValueError, match="the same twice"):
        step.accumulate(data(4)[0].split(2))


def test_metrics_reach_the_log_without_another_read(gpu):
    def loss_fn(model, x, y):
        return {"loss": mse(model, x, y), "rows": Loss(sum=len(x)), "positive": (y > 0).float().mean(), "bad": math.nan}

    model, log = network(), io.StringIO()
    step, given = TrainStep(model, Adan(model.parameters()), loss_fn, micro_batches=2, log=log), batches(3, rows=7)
    reports = [step(*given[0])]  # This one is audited, and measures the layers.
    step.check()
    with host_reads() as reads:
        reports += [step(*batch) for batch in given[1:]]
        step.record(accuracy=0.5, big=math.inf)
    step.check()
    *rows, record = map(json.loads, log.getvalue().splitlines())
    shares = [(y > 0).float().mean().item() for _, y in given]
    assert [row["metrics"] for row in rows] == [{"rows": 7, "positive": pytest.approx(s), "bad": None} for s in shares]
    assert (reads, reports[0].as_dict()["metrics/rows"], bool(reports[0].skipped)) == (["tolist"], 7, False)
    assert record == {"step": 3, "record": {"accuracy": 0.5, "big": None}, "optimizer": "Adan", "version": 1}
    with pytest.raises(TypeError, match="'curve'"):
        step.record(curve=torch.ones(2))


def test_a_record_without_a_log_is_told():
    with told() as found:
        still(fresh(), stated).record(accuracy=1)
    assert [each.check for each in found] == ["no_log"]


@pytest.mark.parametrize(
    "wrap", [lambda loss: loss, lambda loss: {"only": loss}, lambda loss: {"loss": loss, "m": loss}]
)
@pytest.mark.parametrize("scale", [None, 256])
def test_a_guard_weighs_a_loss_over_its_calls(device, wrap, scale):
    model, twin, (x, y, mask) = fresh(), fresh(), data(12)
    guard = Guard(model, torch.optim.SGD(model.parameters(), lr=1), max_grad_norm=None, loss_scale=scale)
    for part in (slice(0), slice(2), slice(2, 12)):
        errors = (model(x[part]) - y[part])[mask[part]].square()
        guard.backward(wrap(Loss(mean=errors.mean(), count=errors.numel())))
    guard.backward(model[0].weight.square().sum())
    report = guard.step()
    (loss := (fit := (twin(x) - y)[mask].square().mean()) + twin[0].weight.square().sum()).backward()
    torch.optim.SGD(twin.parameters(), lr=1).step()
    torch.testing.assert_close((model.state_dict(), report.loss), (twin.state_dict(), loss))
    assert all(value.item() == pytest.approx(fit.item()) for value in report.metrics.values())


def test_a_guard_takes_terms_in_one_call_and_says_so_of_several():
    model, batch = fresh(), data(12)
    expected, metrics = whole_batch(model, *batch)
    guard = Guard(model, torch.optim.SGD(model.parameters(), lr=0))
    guard.begin()
    guard.backward(stated(model, *batch))
    torch.testing.assert_close(gradient(model), expected)
    assert guard.step().metrics["force"].item() == pytest.approx(metrics["force"])
    guard.backward(stated(model, *batch))
    with pytest.raises(ValueError, match="several backward calls"):
        guard.backward(stated(model, *batch))
    with told() as found:
        for x in batch[0].split(8):
            guard.backward(Loss(mean=model(x).mean()))
        guard.step()
    assert ["count=len(x)" in str(each) for each in found] == [True]


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        (lambda v: Loss(), TypeError, "either"),
        (lambda v: Loss(mean=v, sum=v), TypeError, "either"),
        (lambda v: Loss(sum=v, count=-1), ValueError, "zero or more"),
        (lambda v: Loss(mean=v.expand(2)), ValueError, "one real number"),
        (lambda v: Loss(mean="3"), TypeError, "scalar tensor"),
        (lambda v: {"a": v, "b": v}, TypeError, "dict of Loss terms"),
        (lambda v: {"a": Loss(mean=v.detach())}, RuntimeError, "does not depend"),
    ],
)
@pytest.mark.parametrize("parts", [1, 2])
def test_a_loss_that_says_nonsense_is_refused(result, error, message, parts):
    with pytest.raises(error, match=message):
        still(fresh(), lambda m, x: result(m(x).mean()), micro_batches=parts)(data(4)[0])
