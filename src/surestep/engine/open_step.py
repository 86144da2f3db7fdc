"""A step between its beginning and its end, and what it owes to other guards' steps on the same modules."""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from surestep._torch.modules import all_modules
from surestep.runtime.wrappers import trained_parameters
from surestep.snapshot.copies import TensorCopies
from surestep.snapshot.module_state import ModuleState
from surestep.snapshot.snapshot import Snapshot
from surestep.snapshot.writes import Comparison, ForwardWrites

# The steps that may stay open while other guards step, as a GAN's do.
_listening: dict[int, "weakref.ref[OpenStep]"] = {}


class OpenStep:
    def __init__(self, roots: Sequence[nn.Module], optimizers: Sequence[Optimizer], writes: ForwardWrites) -> None:
        self._roots = roots
        self.optimizers = optimizers
        self._writes = writes
        self.start: Snapshot | None = None  # The modules as the step found them, or as the next one will.
        self.comparison: Comparison | None = None
        self._spare: TensorCopies | None = None
        self._hook = contextlib.ExitStack()
        weakref.finalize(self, self._hook.close)
        self.is_open = False
        self.has_own_gradients = False  # From `guard.backward`.
        self.saw_another_step = False  # One that had its own gradients, and ended while this one was open.

    def listen(self) -> None:
        """From now on, a skip does not undo what another guard's step has done to shared modules."""
        _listening[id(self)] = weakref.ref(self)
        weakref.finalize(self, _listening.pop, id(self), None)

    def _others(self) -> list["OpenStep"]:
        return [other for found in tuple(_listening.values()) if (other := found()) is not None and other is not self]

    def take_snapshot(self, modules: Sequence[nn.Module], *, may_compare: bool) -> Snapshot:
        """`modules` are all those under the roots. `may_compare` says that nothing but forward will write to them."""
        self.take_comparison()
        if may_compare and self._writes.is_due:
            self.comparison = self._writes.compare(modules, trained_parameters(self.optimizers))
            self._hook.enter_context(register_optimizer_step_post_hook(_weakly(self._note_other_optimizer)))
        tracked = self._writes.tracked() if self.comparison is None else self.comparison.tracked
        self.start = Snapshot(ModuleState(modules, tracked, spare=self._spare))
        self._spare = self.start.forward.copies
        return self.start

    def _note_other_optimizer(self, optimizer: Optimizer) -> None:
        """What it has trained in the middle of this step, as a GAN's critic, is not ours to undo."""
        if self.comparison is not None and self.start is not None:
            params = trained_parameters([optimizer])
            self.comparison.leave_out(params)
            self.start.forward.retake_values(params)

    def restart_comparison(self) -> None:
        """The latest forward may have been a trial, after which the script loaded other weights."""
        if self.comparison is not None and self.start is not None:
            self.comparison.restart()
            self.start.forward.retake_values(self.comparison.tensors)

    def take_comparison(self) -> Comparison | None:
        if (comparison := self.comparison) is not None:
            self.comparison = None
            self._hook.close()
        return comparison

    def open(self) -> None:
        self.is_open = True

    def claim_gradients(self) -> None:
        self.has_own_gradients = True

    def close(self) -> None:
        for other in self._others() if _listening else ():
            other.saw_another_step |= other.is_open and self.has_own_gradients
            if other.start is not None:
                other.start.forward.retake(all_modules(self._roots))
        self.take_comparison()
        self.start = None
        self.is_open = self.has_own_gradients = self.saw_another_step = False

    def has_company(self) -> bool:
        return any(other.is_open for other in self._others())

    def unclaimed(self, params: Sequence[Tensor]) -> list[Tensor]:
        """Leave out those whose gradients another guard has yet to step."""
        waiting = [each for other in self._others() if other.has_own_gradients for each in other.optimizers]
        claimed = set(map(id, trained_parameters(waiting)))
        return [param for param in params if id(param) not in claimed]


def _weakly(method: Any) -> Any:
    """A step that is never finished must not keep its model alive through torch's table of hooks."""
    reference = weakref.WeakMethod(method)

    def hook(optimizer: Optimizer, *_: Any) -> None:
        if (call := reference()) is not None:
            call(optimizer)

    return hook
