"""Compiling never costs a run, and takes no guarantee away."""

import gc
import math
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import surestep
from surestep import TrainStep
from tests.support.compiling import advection, assert_as_eager, branches, burgers, mlp, points, sgd, train, whole_graphs
from tests.support.findings import told
from tests.support.launch import environment
from tests.support.steps import lasting_state, mse
from tests.support.tensors import assert_identical

pytestmark = [whole_graphs, pytest.mark.usefixtures("graphs")]


@torch.compiler.disable
def outside(x):
    return x * 2


def draws_from_numpy(model, x, y):
    return mse(model, x, y) * np.random.rand()


def test_a_branch_on_data_is_told_with_its_line():
    line = branches.__code__.co_firstlineno + 2
    assert_as_eager(mlp(nn.Dropout(0.5)), branches, points(4, 4, 4), stops=f"compiling.py, line {line}")


@pytest.mark.parametrize("loss_fn", [lambda m, x, y: mse(m, outside(x), y), draws_from_numpy])
def test_an_untraceable_operation(loss_fn):
    options = {"between": lambda _, step: np.random.seed(step), "checks": "raise"}
    assert_as_eager(mlp(), loss_fn, points(4, 4, 4), stops="test_guarantees.py", **options)


def test_a_stop_is_an_error_where_that_was_asked_for():
    model = mlp()
    step = TrainStep(model, sgd(model.parameters()), branches, checks={"compile": "raise"}, compile=True)
    with pytest.raises(surestep.TrainingWarning, match="Compiling stopped"):
        step(*points(4)[0])


def wrong_value(model, x, y):
    return mse(model, x, y) + 0.01 * torch.compiler.is_compiling()


def wrong_gradient(model, x, y):
    extra = model[0].bias.sum() * 0.01 * torch.compiler.is_compiling()
    return mse(model, x, y) + extra - extra.detach()


def wrong_buffer(model, x, y):
    model[2].running_mean.add_(float(torch.compiler.is_compiling()))
    return mse(model, x, y)


@pytest.mark.parametrize("loss_fn", [wrong_value, wrong_gradient, wrong_buffer])
def test_a_wrong_graph_is_never_used(loss_fn):
    batches = points(6, 6, 6, 6)
    batches[0][0][0] = math.nan  # It shows nothing, so the check waits.
    assert_as_eager(mlp(nn.BatchNorm1d(5)), loss_fn, batches, tolerance=0, stops="differ from eager")


def test_a_converged_fit_passes_the_check():
    (x, _), model = points(50)[0], mlp()
    batches = [(x, model(x).detach() + 1e-7)] * 2
    compiled = lambda m, x, y: mse(m, x * 3 / 3 if torch.compiler.is_compiling() else x, y)  # noqa: E731
    assert train(model, compiled, batches, compile=True)[-1] == []


@pytest.mark.parametrize("before", [0, 2])
def test_a_bad_batch_raises_as_ever_and_stops_nothing(before, graphs):
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 3))
    loss_fn = lambda m, x, y: nn.functional.cross_entropy(m(x), y)  # noqa: E731
    step, x = TrainStep(model, sgd(model.parameters()), loss_fn, compile=True), torch.randn(4, 2)
    with told() as found:
        for _ in range(before):
            step(x, torch.tensor([0, 1, 2, 0]))
        state = lasting_state(step)
        with pytest.raises(IndexError):
            step(x, torch.tensor([0, 1, 2, 7]))
        with pytest.raises(ValueError, match="batch_size"):
            step(x, torch.tensor([0, 1, 2]))
        assert_identical(lasting_state(step), state)
        for _ in range(2):
            step(x, torch.tensor([0, 1, 2, 0]))
    assert (found, len(graphs)) == ([], 1)


def step_of(compile, **options):
    model = mlp(nn.BatchNorm1d(5), nn.Dropout(0.2))
    return model, TrainStep(model, surestep.AdamW(model.parameters(), 0.01), advection, compile=compile, **options)


@pytest.mark.parametrize("first", [False, True])
def test_a_checkpoint_resumes_in_a_compiled_run(first, tmp_path):
    (_, step), batches = step_of(first), points(*[6] * 4)
    for batch in batches[:2]:
        step(*batch)
    step.save(tmp_path / "saved")
    for batch in batches[2:]:
        step(*batch)
    _, resumed = step_of(True)
    resumed.load(tmp_path / "saved")
    for batch in points(*[6] * 4)[2:]:
        resumed(*batch)
    tolerance = 0 if first else 1e-4
    torch.testing.assert_close(*(lasting_state(s)["model"] for s in (resumed, step)), rtol=tolerance, atol=tolerance)


def test_a_skip_leaves_no_trace_and_is_explained(device):
    (_, step), (first, second) = step_of(True), points(6, 6)
    step(*first)
    state = lasting_state(step)
    assert step(second[0], second[1] * 1e30).skipped
    assert_identical(lasting_state(step), state)
    assert "pow" in str(step.explain()).lower()
    assert step.evaluate([first], grad=True)["loss"] > 0


def test_rollback():
    def damage(model, step):
        if step == 30:
            model[0].weight.data[0, 0] = math.nan

    reports = assert_as_eager(mlp(), mse, points(*[8] * 36), between=damage, rollback=True)
    assert not reports[-1]["skipped"]


def test_it_says_once_that_it_compiles_and_leaves_settings_alone(capsys):
    configs = torch._dynamo.config, torch._functorch.config, torch._inductor.config
    before = [config.get_config_copy() for config in configs]
    train(mlp(), burgers, points(4, 4, 4), compile=True)
    assert capsys.readouterr().err.count("surestep: compiling") == 1
    assert [config.get_config_copy() for config in configs] == before


def test_the_users_stance_is_heeded(graphs):
    with torch.compiler.set_stance("force_eager"):
        assert_as_eager(mlp(), mse, points(4, 4), tolerance=0)
    assert graphs == []


def test_the_model_goes_with_the_step(graphs):
    model, step = step_of(True)
    for batch in points(6, 6):
        step(*batch)
    weight = weakref.ref(model[0].weight)
    del model, step, graphs[:]
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize(
    ("value", "message"), [("max-autotune", "True, False or"), (1, "True"), ("cuda-graph", "CUDA")]
)
def test_other_values_are_refused(value, message):
    with pytest.raises(ValueError, match=message):
        step_of(value)


def test_without_a_cpp_compiler(tmp_path):
    code = "from tests.support.compiling import *; assert_as_eager(mlp(), burgers, points(4, 4), stops='C++ compiler')"
    variables = environment(CXX=str(tmp_path / "none"), TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
    run = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
