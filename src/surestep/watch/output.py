"""What watch prints. All of it goes to stderr, so that the script's stdout stays its own."""

import contextlib
import dataclasses
import math
import os
import re
import textwrap
import traceback
from pathlib import Path
from typing import TextIO

from surestep.runtime.text import NOWHERE, printable
from surestep.watch.options import launched_rank

_PLACE = re.compile(r"[^\s(]+, line \d+")
_WIDTH = 110
_MOST_LISTED = 6


@dataclasses.dataclass
class Totals:
    """Of the optimizers of one class and size that are stepped from one line."""

    steps: int = 0
    not_finite: int = 0
    skipped: int = 0
    first_loss: float = math.nan
    last_loss: float = math.nan

    def __str__(self) -> str:
        parts = [f"{self.steps:,} step{'s' * (self.steps != 1)}"]
        if not math.isnan(self.first_loss):
            parts.append(f"loss {self.first_loss:.4g} -> {self.last_loss:.4g}")
        if self.not_finite:
            parts.append(f"{self.not_finite:,} not finite, {self.skipped:,} skipped")
        return ", ".join(parts)


class Output:
    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self._process = os.getpid()
        self._rank = launched_rank()
        self._prefix = "surestep" if self._rank is None else f"surestep (rank {self._rank})"
        self._findings: dict[tuple[str, str], None] = {}
        self._totals: dict[tuple[str, str, int], Totals] = {}
        self._notes: list[str] = []

    @property
    def has_findings(self) -> bool:
        return bool(self._findings)

    def _print(self, lines: list[str]) -> None:
        if self._stream is not None and os.getpid() == self._process:
            with contextlib.suppress(OSError, ValueError):  # The script may have closed it.
                self._stream.write("".join(f"{printable(line)}\n" for line in lines))
                self._stream.flush()

    def tell(self, name: str, message: str, place: str) -> None:
        """`place` is for a message that names none."""
        message = message.replace(NOWHERE, place)
        place = named[0] if (named := _PLACE.search(message)) else place
        if (name, place) not in self._findings:
            self._findings[name, place] = None
            # A place stays on one line, to be found by a search.
            unbroken = _PLACE.sub(lambda match: match[0].replace(" ", "\0"), printable(message))
            lines = textwrap.wrap(unbroken, _WIDTH, break_long_words=False, break_on_hyphens=False)
            self._print([f"{self._prefix}: {name} at {place}", *("  " + line.replace("\0", " ") for line in lines)])

    def totals_of(self, optimizer: str, place: str, size: int) -> Totals:
        return self._totals.setdefault((optimizer, place, size), Totals())

    def note(self, text: str) -> None:
        """Add a line to the summary."""
        if text not in self._notes:
            self._notes.append(text)

    def tell_of_fault(self, error: Exception) -> None:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        fault = f"{type(error).__name__} in {Path(frame.filename).name}, line {frame.lineno}: {error}"
        self._print([f"{self._prefix}: a fault of its own has ended the watch, and the script goes on. {fault}"])
        self.note("The watch ended early, so later steps were neither checked nor guarded.")

    def print_summary(self) -> None:
        if self._rank and not self._findings:
            return
        count = len(self._findings)
        lines = [f"{name} at {place}: {totals}" for (name, place, _), totals in self._totals.items()]
        if len(lines) > _MOST_LISTED:
            lines[_MOST_LISTED:] = [f"{len(lines) - _MOST_LISTED} more optimizers"]
        lines = lines or ["No step of a torch.optim.Optimizer was seen in this process."]
        lines += [f"{name} at {place}" for name, place in self._findings] + self._notes
        title = f"{self._prefix}: {count or 'no'} finding{'s' * (count != 1)}"
        self._print([title, *(f"  {line}" for line in lines)])
