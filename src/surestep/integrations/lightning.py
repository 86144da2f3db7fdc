"""The guard as a callback of Lightning's Trainer."""

import contextlib
import functools
import importlib.util
import logging
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from surestep._torch.optimizers import unscales_itself
from surestep.integrations.callback import BaseCallback, FrameworkGuard, StandIn, cannot_guard, checked_options
from surestep.integrations.script import Script
from surestep.runtime.wrappers import trained_parameters

# Lightning has two names, and each one's Trainer wants a callback of its own.
_PACKAGES = [
    name for name in ("lightning.pytorch", "pytorch_lightning") if importlib.util.find_spec(name.split(".")[0])
]
_BASES = [importlib.import_module(name).Callback for name in _PACKAGES or ["lightning.pytorch"]]

__all__ = ["GuardCallback"]

_NEVER = sys.maxsize
_logger = logging.getLogger(f"{_PACKAGES[0]}.surestep")


def _refuse_what_cannot_be_guarded(trainer: Any, module: Any) -> None:
    if not module.automatic_optimization:
        raise cannot_guard("manual optimization", "Call a surestep.Guard in training_step instead.")
    kinds = {kind.__name__ for kind in type(trainer.strategy).__mro__}
    if kinds.isdisjoint({"SingleDeviceStrategy", "DDPStrategy"}) or any("XLA" in k or "DeepSpeed" in k for k in kinds):
        raise cannot_guard(
            type(trainer.strategy).__name__, "Use one device or DDP, or surestep.Guard in a loop of your own."
        )
    if not trainer.optimizers[:1] or type(trainer.optimizers[0]).__name__ == "_MockOptimizer":
        raise cannot_guard("a run without an optimizer", "Return one from configure_optimizers.")
    if trainer.gradient_clip_val and trainer.gradient_clip_algorithm == "value":
        raise cannot_guard("clipping by value, which hides an infinite gradient", 'Use gradient_clip_algorithm="norm".')
    if any(config.interval == "step" and config.frequency != 1 for config in trainer.lr_scheduler_configs):
        raise cannot_guard("a scheduler that steps every few batches, skipped or not", "Give it a frequency of 1.")


class GuardCallback(BaseCallback, *_BASES):  # type: ignore[misc]
    """Skips a Lightning run's bad steps without a trace, clips safely to its `gradient_clip_val`, and stops it loudly.

    Args:
        **guard_options: Those of `Guard`, but for `loss_scale` and `scheduler`, which are Lightning's.
    """

    def __init__(self, **guard_options: Any) -> None:
        self._options = checked_options(guard_options)
        self._guard: FrameworkGuard | None = None
        self._script: Script | None = None
        self._saved: dict[str, Any] = {}
        self._stand_in: StandIn | None = None
        self._clip_limit: float | None = None
        self._validation = contextlib.ExitStack()
        self._is_running = False
        self._is_due = False  # Lightning has asked for an update in this batch.

    def _check_assignment(self, name: str, value: Any) -> None:
        if not (name in ("log", "log_dict") and callable(value)):  # Lightning hands these to every callback.
            super()._check_assignment(name, value)

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        """Lightning has loaded this callback's state, but not yet the optimizer's."""
        self._script = None
        if module.automatic_optimization and trainer.optimizers and trained_parameters(trainer.optimizers[:1]):
            saved = self._saved.get("script") if trainer.ckpt_path else None
            self._script = _script_of(trainer, module, saved)
            self._script.add_saved_groups()

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if sum(isinstance(callback, GuardCallback) for callback in trainer.callbacks) > 1:
            raise ValueError("This Trainer has two GuardCallbacks. Keep one.")
        _refuse_what_cannot_be_guarded(trainer, module)
        # A module that clips by itself keeps the limit.
        clips_itself = not module.configure_gradient_clipping.__qualname__.startswith("LightningModule.")
        self._clip_limit = (
            None if clips_itself else trainer.gradient_clip_val or (self._clip_limit if self._is_running else None)
        )
        self._build_guard(trainer, module)
        self._is_running = True

    def _build_guard(self, trainer: Any, module: Any) -> FrameworkGuard:
        if self._guard is not None:  # A further `fit`, or another optimizer, goes on counting.
            self._guard.close()
            self._saved = self.state_dict()
        optimizer = trainer.optimizers[0]
        limit = self._clip_limit
        self._guard = FrameworkGuard(module, optimizer, trainer.scaler, trainer.world_size, limit, self._options)
        if self._saved and trainer.global_step:
            self.load_state_dict(self._saved)
        if self._script is None or self._script.optimizer is not optimizer:
            self._script = _script_of(trainer, module, None)
        self._guard.start(self._script)
        return self._guard

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        guard = self._guard
        if guard is None or guard.optimizer is not trainer.optimizers[0]:
            guard = self._build_guard(trainer, module)
        if self._clip_limit:
            trainer.gradient_clip_val = None
        guard.begin()
        self._let_go(trainer)
        self._stand_in = StandIn(trainer.optimizers[0], functools.partial(self._step, trainer))

    def on_before_backward(self, trainer: Any, module: Any, loss: Tensor) -> None:
        assert self._guard is not None
        self._guard.add_scaled_loss(loss)

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        assert self._guard is not None
        self._is_due = True
        self._guard.before_scaler_moves()
        has_gradients = any(param.grad is not None for param in trained_parameters([optimizer]))
        if trainer.scaler is not None and unscales_itself(optimizer) and has_gradients:  # Lightning does the others.
            trainer.scaler.unscale_(optimizer)
        _set_frequency(trainer, _NEVER)  # GradScaler may skip without calling `step`.

    def _step(self, trainer: Any, closure: Callable[[], Any] | None = None) -> Any:
        assert self._guard is not None and self._stand_in is not None
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._stand_in.remove()
        if not self._guard.step().skipped:
            _set_frequency(trainer, 1)
        return loss

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        assert self._guard is not None and self._stand_in is not None
        self._stand_in.remove()
        if self._is_due:
            self._is_due = False
            if self._guard.is_open:
                self._guard.step()
            if (line := self._guard.after_scaler_moved()) and trainer.is_global_zero:
                _logger.warning(line)
            module.log_dict(
                self._guard.figures(), on_step=True, on_epoch=False, batch_size=1, logger=bool(trainer.loggers)
            )

    def _let_go(self, trainer: Any) -> None:
        if self._stand_in is not None:
            self._stand_in.remove()
        self._stand_in = None
        self._is_due = False
        _set_frequency(trainer, 1)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        if self._guard is not None:
            self._let_go(trainer)
            self._validation.close()
            self._guard.discard()
            self._is_running = False
            if self._clip_limit is not None:
                trainer.gradient_clip_val = self._clip_limit

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, module)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        if self._guard is not None:  # It may come between two accumulated batches.
            self._validation.enter_context(self._guard.without_open_step(only_if_spoiled=True))

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self._validation.close()

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if self._guard is not None and self._guard.is_open:  # Accumulated batches have not been judged yet.
            with self._guard.without_open_step():
                saved = checkpoint["state_dict"]
                written = self._guard.written_by_forward()
                named = module.state_dict(keep_vars=True).items()
                saved.update({name: t.detach().clone() for name, t in named if name in saved and id(t) in written})

    def __getstate__(self) -> dict[str, Any]:
        """Spawned processes get a copy, and build their own guard."""
        return vars(self) | {"_guard": None, "_script": None, "_stand_in": None, "_saved": self.state_dict()}

    def state_dict(self) -> dict[str, Any]:
        if self._guard is None:
            return self._saved
        script = {} if self._script is None else {"script": self._script.state_dict()}
        return self._guard.state_dict() | self._guard.averages() | script

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict
        if self._guard is not None:
            self._guard.load_state_dict(state_dict)
            self._guard.load_averages(state_dict)


def _script_of(trainer: Any, module: Any, saved: dict[str, Any] | None) -> Script:
    return Script(module, trainer.optimizers[0], [config.scheduler for config in trainer.lr_scheduler_configs], saved)


def _set_frequency(trainer: Any, frequency: int) -> None:
    for config in trainer.lr_scheduler_configs:
        if config.interval == "step":
            config.frequency = frequency
