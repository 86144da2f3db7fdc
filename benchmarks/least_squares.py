"""Which least-squares problems each solver solves, and `PerRow`'s time and memory as the rows grow.

A run has solved a problem if its loss is within 1e-6 of the lowest that any run found, or below 1e-20 of the first.
Ours get parameters and residuals in units from 1e-10 to 1e10; SciPy gets the original ones, and tolerances of 1e-15.
"""

import math
import resource
import subprocess
import sys
import time
import warnings

import scipy.optimize
import torch
from torch import nn

from benchmarks.least_squares_problems import CURVES, PROBLEMS, Problem, generated_fit, in_other_units
from benchmarks.timing import print_table
from surestep import LBFGS, LevenbergMarquardt, PerRow, SSBroyden


def solve(kind, problem: Problem, steps: int = 100, **options):
    """Take steps with the defaults until one does not end on its budget. Return the optimizer and the solution."""
    x = problem.start.clone().requires_grad_()
    optimizer = kind([x], **options)

    def loss():
        optimizer.zero_grad()
        (value := problem.residuals(x).square().sum()).backward()
        return value

    for _ in range(steps):
        optimizer.step((lambda: problem.residuals(x)) if kind is LevenbergMarquardt else loss)
        if optimizer.result.status != "budget_spent":
            break
    return optimizer, x.detach()


def share_left(problem: Problem, solution) -> float:
    return (problem.residuals(solution).square().sum() / problem.residuals(problem.start).square().sum()).item()


def by_scipy(problem: Problem, method: str, **options) -> float:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = scipy.optimize.least_squares(
            lambda values: problem.residuals(torch.tensor(values)).numpy(),
            problem.start.numpy(),
            method=method,
            **dict.fromkeys(("xtol", "ftol", "gtol"), 1e-15) | {"max_nfev": 3000} | options,
        )
    return share_left(problem, torch.tensor(found.x))


def is_solved(left: float, lowest: float) -> bool:
    return left <= max(lowest * (1 + 1e-6), 1e-20)


def compare(title: str, problems: dict[str, Problem], kinds) -> None:
    missed: dict[str, list[str]] = {}
    for seed, (name, problem) in enumerate(problems.items()):
        scaled, left = in_other_units(problem, seed), {f"SciPy's {m}": by_scipy(problem, m) for m in ("lm", "trf")}
        left |= {kind.__name__: share_left(scaled, solve(kind, scaled)[1]) for kind in kinds}
        for solver, share in left.items():
            missed.setdefault(solver, []).extend([] if is_solved(share, min(left.values())) else [name])
    rows = ([solver, len(problems) - len(names), "; ".join(names[:8])] for solver, names in missed.items())
    print_table(f"{title}: {len(problems)} problems", ["Solver", "Solved", "Missed"], rows)


def one_iteration(rows: int) -> None:
    torch.set_num_threads(2)
    model, x = nn.Sequential(nn.Linear(8, 100), nn.Tanh(), nn.Linear(100, 1)), torch.randn(rows, 8)
    optimizer, y = LevenbergMarquardt(model.parameters(), max_iter=1), x.sin().sum(1, keepdim=True)
    for count in (2000, rows):  # The first call loads torch's tracer.
        began = time.perf_counter()
        optimizer.step(lambda count=count: PerRow(lambda x, y: model(x) - y, x[:count], y[:count]))
    print(f"{time.perf_counter() - began:.1f}", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)


def wide_network(order: int) -> None:
    """Fit 2,000 values of a network, or of its second derivative, each given twice, from weights near the best.

    The two copies disagree, so the loss stays above zero, and the step ends with a full test of a minimum.
    """
    torch.manual_seed(0)
    hidden = [module for width in (2, 99, 99) for module in (nn.Linear(width, 99), nn.Tanh())]
    model = nn.Sequential(*hidden, nn.Linear(99, 1)).double()

    def field(x):
        value = model(x.requires_grad_())
        for _ in range(order):
            value = torch.autograd.grad(value.sum(), x, create_graph=True)[0][:, :1]
        return value

    x = torch.randn(2000, 2, dtype=torch.float64).repeat(2, 1)
    y = field(x.clone()).detach() + 0.1 * torch.linspace(-1, 1, len(x)).sign()[:, None]
    model[-1].weight.data *= 1.0001
    optimizer = LevenbergMarquardt(model.parameters())
    iterations = 0
    while optimizer.result is None or optimizer.result.status == "budget_spent":
        optimizer.step(lambda: PerRow(lambda x, y: field(x) - y, x, y))
        iterations += optimizer.result.iterations
    print(iterations, optimizer.result.status, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)


def in_own_process(function, argument: int) -> list[str]:
    script = f"from benchmarks.least_squares import {function.__name__} as run; run({argument})"
    return [f"{argument:,}", *subprocess.check_output([sys.executable, "-c", script], text=True).split()]


def main() -> None:
    for factor in (1, 10, 100):
        starts = {
            name: p._replace(start=p.start * factor) for name, p in PROBLEMS.items() if factor == 1 or p.start.any()
        }
        finite = {name: p for name, p in starts.items() if math.isfinite(p.residuals(p.start).square().sum())}
        compare(f"Standard problems from {factor} times their start", finite, [LevenbergMarquardt])
    fits = {f"{name} {seed}": generated_fit(name, seed, 3) for name in CURVES for seed in range(20)}
    compare("Generated fits", fits, [LevenbergMarquardt, SSBroyden, LBFGS])
    rows = (in_own_process(one_iteration, rows) for rows in (10**4, 10**5, 10**6))
    print_table("One iteration on 1,001 parameters, with PerRow", ["Rows", "Seconds", "The process's peak MiB"], rows)
    rows = (in_own_process(wide_network, order) for order in (0, 2))
    columns = ["Order of the derivative", "Iterations", "Status", "The process's peak MiB"]
    print_table("20,197 parameters and 4,000 residuals, until the solver stops", columns, rows)
