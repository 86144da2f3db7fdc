"""Evaluations that each optimizer needs on standard problems, at several scales of the loss.

A run has solved a problem once its gap to the lowest loss that any run found is 1e-10 of the starting gap, or
within rounding of that loss. The peers have their tolerances at zero, so that none stops early, and the same history.
"""

import contextlib
import math

import scipy.optimize
import torch

from benchmarks.quasi_newton_problems import BOUNDED, UNCONSTRAINED, Problem
from benchmarks.timing import print_table
from surestep import LBFGS, SSBroyden

SCALES = (1e-12, 1e-6, 1.0, 1e6, 1e12)
BUDGET = 1500
HISTORY = 100


def evaluate(problem: Problem, scale: float, x: torch.Tensor, losses: list[float]) -> torch.Tensor:
    x.grad = None
    loss = problem.loss(x)
    losses.append(loss.item())
    (scale * loss).backward()
    return scale * loss


def run_optimizer(optimizer_class, **options):
    def run(problem: Problem, scale: float) -> list[float]:
        x, losses = problem.start.clone().requires_grad_(), []
        bounds = {"bounds": problem.bounds} if problem.bounds else {}
        optimizer = optimizer_class([x], max_iter=BUDGET, max_eval=BUDGET, **options, **bounds)
        # torch's line search can overflow or divide by zero, which ends its run.
        failures = (ArithmeticError, RuntimeError, IndexError) if optimizer_class is torch.optim.LBFGS else ()
        with contextlib.suppress(*failures):
            optimizer.step(lambda: evaluate(problem, scale, x, losses))
        return losses

    return run


def run_scipy(problem: Problem, scale: float) -> list[float]:
    losses: list[float] = []

    def value_and_gradient(values):
        x = torch.tensor(values, requires_grad=True)
        return evaluate(problem, scale, x, losses).item(), x.grad.numpy()

    scipy.optimize.minimize(
        value_and_gradient,
        problem.start.numpy(),
        jac=True,
        method="L-BFGS-B",
        bounds=problem.bounds and scipy.optimize.Bounds(*(side.numpy() for side in problem.bounds)),
        options={"maxcor": HISTORY, "ftol": 0, "gtol": 0, "maxfun": BUDGET, "maxiter": BUDGET},
    )
    return losses


SOLVERS = {
    "LBFGS": run_optimizer(LBFGS, history_size=HISTORY),
    "SciPy": run_scipy,
    "torch": run_optimizer(
        torch.optim.LBFGS, history_size=HISTORY, tolerance_grad=0, tolerance_change=0, line_search_fn="strong_wolfe"
    ),
    "SSBroyden": run_optimizer(SSBroyden),
}


def evaluations_to_solve(problem: Problem, names: list[str], scales=SCALES) -> dict[str, list[int | None]]:
    """Each solver's count at each scale, or None where it failed."""
    runs = {name: [SOLVERS[name](problem, scale)[:BUDGET] for scale in scales] for name in names}
    lowest = min(loss for traces in runs.values() for losses in traces for loss in losses if math.isfinite(loss))
    target = lowest + max(1e-10 * (problem.loss(problem.start).item() - lowest), 1e-13 * abs(lowest))
    return {
        name: [next((count for count, loss in enumerate(losses, 1) if loss <= target), None) for losses in traces]
        for name, traces in runs.items()
    }


def compare(title: str, problems: list[Problem], names: list[str]) -> None:
    counts: dict[str, list[int | None]] = {name: [] for name in names}

    def rows():
        for problem in problems:
            found = evaluations_to_solve(problem, names)
            for name in names:
                counts[name] += found[name]
            yield [problem.name, *(" ".join(str(count or "–") for count in found[name]) for name in names)]

    def summary(name: str) -> list[object]:
        pairs = list(zip(counts["LBFGS"], counts[name], strict=True))
        ours, theirs = map(sum, zip(*(pair for pair in pairs if all(pair)), strict=True))
        solved = f"{sum(map(bool, counts[name]))} of {len(pairs)}"
        return [name, solved, sum(bool(other and not own) for own, other in pairs), theirs, ours]

    print_table(f"{title}: evaluations at loss scales {SCALES}", ["Problem", *names], rows())
    header = ["Solver", "Solved", "Of those, missed by LBFGS", "Evaluations where both solve", "LBFGS's on the same"]
    print_table(f"{title}: totals", header, map(summary, names))


def main() -> None:
    compare("Unconstrained", list(UNCONSTRAINED.values()), list(SOLVERS))
    compare("Bounded", list(BOUNDED.values()), ["LBFGS", "SciPy"])


if __name__ == "__main__":
    main()
