"""Clipping and the update inside CUDA graphs."""

import functools
import gc
import math

import pytest
import torch

from surestep import AdamW, Adan, Muon, clip_grad_norm_
from tests.support.tensors import FLOATS, assert_identical, with_grad

pytestmark = [pytest.mark.cuda, pytest.mark.real_gpu]

KINDS = {
    "Adan": functools.partial(Adan, fused=True),
    "Adan, torch operations": functools.partial(Adan, fused=False),
    "AdamW": functools.partial(AdamW, fused=True),
    "AdamW, 8 bits": functools.partial(AdamW, fused=True, state_bits=8),
    "Muon": Muon,
}


class Run:
    """A whole step whose inputs and learning rate are at fixed addresses."""

    def __init__(self, dtype, free_gradients, kind):
        self.inputs = [torch.ones(size, dtype=dtype, device="cuda") for size in ((3,), (177, 113))]
        self.params = [torch.nn.Parameter(torch.ones_like(x)) for x in self.inputs]
        self.lr, self.free_gradients = torch.tensor(0.01, device="cuda"), free_gradients
        self.optimizer = KINDS[kind](self.params, lr=self.lr, weight_decay=0.1, max_grad_norm=1.0)
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            self.step()
        torch.cuda.synchronize()

    def step(self):
        self.optimizer.zero_grad(set_to_none=self.free_gradients)
        sum((param * x).sum() for param, x in zip(self.params, self.inputs, strict=True)).backward()
        self.norm = clip_grad_norm_(self.params, 5.0)
        self.optimizer.step()

    def results(self):
        return self.norm, self.params, [self.optimizer.state[param] for param in self.params]


def disturb_the_tables(monkeypatch):
    """Drop every table that no graph holds, and write over the memory that this frees."""
    with monkeypatch.context() as patch:
        patch.setattr("surestep.kernels.triton_gpu.tables._CACHE_BYTES", 0)
        clip_grad_norm_(with_grad(torch.ones(7, device="cuda")), 1.0)
    gc.collect()
    return [torch.zeros(8, **where) for where in ({"device": "cuda"}, {"pin_memory": True}) for _ in range(200)]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("free_gradients", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_replays_match_eager_steps(monkeypatch, dtype, free_gradients, kind):
    eager, captured, graph = (
        Run(dtype, free_gradients, kind),
        Run(dtype, free_gradients, kind),
        torch.cuda.CUDAGraph(),
    )
    with torch.cuda.graph(graph):
        captured.step()
    _alive = disturb_the_tables(monkeypatch)
    for index, size in enumerate([1.0, 1e-3, math.inf, 2.0]):
        inputs = [torch.randn_like(x) * size for x in eager.inputs]
        for run in (eager, captured):
            run.lr.fill_(0.01 / (index + 1))
            torch._foreach_copy_(run.inputs, inputs)
        eager.step()
        graph.replay()
        assert_identical(captured.results(), eager.results())
    assert captured.optimizer.state[captured.params[0]]["step"] == 4


@pytest.mark.parametrize(("warm", "message"), [(False, "run one step"), (True, "on the CPU")])
def test_what_a_graph_would_get_wrong_is_refused(warm, message):
    param = with_grad(torch.ones(3, device="cuda"))
    optimizer = Adan([param], lr=torch.tensor(0.1))
    clip_grad_norm_(param, 1.0)
    if warm:
        optimizer.step()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        param.grad.mul_(2)  # torch warns about an empty graph.
        with pytest.raises(RuntimeError, match=message):
            optimizer.step()
