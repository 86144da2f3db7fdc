"""What a rank's stages do in one run of a schedule, and how they keep step with the other ranks after an error."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surestep.distributed.failures import Failures
from surestep.distributed.ranks import Ranks
from surestep.distributed.store_barrier import StoreBarrier
from surestep.loss.batches import Batch, Parts
from surestep.loss.reading import LossResult
from surestep.runtime.trees import tensors_in
from surestep.steps.pipeline import wire
from surestep.steps.pipeline.planner import Plan

_SECONDS_FOR_REPLICAS = 5.0
_LOSS: wire.Specs = (((), torch.float32),)
# From a function that runs the last stage and the loss, the micro-batch and its index: what to differentiate.
Book = Callable[[Callable[[], LossResult], Batch, int], Tensor | None]


class Disconnected(BaseException):
    """Takes its cause past the engine, which would wrap it."""


class StageError:
    """A rank's first error in a pass. `joined` are the ranks with which its stages make collectives of their own."""

    def __init__(self, failures: Failures, is_shared: bool, joined: Sequence[Ranks]) -> None:
        self._failures = failures
        self._is_shared = is_shared
        self._joined = joined
        self.error: Exception | None = None
        self.position = 0
        self.has_halted = False  # From then on, the stages run no more, and send zeros.

    def note(self, error: Exception, position: int = -1) -> None:
        """For an error outside the stages. The lowest `position` of any rank is the cause: others may stem from it."""
        if self.error is None:
            self.error = error
            self.position = position
            if self._is_shared:
                self._failures.hold(error, position)
        self.has_halted |= not self._joined

    def note_inside(self, error: Exception, position: int, part: int) -> None:
        """A stage that was cut short has missed its collectives, unless all its replicas have missed the same."""
        self.note(error, position)
        self.has_halted = True
        for ranks in self._joined:
            barrier = StoreBarrier(ranks, f"stage/{position}/{part}")
            if not barrier.wait(_SECONDS_FOR_REPLICAS) and barrier.call_off():
                raise Disconnected from self._failures.give_up(error)


class Training(NamedTuple):
    """What a pass with a backward calls besides."""

    before_part: Callable[[int], None] | None
    without_a_loss: Callable[[], None]
    after_backward: Callable[[], None]


class Calls(NamedTuple):
    stage: Callable[[int, tuple[Tensor, ...], Batch], Any]
    loss: Callable[[Any, Batch], LossResult]
    book: Book
    training: Training | None


class StagePass:
    """The engine's callbacks."""

    def __init__(
        self,
        calls: Calls,
        parts: Parts,
        plan: Plan,
        stage_error: StageError,
        device: torch.device,
        split_backward: bool,
    ) -> None:
        self._calls = calls
        self._parts = parts
        self._plan = plan
        self._mishap = stage_error
        self._device = device
        self._split_backward = split_backward
        self._last = len(plan.boundaries)
        self.wires = tuple(wire.wire_for(boundary, always_flat=split_backward) for boundary in plan.boundaries)

    def forward(self, stage: int, part: int, arrived: Sequence[Tensor]) -> Any:
        outputs: list[Any] = []
        if not self._mishap.has_halted:
            try:
                if (result := self._forward(stage, part, arrived, outputs)) is not None:
                    return result
            except Exception as error:
                if outputs:  # The stage itself has finished, so it has missed no collective.
                    self._mishap.note(error, stage)
                else:
                    self._mishap.note_inside(error, stage, part)
        if stage == self._last and self._calls.training is not None:
            self._calls.training.without_a_loss()
        zeros = wire.blanks(_LOSS if stage == self._last else self.wires[stage], self._device)
        if self._mishap.error is not None and not self._mishap.has_halted:  # Backward must pass through the stage.
            nothing = sum(t.flatten()[:0].real.sum() for t in tensors_in(outputs) if t.requires_grad)
            zeros = tuple((zero + nothing).to(zero.dtype) if zero.requires_grad else zero for zero in zeros)
        return zeros[0] if stage == self._last else zeros

    def _forward(self, stage: int, part: int, arrived: Sequence[Tensor], outputs: list[Any]) -> Any:
        calls = self._calls
        boundaries = self._plan.boundaries
        if calls.training is not None and calls.training.before_part is not None:
            calls.training.before_part(part)
        batch = self._parts[part if part < len(self._parts) else 0][0]
        received = wire.unpack(arrived, boundaries[stage - 1][part]) if stage else ()

        def loss() -> LossResult:
            outputs.append(calls.stage(stage, received, batch))
            return calls.loss(outputs[0], batch)

        if stage == self._last:
            return calls.book(loss, batch, part)
        outputs.append(calls.stage(stage, received, batch))
        tensors = wire.tensors_from(stage, outputs[0])
        if wire.specs_of(tensors) != boundaries[stage][part]:
            raise ValueError(f"The shapes that stage {stage} returns must depend on its inputs' shapes alone.")
        return wire.pack(
            tensors, self.wires[stage], wire.anchor_in(arrived) if stage and self._split_backward else None
        )

    def backward(self, stage: int, part: int, run: Callable[[], None]) -> None:
        if not self._mishap.has_halted and self._calls.training is not None:
            try:
                run()
                self._calls.training.after_backward()
            except Exception as error:
                self._mishap.note_inside(_unwrapped(error), 2 * self._last + 1 - stage, part)

    def reduces_gradients(self) -> bool:
        return not self._mishap.has_halted and self._calls.training is not None


def _unwrapped(error: Exception) -> Exception:
    """torch raises a RuntimeError of its own from whatever backward raised."""
    is_wrapper = type(error) is RuntimeError and "Failed to run stage backward" in str(error)
    return error.__cause__ if is_wrapper and isinstance(error.__cause__, Exception) else error
