"""Interleaved timing and the tables that every benchmark prints."""

import ctypes
import functools
import gc
import platform
import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch

from surestep.cli.byte_model import byte_transformer


@functools.cache
def _small_model():
    return byte_transformer(32, 1), torch.zeros(4, 32, dtype=torch.int64)


def other_work(_: str = "") -> None:
    """A small transformer's forward and backward. As in a training loop, it drives other code out of the caches."""
    model, tokens = _small_model()
    model(tokens).sum().backward()


def keep_freed_memory() -> None:
    """glibc hands large free blocks back to the system, so one contender would pay page faults for another's."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


def race(
    contenders: Mapping[str, Callable[[], object]],
    *,
    seconds: float = 3.0,
    min_rounds: int = 7,
    before: Callable[[str], object] = other_work,
    cycle: int = 1,
) -> dict[str, float]:
    """Return each contender's median seconds per call.

    Contenders take turns call by call, so a drift in the machine's speed hits all alike. `before(name)` runs untimed
    ahead of every call. Where work recurs every `cycle` calls, it is the median of the means over whole cycles.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    names = list(contenders)
    keep_freed_memory()

    def turn(name: str) -> float:
        before(name)
        start = time.perf_counter()
        contenders[name]()
        return time.perf_counter() - start

    for name in names * 3:
        turn(name)
    gc.collect()
    deadline, rounds, order = time.perf_counter() + seconds, 0, random.Random(0)
    while rounds < min_rounds * cycle or time.perf_counter() < deadline or rounds % cycle:
        for name in order.sample(names, len(names)):
            times[name].append(turn(name))
        rounds += 1
    return {
        name: statistics.median(statistics.mean(samples[at : at + cycle]) for at in range(0, rounds, cycle))
        for name, samples in times.items()
    }


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} µs"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, row by row as the rows are measured."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
