"""What the checks cost, on the smallest model."""

import statistics
import time

import surestep
from benchmarks.step import LR, MODELS
from benchmarks.timing import duration, print_table

# A whole number of the checks' cycles, so that their rare work counts in full.
CYCLE, ROUNDS = 768, 18


def stepper(checks, own_loop):
    model, (x, y), loss_fn = next(iter(MODELS.values()))()
    optimizer = surestep.AdamW(model.parameters(), LR)
    if own_loop:
        guard = surestep.Guard(model, optimizer, max_grad_norm=1.0, checks=checks)
        return lambda: (guard.backward(loss_fn(model(x), y)), guard.step())
    step = surestep.TrainStep(model, optimizer, lambda m, x, y: loss_fn(m(x), y), max_grad_norm=1.0, checks=checks)
    return lambda: step(x, y)


def seconds_per_step(steps, count):
    """Return each one's mean. They take turns call by call, first in one order and then in the other."""
    totals = dict.fromkeys(steps, 0.0)
    for number in range(count):
        for step in steps[:: 1 if number % 2 else -1]:
            start = time.perf_counter()
            step()
            totals[step] += time.perf_counter() - start
    return [total / count for total in totals.values()]


def rows():
    for own_loop in (False, True):
        seconds_per_step([stepper("warn", own_loop)], 2)  # Kernels load.
        early, later = [], []
        for _ in range(6):  # Fresh models each time, since where their memory lies matters as much as the checks.
            steps = [stepper("warn", own_loop), stepper(None, own_loop)]
            early.append(seconds_per_step(steps, 200))
            later += [seconds_per_step(steps, CYCLE) for _ in range(ROUNDS // 6)]
        costs = (statistics.median(on / off - 1 for on, off in times) for times in (early, later))
        yield (
            "Guard" if own_loop else "TrainStep",
            duration(statistics.median(off for _, off in later)),
            *(f"{cost:+.1%}" for cost in costs),
        )


def main() -> None:
    print_table(
        "Checks, on an MLP of 4 layers of 64", ["Caller", "Without checks", "First 200 steps", "After them"], rows()
    )
