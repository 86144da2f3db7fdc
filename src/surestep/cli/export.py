"""Write a checkpoint's weights as safetensors."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint", type=Path, metavar="CHECKPOINT", help="a file, a sharded folder or a Run's folder"
    )
    parser.add_argument("output", type=Path, metavar="OUT.safetensors")
    parser.add_argument(
        "--average",
        action=argparse.BooleanOptionalAction,
        help="take the ema average in place of the weights (default: if a Run's best was validated with it)",
    )


def run(options: argparse.Namespace) -> int:
    import surestep.cli.export_run as export_run

    return export_run.run(options)
