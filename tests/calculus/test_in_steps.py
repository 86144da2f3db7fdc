"""`derivatives` inside steps and solvers."""

import copy

import pytest
import torch
from torch import nn

from surestep import LevenbergMarquardt, Loss, PerRow, TrainStep, derivatives
from surestep.calculus.costs import is_forward_cheaper
from surestep.calculus.jets import LAPLACIAN
from tests.support.compiling import assert_as_eager, sgd, train, whole_graphs
from tests.support.cuda import host_waits
from tests.support.derivatives import Cube, by_nested_autograd, mlp
from tests.support.findings import told


def residual(model, x, differentiate=derivatives):
    def solution(x):
        return x[:, 1] * model(torch.cat([x[:, :1].sin(), x[:, 1:]], 1))[:, 0]

    u, u_t, laplacian = differentiate(solution, x, (), (1,), "laplacian")
    return u_t + u * u - 0.1 * laplacian - 1


def mean_square(model, x, differentiate=derivatives):
    return residual(model, x, differentiate).square().mean()


def stated(model, x, differentiate=derivatives):
    return Loss(sum=residual(model, x, differentiate).square().sum(), count=len(x))


def root(model, x, differentiate=derivatives):
    """No mean over the rows, so the step splits the model's calls."""
    return mean_square(model, x, differentiate).sqrt()


def batches(*rows):
    return [(torch.randn(count, 2, dtype=torch.float64),) for count in rows]


@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize("loss_fn", [mean_square, stated, root])
def test_a_step_trains_as_on_nested_autograd(loss_fn, micro_batches, method):
    model, data = mlp(2, 6, 6, 1), batches(11, 11, 8)
    _, expected, _, _ = train(model, lambda *args: loss_fn(*args, by_nested_autograd), data)
    _, found, _, warnings = train(model, loss_fn, data, micro_batches=micro_batches)
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-12)
    assert warnings == []


def test_a_mean_splits_with_one_call_for_each_micro_batch(method):
    model, calls = mlp(2, 6, 1), []
    step = TrainStep(model, sgd(model.parameters()), mean_square, micro_batches=3)
    step(*batches(12)[0])
    model.register_forward_hook(lambda _, __, output: calls.append(len(output)))
    step(*batches(12)[0])
    assert calls == [4, 4, 4]


def test_evaluate_needs_no_gradients():
    model, data = mlp(2, 6, 1), batches(7)
    step = TrainStep(model, sgd(model.parameters()), mean_square)
    assert step.evaluate(data)["loss"] == pytest.approx(mean_square(model, *data[0], by_nested_autograd).item())


@whole_graphs
def test_a_compiled_step_with_changing_sizes(graphs):
    assert_as_eager(mlp(2, 4, 1), mean_square, batches(6, 6, 9, 5), tolerance=1e-10)
    assert len(graphs) == 2


@whole_graphs
@pytest.mark.parametrize("layer", [nn.LayerNorm(4), nn.Softmax(1)], ids=["with a rule", "without"])
def test_a_compiled_step_in_micro_batches(layer, graphs):
    model = nn.Sequential(nn.Linear(2, 4), layer, nn.Linear(4, 1)).double()
    assert_as_eager(model, stated, batches(8, 8), tolerance=1e-10, micro_batches=2)
    assert len(graphs) == 1


@whole_graphs
def test_a_custom_function_is_not_compiled(graphs):
    def loss_fn(model, x):
        return derivatives(lambda x: Cube.apply(model(x)), x, (0, 0))[0].square().mean()

    assert_as_eager(mlp(2, 4, 1), loss_fn, batches(6, 6), stops="custom autograd.Function")


def test_under_plain_torch_compile_it_runs_eagerly():
    model, (x,) = mlp(2, 4, 1), batches(5)[0]

    def with_a_break(x):
        first = model(x)
        torch._dynamo.graph_break()
        return first + x[:, :1] ** 3

    def second(x):
        return 2 * derivatives(with_a_break, x, (0, 0))[0]

    torch.testing.assert_close(torch.compile(second, backend="aot_eager")(x), second(x))


def test_a_compiled_model_is_refused():
    model = torch.compile(lambda x: (2 * x).tanh() + x**3, backend="aot_eager")
    with pytest.raises(ValueError, match="CompiledFunctionBackward cannot be differentiated"):
        derivatives(model, batches(5)[0][0], (0, 0))


def test_per_row_gives_the_solver_the_same_steps(method):
    start, (x,) = mlp(2, 4, 1), batches(40)[0]
    ends = []
    for differentiate in (derivatives, by_nested_autograd):
        model = copy.deepcopy(start)

        def residuals(model, x, differentiate=differentiate):
            return PerRow(lambda rows: residual(model, rows, differentiate), x)

        with told() as warnings:
            TrainStep(model, LevenbergMarquardt(model.parameters(), max_iter=3), residuals)(x)
        assert warnings == []
        ends.append(model.state_dict())
    torch.testing.assert_close(*ends)
    assert mean_square(model, x) < 0.1 * mean_square(start, x)


def test_on_a_gpu_only_the_first_call_waits(gpu, method):
    model, (x,) = mlp(2, 4, 1, activation=nn.SiLU), batches(5)[0]
    torch.testing.assert_close(residual(model, x), residual(model, x, by_nested_autograd))
    with host_waits() as waits:
        mean_square(model, x).backward()
    assert not waits


@pytest.mark.parametrize(
    ("wanted", "columns", "outputs", "is_forward"),
    [
        (((0,), (1,)), 2, 1, False),
        (((0,), (1,)), 2, 3, True),
        (((0,), (0, 0), (1,)), 2, 1, False),
        ((LAPLACIAN,), 10, 1, True),
        (((0, 0, 0, 0),), 2, 1, True),
        (tuple((0, column) for column in range(10)), 10, 1, False),
    ],
)
def test_the_cheaper_way_is_chosen(wanted, columns, outputs, is_forward):
    assert is_forward_cheaper(wanted, columns, outputs, False) == is_forward
