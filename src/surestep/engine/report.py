"""What a step returns, and how the host reads it."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surestep.optim.solvers.result import Result
from surestep.runtime.readout import Readout

SCALARS = ("loss", "overflow", "skipped", "loss_scale", "lr", "grad_norm")
METRICS = "metrics/"
_SOLVER = "solver/"
_STATUSES = ("converged", "stalled", "budget_spent")
_FLAGS = ("overflow", "skipped")


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class StepReport:
    """One step's results, as tensors on the model's device. Printing it, or `as_dict`, makes the host wait.

    Attributes:
        loss: The unscaled mean loss over the whole batch, or 0 if the batch counted nothing.
        overflow: Whether the loss, a gradient or a buffer was non-finite.
        skipped: Whether the update was left out: for an overflow, a spike, or a batch that counted nothing.
        loss_scale: The scale that this step used.
        lr: The first parameter group's learning rate in this step.
        grad_norm: The L2 norm of the unscaled gradients, before clipping.
        local_norms: With `local_norm`, that norm for each trainable tensor or each group.
        sizes: With `local_norm`, the number of elements behind each of `local_norms`.
    """

    loss: Tensor
    overflow: Tensor
    skipped: Tensor
    loss_scale: Tensor
    lr: Tensor
    grad_norm: Tensor
    local_norms: Tensor | None = None
    sizes: Tensor | None = None

    @functools.cached_property
    def metrics(self) -> dict[str, Tensor]:
        """The loss's terms and metrics by name, each the exact mean over the whole batch."""
        return {name: self.loss.new_full((), value) for name, value in metrics_in(vars(self).get("values", {})).items()}

    @property
    def cause(self) -> str | None:
        """None, or the log's word for why the step was skipped. Reading it makes the host wait."""
        return cause_of(read_now(self))

    @property
    def status(self) -> str | None:
        """How a solver's step ended, as in its `result`. None for other optimizers, and for a skipped step."""
        return outcome_in(vars(self).get("values", {})).get("status")

    @property
    def evaluations(self) -> int | None:
        """How often a solver evaluated the loss in this step, or None."""
        return outcome_in(vars(self).get("values", {})).get("evaluations")

    def __getattr__(self, name: str) -> Any:
        """Make a field of a report from the host when it is first asked for. Most steps' reports never are."""
        if name not in SCALARS or "values" not in vars(self):
            raise AttributeError(f"'StepReport' object has no attribute {name!r}")
        dtype = torch.bool if name in _FLAGS else self.loss.dtype
        return vars(self).setdefault(name, self.loss.new_full((), vars(self)["values"][name], dtype=dtype))

    def as_dict(self) -> dict[str, Any]:
        """Return plain numbers for a logger. They include `metrics/<name>`, `solver/stalled` and `local_norm/0`."""
        named = {name: getattr(self, name) for name in SCALARS} | {METRICS + key: v for key, v in self.metrics.items()}
        scalars = torch.stack([value.to(self.loss.dtype) for value in named.values()])
        values = (scalars if self.local_norms is None else torch.cat([scalars, self.local_norms])).tolist()
        result = dict(zip(named, values, strict=False))
        result.update(overflow=bool(result["overflow"]), skipped=bool(result["skipped"]))
        result |= {key: value for key, value in vars(self).get("values", {}).items() if key.startswith(_SOLVER)}
        return result | {f"local_norm/{index}": norm for index, norm in enumerate(values[len(named) :])}

    def __repr__(self) -> str:
        if self.loss.is_meta:
            return "StepReport(on the meta device)"
        values = self.as_dict()
        digits = {"loss": 5, "grad_norm": 5, "lr": 5, "loss_scale": 8}  # A scale is a power of two, best seen whole.
        numbers = ", ".join(f"{name}={values[name]:.{count}g}" for name, count in digits.items())
        outcome = f", status={self.status}, evaluations={self.evaluations}" if self.status else ""
        return f"StepReport({numbers}, skipped={values['skipped']}, overflow={values['overflow']}{outcome})"


class Signs(NamedTuple):
    """What the host needs beside a report, to tell a skip's cause and whether it counts."""

    spike: Tensor | bool = False
    bad_buffers: Tensor | bool = False
    scale_can_fall: Tensor | bool = False
    loss_is_known: bool = True
    lost_weights: Tensor | bool = False  # By the update before this step.
    bad_update: bool = False


def metrics_in(values: Mapping[str, float]) -> dict[str, float]:
    return {key.removeprefix(METRICS): value for key, value in values.items() if key.startswith(METRICS)}


def report_on_device(signs: Mapping[str, Tensor | float], metrics: dict[str, Tensor], *fields: Any) -> StepReport:
    """`signs` are the `Signs`, and whatever else the host wants to read with them."""
    report = StepReport(*fields)
    vars(report).update(signs=signs, metrics=metrics)  # No fields, since released programs may count those.
    return report


def report_on_host(loss: Tensor, values: dict[str, float]) -> StepReport:
    """`values` has the report's `SCALARS`, the `Signs` and the metrics."""
    report = object.__new__(StepReport)
    vars(report).update(loss=loss, values=values)
    return report


def start_reading(report: StepReport, **more: Tensor) -> Readout:
    """Queue one copy to the host."""
    signs = vars(report).get("signs", Signs()._asdict()) | {
        METRICS + name: value for name, value in report.metrics.items()
    }
    return Readout(signs | {name: getattr(report, name) for name in SCALARS} | more, like=report.loss)


def read_now(report: StepReport) -> dict[str, float]:
    return vars(report).get("values") or start_reading(report).values()


def with_changes(report: StepReport, **changes: float) -> StepReport:
    """Return a report with other values and signs. The host waits."""
    changed = report_on_host(report.loss, read_now(report) | changes)
    vars(changed).update(local_norms=report.local_norms, sizes=report.sizes)
    return changed


def with_outcome(report: StepReport, result: Result) -> StepReport:
    """A status is a set of flags, since loggers take only numbers."""
    flags = {_SOLVER + status: result.status == status for status in _STATUSES}
    return with_changes(report, **flags, **{_SOLVER + "evaluations": result.evaluations})


def outcome_in(values: Mapping[str, float]) -> dict[str, Any]:
    status = next((status for status in _STATUSES if values.get(_SOLVER + status)), None)
    return {"status": status, "evaluations": values[_SOLVER + "evaluations"]} if status else {}


def cause_of(values: Mapping[str, Any]) -> str | None:
    if not values["skipped"]:
        return None
    if not values["overflow"]:
        return "spike" if values["spike"] else "empty"
    if values["lost_weights"]:
        return "weights"
    if values["bad_update"]:
        return "update"
    if values["loss_is_known"] and not math.isfinite(values["loss"]):
        return "loss"
    return "buffer" if values["bad_buffers"] and math.isfinite(values["grad_norm"]) else "gradient"
