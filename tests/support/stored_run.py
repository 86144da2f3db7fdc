"""The script behind the stored samples of a Run's folder. All ranks get the same batches."""

import torch
from torch import nn

from surestep import AdamW, Run, TrainStep

DATA = list(torch.arange(24.0, dtype=torch.float64).sin().view(3, 4, 2))


class Counter:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def train(folder, steps, wrap=lambda model: model, validates=False):
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Tanh(), nn.Linear(2, 1)).double()
    for number, param in enumerate(model.parameters()):
        nn.init.constant_(param, 0.25 * (number + 1))
    wrapped = wrap(model)
    optimizer = AdamW(model[2].parameters(), 0.1)
    options = {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5), "max_grad_norm": 1.0, "ema": 0.5}
    step = TrainStep(wrapped, optimizer, lambda model, x: model(x).square().mean(), **options)
    counter = Counter()
    validation = {"validate": lambda: abs(step.steps - 2), "validate_every": 1, "patience": 5} if validates else {}
    run = Run(step, DATA, folder, steps=steps, stateful={"counter": counter}, include_frozen=False, **validation)
    for x in run:
        step(x)
        counter.count += 1
    return run, step, counter
