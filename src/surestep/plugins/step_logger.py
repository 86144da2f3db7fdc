"""The run's log in JSON Lines: a row for each step, and after it the user's own figures."""

import json
import math
import numbers
import os
from collections.abc import Mapping
from typing import IO, Any

from torch import Tensor

import surestep.formats as formats
from surestep.distributed.dtensors import whole
from surestep.engine.plugin import Plugin, Rewind
from surestep.engine.record import StepRecord
from surestep.engine.report import SCALARS
from surestep.engine.state import TrainingState
from surestep.plugins.layer_health import LayerHealth
from surestep.plugins.log_file import LogFile
from surestep.runtime.trees import map_tensors

LogTarget = str | os.PathLike[str] | IO[str]


class StepLogger(Plugin):
    """Only the first rank writes."""

    def __init__(self, training: TrainingState, target: LogTarget | None, health: LayerHealth | None = None) -> None:
        super().__init__(training)
        self._health = health
        self.has_target = target is not None
        self._file = None if target is None or training.ranks.rank else LogFile(target)
        optimizer = " and ".join(type(each).__name__ for each in training.optimizers)
        self._last_fields = {"optimizer": optimizer, "version": formats.LOG.version}
        self._figures: list[dict[str, Any]] = []

    def on_record(self, record: StepRecord) -> None:
        if self._file is None:
            return
        row = {name: getattr(record, name) for name in SCALARS}
        row |= {"overflow": bool(record.overflow), "skipped": bool(record.skipped), "cause": record.cause}
        row["max_grad_norm"] = self.training.max_norm if record.clipped_at is None else record.clipped_at
        if record.solver is not None:
            row |= {"status": str(record.solver.status), "evaluations": record.solver.evaluations}
        optional = {"metrics": _strict(record.metrics), "warnings": self.training.findings.take_unlogged()}
        if self._health is not None:
            row |= self._health.take_fields(record, row["max_grad_norm"])
        self._append(_strict(row) | {key: value for key, value in optional.items() if value})
        self.write_figures()

    def on_rewind(self, rewind: Rewind) -> None:
        self._append({"rollback": {"back": self.training.steps - rewind.to_step, "reason": rewind.reason}})

    def add_figures(self, values: Mapping[str, Any]) -> None:
        """They wait for the next step's row, or for `write_figures`."""
        for name, value in values.items():
            is_tensor = isinstance(value, Tensor)
            if not (value.numel() == 1 and not value.is_complex() if is_tensor else isinstance(value, numbers.Real)):
                found = f"a tensor of shape {tuple(value.shape)}" if is_tensor else repr(value)
                raise TypeError(f"record takes one real number for each name, but {name!r} is {found}.")
        if not self.has_target:
            self.training.findings.add("no_log", "record has no log to write to. Pass log=FILE.")
            self.training.findings.tell()
        kept = map_tensors(lambda value: whole(value).detach().clone(), dict(values))  # On every rank, for a DTensor.
        if self._file is not None and kept:
            self._figures.append(kept)

    def write_figures(self) -> None:
        while self._figures:
            self._append({"record": _strict({name: float(value) for name, value in self._figures.pop(0).items()})})

    def write_late_warnings(self) -> None:
        """For those that came after the last step."""
        if warnings := self.training.findings.take_unlogged():
            self._append({"record": {}, "warnings": warnings})

    def _append(self, row: Mapping[str, Any]) -> None:
        if self._file is not None:
            self._file.append(json.dumps({"step": self.training.counter.steps, **row, **self._last_fields}) + "\n")


def _strict(row: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity."""
    return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in row.items()}
