"""The error that each solver reaches on two physics-informed networks, in equal time on one core.

Time is processor time, the compiler's included. The whole takes over an hour; a part of it runs with, for example,
`python -m benchmarks.pinn_accuracy burgers LevenbergMarquardt 0`.
"""

import itertools
import math
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterable

import torch
from torch import nn

import surestep
from benchmarks.timing import print_table
from examples import burgers_pinn

SEEDS = (0, 1, 2)


def processor_time() -> float:
    return sum(os.times()[:4])


def error_after(seconds: float, began: float, steps: Iterable[object], error: Callable[[], float]) -> float:
    """The error after the last step that ended in time."""
    latest = error()
    for _ in steps:
        if processor_time() - began > seconds:
            break
        latest = error()
    return latest


def burgers(solver: str) -> float:
    began, training = processor_time(), burgers_pinn.Training(burgers_pinn.POINTS)
    training.run_adam(300)
    return error_after(600, began, training.run_solver(solver, math.inf, compile=True), training.record_error)


def poisson(solver: str) -> float:
    """-Δu = 2π²·sin πx·sin πy on the unit square, with the boundary as a second term. Compiling is not timed."""
    model = nn.Sequential(nn.Linear(2, 20), nn.Tanh(), nn.Linear(20, 20), nn.Tanh(), nn.Linear(20, 1)).double()
    inside, side = torch.rand(1000, 2, dtype=torch.float64), torch.linspace(0, 1, 50, dtype=torch.float64)
    edge = torch.cat(
        [torch.stack(pair, 1) for end in (0, 1) for pair in itertools.permutations([side, 0 * side + end])]
    )
    grid = torch.cartesian_prod(side, side)

    def exact(points):
        return torch.sin(math.pi * points).prod(1)

    def equation(points):
        points = points.detach().requires_grad_()
        (slopes,) = torch.autograd.grad(model(points).sum(), points, create_graph=True)
        bends = (torch.autograd.grad(slopes[:, i].sum(), points, create_graph=True)[0][:, i] for i in range(2))
        return sum(bends) + 2 * math.pi**2 * exact(points)

    def loss(model, inside, edge):
        return surestep.Loss(sum=equation(inside).square().sum() + model(edge).square().sum())

    def residuals(model, inside, edge):
        return [surestep.PerRow(equation, inside), surestep.PerRow(model, edge)]

    @torch.no_grad()
    def error():
        return ((model(grid)[:, 0] - exact(grid)).norm() / exact(grid).norm()).item()

    by_residuals = solver == "LevenbergMarquardt"
    optimizer = getattr(surestep, solver)(model.parameters(), max_iter=0, max_eval=1000)
    step = surestep.TrainStep(model, optimizer, residuals if by_residuals else loss, compile=True)
    step(inside, edge)
    optimizer.param_groups[0]["max_iter"] = 10 if by_residuals else 100
    return error_after(20, processor_time(), (step(inside, edge) for _ in itertools.count()), error)


def measure(problem: Callable[[str], float], solver: str, seed: int) -> float:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    return problem(solver)


def main() -> None:
    def row(problem, solver):
        errors = [measure(problem, solver, seed) for seed in SEEDS]
        return [problem.__name__, solver, *(f"{error:.1e}" for error in [*errors, statistics.median(errors)])]

    rows = itertools.starmap(row, itertools.product((poisson, burgers), burgers_pinn.SOLVERS))
    print_table("Relative L2 error", ["Problem", "Solver", *(f"Seed {seed}" for seed in SEEDS), "Median"], rows)


if __name__ == "__main__":
    name, solver, seed = sys.argv[1:]
    with tempfile.TemporaryDirectory() as empty:
        os.environ |= {"TORCHINDUCTOR_CACHE_DIR": empty, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        print(name, solver, seed, f"{measure({'poisson': poisson, 'burgers': burgers}[name], solver, int(seed)):.2e}")
