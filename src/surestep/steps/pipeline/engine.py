"""torch's stages and schedules. Importing them is slow, so this module is loaded when a pipeline is built."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed import pipelining

from surestep._torch.pipelining import Callbacks, LinkedStage, Stage
from surestep.distributed.messages import Inbox, Outbox, PipelineRanks, new_tag
from surestep.runtime.readout import reads_are_free
from surestep.steps.pipeline.wire import Specs, blanks, of_gradients

# Each schedule, and the one that takes over for counts of micro-batches that it refuses. Results are the same.
_SCHEDULES = {
    "gpipe": (pipelining.ScheduleGPipe, pipelining.ScheduleGPipe),
    "1f1b": (pipelining.Schedule1F1B, pipelining.ScheduleGPipe),
    "interleaved": (pipelining.ScheduleInterleaved1F1B, pipelining.ScheduleLoopedBFS),
    "zero-bubble": (pipelining.ScheduleInterleavedZeroBubble, pipelining.ScheduleLoopedBFS),
}
_SCALAR: Specs = (((), torch.float32),)
_FORWARD_ONLY = [(pipelining.ScheduleGPipe,) * 2, (pipelining.ScheduleLoopedBFS,) * 2]


class _Link:
    def __init__(self, inbox: Inbox, outbox: Outbox) -> None:
        self.take, self.post = inbox.take, outbox.post


class Engine:
    """A schedule for one number of micro-batches, and one wire per boundary. Without a name, it only runs forward."""

    def __init__(
        self,
        modules: dict[int, nn.Module],
        wires: Sequence[Specs],
        micro_batches: int,
        schedule: str | None,
        pipeline: PipelineRanks,
        device: torch.device,
    ) -> None:
        # The callbacks fetch inputs and targets themselves, so torch gets none but a placeholder for a target.
        self._placeholder = torch.zeros(micro_batches, dtype=torch.int64, device=device)
        # NCCL has no tags, and needs the schedule's own order of transfers.
        is_linked = pipeline.size > 1 and reads_are_free(device)
        edges, kind = (
            [(), *([_SCALAR] * len(wires) if is_linked else wires), _SCALAR],
            LinkedStage if is_linked else Stage,
        )
        # Stated shapes keep torch from finding them by a forward on uninitialised memory.
        self._stages = [
            kind(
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
        self._inboxes: list[Inbox] = []
        self._outboxes: list[Outbox] = []
        self._pipeline, self._has_run = pipeline, False
        if is_linked:
            self._link(wires, micro_batches, pipeline)
        wanted, fallback = _SCHEDULES[schedule] if schedule else _FORWARD_ONLY[len(modules) > 1]
        stages: Any = self._stages[0] if fallback is pipelining.ScheduleGPipe else self._stages
        options: dict[str, Any] = {"loss_fn": (lambda loss, _: loss) if schedule else None, "scale_grads": False}
        try:
            self._schedule = wanted(stages, micro_batches, **options)
        except ValueError:
            self._schedule = fallback(stages, micro_batches, **options)

    def _link(self, wires: Sequence[Specs], micro_batches: int, pipeline: PipelineRanks) -> None:
        tags = [(new_tag(pipeline), new_tag(pipeline)) for _ in wires]

        def link(boundary: int, is_later: bool) -> _Link | None:
            if not 0 <= boundary < len(wires):
                return None
            peer, specs = (boundary + (not is_later)) % pipeline.size, wires[boundary]
            inbox = Inbox(
                pipeline, peer, tags[boundary][is_later], specs if is_later else of_gradients(specs), micro_batches
            )
            self._inboxes += [inbox] * is_later
            self._outboxes.append(Outbox(pipeline, peer, tags[boundary][not is_later]))
            return _Link(inbox, self._outboxes[-1])

        for stage in self._stages:
            assert isinstance(stage, LinkedStage)
            stage.link(link(stage.stage_index - 1, True), link(stage.stage_index, False))

    def run(self, callbacks: Callbacks) -> None:
        for stage in self._stages:
            stage.callbacks = callbacks
        try:
            self._schedule.step(target=self._placeholder if self._stages[-1].is_last else None, return_outputs=False)
        finally:
            for stage in self._stages:
                del stage.callbacks
        for outbox in self._outboxes:
            outbox.finish()
        for inbox in self._inboxes if self._has_run else ():  # Shapes that came twice will come again.
            self._pipeline.ask_when_idle(inbox)
        self._has_run = True
