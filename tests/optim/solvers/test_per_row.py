"""A `PerRow` gives what the plain tensor gives, a few rows at a time."""

import copy
import math
import warnings

import pytest
import torch
from torch import nn

from surestep import LevenbergMarquardt, PerRow
from surestep.optim.solvers.least_squares import linear, residuals
from tests.support.closures import variable

pytestmark = pytest.mark.filterwarnings("error")


class Field(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, width), nn.Tanh(), nn.Linear(width, 1)).double()
        self.log_speed = nn.Parameter(torch.tensor(0.5).double())

    def bend(self, x):
        (slope,) = torch.autograd.grad(self.net(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x, create_graph=True)[0]


def switching_on(field, x):
    return lambda x: field.bend(x.requires_grad_()) + field.log_speed.exp() * x.sin(), x


def already_on(field, x):
    return lambda x: field.bend(x) + x.sin(), x.clone().requires_grad_()


def several_outputs(field, x):
    return lambda x, y: {"fit": field.net(x) - y, "wave": torch.polar(y.abs(), field.net(x)).squeeze() - 1}, x, x.sin()


def with_a_derived_coefficient(field, x):
    speed = field.log_speed.exp()
    return lambda x: field.net(x) * speed - x.sin(), x


def with_indices(field, x):
    return lambda x, index: field.net(x)[:, 0] * field.net[0].bias[index] - 1, x, torch.arange(len(x)) % 3


def with_a_mask(field, x):
    def function(x):
        out = field.net(x).clone()
        out[x > 0] = out[x > 0] * 2
        return out - x

    return function, x


def of_computed_rows(field, x):
    return lambda features, x: field.net[2](features) - x.sin(), field.net[:2](x), x


def run(field, closure):
    optimizer = LevenbergMarquardt(field.parameters(), max_iter=2)
    for _ in range(2):
        optimizer.step(lambda: closure(field))
    return nn.utils.parameters_to_vector(field.parameters())


def assert_as_plain(make, width, rows):
    field, x = Field(width), torch.randn(rows, 1).double()

    def plain(field):
        function, *tensors = make(field, x.clone())
        return function(*tensors)

    expected = run(copy.deepcopy(field), plain)
    torch.testing.assert_close(run(field, lambda field: PerRow(*make(field, x))), expected, rtol=1e-6, atol=1e-6)
    assert not x.requires_grad


@pytest.mark.parametrize("make", [switching_on, already_on, several_outputs, with_a_derived_coefficient, with_indices])
@pytest.mark.parametrize(("width", "rows"), [(3, 50), (20, 100)])
def test_matches_the_plain_tensor(make, width, rows):
    assert_as_plain(make, width, rows)


@pytest.mark.parametrize("make", [with_a_mask, of_computed_rows])
def test_what_cannot_be_recorded_is_slow_but_exact(make):
    with pytest.warns(UserWarning, match="exact but slow"):
        assert_as_plain(make, 8, 60)


@pytest.mark.parametrize(("width", "rows"), [(20, 1200), (90, 1200), (90, 100), (20, 3), (20, 1)])
def test_chunks_that_are_not_kept(monkeypatch, width, rows):
    warnings.filterwarnings("ignore", ".*single numbers")  # As a mark, it would lose to the module's.
    field, x = Field(width), torch.randn(rows, 1).double()
    expected = run(copy.deepcopy(field), lambda field: field.net(x) - x.sin())
    monkeypatch.setattr(linear, "_KEPT_ELEMENTS", 0)
    monkeypatch.setattr(residuals, "_CHUNK_ELEMENTS", 0)
    monkeypatch.setattr(residuals, "_FORWARD_ROWS", 500)
    found = run(field, lambda field: [PerRow(lambda x: field.net(x) - x.sin(), x), PerRow(field.net, x[:0])])
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


def test_work_is_linear_in_the_rows():
    def work(rows):
        field, x = Field(20), torch.randn(rows, 1).double()
        with torch.profiler.profile(with_flops=True, acc_events=True) as profile:
            LevenbergMarquardt(field.parameters(), max_iter=0).step(lambda: PerRow(*switching_on(field, x)))
        return sum(event.flops for event in profile.events())

    assert 4 < work(8000) / work(1000) <= 8


@pytest.mark.parametrize("size", [2, 40])
@pytest.mark.parametrize(
    "couple",
    [
        lambda r: r - r.mean(),
        lambda r: r / r.max(),
        lambda r: r / math.sqrt(len(r)),
        lambda r: r.cumsum(0),
        lambda r: r.sort().values,
        lambda r: r + 1e-5 * r.roll(1),
        lambda r: torch.cat([2 * r[:1], r[1:]]),
        lambda r: r[:, None] - r,
        lambda r: nn.functional.dropout(r),
    ],
)
@pytest.mark.parametrize("rows", [5, 700])
def test_coupled_rows_are_an_error(couple, size, rows):
    p, x = variable(torch.rand(size)), torch.rand(rows, size).double()
    before = p.clone()
    with pytest.raises(ValueError, match="coupled"):
        LevenbergMarquardt([p]).step(lambda: PerRow(lambda x: couple(x @ p) - 1, x))
    assert torch.equal(p, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rounding_in_a_perfect_fit_is_not_coupling(dtype):
    x, p = torch.randn(333, 70, dtype=dtype), variable([0] * 70, dtype)
    optimizer = LevenbergMarquardt([p], max_iter=30)
    optimizer.step(lambda: PerRow(lambda x, y: x @ p - y, x, x.sum(1)))
    torch.testing.assert_close(p.data, torch.ones_like(p))


def test_a_network_and_a_coefficient_outside_it():
    """u'' = -k·u, with data from k = 4, and k in units of 1e-9."""
    field, k, x = Field(10), variable(1e9), torch.linspace(0, 2, 60).double()[:, None]
    optimizer = LevenbergMarquardt(
        [{"params": field.net.parameters()}, {"params": [k], "bounds": (0, None)}], max_iter=150
    )

    def equation(x):
        return field.bend(x.requires_grad_()) + 1e-9 * k * field.net(x)

    optimizer.step(lambda: [PerRow(equation, x), field.net(x[::6]) - (2 * x[::6]).sin()])
    assert k.item() == pytest.approx(4e9, rel=1e-5)


def test_a_captured_value_that_changes_a_few_rows_is_noticed():
    def fitted(as_residuals):
        torch.manual_seed(0)
        field, x = Field(20), torch.linspace(0, 1, 400).double()[:, None]
        optimizer = LevenbergMarquardt(field.parameters(), max_iter=1)
        for weight in (1.0, 50.0):

            def function(x, weight=weight):
                return (field.net(x) - x.sin()) * torch.where((x - 0.51).abs() < 0.002, weight, 1.0)

            optimizer.step(lambda: as_residuals(function, x))
        return nn.utils.parameters_to_vector(field.parameters())

    torch.testing.assert_close(fitted(PerRow), fitted(lambda function, x: function(x)), rtol=1e-6, atol=1e-6)


def test_a_captured_tensor_with_rows_is_told():
    p, x = variable([1]), torch.rand(50).double()
    with pytest.raises(ValueError, match="Pass it every tensor that has rows"):
        LevenbergMarquardt([p]).step(lambda: PerRow(lambda rows: p * rows - x, x))
