"""`compile=True`, against the same step uncompiled and against a plain loop under `torch.compile`."""

import itertools
import json
import math
import os
import resource
import subprocess
import sys
import tempfile
import time

import torch
from torch import nn

import surestep
from benchmarks import step
from benchmarks.timing import duration, print_table, race
from examples import potential


def burgers_loss(model, x, t):
    x, t = x.requires_grad_(), t.requires_grad_()
    u = model(torch.cat([x, t], 1))
    u_x, u_t = torch.autograd.grad(u.sum(), (x, t), create_graph=True)
    (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)
    return (u_t + u * u_x - 0.01 / math.pi * u_xx).square().mean()


def burgers(points):
    def build():
        hidden = ((nn.Linear(*pair), nn.Tanh()) for pair in itertools.pairwise([2, 20, 20, 20, 20]))
        model = nn.Sequential(*itertools.chain.from_iterable(hidden), nn.Linear(20, 1))
        return model, burgers_loss, [(2 * torch.rand(points, 1) - 1, torch.rand(points, 1))]

    return build


def clusters():
    batches = [(potential.random_batch(8, torch.default_generator),) for _ in range(7)]
    return potential.Potential(), potential.loss_fn, batches


def first_order(name):
    def build():
        model, batch, loss_fn = step.MODELS[name]()
        return model, lambda m, x, y: loss_fn(m(x), y), [batch]

    return build


FIRST_ORDER = {name: first_order(name) for name in ("MLP, 4 layers of 64", "the demo's transformer")}
PROBLEMS = {
    "Burgers, 256 points": burgers(256),
    "Burgers, 8,000 points": burgers(8000),
    "energies and forces": clusters,
    **FIRST_ORDER,
}


def guarded(name, compile):
    torch.manual_seed(0)
    model, loss_fn, batches = PROBLEMS[name]()
    optimizer = surestep.AdamW(model.parameters(), step.LR)
    train = surestep.TrainStep(model, optimizer, loss_fn, max_grad_norm=1.0, compile=compile)
    endless = itertools.cycle(batches)
    return lambda: train(*next(endless))


def plain_compiled(name):
    """The loss is compiled with the model, which is the fastest plain form."""
    model, loss_fn, (batch,) = PROBLEMS[name]()
    optimizer, compiled = step.torch_adamw(model.parameters(), step.LR), torch.compile(loss_fn)

    def train():
        optimizer.zero_grad()
        compiled(model, *batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return train


def speed_rows(names=PROBLEMS, seconds=20):
    for name in names:
        torch.compiler.reset()
        loops = {"eager": guarded(name, False), "compiled": guarded(name, True)}
        times = race(loops | ({"plain": plain_compiled(name)} if name in FIRST_ORDER else {}), seconds=seconds)
        ratios = {key: f"{time / times['compiled']:.2f}×" for key, time in times.items()}
        bursts = {key: lambda loop=loop: [loop() for _ in range(20)] for key, loop in loops.items()}
        eager, compiled = race(bursts, seconds=seconds / 2).values()
        yield name, duration(times["eager"]), ratios["eager"], ratios.get("plain", ""), f"{eager / compiled:.2f}×"


def _start_up(name, compile):
    """Print the seconds of a new process's first ten steps, and its peak memory in MiB."""
    torch.set_num_threads(2)
    guarded(name, False)()  # The optimizer's own kernels are not the subject.
    start = time.perf_counter()
    train = guarded(name, compile)
    for _ in range(10):
        train()
    print(json.dumps([time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]))


def start_up_rows(names=PROBLEMS):
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            # Inductor keeps its compiled headers in the temporary folder, outside its cache.
            variables, found = os.environ | {"TORCHINDUCTOR_CACHE_DIR": folder, "TMPDIR": folder}, []
            for compile in (False, True, True):
                command = [sys.executable, "-c", f"import {__name__} as m; m._start_up({name!r}, {compile})"]
                found.append(json.loads(subprocess.run(command, env=variables, capture_output=True, check=True).stdout))
        (_, eager), (first, compiling), (second, cached) = found
        memory = (f"{size:.0f} MiB" for size in (eager, compiling, cached))
        yield name, f"{first:.0f} s", f"{second:.1f} s, or {second / first:.0%}", *memory


def main() -> None:
    header = ["Work", "Uncompiled", "compile=True", "Against a plain loop under torch.compile", "Back to back"]
    print_table("The whole compiled step", header, speed_rows())
    header = ["Work", "First process", "Second process", "Peak memory, uncompiled", "First", "Second"]
    print_table("The first ten steps", header, start_up_rows())
