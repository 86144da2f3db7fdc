"""What a rank's stages do in one run of a schedule, and how they keep step with the other ranks after an error."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surestep.distributed.failures import Failures
from surestep.distributed.ranks import Ranks
from surestep.distributed.store_barrier import StoreBarrier
from surestep.loss.batches import Batch, MicroBatches
from surestep.loss.reading import LossResult
from surestep.runtime.trees import tensors_in
from surestep.steps.pipeline import wire
from surestep.steps.pipeline.planner import Plan, batch_at

_SECONDS_FOR_REPLICAS = 5.0

# Takes a function that runs the last stage and the loss, the micro-batch and its index. Returns what to differentiate.
RecordLoss = Callable[[Callable[[], LossResult], Batch, int], Tensor | None]


class Disconnected(BaseException):
    """Carries an error past torch's schedule, which would wrap it, after this rank has closed its connections."""


class StageError:
    """Holds a rank's first error in a pass.

    `collective_groups` are the ranks with which its stages make collectives of their own.
    """

    def __init__(self, failures: Failures, is_distributed: bool, collective_groups: Sequence[Ranks]) -> None:
        self._failures = failures
        self._is_distributed = is_distributed
        self._collective_groups = collective_groups
        self.error: Exception | None = None
        self.position = 0
        self.has_halted = False  # From then on, the stages run no more, and send zeros.

    def note(self, error: Exception, position: int = -1) -> None:
        """Record an error from outside the stages.

        The lowest `position` of any rank is the cause: others may stem from it.
        """
        if self.error is None:
            self.error = error
            self.position = position
            if self._is_distributed:
                self._failures.hold(error, position)
        self.has_halted |= not self._collective_groups

    def note_inside(self, error: Exception, position: int, micro_batch: int) -> None:
        """Record an error from inside a stage, and disconnect unless all its replicas failed there too.

        The stage has missed its collectives, so a replica that goes on would hang.
        """
        self.note(error, position)
        self.has_halted = True
        for ranks in self._collective_groups:
            barrier = StoreBarrier(ranks, f"stage/{position}/{micro_batch}")
            if not barrier.wait(_SECONDS_FOR_REPLICAS) and barrier.call_off():
                raise Disconnected from self._failures.give_up(error)


class TrainingHooks(NamedTuple):
    """The functions that a training pass calls, and an evaluation does not."""

    before_micro_batch: Callable[[int], None] | None
    on_missing_loss: Callable[[], None]
    after_backward: Callable[[], None]


class StageFunctions(NamedTuple):
    """The functions by which a `StagePass` runs a stage, and reads and records the loss."""

    stage: Callable[[int, tuple[Tensor, ...], Batch], Any]
    loss: Callable[[Any, Batch], LossResult]
    record_loss: RecordLoss
    hooks: TrainingHooks | None


class StagePass:
    """The callbacks through which torch's schedule runs this rank's stages, once for each micro-batch."""

    def __init__(
        self,
        functions: StageFunctions,
        micro_batches: MicroBatches,
        plan: Plan,
        stage_error: StageError,
        device: torch.device,
        split_backward: bool,
    ) -> None:
        self._functions = functions
        self._micro_batches = micro_batches
        self._plan = plan
        self._stage_error = stage_error
        self._device = device
        self._split_backward = split_backward
        self._last = len(plan.boundaries)
        self.wires = tuple(wire.wire_for(boundary, always_flat=split_backward) for boundary in plan.boundaries)

    def forward(self, stage: int, micro_batch: int, arrived: Sequence[Tensor]) -> Any:
        """Run a stage and return what it sends on, or zeros once this rank has failed."""
        outputs: list[Any] = []
        if not self._stage_error.has_halted:
            try:
                if (result := self._forward(stage, micro_batch, arrived, outputs)) is not None:
                    return result
            except Exception as error:
                if outputs:  # The stage itself has finished, so it has missed no collective.
                    self._stage_error.note(error, stage)
                else:
                    self._stage_error.note_inside(error, stage, micro_batch)
        if stage == self._last and self._functions.hooks is not None:
            self._functions.hooks.on_missing_loss()
        zeros = wire.blanks(wire.LOSS if stage == self._last else self.wires[stage], self._device)
        if self._stage_error.error is not None and not self._stage_error.has_halted:
            # Backward must pass through the stage.
            nothing = sum(t.flatten()[:0].real.sum() for t in tensors_in(outputs) if t.requires_grad)
            zeros = tuple((zero + nothing).to(zero.dtype) if zero.requires_grad else zero for zero in zeros)
        return zeros[0] if stage == self._last else zeros

    def _forward(self, stage: int, micro_batch: int, arrived: Sequence[Tensor], outputs: list[Any]) -> Any:
        functions = self._functions
        boundaries = self._plan.boundaries
        if functions.hooks is not None and functions.hooks.before_micro_batch is not None:
            functions.hooks.before_micro_batch(micro_batch)
        batch = batch_at(self._micro_batches, micro_batch)
        received = wire.unpack(arrived, boundaries[stage - 1][micro_batch]) if stage else ()

        def loss() -> LossResult:
            outputs.append(functions.stage(stage, received, batch))
            return functions.loss(outputs[0], batch)

        if stage == self._last:
            return functions.record_loss(loss, batch, micro_batch)
        outputs.append(functions.stage(stage, received, batch))
        tensors = wire.tensors_from(stage, outputs[0])
        if wire.specs_of(tensors) != boundaries[stage][micro_batch]:
            raise ValueError(f"The shapes that stage {stage} returns must depend on its inputs' shapes alone.")
        return wire.pack(
            tensors, self.wires[stage], wire.anchor_in(arrived) if stage and self._split_backward else None
        )

    def backward(self, stage: int, micro_batch: int, run: Callable[[], None]) -> None:
        if not self._stage_error.has_halted and self._functions.hooks is not None:
            try:
                run()
                self._functions.hooks.after_backward()
            except Exception as error:
                self._stage_error.note_inside(_unwrapped(error), 2 * self._last + 1 - stage, micro_batch)

    def reduces_gradients(self) -> bool:
        return not self._stage_error.has_halted and self._functions.hooks is not None


def _unwrapped(error: Exception) -> Exception:
    """Return what backward raised, from inside the RuntimeError that torch wraps it in."""
    is_wrapper = type(error) is RuntimeError and "Failed to run stage backward" in str(error)
    return error.__cause__ if is_wrapper and isinstance(error.__cause__, Exception) else error
