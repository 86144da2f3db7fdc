"""The guard for a loop that the user writes."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

import surestep.kernels as kernels
from surestep._torch.modules import all_modules, own_parameters
from surestep._torch.tensors import versions
from surestep.distributed.ranks import RankLayout
from surestep.distributed.replicas import Replicas
from surestep.guard.core import GuardCore, clear_gradients
from surestep.guard.explanation import Explanation
from surestep.guard.guarded import Guarded
from surestep.guard.log import LogTarget
from surestep.guard.measurement import Verdict
from surestep.guard.options import GuardOptions
from surestep.guard.report import StepReport
from surestep.guard.scales import LossScale
from surestep.guard.tripwire import Tripwire
from surestep.kernels import reference
from surestep.loss.reading import read_loss
from surestep.loss.weighting import BatchLoss, as_tensor, backward_part
from surestep.runtime.arguments import one_or_many
from surestep.runtime.eager import eager
from surestep.runtime.interrupts import uninterrupted
from surestep.runtime.text import warn


class Guard(Guarded):
    """Verdict, clipping and update for your own loop. A step that is not finite is skipped and leaves no trace.

    Args:
        model: A module or a list of modules: plain, compiled, or wrapped by DDP, FSDP2 or Accelerate.
        optimizer: An optimizer that needs no closure, or a list of them.
        loss_scale: A scale object, a number or a tensor. Under float16 autocast, pass `DynamicScale()`.

    The other options are `TrainStep`'s.

    Example:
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
        max_grad_norm: float | None = 1.0,
        loss_scale: LossScale | float | Tensor | None = None,
        scheduler: Any = None,
        spike_threshold: float | str | None = None,
        max_skips: int | None = 10,
        local_norm: bool | str = False,
        log: LogTarget | None = None,
    ) -> None:
        roots = list(dict.fromkeys(one_or_many(model))) if isinstance(model, nn.Module | list | tuple) else []
        if not roots or not all(isinstance(root, nn.Module) for root in roots):
            raise TypeError(f"model must be a torch.nn.Module, or a list of them, not {model!r}.")
        self._replicas = Replicas(roots)
        options = GuardOptions(max_grad_norm, loss_scale, scheduler, spike_threshold, max_skips, local_norm, log)
        prefixes = [f"{index}." for index in range(len(roots))] if len(roots) > 1 else None  # As in a ModuleList.
        self._core = core = GuardCore(
            roots, optimizer, RankLayout(self._replicas.ranks), self._replicas.shards, options, prefixes
        )
        if core.by_closure:
            raise TypeError(
                f"{type(core.optimizers[0]).__name__} evaluates the loss itself, which a Guard cannot. Use TrainStep."
            )
        self._replicas.equalise_(core.parameters())
        self._replicas.expect_forward()
        core.follow_other_guards()
        self._tripwire = Tripwire(self._on_forward)
        self._modules = all_modules(roots)
        self._misses_forwards = self._roots_suffice = False
        self._wait_for_forward()
        core.note_buffers(self._modules)  # The first step shows whether the tripwire works.

    def _wait_for_forward(self) -> None:
        self._loss: Tensor | None = None
        self._scaled_versions: list[int] = []
        # Hooks on all modules cost a deep, narrow model 1%. Without buffers, a missed beginning loses nothing.
        self._tripwire.set(self._core.modules if self._roots_suffice else self._modules)
        if self._misses_forwards:  # Then a step goes back to where the last one ended.
            self._core.note_buffers(self._modules)

    def _on_forward(self, module: nn.Module) -> None:
        if not self._core.turns.is_mine():
            self._core.turns.take(True, self._open, self._tripwire.is_reliable)
            self._roots_suffice &= module in self._core.modules

    def _open(self, before_forward: bool) -> None:
        core = self._core
        self._tripwire.clear()
        self._modules = all_modules(core.modules)
        core.bystanders.drop()
        self._misses_forwards |= not before_forward
        if before_forward or core.buffers is None:
            is_empty = core.begin(self._modules).is_empty()
            self._roots_suffice = before_forward and is_empty
            if not (before_forward or is_empty):
                warn(
                    "The guard did not see this step's forward begin, so it could not undo what that did to the "
                    "buffers. Call guard.begin() before the forward."
                )
        core.is_open = True

    def begin(self) -> None:
        """Clear the gradients and note the buffers. Otherwise a step begins when a module first runs with gradients."""
        self._core.turns.take(True, self._begin)

    def _begin(self) -> None:
        self._core.fsdp.reshard()
        self._open(before_forward=True)
        self._loss, self._scaled_versions = None, []
        clear_gradients(own_parameters(self._modules) + self._core.parameters())

    def discard(self) -> None:
        """Give up the step without a trace, as after a caught out-of-memory error."""
        self._core.turns.take(True, self._discard)

    @uninterrupted
    def _discard(self) -> None:
        if not self._core.is_open and self._core.buffers is None:
            self._core.note_buffers(self._modules)
        self._core.is_open = True
        self._replicas.recover()
        self._core.discard()
        self._wait_for_forward()

    @eager
    def backward(self, loss: Tensor, *, retain_graph: bool = False) -> None:
        """Like `loss.backward()`, under the loss scale. Several calls add up. An exception discards the step."""
        if not isinstance(loss, Tensor):
            raise TypeError(f"The loss must be a scalar tensor, not this {type(loss).__name__}. Pass the loss itself.")
        self._core.turns.take(True, self._backward, loss, retain_graph)

    def _backward(self, value: Tensor, retain_graph: bool) -> None:
        core, device = self._core, self._core.device()
        core.updater.refuse_torn_state()
        loss, scale = read_loss(value, device), core.loss_scale(device)
        if not core.is_open:
            self._open(before_forward=False)
        try:
            if scale is not None:
                self._watch_scaled_gradients()
            backward_part(loss, 1.0, 1.0, scale, retain_graph)
            if scale is not None:
                self._scaled_versions = self._gradient_versions()
            share = reference.moved(loss.value.detach(), device, kernels.wide_dtype(device))
            self._loss = share.clone() if self._loss is None else self._loss + share
        except BaseException:
            self._discard()  # Some gradients have this loss's share and others not.
            raise

    def _gradient_versions(self) -> list[int]:
        return versions([grad for param in self._core.parameters() if (grad := param.grad) is not None])

    def _watch_scaled_gradients(self) -> None:
        if self._gradient_versions() != self._scaled_versions:
            warn(
                "The gradients were changed outside guard.backward, while they are multiplied by the loss scale. Send "
                "every loss through guard.backward, and leave clipping and zero_grad to the guard."
            )

    @eager
    def step(self) -> StepReport:
        """Judge the gradients, clip, update or skip, step the schedulers, and clear the gradients."""
        return self._core.turns.take(True, self._step)

    def _step(self) -> StepReport:
        core, device = self._core, self._core.device()
        core.updater.refuse_torn_state()
        self._require_backward()
        if not core.is_open:
            self._open(before_forward=False)
        assert core.buffers is not None
        try:
            core.fsdp.reshard()
            (trained, others), scale = core.all_parameters(self._modules), core.loss_scale(device)
            if scale is not None:
                self._watch_scaled_gradients()
            self._replicas.finish_own_loop(trained + others)
            core.settle()  # The device has this step's work queued, so the host may wait for the one before.
            core.stop_if_due(self._explain)
            loss = BatchLoss(
                as_tensor(math.nan if self._loss is None else self._loss, device), 1.0, is_known=self._loss is not None
            )
            verdict = core.judge(core.measure(loss, trained, scale, core.buffers))
            self._conclude(verdict, trained, others)
        except BaseException:
            if core.is_open or self._loss is not None:
                self._discard()
            raise
        core.stop_if_due(self._explain)
        return verdict.report

    @uninterrupted
    def _conclude(self, verdict: Verdict, trained: list[Tensor], others: list[Tensor]) -> None:
        try:
            self._core.conclude(verdict, others)
        finally:
            if not self._core.is_open:
                clear_gradients(trained)
                self._wait_for_forward()

    def _require_backward(self) -> None:
        if self._loss is not None:
            return
        if self._core.scale is not None:
            raise RuntimeError(
                "This guard has a loss scale, but no loss went through it, so nothing was updated. Call "
                "guard.backward(loss) in place of loss.backward()."
            )
        if all(param.grad is None for param in self._core.parameters()) and not self._replicas.fsdp:
            raise RuntimeError("There is no gradient to step with. Call guard.backward(loss) before guard.step().")

    def _explain(self) -> Explanation:
        return self._core.what_was_non_finite()

    def _collect(self) -> dict[str, Any]:
        core = self._core
        if core.is_open and core.buffers is not None and (self._loss is not None or core.buffers.has_changed()):
            raise RuntimeError(
                "Nothing was saved, because a step is half done: the model has run with gradients since the last "
                "guard.step(). Save after guard.step() or guard.discard(), and validate in eval() mode."
            )
        return super()._collect()

    @uninterrupted
    def _restore(self, loaded: dict[str, Any]) -> None:
        super()._restore(loaded)
        clear_gradients(own_parameters(self._modules) + self._core.parameters())
        self._wait_for_forward()
        self._core.note_buffers(self._modules)
