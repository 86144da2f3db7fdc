"""What the callbacks share. The framework runs forward and backward, and owns the schedule."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

import surestep.kernels as kernels
from surestep._torch.ddp import reduced_by_ddp
from surestep._torch.modules import all_modules
from surestep._torch.tensors import is_dtensor
from surestep.distributed.dtensors import device_of, whole
from surestep.distributed.fsdp import FsdpModules
from surestep.distributed.ranks import ALONE, Copies, RankLayout, Ranks
from surestep.engine.engine import Engine, clear_gradients
from surestep.engine.explanation import CAUSES
from surestep.engine.options import GuardOptions
from surestep.engine.report import StepReport, with_changes
from surestep.integrations.script import Script
from surestep.kernels import layout, reference
from surestep.loss.reading import LossResult, PartLoss
from surestep.loss.weighting import BatchLoss
from surestep.loss.weights import as_tensor
from surestep.plugins.ema import NOT_SAVED
from surestep.plugins.rollback.fixed_batch import ask_function, check_function
from surestep.runtime.text import warn
from surestep.snapshot.module_state import ModuleState

_FORMAT_VERSION = 1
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
        self._core = Engine([model], optimizer, layout, FsdpModules(()), chosen)
        if self._core.by_closure:
            raise cannot_guard(
                f"{type(optimizer).__name__}, which evaluates the loss itself", "Use surestep.TrainStep."
            )
        self._core.rollback = ask_function(self._core, chosen.rollback)
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._loss: Tensor | None = None
        self._scale = 1.0
        self.report: StepReport | None = None
        self.optimizer = optimizer
        self._hooks = contextlib.ExitStack()

    @property
    def is_open(self) -> bool:
        return self._core.step.is_open

    def begin(self) -> None:
        self._core.require_whole_state()
        if not self._core.step.is_open:
            self._core.begin(all_modules(self._core.modules))
            self._loss = self.report = None

    def discard(self) -> None:
        self._core.discard()

    def add_scaled_loss(self, loss: Tensor) -> None:
        device = self._core.device()
        if self._core.checks.is_looking:
            self._core.checks.look_at_loss(LossResult({"": PartLoss(loss, None, False)}), "training_step")
        share = reference.moved(whole(loss).detach().reshape(()), device, kernels.wide_dtype(device))
        self._loss = share.clone() if self._loss is None else self._loss + share

    def before_scaler_moves(self) -> None:
        self._scale = 1.0 if self._scaler is None else self._scaler.get_scale()

    def has_a_gradient(self) -> bool:
        """Whether any is other than zero. The NaN of a mean over nothing is none."""
        grads = (param.grad for param in self._core.parameters() if param.grad is not None)
        return any((layout.comparable_values(grad).abs() > 0).any() for grad in grads)

    def step(self, *, counts_nothing: bool = False) -> StepReport:
        """Judge the unscaled gradients, then update or skip. A step that counts nothing on any rank is skipped."""
        core = self._core
        device = self._core.device()
        assert core.step.buffers is not None
        trained, others = core.all_parameters(all_modules(core.modules))
        count = float(any(param.grad is not None for param in trained))
        if not (
            count or core.step.buffers.is_spoiled()
        ):  # Such a pass may be there for the buffers, as SWA's last one is.
            core.step.note_buffers(all_modules(core.modules))
        loss = as_tensor(math.nan if self._loss is None else self._loss / self._scale, device)
        count *= not counts_nothing
        verdict = core.decide(
            core.measure(BatchLoss(loss, count, is_known=self._loss is not None), trained, None, core.step.buffers)
        )
        self.report = report = with_changes(verdict.report, loss_scale=self._scale, scale_can_fall=self._scale > 1)
        try:
            core.conclude(verdict._replace(report=report), others, wait=True)
        finally:
            core.discard()
            if core.updater.torn_by is not None:
                self._hold_back_weights()
        if report.skipped:
            clear_gradients(trained)
        return report

    def _hold_back_weights(self) -> None:
        """The frameworks have ways to save that no callback hears of. All of them take the model's state dict."""
        (model,) = self._core.modules
        updater = self._core.updater
        hooks = self._hooks

        def on_load(*_: Any) -> None:
            updater.torn_by = None

        hooks.enter_context(model.register_state_dict_pre_hook(lambda *_: updater.refuse_torn_state()))
        hooks.enter_context(model.register_load_state_dict_post_hook(on_load))

    def close(self) -> None:
        """Make way for another run's guard."""
        self._core.discard()
        self._core.updater.refuse_torn_state()
        self._hooks.close()

    def after_scaler_moved(self) -> str | None:
        """Return a line on a skip, or raise the stop if it is due."""
        core = self._core
        report = self.report
        assert report is not None
        if self._scaler is not None and report.overflow:
            # GradScaler sees neither buffers nor the loss, and would sink to zero.
            self._scaler.update(max(self._scale * self._scaler.get_backoff_factor(), min(self._scale, 1.0)))
        core.check(core.what_was_non_finite)
        return None if (cause := report.cause) is None else f"surestep skipped step {core.steps}: {CAUSES[cause]}."

    def start(self, script: Script) -> None:
        script.start(self._core)

    def record(self, values: dict[str, Any]) -> None:
        self._core.record(values)

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        return self._core.averaged()

    def averages(self) -> dict[str, Any]:
        """Return the average's entries for a checkpoint, if there is one."""
        return {} if self._core.average is None else self._core.average.state_dict(self._core.names)

    def load_averages(self, saved: dict[str, Any]) -> None:
        if (average := self._core.average) is not None:
            average.take(average.matched(saved, self._core.names))
            if "average" not in saved:
                warn(NOT_SAVED)

    def figures(self) -> dict[str, float]:
        latest = {} if self.report is None else self.report.as_dict()
        norms = {name: value for name, value in latest.items() if "norm" in name and math.isfinite(value)}
        return {
            f"surestep/{name}": float(value) for name, value in {"skips": self._core.counter.skips, **norms}.items()
        }

    @contextlib.contextmanager
    def judged_buffers(self, *, only_if_spoiled: bool = False) -> Iterator[None]:
        """Show the buffers without what the batches of an open step have done to them."""
        noted = self._core.step.buffers
        if noted is None or (only_if_spoiled and not noted.is_spoiled()):
            yield
            return
        advanced = ModuleState(all_modules(self._core.modules))
        try:
            noted.restore()
            yield
        finally:
            advanced.restore()

    def state_dict(self) -> dict[str, Any]:
        """Plain values, since Trainer stores them as JSON."""
        core = self._core
        core.updater.refuse_torn_state()
        spikes = (
            {} if core.judge.spikes is None else {key: value.item() for key, value in core.judge.spikes.state.items()}
        )
        trend = {} if core.rollback is None else {"rollback": core.rollback.state_dict()}
        return {"version": _FORMAT_VERSION, "counters": core.counter.state_dict(), "spikes": spikes, **trend}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["version"] > _FORMAT_VERSION:
            raise ValueError(f"GuardCallback's saved state has the newer version {state['version']}. Upgrade surestep.")
        core = self._core
        core.counter.load_state_dict(state["counters"])
        if core.rollback is not None:
            core.rollback.start_afresh(state.get("rollback"))
        if core.judge.spikes is not None:
            core.judge.spikes.state = {key: as_tensor(value, core.device()) for key, value in state["spikes"].items()}
