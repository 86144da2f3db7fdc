"""torch's stages and schedules. Importing them is slow, so this module is loaded when a pipeline is built."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed import pipelining

from surestep._torch_private import graph_behind
from surestep.runtime.ranks import Ranks
from surestep.training.pipeline.wire import Specs, blanks

# Each schedule, and the one that takes over for counts of micro-batches that it refuses. Results are the same.
_SCHEDULES = {
    "gpipe": (pipelining.ScheduleGPipe, pipelining.ScheduleGPipe),
    "1f1b": (pipelining.Schedule1F1B, pipelining.ScheduleGPipe),
    "interleaved": (pipelining.ScheduleInterleaved1F1B, pipelining.ScheduleLoopedBFS),
    "zero-bubble": (pipelining.ScheduleInterleavedZeroBubble, pipelining.ScheduleLoopedBFS),
}
_INDIVISIBLE = ("CheckpointFunctionBackward", "CompiledFunctionBackward")


class _Callbacks(NamedTuple):
    # From a stage's index, a micro-batch's index and what arrived: what to send on, or the loss to differentiate.
    forward: Callable[[int, int, Sequence[Tensor]], Any]
    after_backward: Callable[[], object]


def _splits(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> bool:
    """Whether torch can run backward for the inputs and the weights apart. It fails if a weight is used twice."""
    users = graph_behind(outputs)
    if any(node.name() in _INDIVISIBLE for node in users):
        return False
    reached = [get_gradient_edge(tensor).node for tensor in inputs if tensor.requires_grad]
    for node in reached:
        reached += users.pop(node, ())
    return all(len(of_a_weight) < 2 for of_a_weight in users.values())


class _Stage(pipelining.PipelineStage):
    callbacks: _Callbacks | None = None

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self._micro_batch = fwd_chunk_id
        return super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)

    def forward_maybe_with_nosync(self, *args: Tensor, **kwargs: Any) -> Any:
        assert self.callbacks is not None
        return self.callbacks.forward(self.stage_index, self._micro_batch, args)

    def backward_maybe_with_nosync(
        self, backward_type: str, bwd_kwargs: dict[str, Any], last_backward: bool = False
    ) -> Any:
        assert self.callbacks is not None
        if backward_type == "input" and not _splits(bwd_kwargs["stage_output"], bwd_kwargs["input_values"]):
            backward_type = "full"
            if self.is_last:  # Given the loss in a tuple, a full backward would silently do nothing.
                bwd_kwargs = {**bwd_kwargs, "stage_output": bwd_kwargs["stage_output"][0]}
        grads, left_for_weights = super().backward_maybe_with_nosync(backward_type, bwd_kwargs, last_backward)
        self.callbacks.after_backward()
        return grads, left_for_weights or []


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
            _Stage(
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
        callbacks = _Callbacks(forward, after_backward)
        for stage in self._stages:
            stage.callbacks = callbacks
        try:
            self._schedule.step(target=self._placeholder if self._stages[-1].is_last else None, return_outputs=False)
        finally:
            for stage in self._stages:
                stage.callbacks = None
