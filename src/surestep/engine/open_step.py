"""A step between its beginning and its end, and what it owes to other guards' steps on the same modules."""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from surestep._torch.modules import all_modules, load_hook_tables, own_parameters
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
        self._hooks = contextlib.ExitStack()
        weakref.finalize(self, self._hooks.close)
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
        """`modules` are all those under the roots. `may_compare` says that the forward is about to begin."""
        self.take_comparison()
        if may_compare and self._writes.is_due:
            self.comparison = self._writes.compare(modules, trained_parameters(self.optimizers))
            if id(self) in _listening:
                self._watch_other_writers(modules)
        tracked = self._writes.tracked() if self.comparison is None else self.comparison.tracked
        self.start = Snapshot(ModuleState(modules, tracked, spare=self._spare))
        self._spare = self.start.forward.copies
        return self.start

    def _watch_other_writers(self, modules: Sequence[nn.Module]) -> None:
        """In a user's loop, not all that happens while a step is open is forward's doing."""
        self._hooks.enter_context(register_optimizer_step_post_hook(_weakly(self._note_other_optimizer)))
        hook = _weakly(self._note_load)
        for table in load_hook_tables(modules):
            table[-id(self)] = hook
            self._hooks.callback(table.pop, -id(self), None)

    def _leave_out(self, tensors: Sequence[Tensor]) -> None:
        if self.comparison is not None and self.start is not None:
            self.comparison.leave_out(tensors)
            self.start.forward.forget(tensors)

    def _note_other_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer not in self.optimizers:
            params = [param for param in trained_parameters([optimizer]) if param.grad is not None]
            self._writes.leave_to_others(params)
            self._leave_out(params)

    def _note_load(self, module: nn.Module) -> None:
        """The forward that opened the step was only a trial."""
        if self.comparison is not None and self.start is not None:
            self.comparison.leave_out(own_parameters([module]))
            self.start.forward.retake([module])

    def _leave_out_an_initialisation(self, comparison: Comparison) -> None:
        """Where most trained weights were written in place, the script has initialised them after a trial forward."""
        trained = {id(param) for param in trained_parameters(self.optimizers) if param.requires_grad}
        written = comparison.written_in_place()
        if len(trained.intersection(map(id, written))) > max(len(trained) / 2, 1):
            self._leave_out(written)

    def take_comparison(self) -> Comparison | None:
        if (comparison := self.comparison) is not None:
            if id(self) in _listening:
                self._leave_out_an_initialisation(comparison)
            self.comparison = None
            self._hooks.close()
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

    def hook(subject: Any, *_: Any) -> None:
        if (call := reference()) is not None:
            call(subject)

    return hook
