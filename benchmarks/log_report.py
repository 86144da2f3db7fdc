"""`surestep report` on a log of a million rows, from the start of the process to the finished picture."""

import json
import math
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.timing import duration, print_table

ROWS = 1_000_000
ROUNDS = 3


def write_log(path: Path) -> None:
    """A run with full-length numbers and a skip in 200 steps, killed in mid-row and resumed nine times."""
    draw, step = random.Random(0), 0
    for _ in range(10):
        lines, step = [], max(step - 1000, 0)
        for _ in range(ROWS // 10):
            step += 1
            cause = draw.choice(["loss", "gradient", "spike"]) if draw.random() < 0.005 else None
            overflow = cause in ("loss", "gradient")
            row = {
                "step": step,
                "loss": math.nan if cause == "loss" else 2 + 8 * step**-0.2 + draw.gauss(0, 0.05),
                "overflow": overflow,
                "skipped": cause is not None,
                "loss_scale": 2.0 ** (14 + step // 20_000 % 3),
                "lr": 1e-3 * min(step / 10_000, 1 - step / ROWS),
                "grad_norm": math.nan if overflow else draw.lognormvariate(3 if cause else -0.5, 0.3),
            }
            row |= {"cause": cause, "max_grad_norm": 1.0, "optimizer": "AdamW", "version": 1}
            lines.append(json.dumps(row).replace("NaN", "null") + "\n")
        with path.open("a") as file:
            file.write("".join(lines) + json.dumps(row)[:40] + "\n")


def seconds(*arguments: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_log(log := Path(folder, "run.jsonl"))
        decode = "import json, sys\nfor line in open(sys.argv[1]):\n if line.endswith('}\\n'): json.loads(line)"
        commands = {
            "surestep report": ("-m", "surestep", "report", str(log)),
            "json.loads on each line, and nothing else": ("-c", decode, str(log)),
        }
        rounds = [[seconds(*command) for command in commands.values()] for _ in range(ROUNDS)]
        medians = [duration(statistics.median(times)) for times in zip(*rounds, strict=True)]
        title = f"A log of {ROWS:,} rows, {log.stat().st_size / 1e6:.0f} MB (median of {ROUNDS})"
        print_table(title, ["process", "time"], zip(commands, medians, strict=True))
