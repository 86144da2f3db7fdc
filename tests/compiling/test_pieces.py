"""Plain `torch.compile` of the model, which is all that torch before 2.13 can do."""

import pytest
from torch import nn

from surestep._torch import compiler
from tests.support.compiling import advection, assert_as_eager, branches, mlp, points
from tests.support.steps import mse

pytestmark = pytest.mark.usefixtures("graphs")


@pytest.fixture(autouse=True)
def _without_whole_graphs(monkeypatch):
    monkeypatch.setattr(compiler, "traces_autograd", lambda: False)


def test_the_model_alone_is_compiled(graphs):
    assert_as_eager(mlp(nn.BatchNorm1d(5), nn.Dropout(0.2)), branches, points(8, 8, 8))
    assert len(graphs) == 1


def test_double_backward_runs_eagerly():
    assert_as_eager(mlp(nn.BatchNorm1d(5), nn.Dropout(0.2)), advection, points(8, 8), stops="differentiates")


def test_a_wrong_piece_is_never_used(monkeypatch):
    monkeypatch.setattr(compiler, "inductor", lambda graph, *_: lambda *args: [2 * out for out in graph(*args)])
    assert_as_eager(mlp(), mse, points(4, 4), tolerance=0, stops="differ from eager")
