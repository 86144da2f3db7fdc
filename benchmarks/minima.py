"""Whether "converged" is true: each solver's status on generated fits, against a judge that computes in 80 digits."""

import collections
import math
import warnings

import numpy as np
import torch

from benchmarks.least_squares import solve
from benchmarks.least_squares_problems import Problem
from benchmarks.minima_fits import FAMILIES, Fit, generated
from benchmarks.minima_judge import judge
from benchmarks.timing import print_table
from surestep import LBFGS, LevenbergMarquardt, SSBroyden

SEEDS = range(27_000, 29_025)
KINDS = [LevenbergMarquardt, LBFGS, SSBroyden]
_BUDGET = {"max_iter": 300, "max_eval": 5000}


def run(kind, fit: Fit):
    """Return the result and the end point of one step. None if the solver refuses the start."""

    def stacked(field: str) -> torch.Tensor:
        return torch.tensor(np.stack([getattr(block, field) for block in fit.blocks]))

    dtype = getattr(torch, fit.dtype)
    units, times, data = (each.to(dtype) for each in (torch.tensor(fit.units), stacked("times"), stacked("data")))
    start, low, high = (stacked(field).flatten() * units.double() for field in ("start", "low", "high"))
    model = FAMILIES[fit.blocks[0].family].model

    def residuals(x):
        return (model(torch, (x / units).view(len(times), -1, 1).unbind(1), times) - data) * fit.scale

    bounds = {"bounds": (low, high)} if min(low.abs().min(), high.abs().min()) < math.inf else {}
    if bounds and kind is SSBroyden:
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            optimizer, end = solve(kind, Problem(residuals, start.to(dtype)), steps=1, **_BUDGET, **bounds)
        except RuntimeError as error:
            if "non-finite point" not in str(error):
                raise
            return None
    return optimizer.result, end.tolist()


def outcomes(seeds, kinds=KINDS):
    """Yield the seed, the solver's name, the dtype, the status and the judge's verdict of each run."""
    for seed in seeds:
        fit = generated(seed)
        for kind in kinds:
            if (ended := run(kind, fit)) is not None:
                yield seed, kind.__name__, fit.dtype, str(ended[0].status), judge(fit, ended[1])


def report(rows) -> None:
    counts = collections.defaultdict(collections.Counter)
    for _, solver, dtype, status, verdict in rows:
        for key in ((solver, dtype), ("All", "")):
            counts[key]["runs"] += 1
            counts[key]["no minimum"] += verdict == "no minimum"
            counts[key]["false"] += verdict == "no minimum" and status == "converged"
            counts[key]["reached"] += verdict == "minimum"
            counts[key]["called"] += verdict == "minimum" and status == "converged"
            counts[key]["unfinished"] += verdict == "minimum" and status == "budget_spent"
    header = ["Solver", "dtype", "Runs", "At no minimum", 'Of those, "converged"', "At an isolated minimum"]
    header += ['Of those, "converged"', 'Of those, "budget_spent"']
    columns = ("runs", "no minimum", "false", "reached", "called", "unfinished")
    table = ([*key, *(each[column] for column in columns)] for key, each in sorted(counts.items()))
    print_table("Statuses against the judge", header, table)


def main() -> None:
    torch.set_num_threads(1)
    report(outcomes(SEEDS))
