"""What a guard puts into its log: a row for each step, and after it the user's own figures."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from surestep.distributed.dtensors import whole
from surestep.guard.log import LogTarget, StepLog
from surestep.runtime.findings import Findings
from surestep.runtime.trees import map_tensors


class Journal:
    def __init__(
        self, target: LogTarget | None, rank: int, findings: Findings, max_norm: float, optimizers: Sequence[Optimizer]
    ) -> None:
        self._has_log = target is not None
        self._findings = findings
        self._max_norm = max_norm
        name = " and ".join(type(optimizer).__name__ for optimizer in optimizers)
        self._log = None if target is None or rank else StepLog(target, name)
        self._records: list[dict[str, Any]] = []

    def write_step(self, step: int, values: Mapping[str, float], cause: str | None) -> None:
        if self._log is not None:
            self._log.write(step, values, cause, self._max_norm, self._findings.take_unlogged())
            self.write_records(step)

    def write_rollback(self, step: int, to_step: int, reason: str) -> None:
        if self._log is not None:
            self._log.write_rollback(step, to_step, reason)

    def add_record(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            is_tensor = isinstance(value, Tensor)
            if not (value.numel() == 1 and not value.is_complex() if is_tensor else isinstance(value, numbers.Real)):
                found = f"a tensor of shape {tuple(value.shape)}" if is_tensor else repr(value)
                raise TypeError(f"record takes one real number for each name, but {name!r} is {found}.")
        if not self._has_log:
            self._findings.add("no_log", "record has no log to write to. Pass log=FILE.")
            self._findings.tell()
        kept = map_tensors(lambda value: whole(value).detach().clone(), dict(values))  # On every rank, for a DTensor.
        if self._log is not None and kept:
            self._records.append(kept)

    def write_records(self, step: int) -> None:
        while self._log is not None and self._records:
            self._log.write_record(step, self._records.pop(0))
