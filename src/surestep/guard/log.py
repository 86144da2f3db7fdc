"""The run's log: JSON Lines, one row per step, appended."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from typing import IO, Any

from surestep.engine.report import SCALARS, metrics_in, outcome_in
from surestep.plugins.log_file import LogFile

FORMAT_VERSION = 1

LogTarget = str | os.PathLike[str] | IO[str]


class StepLog:
    def __init__(self, target: LogTarget, optimizer: str) -> None:
        self._last_fields = {"optimizer": optimizer, "version": FORMAT_VERSION}
        self._file = LogFile(target)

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
        self._file.append(json.dumps({**row, **self._last_fields}) + "\n")


def _strict(row: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity."""
    return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in row.items()}
