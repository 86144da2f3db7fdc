"""A model that Muon's first release sorted otherwise in every way, and a run of it."""

import torch
from torch import nn

from surestep import Muon, TrainStep


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1 = nn.Parameter(torch.randn(2, 4, 3) / 2)
        self.w2 = nn.Parameter(torch.randn(2, 3, 4) / 2)

    def forward(self, x):
        return x + ((x @ self.w1).tanh() @ self.w2).mean(0)


class AdaptedTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Embedding(6, 4)
        self.a = nn.Parameter(torch.randn(6, 2))
        self.b = nn.Parameter(torch.randn(2, 4))

    def forward(self, tokens):
        return self.base(tokens) + self.a[tokens] @ self.b


class HeadFirst(nn.Module):
    """Its head has the shape of its hidden layer, so that their states could be mixed up."""

    def __init__(self):
        super().__init__()
        self.out = nn.Linear(4, 4)
        self.words = AdaptedTable()
        self.moe = Mixture()
        self.norm = nn.LayerNorm(4)
        self.middle = nn.Linear(4, 4)

    def forward(self, tokens):
        return self.out(self.norm(self.middle(self.moe(self.words(tokens)))))


def build(seed=0):
    torch.manual_seed(seed)
    model = HeadFirst()
    optimizer = Muon(model, lr=0.02)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    step = TrainStep(model, optimizer, lambda m, x: (m(x) - 1).square().mean(), max_grad_norm=1.0, scheduler=scheduler)
    return model, optimizer, step


def train(step, count):
    for _ in range(count):
        step(torch.arange(6))
