"""Runs a batch again, and leaves everything as it was."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from surestep._torch.modules import all_modules, own_parameters
from surestep._torch.tensors import versions
from surestep.guard.buffers import BufferSnapshot
from surestep.guard.core import GuardCore, clear_gradients
from surestep.loss.batches import Parts, repacked
from surestep.loss.weighting import BatchLoss
from surestep.runtime.random_state import RandomState
from surestep.runtime.trees import map_tensors, tensors_in


class Pass(NamedTuple):
    """What one forward and backward over a batch runs on. `precision` is autocast's dtype."""

    parts: Parts
    params: Sequence[Tensor]
    scale: Tensor | None
    precision: torch.dtype | None
    # The state that it starts from.
    buffers: BufferSnapshot
    random: RandomState
    before_part: Callable[[int], None] | None = None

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

    @classmethod
    def of(cls, parts: Parts, scale: Tensor | None, device: torch.device) -> "Replay":
        if len(parts) == 1 and not (batch := parts[0][0]).kwargs and set(map(type, batch.args)) == {Tensor}:
            return cls(parts, RandomState.capture(device), scale, versions(batch.args))  # Usual, and twice as fast.
        return cls(repacked(parts), RandomState.capture(device), scale, versions(list(tensors_in(parts))))

    def copied_parts(self) -> Parts:
        return map_tensors(copied, self.parts)


def copied(tensor: Tensor) -> Tensor:
    """Replays get copies of the batch, in case the model writes to its input."""
    return tensor if isinstance(tensor, nn.Parameter) else tensor.detach().clone().requires_grad_(tensor.requires_grad)


@contextlib.contextmanager
def sandbox(core: GuardCore, recover: Callable[[], None]) -> Iterator[None]:
    """Start without gradients, and put back gradients, buffers, attributes, modes and random streams."""
    device, modules = core.device(), all_modules(core.modules)
    leaves = [*core.parameters(), *own_parameters(modules)]
    grads, modes = [leaf.grad for leaf in leaves], [module.training for module in modules]
    if core.ranks.group is not None:  # They may be views of DDP's buckets, which a replay fills.
        grads = [grad if grad is None else grad.clone() for grad in grads]
    random = RandomState.capture(device, exact=True)
    buffers = BufferSnapshot(modules, with_weights=True, all_attributes=True)
    try:
        clear_gradients(leaves)
        yield
    except BaseException:
        recover()
        raise
    finally:
        buffers.restore()
        random.restore(device)
        for module, mode in zip(modules, modes, strict=True):
            module.training = mode
        for leaf, grad in zip(leaves, grads, strict=True):
            leaf.grad = grad


@contextlib.contextmanager
def observed(core: GuardCore) -> Iterator[None]:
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

    core: GuardCore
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

    def snapshot(self) -> BufferSnapshot:
        return BufferSnapshot(all_modules(self.core.modules))
