"""Terms, metrics, evaluate and audit on real ranks."""

import pytest
import torch
import torch.distributed as dist

from surestep import Guard, Loss, PipelineStep, TrainStep, split_sequential
from tests.ranks import common
from tests.ranks.common import adan, language_model, on_gpu, on_model, row_loss, text, token_loss, wrapped
from tests.ranks.replicas import own_rows
from tests.support.findings import told
from tests.support.steps import batches, mse, network


def terms(logits, labels):
    total, count = token_loss(logits, labels)
    found = {"rows": Loss(mean=row_loss(logits, labels)), "sum": Loss(sum=logits.square().sum() / 100)}
    return found | {"share": (labels > 2).float().mean()} | ({"tokens": Loss(sum=total, count=count)} if count else {})


def with_metrics(logits, labels):
    total, count = token_loss(logits, labels)
    rare = {"rare": Loss(sum=(labels == 6).sum())} if (labels == 6).any() else {}
    return {"loss": Loss(sum=total, count=count), "share": (labels > 2).float().mean(), **rare}


def summed(logits, labels):
    return Loss(sum=logits.square().sum() / 100)


def assert_same(report, expected):
    assert report.as_dict() == pytest.approx(expected.as_dict(), rel=1e-4)


def match_one_process(how, loss):
    model, reference, loss_fn = wrapped(language_model(), how), language_model(), on_model(globals()[loss])
    step, single = (
        TrainStep(model, adan([model]), loss_fn, micro_batches=3),
        TrainStep(reference, adan([reference]), loss_fn),
    )
    with told() as found:
        for seed, rows in enumerate((9, 12, 4)):
            assert_same(step(*own_rows(text(rows, seed=seed))), single(*text(rows, seed=seed)))
        assert step.audit(*text(9)) == []
        own = list(zip(*(tensor.split(2) for tensor in own_rows(text(11))), strict=True))
        assert step.evaluate(own) == pytest.approx(single.evaluate([text(11)]), rel=1e-4)
        assert_same(step(*own_rows(text(9))), single(*text(9)))
    common.assert_same_weights([model], reference)
    assert found == []


def a_guard_weighs_over_calls_and_ranks(how, loss):
    model, reference, loss_fn = wrapped(language_model(), how), language_model(), on_model(globals()[loss])
    guard, single = (
        Guard(model, adan([model]), loss_scale=8),
        TrainStep(reference, adan([reference]), loss_fn, loss_scale=8),
    )
    for seed in range(3):
        x, y = (tensor[:4] if dist.get_rank() else tensor[4:] for tensor in text(10, seed=seed))
        for part in (slice(None),) if loss == "terms" else (slice(1), slice(1, None)):
            result = loss_fn(model, x[part], y[part])
            if loss == "terms":
                result["rows"] = Loss(mean=result["rows"].mean, count=len(x))
                result["share"] = (text(10, seed=seed)[1] > 2).float().mean()  # A Loss would be a term here.
            elif isinstance(result, dict):
                result["share"] = Loss(mean=result["share"], count=len(x[part]))
            guard.backward(result)
        assert_same(guard.step(), single(*text(10, seed=seed)))
    common.assert_same_weights([model], reference)


def metrics_cost_no_collective():
    counts = []
    for loss in (token_loss, with_metrics):
        model = wrapped(language_model(), "ddp")
        step = TrainStep(model, adan([model]), on_model(loss))
        step(*text(6)), step(*text(6))
        with common.collectives() as seen:
            step(*text(6))
        counts.append(seen)
    assert counts[0] == counts[1] != {}


def a_name_may_come_late_on_one_rank():
    model = wrapped(language_model(), "ddp")
    step = TrainStep(model, adan([model]), lambda m, x, y, more: {"loss": row_loss(m(x), y), **more})
    reports = [step(*text(2), {"new": 5.0} if number and dist.get_rank() else {}) for number in range(3)]
    assert [report.as_dict().get("metrics/new") for report in reports] == [None, None if on_gpu() else 5, 5]


def rows_of_another_length_on_each_rank_are_told():
    model = wrapped(language_model(), "ddp")
    for lengths, expected in ((3, []), (3 + dist.get_rank(), ["loss_form"])):
        with told() as found:
            step = TrainStep(model, adan([model]), on_model(row_loss))
            step(*text(2 + dist.get_rank(), lengths))
            step.check()
        assert [each.check for each in found] == expected, found


def counting_terms_keeps_the_broadcast_of_buffers():
    def buffers_after(loss_fn):
        model = wrapped(network(), "ddp")
        step = TrainStep(model, adan([model]), loss_fn, micro_batches=2)
        for batch in batches(3):
            step(*(tensor + dist.get_rank() for tensor in batch))
        return list(model.buffers())

    torch.testing.assert_close(buffers_after(lambda *args: {"only": Loss(mean=mse(*args))}), buffers_after(mse))


def a_pipeline_is_exact_or_tells(loss):
    stage, reference = split_sequential(language_model(), 2)[dist.get_rank()], language_model()
    step = PipelineStep(stage, adan([stage]), globals()[loss], micro_batches=3)
    single = TrainStep(reference, adan([reference]), on_model(globals()[loss]))
    x, y = text(8)
    with told() as found:
        report = step(x, target=y)
    assert [each.check for each in found] == ["loss_form"] * (loss == "terms" and dist.get_rank() == 1)
    if loss != "terms":
        assert_same(report, single(x, y))
        common.assert_same_weights([stage], reference)


def entropy(logits, labels):
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()) / 2
