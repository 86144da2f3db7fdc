"""The few cases that run on Inductor itself, since each takes seconds to compile."""

import types

import pytest
import torch
from torch import nn

from surestep import Loss, TrainStep
from tests.support.compiling import advection, assert_as_eager, burgers, mlp, points, sgd, whole_graphs
from tests.support.findings import told
from tests.support.steps import lasting_state
from tests.support.tensors import assert_identical

pytestmark = [whole_graphs, pytest.mark.xdist_group("inductor")]


def test_second_derivatives_with_dropout_and_buffers():
    def terms(model, x, y):
        linear, tanh, dropout, _, head = model  # BatchNorm has no third derivative.
        pde = burgers(lambda x: head(dropout(tanh(linear(x)))), x, y) + advection(model, x, y)
        return {"pde": Loss(mean=pde), "size": Loss(sum=model(x).square().sum(), count=len(x))}

    assert_as_eager(mlp(nn.Dropout(0.2), nn.BatchNorm1d(5)), terms, points(16, 16, 16), tolerance=1e-4)


def test_a_float_that_is_built_in_does_not_come_back_from_the_cache():
    """It moves too little at first for the check against eager execution to notice."""
    state, limits = types.SimpleNamespace(), [0.1, 0.10001, 0.10002, 0.10003, 2.0]
    assert_as_eager(
        mlp(),
        lambda model, x, _: state.limit * model(x.clamp(max=state.limit)).square().mean(),
        points(*[4] * len(limits)),
        between=lambda _, step: setattr(state, "limit", limits[step]),
        stops="keeps changing",
        may_stop=True,  # The newest torch takes the float as an input.
    )


def test_a_bad_index_raises_as_in_eager_execution():
    """Inductor alone would abort the process in a threaded kernel, and wrap a negative label."""

    def loss_fn(model, tokens, picked, labels):
        return nn.functional.cross_entropy(model(tokens)[picked], labels)

    model = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 50))
    step, batch = TrainStep(model, sgd(model.parameters()), loss_fn, compile=True), torch.randint(50, (3, 4096))
    batch[1, 0], batch[2, 1] = -4096, -100  # Both are allowed.
    with told() as found:
        for _ in range(2):
            step(*batch.clone())
        state = lasting_state(step)
        for row, value in [(0, 50), (0, -1), (1, 4096), (1, -4097), (2, 50), (2, -3)]:
            bad = batch.clone()
            bad[row, 3000] = value
            with pytest.raises(IndexError):
                step(*bad)
        assert_identical(lasting_state(step), state)
        assert not step(*batch.clone()).skipped
    assert found == []
