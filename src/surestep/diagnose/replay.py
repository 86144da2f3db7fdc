"""Runs a batch again, and leaves everything as it was."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from surestep._torch.tensors import versions
from surestep.engine.state import TrainingState
from surestep.engine.statistics import Statistics
from surestep.loss.batches import Batch, MicroBatches, plain_tensors, with_fresh_containers
from surestep.loss.counting import AuditedForms
from surestep.loss.weighting import BatchLoss
from surestep.runtime.trees import map_tensors, tensors_in
from surestep.snapshot.snapshot import Snapshot
from surestep.snapshot.training import RandomStreams

# A block around a pass over one batch, in which the model's calls are split. It yields a check of the loss's terms.
LossCheck = Callable[[Sequence[Tensor]], None]
Around = Callable[[Batch], contextlib.AbstractContextManager[LossCheck]]


class Split(NamedTuple):
    """How one step takes its batch."""

    micro_batches: MicroBatches
    around: Around | None = None
    audited: AuditedForms | None = None  # Any other form of loss ends the pass.
    may_repeat: bool = False  # After running out of memory.
    error: Exception | None = None  # Why this rank could not split its batch, and has no micro-batches.


class Pass(NamedTuple):
    """What one forward and backward over a batch runs on. `precision` is autocast's dtype."""

    micro_batches: MicroBatches
    params: Sequence[Tensor]
    scale: Tensor | None
    precision: torch.dtype | None
    start: Snapshot  # Restoring it lets the pass run again.
    before_micro_batch: Callable[[int], None] | None = None
    may_compile: bool = False  # A replay is observed, so it runs eagerly.
    is_distributed: bool = False  # On several ranks, an error goes to the verdict. A replay has none.
    step: int = 0  # How many came before. A pipeline's stages are seeded by it.
    split_error: Exception | None = None  # Why this rank could not split its batch, and has no micro-batches.
    around: Around | None = None
    audited: AuditedForms | None = None
    may_repeat: bool = False
    check_loss: LossCheck | None = None


Produce = Callable[[Pass], BatchLoss]


class Replay(NamedTuple):
    """All that a step's forward and backward depended on, besides the model's tensors."""

    micro_batches: MicroBatches
    random: RandomStreams
    scale: Tensor | None
    batch_versions: list[int]
    step: int
    around: Around | None

    @classmethod
    def of(cls, split: Split, scale: Tensor | None, device: torch.device, step: int) -> "Replay":
        """Record a step's inputs, before its forward can change them."""
        random = RandomStreams.now(device)
        micro_batches = split.micro_batches
        around = split.around
        if len(micro_batches) == 1:
            batch = micro_batches[0][0]
            if not batch.kwargs and set(map(type, batch.args)) == {Tensor}:
                return cls(micro_batches, random, scale, versions(batch.args), step, around)  # Usual, and fast.
        found = [plain_tensors(batch) for batch, _ in micro_batches]
        if all(found):
            micro_batches = [(Batch(tuple(args), dict(kwargs)), rows) for (args, kwargs), rows in micro_batches]
            return cls(micro_batches, random, scale, versions([t for own in found for t in own or ()]), step, around)
        batch_versions = versions(list(tensors_in(micro_batches)))
        return cls(with_fresh_containers(micro_batches), random, scale, batch_versions, step, around)

    def was_written(self) -> bool:
        return versions(list(tensors_in(self.micro_batches))) != self.batch_versions

    def copied_micro_batches(self) -> MicroBatches:
        return map_tensors(copied, self.micro_batches)


def copied(tensor: Tensor) -> Tensor:
    """Return a copy of a batch's tensor for a replay, in case the model writes to its input."""
    return tensor if isinstance(tensor, nn.Parameter) else tensor.detach().clone().requires_grad_(tensor.requires_grad)


@contextlib.contextmanager
def observed(training: TrainingState) -> Iterator[None]:
    """Run eagerly, and backward on this thread. On an accelerator's own, it could not be matched with forward."""
    with (
        torch.compiler.set_stance("force_eager"),
        torch.autograd.set_multithreading_enabled(False),
        torch.enable_grad(),
        training.findings.muted(),
    ):
        yield


class Replayer(NamedTuple):
    """Runs one step's batch again, in the `modes` that its modules had."""

    training: TrainingState
    precision: torch.dtype | None
    produce: Produce
    replay: Replay
    modes: Mapping[nn.Module, bool]

    @contextlib.contextmanager
    def sandbox(self) -> Iterator[Snapshot]:
        """Put the step's modes and random state in place, and restore everything afterwards."""
        with self.training.sandbox() as start, observed(self.training):
            for module, mode in self.modes.items():
                module.training = mode
            self.replay.random.restore()
            yield start

    def as_pass(
        self, micro_batches: MicroBatches, params: Sequence[Tensor], scale: Tensor | None, start: Snapshot
    ) -> Pass:
        """Return a pass that begins as the modules are now, and draws the step's random numbers."""
        return Pass(
            micro_batches,
            params,
            scale,
            self.precision,
            start.of_now(self.replay.random),
            step=self.replay.step,
            around=self.replay.around,
        )

    def measure(self, run: Pass, loss: BatchLoss, trained: Sequence[Tensor]) -> Statistics:
        return Statistics(self.training, loss, trained, run.scale, run.start)

    def loss(self) -> float:
        """Return the batch's loss under the present weights, or inf if that or its unscaled gradient is not finite."""
        with self.sandbox() as start:
            trained, others = self.training.all_parameters()
            run = self.as_pass(self.replay.copied_micro_batches(), trained + others, None, start)
            found = self.measure(run, self.produce(run), trained)
            return float(found.loss) if (found.loss + found.sums.sum()).isfinite() else math.inf
