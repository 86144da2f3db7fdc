"""Solve the viscous Burgers equation with a physics-informed network: Adan first, then a quasi-Newton method.

    u_t + u·u_x = ν·u_xx  on [-1, 1] × [0, 1],  u(x, 0) = -sin πx,  u(±1, t) = 0,  ν = 0.01/π

    python examples/burgers_pinn.py            # SSBroyden
    python examples/burgers_pinn.py --compare  # then torch's LBFGS from the same weights, with as many evaluations
    python examples/burgers_pinn.py --quick    # a rough solution in seconds

The plot needs matplotlib: pip install "surestep[plot]".
"""

import argparse
import copy
import itertools
import math
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from rich.progress import Progress
from torch import Tensor, nn

from surestep import Adan, SSBroyden

NU = 0.01 / math.pi
ITERATIONS_PER_STEP = 50
SAMPLES = 10  # how often a quasi-Newton run draws new collocation points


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
    """A model, its collocation points, and its error against the exact solution over time."""

    def __init__(self, points: int) -> None:
        self.model = Solution()
        self.points = points
        self.generator = torch.Generator().manual_seed(torch.initial_seed())
        x, t = torch.linspace(-1, 1, 513, dtype=torch.float64), torch.linspace(0, 1, 51, dtype=torch.float64)
        self.grid = torch.meshgrid(x, t, indexing="ij")
        self.exact = exact_solution(*self.grid)
        self.evaluations = 0
        self.errors: dict[int, float] = {}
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
    def deviation(self) -> Tensor:
        return self.model(*self.grid) - self.exact

    def record_error(self) -> float:
        """The relative L2 error."""
        self.errors[self.evaluations] = (self.deviation().norm() / self.exact.norm()).item()
        return self.errors[self.evaluations]


def run_adan(training: Training, steps: int, progress: Progress) -> None:
    optimizer = Adan(training.model.parameters(), lr=5e-3)
    for step in progress.track(range(1, steps + 1), description="Adan"):
        training.closure()
        optimizer.step()
        if step % 50 == 0:
            training.record_error()


def run_ssbroyden(training: Training, iterations: int, progress: Progress) -> list[int]:
    """Return the count of evaluations after each step."""
    optimizer = SSBroyden(training.model.parameters(), max_eval=5 * ITERATIONS_PER_STEP)
    task = progress.add_task("SSBroyden", total=iterations)
    counts = []
    steps = math.ceil(iterations / ITERATIONS_PER_STEP)
    for step in range(steps):
        if step % math.ceil(steps / SAMPLES) == 0:
            training.resample()
        optimizer.param_groups[0]["max_iter"] = min(ITERATIONS_PER_STEP, iterations - step * ITERATIONS_PER_STEP)
        optimizer.step(training.closure)
        counts.append(training.evaluations)
        description = f"SSBroyden: loss {optimizer.result.loss:.1e}, error {training.record_error():.1e}"
        progress.update(task, advance=optimizer.param_groups[0]["max_iter"], description=description)
    return counts


def run_torch_lbfgs(training: Training, counts: list[int], progress: Progress) -> None:
    """Give torch's LBFGS as many evaluations as SSBroyden had, on each sample, and no reason to stop early."""
    optimizer = torch.optim.LBFGS(
        training.model.parameters(), max_iter=10**6, tolerance_grad=0, tolerance_change=0, line_search_fn="strong_wolfe"
    )
    for step, count in enumerate(progress.track(counts, description="torch LBFGS")):
        if step % math.ceil(len(counts) / SAMPLES) == 0:
            training.resample()
        while training.evaluations < count:
            optimizer.param_groups[0]["max_eval"] = count - training.evaluations
            optimizer.step(training.closure)
        training.record_error()


def plot(runs: dict[str, Training], adan_steps: int, path: Path) -> None:
    best = runs["SSBroyden"]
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
    history.axvspan(0, adan_steps, color="0.9", label="Adan")
    history.set(title="Relative L2 error", xlabel="Evaluations of the loss")
    history.legend()
    figure.savefig(path, dpi=110)
    plt.close(figure)


def main(arguments: list[str] | None = None) -> dict[str, Training]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="1000 points, 200 Adan steps and 300 iterations")
    parser.add_argument("--compare", action="store_true", help="also run torch's LBFGS")
    parser.add_argument("--iterations", type=int, help="of SSBroyden (default: 5000)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("burgers_pinn.png"), help="default: %(default)s")
    options = parser.parse_args(arguments)
    if options.iterations is not None and options.iterations < 1:
        parser.error("--iterations must be at least 1")
    if options.plot.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg", ".jpeg") or options.plot.is_dir():
        parser.error("--plot must name a .png, .svg, .pdf or .jpg file")
    options.plot.parent.mkdir(parents=True, exist_ok=True)
    points, adan_steps, iterations = (1000, 200, 300) if options.quick else (8000, 1000, 5000)

    torch.manual_seed(options.seed)
    training = Training(points)
    runs = {"SSBroyden": training}
    with Progress() as progress:
        run_adan(training, adan_steps, progress)
        peer = copy.deepcopy(training)
        counts = run_ssbroyden(training, options.iterations or iterations, progress)
        if options.compare:
            run_torch_lbfgs(peer, counts, progress)
            runs["torch LBFGS"] = peer

    for name, run in runs.items():
        print(f"{name}: relative L2 error {run.record_error():.2e} after {run.evaluations - adan_steps:,} evaluations")
    plot(runs, adan_steps, options.plot)
    print(f"The plot is in {options.plot}")
    return runs


if __name__ == "__main__":
    main()
