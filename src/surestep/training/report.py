"""What a step returns."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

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
