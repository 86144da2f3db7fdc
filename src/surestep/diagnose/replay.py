"""Runs a batch again, and leaves everything as it was."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from surestep._torch.modules import all_modules
from surestep._torch.tensors import versions
from surestep.engine.engine import Engine
from surestep.guard.sandbox import sandbox
from surestep.loss.batches import Batch, Parts, plain_tensors, repacked
from surestep.loss.weighting import BatchLoss
from surestep.runtime.random_state import RandomState
from surestep.runtime.trees import map_tensors, tensors_in
from surestep.snapshot.module_state import ModuleState


class Pass(NamedTuple):
    """What one forward and backward over a batch runs on. `precision` is autocast's dtype."""

    parts: Parts
    params: Sequence[Tensor]
    scale: Tensor | None
    precision: torch.dtype | None
    # The state that it starts from.
    buffers: ModuleState
    random: RandomState
    before_part: Callable[[int], None] | None = None
    may_compile: bool = False  # A replay is observed, so it runs eagerly.
    is_shared: bool = False  # On several ranks, an error goes to the verdict. A replay has none.
    step: int = 0  # How many came before. A pipeline's stages are seeded by it.

    def rewind(self, device: torch.device) -> None:
        self.buffers.restore()
        self.random.restore(device)


Produce = Callable[[Pass], BatchLoss]


class Replay(NamedTuple):
    """All that a step's forward and backward depended on, besides the model's tensors."""

    parts: Parts
    random: RandomState
    scale: Tensor | None
    batch_versions: list[int]
    step: int

    @classmethod
    def of(cls, parts: Parts, scale: Tensor | None, device: torch.device, step: int) -> "Replay":
        random = RandomState.capture(device)
        if len(parts) == 1 and not (batch := parts[0][0]).kwargs and set(map(type, batch.args)) == {Tensor}:
            return cls(parts, random, scale, versions(batch.args), step)  # Usual, and twice as fast.
        if all(found := [plain_tensors(batch) for batch, _ in parts]):
            parts = [(Batch(tuple(args), dict(kwargs)), rows) for (args, kwargs), rows in parts]
            return cls(parts, random, scale, versions([t for own in found for t in own or ()]), step)
        return cls(repacked(parts), random, scale, versions(list(tensors_in(parts))), step)

    def as_pass(
        self,
        parts: Parts,
        params: Sequence[Tensor],
        scale: Tensor | None,
        precision: torch.dtype | None,
        buffers: ModuleState,
    ) -> Pass:
        """Return a pass that draws the step's random numbers."""
        return Pass(parts, params, scale, precision, buffers, self.random, step=self.step)

    def copied_parts(self) -> Parts:
        return map_tensors(copied, self.parts)


def copied(tensor: Tensor) -> Tensor:
    """Replays get copies of the batch, in case the model writes to its input."""
    return tensor if isinstance(tensor, nn.Parameter) else tensor.detach().clone().requires_grad_(tensor.requires_grad)


@contextlib.contextmanager
def observed(core: Engine) -> Iterator[None]:
    """Run eagerly, and backward on this thread. On an accelerator's own, it could not be matched with forward."""
    with (
        torch.compiler.set_stance("force_eager"),
        torch.autograd.set_multithreading_enabled(False),
        torch.enable_grad(),
        core.findings.muted(),
    ):
        yield


class Replayer(NamedTuple):
    """A step's guard, its ways to run a batch and to recover from an exception, and what to run."""

    core: Engine
    precision: torch.dtype | None
    produce: Produce
    recover: Callable[[], None]
    replay: Replay
    modes: Sequence[bool]

    @contextlib.contextmanager
    def sandbox(self) -> Iterator[None]:
        with sandbox(self.core, self.recover), observed(self.core):
            for module, mode in zip(all_modules(self.core.modules), self.modes, strict=False):
                module.training = mode
            self.replay.random.restore(self.core.device())
            yield

    def snapshot(self) -> ModuleState:
        return ModuleState(all_modules(self.core.modules))

    def loss(self) -> float:
        """Return the batch's loss under the present weights, or inf if that or its unscaled gradient is not finite."""
        with self.sandbox():
            buffers = self.snapshot()
            (params, others) = self.core.all_parameters(all_modules(self.core.modules))
            run = self.replay.as_pass(self.replay.copied_parts(), params + others, None, self.precision, buffers)
            measured = self.core.measure(self.produce(run), params, None, buffers)
            return float(measured.loss) if (measured.loss + measured.sums.sum()).isfinite() else math.inf
