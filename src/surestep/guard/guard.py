"""The guard for a loop that the user writes."""

import contextlib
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
from surestep.distributed.replicas import Replicas
from surestep.engine.engine import Engine, clear_gradients
from surestep.engine.explanation import Explanation
from surestep.engine.options import GuardOptions
from surestep.engine.report import StepReport
from surestep.engine.scales import LossScale
from surestep.engine.statistics import Statistics, Verdict
from surestep.guard.backwards import Backwards
from surestep.guard.base import Guarded
from surestep.guard.beginning import Beginning, tell_of_unseen_writes
from surestep.guard.fixed_options import FixedOptions
from surestep.guard.log import LogTarget
from surestep.loss.reading import PartLoss, read_result
from surestep.loss.stated import Loss
from surestep.loss.weighting import BatchLoss
from surestep.loss.weights import as_tensor
from surestep.plugins.rollback.fixed_batch import ask_function
from surestep.runtime.arguments import one_or_many
from surestep.runtime.eager import eager
from surestep.runtime.interrupts import uninterrupted
from surestep.runtime.text import place_of, warn
from surestep.saving.saved_sorting import sorted_as_saved


def _with_its_context(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__


class Guard(Guarded, FixedOptions):
    """Verdict, clipping and update for your own loop. A step that is not finite is skipped and leaves no trace.

    Args:
        model: A module or a list of modules: plain, compiled, or wrapped by DDP, FSDP2 or Accelerate.
        optimizer: An optimizer that needs no closure, or a list of them.
        loss_scale: A scale object, a number or a tensor. Under float16 autocast, pass `DynamicScale()`.
        rollback: A function that gives the loss on a fixed batch. With it, damaged weights go back to a snapshot.

    The other options are `TrainStep`'s.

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
        roots = list(dict.fromkeys(one_or_many(model))) if isinstance(model, nn.Module | list | tuple) else []
        if not roots or not all(isinstance(root, nn.Module) for root in roots):
            raise TypeError(f"model must be a torch.nn.Module, or a list of them, not {model!r}.")
        self._replicas = Replicas(roots)
        options = GuardOptions(
            max_grad_norm, loss_scale, scheduler, spike_threshold, max_skips, local_norm, log, checks, ema
        )
        prefixes = [f"{index}." for index in range(len(roots))] if len(roots) > 1 else None  # As in a ModuleList.
        self._core = core = Engine(roots, optimizer, self._replicas.layout, self._replicas.shards, options, prefixes)
        if core.by_closure:
            raise TypeError(
                f"{type(core.optimizers[0]).__name__} evaluates the loss itself, which a Guard cannot. Use TrainStep."
            )
        core.rollback = ask_function(core, rollback, self._replicas.evaluating)
        self._replicas.equalise_(core.parameters())
        self._replicas.focus_on(core.parameters())
        self._replicas.expect_forward()
        core.step.listen()
        core.after_overflow = tell_of_unseen_writes
        self._accelerate = next(
            filter(None, (getattr(each, "gradient_state", None) for each in one_or_many(optimizer))), None
        )
        self._beginning = Beginning(core, functools.partial(self._replicas.set_out_in_own_loop, core.optimizers))
        self._ended_by: int | None = None  # The id of the error with which the guard itself ended the latest step.
        self._forget_backwards()

    def _wait_for_forward(self, *, note_buffers: bool = False) -> None:
        self._forget_backwards()
        self._beginning.wait(note_buffers=note_buffers)

    def _forget_backwards(self) -> None:
        self._backwards: Backwards | None = None
        self._scaled_versions: list[int] = []
        self._has_synced: bool | None = None

    def begin(self) -> None:
        """Clear the gradients and note the buffers. Otherwise a step begins when a module first runs with gradients."""
        self._core.lock.run(True, self._begin)

    def _begin(self) -> None:
        self._core.fsdp.reshard()
        self._beginning.open(before_forward=True)
        self._forget_backwards()
        clear_gradients(own_parameters(self._beginning.modules) + self._core.parameters())

    def discard(self) -> None:
        """Give up the step without a trace, as after a caught out-of-memory error.

        On several ranks, those that did not give it up skip it too, and their `step` raises.
        """
        self._core.lock.run(True, self._give_up, sys.exc_info()[1])

    def _give_up(self, error: BaseException | None) -> None:
        ended_by = self._ended_by
        self._ended_by = None
        if self._core.step.is_open:
            concerns_all = self._beginning.is_training or error is not None
        else:
            concerns_all = error is not None and ended_by not in set(map(id, _with_its_context(error)))
        if concerns_all and (error is None or isinstance(error, Exception)):
            self._fail(error or RuntimeError("The step was given up by guard.discard()."))
        else:
            self._discard()

    def _fail(self, error: Exception) -> None:
        """Discard the step, and on several ranks take the error to the others."""
        core = self._core
        replicas = self._replicas
        try:
            if core.ranks.size == 1:
                return
            if not core.step.is_open:
                self._beginning.open(before_forward=True)
            replicas.trace.keep_up(error, core.failures, replicas.sort_buckets_if_due)
            replicas.recover()
            trained, others = core.all_parameters(self._beginning.modules)
            self._backwards = None
            measured = self._measure(core.without_a_loss(trained + others), trained)
            if core.failure_in(measured) is None:  # The other hosts have yet to learn of it.
                core.conclude(core.decide(measured), others)
        finally:
            self._discard()

    @uninterrupted
    def _discard(self) -> None:
        if not self._core.step.is_open and self._core.step.buffers is None:
            self._core.step.note_buffers(self._beginning.modules)
        self._core.step.is_open = True
        self._replicas.recover()
        self._core.discard()
        self._wait_for_forward()

    @eager
    def backward(self, loss: Tensor | Loss | Mapping[str, Any], *, retain_graph: bool = False) -> None:
        """Like `loss.backward()`, under the loss scale. An exception discards the step.

        Bare tensors add up over a step's calls. A `Loss` is weighted by its count over the calls and the ranks, and a
        dict may hold terms or metrics.
        """
        self._core.lock.run(True, self._backward, loss, retain_graph)

    def _backward(self, loss: Any, retain_graph: bool) -> None:
        core = self._core
        device = self._core.device()
        core.require_whole_state()
        try:
            if not isinstance(loss, Tensor | Loss | Mapping):
                raise TypeError(f"The loss must be a scalar tensor, a Loss or a dict, not this {type(loss).__name__}.")
            result = read_result(loss, device, core.findings)
            scale = core.judge.loss_scale(device)
        except Exception as error:
            if core.ranks.size > 1:
                self._end_with(error)
            raise
        if isinstance(loss, Mapping) and isinstance(loss.get("loss"), Tensor):  # It adds up, like any bare tensor.
            result = result._replace(terms={"": PartLoss(result.terms[""].value, None, False)})
        self._beginning.settle()
        try:
            if core.checks.is_looking:
                core.checks.look_at_loss(result, None)
            if scale is not None:
                self._watch_scaled_gradients()
            if (
                core.step.saw_another_step
                and self._backwards is None
                and any(p.grad is not None for p in core.parameters())
            ):
                core.findings.add(
                    "foreign_gradient",
                    f"Another guard's backward left gradients in this guard's parameters, and the step at {place_of()} "
                    "adds to them. Give both guards both modules, as in Guard([generator, critic], optimizer), or call "
                    "guard.begin() before this step's forward.",
                )
            self._backwards = self._backwards or Backwards(core, self._replicas)
            core.step.has_own_gradients = True
            self._has_synced = self._replicas.last_forward_syncs()
            self._backwards.add(result, scale, retain_graph)
            if scale is not None:
                self._scaled_versions = self._gradient_versions()
        except BaseException as error:
            self._end_with(error)  # Some gradients have this loss's share and others not.
            raise

    def _end_with(self, error: BaseException) -> None:
        self._ended_by = id(error)
        self._fail(error) if isinstance(error, Exception) else self._discard()

    def _gradient_versions(self) -> list[int]:
        return versions([grad for param in self._core.parameters() if (grad := param.grad) is not None])

    def _watch_scaled_gradients(self) -> None:
        if self._gradient_versions() != self._scaled_versions:
            warn(
                "The gradients were changed outside guard.backward, while they are multiplied by the loss scale. Send "
                "every loss through guard.backward, and leave clipping to the guard."
            )

    @eager
    def step(self) -> StepReport:
        """Judge the gradients, clip, update or skip, step the schedulers, and clear the gradients."""
        return self._core.lock.run(True, self._step)

    def _step(self) -> StepReport:
        core = self._core
        device = self._core.device()
        core.require_whole_state()
        self._require_readiness()
        self._beginning.settle()
        try:
            core.fsdp.reshard()
            (trained, others) = core.all_parameters(self._beginning.modules)
            scale = core.judge.loss_scale(device)
            if scale is not None:
                self._watch_scaled_gradients()
            self._replicas.finish_own_loop(trained + others, self._has_synced)
            self._replicas.trace.end()
            loss = (
                BatchLoss(as_tensor(math.nan, device), 1.0, is_known=False)
                if self._backwards is None
                else self._backwards.total()
            )
            if (failure := core.failure_in(measured := self._measure(loss, trained))) is not None:
                raise failure
            self._conclude(verdict := core.decide(measured), trained, others)
        except BaseException as error:
            self._ended_by = id(error)
            if core.step.is_open or self._backwards is not None:
                self._discard()
            raise
        core.end_step(self._explain)
        return verdict.report

    def _measure(self, loss: BatchLoss, trained: list[Tensor]) -> Statistics:
        core = self._core
        assert core.step.buffers is not None
        core.settle()  # The device has this step's work queued, so the host may wait for the one before.
        core.stop_if_due(self._explain)
        # A loss that gathers all ranks' rows, as a contrastive one does, is the same everywhere.
        shows_rows = loss.is_known and self._replicas.data_ranks > 1 and not self._replicas.trace.has_strangers
        scale = core.judge.loss_scale(core.device())
        return core.measure(loss, trained, scale, core.step.buffers, lambda: [loss.loss] * shows_rows)

    @uninterrupted
    def _conclude(self, verdict: Verdict, trained: list[Tensor], others: list[Tensor]) -> None:
        try:
            self._core.conclude(verdict, others)
        finally:
            if not self._core.step.is_open:
                clear_gradients(trained)
                self._wait_for_forward()

    def _require_readiness(self) -> None:
        if self._accelerate is not None and not self._accelerate.sync_gradients:
            raise RuntimeError(
                "Accelerate is still accumulating, and the guard would update now. Write `if "
                "accelerator.sync_gradients: guard.step()`, and divide the loss by the number of accumulation steps."
            )
        for optimizer in self._core.optimizers:
            if hasattr(optimizer, "train") and not getattr(
                optimizer, "train_mode", optimizer.param_groups[0].get("train_mode", True)
            ):
                raise RuntimeError(
                    f"{type(optimizer).__name__} is in evaluation mode. Call optimizer.train() before the forward."
                )
        if self._backwards is not None:
            return
        if self._core.judge.scale is not None:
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
        if (
            core.step.is_open
            and core.step.buffers is not None
            and (
                self._backwards is not None
                or self._beginning.thread != threading.get_ident()
                or core.step.buffers.has_changed()
            )
        ):
            raise RuntimeError(
                "Nothing was saved, because a step is half done: the model has run with gradients since the last "
                "guard.step(). Save after guard.step() or guard.discard(), and validate in eval() mode. If it ran in "
                "another guard's step, as a GAN's critic does, give both guards both modules."
            )
        return super()._collect()

    @uninterrupted
    def _restore(self, loaded: dict[str, Any], only_weights: bool = False) -> None:
        with contextlib.nullcontext(loaded) if only_weights else sorted_as_saved(self._core, loaded) as state:
            super()._restore(state, only_weights)
        clear_gradients(own_parameters(self._beginning.modules) + self._core.parameters())
        self._wait_for_forward(note_buffers=True)
