"""How soon each optimizer reaches tuned AdamW's force error on `examples/potential.py`, on one thread."""

import functools
import itertools
import statistics

import torch

import surestep
from benchmarks.timing import duration, print_table, race
from benchmarks.tuning import best_rate
from examples import potential

STEPS = 3000
SHORTER = (350, 500, 700, 1000, 1400, 2000, STEPS)
TUNING_SEED = 0
SEEDS = (1, 2, 3)
FIRST_RATE = 2e-2
BETAS = {"AdamW": [(0.9, 0.999), (0.9, 0.95), (0.98, 0.999)], "Muon": [(0.9, 0.95)], "SOAP": [(0.95, 0.95)]}
OPTIMIZERS = {
    "AdamW": lambda model, lr, betas: surestep.AdamW(model.parameters(), lr, betas, weight_decay=0),
    "Muon": lambda model, lr, betas: surestep.Muon(model, lr, weight_decay=0, adamw_betas=betas),
    "SOAP": lambda model, lr, betas: surestep.SOAP(model.parameters(), lr, betas),
}


@functools.cache
def data(seed):
    generator = torch.Generator().manual_seed(seed)
    return [[potential.random_batch(8, generator) for _ in range(count)] for count in (10, 100)]


def trainer(name, lr, betas, seed, steps, *, compile=False):
    torch.manual_seed(seed)
    model = potential.Potential()
    step = potential.build_step(model, OPTIMIZERS[name](model, lr, betas), steps, compile=compile)
    batches = itertools.cycle(data(seed)[1])
    return step, lambda: step(next(batches))


@functools.cache
def force_error(name, lr, betas, seed, steps):
    step, train = trainer(name, lr, betas, seed, steps)
    for _ in range(steps):
        train()
    return potential.held_out_errors(step, data(seed)[0])["force"]


def tuned(name, steps):
    """Return the best rate and betas on the tuning seed, and their errors on the other seeds."""
    betas = min(BETAS[name], key=lambda betas: force_error(name, FIRST_RATE, betas, TUNING_SEED, steps))
    lr = best_rate(lambda lr: force_error(name, lr, betas, TUNING_SEED, steps), FIRST_RATE)
    return lr, betas, [force_error(name, lr, betas, seed, steps) for seed in SEEDS]


def shortest_runs():
    """Each length is a run of its own, with its own schedule and tuning."""
    found = {"AdamW": (STEPS, *tuned("AdamW", STEPS))}
    target = found["AdamW"][-1]
    for name in ("SOAP", "Muon"):
        for steps in SHORTER:
            found[name] = (steps, *tuned(name, steps))
            if all(average(found[name][-1]) <= average(target) for average in (statistics.mean, statistics.median)):
                break
    return found


def step_times(*, compile):
    steps = {name: trainer(name, FIRST_RATE, BETAS[name][0], TUNING_SEED, 10**6, compile=compile)[1] for name in BETAS}
    return race(steps, seconds=8, cycle=10)


def rows():
    times = [step_times(compile=compile) for compile in (True, False)]
    for name, (steps, lr, betas, errors) in shortest_runs().items():
        error = f"{statistics.mean(errors):.4f} ({min(errors):.4f} to {max(errors):.4f})"
        speeds = (f"{duration(each[name])}, {STEPS * each['AdamW'] / (steps * each[name]):.1f}×" for each in times)
        yield name, lr, betas, steps, error, *speeds


def main() -> None:
    torch.set_num_threads(1)
    header = ["Optimizer", "lr", "betas", "Steps", "Force error", "Compiled: a step, and how much sooner", "Uncompiled"]
    print_table("Held-out force error: mean (range) over three seeds", header, rows())
