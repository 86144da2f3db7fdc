"""Norms and scaling of a list of tensors of any devices, dtypes and layouts."""

import collections
import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from surestep._torch.tensors import layout_check
from surestep.kernels import backends, layout, reference
from surestep.kernels.interface import Operands
from surestep.kernels.planner import Part, plan_parts


class _Plan:
    """How a list with given layouts splits among backends. It holds no tensor and no address."""

    def __init__(self, tensors: Sequence[Tensor], settings: backends.Settings, fused: bool) -> None:
        self.key = (len(tensors), settings, fused)
        self.plain = all(map(layout.is_plain, tensors))
        self.matches = layout_check(tensors)
        self.device = tensors[0].device
        self.wide = _common_wide_dtype(tensors)
        self.assessor = backends.fused_backend(self.device, self.wide) if fused and self.wide == torch.float64 else None
        fusable = fused and self.wide == torch.float64
        self.parts = plan_parts(tensors, ((fusable and layout.addressable(t), None) for t in tensors), self.wide)
        self._bytes = [tensors[index].nbytes for part in self.parts for index in part.indices]

    def is_disjoint(self, bound: list[tuple[Part, Operands]]) -> bool:
        """Whether the tensors are known not to share memory, from addresses that fused kernels need anyway."""
        if not all(part.fused for part in self.parts):
            return False
        starts = [address for _, operands in bound for address in operands.addresses]
        return all(map(operator.le, sorted(map(operator.add, starts, self._bytes)), sorted(starts)[1:]))


# Training calls with the same few layouts over and over, and planning costs more than a small update.
_recent_plans: collections.deque[_Plan] = collections.deque(maxlen=64)


def _find_plan(tensors: Sequence[Tensor], fused: bool) -> _Plan | None:
    key = (len(tensors), backends.settings(), fused)
    for plan in tuple(_recent_plans):
        if plan.key == key and plan.matches(*tensors):
            return plan
    return None


def _plan_for(tensors: Sequence[Tensor], fused: bool) -> _Plan:
    plan = _find_plan(tensors, fused)
    if plan is None:
        plan = _Plan(tensors, backends.settings(), fused)
        if plan.matches(*tensors):
            _recent_plans.appendleft(plan)
    return plan


def _common_wide_dtype(tensors: Sequence[Tensor]) -> torch.dtype:
    narrow = any(backends.wide_dtype(device) == torch.float32 for device in {t.device for t in tensors})
    return torch.float32 if narrow else torch.float64


def _bind(plan: _Plan, tensors: Sequence[Tensor]) -> list[tuple[Part, Operands]]:
    return [(part, Operands(layout.pick(tensors, part.indices))) for part in plan.parts]


class TensorList:
    """A non-empty list of tensors, for use while none of them is resized or given other storage.

    DTensors count with their local shard. With `fused=False`, only torch operations run.
    """

    def __init__(self, tensors: Sequence[Tensor], *, fused: bool = True) -> None:
        self.tensors = tensors
        self.fused = fused
        plan = _find_plan(tensors, fused)
        if plan is None or not plan.plain:
            plan = _plan_for(tensors, fused) if all(map(layout.is_plain, tensors)) else None
        # While this stays the same object, the tensors' types and layouts and the choice of backend are the same.
        self.plain_layout = plan
        self._plain = None if plan is None else (plan, _bind(plan, tensors))
        self._measurable = self._plain

    def holds(self, tensors: Sequence[Tensor], fused: bool) -> bool:
        """Whether this list can stand for a new one of these tensors."""
        is_alike = self._plain is not None and fused == self.fused and len(tensors) == len(self.tensors)
        return is_alike and all(map(operator.is_, tensors, self.tensors))

    def operands(self, indices: list[int]) -> Operands:
        """Return the tensors at ascending `indices`, with their addresses if those were read already."""
        if self._plain is not None and len(indices) == len(self.tensors) and len(self._plain[1]) == 1:
            return self._plain[1][0][1]
        return Operands(layout.pick(self.tensors, indices))

    def _measured_views(self) -> tuple[_Plan, list[tuple[Part, Operands]]]:
        wide = _common_wide_dtype(self.tensors)
        with torch.no_grad():
            views = [layout.real_view(layout.summed_values(tensor, wide)) for tensor in self.tensors]
        plan = _plan_for(views, self.fused)
        self._measurable = plan, _bind(plan, views)
        return self._measurable

    def square_sums(self, *, per_tensor: bool = False) -> Tensor:
        """Return square sums on the first tensor's device: a row per tensor if `per_tensor`, else any number."""
        plan, bound = self._measurable or self._measured_views()
        if len(bound) == 1:
            part, operands = bound[0]
            return part.kernels.square_sums(operands, per_tensor)
        sums = [part.kernels.square_sums(operands, per_tensor) for part, operands in bound]
        sums = [reference.moved(rows, plan.device, plan.wide) for rows in sums]
        if not per_tensor:
            return torch.cat(sums)
        rows = {i: row for (part, _), block in zip(bound, sums, strict=True) for i, row in zip(part.indices, block)}  # noqa: B905
        return torch.stack([rows[index] for index in range(len(rows))])

    def is_finite(self) -> bool:
        """Whether all values are finite. The host waits."""
        return math.isfinite(sum(map(sum, self.square_sums().tolist())))

    def assess(
        self,
        sums: Tensor | None,
        max_norm: float | Tensor,
        grad_scale: Tensor | None = None,
        found_inf: Tensor | None = None,
    ) -> Tensor:
        """Turn square sums into a verdict; see `Backend.assess`. Without `sums`, the verdict only unscales."""
        plan, _ = self._measurable or self._measured_views()
        if sums is None:
            sums = torch.zeros(1, 3, dtype=plan.wide, device=plan.device)
        elif sums.dtype != plan.wide or sums.device != plan.device:
            sums = reference.moved(sums, plan.device, plan.wide)
        if grad_scale is not None and grad_scale.dim():
            grad_scale = grad_scale.reshape(())
        if found_inf is not None and found_inf.dim():
            found_inf = found_inf.reshape(())
        if plan.assessor is None or type(sums) is not Tensor:  # Subclasses may have no address.
            return reference.assess(sums, max_norm, grad_scale, found_inf)
        return plan.assessor.assess(sums.contiguous(), max_norm, grad_scale, found_inf)

    def scale_(self, verdict: Tensor) -> None:
        """Multiply the tensors in place by a verdict's factors, unless it says skip."""
        originals: list[tuple[Tensor, Tensor]] = []
        if self._plain is not None and self._plain[0].is_disjoint(self._plain[1]):
            bound = self._plain[1]
        else:
            with torch.no_grad():
                views = [layout.writable_values(tensor) for tensor in self.tensors]
                # Autograd can hand out overlapping gradients. Scaling copies of them scales the shared part once.
                for index in layout.overlapping(views):
                    originals.append((views[index], views[index].clone()))
                    views[index] = originals[-1][1]
            bound = _bind(_plan_for(views, self.fused), views)
        for part, operands in bound:
            part.kernels.scale_(operands, reference.moved(verdict, part.device, backends.wide_dtype(part.device)))
            increment_version(operands.tensors)
        for view, scaled in originals:
            view.detach().copy_(scaled)
        if self._plain is None:  # A DTensor counts apart from its shard.
            increment_version(self.tensors)


def non_finite(tensors: Sequence[Tensor]) -> list[bool]:
    """Return for each tensor whether this rank's part of it holds a NaN or an infinity. The host waits."""
    floats = {
        i: t.detach() for i, t in enumerate(tensors) if (t.is_floating_point() or t.is_complex()) and not t.is_meta
    }
    finite = TensorList([*floats.values()]).square_sums(per_tensor=True).sum(1).isfinite().tolist() if floats else []
    bad = {index for index, is_finite in zip(floats, finite, strict=True) if not is_finite}
    return [index in bad for index in range(len(tensors))]
