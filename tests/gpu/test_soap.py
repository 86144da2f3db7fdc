"""SOAP on a GPU, against the CPU."""

import math

import pytest
import torch

from surestep import SOAP
from tests.support.cuda import no_waiting
from tests.support.tensors import assert_identical, with_grad
from tests.support.tf32 import tf32_allowed

pytestmark = pytest.mark.cuda


def trained(grads, device, dtype):
    params = [torch.zeros(grad.shape, device=device, dtype=dtype, requires_grad=True) for grad in grads[0]]
    lr = torch.tensor(0.01, device=device)
    optimizer = SOAP(params, lr=lr, eps=1e-3, precondition_frequency=3, max_grad_norm=1.0)
    for number, step in enumerate(grads):
        for param, grad in zip(params, step, strict=True):
            param.grad = grad.to(device, dtype) * (math.nan if number == 2 else 1)
        if device == "cuda" and number in (1, 2):
            with no_waiting():
                optimizer.step()
        else:
            optimizer.step()
    return torch.cat([param.detach().cpu().flatten().double() for param in params])


@pytest.mark.parametrize("width", [4, pytest.param(256, marks=pytest.mark.real_gpu)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-8), (torch.float32, 1e-2)])
def test_it_agrees_with_the_cpu_and_waits_only_for_new_bases(width, dtype, tolerance):
    grads = [[torch.randn(shape) for shape in ((width, width), (width, width), (width, 2), (3,))] for _ in range(6)]
    found = trained(grads, "cuda", dtype)
    expected = trained(grads, "cpu", torch.float64)
    assert (found - expected).norm() < tolerance * expected.norm()


def test_the_cpu_stands_in_for_a_decomposition_that_the_device_lacks(monkeypatch):
    real = torch.linalg.eigh

    def only_on_the_cpu(matrices):
        if not matrices.is_cpu:
            raise NotImplementedError
        return real(matrices)

    monkeypatch.setattr(torch.linalg, "eigh", only_on_the_cpu)
    grads = [[torch.randn(4, 4)] for _ in range(4)]
    torch.testing.assert_close(trained(grads, "cuda", torch.float64), trained(grads, "cpu", torch.float64))


@pytest.mark.real_gpu
def test_tf32_changes_no_bit():
    grads = [[torch.randn(256, 256)] for _ in range(6)]
    with tf32_allowed():
        found = trained(grads, "cuda", torch.float32)
    assert_identical(found, trained(grads, "cuda", torch.float32))


@pytest.mark.real_gpu
def test_a_graph_capture_is_refused():
    optimizer = SOAP([with_grad(torch.eye(3, device="cuda"))])
    optimizer.step()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.zeros(1, device="cuda")  # An empty graph gives a warning.
        with pytest.raises(RuntimeError, match="outside the graph"):
            optimizer.step()
