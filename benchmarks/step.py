"""The whole guarded step, against unguarded loops."""

import itertools
import math
import os
import tempfile

import accelerate
import psutil
import torch
from torch import nn

import surestep
from benchmarks.timing import duration, print_table, race
from surestep.cli.byte_model import as_tokens, byte_transformer, language_reference, next_byte_loss, sample

ROWS = 64


def mlp(layers: int, width: int):
    def build():
        blocks = ((nn.Linear(width, width), nn.Tanh()) for _ in range(layers))
        model = nn.Sequential(*itertools.chain.from_iterable(blocks))
        for linear in model[::2]:  # torch's default would let a deep network's gradients sink into slow denormals.
            nn.init.orthogonal_(linear.weight)
        return model, (torch.randn(ROWS, width), torch.randn(ROWS, width)), nn.functional.mse_loss

    return build


def transformer():
    return byte_transformer(), sample(as_tokens(language_reference()), 16, torch.manual_seed(0)), next_byte_loss


MODELS = {
    "MLP, 4 layers of 64": mlp(4, 64),
    "MLP, 100 layers of 32": mlp(100, 32),
    "MLP, 8 layers of 1024": mlp(8, 1024),
    "the demo's transformer": transformer,
}
LR = 1e-5


def guarded(model, batch, loss_fn):
    step = surestep.TrainStep(
        model, surestep.Adan(model.parameters(), LR, weight_decay=0.01), lambda m, x, y: loss_fn(m(x), y)
    )
    return lambda: step(*batch)


def own_loop(model, batch, loss_fn):
    guard, (x, y) = surestep.Guard(model, surestep.Adan(model.parameters(), LR, weight_decay=0.01)), batch

    def step():
        guard.backward(loss_fn(model(x), y))
        guard.step()

    return step


def by_hand(model, batch, loss_fn):
    optimizer, (x, y) = torch.optim.AdamW(model.parameters(), LR, fused=True), batch

    def step():
        optimizer.zero_grad()
        loss_fn(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step


def with_accelerate(model, batch, loss_fn):
    accelerator, (x, y) = accelerate.Accelerator(cpu=True), batch
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), LR, fused=True))

    def step():
        optimizer.zero_grad()
        accelerator.backward(loss_fn(model(x), y))
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step


def speed_rows():
    for name, build in MODELS.items():
        times = race(
            {loop.__name__: loop(*build()) for loop in (guarded, by_hand, with_accelerate, own_loop)}, seconds=25
        )
        ours = times.pop("guarded")
        guard = times.pop("own_loop")
        yield name, duration(ours), *(f"{seconds / ours:.2f}×" for seconds in times.values()), f"{ours / guard:.2f}×"


def memory_rows():
    model, (x, y), loss_fn = mlp(4, 64)()
    with tempfile.TemporaryDirectory() as folder:
        options = {"loss_scale": surestep.DynamicScale(), "spike_threshold": "auto", "local_norm": True}
        optimizer, log = surestep.Adan(model.parameters()), os.path.join(folder, "log.jsonl")
        step = surestep.TrainStep(model, optimizer, lambda m, x, y: loss_fn(m(x), y), log=log, **options)
        resident = []
        for number in range(1, 10_001):
            step(x * (math.nan if number % 100 == 0 else 1), y)
            if number in (500, 5000, 10_000):
                resident.append(psutil.Process().memory_info().rss)
                yield f"{number:,}", f"{(resident[-1] - resident[0]) / 2**20:+.1f} MiB"


def main() -> None:
    header = [
        "Model",
        "TrainStep with Adan",
        "Against the hand-written loop",
        "Against Accelerate's loop",
        "Guard, against TrainStep",
    ]
    print_table("The whole step", header, speed_rows())
    print_table(
        "Memory over a run, one step in 100 skipped", ["Steps", "Resident memory, against step 500"], memory_rows()
    )
