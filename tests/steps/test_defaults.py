"""A plain loop that moves to surestep ends with the same weights."""

import functools

import pytest
import torch

from surestep import Guard, TrainStep
from tests.support.steps import batches, mse, network

OPTIMIZERS = {
    "SGD": functools.partial(torch.optim.SGD, lr=1e-3, momentum=0.9),
    "AdamW": functools.partial(torch.optim.AdamW, lr=1e-2),
}


@pytest.mark.parametrize("size", [0.01, 1, 1000])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("kind", [Guard, TrainStep])
def test_a_loop_that_never_clipped_keeps_its_weights(kind, name, size):
    data = [(x, y * size) for x, y in batches(6)]
    plain = network()
    optimizer = OPTIMIZERS[name](plain.parameters())
    for batch in data:
        optimizer.zero_grad()
        mse(plain, *batch).backward()
        optimizer.step()

    model = network()
    optimizer = OPTIMIZERS[name](model.parameters())
    step = Guard(model, optimizer) if kind is Guard else TrainStep(model, optimizer, mse)
    for batch in data:
        if kind is Guard:
            step.backward(mse(model, *batch))
            step.step()
        else:
            step(*batch)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
