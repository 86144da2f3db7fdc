"""A finite gradient must not leave an infinity in an optimizer's state."""

import functools

import pytest
import torch
from torch import nn

from surestep import AdamW, TrainStep
from tests.support.steps import lasting_state
from tests.support.tensors import assert_identical


def step_on(kind, dtype=torch.float32, **options):
    model = nn.Linear(2, 1, dtype=dtype)
    return TrainStep(model, kind(model.parameters(), lr=1e-30), lambda model, x: model(x).mean(), **options)


def batch(size, dtype=torch.float32):
    return torch.tensor([[1, 1], [size, 1], [1, 1]], dtype=dtype)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e25), (torch.float64, 1e160)])
@pytest.mark.parametrize(
    "kind", [torch.optim.Adam, functools.partial(torch.optim.AdamW, fused=True), torch.optim.RMSprop]
)
def test_a_square_that_would_overflow_skips_the_step(kind, dtype, size, device):
    step = step_on(kind, dtype)
    step(batch(1, dtype))
    step.check()
    before = lasting_state(step)
    with pytest.warns(UserWarning, match="Step 2 was skipped as a spike.*max_grad_norm"):
        report = step(batch(size, dtype))
        step.check()
    assert report.cause == "spike"
    assert_identical(lasting_state(step), before)
    assert step.explain().rows == (1,)


def test_float16_state_overflows_much_sooner():
    step = step_on(functools.partial(torch.optim.Adam, eps=1e-3), torch.float16)
    with pytest.warns(UserWarning, match="skipped as a spike"):
        assert step(batch(3e4, torch.float16)).skipped


@pytest.mark.parametrize(
    ("kind", "dtype", "limit"),
    [
        (torch.optim.SGD, torch.float32, None),
        (AdamW, torch.float32, None),
        (torch.optim.Adam, torch.float32, 1.0),
        (torch.optim.Adam, torch.float64, None),
    ],
)
def test_it_is_taken_where_it_does_no_harm(kind, dtype, limit):
    step = step_on(kind, dtype, max_grad_norm=limit)
    assert not step(batch(1e25, dtype)).skipped
