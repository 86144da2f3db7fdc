"""The guard for a loop that the user writes."""

import functools
import math
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

from torch import Tensor, nn
from torch.optim import Optimizer

from surestep._torch.modules import own_parameters
from surestep._torch.tensors import versions
from surestep.distributed.strategies.choice import strategy_for
from surestep.engine.plugin import Produced
from surestep.engine.report import StepReport
from surestep.engine.scales import LossScale
from surestep.engine.state import clear_gradients
from surestep.guard.assembly import build_engine
from surestep.guard.backwards import Backwards
from surestep.guard.base import Guarded
from surestep.guard.beginning import Beginning
from surestep.guard.fixed_options import FixedOptions
from surestep.guard.frameworks import framework_of, running_lightning, without_lightning
from surestep.guard.options import GuardOptions
from surestep.guard.shared_scale import SharedScale
from surestep.loss.metrics import TermCounts
from surestep.loss.reading import LossTerm, read_result
from surestep.loss.stated import Loss
from surestep.loss.weighting import BatchLoss
from surestep.loss.weights import as_tensor
from surestep.plugins.checks.runner import Checks
from surestep.plugins.step_logger import LogTarget
from surestep.plugins.unseen_writes import UnseenWrites
from surestep.runtime.arguments import one_or_many
from surestep.runtime.eager import eager
from surestep.runtime.interrupts import uninterrupted
from surestep.runtime.text import place_of, warn

_CHANGED = (
    "The gradients were changed outside guard.backward, while they are multiplied by the loss scale. Send every loss "
    "through guard.backward, and leave clipping to the guard."
)


def _with_its_context(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__


class Guard(Guarded, FixedOptions):
    """Checks, clips and applies the gradients of your own loop. A step that is not finite is skipped without a trace.

    Args:
        model: A module or a list of modules: plain, compiled, or wrapped by DDP, FSDP2, Accelerate or Fabric. The
            list may be empty, for an optimizer over bare tensors.
        optimizer: An optimizer that needs no closure, or a list of them.
        loss_scale: A scale object, a number or a tensor. Under float16 autocast, pass `DynamicScale()`. Under
            Accelerate, Fabric and Lightning, the default is to share their GradScaler's.
        max_grad_norm: The global gradient norm to clip to. None does not clip.
        scheduler: A learning-rate scheduler or a list of them, stepped after every applied update.
        spike_threshold: Also skip a step whose gradient norm reaches this number or, with "auto", five times its
            recent level.
        max_skips: More skips in a row raise a `DivergenceError`; None never does.
        local_norm: Report the gradient norm of each trainable tensor, or with "group" of each parameter group.
        log: A JSON Lines file to append a row per step to.
        checks: "warn" of mistakes that stay finite, "raise" the warning, or None; or a dict of those by check.
        ema: The decay of a moving average of the weights and buffers, such as 0.999. `averaged()` swaps it in.
        rollback: A function that gives the loss on a fixed batch. With it, damaged weights go back to a snapshot.

    Example:
        >>> import torch
        >>> model = nn.Linear(2, 1)
        >>> guard = Guard(model, torch.optim.AdamW(model.parameters()))
        >>> for x in torch.ones(4, 2), torch.full((4, 2), torch.nan):
        ...     guard.backward(model(x).square().mean())
        ...     print(guard.step().cause)
        None
        loss
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        max_grad_norm: float | None = None,
        loss_scale: LossScale | float | Tensor | None = None,
        scheduler: Any = None,
        spike_threshold: float | str | None = None,
        max_skips: int | None = 10,
        local_norm: bool | str = False,
        log: LogTarget | None = None,
        checks: str | Mapping[str, str | None] | None = "warn",
        ema: float | None = None,
        rollback: Callable[[], Any] | Literal[False] | None = False,
    ) -> None:
        if not all(isinstance(root, nn.Module) for root in (model if isinstance(model, list | tuple) else [model])):
            raise TypeError(f"model must be a torch.nn.Module, or a list of them, not {model!r}.")
        roots = list(dict.fromkeys(one_or_many(model)))
        self._framework = framework_of(roots, one_or_many(optimizer))
        optimizer = list(map(without_lightning, one_or_many(optimizer)))
        self._shared: SharedScale | None = None
        if loss_scale is None and self._framework.scaler is not None:
            self._shared = SharedScale(self._framework.scaler)
            loss_scale = self._shared.scale
        options = GuardOptions(
            max_grad_norm, loss_scale, scheduler, spike_threshold, max_skips, local_norm, log, checks, ema, rollback
        )
        self._strategy = strategy = strategy_for(roots)
        prefixes = [f"{index}." for index in range(len(roots))] if len(roots) > 1 else None  # As in a ModuleList.
        engine = build_engine(
            roots, optimizer, strategy, options, prefixes=prefixes, own_plugins=[UnseenWrites], on_close=self._on_close
        )
        self._attach(engine, options)
        training = engine.training
        if training.by_closure:
            name = type(training.optimizers[0]).__name__
            raise TypeError(f"{name} evaluates the loss itself, which a Guard cannot. Use TrainStep.")
        strategy.equalise_(training.parameters())
        strategy.serve_own_loop(training.parameters())
        training.step.listen()
        self._checks = engine.require_plugin(Checks)
        self._term_counts = TermCounts(strategy)
        self._may_miss_a_scaler = self._framework.scaler is None
        self._beginning = Beginning(engine)
        self._ended_by: int | None = None  # The id of the error with which the guard itself ended the latest step.
        self._forget_backwards()

    def _forget_backwards(self) -> None:
        self._backwards: Backwards | None = None
        self._scaled_versions: list[int] = []
        self._has_synced: bool | None = None

    def _clear_gradients(self) -> None:
        clear_gradients(own_parameters(self._beginning.modules) + self._training.parameters())

    def _on_close(self) -> None:
        clear_gradients(self._training.parameters())
        self._forget_backwards()
        if self._shared is not None:
            self._shared.hand_back(self._training.device())
        self._beginning.wait()

    def begin(self) -> None:
        """Clear the gradients and take the snapshot that a skip goes back to.

        Without this call, a step begins when one of the modules first runs with gradients.
        """
        self._engine.lock.run(True, self._begin)

    def _begin(self) -> None:
        self._strategy.shards.reshard()
        self._beginning.open(before_forward=True)
        self._forget_backwards()
        self._clear_gradients()

    def discard(self) -> None:
        """Give up the step without a trace, as after a caught out-of-memory error.

        On several ranks, those that did not give it up skip it too, and their `step` raises.
        """
        self._engine.lock.run(True, self._give_up, sys.exc_info()[1])

    def _give_up(self, error: BaseException | None) -> None:
        ended_by = self._ended_by
        self._ended_by = None
        if self._training.step.is_open:
            concerns_all = self._beginning.is_training or error is not None
        else:
            concerns_all = error is not None and ended_by not in set(map(id, _with_its_context(error)))
        self._fail((error or RuntimeError("The step was given up by guard.discard().")) if concerns_all else None)

    def _fail(self, error: BaseException | None) -> None:
        """Abort the step, and on several ranks take the error to the others."""
        try:
            if isinstance(error, Exception) and self._training.ranks.size > 1:
                self._finish_without_a_loss(error)
        finally:
            self._abort()

    def _finish_without_a_loss(self, error: Exception) -> None:
        if not self._training.step.is_open:
            self._beginning.open(before_forward=True)
        self._backwards = None
        trained, others = self._training.all_parameters(self._beginning.modules)
        loss = self._engine.loss_after(error, trained + others)
        try:
            self._engine.finish(Produced(loss, trained, others))
        except Exception as raised:  # The user knows of this rank's own error already.
            if self._strategy.failures.has_given_up or error not in (raised, raised.__cause__):
                raise

    @uninterrupted
    def _abort(self) -> None:
        """Also where no forward was seen, the gradients go, and the modules are as the last step left them."""
        if self._training.step.start is None:
            self._engine.take_snapshot(self._beginning.modules)
        self._training.step.open()
        self._strategy.recover()
        self._engine.abort()

    @eager
    def backward(self, loss: Tensor | Loss | Mapping[str, Any], *, retain_graph: bool = False) -> None:
        """Like `loss.backward()`, under the loss scale. An exception discards the step.

        Args:
            loss: Bare tensors add up over a step's calls. A `Loss` is weighted by its count over the calls and the
                ranks, and a dict may hold terms or metrics.
            retain_graph: Keep the graph for a further backward, as in torch.
        """
        self._engine.lock.run(True, self._backward, loss, retain_graph)

    def _backward(self, loss: Any, retain_graph: bool) -> None:
        training = self._training
        device = training.device()
        self._engine.require_whole_state()
        try:
            if not isinstance(loss, Tensor | Loss | Mapping):
                raise TypeError(f"The loss must be a scalar tensor, a Loss or a dict, not this {type(loss).__name__}.")
            result = read_result(loss, device, training.findings)
            if self._shared is not None:
                self._shared.take(device)
            scale = training.loss_scale(device)
        except Exception as error:
            if training.ranks.size > 1:
                self._end_with(error)
            raise
        if isinstance(loss, Mapping) and isinstance(loss.get("loss"), Tensor):  # It adds up, like any bare tensor.
            result = result._replace(terms={"": LossTerm(result.terms[""].value, None, False)})
        self._beginning.confirm()
        try:
            if self._checks.is_inspecting:
                self._checks.inspect_loss(result, None)
            if scale is not None and self._gradient_versions() != self._scaled_versions:
                warn(_CHANGED)
            if self._backwards is None:
                self._tell_of_foreign_gradients()
                self._backwards = Backwards(training, self._term_counts)
                training.step.claim_gradients()
            self._has_synced = self._strategy.last_forward_syncs()
            result = self._framework.weighted(result)
            self._framework.backward(functools.partial(self._backwards.add, result, scale, retain_graph))
            if scale is not None:
                self._scaled_versions = self._gradient_versions()
        except BaseException as error:
            self._end_with(error)  # Some gradients have this loss's share and others not.
            raise

    def _tell_of_foreign_gradients(self) -> None:
        if self._training.step.saw_another_step and any(p.grad is not None for p in self._training.parameters()):
            self._training.findings.add(
                "foreign_gradient",
                f"Another guard's backward left gradients in this guard's parameters, and the step at {place_of()} "
                "adds to them. Give both guards both modules, as in Guard([generator, critic], optimizer), or call "
                "guard.begin() before this step's forward.",
            )

    def _end_with(self, error: BaseException) -> None:
        self._ended_by = id(error)
        self._fail(error)

    def _gradient_versions(self) -> list[int]:
        return versions([grad for param in self._training.parameters() if (grad := param.grad) is not None])

    @eager
    def step(self) -> StepReport:
        """Check the gradients, clip, update or skip, step the schedulers, and clear the gradients."""
        return self._engine.lock.run(True, self._step)

    def _step(self) -> StepReport:
        self._engine.require_whole_state()
        self._require_readiness()
        self._beginning.confirm()
        try:
            report = self._engine.finish(self._produced())
        except BaseException as error:
            self._ended_by = id(error)
            if self._training.step.is_open or self._backwards is not None:
                self._abort()
            raise
        self._framework.after_step(self._training.optimizers)
        return report

    def _produced(self) -> Produced:
        training = self._training
        strategy = self._strategy
        strategy.shards.reshard()
        trained, others = training.all_parameters(self._beginning.modules)
        is_watched = training.scale is not None and self._backwards is not None
        is_changed = is_watched and self._gradient_versions() != self._scaled_versions
        strategy.end_own_pass(trained + others, self._has_synced)
        strategy.trace.end()
        self._framework.before_step(training.optimizers, self._shared)
        was_unscaled = self._shared is not None and self._shared.scale_again_(training.optimizers, training.device())
        if is_changed and not was_unscaled:
            warn(_CHANGED)
        if self._backwards is None:
            return Produced(BatchLoss(as_tensor(math.nan, training.device()), 1.0, is_known=False), trained, others)
        loss = self._backwards.total()
        # A loss that gathers all ranks' rows, as a contrastive one does, is the same everywhere.
        shows_rows = strategy.data_ranks > 1 and not strategy.trace.has_untraced_collectives
        return Produced(loss, trained, others, rows=(lambda: [loss.loss]) if shows_rows else None)

    def _require_readiness(self) -> None:
        self._framework.require_readiness()
        for optimizer in self._training.optimizers:
            if hasattr(optimizer, "train") and not _is_in_training_mode(optimizer):
                raise RuntimeError(
                    f"{type(optimizer).__name__} is in evaluation mode. Call optimizer.train() before the forward."
                )
        if self._backwards is not None:
            return
        if self._may_miss_a_scaler:
            if (lightning := running_lightning(self._training.optimizers)) and lightning.scaler is not None:
                raise RuntimeError(
                    "This guard was built before Lightning's Trainer ran, so it does not know the loss scale. Nothing "
                    "was updated. Build it in on_train_start."
                )
            self._may_miss_a_scaler = False
        if self._training.scale is not None and self._shared is None:
            raise RuntimeError(
                "This guard has a loss scale, but no loss went through it, so nothing was updated. Call "
                "guard.backward(loss) in place of loss.backward()."
            )
        if all(param.grad is None for param in self._training.parameters()) and not self._strategy.gathers_shards:
            raise RuntimeError("There is no gradient to step with. Call guard.backward(loss) before guard.step().")

    def _is_half_done(self) -> bool:
        step = self._training.step
        if not step.is_open or step.start is None:
            return False
        is_elsewhere = self._beginning.thread != threading.get_ident()
        return self._backwards is not None or is_elsewhere or step.start.forward.have_buffers_changed()

    def _collect(self) -> dict[str, Any]:
        if self._is_half_done():
            raise RuntimeError(
                "Nothing was saved, because a step is half done: the model has run with gradients since the last "
                "guard.step(). Save after guard.step() or guard.discard(), and validate in eval() mode. If it ran in "
                "another guard's step, as a GAN's critic does, give both guards both modules."
            )
        return super()._collect()

    @uninterrupted
    def _restore(self, loaded: dict[str, Any], only_weights: bool = False) -> None:
        if self._shared is not None:  # The checkpoint may have no scale.
            self._shared.take(self._training.device())
        super()._restore(loaded, only_weights)
        if self._shared is not None:
            self._shared.hand_back(self._training.device())
        self._clear_gradients()
        self._forget_backwards()
        self._beginning.wait(take_snapshot=True)


def _is_in_training_mode(optimizer: Optimizer) -> bool:
    """For a schedule-free optimizer, which keeps other weights in place for evaluation."""
    return bool(getattr(optimizer, "train_mode", optimizer.param_groups[0].get("train_mode", True)))
