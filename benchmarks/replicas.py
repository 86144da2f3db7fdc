"""The step under DDP and FSDP2 against a bare loop, on two real ranks over gloo with one thread each."""

import os
import statistics
import sys
import tempfile
import time
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from benchmarks.step import MODELS, by_hand, guarded
from benchmarks.timing import duration, keep_freed_memory, print_table
from surestep.guard.drift import Drift

SECONDS, MIN_ROUNDS, IN_A_ROW = 4.0, 10, 5
UNITS = 4
CYCLE = 192  # Steps in which every weight is compared once.


def sharded(model):
    """Up to four units of consecutive layers, and the root."""
    layers = list(model)
    size = -(-len(layers) // UNITS)
    units = [nn.Sequential(*layers[start : start + size]) for start in range(0, len(layers), size)]
    return fully_shard(nn.Sequential(*map(fully_shard, units)))


WRAPPERS = {"DDP": DistributedDataParallel, "FSDP2": sharded}


def built(build, wrap):
    torch.manual_seed(0)
    model, batch, loss_fn = build()
    return wrap(model), [tensor.roll(dist.get_rank(), 0) for tensor in batch], loss_fn


def timed(step, steps=IN_A_ROW) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    return (time.perf_counter() - start) / steps


def race(ours, theirs) -> tuple[float, float]:
    """Return our median time, and the median ratio of two turns that follow each other."""
    each = torch.tensor([timed(ours) + timed(theirs) for _ in range(2)][-1])
    dist.broadcast(each, 0)
    rounds = [(timed(ours), timed(theirs)) for _ in range(max(MIN_ROUNDS, int(SECONDS / IN_A_ROW / each)))]
    return statistics.median(own for own, _ in rounds), statistics.median(other / own for own, other in rounds)


def share_of_the_checksum(step) -> float:
    """Timed inside a whole cycle of real steps, where its code is as cold as in training."""
    spent, compare = [], Drift.note_for_verdict

    def measured(*arguments):
        start = time.perf_counter()
        result = compare(*arguments)
        spent.append(time.perf_counter() - start)
        return result

    with mock.patch.object(Drift, "note_for_verdict", measured):
        seconds = timed(step, CYCLE)
    return statistics.mean(spent) / seconds


def run_rank(rank: int, store: str, results) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    keep_freed_memory()
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    rows = []
    for name, build in MODELS.items():
        row = [name]
        for wrap in WRAPPERS.values():
            seconds, ratio = race(ours := guarded(*built(build, wrap)), by_hand(*built(build, wrap)))
            row += [duration(seconds), f"{ratio:.2f}×"]
            if wrap is DistributedDataParallel:
                row.append(f"{share_of_the_checksum(ours):.2%}")
        rows.append(row)
    if rank == 0:
        results.put(rows)
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (os.path.join(folder, "store"), results), 2)
    header = ["Model", "DDP", "Against the bare loop", "Of that, the checksum", "FSDP2", "Against the bare loop"]
    print_table("TrainStep on 2 ranks", header, results.get())
