"""Solve the viscous Burgers equation with a physics-informed network: Adan first, then a quasi-Newton method.

    u_t + u·u_x = ν·u_xx  on [-1, 1] × [0, 1],  u(x, 0) = -sin πx,  u(±1, t) = 0,  ν = 0.01/π

    python examples/burgers_pinn.py            # SSBroyden
    python examples/burgers_pinn.py --compare  # then torch's LBFGS from the same weights, with as many evaluations
    python examples/burgers_pinn.py --quick    # a few seconds

The plot needs matplotlib: pip install "surestep[plot]".
"""

import argparse
import copy
import itertools
import math
from dataclasses import dataclass, field
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from rich.progress import Progress
from torch import Tensor, nn

from surestep import Adan
from surestep.optim.quasi_newton import SSBroyden

NU = 0.01 / math.pi
ITERATIONS_PER_STEP = 50
STEPS_PER_SAMPLE = 10


def exact_solution(x: Tensor, t: Tensor) -> Tensor:
    """The Cole–Hopf solution: a weighted mean of the initial values. The trapezoid rule is exact to rounding here."""
    z = torch.linspace(-12, 12, 241, dtype=x.dtype)
    y = x[..., None] - (4 * NU * t[..., None]).sqrt() * z
    weights = (-(z**2) - torch.cos(math.pi * y) / (2 * math.pi * NU)).softmax(-1)
    return -(weights * torch.sin(math.pi * y)).sum(-1)


class Solution(nn.Module):
    """u = -sin πx + t·(1 - x²)·net(x, t), which meets the initial and boundary conditions by construction."""

    def __init__(self) -> None:
        super().__init__()
        widths = [2, 20, 20, 20, 20, 1]
        self.layers = nn.ModuleList(nn.Linear(*pair, dtype=torch.float64) for pair in itertools.pairwise(widths))
        for layer in self.layers:
            nn.init.xavier_normal_(layer.weight)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        value = torch.stack([x, t], -1)
        for layer in self.layers[:-1]:
            value = layer(value).tanh()
        return -torch.sin(math.pi * x) + t * (1 - x**2) * self.layers[-1](value)[..., 0]

    def residual(self, x: Tensor, t: Tensor) -> Tensor:
        """u_t + u·u_x - ν·u_xx.

        Each layer passes on its value, its derivative in x and its `heat`, ∂t - ν·∂xx. That is several times cheaper
        than nesting autograd.
        """
        first, *others = self.layers
        value, dx, heat = first(torch.stack([x, t], -1)), first.weight[:, 0], first.weight[:, 1]
        for layer in others:
            value = value.tanh()
            slope = 1 - value * value
            heat = slope * torch.addcmul(heat, value, dx * dx, value=2 * NU)
            value, dx, heat = layer(value), (slope * dx) @ layer.weight.T, heat @ layer.weight.T
        net, net_x, net_heat = value[:, 0], dx[:, 0], heat[:, 0]

        sine, mask, mask_x, mask_heat = torch.sin(math.pi * x), t * (1 - x**2), -2 * t * x, 1 - x**2 + 2 * NU * t
        u = mask * net - sine
        u_x = mask_x * net + mask * net_x - math.pi * torch.cos(math.pi * x)
        u_heat = mask_heat * net + mask * net_heat - 2 * NU * mask_x * net_x - NU * math.pi**2 * sine
        return u_heat + u * u_x


class Training:
    """A model, its collocation points, and its error over time."""

    def __init__(self, model: Solution, points: int) -> None:
        self.model = model
        self.points = points
        self.generator = torch.Generator().manual_seed(0)
        self.evaluations = 0
        self.errors: list[tuple[int, float]] = []
        self.resample()

    @torch.no_grad()
    def resample(self) -> None:
        """Draw half the points uniformly and half where the residual is large, which is at the shock."""
        x, t = torch.rand(2, 10 * self.points, dtype=torch.float64, generator=self.generator)
        x = 2 * x - 1
        residual = self.model.residual(x, t).abs()
        chosen = torch.multinomial(residual + residual.mean(), self.points, generator=self.generator)
        self.x, self.t = x[chosen], t[chosen]

    def closure(self) -> Tensor:
        self.evaluations += 1
        self.model.zero_grad()
        loss = self.model.residual(self.x, self.t).square().mean()
        loss.backward()
        return loss

    @torch.no_grad()
    def record_error(self, reference: "Reference") -> float:
        error = ((self.model(reference.x, reference.t) - reference.u).norm() / reference.u.norm()).item()
        self.errors.append((self.evaluations, error))
        return error


@dataclass
class Reference:
    x: Tensor
    t: Tensor
    u: Tensor = field(init=False)

    def __post_init__(self) -> None:
        self.u = exact_solution(self.x, self.t)
