"""Finds the moment at which a step of the user's own loop begins, and has the snapshot taken then."""

import contextlib
import threading
import weakref

import torch
from torch import nn

from surestep._torch.ddp import running_ddp
from surestep._torch.flags import compiling_backward_without_autocast
from surestep._torch.modules import all_modules, is_compiled
from surestep.engine.engine import Engine
from surestep.guard.forward_pre_hook import ForwardPreHook
from surestep.plugins.checks.runner import Checks
from surestep.plugins.unseen_writes import UNSEEN


class Beginning:
    """A step begins when a module first runs with gradients. Where that cannot be seen, it begins as the last ended."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._training = engine.training
        self._step = engine.training.step
        self.is_training = False
        self.modules = all_modules(engine.training.modules)
        self.thread: int | None = None
        self._hook = ForwardPreHook(self._on_forward)
        self._misses_forwards = self._roots_suffice = self._ran_without_gradients = False
        self._is_compiled = any(map(is_compiled, self.modules))
        self._flags = contextlib.ExitStack()
        self.wait(take_snapshot=True)  # The first step shows whether the hook works.
        weakref.finalize(self, self._flags.close)

    def wait(self, *, take_snapshot: bool = False) -> None:
        self._flags.close()
        self._ran_without_gradients = False
        # Hooks on all modules cost a deep, narrow model 1%. With nothing to undo, a missed beginning loses nothing.
        self._hook.set(self._training.modules if self._roots_suffice else self.modules)
        if self._misses_forwards or take_snapshot:
            self._engine.take_snapshot(self.modules)

    def _on_forward(self, module: nn.Module) -> None:
        has_gradients = torch.is_grad_enabled()
        if has_gradients:
            is_news = module.training or not self._step.is_open
        else:
            is_news = not (self._step.is_open or self._ran_without_gradients)
        if is_news and not self._engine.lock.is_mine():
            self._engine.lock.run(True, self._note_forward, module, has_gradients)

    def _note_forward(self, module: nn.Module, has_gradients: bool) -> None:
        step = self._step
        if not has_gradients:  # It may be a frozen part, or the first pass of a reentrant checkpoint.
            self._ran_without_gradients = True
            self._engine.take_snapshot(self.modules, may_compare=True)
            self._engine.require_plugin(Checks).start_tracing()
            return
        self._refuse_unknown_ddp(module)
        # What ran without gradients belongs to the step if it spoiled a tensor, which then goes back too.
        if self._ran_without_gradients and step.start is not None and step.start.forward.is_spoiled():
            self._open(take_snapshot=False, before_forward=False)
        else:
            if self._ran_without_gradients and (comparison := step.take_comparison()) is not None:
                self._training.learn_now(comparison, is_undone=False)
            self.open(before_forward=self._hook.is_reliable, is_final=module.training)
        self._roots_suffice &= module in self._training.modules

    def _refuse_unknown_ddp(self, module: nn.Module) -> None:
        ddp = running_ddp() if self._training.ranks.group is None else None
        if ddp is not None and ddp.process_group.size() > 1 and module in ddp.modules():
            raise ValueError(
                "The model runs under DDP, so the ranks must agree on each step. Give the Guard the DDP wrapper."
            )

    def open(self, *, before_forward: bool, is_final: bool = True) -> None:
        """A forward in evaluation mode may be a validation, so one in training mode can still begin the step anew."""
        self._misses_forwards |= not before_forward
        is_unseen = not before_forward and self._step.start is None
        self._open(take_snapshot=before_forward or is_unseen, before_forward=before_forward, is_final=is_final)
        assert self._step.start is not None
        has_state = not self._step.start.forward.is_empty()
        self._roots_suffice = before_forward and not has_state
        if is_unseen and has_state:
            self._training.findings.add("unseen_forward", UNSEEN.format("the buffers"))

    def _open(self, *, take_snapshot: bool, before_forward: bool, is_final: bool = True) -> None:
        training = self._training
        if is_final:
            self._hook.clear()
        if self._is_compiled and not self._step.is_open:
            self._flags.enter_context(compiling_backward_without_autocast())
        self.modules = all_modules(training.modules)
        self.thread = threading.get_ident()
        self.is_training = is_final
        self._engine.unmanaged.drop()
        if take_snapshot:
            self._engine.begin(self.modules, may_compare=before_forward and is_final)
        else:
            self._step.open()
        training.strategy.begin_own_pass(training.optimizers, before_forward)

    def confirm(self) -> None:
        """Backward has come, so the step has begun."""
        if self._step.is_open:
            self._hook.clear()
        else:
            self.open(before_forward=False)
