"""One rank's step among many, on torch's fake process group, whose collectives return at once."""

import contextlib
import itertools
import statistics
import time
import warnings
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import surestep
from benchmarks.timing import duration, print_table
from surestep.engine.engine import Engine

LAYOUTS = ("DDP", "DDP, Guard", "FSDP2", "HSDP", "pipeline", "pipeline, new shapes")
SIZES, STEPS = (16, 1024), 96


@contextlib.contextmanager
def fake_ranks(size: int):
    dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # With no other rank to answer, the numbers mean nothing.
            yield
    finally:
        dist.destroy_process_group()


def built(layout: str, **options):
    """Return a function that takes a step. The pipeline has one stage, since no other would answer."""
    size = dist.get_world_size()
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(8)))
    x, y = torch.randn(2, 8, 16)
    if layout.startswith("DDP"):
        model = nn.parallel.DistributedDataParallel(model)
        model.register_comm_hook(None, noop_hook)  # The fake group returns no bucket.
    elif not layout.startswith("pipeline"):
        shape = (size,) if layout == "FSDP2" else (size // 8, 8)
        fully_shard(model, mesh=init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :]))
    optimizer = surestep.AdamW(model.parameters(), 1e-5)
    options = {"max_grad_norm": 1.0, **options}
    if layout.startswith("pipeline"):
        mesh = init_device_mesh("cpu", (1, size), mesh_dim_names=("pp", "dp"))
        pipeline = surestep.PipelineStep(model, optimizer, nn.functional.mse_loss, mesh=mesh, **options)
        rows = itertools.repeat(len(x)) if layout == "pipeline" else itertools.count(1)
        return lambda: pipeline((batch := x[:1].expand(next(rows), -1)), target=batch)
    if layout == "DDP, Guard":
        guard = surestep.Guard(model, optimizer, **options)
        return lambda: (guard.backward(nn.functional.mse_loss(model(x), y)), guard.step())[1]
    step = surestep.TrainStep(model, optimizer, lambda m, x, y: nn.functional.mse_loss(m(x), y), **options)
    return lambda: step(x, y)


class Traffic(NamedTuple):
    collectives: int
    bytes: int


class _Watch(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        # Gradients and shards are float32, and belong to the engine.
        if func.namespace == "c10d" and any(tensor.dtype != torch.float32 for tensor in tensors):
            self.sizes.append(max(tensor.nbytes for tensor in tensors))
        return func(*args, **(kwargs or {}))


def traffic_of(step, steps: int = 24) -> Traffic:
    """Return the most in any of these steps. The replicas compare a slice in one of them."""
    found = []
    step(), step()  # DDP sorts its buckets in the second.
    for _ in range(steps):
        with _Watch() as watch:
            step()
        found.append(Traffic(len(watch.sizes), sum(watch.sizes)))
    return max(found)


def seconds_of(step) -> tuple[float, float]:
    """Return the medians of the whole step, and of the verdict with its collective."""
    whole, verdicts, measure = [], [], Engine.measure

    def timed(times, function, *arguments):
        start = time.perf_counter()
        result = function(*arguments)
        times.append(time.perf_counter() - start)
        return result

    with mock.patch.object(Engine, "measure", lambda *arguments: timed(verdicts, measure, *arguments)):
        for _ in range(STEPS):
            timed(whole, step)
    return statistics.median(whole), statistics.median(verdicts)


def rows():
    for layout in LAYOUTS:
        for size in SIZES:
            with fake_ranks(size):
                traffic = traffic_of(step := built(layout))
                yield [
                    layout,
                    f"{size:,}",
                    f"{traffic.collectives}, of {traffic.bytes} B",
                    *map(duration, seconds_of(step)),
                ]


def main() -> None:
    torch.set_num_threads(1)
    print_table(
        "One rank of many", ["Layout", "Ranks", "The guard's collectives", "Step", "Of that, the verdict"], rows()
    )
