import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from surestep import AdaptiveScale, DynamicScale, FixedScale
from tests.support.steps import column, one_weight


def feed(scale, events):
    """Events: "." is a clean step, "x" an overflow, "s" another skip."""
    for event in events:
        scale.update(torch.tensor(event == "x"), torch.tensor(event != "."))
    return scale


@given(st.text(".xs", max_size=60), st.integers(1, 4), st.integers(1, 3))
def test_dynamic_scale_follows_its_rules(events, window, hysteresis):
    expected, run = 9.0, ""
    for event in events.replace("s", ""):
        run = run + event if run.startswith(event) else event
        if run in ("." * window, "x" * hysteresis):
            expected, run = min(50, expected * 3) if event == "." else max(2, expected / 3), ""
    assert feed(DynamicScale(9, 3, window, hysteresis, 2, 50), events).value == expected


def test_the_adaptive_window_climbs_drops_and_returns():
    scale = feed(AdaptiveScale(), "xxx")
    assert (scale.window, scale.value) == (20, 2**13)
    for window in (20, 30, 40, 50, 100, 200, 500, 1000):
        assert feed(scale, "." * (3 * window - 1)).window == window
        feed(scale, ".")
    assert (scale.window, scale.value) == (1000, 2**24)
    assert feed(scale, "xx" + "." * 1000 + "x.x").window == 1000
    assert [feed(scale, event).window for event in ".x..."] == [1000, 1, 1, 1, 20]


@pytest.mark.parametrize("scale", [8, 8.0, torch.tensor(8), torch.tensor([8.0]), FixedScale(8)])
def test_a_fixed_scale_never_moves_but_skips(device, scale):
    weight, step = one_weight(loss_scale=scale)
    reports = [step(column(x)) for x in (math.nan, 1)]
    assert [(report.loss_scale, report.skipped) for report in reports] == [(8, True), (8, False)]
    assert weight.item() == pytest.approx(0.9)


def test_a_scale_rescues_float16_gradients():
    norms = [
        one_weight(lambda m, x: m(x).float().mean() * 1e-9, precision="fp16", loss_scale=s)[1](column(1)).grad_norm
        for s in (1, None)
    ]
    assert norms == [0, pytest.approx(1e-9, rel=1e-3)]


def test_bad_scales():
    for scale in ("dynamic", [1.0], True, DynamicScale, torch.amp.GradScaler("cpu"), torch.tensor(True)):
        with pytest.raises(TypeError, match="loss scale"):
            one_weight(loss_scale=scale)
    for scale in (0, -1, math.inf, math.nan, torch.ones(2), torch.ones(1, 1), torch.zeros(())):
        with pytest.raises(ValueError, match="loss scale"):
            one_weight(loss_scale=scale)
    for options in ({"initial": 0.5}, {"factor": 1}, {"window": 0}, {"hysteresis": 0}, {"minimum": 0}, {"maximum": 2}):
        with pytest.raises(ValueError, match=next(iter(options))):
            AdaptiveScale(**options)


def test_a_scale_works_alone():
    scale, resumed = DynamicScale(8, window=2), DynamicScale(window=2)
    for overflow in (True, torch.zeros(1)):
        scale.update(overflow)
    resumed.load_state_dict(scale.state_dict())
    resumed.update(False)
    assert (repr(scale), resumed.value) == ("DynamicScale(value=4.0)", 8)
    with pytest.raises(ValueError, match="for a DynamicScale"):
        FixedScale(1).load_state_dict(scale.state_dict())
