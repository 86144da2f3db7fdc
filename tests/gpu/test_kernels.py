"""What only a GPU shows: races, streams, waiting, real launch counts, and very large tensors.

On the simulated GPU, the kernels run in Triton's interpreter.
"""

import math

import pytest
import torch

from surestep import AdamW, Adan, Muon, clip_grad_norm_, kernels
from tests.support.cuda import keep_busy, no_waiting, require_memory
from tests.support.tensors import FLOATS, with_grad

pytestmark = pytest.mark.cuda


def train(grads, devices, **options):
    """Return the float32 or float64 weights after a step with each list of gradients."""
    params = [with_grad(grad.to(device)) for grad, device in zip(grads[0], devices, strict=True)]
    optimizer = Adan(params, lr=0.01, weight_decay=0.1, max_grad_norm=1.0, **options)
    for step in grads:
        for param, grad in zip(params, step, strict=True):
            param.grad = grad.to(param.device)
        optimizer.step()
    assert {optimizer.state[param]["step"].item() for param in params} == {len(grads)}
    return [optimizer.state[param].get("master_weight", param.detach()).cpu() for param in params]


@pytest.mark.parametrize("dtype", FLOATS)
def test_triton_is_the_default(monkeypatch, dtype):
    monkeypatch.delenv("SURESTEP_BACKEND", raising=False)
    assert kernels.explain_choice(torch.device("cuda", 0), dtype) == ("triton", "the default on cuda")


@pytest.mark.real_gpu
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("sizes", [[40_000_003, 5], [*range(1, 101)] * 100], ids=["large", "10,000 tensors"])
def test_it_repeats_exactly_and_agrees_with_the_cpu(dtype, sizes):
    grads = [torch.randn(sum(sizes)).to(dtype).split(sizes) for _ in range(3)]
    first, second = (torch.cat(train(grads, ["cuda"] * len(sizes), fused=True)) for _ in range(2))
    assert torch.equal(first, second)
    tolerance = 1e-13 if dtype == torch.float64 else 1e-6
    torch.testing.assert_close(first, torch.cat(train(grads, ["cpu"] * len(sizes))), rtol=0, atol=tolerance)


@pytest.mark.parametrize(("kind", "tolerance"), [(AdamW, 1e-5), (Muon, 5e-2)])  # Muon iterates in bfloat16.
@pytest.mark.parametrize(
    "shape", [*(pytest.param(large, marks=pytest.mark.real_gpu) for large in ((256, 256), (1024, 128))), (16, 8, 3, 3)]
)
def test_adamw_and_muon_agree_with_float64_on_the_cpu(kind, tolerance, shape):
    grads, found = torch.randn(3, *shape), []
    for where in ({"device": "cuda"}, {"dtype": torch.float64}):
        param = torch.zeros(shape, **where, requires_grad=True)
        optimizer = kind([param], max_grad_norm=1.0)
        for grad in grads:
            param.grad = grad.to(**where)
            optimizer.step()
        found.append(param.detach().cpu().double())
    assert (found[0] - found[1]).norm() < tolerance * found[1].norm()


@pytest.mark.parametrize("devices", [("cuda:0", "cpu"), ("cpu", "cuda:0"), ("cuda:0", "cuda:1"), ("cuda:1", "cuda:0")])
def test_several_devices_in_one_list(devices):
    if "cuda:1" in devices and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    grads = torch.randn(3, 2, 20_000)
    torch.testing.assert_close(train(grads, devices, fused=True), train(grads, ["cpu"] * 2), rtol=0, atol=1e-6)
    params = [with_grad(torch.tensor([value], device=at)) for value, at in zip((3.0, 4.0), devices, strict=True)]
    norm = clip_grad_norm_(params, 2.5)
    assert (norm.item(), norm.device, [p.grad.item() for p in params]) == (5, params[0].device, [1.5, 2])
    assert torch.cuda.current_device() == 0


@pytest.mark.real_gpu
@pytest.mark.parametrize("count", [10, 10_000])
def test_a_step_takes_four_launches(count):
    params = [with_grad(grad) for grad in torch.ones(count, 4, device="cuda")]
    optimizer = Adan(params, lr=torch.tensor(0.1, device="cuda"), max_grad_norm=1.0)
    optimizer.grad_scale, optimizer.found_inf = torch.ones((), device="cuda"), torch.zeros((), device="cuda")
    optimizer.step()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        optimizer.step()
        torch.cuda.synchronize()
    on_gpu = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    if not on_gpu:
        pytest.skip("the profiler cannot trace this GPU")
    names = [event.name for event in on_gpu if not event.is_user_annotation and "Sync" not in event.name]
    assert sorted(names) == ["assess", "square_sums", "start", "update"]


def test_sync_debug_mode_detects_a_read():
    value = torch.ones(1, device="cuda")
    with pytest.raises(RuntimeError, match="synchroniz"), no_waiting():
        value.item()


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_nothing_waits_from_the_first_step_on(monkeypatch, backend):
    monkeypatch.setenv("SURESTEP_BACKEND", backend)
    params = [with_grad(torch.ones(100, dtype=dtype, device="cuda")) for dtype in FLOATS]
    optimizer, limit = Adan(params, lr=torch.tensor(0.1, device="cuda"), max_grad_norm=1.0), torch.ones(()).cuda()
    with no_waiting():
        for _ in range(3):
            for param in params:
                param.grad = torch.ones_like(param)
            norm = clip_grad_norm_(params, limit)
            optimizer.step()
    assert norm.item() == 20
    assert [param[0].item() for param in params] == pytest.approx([-0.3] * 4, rel=0.01)


@pytest.mark.real_gpu
def test_uploads_in_flight_keep_their_content():
    grads = torch.arange(1.0, 51, device="cuda").split(1)
    params = [with_grad(grad) for grad in grads]
    clip_grad_norm_(params[0], math.inf)
    keep_busy()
    norms = [clip_grad_norm_(param, math.inf) for param in params]
    assert torch.stack(norms).tolist() == list(range(1, 51))


@pytest.mark.real_gpu
def test_kernels_follow_the_current_stream():
    param, side = with_grad(torch.zeros(4, device="cuda")), torch.cuda.Stream()
    optimizer = Adan([param], lr=0.5, max_grad_norm=1.0)
    optimizer.step()
    optimizer.restart_opt()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        keep_busy()
        param.grad.fill_(3)
        norm = clip_grad_norm_(param, 3.0)
        optimizer.step()
    torch.cuda.synchronize()
    assert (norm.item(), param.grad.tolist(), param.tolist()) == (6, [1.5] * 4, pytest.approx([-0.5] * 4))


PAST_INT32 = 2**31 + 2**13 + 5


@pytest.mark.real_gpu
def test_clipping_past_two_billion_elements():
    require_memory(9)
    param = with_grad(torch.ones(PAST_INT32, dtype=torch.float16, device="cuda"))
    param.grad[-1] = 1024
    norm = math.sqrt(PAST_INT32 - 1 + 1024**2)
    assert clip_grad_norm_(param, norm / 2).item() == pytest.approx(norm, rel=1e-15)
    assert [extreme.item() for extreme in param.grad[:-1].aminmax()] == [0.5, 0.5]
    assert param.grad[-1] == 512


@pytest.mark.real_gpu
def test_adan_past_two_billion_elements():
    require_memory(50)
    param = with_grad(torch.ones(PAST_INT32, device="cuda"))
    param.grad[-1] = -1
    Adan([param], lr=0.5, fused=True).step()
    assert [extreme.item() for extreme in param.detach()[:-1].aminmax()] == pytest.approx([-0.5, -0.5])
    assert param[-1].item() == pytest.approx(0.5)


def test_grad_scaler_skips_without_waiting():
    param = torch.zeros(4, device="cuda", requires_grad=True)
    optimizer, scaler = Adan([param], lr=0.5, max_grad_norm=100.0), torch.amp.GradScaler("cuda")
    for factor in (3.0, math.inf, 3.0):
        optimizer.zero_grad()
        scaler.scale(param.sum() * factor).backward()
        with no_waiting():
            scaler.step(optimizer)
        scaler.update()
    state = optimizer.state[param]
    assert (state["step"].item(), state["neg_pre_grad"].tolist()) == (2, [-3] * 4)
    assert param.tolist() == pytest.approx([-1] * 4)
