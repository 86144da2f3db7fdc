"""The optimizer's own time per iteration with a full history of 100, against torch's LBFGS.

The closure's time is measured and taken off. Both optimizers use strong Wolfe, and take turns of one default step.
"""

import statistics
import time

import torch

from benchmarks.timing import duration, print_table
from surestep import LBFGS

HISTORY = 100
CASES = [(10**4, torch.float32), (10**4, torch.float64), (3 * 10**5, torch.float32), (3 * 10**5, torch.float64)]
CASES += [(10**6, torch.float32)]


class Run:
    """A quadratic so ill-conditioned that it is far from solved when the timing ends."""

    def __init__(self, optimizer_class: type[torch.optim.Optimizer], size: int, dtype: torch.dtype) -> None:
        self.curvature = torch.logspace(0, 6, size, dtype=dtype)
        self.x = self.curvature.rsqrt().requires_grad_()
        self.optimizer = optimizer_class(
            [self.x], tolerance_grad=0, tolerance_change=0, history_size=HISTORY, line_search_fn="strong_wolfe"
        )
        self.closure_seconds = 0.0
        while self.iterations() <= HISTORY:
            self.seconds_per_iteration()

    @torch.no_grad()
    def closure(self) -> torch.Tensor:
        start = time.perf_counter()
        self.x.grad = self.curvature * self.x
        loss = (self.x.grad * self.x).sum() / 2
        self.closure_seconds += time.perf_counter() - start
        return loss

    def iterations(self) -> int:
        return self.optimizer.state[self.x].get("n_iter", 0)

    def seconds_per_iteration(self) -> float:
        self.closure_seconds, before, start = 0.0, self.iterations(), time.perf_counter()
        self.optimizer.step(self.closure)
        return (time.perf_counter() - start - self.closure_seconds) / (self.iterations() - before)


def measure(size: int, dtype: torch.dtype) -> list[str]:
    runs = Run(LBFGS, size, dtype), Run(torch.optim.LBFGS, size, dtype)
    rounds = [[run.seconds_per_iteration() for run in runs] for _ in range(21 if size < 10**5 else 5)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    return [f"{size:,}", str(dtype), duration(ours), duration(theirs), f"{theirs / ours:.2f}×"]


def main() -> None:
    title = f"LBFGS: own time per iteration, history {HISTORY}, {torch.get_num_threads()} threads"
    print_table(title, ["Parameters", "dtype", "surestep", "torch", "Speed-up"], (measure(*case) for case in CASES))


if __name__ == "__main__":
    main()
