"""A step that owns forward and backward: what `TrainStep` and `PipelineStep` share."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surestep._torch.flags import compiling_backward_without_autocast
from surestep._torch.modules import all_modules
from surestep._torch.tensors import is_dtensor
from surestep.diagnose.explain import explain
from surestep.diagnose.replay import Pass, Replay, Replayer
from surestep.distributed.collective_trace import PeerFailed
from surestep.distributed.fsdp import FsdpModules
from surestep.distributed.ranks import RankLayout
from surestep.engine.engine import Engine, clear_gradients
from surestep.engine.explanation import Explanation
from surestep.engine.options import GuardOptions
from surestep.engine.report import StepReport
from surestep.engine.scales import DynamicScale
from surestep.engine.statistics import Statistics
from surestep.guard.base import Guarded
from surestep.guard.fixed_options import FixedOptions
from surestep.loss.batches import Batch, Parts, list_with_rows, split
from surestep.loss.weighting import BatchLoss
from surestep.plugins.rollback.keeper import Rollback
from surestep.runtime.arguments import whole_number
from surestep.runtime.eager import eager
from surestep.runtime.trees import tensors_in
from surestep.saving.saved_sorting import sorted_as_saved
from surestep.steps.closures import step_by_closure
from surestep.steps.residuals import SumOfSquares

_PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_NOTHING = contextlib.nullcontext()


def autocast(device: torch.device, dtype: torch.dtype | None) -> contextlib.AbstractContextManager[Any]:
    if dtype is None or not torch.amp.is_autocast_available(device.type):
        return _NOTHING
    return _autocast_of_forward(device, dtype)


@contextlib.contextmanager
def _autocast_of_forward(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    with torch.autocast(device.type, dtype), compiling_backward_without_autocast():
        yield


class Step(Guarded, FixedOptions):
    """Subclasses say how gradients are produced."""

    _squares: SumOfSquares | None = None
    _micro_batches: int

    @property
    def micro_batches(self) -> int:
        """How many parts each batch is split into. It may be set between steps, alike on all ranks."""
        return self._micro_batches

    @micro_batches.setter
    def micro_batches(self, count: int) -> None:
        count = whole_number("micro_batches", count)
        if count > 1 and self._squares is not None:
            raise ValueError("LevenbergMarquardt cuts the rows into chunks by itself. Leave micro_batches at 1.")
        if count != self._micro_batches:
            self._core.checks.look_now()  # The loss may not bear the new split.
        self._micro_batches = count

    def _set_up(
        self,
        modules: Sequence[nn.Module],
        optimizer: Optimizer | Sequence[Optimizer],
        rank_layout: RankLayout,
        fsdp: FsdpModules,
        precision: str,
        options: GuardOptions,
    ) -> None:
        if not isinstance(precision, str) or precision not in _PRECISIONS:
            raise ValueError(f'precision must be "fp32", "bf16" or "fp16", not {precision!r}.')
        if precision == "fp16" and options.loss_scale is None:
            options = options._replace(loss_scale=DynamicScale())
        self._precision = _PRECISIONS[precision]
        self._core = Engine(modules, optimizer, rank_layout, fsdp, options)
        if not isinstance(options.rollback, bool):
            raise TypeError(f"A step replays its own batches, so rollback is True or False, not {options.rollback!r}.")
        if options.rollback:
            loss_on: Any = weakref.WeakMethod(self._loss_on)  # The snapshots go as soon as the step does.
            self._core.rollback = Rollback(self._core, lambda replay: loss_on()(replay))

    def _restore(self, loaded: dict[str, Any], only_weights: bool = False) -> None:
        with contextlib.nullcontext(loaded) if only_weights else sorted_as_saved(self._core, loaded) as state:
            super()._restore(state, only_weights)

    def _loss_on(self, replay: Replay) -> float:
        return Replayer(self._core, self._precision, self._produce, self._recover, replay, ()).loss()

    def _produce(self, run: Pass) -> BatchLoss:
        """Run forward and backward, and leave the scaled gradients, reduced over the ranks, in `.grad`."""
        raise NotImplementedError

    def _recover(self) -> None:
        """Reset the engine after an exception in `_produce`."""

    def _keep_up(self, run: Pass, error: Exception) -> None:
        """Hold an error from `_produce`, and make the collectives that the other ranks still make in theirs.

        If `run.parts` is empty, the batch could not be split, and `_produce` has not run.
        """
        self._core.failures.hold(error)
        self._core.failures.require_company(len(run.parts) > 0)

    def _produce_or_fail(self, run: Pass, refusal: Exception | None) -> BatchLoss:
        """On several ranks, an error waits for the verdict, which tells all of them."""
        core = self._core
        try:
            try:
                if refusal is not None:
                    raise refusal
                with _NOTHING if torch.is_grad_enabled() else torch.enable_grad():
                    loss = self._produce(run)
                if not run.is_shared or core.failures.held is None:
                    return loss
            except PeerFailed:
                core.failures.is_known = True
            except Exception as error:
                if not run.is_shared:
                    raise
                self._keep_up(run, error)
        except BaseException:
            self._recover()
            raise
        self._recover()
        return core.without_a_loss(run.params)

    def _evidence_of_rows(self, parts: Parts, loss: BatchLoss) -> list[Tensor]:
        """Where the rows may be in something else than a tensor, or drawn by the loss function, the loss shows them."""
        copies = self._core.rank_layout.copies
        has_replicas = (
            copies is not None and copies.ranks.size > 1 and not any(map(is_dtensor, self._core.parameters()))
        )
        if not (has_replicas or self._core.fsdp.data_ranks() > 1):
            return []
        values = [value for (args, kwargs), _ in parts for value in (*args, *kwargs.values()) if value is not None]
        held = [list(tensors_in(value)) for value in values]
        return [tensor for found in held for tensor in found] + ([] if held and all(held) else [loss.loss])

    def _explain(self) -> Explanation:
        return explain(self._core, self._precision, self._produce, self._recover)

    def _split(self, batch: Batch, count: int) -> Parts:
        parts = split(batch, count)
        findings = self._core.findings
        if len(parts) > 1 and self._core.checks.is_looking and findings.wants("unsplit_list"):
            rows = sum(rows for _, rows in parts)
            named = {f"argument {i + 1}": arg for i, arg in enumerate(batch.args)}
            for name in filter(
                None, (list_with_rows(value, rows, name) for name, value in {**named, **batch.kwargs}.items())
            ):
                findings.add(
                    "unsplit_list",
                    f"{name} has {rows} items, as many as the batch has rows, but only tensors and arrays are split: "
                    "every micro-batch gets all of it. Pass torch.tensor(items) or numpy.array(items), or split the "
                    "batch yourself and call step.accumulate(parts).",
                )
                findings.tell()  # Now, since loss_fn may fail on it.
        return parts

    @eager
    def _run(self, parts: Parts | Callable[[], Parts]) -> StepReport:
        """Given a function that makes the parts, a batch that it refuses reaches all ranks too."""
        try:
            made = parts() if callable(parts) else parts
            refusal = None
        except Exception as error:
            if self._core.ranks.size == 1:
                raise
            made = []
            refusal = error
        return self._core.lock.run(True, self._step, made, refusal)

    def _step(self, parts: Parts, refusal: Exception | None) -> StepReport:
        core = self._core
        core.require_whole_state()
        core.stop_if_due(self._explain)
        core.fsdp.reshard()
        for optimizer in core.optimizers:
            if hasattr(optimizer, "train"):  # A schedule-free optimizer keeps other weights in place for evaluation.
                optimizer.train()
        modules = all_modules(core.modules)
        device = core.device()
        (trained, others) = core.all_parameters(modules)
        scale = core.judge.loss_scale(device)
        params = trained + others
        replay = Replay.of(parts, scale, device, core.steps)
        is_shared = core.ranks.size > 1

        def evaluate(batch: Parts) -> Statistics:
            clear_gradients(params)
            run = Pass(
                batch, params, scale, self._precision, buffers, replay.random, None, True, is_shared, replay.step
            )
            loss = self._produce_or_fail(run, refusal)
            if core.checks.is_looking and not core.by_closure:
                core.checks.look_at_batch(replay.parts, replay.batch_versions)
            core.settle()  # The device has this step's work queued, so the host may wait for the one before.
            core.stop_if_due(self._explain)
            measured = core.measure(loss, trained, scale, buffers, lambda: self._evidence_of_rows(replay.parts, loss))
            if (failure := core.failure_in(measured)) is not None:
                raise failure
            return measured

        try:
            buffers = core.begin(modules)
            if core.by_closure:
                verdict = step_by_closure(core, evaluate, parts, others, replay, buffers, self._squares)
            else:
                core.conclude(verdict := core.decide(evaluate(parts)), others, replay)
        except BaseException:
            core.discard()
            raise
        core.end_step(self._explain)
        return verdict.report
