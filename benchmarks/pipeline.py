"""The pipeline step against torch's bare schedule, on real ranks over gloo with one thread each."""

import collections
import os
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch.distributed import pipelining
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import surestep
from benchmarks.step import MODELS
from benchmarks.timing import duration, print_table

MICRO_BATCHES, ROUNDS = 4, 40


class Traffic(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.bytes = collections.Counter(), collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d" and "recv" not in func.__name__:
            kind = "send" if "send" in func.__name__ else "collective"
            self.calls[kind] += 1
            self.bytes[kind] += sum(tensor.nbytes for tensor in tree_leaves(args[0]))
        return func(*args, **(kwargs or {}))


def own_stage(build):
    torch.manual_seed(0)
    model, (x, y), loss_fn = build()
    return surestep.split_sequential(model, dist.get_world_size())[dist.get_rank()], x, y, loss_fn


def guarded(stage, x, y, loss_fn):
    optimizer = surestep.AdamW(stage.parameters(), 1e-5)
    step = surestep.PipelineStep(stage, optimizer, loss_fn, micro_batches=MICRO_BATCHES)
    return lambda: step(x, target=y)


def bare(module, x, y, loss_fn):
    stage = pipelining.PipelineStage(module, dist.get_rank(), dist.get_world_size(), torch.device("cpu"))
    schedule = pipelining.Schedule1F1B(stage, MICRO_BATCHES, loss_fn)
    optimizer = torch.optim.AdamW(module.parameters(), 1e-5, fused=True)

    def step():
        optimizer.zero_grad()
        schedule.step(*[x] * stage.is_first, target=y if stage.is_last else None, return_outputs=False)
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()

    return step


def timed(step) -> float:
    """Several steps at a time, since bare stages run ahead into the next one."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(5):
        step()
    dist.barrier()
    return (time.perf_counter() - start) / 5


def traffic_of(step) -> list[str]:
    with Traffic() as traffic:
        step()
    sent = torch.tensor([traffic.calls["send"], traffic.bytes["send"]])
    dist.all_reduce(sent)
    return [f"{traffic.calls['collective']} ({traffic.bytes['collective']} B)", f"{sent[0]} ({sent[1]:,} B)"]


def run_rank(rank: int, size: int, store: str, results) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    speeds, traffic = [], []
    for name, build in MODELS.items():
        steps = {"PipelineStep": guarded(*own_stage(build)), "bare schedule": bare(*own_stage(build))}
        # More ranks than cores would time the operating system's scheduler.
        _, *rounds = ([timed(step) for step in steps.values()] for _ in range(ROUNDS if size == 2 else 1))
        if rounds:
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            speeds.append([name, duration(ours), f"{theirs / ours:.2f}×"])
        if "transformer" in name:
            traffic += [[size, label, *traffic_of(step)] for label, step in steps.items()]
    if rank == 0:
        results.put((speeds, traffic))
    dist.barrier()
    dist.destroy_process_group()


def launch(size: int):
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (size, os.path.join(folder, "store"), results), size)
    return results.get()


def main() -> None:
    speeds, traffic = launch(2)
    print_table("1F1B on 2 ranks, 4 micro-batches", ["Model", "PipelineStep", "Against the bare schedule"], speeds)
    header = ["Ranks", "Step", "Collectives, per rank", "Sends, all ranks"]
    print_table("Traffic per step, the demo's transformer", header, traffic + launch(4)[1])
