"""What the command was asked for, and how it was launched."""

import os
from pathlib import Path
from typing import NamedTuple


class Options(NamedTuple):
    guards: bool
    log: Path | None
    ignored: frozenset[str]


def launched_rank() -> int | None:
    """Return the rank that a launcher such as torchrun has given this process, if there are several."""
    rank = os.environ.get("RANK", "")
    size = os.environ.get("WORLD_SIZE", "")
    return int(rank) if rank.isdecimal() and size.isdecimal() and int(size) > 1 else None
