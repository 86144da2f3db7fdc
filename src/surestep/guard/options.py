"""The options that every caller of the guard shares."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from surestep.engine.scales import LossScale
from surestep.plugins.checks.runner import actions_for
from surestep.plugins.step_logger import LogTarget
from surestep.runtime.arguments import check_range, number, whole_number


class GuardOptions(NamedTuple):
    max_grad_norm: float | None = None
    loss_scale: LossScale | float | Tensor | None = None
    scheduler: Any = None
    spike_threshold: float | str | None = None
    max_skips: int | None = 10
    local_norm: bool | str = False
    log: LogTarget | None = None
    checks: str | Mapping[str, str | None] | None = "warn"
    ema: float | None = None
    rollback: Any = False

    def check(self) -> None:
        actions_for(self.checks)
        if self.max_grad_norm is not None:
            number("max_grad_norm", self.max_grad_norm, finite=False, hint="None turns clipping off.")
        if self.ema is not None:
            hint = "It is the average's decay, such as 0.999."
            if isinstance(self.ema, bool) or not isinstance(self.ema, numbers.Real):
                raise TypeError(f"ema must be a number, not {self.ema!r}. {hint}")
            check_range("ema", self.ema, 0, below=1, hint=hint)
        if self.max_skips is not None:
            whole_number("max_skips", self.max_skips, least=0)
        if not isinstance(self.local_norm, bool) and self.local_norm != "group":
            raise ValueError(f'local_norm must be False, True or "group", not {self.local_norm!r}.')
