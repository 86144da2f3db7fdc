"""Choosing a backend, and doing without one that is broken."""

import sys
import warnings

import pytest
import torch

from surestep import Adan, clip_grad_norm_, kernels
from tests.support.tensors import FLOATS, INTERPRETING, assert_identical, with_grad

pytestmark = [
    pytest.mark.usefixtures("fresh_choices"),
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.skipif(INTERPRETING, reason="describes a process without the interpreter"),
]

CPU = torch.device("cpu")


@pytest.fixture(params=["missing", "does not compile", "needs the interpreter"])
def broken_triton(request, monkeypatch):
    """Ask for Triton on CPU tensors, and return what the messages must say."""
    monkeypatch.setenv("SURESTEP_BACKEND", "triton")
    if request.param == "missing":
        for name in [name for name in sys.modules if name.startswith("surestep.kernels.triton_gpu")]:
            monkeypatch.delitem(sys.modules, name)
        monkeypatch.setitem(sys.modules, "triton.language", None)
        yield "unavailable .ModuleNotFoundError"
        return
    triton_gpu = pytest.importorskip("surestep.kernels.triton_gpu")
    if request.param == "needs the interpreter":
        yield "TRITON_INTERPRET=1"
        return

    def launch(kernel, device, programs, *args, **constants):
        assert programs == 0, "a kernel ran before all had compiled"
        if kernel is triton_gpu.update.update:  # The last one of a step.
            raise RuntimeError("at 3:4:\nsource\nptxas fatal")

    monkeypatch.setattr(triton_gpu, "refusal", lambda device, dtype: None)
    monkeypatch.setattr(triton_gpu.launch.Kernel, "__call__", launch)
    yield "failed to compile.*ptxas fatal"


def train(**options):
    params = [with_grad([3.0, 4.0], dtype) for dtype in FLOATS]
    optimizer = Adan(params, max_grad_norm=1.0, **options)
    optimizer.step()
    optimizer.step()
    return params, optimizer.state_dict()["state"]


def test_torch_takes_over_with_one_warning(broken_triton):
    with pytest.warns(UserWarning, match=broken_triton) as caught:
        params, state = train()
        assert clip_grad_norm_(params, 20.0) == 10
    assert len(caught) == 1
    assert_identical((params, state), train(fused=False))


def test_fused_makes_it_an_error(broken_triton):
    first, second = with_grad([1.0]), with_grad([1.0])
    with warnings.catch_warnings(), pytest.raises(RuntimeError, match=f"{broken_triton}.*fused=None"):
        warnings.simplefilter("ignore")
        Adan([{"params": [first]}, {"params": [second], "fused": True}]).step()
    assert first == second == 0


def test_asking_why_does_not_warn(broken_triton):
    name, reason = kernels.explain_choice(CPU, torch.float32)
    assert (name, len(reason.splitlines())) == ("torch", 1)
    assert kernels.available_backends(CPU) == ["torch", "numba"]


@pytest.mark.parametrize(
    ("forced", "device", "dtype", "name", "reason"),
    [
        ("", "cpu", torch.complex64, "numba", "the default on cpu"),
        ("", "cpu", torch.float8_e5m2, "torch", "no kernels for torch.float8_e5m2"),
        ("", "mps", torch.float32, "torch", "no fused backend runs on mps"),
        ("torch", "cpu", torch.float32, "torch", "SURESTEP_BACKEND asks for it"),
        ("numba", "cuda", torch.float32, "torch", "does not take torch.float32 on cuda"),
    ],
)
def test_the_choice_is_explained(monkeypatch, forced, device, dtype, name, reason):
    monkeypatch.setenv("SURESTEP_BACKEND", forced)
    found_name, found_reason = kernels.explain_choice(torch.device(device), dtype)
    assert found_name == name
    assert reason in found_reason


def test_triton_is_the_default_on_cuda(monkeypatch):
    monkeypatch.delenv("SURESTEP_BACKEND", raising=False)
    monkeypatch.setattr(pytest.importorskip("surestep.kernels.triton_gpu"), "load", lambda device, dtype: None)
    assert kernels.explain_choice(torch.device("cuda", 0), torch.bfloat16) == ("triton", "the default on cuda")
    assert kernels.available_backends(torch.device("cuda", 0)) == ["torch", "triton"]
    assert kernels.available_backends(torch.device("mps")) == ["torch"]
