"""What the callbacks share. The framework runs forward and backward, and owns the schedule."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

import surestep.formats as formats
import surestep.kernels as kernels
from surestep._torch.ddp import reduced_by_ddp
from surestep._torch.modules import all_modules
from surestep._torch.tensors import is_dtensor
from surestep.distributed.dtensors import device_of, whole
from surestep.distributed.ranks import ALONE, Copies, RankLayout, Ranks
from surestep.distributed.strategies.base import Strategy
from surestep.engine.engine import Engine
from surestep.engine.explanation import CAUSES
from surestep.engine.plugin import Plugin, Produced
from surestep.engine.report import StepReport
from surestep.engine.state import clear_gradients
from surestep.guard import controls
from surestep.guard.assembly import build_engine
from surestep.guard.fixed_options import FixedOptions
from surestep.guard.options import GuardOptions
from surestep.integrations.script import Script
from surestep.kernels import layout, reference
from surestep.loss.reading import LossResult, LossTerm
from surestep.loss.weighting import BatchLoss
from surestep.loss.weights import as_tensor
from surestep.plugins.checks.runner import Checks
from surestep.plugins.ema import EMA
from surestep.plugins.rollback.fixed_batch import check_function
from surestep.runtime.trees import map_tensors
from surestep.saving.checkpointer import recorded_options

_FRAMEWORKS_OWN = {"loss_scale": "scales the loss", "scheduler": "steps the scheduler"}


def checked_options(given: dict[str, Any]) -> dict[str, Any]:
    for name in given:
        if name in _FRAMEWORKS_OWN:
            raise TypeError(
                f"GuardCallback takes no {name}, since the framework {_FRAMEWORKS_OWN[name]}. Set it there."
            )
        if name not in GuardOptions._fields:
            known = ", ".join(field for field in GuardOptions._fields if field not in _FRAMEWORKS_OWN)
            raise TypeError(f"GuardCallback has no option {name!r}. It takes {known}.")
    GuardOptions(**given).check()
    check_function(given.get("rollback"))
    return given


def cannot_guard(what: str, remedy: str) -> ValueError:
    return ValueError(f"GuardCallback cannot guard {what}. {remedy}")


class StandIn:
    """Takes the place of one object's `step` for one step. Frameworks have no hook that can hold an update back."""

    def __init__(self, owner: Any, step: Callable[..., Any]) -> None:
        self._owner = owner
        self._hidden = vars(owner).get("step")
        self._step = owner.step = functools.update_wrapper(functools.partial(step), owner.step)

    def remove(self) -> None:
        if vars(self._owner).get("step") is self._step:
            del self._owner.step
            if self._hidden is not None:
                self._owner.step = self._hidden


class FrameworkGuard:
    """One training run's guard. `scaler` is the framework's GradScaler, if it has one."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        scaler: Any,
        replicas: int,
        clip_limit: float | None,
        options: dict[str, Any],
    ) -> None:
        if any(map(is_dtensor, model.parameters())):
            raise cannot_guard("a sharded model", "Use DDP, or surestep.Guard in a loop of your own.")
        ranks = Ranks.among(range(replicas), device_of([model])) if replicas > 1 else ALONE
        limit = clip_limit if clip_limit is not None and clip_limit > 0 else None
        chosen = GuardOptions(**{"max_grad_norm": limit, **options})
        layout = RankLayout(ranks, copies=Copies(ranks, frozenset(map(id, reduced_by_ddp(model)))))
        self.engine = build_engine([model], optimizer, Strategy(layout), chosen)
        self._training = self.engine.training
        if self._training.by_closure:
            raise cannot_guard(
                f"{type(optimizer).__name__}, which evaluates the loss itself", "Use surestep.TrainStep."
            )
        self._checks = self.engine.require_plugin(Checks)
        self._ema = self.engine.plugin(EMA)  # Its tensors are stored apart from the other plug-ins' plain values.
        self._recorded_options = recorded_options(self._training, chosen.max_grad_norm, chosen.ema)
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._loss: Tensor | None = None
        self._scale = 1.0
        self.report: StepReport | None = None
        self.optimizer = optimizer
        self._hooks = contextlib.ExitStack()

    @property
    def is_open(self) -> bool:
        return self._training.step.is_open

    def begin(self) -> None:
        self.engine.require_whole_state()
        if not self._training.step.is_open:
            self.engine.begin(all_modules(self._training.modules))
            self._loss = self.report = None

    def discard(self) -> None:
        self.engine.abort()

    def add_scaled_loss(self, loss: Tensor) -> None:
        device = self._training.device()
        if self._checks.is_inspecting:
            self._checks.inspect_loss(LossResult({"": LossTerm(loss, None, False)}), "training_step")
        share = reference.moved(whole(loss).detach().reshape(()), device, kernels.wide_dtype(device))
        self._loss = share.clone() if self._loss is None else self._loss + share

    def before_scaler_moves(self) -> None:
        self._scale = 1.0 if self._scaler is None else self._scaler.get_scale()

    def has_a_gradient(self) -> bool:
        """Whether any is other than zero. The NaN of a mean over nothing is none."""
        grads = (param.grad for param in self._training.parameters() if param.grad is not None)
        return any((layout.comparable_values(grad).abs() > 0).any() for grad in grads)

    def step(self, *, counts_nothing: bool = False) -> StepReport:
        """Judge the unscaled gradients, then update or skip. A step that counts nothing on any rank is skipped."""
        engine = self.engine
        training = self._training
        assert training.step.start is not None
        trained, others = training.all_parameters()
        has_gradients = any(param.grad is not None for param in trained)
        # A pass without any may be there for the buffers, as SWA's last one is.
        if not (has_gradients or training.step.start.forward.is_spoiled()):
            engine.take_snapshot(all_modules(training.modules))
        value = as_tensor(math.nan if self._loss is None else self._loss / self._scale, training.device())
        loss = BatchLoss(value, float(has_gradients and not counts_nothing), is_known=self._loss is not None)
        try:  # The step ends in `after_scaler_moved`, since a stop must find the framework's scaler in order.
            self.report = engine.conclude(engine.judge(Produced(loss, trained, others, scaled_by=self._scale)))
        finally:
            engine.abort()
            if engine.updater.torn_by is not None:
                self._hold_back_weights()
        if self.report.skipped:
            clear_gradients(trained)
        return self.report

    def _hold_back_weights(self) -> None:
        """The frameworks have ways to save that no callback hears of. All of them take the model's state dict."""
        (model,) = self._training.modules
        updater = self.engine.updater
        self._hooks.enter_context(model.register_state_dict_pre_hook(lambda *_: updater.refuse_torn_state()))
        self._hooks.enter_context(model.register_load_state_dict_post_hook(lambda *_: updater.mend()))

    def close(self) -> None:
        """Make way for another run's guard."""
        self.engine.abort()
        self.engine.updater.refuse_torn_state()
        self._hooks.close()

    def after_scaler_moved(self) -> str | None:
        """Return a line on a skip, or raise the stop if it is due."""
        report = self.report
        assert report is not None
        if self._scaler is not None and report.overflow:
            # GradScaler sees neither buffers nor the loss, and would sink to zero.
            self._scaler.update(max(self._scale * self._scaler.get_backoff_factor(), min(self._scale, 1.0)))
        self.engine.check()
        return report.cause and f"surestep skipped step {self._training.steps}: {CAUSES[report.cause]}."

    def start(self, script: Script) -> None:
        script.start(self.engine, self._recorded_options)

    def averages(self) -> dict[str, Any]:
        """Return the average's entries for a checkpoint, if there is one."""
        return {} if self._ema is None else self._ema.state_dict()

    def load_averages(self, saved: dict[str, Any]) -> None:
        if self._ema is not None:
            self._ema.prepare_load({"version": formats.CALLBACK.version, **saved})()

    def figures(self) -> dict[str, float]:
        latest = {} if self.report is None else self.report.as_dict()
        norms = {name: value for name, value in latest.items() if "norm" in name and math.isfinite(value)}
        return {
            f"surestep/{name}": float(value) for name, value in {"skips": self._training.counter.skips, **norms}.items()
        }

    def without_open_step(self, *, only_if_spoiled: bool = False) -> contextlib.AbstractContextManager[None]:
        """Show the model without what the batches of an open step have written to it."""
        start = self._training.step.start
        if only_if_spoiled and not (start is not None and start.forward.is_spoiled()):
            return contextlib.nullcontext()
        return self._training.without_open_step()

    def written_by_forward(self) -> set[int]:
        """Return the ids of the tensors that `without_open_step` puts back."""
        return set() if (start := self._training.step.start) is None else start.forward.ids()

    def _small_plugins(self) -> list[Plugin]:
        return [plugin for plugin in self.engine.plugins if plugin is not self._ema]

    def state_dict(self) -> dict[str, Any]:
        """Plain values, since Trainer stores them as JSON."""
        self.engine.updater.refuse_torn_state()
        state = {"version": formats.CALLBACK.version, "counters": self._training.counter.state_dict(), "spikes": {}}
        for plugin in self._small_plugins():
            state |= map_tensors(Tensor.item, plugin.state_dict())
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = formats.upgraded(formats.CALLBACK, state)
        loads = [plugin.prepare_load(state) for plugin in self._small_plugins()]
        self._training.counter.load_state_dict(state["counters"])
        for load in loads:
            load()


class BaseCallback(FixedOptions):
    """The methods that both callbacks offer the user."""

    def record(self, /, **values: float | Tensor) -> None:
        """Put your own figures into the guard's log at the latest step.

        Args:
            **values: One real number for each name, such as `val_loss=0.3`.
        """
        controls.record(self._running("record"), values)

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """Put the `ema` average in place of the weights, for a `with` block."""
        return controls.averaged(self._running("averaged"))

    def _running(self, method: str) -> Engine:
        if (guard := getattr(self, "_guard", None)) is None:
            raise RuntimeError(f"{method} needs a run. Call it once training has begun.")
        return guard.engine
