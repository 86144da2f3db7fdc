"""What `derivatives` takes, what it gives back, and what it refuses."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from surestep import derivatives
from tests.support.derivatives import Cube, by_nested_autograd, mlp

X = torch.linspace(-1, 1, 10, dtype=torch.float64).view(5, 2)


def cubes(x):
    return (x**3).sum(1)


class Once(Cube):
    backward = staticmethod(torch.autograd.function.once_differentiable(Cube.backward))


def slope_of_a_norm(x):
    return torch.autograd.grad(torch.layer_norm(x, [2])[:, 0].sum(), x, create_graph=True)[0]


@pytest.mark.parametrize(
    ("function", "x", "orders", "error", "message"),
    [
        (X, cubes, [()], TypeError, "function first"),
        (cubes, X.numpy(), [()], TypeError, "not ndarray"),
        (cubes, X.long(), [()], TypeError, "not torch.int64"),
        (cubes, X[:, 0], [()], ValueError, r"Use x\[:, None\]"),
        (cubes, X, [], TypeError, "at least one order"),
        (cubes, X, [0], TypeError, r"such as \(0,\)"),
        (cubes, X, [(0.0,)], TypeError, "column numbers"),
        (cubes, X, [(True,)], TypeError, "column numbers"),
        (cubes, X, ["hessian"], ValueError, "only order with a name"),
        (cubes, X, [(0,) * 5], ValueError, "fourth order"),
        (cubes, X, [(2,)], ValueError, "columns are 0 to 1"),
        (cubes, X, [(-3,)], ValueError, "columns are 0 to 1"),
        (lambda x: (x, x), X, [()], TypeError, "not tuple"),
        (lambda x: x > 0, X, [()], TypeError, "not torch.bool"),
        (torch.sum, X, [(0,)], ValueError, "a row for each"),
        (lambda x: cubes(x.detach()), X, [(0,)], ValueError, "does not connect it to x"),
        (lambda x: x - x.mean(0), X, [(0,)], ValueError, "mixes the rows"),
        (lambda x: x - x.min(0).values, X, [(0,)], ValueError, "mixes the rows"),
        (lambda x: x / x.max(), X, [(0,)], ValueError, "mixes the rows"),
        (lambda x: x.flip(0), X, [(0,)], ValueError, "mixes the rows"),
        (lambda x: torch.cat([x[:1], x[1:].roll(1, 0)]), X, [(0,)], ValueError, "mixes the rows"),
        (lambda x: x.softmax(0), X, [(0,)], ValueError, "mixes the rows"),
        (nn.BatchNorm1d(2).double(), X, [(0,)], ValueError, "mixes the rows"),
        (lambda x: nn.InstanceNorm1d(1)(x[:, None]), X, [(0, 0)], ValueError, "InstanceNorm"),
        (Once.apply, X, [(0,)], ValueError, "OnceBackward cannot be differentiated"),
        (slope_of_a_norm, X, [(0,)], ValueError, "third derivative of LayerNorm"),
    ],
)
def test_what_is_refused(function, x, orders, error, message):
    for _ in range(2):
        with pytest.raises(error, match=message):
            derivatives(function, x, *orders)


def test_a_harmless_twin_does_not_hide_mixed_rows():
    derivatives(lambda x: x - x.mean(1, keepdim=True), X, (0,))
    with pytest.raises(ValueError, match="mixes the rows"):
        derivatives(lambda x: x - x.mean(0, keepdim=True), X, (0,))
    derivatives(lambda x: x[:, [1, 0]], X, (0,))
    with pytest.raises(ValueError, match="mixes the rows"):
        derivatives(lambda x: x[[1, 2, 3, 4, 0]], X, (0,))
    norm = nn.BatchNorm1d(2).double()
    (slope,) = derivatives(norm.eval(), X, (0,))
    torch.testing.assert_close(slope[0].tolist(), [(1 + norm.eps) ** -0.5, 0.0])
    with pytest.raises(ValueError, match="mixes the rows"):
        derivatives(norm.train(), X, (0,))


def test_a_gate_that_starts_at_zero_does_not_hide_mixed_rows():
    gate = torch.zeros(())

    def gated(x):
        return x + gate * x.cumsum(0)

    derivatives(gated, X, (0,))
    gate += 0.1
    with pytest.raises(ValueError, match="mixes the rows"):
        derivatives(gated, X, (0,))


def test_a_first_derivative_that_is_only_read_needs_no_second():
    with torch.no_grad():
        torch.testing.assert_close(derivatives(Once.apply, X, (0,))[0][:, 0], 3 * X[:, 0] ** 2)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_does_not_hide_a_layer_norm():
    plain = mlp(2, 4, 1)
    scripted = torch.jit.script(plain)
    with_norm = torch.jit.script(nn.Sequential(nn.LayerNorm(2), nn.Tanh()).double())
    for _ in range(3):  # Later calls run as one node.
        for model in (scripted, with_norm):
            model(X.clone().requires_grad_())
    torch.testing.assert_close(list(derivatives(scripted, X, (0, 0))), by_nested_autograd(plain, X, (0, 0)))
    with pytest.raises(ValueError, match="TorchScript"):
        derivatives(with_norm, X, (0, 0))


def test_columns_may_be_negative_or_numpy_and_orders_may_repeat(method):
    found = derivatives(cubes, X, (-1,), [np.int64(1)], (1,))
    torch.testing.assert_close(found, (3 * X[:, 1] ** 2,) * 3)


@pytest.mark.parametrize("rows", [0, 1])
def test_one_row_or_none(rows, method):
    model = mlp(2, 4, 1)
    found = derivatives(lambda x: model(x).squeeze(), X[:rows], (0,), "laplacian")
    expected = [each[:rows].squeeze() for each in by_nested_autograd(model, X, (0,), "laplacian")]
    torch.testing.assert_close(found, tuple(expected))


def test_derivatives_that_vanish_are_zeros_with_a_backward_pass(method):
    linear = nn.Linear(2, 3).double()
    for function in (linear, lambda x: linear.bias.expand(len(x), 3)):
        found = derivatives(function, X, (0, 1), "laplacian")
        torch.testing.assert_close(found, (torch.zeros(5, 3, dtype=torch.float64),) * 2)
        sum(found).sum().backward()
    assert not linear.bias.grad.any()


def test_results_can_be_written_to(method):
    (slope,) = derivatives(lambda x: x, X, (1,))
    slope[0] += 1
    assert slope.tolist() == [[1, 2]] + [[0, 1]] * 4


def test_x_is_left_alone_and_gets_its_gradient_if_it_asks(method):
    x = X.clone()
    derivatives(cubes, x, (0,))
    assert not x.requires_grad
    x.requires_grad_()
    # Only the argument is differentiated by, and not the captured x.
    (slope,) = derivatives(lambda points: cubes(points.mul_(2)) * x[:, 0], x, (0,))
    torch.testing.assert_close(slope, 24 * X[:, 0] ** 3)
    torch.testing.assert_close(torch.autograd.grad(slope.sum(), x)[0][:, 0], 72 * X[:, 0] ** 2)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode, method):
    model = mlp(2, 4, 1)
    expected = by_nested_autograd(model, X, (), (0, 0))
    with mode():
        found = derivatives(model, X.clone(), (), (0, 0))
    assert not any(each.requires_grad for each in found)
    torch.testing.assert_close(list(found), expected)


def test_a_model_of_another_precision(method):
    model = mlp(2, 8, 1)
    (expected,) = by_nested_autograd(model, X, "laplacian")
    model.float()
    (narrow,) = derivatives(lambda x: model(x.float()), X, "laplacian")
    torch.testing.assert_close(narrow, expected.float())
    with torch.autocast("cpu", torch.bfloat16):
        (half,) = derivatives(model, X.float(), "laplacian")
    torch.testing.assert_close(half, expected.bfloat16(), rtol=0, atol=0.03 * expected.abs().max().item())


def test_the_graph_is_freed_without_the_garbage_collector(method):
    model = nn.Sequential(nn.Linear(2, 4), nn.LayerNorm(4), nn.SiLU(), nn.Linear(4, 1)).double()
    inputs = []
    model.register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0])))
    gc.disable()
    try:
        derivatives(lambda x: model(x)[:, 0], X, (0, 0), "laplacian")
        assert inputs[0]() is None
    finally:
        gc.enable()
