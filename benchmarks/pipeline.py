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
from benchmarks.timing import duration, print_table
from surestep.cli.byte_model import as_tokens, byte_transformer, language_reference, next_byte_loss, sample

MICRO_BATCHES, ROWS, ROUNDS = 4, 16, 300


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


def own_stage():
    torch.manual_seed(0)
    return surestep.split_sequential(byte_transformer(), dist.get_world_size())[dist.get_rank()]


def guarded(x, y):
    stage = own_stage()
    optimizer = surestep.Adan(stage.parameters(), 1e-5, weight_decay=0.01)
    step = surestep.PipelineStep(stage, optimizer, next_byte_loss, micro_batches=MICRO_BATCHES)
    return lambda: step(x, target=y)


def bare(x, y):
    module = own_stage()
    stage = pipelining.PipelineStage(module, dist.get_rank(), dist.get_world_size(), torch.device("cpu"))
    schedule = pipelining.Schedule1F1B(stage, MICRO_BATCHES, next_byte_loss)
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


def run_rank(rank: int, size: int, store: str, results) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    batch = sample(as_tokens(language_reference()), ROWS, torch.manual_seed(0))
    steps = {"PipelineStep": guarded(*batch), "bare schedule": bare(*batch)}
    rounds = [{name: timed(step) for name, step in steps.items()} for _ in range(ROUNDS // 5 if size == 2 else 2)]
    times = {name: statistics.median(each[name] for each in rounds[1:]) for name in steps}
    for name, step in steps.items():
        with Traffic() as traffic:
            step()
        sent = torch.tensor([traffic.calls["send"], traffic.bytes["send"]])
        dist.all_reduce(sent)
        if rank == 0:
            # More ranks than cores would time the operating system's scheduler.
            speed = [duration(times[name]), f"{times['bare schedule'] / times[name]:.2f}×"] if size == 2 else ["", ""]
            collectives = f"{traffic.calls['collective']} ({traffic.bytes['collective']} B)"
            results.put([size, name, *speed, collectives, f"{sent[0]} ({sent[1]:,} B)"])
    dist.barrier()
    dist.destroy_process_group()


def rows():
    for size in (2, 4):
        results = torch.multiprocessing.get_context("spawn").SimpleQueue()
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(run_rank, (size, os.path.join(folder, "store"), results), size)
        while not results.empty():
            yield results.get()


def main() -> None:
    header = ["Ranks", "Step", "Time", "Against bare", "Collectives per step", "Sends per step, all ranks"]
    print_table("The demo's transformer in a 1F1B pipeline, 16 rows in 4 micro-batches", header, rows())
