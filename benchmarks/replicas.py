"""The step under DDP and FSDP2 against a bare loop, on two real ranks over gloo with one thread each."""

import functools
import time
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from benchmarks.launch import launch, race, timed
from benchmarks.step import MODELS, by_hand, guarded
from benchmarks.timing import duration, print_table
from surestep.plugins.drift import ReplicaDrift

UNITS = 4
CYCLE = 192  # Steps in which every weight is compared once.


def sharded(model):
    """Up to four units of consecutive layers, and the root."""
    layers = list(model)
    size = -(-len(layers) // UNITS)
    units = [nn.Sequential(*layers[start : start + size]) for start in range(0, len(layers), size)]
    return fully_shard(nn.Sequential(*map(fully_shard, units)))


def built(build, wrap):
    torch.manual_seed(0)
    model, batch, loss_fn = build()
    return wrap(model), [tensor.roll(dist.get_rank(), 0) for tensor in batch], loss_fn


def share_of_the_checksum(step) -> float:
    """Timed inside a whole cycle of real steps, where its code is as cold as in training."""
    spent = []

    def measured(method):
        def call(*arguments):
            start = time.perf_counter()
            result = method(*arguments)
            spent.append(time.perf_counter() - start)
            return result

        return call

    methods = {name: measured(getattr(ReplicaDrift, name)) for name in ("contribute", "on_record")}
    with mock.patch.multiple(ReplicaDrift, **methods):
        seconds = timed(step, CYCLE)
    return sum(spent) / CYCLE / seconds


def rows(wrap) -> list[list[str]]:
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    found = []
    for name, build in MODELS.items():
        seconds, ratio = race(ours := guarded(*built(build, wrap)), by_hand(*built(build, wrap)))
        checksum = [f"{share_of_the_checksum(ours):.2%}"] if wrap is DistributedDataParallel else []
        found.append([name, duration(seconds), f"{ratio:.2f}×", *checksum])
    return found


def main() -> None:
    header = ["Model", "TrainStep", "Against the bare loop"]
    with_ddp = launch(functools.partial(rows, DistributedDataParallel))
    print_table("DDP on 2 ranks", [*header, "The checksum's share"], with_ddp)
    print_table("FSDP2 on 2 ranks", header, launch(functools.partial(rows, sharded)))
