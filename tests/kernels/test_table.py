"""One table of dtypes and layouts, run on every backend against exact or float64 references."""

import math

import pytest
import torch

from surestep import Adan, clip_grad_norm_, kernels
from surestep.kernels import reference
from tests.support.clipping import assert_clips_rightly, exponent_range
from tests.support.pairs import every_pair
from tests.support.tensors import CPU_BACKENDS, FLOATS, assert_identical, exact_norm, with_grad


@pytest.fixture(
    params=[
        *(f"{name}-cpu" for name in CPU_BACKENDS),
        pytest.param("torch-cuda", marks=pytest.mark.cuda),
        pytest.param("triton-cuda", marks=[pytest.mark.cuda, pytest.mark.real_gpu]),  # The interpreter has its own run.
    ]
)
def backend(request, monkeypatch):
    """Run the test on each backend, with new tensors on each device that it takes."""
    name, device = request.param.split("-")
    monkeypatch.setenv("SURESTEP_BACKEND", name)
    with torch.device(device):
        yield name


class Subclass(torch.Tensor):
    pass


LAYOUTS = {
    "contiguous": lambda t: t.clone(),
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "transposed": lambda t: t.transpose(0, 3).contiguous().transpose(0, 3),
    "gaps": lambda t: t.repeat_interleave(2, dim=-1)[..., ::2],
    "unaligned": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
    "negated": lambda t: torch._neg_view(-t),
    "subclass": lambda t: t.clone().as_subclass(Subclass),
}
SIZES = [0, 1, 7, 33, 2**15, 2**15 + 1, 70_001]


def formula(weight, grads, lr, betas=(0.98, 0.92, 0.99), eps=1e-8, weight_decay=0.0, no_prox=False):
    """The paper's equations, in float64."""
    (b1, b2, b3), weight, grads = betas, weight.double(), [g.double() for g in grads]
    m = v = n = 0
    for t, (g, previous) in enumerate(zip(grads, [grads[0], *grads], strict=False), start=1):
        d = g - previous
        m, v, n = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * d, b3 * n + (1 - b3) * (g + b2 * d) ** 2
        u = (m / (1 - b1**t) + b2 * v / (1 - b2**t)) / ((n / (1 - b3**t)).sqrt() + eps)
        weight = weight * (1 - lr * weight_decay) - lr * u if no_prox else (weight - lr * u) / (1 + lr * weight_decay)
    return weight


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_forced_backend_is_used(backend, dtype):
    assert kernels.backend_name(torch.empty(0).device, dtype) == backend


@pytest.mark.parametrize("dtype", FLOATS)
def test_norm_and_scale_of_every_size(backend, dtype):
    tensors = [torch.randn(size).to(dtype) for size in SIZES]
    expected = torch.stack([t.double().norm() for t in tensors])
    scaled = [(t.to(kernels.compute_dtype(dtype)) * 0.3).to(dtype) for t in tensors]
    versions = [t._version for t in tensors]
    listed = kernels.TensorList(tensors)
    torch.testing.assert_close(reference.norms(listed.square_sums(per_tensor=True)), expected, rtol=1e-13, atol=0)
    listed.scale_(reference.multiplier(torch.tensor(0.3, dtype=torch.float64)))
    assert_identical(tensors, scaled)
    assert all(t._version > version for t, version in zip(tensors[1:], versions[1:], strict=True))


def test_per_tensor_norms_keep_their_order_across_backends(backend):
    tensors = [layout(torch.randn(2, 3, 4, 5).to(dtype)) for dtype in FLOATS for layout in LAYOUTS.values()]
    found = reference.norms(kernels.TensorList(tensors).square_sums(per_tensor=True))
    assert found.tolist() == pytest.approx([float(exact_norm([t])) for t in tensors], rel=1e-14)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_finite_16_bit_value_rounds_like_torch(backend, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16).view(dtype)
    values = values[values.isfinite()]
    for factor in (0.75, 1.5, 1e-3):
        scaled = values.clone()
        kernels.TensorList([scaled]).scale_(reference.multiplier(torch.tensor(factor, dtype=torch.float64)))
        assert_identical(scaled, (values.float() * factor).to(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_clip_between_the_ends_of_the_range(backend, dtype):
    bottom, top = exponent_range(dtype)
    for size in (bottom + 14, bottom // 3, 0, top // 3 - 1, top):
        lists = [[math.ldexp(0.9, size), math.ldexp(-0.7, size - 1)], [math.ldexp(0.6, size - 3), 0.0]]
        for limit in (bottom + 12, size - 2):
            assert_clips_rightly(lists, math.ldexp(1.0, limit), dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_clip_of_every_layout(backend, dtype, layout):
    values = torch.randn(2, 3, 4, 5).to(dtype)
    odd, plain = with_grad(LAYOUTS[layout](values)), with_grad(values.clone())
    norm = clip_grad_norm_(odd, 1.0)
    clip_grad_norm_(plain, 1.0)
    assert type(norm) is torch.Tensor
    assert norm.item() == pytest.approx(float(exact_norm([values])), rel=1e-14)
    torch.testing.assert_close(odd.grad.as_subclass(torch.Tensor), plain.grad, rtol=1e-15, atol=0)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("no_prox", [False, True])
def test_adan_follows_the_formula_at_every_size(backend, dtype, no_prox):
    options = {"lr": 0.01, "weight_decay": 0.1, "no_prox": no_prox}
    starts = [torch.randn(size).to(dtype) for size in SIZES]
    grads = [[torch.randn(size).to(dtype) for _ in range(3)] for size in SIZES]
    params = [torch.nn.Parameter(start.clone()) for start in starts]
    optimizer = Adan(params, **options)
    for step in range(3):
        for param, history in zip(params, grads, strict=True):
            param.grad = history[step].clone()
        optimizer.step()
    for param, start, history in zip(params, starts, grads, strict=True):
        full = optimizer.state[param].get("master_weight", param.detach())
        tolerance = 1e-14 if dtype == torch.float64 else 1e-6
        torch.testing.assert_close(full.double(), formula(start, history, **options), rtol=tolerance, atol=tolerance)
        assert_identical(param.detach(), full.to(dtype))
        assert_identical(param.grad, history[-1])


@every_pair(dtype=FLOATS, layout=LAYOUTS, odd=["weight", "gradient", "both"])
def test_adan_of_every_layout(backend, dtype, layout, odd):
    start, *grads = torch.randn(3, 2, 3, 4, 5).to(dtype)
    lay_weight = LAYOUTS["contiguous" if odd == "gradient" else layout]
    lay_grad = LAYOUTS["contiguous" if odd == "weight" else layout]
    param, plain = lay_weight(start).requires_grad_(), start.clone().requires_grad_()
    optimizer = Adan([param, plain], lr=0.1, weight_decay=0.1, max_grad_norm=1.0)
    for grad in grads:
        param.grad, plain.grad = lay_grad(grad), grad.clone()
        optimizer.step()
    assert not torch.equal(plain, start)
    eps = torch.finfo(dtype).eps
    torch.testing.assert_close(param.detach().as_subclass(torch.Tensor), plain.detach(), rtol=eps, atol=eps)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_a_skip_changes_no_bit(backend, dtype, poison):
    params = [with_grad(torch.randn(size).to(dtype)) for size in (5, 40_000)]
    optimizer = Adan(params, weight_decay=0.1, max_grad_norm=1.0)
    optimizer.step()
    params[1].grad[-1] = poison

    def everything():
        return [t.clone() for p in params for t in (p.detach(), p.grad, *optimizer.state[p].values())]

    before = everything()
    assert not clip_grad_norm_(params, 1.0).isfinite()
    optimizer.step()
    assert_identical(everything(), before)


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_largest_gradients_keep_adan_finite_and_moving(backend, dtype):
    param = with_grad([1.0, -1.0], dtype)
    optimizer = Adan([param], lr=0.01)
    for size in (1.0, torch.finfo(dtype).max, -torch.finfo(dtype).max, 1.0):
        before = optimizer.state[param].get("master_weight", param).detach().clone()
        param.grad = torch.tensor([size, -size], dtype=dtype)
        optimizer.step()
        assert 0 < (optimizer.state[param].get("master_weight", param) - before).abs().max() < 0.05
    assert all(value.isfinite().all() for value in optimizer.state[param].values())


def test_an_unguarded_infinity_shows(backend):
    param = with_grad([math.inf, 1.0])
    Adan([param]).step()
    assert param.isnan().tolist() == [True, False]
