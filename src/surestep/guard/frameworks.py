"""What a guard must do in a loop under Accelerate, Fabric or Lightning's manual optimization."""

import inspect
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from surestep.guard.shared_scale import SharedScale
from surestep.loss.reading import LossResult
from surestep.runtime.process import instances_of


class Framework:
    """A loop in plain torch, and the base of the others. `scaler` is the framework's GradScaler, if it has one."""

    def __init__(self, scaler: Any = None) -> None:
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None

    def weighted(self, result: LossResult) -> LossResult:
        """Return the loss as the framework's own backward would weight it."""
        return result

    def backward(self, action: Callable[[], None]) -> None:
        action()

    def require_readiness(self) -> None:
        """Raise if the framework would not update now."""

    def before_step(self, optimizers: Sequence[Optimizer], shared: SharedScale | None) -> None:
        """With `after_step`, do what its optimizer's wrapper does besides scaling."""

    def after_step(self, optimizers: Sequence[Optimizer]) -> None:
        """The step was applied or skipped."""


class Accelerate(Framework):
    def __init__(self, optimizer: Any) -> None:
        super().__init__(getattr(optimizer, "scaler", None))
        self._state = optimizer.gradient_state

    def weighted(self, result: LossResult) -> LossResult:
        steps = self._state.num_steps
        term = result.terms.get("")
        if steps == 1 or term is None or term.source:  # A `Loss` says itself how it adds up.
            return result
        return result._replace(terms={"": term._replace(value=term.value / steps)})

    def require_readiness(self) -> None:
        if not self._state.sync_gradients:
            raise RuntimeError(
                "Accelerate is still accumulating, and the guard would update now. Write `if "
                "accelerator.sync_gradients: guard.step()`."
            )


class Fabric(Framework):
    def __init__(self, fabric: Any) -> None:
        _refuse_own_engine(fabric.strategy)
        super().__init__(getattr(fabric.strategy.precision, "scaler", None))
        self._fabric = fabric

    def backward(self, action: Callable[[], None]) -> None:
        """In mixed precision, Fabric's modules refuse a backward pass outside `fabric.backward`."""
        strategy = self._fabric.strategy
        strategy.backward = lambda *_: action()
        try:
            self._fabric.backward(None)
        finally:
            del strategy.backward

    def after_step(self, optimizers: Sequence[Optimizer]) -> None:
        for optimizer in optimizers:
            self._fabric.call("on_after_optimizer_step", strategy=self._fabric.strategy, optimizer=optimizer)


class Lightning(Framework):
    def __init__(self, trainer: Any) -> None:
        _refuse_own_engine(trainer.strategy)
        super().__init__(getattr(trainer.precision_plugin, "scaler", None))
        self._trainer = trainer

    def before_step(self, optimizers: Sequence[Optimizer], shared: SharedScale | None) -> None:
        trainer = self._trainer
        module = trainer.lightning_module
        listeners = [(callback, (trainer, module)) for callback in trainer.callbacks] + [(module, ())]
        for listener, arguments in listeners:
            hook = listener.on_before_optimizer_step
            is_empty = getattr(hook, "__qualname__", "").startswith(("Callback.", "ModelHooks."))
            for optimizer in () if is_empty else optimizers:
                if shared is not None:  # Lightning shows this hook the true gradients.
                    shared.unscale_(optimizer)
                hook(*arguments, optimizer)

    def after_step(self, optimizers: Sequence[Optimizer]) -> None:
        """Advance `global_step`, on which `max_steps` and checkpoints depend."""
        progress = self._trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
        for _ in optimizers:
            progress.increment_ready()
            progress.increment_completed()


def _refuse_own_engine(strategy: Any) -> None:
    name = type(strategy).__name__
    if "DeepSpeed" in name or "XLA" in name:
        raise ValueError(f"{name} runs the update itself, which a Guard cannot check. Use DDP or FSDP2.")


def _lightning_class(value: Any, *names: str) -> type | None:
    """Lightning comes under several package names, and must not be imported for a loop that does without it."""
    kinds = type(value).__mro__
    return next((kind for kind in kinds if kind.__name__ in names and "lightning" in kind.__module__), None)


def without_lightning(optimizer: Any) -> Any:
    """Return the optimizer inside Fabric's or Lightning's wrapper, whose `step` would unscale a second time."""
    return optimizer.optimizer if _lightning_class(optimizer, "_FabricOptimizer", "LightningOptimizer") else optimizer


def _fabric_of(wrapper: Any, kind: type) -> Any:
    """A wrapper does not know its Fabric, but they share a strategy. This searches all objects."""
    held = set(map(id, vars(wrapper).values()))
    for each in instances_of(sys.modules[kind.__module__.rpartition(".")[0]].Fabric):
        if id(getattr(each, "strategy", each)) in held:
            return each
    raise RuntimeError(
        "The Fabric that set up this model or optimizer was not found. Keep it in a variable, and build the Guard "
        "before any gc.freeze()."
    )


def running_lightning(optimizers: Sequence[Optimizer]) -> Lightning | None:
    """Find the Trainer that has called us, if it leaves these optimizers to its module."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        is_trainers = frame.f_globals.get("__name__", "").endswith(".trainer.trainer")
        if is_trainers and _lightning_class(trainer := frame.f_locals.get("self"), "Trainer"):
            assert trainer is not None
            # It knows no optimizers yet during `configure_optimizers`.
            is_known = not trainer.optimizers or any(optimizer in trainer.optimizers for optimizer in optimizers)
            return Lightning(trainer) if is_known and not trainer.lightning_module.automatic_optimization else None
    return None


def framework_of(modules: Sequence[nn.Module], optimizers: Sequence[Any]) -> Framework:
    """`optimizers` are as the user gave them."""
    for each in (*optimizers, *modules):
        if kind := _lightning_class(each, "_FabricOptimizer", "_FabricModule"):
            return Fabric(_fabric_of(each, kind))
    for optimizer in optimizers:
        if hasattr(optimizer, "gradient_state"):
            return Accelerate(optimizer)
    lightning = running_lightning(list(map(without_lightning, optimizers)))
    if lightning is None and any(_lightning_class(optimizer, "LightningOptimizer") for optimizer in optimizers):
        raise ValueError(
            "Under Lightning, a Guard needs manual optimization. Set self.automatic_optimization = False and build "
            "the Guard in on_train_start, or use GuardCallback."
        )
    return lightning or Framework()
