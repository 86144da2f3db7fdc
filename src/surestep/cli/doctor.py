"""Show what surestep runs on, check its kernels, and warm their cache."""

import argparse
import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Any

Lines = Iterator[tuple[str, str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")


def _setup_lines(found: dict[str, Any]) -> Lines:
    yield "Versions", ", ".join(f"{name} {version}" for name, version in found["versions"].items() if version)
    if absent := [name for name, version in found["versions"].items() if not version]:
        yield "Not installed", ", ".join(absent)
    yield "Platform", found["platform"]
    for device in found["devices"]:
        yield "Device", f"{device['device']}: {device['name']}"
    yield "Threads", ", ".join(f"{name} {count}" for name, count in found["threads"].items())
    for name, value in found["environment"].items():
        yield "Environment", f"{name}={value}"
    for row in found["backends"]:
        yield "Backend", f"{row['device']} {row['dtype']}: {row['backend']} ({row['reason']})"
    reduced = [f"{name} ({value})" for name, value in found["float32_precision"].items() if value != "ieee"]
    yield "TF32", f"{'on' if found['tf32'] else 'off'} for matmuls"
    if reduced:
        yield "", f"torch's flags allow less than float32 in {', '.join(reduced)}"


def _check_lines(found: dict[str, Any]) -> Lines:
    for row in found["matmul"]:
        errors = f"error {row['error']:.1e}, and {row['full_precision_error']:.1e}" if row["ok"] else ""
        outcome = f"ok, {errors} under full_precision()" if row["ok"] else f"FAILED, {row['problem']}"
        yield "Matmul", f"{row['device']} float32: {outcome}"
    for row in found["kernels"]:
        outcome = f"ok, error {row['error']:.1e}" if row["ok"] else f"FAILED, {row['problem']}"
        yield "Kernels", f"{row['device']} {row['dtype']} {row['backend']}: {outcome}"
    if any(not row["ok"] and row["backend"] != "torch" for row in found["kernels"]):
        yield "Remedy", "set SURESTEP_BACKEND=torch to train without the backend that failed"
    yield "Result", "all checks passed" if found["ok"] else "A CHECK FAILED"


def run(options: argparse.Namespace) -> int:
    from rich.console import Console

    from surestep.cli.examination import examine

    console = Console(stderr=True)
    waiting = console.status("Checking the kernels. The first time, compiling them can take a minute.")
    # Compilers print, and stdout is for the result alone.
    with contextlib.redirect_stdout(sys.stderr), waiting if console.is_terminal else contextlib.nullcontext():
        found = examine()
    if options.json:
        print(json.dumps(found, indent=2, allow_nan=False))
    else:
        previous = None
        for title, text in (*_setup_lines(found), *_check_lines(found)):
            print(f"{'' if title == previous else title:<15}{text}")
            previous = title
    return 0 if found["ok"] else 1
