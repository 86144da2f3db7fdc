"""A small run whose every bit depends on the data's order and on the random streams. Also a script, to be killed."""

import os
import random
import signal
import subprocess
import sys

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, WeightedRandomSampler

from surestep import AdamW, Run, TrainStep
from tests.support.launch import ROOT, environment
from tests.support.steps import mse, network


class Augmented(Dataset):
    def __init__(self, noise=1.0):
        self.noise = noise

    def __len__(self):
        return 20

    def __getitem__(self, index):
        x = torch.arange(3.0).mul(index).sin() + self.noise * (torch.rand(3) + random.random() + np.random.rand())
        return x, x.sum(0, keepdim=True)


class Stream(IterableDataset):
    def __iter__(self):
        return map(Augmented().__getitem__, random.sample(range(20), 20))


def stateful_loader(**options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(Augmented(not options), 4, shuffle=True, **options)


def weighted():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(Augmented(), 4, sampler=WeightedRandomSampler(range(1, 21), 20))


def accelerated():
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(DataLoader(Augmented(0), 4, shuffle=True), None, 1, 0, use_stateful_dataloader=True)


LOADERS = {
    "columns": lambda: [(rows[:, :3], rows[:1, 3]) for rows in torch.randn(5, 2, 4)],
    "weighted": weighted,
    "accelerated": accelerated,
    "list": lambda: list(DataLoader(Augmented(), 4)),
    "shuffled": lambda: DataLoader(Augmented(), 4, shuffle=True),
    "own generator": lambda: DataLoader(Augmented(), 4, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "workers": lambda: DataLoader(Augmented(), 4, shuffle=True, num_workers=2),
    "persistent workers": lambda: DataLoader(Augmented(0), 4, shuffle=True, num_workers=1, persistent_workers=True),
    "distributed sampler": lambda: DataLoader(data := Augmented(), 2, sampler=DistributedSampler(data, 2, 0)),
    "stream": lambda: DataLoader(Stream(), 4),
    "stateful": stateful_loader,
    "stateful workers": lambda: stateful_loader(num_workers=1),
}


def start(loader="shuffled", **options):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    model = network(0.3)
    optimizer = AdamW(model.parameters(), 0.05)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    return TrainStep(model, optimizer, mse, max_grad_norm=1.0, scheduler=schedule, **options), LOADERS.get(
        loader, loader
    )()


def train(folder, loader="shuffled", leave_at=None, **options):
    """`leave_at` is the number of the step after which the loop is left by `break`."""
    step, data = start(loader)
    for batch in Run(step, data, folder, **{"save_every": 1, "progress": False, **options}):
        step(*batch)
        if step.steps == leave_at:
            break
    return step.steps, step.state_dict()["model"]


def finish(run, step):
    for batch in run:
        step(*batch)
    return run


def kept(folder):
    return sorted(path.name.removeprefix("step-").lstrip("0") for path in folder.glob("step-*"))


def script(folder, name, at, **options):
    command = [sys.executable, "-m", __name__, str(folder), name, str(at)]
    return subprocess.Popen(command, cwd=ROOT, env=environment(), start_new_session=True, text=True, **options)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    folder, name, at = sys.argv[1:]
    step, data = start("workers")
    for batch in Run(step, data, folder, steps=14, save_every=3):
        if step.steps == int(at) and name == "wait":
            print("training", flush=True)
            sys.stdin.read()
        elif step.steps == int(at):
            os.killpg(0, getattr(signal, name))
        step(*batch)
