"""From a measurement to a verdict, and from a verdict to the next loss scale and spike level."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import surestep.kernels as kernels
from surestep.engine.local_norms import local_norms
from surestep.engine.options import GuardOptions
from surestep.engine.report import METRICS, Signs, StepReport, report_on_device, report_on_host
from surestep.engine.scales import DynamicScale, as_scale
from surestep.engine.statistics import Statistics, Verdict
from surestep.kernels import reference
from surestep.loss.weighting import BatchLoss
from surestep.loss.weights import Weight, as_tensor
from surestep.plugins.spikes import SpikeFilter
from surestep.runtime.findings import Findings


class Judge:
    def __init__(
        self, modules: Sequence[nn.Module], optimizers: Sequence[Optimizer], options: GuardOptions, findings: Findings
    ) -> None:
        self._modules = modules
        self._optimizers = optimizers
        self._findings = findings
        self.max_norm = math.inf if options.max_grad_norm is None else float(options.max_grad_norm)
        self.local_norm = options.local_norm
        self.scale = None if options.loss_scale is None else as_scale(options.loss_scale)
        self.spikes = None if options.spike_threshold is None else SpikeFilter(options.spike_threshold)

    def loss_scale(self, device: torch.device) -> Tensor | None:
        return None if self.scale is None else reference.moved(self.scale.value, device, kernels.wide_dtype(device))

    def may_grow(self, batch: BatchLoss) -> bool:
        """Whether unscaling could make a finite gradient overflow."""
        return (self.scale is not None and self.scale.minimum < 1) or (batch.relative and self.max_norm == math.inf)

    def verdict(self, measured: Statistics, metrics: Mapping[str, Weight]) -> Verdict:
        factors = measured.assess(self.max_norm)
        is_simple = measured.host_loss is not None and self.spikes is None and not self.local_norm
        return Verdict((self._on_host if is_simple else self._on_device)(measured, factors, metrics), measured, factors)

    def adapt(self, report: StepReport) -> None:
        if isinstance(self.scale, DynamicScale):
            self.scale.update(report.overflow, report.skipped)
        if self.spikes is not None:
            self.spikes.update(report.grad_norm, report.overflow, report.skipped)

    def lr(self, like: Tensor) -> Tensor:
        lr = self._optimizers[0].param_groups[0].get("lr")
        if isinstance(lr, Tensor) and lr.device == like.device:
            return lr.detach().reshape(()).to(like.dtype, copy=True)
        return torch.full_like(like, math.nan if lr is None else float(lr))

    def _on_host(self, measured: Statistics, factors: Tensor, metrics: Mapping[str, Weight]) -> StepReport:
        """As on the device, but in Python's numbers. Each tensor operation would cost a small step 1%."""
        if self._findings.has_asked:  # Part of the model or of the batch is on an accelerator.
            self._findings.answer_now()
        norm, _, _, non_finite = factors.tolist()
        empty = bool(measured.count == 0)
        scale = 1.0 if self.scale is None else self.scale.value.item()
        lr = self._optimizers[0].param_groups[0].get("lr") if measured.lr is None else measured.lr
        values: dict[str, Any] = {
            "loss": measured.host_loss,
            "overflow": non_finite and not empty,
            "skipped": non_finite or empty,
            "loss_scale": scale,
            "lr": math.nan if lr is None else float(lr),
            "grad_norm": norm,
            "spike": False,
            "bad_buffers": bool(measured.bad_buffers),
            "scale_can_fall": isinstance(self.scale, DynamicScale) and scale > self.scale.minimum,
            "loss_is_known": measured.loss_is_known,
            "lost_weights": bool(measured.lost_weights),
            "bad_update": False,
            **measured.notes,
        }
        for name, value in metrics.items():
            values[METRICS + name] = float(value)
        return report_on_host(measured.loss, values)

    def _on_device(self, measured: Statistics, factors: Tensor, metrics: Mapping[str, Weight]) -> StepReport:
        loss = measured.loss
        norm, _, _, non_finite = reference.moved(factors, loss.device, loss.dtype).unbind()
        overflow = skipped = non_finite.bool()
        if isinstance(empty := measured.count == 0, Tensor) or empty:
            overflow, skipped = overflow & (measured.count != 0), overflow | empty
        if "failed" in measured.notes:  # Such a step must not move the loss scale.
            has_failed = as_tensor(measured.notes["failed"], loss.device) != 0
            overflow = overflow & ~has_failed
            skipped = skipped | has_failed
        spike: Tensor | bool = False
        if self.spikes is not None:
            spike = self.spikes.is_spike(norm) & ~skipped
            skipped = skipped | spike
        lr = self.lr(loss) if measured.lr is None else measured.lr
        scale = torch.ones_like(loss) if (used := self.loss_scale(loss.device)) is None else used
        local: tuple[Tensor, ...] = ()
        if self.local_norm:
            groups = [group["params"] for optimizer in self._optimizers for group in optimizer.param_groups]
            local = local_norms(measured, self._modules, groups, self.local_norm == "group")
        can_fall = isinstance(self.scale, DynamicScale) and scale > self.scale.minimum
        bad_buffers = False if measured.bad_buffers is None else measured.bad_buffers
        lost = False if measured.lost_weights is None else measured.lost_weights
        signs = (
            Signs(spike, bad_buffers, can_fall, measured.loss_is_known, lost)._asdict()
            | self._findings.take_questions()
            | measured.notes
        )
        if measured.has_new_names is not None:
            signs["has_new_names"] = measured.has_new_names
        named = {name: as_tensor(value, loss.device) for name, value in metrics.items()}
        return report_on_device(signs, named, loss, overflow, skipped, scale, lr, norm, *local)
