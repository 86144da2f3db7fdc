"""Kinds of parameters, groups and options."""

import inspect
import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from surestep import LBFGS
from tests.support.closures import minimize, rosenbrock, variable


def test_takes_torchs_arguments_in_torchs_order():
    theirs, ours = (inspect.signature(kind).parameters for kind in (torch.optim.LBFGS, LBFGS))
    positional = [name for name, parameter in theirs.items() if parameter.kind != parameter.KEYWORD_ONLY]
    assert list(ours)[: len(positional)] == positional
    assert theirs.keys() <= ours.keys()


def test_maximize_mirrors_minimizing_the_negative():
    def run(sign):
        x = variable([-1.2, 1.0])
        optimizer = LBFGS([x], maximize=sign < 0, bounds=(None, 0.5))

        def closure():
            optimizer.zero_grad()
            (loss := sign * rosenbrock(x)).backward()
            return loss

        first = optimizer.step(closure)
        return x.tolist(), sign * first.item(), sign * optimizer.result.loss, (sign * x.grad).tolist()

    assert run(-1) == run(1)


@pytest.mark.parametrize("lrs", [(1, 1), (1, 0.3), (0.01, 1)])
def test_groups(solver, lrs):
    a, b = variable([-1.2]), variable([1.0])
    groups = [{"params": [p], "lr": lr} for p, lr in zip((a, b), lrs, strict=True)]
    minimize(solver(groups, max_iter=200), lambda: rosenbrock(torch.cat([a, b])))
    assert (a.item(), b.item()) == pytest.approx((1, 1))


def test_the_first_move_is_in_proportion_to_each_groups_lr(solver):
    a, b, c = (variable([5.0]) for _ in range(3))
    groups = [{"params": [a]}, {"params": [b], "lr": 0.1}, {"params": [c], "lr": 0}]
    closure = minimize(solver(groups), lambda: (a**2 + b**2 + c**2).sum())
    move = closure.points[1] - closure.points[0]
    assert (move / move[0]).tolist() == pytest.approx([1, 0.1, 0])
    assert c.item() == 5


def test_a_group_added_later(solver):
    a, b = variable([-1.2]), variable([4.0])
    optimizer = solver([a], max_iter=100)
    minimize(optimizer, lambda: rosenbrock(torch.cat([a, b])))
    optimizer.add_param_group({"params": [b]})
    minimize(optimizer, lambda: rosenbrock(torch.cat([a, b])))
    assert (a.item(), b.item()) == pytest.approx((1, 1))


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_complex_beside_real(solver, dtype):
    real, z, target = (
        variable([3.0], dtype.to_real()),
        variable([[0, 0], [0, 0]], dtype),
        torch.randn(2, 2, dtype=dtype),
    )
    minimize(solver([real, z]), lambda: (z.conj() - target).abs().square().sum() + (real**2).sum())
    torch.testing.assert_close(z, target.conj())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("loss_dtype", [None, torch.float32])
def test_16_bit_weights(solver, dtype, loss_dtype):
    x, target, curvature = variable([0] * 50, dtype), torch.randn(50).to(dtype), torch.linspace(1, 30, 50).to(dtype)
    optimizer = solver([x], max_iter=100)

    def loss():
        return (curvature * (x - target).to(loss_dtype) ** 2).sum()

    minimize(optimizer, loss)
    torch.testing.assert_close(x, target, rtol=0, atol=2 * torch.finfo(dtype).eps)
    assert optimizer.result.loss == loss().item()


def test_mixed_dtypes(solver):
    parameters = [variable([3.0], dtype) for dtype in (torch.bfloat16, torch.float32, torch.float64)]
    minimize(
        solver(parameters, max_iter=100), lambda: sum(n * (p.double() - 1) ** 2 for n, p in enumerate(parameters, 1))
    )
    assert [p.item() for p in parameters] == pytest.approx([1, 1, 1], abs=1e-6)


def test_layouts(solver):
    def run(arrange):
        torch.manual_seed(0)
        shapes = [(2, 3, 2, 2), (3, 4), (5,), (), (0, 2)]
        parameters = [arrange(torch.randn(shape)).requires_grad_() for shape in shapes]
        before = [(p.stride(), p.data_ptr()) for p in parameters]
        targets = [torch.randn(shape) for shape in shapes]
        minimize(
            solver(parameters), lambda: sum((p - t).cosh().sum() for p, t in zip(parameters, targets, strict=True))
        )
        assert [(p.stride(), p.data_ptr()) for p in parameters] == before
        torch.testing.assert_close(parameters, targets, rtol=0, atol=1e-3)

    def scrambled(tensor):
        if tensor.dim() == 4:
            return tensor.contiguous(memory_format=torch.channels_last)
        return tensor.T.contiguous().T if tensor.dim() == 2 else torch.stack([tensor, tensor], -1)[..., 0]

    run(torch.clone)
    run(scrambled)


def test_sparse_gradients(solver):
    table, rows = nn.Embedding(5, 2, sparse=True), torch.tensor([1, 3, 1])
    expected = table.weight.detach().index_fill(0, rows, 2)
    minimize(solver(table.parameters()), lambda: (table(rows) - 2).square().sum())
    torch.testing.assert_close(table.weight, expected)


def test_a_parameter_listed_twice(solver):
    x = variable([-1.2, 1])
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = solver([x, x], max_iter=100)
    minimize(optimizer, lambda: rosenbrock(x))
    torch.testing.assert_close(x, torch.ones_like(x))


def test_a_parameter_that_leaves_the_loss_stays_put(solver):
    a, b = variable([-1.2, 1]), variable([2.0, 3.0])
    optimizer = solver([b, a], max_iter=5)
    minimize(optimizer, lambda: rosenbrock(torch.cat([a, b])))
    before = b.clone()
    minimize(optimizer, lambda: rosenbrock(a), steps=20)
    assert torch.equal(b, before)
    torch.testing.assert_close(a, torch.ones_like(a))


def test_requires_grad_toggled(solver):
    a, b = variable([0.2, 1]), variable([2.0, 3.0])
    optimizer = solver([a, b], max_iter=5)

    def closure():
        for parameter in (a, b):
            if parameter.requires_grad:  # The frozen one keeps a stale gradient.
                parameter.grad = None
        loss = rosenbrock(torch.cat([a, b]))
        loss.backward()
        return loss

    for frozen in (a, b, a):
        optimizer.step(closure)
        before = frozen.requires_grad_(False).clone()
        assert optimizer.step(closure) > optimizer.result.loss
        assert torch.equal(frozen, before)
        frozen.requires_grad_(True)
    for _ in range(30):
        optimizer.step(closure)
    assert optimizer.result.loss < 1e-20


def test_gradients_set_by_hand(solver):
    x = torch.tensor([3.0, -4.0])

    def closure():
        x.grad = 2 * (x - 1)
        return (x - 1).square().sum()

    solver([x]).step(closure)
    torch.testing.assert_close(x, torch.ones(2))


def test_no_gradient_at_all(solver):
    x = variable([1.0])
    optimizer = solver([x])
    with pytest.warns(UserWarning, match=r"call backward\(\)"):
        assert optimizer.step(lambda: 3.0) == 3.0
    assert (x.item(), optimizer.result.loss, optimizer.result.iterations) == (1, 3, 0)
    assert optimizer.result.status == "stalled"


def test_going_on_in_float64(solver):
    model, x, y = nn.Linear(8, 1), torch.randn(30, 8), torch.randn(30, 1)
    optimizer = solver(model.parameters(), max_iter=200)
    minimize(optimizer, lambda: (model(x) - y).square().sum())
    assert (optimizer.result.status, "use float64" in optimizer.result.message) == ("converged", True)
    model.double()
    minimize(optimizer, lambda: (model(x.double()) - y).square().sum())
    assert (optimizer.result.status, model.weight.grad.abs().max() < 1e-10) == ("converged", True)


def test_dtensors_are_refused(solver):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import distribute_tensor
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        parameter = nn.Parameter(distribute_tensor(torch.ones(2), init_device_mesh("cpu", (1,))))
        with pytest.raises(ValueError, match=r"DTensor.*DistributedDataParallel"):
            solver([parameter])
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    "option",
    [
        {"lr": -1},
        {"lr": math.nan},
        {"lr": math.inf},
        {"lr": torch.ones(2)},
        {"max_iter": -1},
        {"max_iter": None},
        {"max_eval": -1},
        {"tolerance_grad": math.nan},
        {"tolerance_change": "small"},
        {"history_size": 0},
        {"line_search_fn": "armijo"},
    ],
    ids=str,
)
def test_bad_options(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        LBFGS([variable([1.0])], **option)


def test_groups_must_agree_on_shared_options(solver):
    optimizer = solver([variable([1.0])])
    with pytest.raises(ValueError, match="same max_iter"):
        optimizer.add_param_group({"params": [variable([1.0])], "max_iter": 3})
    assert len(optimizer.param_groups) == 1


def test_numpy_options_become_plain_numbers():
    group = LBFGS([variable([1.0])], max_iter=np.int64(40), tolerance_grad=np.finfo(float).eps).param_groups[0]
    assert [type(group[name]) for name in ("max_iter", "max_eval", "tolerance_grad")] == [int, int, float]


def test_lazy_parameters_take_shape_in_the_first_closure_call(solver):
    layer, x = nn.LazyLinear(1), torch.randn(20, 3)
    optimizer = solver(layer.parameters(), max_iter=100)

    def closure():
        optimizer.zero_grad()
        loss = (layer(x) - x.sum(1, keepdim=True)).square().mean()
        loss.backward()
        return loss

    optimizer.step(closure)
    torch.testing.assert_close(layer.weight, torch.ones(1, 3))


def test_counts_are_where_torch_keeps_them(solver):
    for make in (solver, torch.optim.LBFGS):
        x = variable([-1.2, 1])
        optimizer = make([x], max_iter=3, max_eval=25)
        closure = minimize(optimizer, lambda x=x: rosenbrock(x))
        state = optimizer.state[optimizer._params[0]]
        assert (state["n_iter"], state["func_evals"]) == (3, len(closure.losses))
