"""How soon each optimizer reaches tuned AdamW's force error on `examples/potential.py`, on one thread."""

import functools
import itertools
import statistics

import torch

import surestep
from benchmarks.timing import duration, print_table, race
from examples import potential

STEPS = 3000
SHORTER = (250, 350, 500, 700, 1000, 1400, 2000, STEPS)
TUNING_SEED = 0
SEEDS = (1, 2, 3)
FIRST_RATE = 2e-2
BETAS = {"AdamW": [(0.9, 0.999), (0.9, 0.95), (0.95, 0.99)], "Muon": [(0.9, 0.95)], "SOAP": [(0.95, 0.95)]}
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
