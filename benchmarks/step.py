"""The whole guarded step, against unguarded loops with the same algorithm."""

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


def mlp(layers: int, width: int, batch_norm: bool = False):
    def build():
        blocks = ((nn.Linear(width, width), *[nn.BatchNorm1d(width)] * batch_norm, nn.Tanh()) for _ in range(layers))
        model = nn.Sequential(*itertools.chain.from_iterable(blocks))
        # torch's default would let a deep network's gradients sink into slow denormals.
        for linear in model[:: 2 + batch_norm]:
            nn.init.orthogonal_(linear.weight)
        return model, (torch.randn(ROWS, width), torch.randn(ROWS, width)), nn.functional.mse_loss

    return build


def transformer():
    return byte_transformer(), sample(as_tokens(language_reference()), 16, torch.manual_seed(0)), next_byte_loss


MODELS = {
    "MLP, 4 layers of 64": mlp(4, 64),
    "the same with BatchNorm": mlp(4, 64, batch_norm=True),
    "MLP, 100 layers of 32": mlp(100, 32),
    "MLP, 8 layers of 1024": mlp(8, 1024),
    "the demo's transformer": transformer,
}
LR = 1e-5


def torch_adamw(params, lr):
    return torch.optim.AdamW(params, lr, fused=True)


def guarded(model, batch, loss_fn, make=None, **options):
    optimizer = (make or surestep.AdamW)(model.parameters(), LR)
    step = surestep.TrainStep(model, optimizer, lambda m, x, y: loss_fn(m(x), y), max_grad_norm=1.0, **options)
    return lambda: step(*batch)


def own_loop(model, batch, loss_fn):
    guard = surestep.Guard(model, surestep.AdamW(model.parameters(), LR), max_grad_norm=1.0)
    x, y = batch

    def step():
        guard.backward(loss_fn(model(x), y))
        guard.step()

    return step


def on_torch_adamw(model, batch, loss_fn):
    return guarded(model, batch, loss_fn, torch_adamw)


def by_hand(model, batch, loss_fn):
    optimizer, (x, y) = torch_adamw(model.parameters(), LR), batch

    def step():
        optimizer.zero_grad()
        loss_fn(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step


def with_accelerate(model, batch, loss_fn):
    accelerator, (x, y) = accelerate.Accelerator(cpu=True), batch
    model, optimizer = accelerator.prepare(model, torch_adamw(model.parameters(), LR))

    def step():
        optimizer.zero_grad()
        accelerator.backward(loss_fn(model(x), y))
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step


def speed_rows(names=MODELS, seconds=25):
    for name in names:
        loops = (by_hand, guarded, own_loop, on_torch_adamw, with_accelerate)
        plain, *others = race({loop.__name__: loop(*MODELS[name]()) for loop in loops}, seconds=seconds).values()
        yield name, duration(plain), *(f"{plain / seconds:.2f}×" for seconds in others)


def buffer_rows():
    def with_table(kind):
        model, batch, loss_fn = mlp(4, 64)()
        if kind != "none":
            model.register_buffer("table", torch.randn(25_000_000))
        return guarded(model, batch, loss_fn)

    times = race({kind: with_table(kind) for kind in ("none", "100 MB")})
    return [(kind, duration(seconds)) for kind, seconds in times.items()]


def memory_rows():
    model, (x, y), loss_fn = mlp(4, 64)()
    with tempfile.TemporaryDirectory() as folder:
        options = {"loss_scale": surestep.DynamicScale(), "spike_threshold": "auto", "local_norm": True}
        optimizer, log = surestep.AdamW(model.parameters()), os.path.join(folder, "log.jsonl")
        step = surestep.TrainStep(
            model, optimizer, lambda m, x, y: loss_fn(m(x), y), max_grad_norm=1.0, log=log, **options
        )
        resident = []
        for number in range(1, 10_001):
            step(x * (math.nan if number % 100 == 0 else 1), y)
            if number in (500, 5000, 10_000):
                resident.append(psutil.Process().memory_info().rss)
                yield f"{number:,}", f"{(resident[-1] - resident[0]) / 2**20:+.1f} MiB"


def main() -> None:
    header = ["Model", "Plain loop", "TrainStep", "Guard", "TrainStep on torch's AdamW", "Accelerate's loop"]
    print_table("The whole step, against a plain loop", header, speed_rows())
    print_table("The small MLP with a constant buffer of 100 MB", ["Buffer", "TrainStep"], buffer_rows())
    print_table(
        "Memory over a run, one step in 100 skipped", ["Steps", "Resident memory, against step 500"], memory_rows()
    )
