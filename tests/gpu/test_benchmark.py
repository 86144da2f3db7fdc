"""The GPU benchmark's logic, run on the CPU."""

import copy
import functools
import math
import re

import pytest
import torch

from benchmarks import gpu, timing
from benchmarks.peers import timm_adan
from surestep import AdamW, Adan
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


class CountingClock:
    now = 0.0

    def perf_counter(self):
        self.now += 1e-4
        return self.now

    def charging(self, function, seconds):
        @functools.wraps(function)
        def charged(*args, **kwargs):
            self.now += seconds
            return function(*args, **kwargs)

        return charged


def test_it_prints_what_it_timed_or_why_not(monkeypatch, capsys):
    """The optimizers and the timing run for real, on a clock that each call of an optimizer advances."""
    answers = {"is_available": True, "synchronize": None, "mem_get_info": (2**30, 2**30), "get_device_name": "no GPU"}
    # Only the benchmark gets these answers: torch itself asks too.
    fake = type("cuda", (), {name: lambda found=found: found for name, found in answers.items()})
    fake.empty_cache = torch.cuda.empty_cache
    monkeypatch.setattr(gpu, "torch", type("torch", (), {**vars(torch), "cuda": fake}))
    monkeypatch.setattr(gpu, "SHAPES", {"small": [(4, 3), (3,), (2, 5)], "large": [(2**40,)]})
    monkeypatch.setattr(gpu, "_COPY_BYTES", 64)
    monkeypatch.setattr(gpu, "race", functools.partial(gpu.race, seconds=0, min_rounds=1))
    clock = CountingClock()
    monkeypatch.setattr(timing, "time", clock)
    for owner, seconds in ((Adan, 0.002), (gpu.BatchedAdan, 0.006), (torch.optim.AdamW, 0.003), (AdamW, 0.002)):
        monkeypatch.setattr(owner, "step", clock.charging(owner.step, seconds))
    gpu.main("cpu")
    printed = capsys.readouterr().out
    assert re.search(r"\| small, float32 \| 2\.0\d ms \| 3\.0× \(target 3\.5×: MISSED\) \| 1\.[45]\d× \|", printed), (
        printed
    )
    assert "| large, bfloat16 | not measured" in printed
    assert re.search(r"\| AdamW, float32 \| 2\.0\d ms \| 1\.[45]\d× \(target 1\.20×: met\)", printed)
    assert "| Muon, the blocks' matrices |" in printed
    assert "| SOAP, the blocks' matrices |" in printed
