"""How long a checkpoint holds training up, and how loading grows with the number of tensors."""

import itertools
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import surestep
from benchmarks.timing import duration, print_table

ROUNDS = 5


def step_of(layers: int, width: int):
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    optimizer = surestep.AdamW(model.parameters(), 1e-6)
    step = surestep.TrainStep(model, optimizer, lambda m, x: m(x).square().mean(), max_grad_norm=1.0)
    step(x := torch.randn(8, width))
    return step, x


def timed(call, *arguments) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def pause_rows(folder: Path):
    (step, x), period = step_of(24, 2048), 20
    run = iter(surestep.Run(step, itertools.repeat(x), folder / "run", save_every=period, keep=1, progress=False))
    pauses, blocking, beside, alone = [], [], [], []
    next(run)
    while len(blocking) < ROUNDS:
        took, waited, since = timed(step, x), timed(next, run), step.steps % period
        if not since:
            pauses.append(waited)
        elif pauses:
            (beside if since <= 3 else alone if since >= period - 3 else []).append(took)
        if pauses and since == period - 1:
            blocking.append(timed(step.save, folder / "blocking"))
    run.close()
    pause, save, *steps = map(statistics.median, (pauses, blocking, beside, alone))
    yield duration(save), duration(pause), f"{pause / save:.0%}", *map(duration, steps)


def load_rows(folder: Path):
    for layers in (1000, 10_000):
        step, _ = step_of(layers, 2)
        step.save(folder / "many")
        seconds = min(timed(step.load, folder / "many") for _ in range(2))
        yield f"{2 * layers:,}", duration(seconds), duration(seconds / 2 / layers)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        header = ["save", "Run's pause", "Share", "A step during the write", "A step after it"]
        print_table("100M parameters with AdamW", header, pause_rows(Path(folder)))
        print_table("load", ["Tensors", "Time", "Per tensor"], load_rows(Path(folder)))
