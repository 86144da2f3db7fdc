"""What `surestep watch` costs a plain loop over the demo's transformer.

Its hooks are global, so the contenders are processes. They take turns on one core, step by step in a shuffled order.
"""

import contextlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time

import torch

from benchmarks.timing import duration, keep_freed_memory, print_table
from surestep.cli.byte_model import as_tokens, byte_transformer, language_reference, next_byte_loss, sample

EARLY, LATER = 200, 384  # The later steps are a whole number of the checks' cycles.
ROUNDS = 3


def train():
    """Take a step for each line of input, and print its time."""
    torch.set_num_threads(1)  # An idle contender's threads would spin.
    if hasattr(os, "sched_setaffinity"):  # Cores differ by more than the contenders do.
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    keep_freed_memory()
    generator = torch.manual_seed(0)
    tokens = as_tokens(language_reference())
    model = byte_transformer()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3, (0.9, 0.99))
    for _ in sys.stdin:
        start = time.perf_counter()
        inputs, targets = sample(tokens, 16, generator)
        optimizer.zero_grad()
        next_byte_loss(model(inputs), targets).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        print(time.perf_counter() - start, flush=True)


def step_times(launchers):
    times = {name: [] for name in launchers}
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        processes = {
            name: stack.enter_context(subprocess.Popen([sys.executable, *launcher, "-m", "benchmarks.watch"], **pipes))
            for name, launcher in launchers.items()
        }
        order = random.Random(0)
        for _ in range(1 + EARLY + LATER):
            for name in order.sample(list(processes), len(processes)):
                print(file=processes[name].stdin, flush=True)
                times[name].append(float(processes[name].stdout.readline()))
    return times


def rows(folder):
    watch = ["-m", "surestep", "watch"]
    launchers = {"plain": [], "`watch`": watch, "With `--guard --log`": [*watch, "--guard", "--log", f"{folder}/log"]}
    rounds = [step_times(launchers) for _ in range(ROUNDS)]
    for name in list(launchers)[1:]:
        start = statistics.median(times[name][0] - times["plain"][0] for times in rounds)
        costs = (
            statistics.median(sum(times[name][steps]) / sum(times["plain"][steps]) - 1 for times in rounds)
            for steps in (slice(1, 1 + EARLY), slice(1 + EARLY, None))
        )
        plain = statistics.median(seconds for times in rounds for seconds in times["plain"])
        yield name, duration(plain), duration(start), *(f"{cost:+.1%}" for cost in costs)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        header = ["Command", "A plain step", "Added to step 1", "The next 200 steps", "After them"]
        print_table("surestep watch, on the demo's transformer", header, rows(folder))


if __name__ == "__main__":
    train()
