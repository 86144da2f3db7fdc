"""A step between its beginning and its end, and what it owes to other guards' steps on the same modules."""

import weakref
from collections.abc import Callable, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from surestep._torch.modules import all_modules
from surestep.runtime.wrappers import trained_parameters
from surestep.snapshot.copies import TensorCopies
from surestep.snapshot.module_state import ModuleState

# The steps that may stay open while other guards step, as a GAN's do.
_listening: dict[int, "weakref.ref[OpenStep]"] = {}


class OpenStep:
    def __init__(self, roots: Sequence[nn.Module], optimizers: Sequence[Optimizer], with_weights: bool) -> None:
        self._roots = roots
        self.optimizers = optimizers
        self._with_weights = with_weights
        self.buffers: ModuleState | None = None  # As the step found them, or as the next one will.
        self._spare: TensorCopies | None = None
        self.before_new_copies: Callable[[], None] | None = None  # They overwrite those of the last step.
        self.is_open = False
        self.has_own_gradients = False  # From `guard.backward`.
        self.saw_another_step = False  # One that had its own gradients, and ended while this one was open.

    def listen(self) -> None:
        """From now on, a skip does not undo what another guard's step has done to shared modules."""
        _listening[id(self)] = weakref.ref(self)
        weakref.finalize(self, _listening.pop, id(self), None)

    def _others(self) -> list["OpenStep"]:
        return [other for found in tuple(_listening.values()) if (other := found()) is not None and other is not self]

    def note_buffers(self, modules: Sequence[nn.Module]) -> ModuleState:
        """`modules` are all those under the roots."""
        if self.before_new_copies is not None:
            self.before_new_copies()
        self.buffers = ModuleState(modules, with_weights=self._with_weights, spare=self._spare)
        self._spare = self.buffers.copies
        return self.buffers

    def give_away_buffers(self) -> ModuleState:
        """Return the step's snapshot, whose memory the next step will then leave alone."""
        assert self.buffers is not None
        self._spare = None
        return self.buffers

    def close(self) -> None:
        for other in self._others() if _listening else ():
            other.saw_another_step |= other.is_open and self.has_own_gradients
            if other.buffers is not None:
                other.buffers.retake(all_modules(self._roots))
        self.buffers = None
        self.is_open = self.has_own_gradients = self.saw_another_step = False

    def has_company(self) -> bool:
        return any(other.is_open for other in self._others())

    def unclaimed(self, params: Sequence[Tensor]) -> list[Tensor]:
        """Leave out those whose gradients another guard has yet to step."""
        waiting = [each for other in self._others() if other.has_own_gradients for each in other.optimizers]
        claimed = set(map(id, trained_parameters(waiting)))
        return [param for param in params if id(param) not in claimed]
