"""Skips a finite gradient whose square would overflow the state of an optimizer such as torch's Adam.

An infinite second moment never decays, so its weight would never move again.
"""

import math

import torch

from surestep.engine.plugin import Plugin
from surestep.engine.record import StepRecord
from surestep.engine.state import TrainingState
from surestep.loss.weights import Weight
from surestep.optim.fused import FusedOptimizer
from surestep.runtime.flags import Flag
from surestep.runtime.text import warn
from surestep.runtime.wrappers import parameter_groups

_LIMITS = (math.inf, *(math.sqrt(torch.finfo(dtype).max) for dtype in (torch.float64, torch.float32, torch.float16)))
_INDICES = {torch.float64: 1, torch.complex128: 1, torch.float16: 3}


def _limit_for(training: TrainingState) -> float:
    """An optimizer that divides by a root of squares has an `eps`. Ours keep their squares in range."""
    others = [optimizer for optimizer in training.optimizers if not isinstance(optimizer, FusedOptimizer)]
    dtypes = {param.dtype for group in parameter_groups(others) if "eps" in group for param in group["params"]}
    index = max((_INDICES.get(dtype, 2) for dtype in dtypes), default=0)
    if training.strategy.layout.stages > 1:  # Stages may have different optimizers, and must skip together.
        index = training.ranks.largest(index)
    return _LIMITS[index] if training.max_norm >= _LIMITS[index] else math.inf


class HugeGradients(Plugin):
    """`limit` is the gradient norm from which a step counts as a spike. It is infinite if no norm does harm."""

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self.limit = _limit_for(training)
        self._has_warned = False

    def veto(self, grad_norm: Weight) -> Flag:
        return grad_norm >= self.limit

    def on_record(self, record: StepRecord) -> None:
        if record.cause == "spike" and record.grad_norm >= self.limit and not self._has_warned:
            self._has_warned = True
            warn(
                f"Step {self.training.counter.steps} was skipped as a spike: its gradient norm is "
                f"{record.grad_norm:.3g}, and the square of that would overflow the optimizer's state. To take such "
                "steps, pass max_grad_norm, or use surestep.AdamW."
            )
