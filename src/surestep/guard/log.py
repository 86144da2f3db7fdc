"""The run's log: JSON Lines, one row per step, appended."""

import contextlib
import json
import math
import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from surestep.guard.report import SCALARS, metrics_in, outcome_in

FORMAT_VERSION = 1

LogTarget = str | os.PathLike[str] | IO[str]


class StepLog:
    def __init__(self, target: LogTarget, optimizer: str) -> None:
        self._last_fields = {"optimizer": optimizer, "version": FORMAT_VERSION}
        if isinstance(target, str | os.PathLike):
            path = Path(target).expanduser()
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file: IO[str] = path.open("a", encoding="utf-8", newline="\n")
            weakref.finalize(self, _close, self._file)
            self._pending = "\n" if _ends_mid_line(path) else ""
        elif hasattr(target, "write"):
            self._file, self._pending = target, ""
        else:
            raise TypeError(f"log must be a path or an open text file, not {target!r}.")

    def write(
        self, step: int, values: Mapping[str, float], cause: str | None, max_norm: float, warnings: Sequence[Any] = ()
    ) -> None:
        scalars = {name: values[name] for name in SCALARS} | {key: bool(values[key]) for key in ("overflow", "skipped")}
        row = _strict({"step": step, **scalars, "cause": cause, "max_grad_norm": max_norm, **outcome_in(values)})
        optional = {"metrics": _strict(metrics_in(values)), "warnings": warnings}
        self._append(row | {key: value for key, value in optional.items() if value})

    def write_record(self, step: int, values: Mapping[str, Any]) -> None:
        self._append({"step": step, "record": _strict({name: float(value) for name, value in values.items()})})

    def write_rollback(self, step: int, to_step: int, reason: str) -> None:
        self._append({"step": step, "rollback": {"back": step - to_step, "reason": reason}})

    def _append(self, row: Mapping[str, Any]) -> None:
        line, self._pending = self._pending + json.dumps({**row, **self._last_fields}) + "\n", ""
        self._file.write(line)
        self._file.flush()  # A killed run keeps its rows, and a live one can be watched.


def _strict(row: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity."""
    return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in row.items()}


def _close(file: IO[str]) -> None:
    with contextlib.suppress(OSError):  # Every row was flushed, so the step has raised this already.
        file.close()


def _ends_mid_line(path: Path) -> bool:
    """Whether a killed run left a torn row, which must not swallow the next one."""
    if not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read(1) != b"\n"
