"""The simulated GPU objects to what a real one objects to. Otherwise the tests that run on it would show nothing."""

import threading

import pytest
import torch

from tests.simulator import build
from tests.support.cuda import host_waits

simulated = pytest.mark.simulated


def ones(device="cuda"):
    return torch.ones(3, device=device)


@simulated
@pytest.mark.parametrize(
    "mix",
    [
        lambda: ones() + ones("cpu"),
        lambda: ones("cuda:0") * ones("cuda:1").sum(),
        lambda: torch.stack([ones().sum(), ones("cpu").sum()]),
        lambda: ones("cpu").sum().add_(ones().sum()),
        lambda: ones("cpu")[ones().long()],
        lambda: torch.rand(1, device="cuda", generator=torch.Generator()),
    ],
)
def test_mixed_devices_raise(mix):
    with pytest.raises(RuntimeError, match="device"):
        mix()


@simulated
@pytest.mark.parametrize(
    ("work", "expected"),
    [
        (lambda x: (x * ones("cpu").sum()).sum().to("cuda:1"), []),
        (lambda x: x.to("cpu", non_blocking=True), []),
        (lambda x: x.sum().item(), ["_local_scalar_dense"]),
        (lambda x: x.tolist(), ["download"]),
        (lambda x: x[x > 0], ["index"]),
        (lambda x: torch.tensor([1.0], device=x.device), ["upload"]),
        (lambda x: torch.cuda.current_stream().record_event().synchronize(), ["event"]),
    ],
)
def test_waits_are_listed(work, expected):
    with host_waits() as waits:
        work(ones())
    assert waits == expected


@simulated
def test_each_device_has_its_own_random_stream():
    torch.manual_seed(1)
    first, second, again = (torch.nn.functional.dropout(torch.ones(64, device=f"cuda:{n}")).cpu() for n in (0, 1, 1))
    assert torch.equal(first, second)
    assert not torch.equal(second, again)
    assert torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(1).get_state())


@simulated
def test_backward_runs_on_the_devices_thread():
    threads = []
    x = ones().requires_grad_()
    x.register_hook(lambda _: threads.append(threading.current_thread()))
    x.sum().backward()
    assert threads != [threading.current_thread()]


@simulated
def test_a_new_thread_is_caught_on_gpu_0():
    from tests.simulator.watch import only_device

    with pytest.raises(AssertionError, match="on cuda:0"), torch.cuda.device(1), only_device(1):
        thread = threading.Thread(target=ones)
        thread.start()
        thread.join()


def test_float64_can_be_refused(like_mps):
    with pytest.raises(TypeError, match="float64"):
        ones().double()


def test_the_other_tests_keep_a_torch_without_it():
    assert torch.version.cuda or torch.version.hip or not torch.cuda.is_available()


def test_without_a_compiler_it_says_what_to_do(monkeypatch, tmp_path):
    monkeypatch.setattr(build.sys, "platform", "linux")
    monkeypatch.setattr(build, "torch_folder", lambda: tmp_path)
    monkeypatch.setenv("CXX", str(tmp_path / "none"))
    assert "install g++, or set CXX" in build.why_unavailable.__wrapped__()
