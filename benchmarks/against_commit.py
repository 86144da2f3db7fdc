"""The whole step and the compiled one, against an earlier commit's: `python -m benchmarks.against_commit COMMIT`."""

import functools
import importlib
import io
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import torch

import surestep
from benchmarks import compiled, step
from benchmarks.timing import duration, print_table, race
from examples import potential

SECONDS = 12
WARM_UP = 260  # Steps, after which the checks and the search for forward's writes have settled.


def earlier_release(commit: str, folder: str):
    """Import the commit's package under another name, so that both run in one process."""
    archive = subprocess.run(["git", "archive", f"{commit}:src/surestep"], capture_output=True, check=True).stdout
    package = Path(folder, "earlier_surestep")
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(package, filter="data")
    shutil.copy(potential.__file__, package)  # Its loss must return that release's `Loss`.
    for path in package.rglob("*.py"):
        path.write_text(re.sub(r"\bsurestep\b", package.name, path.read_text(encoding="utf-8")), encoding="utf-8")
    sys.path.append(folder)
    return importlib.import_module(package.name)


def timed(earlier, module, build, warm_up: int) -> list[str]:
    """Return today's time, and the earlier one's ratio to it."""
    steps = {}
    for package, example in [(surestep, potential), (earlier, importlib.import_module(".potential", earlier.__name__))]:
        torch.manual_seed(0)
        with mock.patch.object(module, "surestep", package), mock.patch.object(compiled, "potential", example):
            steps[package.__name__] = train = build()
        for _ in range(warm_up):
            train()
    now, then = race(steps, seconds=SECONDS).values()
    return [duration(now), f"{then / now:.2f}×"]


def step_rows(earlier):
    split = functools.partial(step.guarded, micro_batches=4)
    for name, model in step.MODELS.items():
        warm_up = 10 if "1024" in name or "transformer" in name else WARM_UP
        builds = (lambda loop=loop, model=model: loop(*model()) for loop in (step.guarded, step.own_loop, split))
        yield name, *(cell for build in builds for cell in timed(earlier, step, build, warm_up))


def compiled_rows(earlier):
    for name in compiled.PROBLEMS:
        torch.compiler.reset()
        yield name, *timed(earlier, compiled, lambda name=name: compiled.guarded(name, True), 30)


if __name__ == "__main__":
    torch.set_num_threads(2)
    with tempfile.TemporaryDirectory() as folder:
        earlier = earlier_release(sys.argv[1], folder)
        header = ["Model", "TrainStep", "Ratio", "Guard", "Ratio", "4 micro-batches", "Ratio"]
        print_table("The whole step", header, step_rows(earlier))
        print_table("The compiled step", ["Work", "compile=True", "Ratio"], compiled_rows(earlier))
