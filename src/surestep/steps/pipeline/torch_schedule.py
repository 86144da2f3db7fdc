"""torch's stages and schedules. Importing them is slow, so this module is loaded when a pipeline is built."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed import pipelining

from surestep._torch.pipelining import Callbacks, Stage
from surestep.distributed.ranks import Ranks
from surestep.steps.pipeline.wire import LOSS, Specs, blanks

# Each schedule, and the one that takes over for counts of micro-batches that it refuses. Results are the same.
_SCHEDULES = {
    "gpipe": (pipelining.ScheduleGPipe, pipelining.ScheduleGPipe),
    "1f1b": (pipelining.Schedule1F1B, pipelining.ScheduleGPipe),
    "interleaved": (pipelining.ScheduleInterleaved1F1B, pipelining.ScheduleLoopedBFS),
    "zero-bubble": (pipelining.ScheduleInterleavedZeroBubble, pipelining.ScheduleLoopedBFS),
}
_FORWARD_ONLY = [(pipelining.ScheduleGPipe,) * 2, (pipelining.ScheduleLoopedBFS,) * 2]


class TorchSchedule:
    """A schedule for one number of micro-batches, and one wire per boundary. Without a name, it only runs forward."""

    def __init__(
        self,
        modules: dict[int, nn.Module],
        pipeline: Ranks,
        wires: Sequence[Specs],
        micro_batches: int,
        schedule: str | None,
        device: torch.device,
    ) -> None:
        # The callbacks fetch inputs and targets themselves, so torch gets none but a placeholder for a target.
        self._placeholder = torch.zeros(micro_batches, dtype=torch.int64, device=device)
        edges = [(), *wires, LOSS]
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
        wanted, fallback = _SCHEDULES[schedule] if schedule else _FORWARD_ONLY[len(modules) > 1]
        stages: Any = self._stages[0] if fallback is pipelining.ScheduleGPipe else self._stages
        options: dict[str, Any] = {"loss_fn": (lambda loss, _: loss) if schedule else None, "scale_grads": False}
        try:
            self._schedule = wanted(stages, micro_batches, **options)
        except ValueError:
            self._schedule = fallback(stages, micro_batches, **options)

    def run(self, callbacks: Callbacks) -> None:
        for stage in self._stages:
            stage.callbacks = callbacks
        try:
            self._schedule.step(target=self._placeholder if self._stages[-1].is_last else None, return_outputs=False)
        finally:
            for stage in self._stages:
                del stage.callbacks
