"""`explain()` names the rows behind an overflow or a spike."""

import math
import random

import pytest
import torch
from torch import nn

from surestep import AdamW, DivergenceError, TrainStep, Whole
from tests.splitting.test_any_loss import contrast
from tests.support.steps import lasting_state
from tests.support.tensors import assert_identical

ROWS = 32


def regression(model, x, y, scale):
    return ((model(x) - y).square() / scale).mean()


def with_a_root(model, x, y, scale):
    return ((model(x) - y).square().sum(1, keepdim=True) * scale).sqrt().mean()


def contrastive(model, x, y, scale):
    return contrast(model(x), y / scale)


# The loss, the argument that is spoiled, its value, and the step's options.
FAULTS = {
    "a NaN input": (regression, "x", math.nan, {}),
    "an infinite target": (regression, "y", math.inf, {}),
    "a square that overflows": (regression, "y", 1e30, {}),
    "a division by zero": (regression, "scale", 0.0, {}),
    "a root of zero, in backward": (with_a_root, "scale", 0.0, {}),
    "a root of a negative number": (with_a_root, "scale", -1.0, {}),
    "float16's range": (regression, "x", 1e6, {"precision": "fp16", "loss_scale": 4}),
    "a loss that compares rows": (contrastive, "scale", 0.0, {}),
    "an outlier": (regression, "y", 3e3, {"spike_threshold": 30}),
    "an outlier, for the automatic threshold": (regression, "y", 3e3, {"spike_threshold": "auto"}),
}


def healthy(rows=ROWS):
    return {"x": torch.randn(rows, 3), "y": torch.randn(rows, 2), "scale": torch.ones(rows, 1)}


def build(loss_fn, norm=nn.Identity, **options):
    model = nn.Sequential(nn.Linear(3, 8), norm(8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 2))
    return TrainStep(model, AdamW(model.parameters()), loss_fn, checks=None, **options)


@pytest.mark.parametrize("name", FAULTS)
def test_a_hundred_planted_faults(name):
    loss_fn, argument, value, options = FAULTS[name]
    draw = random.Random(name)
    for norm, count in ((nn.Identity, 1), (nn.BatchNorm1d, 3)):
        step = build(loss_fn, norm, micro_batches=count, **options)
        for _ in range(11):
            step(**healthy())
        for _ in range(5):
            batch = healthy(draw.randrange(12, 40))
            rows = sorted(draw.sample(range(len(batch["x"])), draw.choice([1, 1, 2, 3])))
            batch[argument][rows, 0] = value
            assert step(*batch.values()).skipped
            found = step.explain()
            assert (found.rows, found.argument) == (tuple(rows), None if math.isfinite(value) else argument)
            for _ in range(3):
                step(**healthy())


def test_it_takes_few_replays_and_changes_nothing(device):
    calls = []
    step = build(lambda m, batch: calls.append(1) or regression(m, **batch))
    batch = healthy(1024)
    batch["scale"][700] = 0
    step(batch)
    before = lasting_state(step), torch.get_rng_state()
    assert "It comes from row 700 of the batch." in str(step.explain())
    assert len(calls) <= 3 + 2 * 10
    assert_identical((lasting_state(step), torch.get_rng_state()), before)


def test_a_nan_that_is_masked_is_not_blamed_and_the_argument_is_named():
    def loss_fn(model, batch):
        return (model(batch["x"]) - batch["y"].nan_to_num()).square().mean()

    step, batch = build(loss_fn), healthy()
    batch["y"][[2, 3]] = batch["x"][9] = math.nan
    step(batch)
    assert (step.explain().rows, step.explain().argument) == ((9,), "batch['x']")
    assert "non-finite, in batch['x']" in str(step.explain())


def test_rows_are_counted_through_the_users_own_micro_batches():
    step, parts = build(regression), [healthy(1), healthy(5), healthy(1)]
    parts[1]["scale"][3] = parts[2]["scale"][0] = 0
    step.accumulate(parts)
    assert step.explain().rows == (4, 6)


def test_no_row_is_to_blame_for_a_fault_in_all():
    step = build(lambda m, **batch: regression(m, **batch) + (m[0].bias * 0).sqrt().sum())
    step(**healthy())
    assert (step.explain().rows, "No row is to blame" in str(step.explain())) == ((), True)


@pytest.mark.parametrize(("value", "cause"), [(math.nan, "loss"), (1e4, "spike")])
def test_the_rows_are_in_the_error(value, cause):
    step, batch = build(regression, max_skips=1, spike_threshold=50), healthy()
    batch["y"][[4, 20]] = value
    with pytest.raises(DivergenceError, match="rows 4, 20 of the batch") as caught:
        step(**batch), step(**batch)
    assert (caught.value.rows, caught.value.cause) == ((4, 20), cause)


def test_a_bad_row_under_a_loss_for_which_copies_are_a_fault():
    step, batch = build(lambda m, x, y, scale: (1 / torch.pdist(m[0](x))).mean()), healthy()
    batch["x"][11] = math.nan
    step(**batch)
    assert step.explain().rows == (11,)


def test_a_loss_scale_that_is_too_high_for_many_rows_is_not_their_fault():
    model = nn.Linear(1, 1, bias=False)
    step = TrainStep(
        model, AdamW(model.parameters()), lambda m, x: m(x).float().mean(), precision="fp16", loss_scale=2**15
    )
    step(torch.tensor([[1.0], [70.0]]).repeat(ROWS // 2, 1))
    assert step.explain().rows == ()
    assert "under this loss scale" in str(step.explain())


def test_a_whole_argument_has_its_own_name():
    step, batch = build(regression), healthy()
    step(**batch | {"scale": Whole(torch.tensor([math.nan, 1.0]))})
    assert step.explain().argument == "scale"
