"""What is known of one step, and how it gets from the device to the host."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surestep.optim.solvers.result import Result
from surestep.runtime.readout import HostCopy

Scalar = Any  # A Python number or flag, or a tensor that only its device can read without a wait.


class StepRecord(NamedTuple):
    """The first six fields are the report's. Plug-ins get records that have been read, with Python's values alone."""

    loss: Scalar
    overflow: Scalar
    skipped: Scalar
    loss_scale: Scalar
    lr: Scalar
    grad_norm: Scalar
    # Why it was skipped, and whether that counts.
    spike: Scalar
    bad_buffers: Scalar
    lost_weights: Scalar  # By the update before this step.
    has_failed: Scalar  # Some rank raised an error.
    scale_can_fall: Scalar
    loss_is_known: bool
    has_new_names: Scalar  # Of metrics, which the ranks have yet to exchange.
    metrics: Mapping[str, Scalar]
    sums: Mapping[str, Scalar]  # Over the ranks, of what each plug-in contributed.
    answers: Mapping[str, Scalar]  # To the checks' questions.
    written: Scalar = ()  # The flags of a comparison that looks for what forward writes.
    bad_update: bool = False
    loses_weights: Scalar = False  # By this step's update.
    solver: Result | None = None
    clipped_at: float | None = None  # By a watched script's own clipping.

    @property
    def cause(self) -> str | None:
        """The log's word for why the step was skipped."""
        if not self.skipped:
            return None
        if not self.overflow:
            return "spike" if self.spike else "empty"
        if self.lost_weights:
            return "weights"
        if self.bad_update:
            return "update"
        if self.loss_is_known and not math.isfinite(self.loss):
            return "loss"
        return "buffer" if self.bad_buffers and math.isfinite(self.grad_norm) else "gradient"


def _with_tensors_mapped(record: StepRecord, function: Callable[[Tensor], Any]) -> StepRecord:
    def mapped(value: Any) -> Any:
        if type(value) is dict:
            return {name: mapped(item) for name, item in value.items()}
        return function(value) if isinstance(value, Tensor) else value

    return StepRecord(*map(mapped, record))


class RecordInTransit:
    """Starts one copy of a record's tensors to the host, by way of the device and dtype of `like`."""

    def __init__(self, record: StepRecord, like: Tensor) -> None:
        self._record = record
        tensors: list[Tensor] = []
        _with_tensors_mapped(record, tensors.append)
        self._copy = None
        if tensors:
            self._copy = HostCopy(torch.hstack([tensor.to(like) for tensor in tensors]))

    def read(self) -> StepRecord:
        """The host waits, unless the device has got that far."""
        if self._copy is None:
            return self._record
        values = iter(self._copy.tolist())

        def take(tensor: Tensor) -> Any:
            if tensor.dim():
                return list(itertools.islice(values, len(tensor)))
            return bool(next(values)) if tensor.dtype == torch.bool else next(values)

        return _with_tensors_mapped(self._record, take)
