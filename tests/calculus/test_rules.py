"""Each operation's derivatives, against closed forms and nested autograd."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from surestep import derivatives
from surestep.calculus import derivatives as module
from tests.support.derivatives import Cube, assert_agree, by_nested_autograd, mlp

ORDERS = [(), (1,), (0, 1), "laplacian", (0, 0, 1), (1, 0, 1, 0)]


def written_in_part(h, _):
    copy = h.clone()
    copy[:, 0] = h[:, 1] * h[:, 2]
    return copy


# Each takes a hidden state of 4 columns in (0, 1), and a weight of 4 × 4.
UNARY = "tanh sigmoid sin cos tan exp expm1 log log1p rsqrt reciprocal sinh cosh asin acos atan asinh erf erfc"
WITH_RULES = {name: lambda h, w, name=name: getattr(torch, name)(h) for name in UNARY.split()}
ACTIVATIONS = "gelu silu mish softplus elu selu celu logsigmoid relu relu6 leaky_relu hardtanh softsign"
WITH_RULES |= {name: lambda h, w, name=name: getattr(F, name)(4 * h - 2) for name in ACTIVATIONS.split()}
WITH_RULES |= {
    "gelu's approximation": lambda h, w: F.gelu(h, approximate="tanh"),
    "powers": lambda h, w: h**2 + (h + 1) ** 1.5 + 2**h + h ** w[0] + h**1 + h**0,
    "a root of a sum": lambda h, w: h / h.square().sum(1, keepdim=True).sqrt(),
    "sums": lambda h, w: torch.add(h, h[:, :1], alpha=3) - (1 - h.sin()) + torch.sub(w[0], -h, alpha=2),
    "products": lambda h, w: h * h.sin() * w[0] * 3 + h[:, :1] * h + h * h,
    "quotients": lambda h, w: h / w[0] + w[1] / h + h / (1 + h[:, :1]) + h / 3 + 2 / h,
    "in place": lambda h, w: F.silu(h.clone().mul_(h).add_(1).div_(h + 1), inplace=True).tanh_(),
    "kinks": lambda h, w: (h - 0.5).abs() + h.clamp(0.45, 0.55) + torch.maximum(h, w[0]) + h.clamp(min=1 - h),
    "choices": lambda h, w: torch.where(h > 0.5, h * h, h[:, :1]) + h.masked_fill(h < 0.5, 2),
    "prelu": lambda h, w: F.prelu(h - 0.5, w[0]),
    "detach": lambda h, w: h * h.detach().sin(),
    "joins": lambda h, w: torch.cat([h[:, 2:], torch.ones_like(h[:, :1]), h[:, :1] ** 2], -1),
    "stacks": lambda h, w: torch.stack([h.unbind(1)[3], h[:, 0], h.chunk(2, 1)[1][:, 0], h.sum(-1)], 1),
    "splits": lambda h, w: torch.cat(h.split([1, 3], 1)[::-1], 1) * h.mean(1, keepdim=True),
    "indices": lambda h, w: h[:, [3, 3, 0, 1]] + h.index_select(1, torch.tensor([1, 0, 0, 2])) + h.flip(1).roll(1, 1),
    "padding": lambda h, w: F.pad(h[:, :2], (1, 1), value=3) + h.cumsum(1) + h[:, :2].repeat(1, 2),
    "views": lambda h, w: h.view(-1, 2, 2).transpose(1, 2).reshape(-1, 4) + h[:, None].expand(-1, 3, -1).sum(1),
    "a new dimension by broadcasting": lambda h, w: (h * w[:, None]).sin().sum(0) + (h[:, 0] * w[:, :1]).T,
    "rows as columns": lambda h, w: (w @ h.T).tanh().T,
    "a broadcast before a matmul": lambda h, w: (h[:, :1] + w[0]) @ w + (w @ (h[:, 0] + w[:, :1])).T,
    "linear on three dimensions": lambda h, w: F.linear(h[:, :, None] * w, w, w[0]).tanh().mean(1),
    "addmm": lambda h, w: torch.addmm(h.sin(), h, w, beta=0.5, alpha=-2),
    "matrix times vector": lambda h, w: h * (h @ w[0])[:, None],
    "einsum": lambda h, w: torch.einsum("nij,nj->ni", h[:, :, None] * w, h.sin()),
    "convolution": lambda h, w: F.conv1d(h[:, None], w[None, :1, :3], padding=1)[:, 0],
    "rms_norm": lambda h, w: F.rms_norm(h, (4,), w[0]),
}
WITHOUT_RULES = {
    "softmax": lambda h, w: h.softmax(1),
    "norm": lambda h, w: h / h.norm(dim=1, keepdim=True),
    "a power that broadcasts": lambda h, w: h[:, :1] ** w[0],
    "a power of two variables": lambda h, w: h ** h.sin(),
    "a custom function": lambda h, w: Cube.apply(h),
    "a write to a slice": written_in_part,
    "checkpointing": lambda h, w: checkpoint(torch.sin, h, use_reentrant=False),
    "complex numbers": lambda h, w: torch.exp(1j * h).real,
    "a sparse matrix": lambda h, w: (w.detach().to_sparse() @ h.T).T,
    "a root of what is no sum": lambda h, w: h.sqrt() + h**1.5,
    "group_norm": lambda h, w: F.group_norm(h, 1),
}


@pytest.mark.parametrize("name", [*WITH_RULES, *WITHOUT_RULES])
def test_an_operation_agrees_with_nested_autograd(name, monkeypatch):
    monkeypatch.setattr(module, "is_forward_cheaper", lambda *_: True)
    monkeypatch.delattr(module.nested if name in WITH_RULES else module.forward, "differentiate")
    first, last = nn.Linear(2, 4).double(), nn.Linear(4, 1).double()
    weight = torch.rand(4, 4, dtype=torch.float64).add(0.2).requires_grad_()
    x = torch.randn(5, 2, dtype=torch.float64)

    def function(x):
        return last((WITH_RULES | WITHOUT_RULES)[name](first(x).sigmoid(), weight)).sin()

    weights = [*first.parameters(), *last.parameters(), weight]
    assert_agree(derivatives(function, x, *ORDERS), by_nested_autograd(function, x, *ORDERS), weights)


@given(st.lists(st.lists(st.integers(0, 2), max_size=4).map(tuple) | st.just("laplacian"), min_size=1, max_size=4))
def test_any_orders_of_a_plane_wave(orders):
    wave = torch.tensor([0.5, -2.0, 3.0], dtype=torch.float64)
    x = torch.linspace(-1, 1, 12, dtype=torch.float64).view(4, 3)
    for is_forward in (True, False):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(module, "is_forward_cheaper", lambda *_, answer=is_forward: answer)
            found = derivatives(lambda x: torch.sin(x @ wave), x, *orders)
        for order, result in zip(orders, found, strict=True):
            factor, turns = (wave.square().sum(), 2) if order == "laplacian" else (wave[[*order]].prod(), len(order))
            torch.testing.assert_close(result, factor * torch.sin(x @ wave + turns * math.pi / 2))


@pytest.mark.parametrize("shape", [(), (1,), (3,), (3, 4)])
def test_outputs_of_any_shape(shape, method):
    model = mlp(2, 6, 6, math.prod(shape))
    x = torch.randn(5, 2, dtype=torch.float64)

    def function(x):
        return model(x).view(-1, *shape)

    assert_agree(derivatives(function, x, *ORDERS), by_nested_autograd(function, x, *ORDERS), [*model.parameters()])
    assert len(method[1]) == (method[0] == "forward")


@pytest.mark.parametrize("outputs", [1, 9])
@pytest.mark.parametrize("affine", [True, False])
def test_layer_norm_is_exact_where_torchs_own_derivatives_are_not(affine, outputs, method):
    first, last = nn.Linear(2, 5).double(), nn.Linear(5, outputs).double()
    norm = nn.LayerNorm(5, eps=0.1, elementwise_affine=affine).double()
    for weight in norm.parameters():
        nn.init.normal_(weight)
    x = torch.randn(4, 2, dtype=torch.float64)

    def by_formula(h):
        h = (h - h.mean(1, keepdim=True)) / (h.var(1, correction=0, keepdim=True) + 0.1).sqrt()
        return h * norm.weight + norm.bias if affine else h

    orders = ORDERS if outputs == 1 else [(0, 0), (0, 1, 1)]
    found = derivatives(lambda x: last(norm(norm(first(x)).tanh())), x, *orders)
    expected = by_nested_autograd(lambda x: last(by_formula(by_formula(first(x)).tanh())), x, *orders)
    assert_agree(found, expected, [*first.parameters(), *norm.parameters(), *last.parameters()])


@pytest.mark.parametrize("scale", [1e-16, 1e16])
@pytest.mark.parametrize("function", [torch.log, torch.log1p, torch.rsqrt, lambda a: (a + a).sqrt(), lambda a: 1 / a])
def test_units_do_not_overflow_the_forward_way(function, scale):
    x = torch.tensor([[0.5, 1.0]], dtype=torch.float64)

    def scaled(x):
        return function(scale * (x[:, 0].exp() + x[:, 1]))

    orders = (0, 0), (0, 0, 0, 0)
    expected = [each.float() for each in by_nested_autograd(scaled, x, *orders)]
    torch.testing.assert_close(list(derivatives(scaled, x.float(), *orders)), expected, rtol=1e-3, atol=0)


def test_a_root_of_zero_leaves_other_derivatives_finite(method):
    x = torch.tensor([[0.0, 0.5]])
    found = derivatives(lambda x: x[:, 0].sqrt() + (x[:, 1] - 1).relu() ** 1.5 + x[:, 1] ** 2, x, (1,), (1, 1))
    assert [each.item() for each in found] == [1, 2]


def test_a_complex_result(method):
    x = torch.randn(4, 2, dtype=torch.float64)
    u, u_x, laplacian = derivatives(lambda x: torch.exp(1j * (2 * x[:, 0] + x[:, 1])), x, (), (0,), "laplacian")
    torch.testing.assert_close((u_x, laplacian), (2j * u, -5 * u))


def test_dropout_draws_once_and_the_function_runs_once(method):
    model = nn.Sequential(nn.Linear(2, 8), nn.Dropout(), nn.Tanh(), nn.Linear(8, 1)).double()
    calls = []
    model.register_forward_hook(lambda *_: calls.append(1))
    x = torch.randn(5, 2, dtype=torch.float64)
    torch.manual_seed(1)
    found = derivatives(model, x, *ORDERS)
    assert len(calls) == 1
    torch.manual_seed(1)
    assert_agree(found, by_nested_autograd(model, x, *ORDERS), [*model.parameters()])


def test_derivatives_of_derivatives(method):
    x = torch.randn(4, 2, dtype=torch.float64)

    def wave(x):
        return torch.sin(2 * x[:, 0]) * torch.exp(x[:, 1])

    (sixth,) = derivatives(lambda x: derivatives(wave, x, (0, 0, 0, 0))[0], x, "laplacian")
    torch.testing.assert_close(sixth, -3 * 16 * wave(x))
