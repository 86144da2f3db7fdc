"""Messages to the user about compiling."""

import sys

from surestep.runtime.findings import Findings

MOST_GRAPHS = 16


class MustRunEagerly(RuntimeError):
    """Compiled code cannot finish this pass. Eager execution may give a clearer error, or none."""


class Notices:
    """Tells the user when compiling starts or is given up. `where` is the loss function's place in the source."""

    def __init__(self, findings: Findings, where: str, *, is_first_rank: bool) -> None:
        self._findings = findings
        self._where = where
        self._is_silent = not is_first_rank

    def compiling(self, what: str) -> None:
        if not self._is_silent and self._findings.wants("compile"):
            print(f"surestep: compiling {what}. That can take a minute; later runs use the cache.", file=sys.stderr)

    def stopped(self, reason: str, where: str | None = None) -> None:
        self._findings.add(
            "compile",
            f"Compiling stopped ({where or self._where}): {reason}. The step runs uncompiled, with the same results.",
        )

    def disagreed(self, difference: float) -> None:
        self.stopped(f"The graph's results differ from eager execution's, by {difference:.2g} of their size")
