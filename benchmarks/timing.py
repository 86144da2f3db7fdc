"""Interleaved timing and the tables that every benchmark prints."""

import gc
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence


def race(
    contenders: Mapping[str, Callable[[], object]],
    *,
    seconds: float = 3.0,
    min_rounds: int = 7,
    before: Callable[[str], object] | None = None,
) -> dict[str, float]:
    """Return each contender's median seconds per call.

    Contenders take turns, so a drift in the machine's speed hits all alike. A turn is a burst of about 20 ms, as in a
    loop that calls one of them over and over. `before(name)` runs untimed ahead of every call.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}

    def turn(name: str) -> float:
        burst: list[float] = []
        while sum(burst) < 0.02:
            if before is not None:
                before(name)
            start = time.perf_counter()
            contenders[name]()
            burst.append(time.perf_counter() - start)
        return statistics.median(burst)

    for name in [*contenders] * 3:
        turn(name)
    gc.collect()
    deadline = time.perf_counter() + seconds
    rounds = 0
    while rounds < min_rounds or time.perf_counter() < deadline:
        for name in contenders:
            times[name].append(turn(name))
        rounds += 1
    return {name: statistics.median(samples) for name, samples in times.items()}


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} µs"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, row by row as the rows are measured."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
