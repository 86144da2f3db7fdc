"""torch's stages and schedules. Importing them is slow, so this module is loaded when a pipeline is built."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import pipelining

from surestep._torch.pipelining import Callbacks, Stage
from surestep.distributed.ranks import Ranks
from surestep.steps.pipeline.wire import Specs, blanks

# Each schedule, and the one that takes over for counts of micro-batches that it refuses. Results are the same.
_SCHEDULES = {
    "gpipe": (pipelining.ScheduleGPipe, pipelining.ScheduleGPipe),
    "1f1b": (pipelining.Schedule1F1B, pipelining.ScheduleGPipe),
    "interleaved": (pipelining.ScheduleInterleaved1F1B, pipelining.ScheduleLoopedBFS),
    "zero-bubble": (pipelining.ScheduleInterleavedZeroBubble, pipelining.ScheduleLoopedBFS),
}


class Engine:
    """A schedule for one number of micro-batches, and one wire per boundary between stages."""

    def __init__(
        self,
        modules: dict[int, nn.Module],
        wires: Sequence[Specs],
        micro_batches: int,
        schedule: str,
        pipeline: Ranks,
        device: torch.device,
    ) -> None:
        # The callbacks fetch inputs and targets themselves, so torch gets none but a placeholder for a target.
        self._placeholder = torch.zeros(micro_batches, dtype=torch.int64, device=device)
        edges = [(), *wires, (((), torch.float32),)]
        # Stated shapes keep torch from finding them by a forward on uninitialised memory.
        self._stages = [
            Stage(
                module,
                i,
                len(wires) + 1,
                device,
                blanks(edges[i], "meta"),
                blanks(edges[i + 1], "meta"),
                group=pipeline.group,
            )
            for i, module in modules.items()
        ]
        wanted, fallback = _SCHEDULES[schedule]
        stages: Any = self._stages[0] if fallback is pipelining.ScheduleGPipe else self._stages
        options: dict[str, Any] = {"loss_fn": lambda loss, _: loss, "scale_grads": False}
        try:
            self._schedule = wanted(stages, micro_batches, **options)
        except ValueError:
            self._schedule = fallback(stages, micro_batches, **options)

    def run(self, forward: Callable[[int, int, Sequence[Tensor]], Any], after_backward: Callable[[], object]) -> None:
        callbacks = Callbacks(forward, after_backward)
        for stage in self._stages:
            stage.callbacks = callbacks
        try:
            self._schedule.step(target=self._placeholder if self._stages[-1].is_last else None, return_outputs=False)
        finally:
            for stage in self._stages:
                stage.callbacks = None
