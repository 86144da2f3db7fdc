"""The torch backend is what MPS runs, and what a GPU falls back on: its operations must be batched."""

import pytest
import torch

from surestep import Adan, clip_grad_norm_, kernels
from surestep.kernels import reference
from tests.support.modes import host_reads
from tests.support.operations import Operations
from tests.support.tensors import with_grad


def adan(params):
    optimizer = Adan(params, lr=torch.tensor(0.1), weight_decay=0.1, max_grad_norm=1.0)
    optimizer.step()
    return optimizer.step


JOBS = {
    "adan": adan,
    "clip": lambda params: lambda: clip_grad_norm_(params, 1.0),
    "clip of order 3": lambda params: lambda: clip_grad_norm_(params, 1.0, norm_type=3),
    "norm per tensor": lambda params: lambda: kernels.TensorList([p.grad for p in params]).square_sums(per_tensor=True),
}


@pytest.mark.parametrize("job", JOBS)
def test_operations_do_not_grow_with_the_tensor_count(monkeypatch, job):
    monkeypatch.setenv("SURESTEP_BACKEND", "torch")
    assert_batched(job)


@pytest.mark.parametrize("job", JOBS)
def test_nor_do_they_without_float64(like_mps, job):
    assert_batched(job)


def assert_batched(job):
    counts = []
    for pairs in (5, 500):
        weights = [torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last) for _ in range(pairs)]
        params = [torch.nn.Parameter(weight) for weight in (*weights, *torch.randn(pairs, 3).bfloat16())]
        for param in params:
            param.grad = torch.randn_like(param)
        call = JOBS[job](params)
        with host_reads() as reads, Operations() as operations:
            call()
        assert reads == []
        counts.append(len(operations.names))
    assert 0 < counts[0] == counts[1]


def test_norms_of_neighbours_in_one_batch_do_not_mix():
    values = [[3e300, 4e300, 0], [3e-300, 0, 4e-300, 0], [3.0, 4, 0], [torch.nan, 1, 1], [], [torch.inf, 1, 1, 1]]
    grads = [with_grad(row, torch.float64).grad for row in values]
    found = reference.norms(kernels.TensorList(grads, fused=False).square_sums(per_tensor=True))
    assert found.tolist() == pytest.approx([5e300, 5e-300, 5, torch.nan, 0, torch.inf], rel=1e-15, abs=0, nan_ok=True)
