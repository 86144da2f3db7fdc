"""Each trained tensor's gradient, size and update, for the log, in the first step of each of the checks' looks."""

import math
from typing import Any

import torch
from torch import Tensor

from surestep._torch.tensors import local_shard
from surestep.distributed.checksums import has_plain_bits
from surestep.engine.plugin import Plugin
from surestep.engine.record import StepRecord
from surestep.engine.report import StepReport
from surestep.engine.state import TrainingState
from surestep.engine.statistics import Statistics
from surestep.kernels import TensorList, reference
from surestep.plugins.checks.base import sample
from surestep.plugins.checks.runner import Checks
from surestep.runtime.flags import Flag
from surestep.runtime.readout import HostCopy

_COPIED = 2**16  # About so many values of each tensor show its update, so that a large model is not held twice.
_FIELDS = ("grad_norm", "weight_norm", "update_norm")


def _norms(tensors: list[Tensor], like: Tensor, divisor: Tensor | None = None) -> Tensor:
    sums = reference.moved(TensorList(tensors).square_sums(per_tensor=True), like.device, like.dtype)
    return reference.norms(sums, divisor)


def _rounded(value: float) -> float | None:
    return float(f"{value:.4g}") if math.isfinite(value) else None


class LayerHealth(Plugin):
    """Where a tensor is sharded, this rank's part stands for the whole."""

    def __init__(self, training: TrainingState, checks: Checks) -> None:
        super().__init__(training)
        self._checks = checks
        self._params: list[Tensor] = []
        self._before: list[Tensor] = []
        self._norms: list[Tensor] = []
        self._unread: tuple[list[Tensor], HostCopy] | None = None
        self._is_due = False
        self._applied = 0
        self._clipped = 0

    def on_statistics(self, statistics: Statistics) -> None:
        self._is_due |= self._checks.is_looking
        if not self._is_due:
            return
        trained = dict.fromkeys(self.training.parameters())
        in_model_order = (param for root in self.training.modules for param in root.parameters() if param in trained)
        params = dict.fromkeys([*in_model_order, *trained])
        self._params = [p for p in params if p.requires_grad and has_plain_bits(p) and local_shard(p).numel()]
        if self._params:
            grads = [statistics.loss.new_zeros(1) if param.grad is None else param.grad for param in self._params]
            self._norms = [_norms(grads, statistics.loss, statistics.divisor), _norms(self._params, statistics.loss)]
            self._before = [sample(param, _COPIED).clone() for param in self._params]

    def after_update(self, report: StepReport, skipped: Flag) -> None:
        if self._before:
            moves = [sample(param, _COPIED) - old for param, old in zip(self._params, self._before, strict=True)]
            self._unread = self._params, HostCopy(torch.cat([*self._norms, _norms(moves, self._norms[0])]))

    def on_close(self) -> None:
        self._before = []

    def _lost_factor(self, record: StepRecord, grad_norms: list[float]) -> float:
        """A watched script has clipped its gradients already, or has left a loss scale in them."""
        if record.clipped_at:
            return max(1.0, record.grad_norm / record.clipped_at)
        total = math.hypot(*grad_norms)
        return record.grad_norm / total if self.training.is_watched and total else 1.0

    def take_fields(self, record: StepRecord, max_norm: float) -> dict[str, Any]:
        """Return what this step's row gains. After a step that was skipped, the next one is measured."""
        if not record.skipped:
            self._applied += 1
            self._clipped += record.grad_norm > max_norm
        unread = self._unread
        self._unread = None
        if unread is None or record.skipped:
            return {}
        params, copy = unread
        values = copy.tolist()
        factor = self._lost_factor(record, values[: len(params)])
        layers = {}
        for index, (name, param) in enumerate(zip(self.training.names.of(params), params, strict=True)):
            grad, weight, update = values[index :: len(params)]
            size = local_shard(param).numel() * (1 + param.is_complex())
            whole = math.sqrt(param.numel() / local_shard(param).numel())
            norms = (
                grad * whole * factor,
                weight * whole,
                update * whole * math.sqrt(size / len(range(0, size, size // _COPIED | 1))),
            )
            layers[name] = dict(zip(_FIELDS, map(_rounded, norms), strict=True))
        fields = {"layers": layers, "clipped_share": round(self._clipped / self._applied, 4)}
        self._is_due = False
        self._applied = 0
        self._clipped = 0
        return fields
