"""Splitting the model's calls, running out of memory, and blaming rows, on several ranks."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_gather

from surestep import PipelineStep, TrainStep, split_sequential
from tests.ranks import common
from tests.ranks.common import adan, wrapped
from tests.splitting.test_any_loss import contrast, rows_seen_by
from tests.support.cuda import seeded
from tests.support.findings import told
from tests.support.memory import Limited
from tests.support.steps import mse


def network(limit=99, phase="forward"):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.Sequential(nn.Linear(5, 5), Limited(limit, phase)), nn.Linear(5, 3))


def batch(rows, seed):
    return tuple(torch.randn(2, rows, 3, generator=seeded(seed)))


def own(tensors):
    return [each.chunk(2)[dist.get_rank()] for each in tensors]


def local(model, x, y):
    return contrast(model(x).flatten(1), model(y).flatten(1))


def gathered(model, x, y):
    return contrast(*(torch.cat(all_gather(model(each))) for each in (x, y)))


def halves(model, x, y):
    return sum(map(local, [model] * 2, x.chunk(2), y.chunk(2))) / 2


def a_loss_that_compares_rows(how, gathers):
    """Each rank's own rows are exact. Without the other rank's, that is not the whole batch's gradient."""
    model, reference = network(), network()
    seen = rows_seen_by(model[1][0])
    model = wrapped(model, how)
    step = TrainStep(model, adan([model]), gathered if gathers else local, micro_batches=3)
    single = TrainStep(reference, adan([reference]), local if gathers else halves)
    with told() as found:
        for seed in range(3):
            seen.clear()
            common.assert_same_report(step(*own(batch(12, seed))), single(*batch(12, seed)))
        step.check()
    assert (set(seen), [each.check for each in found]) == ({2}, [] if gathers else ["loss_form"])
    assert len(step.audit(*own(batch(12, 0)))) == (not gathers)
    assert step.evaluate([own(batch(12, 5))]) == pytest.approx(single.evaluate([batch(12, 5)]), rel=1e-5)
    common.assert_same_weights([model], reference)


def one_rank_begins_to_use_a_hooks_value(how):
    def loss_fn(model, x, uses):
        features = []
        with [*model.modules()][-3].register_forward_hook(lambda module, args, output: features.append(output)):
            return model(x).norm() + (features[-1].square().mean() if uses else 0)

    def of_both(model, x, uses):
        return (loss_fn(model, x[:6], False) + loss_fn(model, x[6:], uses)) / 2

    model, reference = wrapped(network(), how), network()
    step = TrainStep(model, adan([model]), loss_fn, micro_batches=3, checks={"loss_form": None})
    single = TrainStep(reference, adan([reference]), of_both)
    for seed, uses in enumerate([False, False, False, True, True]):
        x, _ = batch(12, seed)
        common.assert_same_report(step(*own([x]), uses and dist.get_rank() == 1), single(x, uses))
    common.assert_same_weights([model], reference)


def one_rank_runs_out(how, phase, loss="mean"):
    model, reference = wrapped(network(4 if dist.get_rank() else 99, phase), how), network()
    step = TrainStep(
        model, adan([model]), mse if loss == "mean" else local, micro_batches="auto", checks={"loss_form": None}
    )
    single = TrainStep(reference, adan([reference]), mse if loss == "mean" else halves)
    for seed, (rows, count) in enumerate([(8, 1), (8, 1), (8, 1), (16, 2), (8, 1), (24, 4), (24, 4)]):
        common.assert_same_report(step(*own(batch(rows, seed))), single(*batch(rows, seed)))
        assert step.micro_batches == count
    given = [batch(rows, rows) for rows in (8, 8, 24, 10)]
    assert step.evaluate(map(own, given)) == pytest.approx(single.evaluate(given), rel=1e-5)
    with pytest.raises(torch.OutOfMemoryError, match="one row at a time"):
        step(*(each.view(2, 5, 3) for each in batch(10, 0)))
    common.assert_same_report(step(*own(batch(8, 9))), single(*batch(8, 9)))
    common.assert_same_weights([model], reference)


def the_rows_are_named_on_their_rank(how):
    x, y = batch(12, dist.get_rank() if how != "pipeline" else 0)
    if dist.get_rank():
        y[[2, 9]] = math.inf
    if how == "pipeline":
        stage = split_sequential(network(), 2)[dist.get_rank()]
        step = PipelineStep(stage, adan([stage]), nn.functional.mse_loss, micro_batches=2)
        step(x, target=y)
    else:
        model = wrapped(network(), how)
        step = TrainStep(model, adan([model]), mse, micro_batches=2)
        step(x, y)
    found = step.explain()
    assert (found.rows, found.rank, found.argument) == ((2, 9), 1, "target" if how == "pipeline" else "y")
