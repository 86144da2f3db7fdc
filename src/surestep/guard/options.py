"""The options that every caller of the guard shares."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from surestep.guard.log import LogTarget
from surestep.guard.scales import LossScale
from surestep.runtime.arguments import number


class GuardOptions(NamedTuple):
    max_grad_norm: float | None = 1.0
    loss_scale: LossScale | float | Tensor | None = None
    scheduler: Any = None
    spike_threshold: float | str | None = None
    max_skips: int | None = 10
    local_norm: bool | str = False
    log: LogTarget | None = None

    def clip_limit(self) -> float:
        limit = math.inf if self.max_grad_norm is None else self.max_grad_norm
        return number("max_grad_norm", limit, finite=False, hint="None turns clipping off.")
