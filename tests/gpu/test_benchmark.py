"""The GPU benchmark's logic, run on the CPU."""

import copy
import math

import pytest
import torch

from benchmarks import gpu
from benchmarks.peers import timm_adan
from surestep import Adan
from tests.support.operations import Operations
from tests.support.tensors import with_grad


def test_the_models_have_the_sizes_in_their_names():
    sizes = [sum(map(math.prod, shapes)) for shapes in gpu.SHAPES.values()]
    assert sizes == pytest.approx([124e6, 1.3e9], rel=0.015)


def test_the_batched_peer_computes_adan():
    param = with_grad(torch.randn(7, dtype=torch.float64))
    ours = Adan([param], weight_decay=0.01)
    ours.step()
    twin = copy.deepcopy(param)
    peer = gpu.BatchedAdan([twin], [copy.deepcopy(ours.state[param])])
    for _ in range(5):
        param.grad = twin.grad = torch.randn_like(param)
        ours.step()
        peer.step()
    torch.testing.assert_close(twin, param, rtol=0, atol=1e-15)


def test_the_batched_peer_takes_no_more_passes_than_timms():
    param = with_grad(torch.ones(3))
    ours, timm = Adan([param]), timm_adan()([param], weight_decay=0.01, foreach=True)
    ours.step()
    timm.step()
    passes = []
    for optimizer in (gpu.BatchedAdan([param], [ours.state[param]]), timm):
        with Operations() as operations:
            optimizer.step()
        passes.append(sum(name.startswith("_foreach") for name in operations.names))
    assert 0 < passes[0] <= passes[1]


def test_it_prints_each_size_or_why_not(monkeypatch, capsys):
    answers = {"is_available": True, "synchronize": None, "mem_get_info": (2**30, 2**30), "get_device_name": "no GPU"}
    with monkeypatch.context() as patch:
        # Only the benchmark gets these answers: torch itself asks too.
        fake = type("cuda", (), {name: lambda found=found: found for name, found in answers.items()})
        fake.empty_cache = torch.cuda.empty_cache
        patch.setattr(gpu, "torch", type("torch", (), {**vars(torch), "cuda": fake}))
        patch.setattr(gpu, "SHAPES", {"small": [(4, 3), (3,)], "large": [(2**40,)]})
        patch.setattr(gpu, "_COPY_BYTES", 64)
        patch.setattr(
            gpu, "race", lambda calls: {name: (call(), 1 if name == "ours" else 4)[1] for name, call in calls.items()}
        )
        gpu.main("cpu")
    printed = capsys.readouterr().out
    assert "| small, float32 | 100.00 ms | 4.0× (target 3.5×: met) | 4.00× |" in printed
    assert "| large, bfloat16 | not measured" in printed
