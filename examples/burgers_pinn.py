"""Solve the viscous Burgers equation with a physics-informed network: Adam first, then a solver.

    u_t + u·u_x = ν·u_xx  on [-1, 1] × [0, 1],  u(x, 0) = -sin πx,  u(±1, t) = 0,  ν = 0.01/π

    python examples/burgers_pinn.py                     # LevenbergMarquardt, in a few minutes
    python examples/burgers_pinn.py --solver SSBroyden
    python examples/burgers_pinn.py --compare           # then torch's LBFGS from the same weights, for as long
    python examples/burgers_pinn.py --quick             # a rough solution, without the compiler

The plot needs matplotlib: pip install "surestep[plot]".
"""

import argparse
import copy
import itertools
import math
import time
from collections.abc import Iterator
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from rich.progress import Progress
from torch import Tensor, nn

from surestep import LBFGS, AdamW, LevenbergMarquardt, PerRow, SSBroyden, TrainStep, derivatives

NU = 0.01 / math.pi
MIDDLE = 0.04  # The network and the points are uniform in x up to here, and logarithmic beyond.
POINTS = 3000
# Each solver, its iterations on one draw of the points, and its iterations in all.
SOLVERS = {
    "LevenbergMarquardt": (LevenbergMarquardt, 10, 200),
    "SSBroyden": (SSBroyden, 500, 20_000),
    "LBFGS": (LBFGS, 500, 20_000),
}


def exact_solution(x: Tensor, t: Tensor) -> Tensor:
    """The Cole–Hopf solution: a weighted mean of the initial values. The trapezoid rule is exact to rounding here."""
    z = torch.linspace(-12, 12, 241, dtype=x.dtype)
    y = x[..., None] - (4 * NU * t[..., None]).sqrt() * z
    weights = (-(z**2) - torch.cos(math.pi * y) / (2 * math.pi * NU)).softmax(-1)
    return -(weights * torch.sin(math.pi * y)).sum(-1)


class Solution(nn.Module):
    """u = -sin πx + t·(1 - x²)·odd(x)·net(even(x), t), at points with the columns x and t.

    That meets the initial and boundary conditions by construction. It is also odd in x, as the equation keeps any odd
    start. So the shock stays at x = 0, where the least error could otherwise move it, and x > 0 is enough to train on.
    """

    def __init__(self) -> None:
        super().__init__()
        widths = [2, 20, 20, 20, 20, 1]
        self.layers = nn.ModuleList(nn.Linear(*pair, dtype=torch.float64) for pair in itertools.pairwise(widths))
        for layer in self.layers:
            nn.init.xavier_normal_(layer.weight)

    def forward(self, points: Tensor) -> Tensor:
        x, t = points[:, 0], points[:, 1]
        square = 1 + (x / MIDDLE) ** 2
        even = square.log() / math.log(1 + MIDDLE**-2)
        odd = x / MIDDLE / square.sqrt()
        value = 2 * torch.stack([even, t], 1) - 1
        for layer in self.layers[:-1]:
            value = layer(value).tanh()
        return -torch.sin(math.pi * x) + t * (1 - x**2) * odd * self.layers[-1](value)[:, 0]

    def residual(self, points: Tensor) -> Tensor:
        u, u_x, u_t, u_xx = derivatives(self, points, (), (0,), (1,), (0, 0))
        return u_t + u * u_x - NU * u_xx

    def weighted_residual(self, points: Tensor) -> Tensor:
        """The points crowd in the middle, so each counts for the width that it stands for."""
        return self.residual(points) * (points[:, 0] ** 2 + MIDDLE**2) ** 0.25


def mean_square(model: Solution, points: Tensor) -> Tensor:
    return model.weighted_residual(points).square().mean()


def residuals(model: Solution, points: Tensor) -> PerRow:
    return PerRow(model.weighted_residual, points)


class Training:
    """A model, and its error against the exact solution over time."""

    def __init__(self, points: int, log: Path | None = None) -> None:
        self.model, self.points, self.log = Solution(), points, log
        self.generator = torch.Generator().manual_seed(torch.initial_seed())
        x, t = torch.linspace(-1, 1, 513, dtype=torch.float64), torch.linspace(0, 1, 51, dtype=torch.float64)
        self.grid = torch.meshgrid(x, t, indexing="ij")
        self.exact = exact_solution(*self.grid)
        self.began = time.monotonic()
        self.errors: dict[float, float] = {}  # by seconds

    def lattice(self, count: int) -> Tensor:
        """A shifted Fibonacci lattice over x > 0, denser in the middle and at the edges."""
        index = torch.arange(count, dtype=torch.float64)
        along = (index * (5**0.5 - 1) / 2 + torch.rand((), dtype=torch.float64, generator=self.generator)) % 1
        across = (index + 0.5) / count
        x = MIDDLE * torch.sinh(math.asinh(1 / MIDDLE) * torch.lerp(across, torch.sin(math.pi / 2 * across), 0.4))
        return torch.stack([x, torch.lerp(along, torch.sin(math.pi / 2 * along) ** 2, 0.4)], 1)

    @torch.no_grad()
    def draw(self) -> Tensor:
        """The lattice, and 15% of the points where the residual is large."""
        extra = self.points * 15 // 100
        candidates = self.lattice(5 * self.points)
        chosen = torch.multinomial(self.model.weighted_residual(candidates).square(), extra, generator=self.generator)
        return torch.cat([self.lattice(self.points - extra), candidates[chosen]])

    @torch.no_grad()
    def deviation(self) -> Tensor:
        return self.model(torch.stack(self.grid, -1).view(-1, 2)).view_as(self.exact) - self.exact

    def record_error(self) -> float:
        """The relative L2 error."""
        self.errors[time.monotonic() - self.began] = error = (self.deviation().norm() / self.exact.norm()).item()
        return error

    def run_adam(self, steps: int) -> None:
        optimizer = AdamW(self.model.parameters(), lr=5e-3, weight_decay=0)
        step = TrainStep(self.model, optimizer, mean_square, max_grad_norm=1.0, log=self.log)
        points = self.lattice(500)
        for _ in range(steps):
            step(points)
        self.record_error()

    def run_solver(self, name: str, iterations: float, compile: bool) -> Iterator[int]:
        """Take a step on each draw of the points, and yield the iterations that it was allowed."""
        kind, per_step, _ = SOLVERS[name]
        optimizer = kind(self.model.parameters(), max_iter=per_step, max_eval=15 * per_step)
        loss_fn = residuals if kind is LevenbergMarquardt else mean_square
        step = TrainStep(self.model, optimizer, loss_fn, log=self.log, compile=compile)
        while iterations > 0:
            optimizer.param_groups[0]["max_iter"] = allowed = int(min(per_step, iterations))
            step(self.draw())
            iterations -= allowed
            yield allowed

    def run_torch_lbfgs(self, seconds: float, compile: bool) -> None:
        options = {"tolerance_grad": 0, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}
        optimizer = torch.optim.LBFGS(self.model.parameters(), max_iter=self.points // 8, **options)
        step = TrainStep(self.model, optimizer, mean_square, compile=compile)
        self.began = time.monotonic() - max(self.errors)
        while max(self.errors) < seconds:
            step(self.draw())
            self.record_error()


def plot(runs: dict[str, Training], path: Path) -> None:
    best = next(iter(runs.values()))
    x, t = (axis.numpy() for axis in best.grid)
    figure, (profiles, deviation, history) = plt.subplots(1, 3, figsize=(15, 4.2), layout="constrained")

    solution = best.exact + best.deviation()
    for column in (0, 12, 25, 50):
        profiles.plot(x[:, 0], solution[:, column], label=f"t = {t[0, column]:.2f}")
        exact = profiles.plot(x[::8, 0], best.exact[::8, column], "k.", markersize=3)
    exact[0].set_label("Cole–Hopf")
    profiles.set(title="Solution", xlabel="x", ylabel="u", xticks=[-1, -0.5, 0, 0.5, 1])
    profiles.legend()

    error = best.deviation().abs()
    mesh = deviation.pcolormesh(t, x, error.clamp(min=error.max() / 1e4), norm="log")
    deviation.set(title="Absolute error", xlabel="t", ylabel="x")
    figure.colorbar(mesh)

    for name, training in runs.items():
        history.semilogy(*zip(*training.errors.items(), strict=True), label=name)
    history.axvspan(0, min(best.errors), color="0.9", label="Adam")
    history.set(title="Relative L2 error", xlabel="Seconds")
    history.legend()
    figure.savefig(path, dpi=110)
    plt.close(figure)


def main(arguments: list[str] | None = None) -> dict[str, Training]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--solver", choices=SOLVERS, default="LevenbergMarquardt", help="default: %(default)s")
    parser.add_argument("--quick", action="store_true", help="a quarter of the points and few iterations, uncompiled")
    parser.add_argument("--compare", action="store_true", help="also run torch's LBFGS")
    parser.add_argument("--iterations", type=int, help="of the solver (default: 200, or 20,000 of the other two)")
    parser.add_argument("--log", type=Path, help="a log of both phases, for `surestep report`")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("burgers_pinn.png"), help="default: %(default)s")
    options = parser.parse_args(arguments)
    if options.iterations is not None and options.iterations < 1:
        parser.error("--iterations must be at least 1")
    if options.plot.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg", ".jpeg") or options.plot.is_dir():
        parser.error("--plot must name a .png, .svg, .pdf or .jpg file")
    options.plot.parent.mkdir(parents=True, exist_ok=True)
    iterations = options.iterations or SOLVERS[options.solver][2] // (10 if options.quick else 1)

    torch.manual_seed(options.seed)
    training = Training(POINTS // 4 if options.quick else POINTS, options.log)
    training.run_adam(300)
    runs, peer = {options.solver: training}, copy.deepcopy(training)
    with Progress() as progress:
        task = progress.add_task(options.solver, total=iterations)
        for done in training.run_solver(options.solver, iterations, compile=not options.quick):
            progress.update(task, advance=done, description=f"{options.solver}: error {training.record_error():.1e}")
    if options.compare:
        peer.run_torch_lbfgs(max(training.errors), compile=not options.quick)
        runs["torch LBFGS"] = peer

    for name, run in runs.items():
        print(f"{name}: relative L2 error {run.errors[max(run.errors)]:.2e} after {max(run.errors):.0f} s")
    plot(runs, options.plot)
    print(f"The plot is in {options.plot}")
    return runs


if __name__ == "__main__":
    main()
