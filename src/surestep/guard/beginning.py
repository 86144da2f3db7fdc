"""Finds the moment at which a step of the user's own loop begins, and has the buffers noted then."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable

import torch
from torch import nn

from surestep._torch.ddp import running_ddp
from surestep._torch.flags import compiling_backward_without_autocast
from surestep._torch.modules import all_modules, is_compiled
from surestep.engine.engine import Engine
from surestep.guard.forward_pre_hook import ForwardPreHook
from surestep.kernels import TensorList
from surestep.runtime.text import listing
from surestep.snapshot.module_state import current_values

_UNSEEN = (
    "The guard did not see this step's forward begin, so it cannot undo what that did to {}. Call guard.begin() before "
    "the forward."
)


class Beginning:
    """A step begins when a module first runs with gradients. Where that cannot be seen, it begins as the last ended."""

    def __init__(self, core: Engine, on_open: Callable[[bool], None]) -> None:
        """`on_open` is told whether the forward is still to come."""
        self._on_open = on_open
        self.is_training = False
        self._core = core
        self.modules = all_modules(core.modules)
        self._tripwire = ForwardPreHook(self._on_forward)
        self._misses_forwards = self._roots_suffice = self._ran_without_gradients = False
        self._is_compiled = any(map(is_compiled, self.modules))
        self._flags = contextlib.ExitStack()
        self.thread: int | None = None
        self.wait(note_buffers=True)  # The first step shows whether the tripwire works.
        weakref.finalize(self, self._flags.close)

    def wait(self, *, note_buffers: bool = False) -> None:
        self._flags.close()
        self._ran_without_gradients = False
        # Hooks on all modules cost a deep, narrow model 1%. Without buffers, a missed beginning loses nothing.
        self._tripwire.set(self._core.modules if self._roots_suffice else self.modules)
        if self._misses_forwards or note_buffers:
            self._core.step.note_buffers(self.modules)

    def _on_forward(self, module: nn.Module) -> None:
        core = self._core
        has_gradients = torch.is_grad_enabled()
        is_news = (
            (module.training or not core.step.is_open)
            if has_gradients
            else not (core.step.is_open or self._ran_without_gradients)
        )
        if is_news and not core.lock.is_mine():
            core.lock.run(True, self._note_forward, module, has_gradients)

    def _note_forward(self, module: nn.Module, has_gradients: bool) -> None:
        core = self._core
        if not has_gradients:  # It may be a frozen part, or the first pass of a reentrant checkpoint.
            self._ran_without_gradients = True
            core.step.note_buffers(self.modules)
            return
        if (
            core.ranks.group is None
            and (ddp := running_ddp()) is not None
            and ddp.process_group.size() > 1
            and module in ddp.modules()
        ):
            raise ValueError(
                "The model runs under DDP, so the ranks must agree on each step. Give the Guard the DDP wrapper."
            )
        # What ran without gradients belongs to the step if it spoiled a buffer, which then goes back too.
        is_earlier = self._ran_without_gradients and core.step.buffers is not None and core.step.buffers.is_spoiled()
        if is_earlier:
            self._open(note_buffers=False, before_forward=False)
        else:
            self.open(before_forward=self._tripwire.is_reliable, is_final=module.training)
        self._roots_suffice &= module in core.modules

    def open(self, *, before_forward: bool, is_final: bool = True) -> None:
        """A forward in evaluation mode may be a validation, so one in training mode can still begin the step anew."""
        core = self._core
        self._misses_forwards |= not before_forward
        is_unseen = not before_forward and core.step.buffers is None
        self._open(note_buffers=before_forward or is_unseen, before_forward=before_forward, is_final=is_final)
        assert core.step.buffers is not None
        self._roots_suffice = before_forward and core.step.buffers.is_empty()
        if is_unseen and not core.step.buffers.is_empty():
            core.findings.add("unseen_forward", _UNSEEN.format("the buffers"))

    def _open(self, *, note_buffers: bool, before_forward: bool, is_final: bool = True) -> None:
        core = self._core
        if is_final:
            self._tripwire.clear()
        if self._is_compiled and not core.step.is_open:
            self._flags.enter_context(compiling_backward_without_autocast())
        self.modules = all_modules(core.modules)
        self.thread = threading.get_ident()
        core.bystanders.drop()
        if note_buffers:
            core.step.note_buffers(self.modules)
        core.step.is_open = True
        self.is_training = is_final
        self._on_open(before_forward)

    def settle(self) -> None:
        """Backward has come, so the step has begun."""
        if self._core.step.is_open:
            self._tripwire.clear()
        else:
            self.open(before_forward=False)


def tell_of_unseen_writes(core: Engine) -> None:
    """Tell of a buffer that was spoiled before any module ran, as by a method of the model's own."""
    if not core.findings.wants("unseen_forward"):
        return
    # Where the host learns of an overflow one step late, that step's forward has written to the buffers by now.
    noted = core.step.buffers if core.step.is_open else None
    values = current_values(all_modules(core.modules)) if noted is None else noted.noted_values()
    if not values:
        return
    sums = TensorList(list(values.values())).square_sums(per_tensor=True)
    flags = sums.isnan().any(1)
    names = {id(tensor): name for name, tensor in core.names.tensors().items()}
    labels = [names.get(key, "a buffer") for key in values]

    def message() -> str:
        return _UNSEEN.format(f"{listing(list(itertools.compress(labels, flags.tolist())))}, which holds NaN")

    core.findings.add_if(flags.any(), "unseen_forward", message)
