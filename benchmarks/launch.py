"""Starts real ranks over gloo, of one thread each, and times two steps against each other on them."""

import os
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist

from benchmarks.timing import keep_freed_memory

SECONDS, MIN_ROUNDS, IN_A_ROW = 8.0, 12, 5


def _run_rank(rank: int, size: int, store: str, work, results) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    keep_freed_memory()
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    result = work()
    if rank == 0:
        results.put(result)
    dist.barrier()
    dist.destroy_process_group()


def launch(work, size: int = 2):
    """Return what `work()` returns on the first rank."""
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_run_rank, (size, os.path.join(folder, "store"), work, results), size)
    return results.get()


def timed(step, steps: int = IN_A_ROW) -> float:
    """Several steps at a time, since unguarded ranks run ahead into the next one. The slowest rank counts."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    seconds = torch.tensor((time.perf_counter() - start) / steps, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def race(ours, theirs) -> tuple[float, float]:
    """Return our median time, and the median ratio of two turns that follow each other, in alternating order."""
    each = [timed(ours) + timed(theirs) for _ in range(2)][-1]
    rounds = [
        (timed(ours), timed(theirs)) if number % 2 else (timed(theirs), timed(ours))[::-1]
        for number in range(max(MIN_ROUNDS, int(SECONDS / IN_A_ROW / each)))
    ]
    return statistics.median(own for own, _ in rounds), statistics.median(other / own for own, other in rounds)
