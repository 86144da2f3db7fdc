"""What a step returns, and how the host reads it."""

import dataclasses
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surestep.runtime.readout import Readout

SCALARS = ("loss", "overflow", "skipped", "loss_scale", "lr", "grad_norm")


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

    def as_dict(self) -> dict[str, Any]:
        """Return plain numbers for a logger. Local norms, if any, are `local_norm/0`, `local_norm/1` and so on."""
        scalars = torch.stack([getattr(self, name).to(self.loss.dtype) for name in SCALARS])
        values = (scalars if self.local_norms is None else torch.cat([scalars, self.local_norms])).tolist()
        result = dict(zip(SCALARS, values, strict=False))
        result.update(overflow=bool(result["overflow"]), skipped=bool(result["skipped"]))
        return result | {f"local_norm/{index}": norm for index, norm in enumerate(values[len(SCALARS) :])}

    def __repr__(self) -> str:
        if self.loss.is_meta:
            return "StepReport(on the meta device)"
        values = self.as_dict()
        digits = {"loss": 5, "grad_norm": 5, "lr": 5, "loss_scale": 8}  # A scale is a power of two, best seen whole.
        numbers = ", ".join(f"{name}={values[name]:.{count}g}" for name, count in digits.items())
        return f"StepReport({numbers}, skipped={values['skipped']}, overflow={values['overflow']})"


class Signs(NamedTuple):
    """What the host needs beside a report, to tell a skip's cause and whether it counts."""

    spike: Tensor | bool = False
    bad_buffers: Tensor | bool = False
    scale_can_fall: Tensor | bool = False
    bad_update: bool = False


def start_reading(report: StepReport, signs: Signs) -> Readout:
    """Queue one copy to the host."""
    values = dict(zip(Signs._fields, signs, strict=True)) | {name: getattr(report, name) for name in SCALARS}
    return Readout(values, like=report.loss)


def cause_of(values: dict[str, Any]) -> str | None:
    if not values.get("skipped"):
        return None
    if not values["overflow"]:
        return "spike" if values["spike"] else "empty"
    if values["bad_update"]:
        return "update"
    if not math.isfinite(values["loss"]):
        return "loss"
    return "buffer" if values["bad_buffers"] and math.isfinite(values["grad_norm"]) else "gradient"
