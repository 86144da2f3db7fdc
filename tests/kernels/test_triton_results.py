"""Edge cases of the Triton kernels, in the interpreter or on a GPU, against the torch backend on the CPU."""

import math

import numpy as np
import pytest
import torch

from surestep import Adan, clip_grad_norm_, kernels
from surestep.kernels import reference, rules
from surestep.kernels.interface import Operands
from tests.support.tensors import FLOATS, INTERPRETING, assert_identical, with_grad

triton_gpu = pytest.importorskip("surestep.kernels.triton_gpu")


@pytest.fixture(
    params=["cpu"] if INTERPRETING else [pytest.param("cuda:0", marks=[pytest.mark.cuda, pytest.mark.real_gpu])]
)
def device(request, monkeypatch):
    monkeypatch.setenv("SURESTEP_BACKEND", "triton")
    assert kernels.backend_name(torch.device(request.param), torch.float32) == "triton"
    return torch.device(request.param)


@pytest.fixture
def gpu_blocks(monkeypatch, fresh_choices):
    """Make the interpreter cut tensors as a GPU does."""
    monkeypatch.setattr(triton_gpu, "_SHAPE", triton_gpu._GPU_SHAPE)


def shifted(values, shift, device):
    """Return a copy that starts `shift` elements after an aligned address, with 7s around it."""
    memory = torch.full((len(values) + 16,), 7, dtype=values.dtype, device=device)
    return memory[shift : shift + len(values)].copy_(values), memory


def assert_same_update(ours, theirs):
    """The moments take only products and sums, so they agree in every bit."""
    pairs = zip(ours.param_groups[0]["params"], theirs.param_groups[0]["params"], strict=True)
    for param, twin in pairs:
        state, expected = {key: value.cpu() for key, value in ours.state[param].items()}, theirs.state[twin]
        for key in ("step", *rules.ADAN.moments):
            assert_identical(state[key], expected[key], key)
        found, wanted = state.get("master_weight", param.detach().cpu()), expected.get("master_weight", twin.detach())
        tolerance = 8 * torch.finfo(found.dtype).eps
        torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance * min(1, wanted.abs().max()))


@pytest.mark.parametrize("dtype", FLOATS)
def test_alignments_and_tails(device, gpu_blocks, dtype):
    cases = [(1023, 0, 0), (1024, 0, 0), (1025, 1, 0), (2049, 0, 3), (2**13 + 1, 0, 0)]
    twins = [torch.randn(size).to(dtype).requires_grad_() for size, _, _ in cases]
    params, surroundings = [], []
    for twin, (size, weight_shift, grad_shift) in zip(twins, cases, strict=True):
        twin.grad = torch.randn(size).to(dtype)
        for values, shift in ((twin.detach(), weight_shift), (twin.grad, grad_shift)):
            view, memory = shifted(values, shift, device)
            surroundings += [memory[:shift], memory[shift + size :]]
            if values is twin.grad:
                params[-1].grad = view
            else:
                params.append(view.requires_grad_())
    ours, theirs = Adan(params, weight_decay=0.1, fused=True), Adan(twins, weight_decay=0.1, fused=False)
    half = reference.multiplier(torch.tensor(0.5, dtype=torch.float64))
    for optimizer, group in ((ours, params), (theirs, twins)):
        optimizer.step()
        kernels.TensorList([p.grad for p in group], fused=group is params).scale_(half)
        optimizer.step()
    assert_same_update(ours, theirs)
    assert (torch.cat(surroundings) == 7).all()


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_norm_depends_on_neither_address_nor_run(device, gpu_blocks, dtype):
    values = torch.randn(10_000).to(dtype)
    norms = [clip_grad_norm_(with_grad(shifted(values, shift, device)[0]), math.inf).item() for shift in (0, 0, 1)]
    assert norms[0] == norms[1] == norms[2] == pytest.approx(values.double().norm().item(), rel=1e-14)


def test_more_chunks_than_programs_and_more_rows_than_a_block(device, monkeypatch):
    monkeypatch.setattr(triton_gpu, "_NORM_PROGRAMS", 3)
    listed = kernels.TensorList([torch.ones(size, device=device) for size in (0, 70_000, 0, 1, *[2] * 5, 0)])
    assert listed.square_sums().sum(0).tolist() == [0, 70_011, 0]
    rows = torch.tensor([0.0, 1, 0], dtype=torch.float64, device=device).repeat(10_000, 1)
    assert listed.assess(rows, 25.0).tolist() == [100, 0.25, 1, 0]


def test_every_parameter_counts_its_own_steps(device):
    params = [with_grad(torch.ones(size, device=device)) for size in (*[0] * 128, 70_000, 1)]
    optimizer = Adan(params)
    optimizer.step()
    optimizer.state[params[-1]]["step"].fill_(2**33)
    optimizer.step()
    assert [optimizer.state[param]["step"].item() for param in params] == [*[2] * 129, 2**33 + 1]


def test_only_empty_tensors(device):
    param = with_grad(torch.ones(0, device=device))
    assert clip_grad_norm_(param, 1.0) == 0
    assert kernels.TensorList([param.grad]).square_sums(per_tensor=True).tolist() == [[0, 0, 0]]


@pytest.mark.parametrize("start", [2**31, 2**33])
def test_offsets_are_64_bits_wide(device, start):
    """Run on the last five elements of tensors whose other `start` elements are not there."""
    backend = triton_gpu.prepare(device, torch.float32, [5])
    table, before = backend._chunks, start // triton_gpu._SHAPE[0]
    table._content = np.array([-before, start + 5], np.int64).tobytes() + table._content[16:]
    weight, grad, *moments = (torch.full((5,), value, device=device) for value in (1.0, 2.0, 0.0, 0.0, 0.0, 0.0))
    step = torch.zeros((), dtype=torch.int64, device=device)

    def tails(*tensors):
        return Operands(tensors, [t.data_ptr() - (0 if t is step else 4 * start) for t in tensors])

    assert backend.square_sums(tails(grad), per_tensor=False).sum() == 20
    backend.scale_(tails(grad), reference.multiplier(torch.tensor(2.0, dtype=torch.float64, device=device)))
    backend.load_rule(rules.ADAN)
    backend.update_(tails(weight), tails(grad), tails(step, *moments), rules.Options(0.5), None)
    assert (grad.tolist(), weight.tolist()) == ([4] * 5, [0.5] * 5)


@pytest.mark.parametrize(
    ("dtype", "size", "options"),
    [
        (torch.float64, 1.0, {"betas": (0.1 + 1e-9, 1 - 1e-12, 1 - 1e-16), "lr": 0.1 + 1e-10, "weight_decay": 1 / 3}),
        (torch.float64, 1e-60, {"eps": 1e-60, "lr": 1e-60, "betas": (0.0, 0.0, 0.0)}),
        (torch.float64, 1e-160, {"eps": 0.0}),
        (torch.float32, 1e-20, {"eps": 0.0}),
        (torch.float32, 1e-40, {"lr": 1.0}),
        (torch.bfloat16, 1e-39, {"lr": 1.0}),
        (torch.float32, 0.0, {}),
    ],
)
def test_options_and_subnormal_numbers_keep_their_precision(device, dtype, size, options):
    grads = (torch.randn(2, 9, dtype=torch.float64) * size).to(dtype)
    param, twin = with_grad(grads[0].to(device, copy=True)), with_grad(grads[0].clone())
    ours, theirs = Adan([param], fused=True, **options), Adan([twin], fused=False, **options)
    for grad in grads:
        param.grad, twin.grad = grad.to(device, copy=True), grad.clone()
        ours.step()
        theirs.step()
    assert_same_update(ours, theirs)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("on_host", [False, True])
def test_scalars_are_read_from_tensors_of_any_dtype(device, dtype, on_host):
    def scalar(value):
        return torch.tensor([value], dtype=dtype, device="cpu" if on_host else device)

    param = with_grad(torch.tensor([12.0, 16.0], device=device))
    listed = kernels.TensorList([param.grad])
    assert listed.assess(listed.square_sums(), scalar(2.5), scalar(4), scalar(0)).tolist() == [5, 0.125, 1, 0]
    assert listed.assess(listed.square_sums(), scalar(-1), scalar(4), scalar(math.nan)).tolist() == [5, 0.25, 1, 1]
    Adan([param], lr=scalar(0.25)).step()
    assert param.tolist() == pytest.approx([-0.25, -0.25])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_nan_stays_nan_in_16_bits(device, dtype):
    param = with_grad(torch.tensor([math.inf, math.nan, 1.0], dtype=dtype, device=device))
    Adan([param]).step()
    assert param.isnan().tolist() == [True, True, False]


def test_lists_of_one_layout_keep_their_own_addresses(device):
    first, second = (with_grad(torch.tensor([3.0, 4.0], device=device) * size) for size in (1, 2))
    assert [clip_grad_norm_(param, 20.0).item() for param in (first, second, first)] == [5, 10, 5]


def test_freed_storage_is_an_error_before_the_step_is_counted(device):
    param = with_grad(torch.ones(100, device=device))
    optimizer = Adan([param])
    optimizer.step()
    param.grad.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage was freed"):
        optimizer.step()
    assert optimizer.state[param]["step"] == 1
