"""What a step returns."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from surestep.engine.record import RecordInTransit, StepRecord

SCALARS = ("loss", "overflow", "skipped", "loss_scale", "lr", "grad_norm")
_FLAGS = ("overflow", "skipped")
_STATUSES = ("converged", "stalled", "budget_spent")


@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class StepReport:
    """One step's results, as tensors on the model's device. Printing it, or `as_dict`, makes the host wait.

    Attributes:
        loss: The unscaled mean loss over the whole batch, or 0 if the batch counted nothing.
        overflow: Whether the loss, a gradient, or a buffer or parameter that forward wrote, was non-finite.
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

    def __init__(self, record: StepRecord, loss: Tensor, local_norms: tuple[Tensor, Tensor] | None = None) -> None:
        """Steps make their reports themselves.

        Args:
            record: All that the engine knows of the step.
            loss: Its loss, on the model's device.
            local_norms: Its local norms and their sizes, if asked for.
        """
        vars(self).update(_record=record, loss=loss)
        if local_norms is not None:
            vars(self).update(zip(("local_norms", "sizes"), local_norms, strict=True))

    def __getattr__(self, name: str) -> Any:
        """Make a field's tensor when it is first asked for. Most never are."""
        if name not in SCALARS:
            raise AttributeError(f"'StepReport' object has no attribute {name!r}")
        return vars(self).setdefault(name, self._as_tensor(getattr(self._record, name), is_flag=name in _FLAGS))

    def _as_tensor(self, value: Any, *, is_flag: bool = False) -> Tensor:
        if isinstance(value, Tensor):
            return value
        return self.loss.new_full((), value, dtype=torch.bool if is_flag else self.loss.dtype)

    @functools.cached_property
    def metrics(self) -> dict[str, Tensor]:
        """The loss's terms and metrics by name, each the exact mean over the whole batch."""
        return {name: self._as_tensor(value) for name, value in self._record.metrics.items()}

    @property
    def cause(self) -> str | None:
        """None, or the log's word for why the step was skipped. Reading it makes the host wait."""
        return RecordInTransit(self._record, self.loss).read().cause

    @property
    def status(self) -> str | None:
        """How a solver's step ended, as in its `result`. None for other optimizers, and for a skipped step."""
        return None if (result := self._record.solver) is None else str(result.status)

    @property
    def evaluations(self) -> int | None:
        """How often a solver evaluated the loss in this step, or None."""
        return None if (result := self._record.solver) is None else int(result.evaluations)

    def as_dict(self) -> dict[str, Any]:
        """Return plain numbers for a logger. They include `metrics/<name>`, `solver/stalled` and `local_norm/0`."""
        named = {name: getattr(self, name) for name in SCALARS}
        named |= {f"metrics/{name}": value for name, value in self.metrics.items()}
        scalars = torch.stack([value.to(self.loss.dtype) for value in named.values()])
        values = (scalars if self.local_norms is None else torch.cat([scalars, self.local_norms])).tolist()
        result = dict(zip(named, values, strict=False))
        result |= {name: bool(result[name]) for name in _FLAGS}
        if self.status is not None:  # A status is a set of flags, since loggers take only numbers.
            result |= {f"solver/{status}": self.status == status for status in _STATUSES}
            result["solver/evaluations"] = self.evaluations
        return result | {f"local_norm/{index}": norm for index, norm in enumerate(values[len(named) :])}

    def __repr__(self) -> str:
        if self.loss.is_meta:
            return "StepReport(on the meta device)"
        values = self.as_dict()
        digits = {"loss": 5, "grad_norm": 5, "lr": 5, "loss_scale": 8}  # A scale is a power of two, best seen whole.
        numbers = ", ".join(f"{name}={values[name]:.{count}g}" for name, count in digits.items())
        outcome = f", status={self.status}, evaluations={self.evaluations}" if self.status else ""
        return f"StepReport({numbers}, skipped={values['skipped']}, overflow={values['overflow']}{outcome})"
