"""Runs a batch again, and leaves everything as it was."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from surestep._torch.modules import all_modules, own_parameters
from surestep._torch.tensors import versions
from surestep.diagnose.tracer import Tracer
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
    tracer: Tracer | None = None


Produce = Callable[[Pass], BatchLoss]


class Replay(NamedTuple):
    """All that a step's forward and backward depended on, besides the model's tensors."""

    parts: Parts
    random: RandomState
    scale: Tensor | None
    batch_versions: list[int]

    @classmethod
    def of(cls, parts: Parts, scale: Tensor | None, device: torch.device) -> "Replay":
        return cls(repacked(parts), RandomState.capture(device), scale, versions(list(tensors_in(parts))))

    def copied_parts(self) -> Parts:
        return map_tensors(_copied, self.parts)


def _copied(tensor: Tensor) -> Tensor:
    """Replays get copies of the batch, in case the model writes to its input."""
    return tensor if isinstance(tensor, nn.Parameter) else tensor.detach().clone().requires_grad_(tensor.requires_grad)


class Replayer(NamedTuple):
    """A step's guard, its ways to run a batch and to recover from an exception, and what to run."""

    core: GuardCore
    precision: torch.dtype | None
    produce: Produce
    recover: Callable[[], None]
    replay: Replay
    modes: Sequence[bool]

    @contextlib.contextmanager
    def sandbox(self) -> Iterator[BufferSnapshot]:
        device, modules = self.core.device(), all_modules(self.core.modules)
        leaves = [*self.core.parameters(), *own_parameters(modules)]
        grads, modes = [leaf.grad for leaf in leaves], [module.training for module in modules]
        if self.core.ranks.group is not None:  # They may be views of DDP's buckets, which the replay fills.
            grads = [grad if grad is None else grad.clone() for grad in grads]
        random, buffers = (
            RandomState.capture(device, exact=True),
            BufferSnapshot(modules, with_weights=True, all_attributes=True),
        )
        try:
            clear_gradients(leaves)
            for module, mode in zip(modules, self.modes, strict=False):
                module.training = mode
            self.replay.random.restore(device)
            # On another thread, as on an accelerator, backward could not be matched with its forward.
            with (
                torch.compiler.set_stance("force_eager"),
                torch.autograd.set_multithreading_enabled(False),
                torch.enable_grad(),
            ):
                yield buffers
        except BaseException:
            self.recover()
            raise
        finally:
            buffers.restore()
            random.restore(device)
            for module, mode in zip(modules, modes, strict=True):
                module.training = mode
            for leaf, grad in zip(leaves, grads, strict=True):
                leaf.grad = grad
