import io
import json
import math
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

from surestep import Adan, DivergenceError, DynamicScale, FixedScale, TrainStep
from tests.support.modes import host_reads
from tests.support.steps import batches, column, mean_output, mse, network, one_weight
from tests.support.tensors import assert_identical

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.mark.parametrize("make", [Adan, lambda p: torch.optim.AdamW(p, fused=True), torch.optim.RMSprop])
@pytest.mark.parametrize("scale", [None, 1024])
def test_it_matches_a_hand_written_loop(device, make, scale):
    model, twin = network(dtype=torch.float64), network(dtype=torch.float64)
    step, optimizer = (
        TrainStep(model, make(model.parameters()), mse, max_grad_norm=0.5, loss_scale=scale),
        make(twin.parameters()),
    )
    for batch in batches(5, torch.float64):
        report = step(*batch)
        optimizer.zero_grad()
        (loss := mse(twin, *batch)).backward()
        norm = torch.nn.utils.get_total_norm([p.grad for p in twin.parameters()])
        for param in twin.parameters():
            param.grad.mul_(min(1, 0.5 / norm))
        optimizer.step()
        expected = {
            "loss": loss.item(),
            "grad_norm": norm.item(),
            "lr": optimizer.defaults["lr"],
            "loss_scale": scale or 1,
        }
        assert report.as_dict() == pytest.approx({**expected, "overflow": False, "skipped": False})
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    ("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
def test_precision_is_autocast(precision, dtype):
    seen = []
    _, step = one_weight(lambda model, x: seen.append(y := model(x)) or y.mean(), precision=precision)
    assert step(column(1)).loss_scale == (65536 if precision == "fp16" else 1)
    assert seen[0].dtype == dtype


def test_an_enclosing_autocast_sees_the_new_weights():
    _, step = one_weight()
    with torch.autocast("cpu"), torch.no_grad():
        assert [step(column(1)).loss.item() for _ in range(2)] == pytest.approx([1, 0.9], abs=0.01)


def test_200_nan_batches_leave_the_scale_at_its_floor(device):
    weight, step = one_weight(precision="fp16", max_skips=None)
    for _ in range(200):
        step(column(math.nan))
    assert (step(column(1)).loss_scale, weight.item()) == (1, pytest.approx(0.9))


def test_skips_do_not_advance_the_scheduler(device):
    _, step = one_weight(schedule=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))
    rates = [
        step(x).lr.item()
        for x in (
            column(math.nan),
            column(math.nan),
            column(math.nan),
            column(1),
            column(math.nan),
            column(1),
            column(1),
        )
    ]
    assert rates == [0.1, 0.1, 0.1, 0.1, 0.05, 0.05, 0.025]


def test_a_plateau_scheduler_gets_the_loss(device):
    _, step = one_weight(schedule=lambda optimizer: torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0))
    assert [step(column(x)).lr.item() for x in (1, 5, 1)] == pytest.approx([0.1, 0.1, 0.01])


@pytest.mark.parametrize("make", [None, Adan])
@pytest.mark.parametrize("limit", [None, 1.0])
@pytest.mark.parametrize(("size", "skipped"), [(3e38, True), (1.5e38, False)])
def test_gradients_must_be_finite_when_unscaled(device, make, limit, size, skipped):
    weight, step = one_weight(
        lambda m, x: ((m.weight - 1) * x).sum() * 2, loss_scale=0.25, make=make, max_grad_norm=limit
    )
    report = step(column(size))
    assert (report.overflow, report.skipped, weight == 1, weight.isfinite()) == (skipped, skipped, skipped, True)


def test_a_norm_past_the_dtype_is_no_overflow(device):
    model = nn.Linear(4, 1, bias=False, dtype=torch.float64)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, fused=True)
    step = TrainStep(model, optimizer, mean_output, loss_scale=0.5, max_grad_norm=1.0)
    assert not step(torch.full((1, 4), 1.7e308, dtype=torch.float64)).skipped
    assert model.weight.flatten().tolist() == pytest.approx([-0.5] * 4)


def test_a_non_finite_loss_with_finite_gradients_is_skipped(device):
    weight, step = one_weight(lambda model, x: model(x).mean() + math.inf, make=Adan)
    assert (step(column(1)).overflow, weight) == (True, 1)


def test_the_tighter_of_two_limits_holds():
    for ours, adans in ((1.0, 2.0), (2.0, 1.0), (None, 1.0)):
        weight, step = one_weight(
            make=lambda p, adans=adans: Adan(p, max_grad_norm=adans), max_grad_norm=ours, loss_scale=8
        )
        assert step(column(5)).grad_norm == 5
        assert step._training.optimizers[0].state[weight]["neg_pre_grad"].item() == pytest.approx(-1)


def test_a_fixed_spike_threshold(device):
    scale = DynamicScale(4, window=2)
    weight, step = one_weight(spike_threshold=5, loss_scale=scale)
    reports = [step(column(x)) for x in (1, 5, 1, 1)]
    assert [(r.skipped, r.overflow, r.loss_scale) for r in reports] == [(0, 0, 4), (1, 0, 4), (0, 0, 4), (0, 0, 8)]
    assert weight.item() == pytest.approx(0.7)


@pytest.mark.parametrize("level", [1e-12, 1.0, 1e12])
def test_auto_skips_spikes_and_follows_a_new_level(device, level):
    _, step = one_weight(spike_threshold="auto")
    noisy = (torch.randn(60) * 0.3).exp().tolist()
    norms = [*noisy[:30], 50, math.nan, 0, 50, *noisy[30:], *[1000] * 20, *[0.9**i * 1000 for i in range(100)], 100]
    skipped = [index for index, norm in enumerate(norms) if step(column(norm * level)).skipped]
    assert skipped == [30, 31, 33, *range(64, 69), len(norms) - 1]


def test_local_norms(device):
    model, extra = network(), torch.ones(2, requires_grad=True)
    model[0].bias.requires_grad_(False)
    model.unused = nn.Parameter(torch.ones(7))
    groups = [[extra, *model[4].parameters()], [*model[1].parameters(), model.unused, *model[0].parameters()]]
    trainable = [p for p in (*model.parameters(), extra) if p.requires_grad]

    def loss_fn(model, x, y):
        return mse(model, x, y) * extra.sum()

    batch = batches(1)[0]
    loss_fn(model, *batch).backward()
    norms = {p: 0.0 if p.grad is None else p.grad.norm().item() for p in (*model.parameters(), extra)}
    expected = {
        True: ([norms[p] for p in trainable], [p.numel() for p in trainable]),
        "group": ([math.hypot(*map(norms.get, group)) for group in groups], [8, 32]),
    }
    for option, (values, sizes) in expected.items():
        optimizer = Adan([{"params": group} for group in groups], lr=0)
        report = TrainStep(model, optimizer, loss_fn, local_norm=option, loss_scale=512, max_grad_norm=1e-3)(*batch)
        assert (report.local_norms.tolist(), report.sizes.tolist()) == (pytest.approx(values, rel=1e-6), sizes)
        assert report.as_dict()["local_norm/1"] == report.local_norms[1]
    assert one_weight()[1](column(1)).local_norms is None


@pytest.mark.parametrize("max_skips", [0, 3])
def test_too_many_skips_raise(device, max_skips):
    weight, step = one_weight(max_skips=max_skips)
    for x in [column(1), *[column(math.nan)] * max_skips, column(1), *[column(math.nan)] * max_skips]:
        step(x)
    with pytest.raises(DivergenceError, match=f"step {max_skips + 3}: the loss was non-finite") as caught:
        step(column(math.nan))
        assert device == "cuda"
        step(column(1))
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.step, error.cause, error.parameters) == (max_skips + 3, "loss", ["weight"])
    assert (error.explanation.bad_input, error.explanation.weights_moved) == (True, False)
    assert weight.item() == pytest.approx(0.8)
    step.check()
    assert not step(column(1)).skipped


def test_overflows_that_lower_the_scale_do_not_count(device):
    _, step = one_weight(max_skips=1, loss_scale=DynamicScale(8))
    for _ in range(4):
        step(column(math.nan))
        step.check()
    with pytest.raises(DivergenceError, match="5 steps in a row"):
        step(column(math.nan))
        step.check()


def test_a_stop_for_spikes_names_the_largest_gradient(device):
    _, step = one_weight(max_skips=0, spike_threshold=1, loss_scale=DynamicScale())
    with pytest.raises(DivergenceError, match=r"spiked\.\nLargest gradients: weight"):
        step(column(2))
        step.check()


def strict_rows(text):
    return [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]


def test_the_log_is_strict_json(device, tmp_path):
    path = tmp_path / "new" / "log.jsonl"
    _, step = one_weight(log=path, spike_threshold=3, max_grad_norm=2.0)
    for x in (column(1), column(math.nan), column(4), column()):
        step(x)
    assert len(strict_rows(path.read_text())) == (3 if device == "cuda" else 4)
    step.check()
    rows = strict_rows(path.read_text())
    assert [(row["step"], row["cause"]) for row in rows] == [(1, None), (2, "loss"), (3, "spike"), (4, "empty")]
    assert (list(rows[0].pop("layers")), rows[0].pop("clipped_share")) == (["weight"], 0)
    assert rows == [row | {"optimizer": "SGD"} for row in strict_rows((SAMPLES / "log_v1.jsonl").read_text())]
    assert (rows[1]["loss"], rows[1]["overflow"] is True, rows[0]["skipped"] is False) == (None, True, True)


def test_the_log_is_appended_after_a_torn_row(tmp_path):
    (path := tmp_path / "log.jsonl").write_text('{"step": 1}\n{"st')
    one_weight(log=path)[1](column(1))
    one_weight(log=(stream := io.StringIO()))[1](column(1))
    assert path.read_text() == '{"step": 1}\n{"st\n' + stream.getvalue()


@pytest.mark.parametrize("make", [Adan, lambda p: torch.optim.AdamW(p, fused=True)])
def test_the_host_reads_only_the_previous_step(gpu, make):
    model, events = network(), []
    optimizer = make(model.parameters())
    options = {
        "loss_scale": DynamicScale(minimum=0.5),
        "spike_threshold": "auto",
        "local_norm": True,
        "micro_batches": 2,
    }
    step = TrainStep(
        model, optimizer, lambda m, x, y: ((m(x) * (y > 0)).sum(), (y > 0).sum()), log=io.StringIO(), **options
    )
    step(*batches(1)[0])  # This one is audited.
    step.check()
    with host_reads() as reads:
        model[0].weight.register_hook(lambda _: events.append(("backward", len(reads))))
        optimizer.register_step_pre_hook(lambda *_: events.append(("update", len(reads))))
        for batch in batches(2):
            step(*batch)
    assert events == [("backward", 0), ("backward", 0), ("update", 0), ("backward", 0), ("backward", 0), ("update", 1)]
    assert reads == ["tolist"]


def test_other_optimizers_cost_one_read(gpu):
    _, step = one_weight(make=lambda params: torch.optim.SGD(params, lr=0.1))
    with host_reads() as reads:
        step(column(1))
    assert reads == ["tolist"]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_whole_steps_run_on_meta_tensors(precision):
    model = network().to("meta")
    step = TrainStep(model, Adan(model.parameters()), mse, precision=precision, micro_batches=2, spike_threshold="auto")
    with host_reads() as reads:
        reports = [step(*(t.to("meta") for t in batch)) for batch in batches(3)]
    assert (reads, reports[-1].grad_norm.is_meta, step.steps) == ([], True, 3)


def test_the_step_works_without_float64(like_mps):
    model = network()
    options = {"loss_scale": DynamicScale(), "spike_threshold": "auto", "local_norm": True, "micro_batches": 2}
    step = TrainStep(model, Adan(model.parameters()), lambda m, x, y: mse(m, x, y) * 1e25, **options)
    step._training.scale.update(False)
    reports = [step(*batch) for batch in batches(2)]
    assert not reports[1].skipped
    assert 1e24 < reports[1].grad_norm < 1e27


def test_a_healthy_step_keeps_no_batch_and_no_graph(device):
    _, step = one_weight()
    batch = column(1)
    reference, report = weakref.ref(batch), step(batch)
    del batch
    step.check()
    assert (reference(), report.loss.grad_fn) == (None, None)
    assert repr(report) == "StepReport(loss=1, grad_norm=1, lr=0.1, loss_scale=1, skipped=False, overflow=False)"


def test_reports_keep_their_values(device):
    _, step = one_weight(
        make=lambda p: Adan(p, lr=torch.tensor(0.5)),
        loss_scale=DynamicScale(window=1),
        schedule=lambda o: torch.optim.lr_scheduler.StepLR(o, 1),
    )
    first = step(column(1))
    values = first.as_dict()
    step(column(2))
    assert_identical(first.as_dict(), values)


@pytest.mark.parametrize(
    ("error", "options"),
    [
        (ValueError, {"precision": "fp8"}),
        (ValueError, {"max_grad_norm": 0}),
        (ValueError, {"max_grad_norm": math.nan}),
        (ValueError, {"micro_batches": 0}),
        (TypeError, {"micro_batches": 1.5}),
        (ValueError, {"max_skips": -1}),
        (ValueError, {"spike_threshold": "high"}),
        (ValueError, {"spike_threshold": -1}),
        (ValueError, {"local_norm": "layer"}),
        (TypeError, {"scheduler": 3}),
        (ValueError, {"scheduler": torch.optim.lr_scheduler.StepLR(Adan([torch.ones(1)]), 1)}),
        (TypeError, {"log": 3}),
        (TypeError, {"loss_fn": nn.MSELoss()}),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else value.__name__,
)
def test_bad_options_are_named(error, options):
    with pytest.raises(error, match=next(iter(options))):
        one_weight(**options)


def test_unusable_models_are_refused():
    with pytest.raises(ValueError, match="none of the model's"):
        TrainStep(network(), Adan(network().parameters()), loss_scale=FixedScale(1))
    with pytest.raises(ValueError, match="Run the model once"):
        TrainStep(lazy := nn.LazyLinear(1), Adan(lazy.parameters()))


def test_an_eps_that_float16_cannot_hold_is_warned_about():
    with pytest.warns(UserWarning, match="zero in float16"):
        one_weight(dtype=torch.float16, make=torch.optim.AdamW)
