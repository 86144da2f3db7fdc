"""Train a small transformer on real text, and survive a NaN and a wild update."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", type=Path, metavar="FILE", help="any file (default: Python's language reference)")
    parser.add_argument("--steps", type=int, default=100, metavar="N", help="training steps (default: 100)")
    parser.add_argument("--log", type=Path, metavar="FILE", help="append a JSON row per step to this file")
    parser.add_argument(
        "--out", type=Path, metavar="FOLDER", help="keep the checkpoints here (default: .surestep-demo, until it ends)"
    )


def run(options: argparse.Namespace) -> int:
    import surestep.cli.demo_run as demo_run

    return demo_run.run(options)
