import contextlib
import copy
import functools
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from surestep import AdamW
from tests.optim.test_adan_state import SAMPLES, through_a_file, train
from tests.support.modes import LargestAllocation, host_reads
from tests.support.tensors import assert_identical, with_grad

BITS = pytest.mark.parametrize("bits", [32, 8])


def pair(start, **options):
    theirs = {key: value for key, value in options.items() if key not in ("state_bits", "fused")}
    return AdamW([start.clone().requires_grad_()], **options), torch.optim.AdamW(
        [start.clone().requires_grad_()], **theirs
    )


@pytest.mark.parametrize("fused", [None, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "maximize": True, "betas": (0.0, 0.5)}], ids=str)
def test_it_matches_torch_and_swaps_state_with_it(fused, dtype, options):
    grads = torch.randn(60, 4, 5, dtype=dtype) * torch.logspace(1, -9, 5)
    ours, theirs = pair(torch.randn(4, 5, dtype=dtype), lr=0.01, weight_decay=0.1, fused=fused, **options)
    reference = copy.deepcopy(theirs)
    for part in grads.split(20):
        expected, tolerance = train(reference, part), 100 * torch.finfo(dtype).eps
        for optimizer in (ours, theirs):
            torch.testing.assert_close(train(optimizer, part), expected, rtol=tolerance, atol=tolerance)
        torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])
        saved = [through_a_file(optimizer.state_dict()) for optimizer in (ours, theirs)]
        ours.load_state_dict(saved[1]), theirs.load_state_dict(saved[0])


@pytest.mark.parametrize("how", [{"foreach": True}, {"fused": True}], ids=str)
def test_torchs_faster_forms_go_on_from_our_state(how):
    grads, (ours, _) = torch.randn(4, 3), pair(torch.ones(3), **how)
    theirs = torch.optim.AdamW([train(ours, grads[:2]).detach().clone().requires_grad_()])
    theirs.load_state_dict(through_a_file(ours.state_dict()))
    torch.testing.assert_close(train(theirs, grads[2:]), train(ours, grads[2:]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_follow_float32_ones_bit_for_bit(backend, dtype):
    start, grads = torch.randn(500).to(dtype), torch.randn(40, 500).to(dtype)
    narrow, wide = (AdamW([start.to(kind, copy=True).requires_grad_()], lr=1e-4) for kind in (dtype, torch.float32))
    weight, expected = train(narrow, grads).detach(), train(wide, grads).detach()
    state = narrow.state[narrow.param_groups[0]["params"][0]]
    if dtype == torch.bfloat16:
        assert sum(value.nbytes for value in state.values()) == 10 * 500 + 8
        assert_identical((weight.float().view(torch.int32) + state["low_bits"]).view(torch.float32), expected)
    assert_identical(weight, expected.to(dtype))


@BITS
@pytest.mark.parametrize("value", [0.0, -0.0, 3.0, -math.inf])
def test_a_bfloat16_weight_may_be_set_from_outside(backend, bits, value):
    optimizer = AdamW([torch.randn(64).bfloat16().requires_grad_()], lr=1e-3, weight_decay=0, state_bits=bits)
    weight = train(optimizer, torch.ones(3, 64))
    weight.detach().fill_(value)
    torch.testing.assert_close(
        train(optimizer, torch.ones(1, 64)).float(), torch.full((64,), value - 1e-3), rtol=0.03, atol=0
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@BITS
def test_torchs_16_bit_state_loads(dtype, bits):
    ours, theirs = pair(torch.zeros(50, dtype=dtype), state_bits=bits, eps=1e-3)
    train(theirs, torch.ones(5, 50))
    ours.load_state_dict(theirs.state_dict())
    assert ours.param_groups[0]["state_bits"] == bits
    assert train(ours, torch.ones(1, 50)).tolist() == pytest.approx([-1e-3] * 50, rel=0.03)


def test_8_bits_take_at_most_7_2_bytes():
    model = torch.nn.TransformerEncoderLayer(32, 2, 64).bfloat16()
    model(torch.randn(3, 2, 32).bfloat16()).sum().backward()
    (optimizer := AdamW(model.parameters(), state_bits=8)).step()
    held = [t for p in model.parameters() for t in (p, p.grad, *optimizer.state[p].values())]
    assert sum(t.untyped_storage().nbytes() for t in held) <= 7.2 * sum(p.numel() for p in model.parameters())


def exact_moves(grads, **options):
    return train(
        torch.optim.AdamW([torch.zeros(grads.shape[1:], dtype=torch.float64, requires_grad=True)], **options), grads
    )


def error_of_8_bits(grads, where=..., dtype=torch.float32, **options):
    found = train(
        AdamW([torch.zeros(grads.shape[1:], dtype=dtype, requires_grad=True)], state_bits=8, **options), grads
    )
    expected = exact_moves(grads, **options)[where]
    return ((found[where] - expected).norm() / expected.norm()).item()


@given(st.integers(-36, 37), st.booleans())
def test_8_bits_at_any_magnitude(exponent, amsgrad):
    grads = (torch.randn(20, 300, generator=torch.Generator().manual_seed(exponent + 99)) + 0.5) * 10.0**exponent
    assert error_of_8_bits(grads, eps=10.0**exponent / 10, amsgrad=amsgrad) < 0.03
    assert error_of_8_bits(grads.clamp(-1e30, 1e30) if exponent > -25 else grads / 10.0**exponent) < 0.03


@pytest.mark.parametrize(("outlier", "error"), [(1e3, 0.06), (1e8, 0.1), (1e30, 0.2)])
@pytest.mark.parametrize("lasting", [False, True])
def test_8_bits_beside_outliers(outlier, error, lasting):
    grads = torch.randn(100, 1024) + 0.5
    grads[slice(None) if lasting else 10, ::64] *= outlier
    assert error_of_8_bits(grads, torch.arange(1024) % 64 != 0) < error


@pytest.mark.parametrize("factor", [0.5, 2.0])
def test_a_second_moment_that_moves_slowly_still_arrives(factor):
    """Half of the weights keep their gradient, so a scale that the block shares cannot do the moving."""
    grads = torch.logspace(-3, 0, 512).repeat(3000, 1)
    grads[500:, ::2] *= factor
    assert error_of_8_bits(grads) < 0.05


def test_8_bits_with_rare_and_missing_gradients():
    grads = torch.randn(600, 512) * (torch.rand(600, 512) < 0.05)
    grads[50:, ::4] = grads[:, 1::8] = 0
    assert error_of_8_bits(grads, betas=(0.9, 0.9)) < 0.1


def test_updates_below_the_low_bits_add_up():
    weight = torch.ones(256, dtype=torch.bfloat16, requires_grad=True)
    optimizer = AdamW([weight], lr=4e-6, weight_decay=0, state_bits=8)
    assert train(optimizer, torch.ones(2000, 256)).float().mean().item() == pytest.approx(1 - 8e-3, abs=5e-4)


LAYOUTS = {"plain": lambda t: t, "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last)}


@pytest.mark.parametrize(
    ("bits", "dtype"), [(32, torch.bfloat16), (8, torch.bfloat16), (8, torch.float32), (8, torch.float64)]
)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("carry", [through_a_file, lambda state: pickle.loads(pickle.dumps(state))])
def test_resuming_is_bit_exact(backend, bits, dtype, layout, carry):
    grads = [LAYOUTS[layout](grad) for grad in torch.randn(6, 5, 6, 3, 3) * torch.logspace(-4, 4, 3)]
    optimizer = AdamW([grads[0].to(dtype, copy=True).requires_grad_()], state_bits=bits, max_grad_norm=1)
    resumed = AdamW([train(optimizer, grads[:3]).detach().clone().requires_grad_()], lr=5.0)
    resumed.load_state_dict(carry(optimizer.state_dict()))
    assert_identical(train(resumed, grads[3:]), train(optimizer, grads[3:]))
    assert_identical(resumed.state_dict(), optimizer.state_dict())


@pytest.mark.parametrize("layouts", [("plain", "channels_last"), ("channels_last", "plain")])
def test_8_bit_state_loads_into_another_layout(layouts):
    grad = torch.logspace(-3, 3, 540).view(10, 6, 3, 3)
    first, second = (AdamW([LAYOUTS[name](torch.zeros_like(grad)).requires_grad_()], state_bits=8) for name in layouts)
    train(first, [grad] * 5)
    second.load_state_dict(first.state_dict())
    torch.testing.assert_close(train(second, [grad]), torch.full_like(grad, -1e-3), rtol=0.15, atol=0)


@pytest.mark.parametrize("amsgrad", [False, True])
def test_the_bits_may_change_between_steps(amsgrad):
    grads = torch.randn(9, 300) + 1
    optimizer = AdamW([torch.zeros(300, requires_grad=True)], amsgrad=amsgrad)
    for bits, part in zip((32, 8, 32), grads.split(3), strict=True):
        optimizer.param_groups[0]["state_bits"] = bits
        weight = train(optimizer, part)
        assert ("root" in optimizer.state[weight], "exp_avg" in optimizer.state[weight]) == (bits == 8, bits == 32)
    torch.testing.assert_close(weight.double(), exact_moves(grads, amsgrad=amsgrad), rtol=0, atol=3e-4)


def test_unfit_state_and_options_change_nothing():
    optimizer = AdamW([with_grad(torch.ones(200))], state_bits=8)
    optimizer.step()
    before, cast = (copy.deepcopy(optimizer.state_dict()) for _ in range(2))
    cast["state"][0] = {key: value.float() for key, value in cast["state"][0].items()}
    (sgd := torch.optim.SGD([with_grad(torch.ones(200))], momentum=0.9)).step()
    for message, state in {"cast to another dtype": cast, "not AdamW's": sgd.state_dict()}.items():
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(state)
        assert_identical(optimizer.state_dict(), before)
    for options in ({"state_bits": 16}, {"betas": (0.9, 0.9, 0.9)}, {"differentiable": True}, {"eps": -1}):
        with pytest.raises(ValueError, match=next(iter(options))):
            AdamW([with_grad([1.0])], **options)


@BITS
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_nothing_is_read_back_or_allocated(backend, bits, device):
    params = [with_grad(torch.ones(500, 500, dtype=dtype, device=device)) for dtype in (torch.float32, torch.bfloat16)]
    optimizer = AdamW(params, lr=torch.tensor(0.1, device=device), max_grad_norm=1, state_bits=bits)
    optimizer.grad_scale, optimizer.found_inf = torch.ones(1, device=device), torch.zeros(1, device=device)
    with host_reads() as reads:
        optimizer.step()
        with LargestAllocation() if device == "cpu" else contextlib.nullcontext(LargestAllocation) as largest:
            optimizer.step()
    assert (reads, largest.elements <= 2**16) == ([], True)


@BITS
def test_grad_scaler(bits):
    make = functools.partial(AdamW, state_bits=bits, max_grad_norm=1)
    scaled, plain = (make([torch.ones(3, requires_grad=True)]) for _ in range(2))
    scaler, (weight,) = torch.amp.GradScaler("cpu"), scaled.param_groups[0]["params"]
    for factor in (math.inf, 1.0, math.nan, 3.0):
        scaled.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(scaled), scaler.update()
    assert_identical(weight, train(plain, torch.tensor([[1.0] * 3, [3.0] * 3])))


@BITS
def test_the_stored_version_1_continues(bits):
    # Three steps with gradient 1 at lr 1e-3 and no decay, from bfloat16 weights of 1.
    weight = torch.full((2,), 0.997, dtype=torch.bfloat16, requires_grad=True)
    optimizer = AdamW([weight], lr=1.0)
    optimizer.load_state_dict(torch.load(SAMPLES / f"adamw_{bits}_state_v1.pt", weights_only=True))
    train(optimizer, [torch.ones(2)])
    low_bits = optimizer.state[weight]["low_bits"].int() * (256 if bits == 8 else 1)
    exact = (weight.detach().float().view(torch.int32) + low_bits).view(torch.float32)
    assert (optimizer.state[weight]["step"], exact.tolist()) == (4, pytest.approx([0.996] * 2, abs=5e-5))
