"""Takes micro-batches through a pipeline's stages: plans their shapes, and runs a schedule for them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from surestep._torch.modules import all_modules
from surestep.distributed.failures import Held
from surestep.distributed.stages import Topology
from surestep.engine.state import TrainingState
from surestep.loss.batches import Batch, MicroBatches
from surestep.loss.reading import Call, LossResult, read_result
from surestep.runtime.text import place_of
from surestep.runtime.trees import map_tensors
from surestep.runtime.wrappers import unwrapped
from surestep.steps.base import autocast
from surestep.steps.pipeline import wire
from surestep.steps.pipeline.keywords import Keywords
from surestep.steps.pipeline.model_stage import ModelStage
from surestep.steps.pipeline.passes import (
    Disconnected,
    RecordLoss,
    StageError,
    StageFunctions,
    StagePass,
    TrainingHooks,
)
from surestep.steps.pipeline.planner import Plan, Planner, batch_at

_SCHEDULES_KEPT = 4


class Runner:
    """Plans and runs this rank's stages, and caches torch's schedules.

    `arguments()` is the function that gives a stage's positional arguments.
    """

    def __init__(
        self,
        training: TrainingState,
        topology: Topology,
        stages: dict[int, nn.Module],
        schedule: str,
        loss_fn: Callable[[Any, Any], Any] | None,
        keywords: Keywords,
        arguments: Callable[[], Any],
    ) -> None:
        self._training = training
        self._stages = stages
        self._schedule = schedule
        self._loss_fn = loss_fn
        self._keywords = keywords
        self._arguments = arguments
        end = unwrapped(stages[max(stages)])
        self._end = end.whole if isinstance(end, ModelStage) else end
        self.where = place_of(loss_fn or self._end.forward)
        is_sharded = training.strategy.is_sharded
        has_collectives = is_sharded or any(isinstance(m, nn.SyncBatchNorm) for m in all_modules(training.modules))
        self._collective_groups = topology.copies if has_collectives else []
        self.planner = Planner(topology, len(stages) * topology.pipeline.size, bool(self._collective_groups))
        from surestep.steps.pipeline.torch_schedule import TorchSchedule

        # Every rank of a pipeline keeps the same schedules, since they are built together.
        build = functools.partial(TorchSchedule, stages, topology.pipeline)
        self._torch_schedule = functools.lru_cache(_SCHEDULES_KEPT)(build)

    def stage_error(self, is_distributed: bool) -> StageError:
        return StageError(self._training.strategy.failures, is_distributed, self._collective_groups)

    def raise_on_all(self, stage_error: StageError) -> None:
        """Raise on all ranks if any has failed. It is for a pass that no verdict follows."""
        if self.planner.host.total(torch.tensor([stage_error.error is not None], dtype=torch.int64, device="cpu")):
            held = None if stage_error.error is None else Held(stage_error.error, stage_error.position)
            raise self._training.strategy.failures.exchange(held, "Nothing has changed.")

    def plan(self, micro_batches: MicroBatches, precision: torch.dtype | None, stage_error: StageError) -> Plan | None:
        """Return the batch's plan, or None if some rank has failed and all know of it."""
        probe = functools.partial(self._probe, micro_batches, precision, stage_error)
        try:
            plan = self.planner.plan(micro_batches, precision, probe, stage_error.note)
        except Disconnected as stop:
            raise stop.__cause__ or stop from stage_error.error
        if plan is None:
            self.planner.announcer.finish()
        return plan

    def run(
        self,
        micro_batches: MicroBatches,
        plan: Plan,
        precision: torch.dtype | None,
        stage_error: StageError,
        record_loss: RecordLoss,
        hooks: TrainingHooks | None = None,
    ) -> None:
        """Run the schedule on the micro-batches. Without `hooks`, only forward runs."""
        device = self._training.device()
        schedule = None if hooks is None else self._schedule
        stage, loss = (functools.partial(call, device, precision) for call in (self._call_stage, self._read_loss))
        functions = StageFunctions(stage, loss, record_loss, hooks)
        stage_pass = StagePass(
            functions, micro_batches, plan, stage_error, device, split_backward=schedule == "zero-bubble"
        )
        torch_schedule = self._torch_schedule(stage_pass.wires, len(plan.rows), schedule, device)
        try:
            torch_schedule.run(stage_pass)
        except BaseException as error:
            self._torch_schedule.cache_clear()
            if isinstance(error, Disconnected):
                raise error.__cause__ or error from stage_error.error
            raise
        self.planner.announcer.finish()

    def _call_stage(
        self,
        device: torch.device,
        precision: torch.dtype | None,
        index: int,
        received: tuple[Tensor, ...],
        batch: Batch,
    ) -> Any:
        args = self._arguments()(index, received, batch)
        args, kwargs = _moved((args, self._keywords.for_stage(index, batch, len(args))), device)
        with autocast(device, precision):
            return self._stages[index](*args, **kwargs)

    def _read_loss(self, device: torch.device, precision: torch.dtype | None, output: Any, batch: Batch) -> LossResult:
        if self._loss_fn is not None:
            with autocast(device, precision):
                output = self._loss_fn(output, _moved(batch.kwargs["target"], device))
        call = Call(batch, self._end, None) if "labels" in batch.kwargs else None
        return read_result(output, device, self._training.findings, call)

    def _probe(
        self,
        micro_batches: MicroBatches,
        precision: torch.dtype | None,
        stage_error: StageError,
        index: int,
        received: dict[int, wire.Specs],
    ) -> dict[int, wire.Specs] | None:
        """Return the specs that a stage sends for the specs that it receives, or None if it fails."""
        sent = {}
        for micro_batch, specs in received.items():
            try:
                sent[micro_batch] = self._specs_sent(index, specs, batch_at(micro_batches, micro_batch), precision)
            except Exception as error:
                stage_error.note_inside(error, index, micro_batch)
                return None
        return sent

    def _specs_sent(self, index: int, specs: wire.Specs, batch: Batch, precision: torch.dtype | None) -> wire.Specs:
        """Run a stage on constant inputs, leaving no trace, and return the specs of its outputs."""
        device = self._training.device()

        def attempt(integer: int) -> wire.Specs:
            with self._training.sandbox():
                try:
                    received = wire.constants(specs, device, integer)
                    output = self._call_stage(device, precision, index, received, map_tensors(Tensor.clone, batch))
                    return wire.specs_of(wire.tensors_from(index, output))
                finally:
                    self._training.strategy.shards.reset()

        if all(dtype.is_floating_point for _, dtype in specs):
            return attempt(0)
        try:
            return attempt(0)  # Any table has a row 0,
        except (RuntimeError, ValueError, AssertionError):
            return attempt(1)  # but lengths must be positive.


def _moved(value: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return value
    return map_tensors(lambda tensor: tensor.to(device, non_blocking=tensor.is_pinned()), value)
