"""The pipeline step against torch's bare schedule, on real ranks over gloo with one thread each."""

import collections

import torch
import torch.distributed as dist
from torch.distributed import pipelining
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import surestep
from benchmarks.launch import launch, race
from benchmarks.step import MODELS, transformer
from benchmarks.timing import duration, print_table

MICRO_BATCHES = 4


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
    step = surestep.PipelineStep(stage, optimizer, loss_fn, max_grad_norm=1.0, micro_batches=MICRO_BATCHES)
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


def traffic_of(step) -> list[str]:
    with Traffic() as seen:
        step()
    sent = torch.tensor([seen.calls["send"], seen.bytes["send"]])
    dist.all_reduce(sent)
    return [f"{seen.calls['collective']} ({seen.bytes['collective']} B)", f"{sent[0]} ({sent[1]:,} B)"]


def speeds() -> list[list[str]]:
    races = {name: race(guarded(*own_stage(build)), bare(*own_stage(build))) for name, build in MODELS.items()}
    return [[name, duration(seconds), f"{ratio:.2f}×"] for name, (seconds, ratio) in races.items()]


def traffic() -> list[list[object]]:
    steps = {"PipelineStep": guarded(*own_stage(transformer)), "bare schedule": bare(*own_stage(transformer))}
    for step in [*steps.values()] * 3:
        step()
    return [[dist.get_world_size(), label, *traffic_of(step)] for label, step in steps.items()]


def main() -> None:
    # More ranks than cores would time the operating system's scheduler.
    header = ["Model", "PipelineStep", "Against the bare schedule"]
    print_table("1F1B on 2 ranks, 4 micro-batches", header, launch(speeds))
    header = ["Ranks", "Step", "Collectives, per rank", "Sends, all ranks"]
    print_table("Traffic per step, the demo's transformer", header, launch(traffic) + launch(traffic, 4))
