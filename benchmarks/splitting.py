"""What micro-batches cost and save where the model's calls are split, and what "auto" costs while memory suffices."""

import itertools

import torch
from torch import nn

import surestep
from benchmarks.step import LR, MODELS
from benchmarks.timing import duration, other_work, print_table, race

MICRO_BATCHES = 8


def tower(width: int = 128, layers: int = 4) -> nn.Module:
    blocks = (nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True) for _ in range(layers))
    return nn.Sequential(nn.Embedding(256, width), *blocks, nn.AdaptiveAvgPool2d((1, width)), nn.Flatten())


def contrastive(model, queries, passages):
    left, right = (nn.functional.normalize(side(x)) for side, x in zip(model, (queries, passages), strict=True))
    return nn.functional.cross_entropy(20 * left @ right.T, torch.arange(len(left)))


def peak_bytes(train) -> int:
    """Return the most that one step has allocated at once, its gradients included."""
    with torch.profiler.profile(profile_memory=True) as profile:
        train()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def two_towers():
    batch = torch.randint(256, (2, 256, 32))
    steps = {}
    for count in (1, MICRO_BATCHES):
        model = nn.ModuleList([tower(), tower()])
        step = surestep.TrainStep(model, surestep.AdamW(model.parameters(), LR), contrastive, micro_batches=count)
        steps[str(count)] = lambda step=step: step(*batch)
    times = race(steps, seconds=20)
    peaks = {name: peak_bytes(train) for name, train in steps.items()}
    for name, seconds in times.items():
        memory = f"{peaks[name] / 2**20:.0f} MiB"
        yield name, duration(seconds), f"{seconds / times['1']:.2f}", memory, f"{peaks[name] / peaks['1']:.2f}"


def cost_of_auto():
    for name in ("MLP, 4 layers of 64", "the demo's transformer"):
        model, batch, loss_fn = MODELS[name]()
        step = surestep.TrainStep(model, surestep.AdamW(model.parameters(), LR), lambda m, x, y, f=loss_fn: f(m(x), y))

        def prepare(count: str, step=step) -> None:
            step.micro_batches = int(count) if count.isdigit() else count
            other_work()

        times = race(
            dict.fromkeys(("1", "auto"), lambda step=step, batch=batch: step(*batch)), seconds=15, before=prepare
        )
        yield name, duration(times["1"]), f"{times['auto'] / times['1'] - 1:.1%}"


def main() -> None:
    print_table("Two towers", ["Micro-batches", "Time", "Relative", "Peak memory", "Relative"], two_towers())
    print_table('"auto" while memory suffices', ["Model", "Unsplit", "Added"], cost_of_auto())
