"""The guard as a callback of Hugging Face's Trainer."""

import contextlib
import functools
import inspect
import os
import traceback
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.optim import Optimizer
from transformers import Trainer, TrainerCallback
from transformers.trainer_callback import CallbackHandler
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR
from transformers.utils import logging

import surestep.formats as formats
from surestep._torch.optimizers import note_as_stepped
from surestep.checkpoint import checked_file
from surestep.integrations.callback import BaseCallback, FrameworkGuard, StandIn, cannot_guard, checked_options
from surestep.integrations.script import Script
from surestep.integrations.trainer_batches import count_nothing
from surestep.runtime.wrappers import without_accelerate

__all__ = ["GuardCallback"]

_STATE_KEY = "surestep"
_AVERAGE_FILE = "surestep_average.pt"
_SCRIPT_FILE = "surestep_script.pt"
_logger = logging.get_logger("transformers.surestep")


class _NoClipping(float):
    """Trainer reads 0. The limit stays at hand, in case an exception leaves this in the arguments."""

    limit: float

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (self.limit,)


def _limit(args: Any) -> float:
    return getattr(args.max_grad_norm, "limit", args.max_grad_norm)


def _callers_variable(name: str, kind: Any) -> Any:
    """Trainer shows no callback itself, its batches, or the checkpoint that it resumes from."""
    values = (frame.f_locals.get(name) for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((value for value in values if isinstance(value, kind)), None)


def _resumed(file: str) -> dict[str, Any] | None:
    folder = _callers_variable("resume_from_checkpoint", str | os.PathLike)
    is_there = folder is not None and Path(folder, file).is_file()
    return checked_file.read(Path(str(folder), file)) if is_there else None


class GuardCallback(BaseCallback, TrainerCallback):
    """Skips a Trainer's bad steps without a trace, clips safely to its `max_grad_norm`, and stops it loudly.

    Args:
        **guard_options: Those of `Guard`, but for `loss_scale` and `scheduler`, which are the Trainer's.
    """

    _guard: FrameworkGuard
    _script: Script
    _model: Callable[[], Any]

    def __init__(self, **guard_options: Any) -> None:
        self._options = checked_options(guard_options)
        self._undo = contextlib.ExitStack()
        self._noted: Script | None = None
        self._has_started = False

    def on_init_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """No callback is called between the making of optimizer and scheduler, and their loading."""
        if (trainer := _callers_variable("self", Trainer)) is not None:
            trainer.create_scheduler = functools.partial(self._note_script, trainer, trainer.create_scheduler)

    def _note_script(self, trainer: Any, create_scheduler: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = create_scheduler(*args, **kwargs)
        optimizer = without_accelerate(trainer.optimizer, "optimizer")
        if self in trainer.callback_handler.callbacks and isinstance(optimizer, Optimizer):
            scheduler = without_accelerate(trainer.lr_scheduler, "scheduler")
            self._noted = Script(trainer.model, optimizer, [scheduler], _resumed(_SCRIPT_FILE))
            self._noted.add_saved_groups()
        return result

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._undo.close()
        args.max_grad_norm = _limit(args)
        if hasattr(self, "_guard") and self._model() is parts["model"]:
            self._guard.close()  # An exception may have left its step open.
        self._model = weakref.ref(parts["model"])
        wrapper = parts["optimizer"]
        optimizer = without_accelerate(wrapper, "optimizer")
        engine = getattr(getattr(wrapper, "accelerator_state", None), "distributed_type", "NO")
        if args.deepspeed or args.fsdp or not (engine == "NO" or engine.startswith("MULTI_")):
            raise cannot_guard(
                "a run under DeepSpeed, FSDP, XLA or Megatron", "Use DDP, or surestep.Guard in a loop of your own."
            )
        if type(optimizer).__name__ in ("LayerWiseDummyOptimizer", "Lomo", "AdaLomo"):
            raise cannot_guard(
                "an optimizer that updates during backward", "Choose an `optim` that is neither layerwise nor LOMO."
            )
        scaler = getattr(wrapper, "scaler", None)
        self._guard = FrameworkGuard(
            parts["model"], optimizer, scaler, args.world_size, args.max_grad_norm, self._options
        )
        if _STATE_KEY in state.stateful_callbacks:
            self._guard.load_state_dict(state.stateful_callbacks[_STATE_KEY])
        if state.global_step and self._options.get("ema") is not None:
            self._guard.load_averages(formats.upgraded(formats.AVERAGE_FILE, _resumed(_AVERAGE_FILE) or {}))
        is_noted = self._noted is not None and self._noted.optimizer is optimizer
        self._script = (is_noted and self._noted) or Script(parts["model"], optimizer, [], _resumed(_SCRIPT_FILE))
        self._noted = None
        self._has_started = False
        self._move_to_the_front()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if not self._has_started:  # The other callbacks have now set the run up too.
            self._has_started = True
            self._guard.start(self._script)

    def _move_to_the_front(self) -> None:
        """Trainer puts its loggers before the user's callbacks, where they would not see what `on_log` adds."""
        handler = _callers_variable("self", CallbackHandler)
        if handler is not None and self in handler.callbacks:
            if sum(isinstance(callback, GuardCallback) for callback in handler.callbacks) > 1:
                raise ValueError("This Trainer has two GuardCallbacks. Keep one.")
            handler.callbacks = sorted(handler.callbacks, key=lambda callback: callback is not self)

    def on_step_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if without_accelerate(parts["optimizer"], "optimizer") is not self._guard.optimizer:
            raise cannot_guard("an optimizer that is replaced during the run", "Add parameter groups to it instead.")
        self._guard.begin()
        off = _NoClipping(0)
        off.limit = _limit(args)
        args.max_grad_norm = off

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        args.max_grad_norm = _limit(args)
        self._guard.begin()
        step = functools.partial(self._step, parts["optimizer"], parts["lr_scheduler"])
        self._undo.callback(StandIn(parts["optimizer"], step).remove)
        if getattr(args, "enable_jit_checkpoint", False):  # It saves here, before the verdict.
            self._undo.enter_context(self._guard.without_open_step())

    def _step(self, wrapper: Any, scheduler: Any) -> None:
        """Trainer has unscaled the gradients, to take their norm."""
        self._undo.close()
        note_as_stepped(wrapper)
        self._guard.before_scaler_moves()
        skipped = self._guard.step(counts_nothing=self._counts_nothing()).skipped
        if (scaler := getattr(wrapper, "scaler", None)) is not None:
            scaler.update()
        if line := self._guard.after_scaler_moved():
            _logger.warning(line)
        if skipped:
            self._undo.callback(StandIn(scheduler, lambda *_: None).remove)

    def _counts_nothing(self) -> bool:
        if not count_nothing(_callers_variable("batch_samples", list) or (), self._model()):
            return False
        # A loss of the user's own, as in distillation, may learn without labels.
        trainer = _callers_variable("self", Trainer)
        has_own_loss = type(trainer).compute_loss is not Trainer.compute_loss or trainer.compute_loss_func is not None
        return not (has_own_loss and self._guard.has_a_gradient())

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._undo.close()
        if self._guard.is_open:
            raise cannot_guard("a Trainer that does not call on_pre_optimizer_step", "Use surestep.Guard in its loop.")
        state.stateful_callbacks[_STATE_KEY] = self._guard.state_dict()

    def on_save(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        folder = Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
        if not (args.should_save and folder.is_dir()):
            return
        checked_file.write(folder / _SCRIPT_FILE, self._script.state_dict())
        if averages := self._guard.averages():
            checked_file.write(folder / _AVERAGE_FILE, {"version": formats.AVERAGE_FILE.version, **averages})

    def on_epoch_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        args.max_grad_norm = _limit(args)
        self._guard.discard()  # Another callback may have stopped the run in the middle of a step.

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **parts: Any) -> None:
        if logs is not None and "loss" in logs and hasattr(self, "_guard"):
            for row in (logs, *state.log_history[-1:]):
                row.update(self._guard.figures())
