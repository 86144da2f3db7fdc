"""A step that owns forward and backward: what `TrainStep` and `PipelineStep` share."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surestep._torch.flags import compiling_backward_without_autocast
from surestep._torch.modules import all_modules
from surestep._torch.tensors import is_dtensor
from surestep.diagnose.explain import explain
from surestep.diagnose.replay import Pass, Replay, Replayer, Split
from surestep.distributed.strategies.base import Strategy
from surestep.engine.explanation import Explanation
from surestep.engine.plugin import Plugin, Produced
from surestep.engine.report import StepReport
from surestep.engine.scales import DynamicScale
from surestep.engine.state import clear_gradients
from surestep.guard.assembly import build_engine
from surestep.guard.base import Guarded
from surestep.guard.fixed_options import FixedOptions
from surestep.guard.options import GuardOptions
from surestep.loss.batches import Batch, MicroBatches, list_with_rows
from surestep.loss.counting import SplitInDoubt
from surestep.loss.weighting import BatchLoss
from surestep.plugins.checks.runner import Checks
from surestep.plugins.huge_gradients import HugeGradients
from surestep.plugins.spikes import SpikeFilter
from surestep.runtime.eager import eager
from surestep.runtime.trees import tensors_in
from surestep.steps.closures import step_by_closure
from surestep.steps.residuals import SumOfSquares
from surestep.steps.splitting.memory import RanOutOfMemory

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
    """The base of `TrainStep` and `PipelineStep`. It drives the engine, and subclasses produce the gradients."""

    _squares: SumOfSquares | None = None

    def _set_up(
        self,
        modules: Sequence[nn.Module],
        optimizer: Optimizer | Sequence[Optimizer],
        strategy: Strategy,
        precision: str,
        options: GuardOptions,
        own_plugins: Sequence[type[Plugin]] = (),
    ) -> None:
        if not isinstance(precision, str) or precision not in _PRECISIONS:
            raise ValueError(f'precision must be "fp32", "bf16" or "fp16", not {precision!r}.')
        if precision == "fp16" and options.loss_scale is None:
            options = options._replace(loss_scale=DynamicScale())
        self._precision = _PRECISIONS[precision]
        engine = build_engine(
            modules, optimizer, strategy, options, own_plugins=own_plugins, loss_on=self._loss_on, explain=self._explain
        )
        self._attach(engine, options)
        self._checks = engine.require_plugin(Checks)

    def _loss_on(self, replay: Replay) -> float:
        """Return the loss of an earlier batch under the present weights."""
        return Replayer(self._training, self._precision, self._produce, replay, {}).loss()

    def _produce(self, run: Pass) -> BatchLoss:
        """Run forward and backward, and leave the scaled gradients, reduced over the ranks, in `.grad`."""
        raise NotImplementedError

    def _produce_or_fail(self, run: Pass) -> BatchLoss:
        """Clear the gradients and call `_produce`.

        On several ranks, an error waits for the verdict, which tells all of them.
        """
        clear_gradients(run.params)
        produce = self._produce if torch.is_grad_enabled() else torch.enable_grad()(self._produce)
        try:
            loss = produce(run)
        except BaseException as error:
            return self._engine.loss_after(error, run.params)
        return loss if self._training.strategy.failures.held is None else self._engine.loss_after(None, run.params)

    def _evidence_of_rows(self, micro_batches: MicroBatches, loss: BatchLoss) -> list[Tensor]:
        """Return tensors that differ between ranks if their batches do.

        The loss is among them where the rows may be in something other than a tensor, or drawn by the loss function.
        """
        copies = self._training.strategy.layout.copies
        has_replicas = (
            copies is not None and copies.ranks.size > 1 and not any(map(is_dtensor, self._training.parameters()))
        )
        if not (has_replicas or self._training.strategy.shards.data_ranks() > 1):
            return []
        values = [
            value for (args, kwargs), _ in micro_batches for value in (*args, *kwargs.values()) if value is not None
        ]
        held = [list(tensors_in(value)) for value in values]
        return [tensor for found in held for tensor in found] + ([] if held and all(held) else [loss.loss])

    def _explain(self) -> Explanation:
        spikes = self._engine.plugin(SpikeFilter)
        limit = math.inf if spikes is None else float(spikes.latest_limit)
        if (huge := self._engine.plugin(HugeGradients)) is not None:
            limit = min(limit, huge.limit)
        return explain(
            self._training, self._engine.overflow, self._precision, self._produce, limit, self._argument_names()
        )

    def _argument_names(self) -> Sequence[str]:
        """Return the names of the batch's positional arguments, as far as they are known."""
        return ()

    def _tell_of_lists(self, batch: Batch, micro_batches: MicroBatches) -> None:
        """Warn of lists in a split batch that seem to have an item per row."""
        findings = self._training.findings
        if len(micro_batches) > 1 and self._checks.is_inspecting and findings.wants("unsplit_list"):
            rows = sum(rows for _, rows in micro_batches)
            named = {f"argument {i + 1}": arg for i, arg in enumerate(batch.args)}
            lists = (list_with_rows(value, rows, name) for name, value in {**named, **batch.kwargs}.items())
            for name in filter(None, lists):
                findings.add(
                    "unsplit_list",
                    f"{name} has {rows} items, as many as the batch has rows, but only tensors and arrays are split: "
                    "every micro-batch gets all of it. Pass torch.tensor(items) or numpy.array(items), or split the "
                    "batch yourself and call step.accumulate(batches).",
                )
                findings.tell()  # Now, since loss_fn may fail on it.

    @eager
    def _run(self, micro_batches: Callable[[], MicroBatches]) -> StepReport:
        """Take one step under the step lock."""
        return self._engine.lock.run(True, self._step, self._made(lambda: Split(micro_batches())))

    def _made(self, make: Callable[[], Split]) -> Split:
        """On several ranks, an error waits for the verdict, which tells all of them."""
        try:
            return make()
        except Exception as error:
            if self._training.ranks.size == 1:
                raise
            return Split([], error=error)

    def _step(self, split: Split) -> StepReport:
        micro_batches = split.micro_batches
        engine = self._engine
        training = self._training
        engine.require_whole_state()
        training.strategy.shards.reshard()
        for optimizer in training.optimizers:
            if hasattr(optimizer, "train"):  # A schedule-free optimizer keeps other weights in place for evaluation.
                optimizer.train()
        modules = all_modules(training.modules)
        device = training.device()
        trained, others = training.all_parameters(modules)
        scale = training.loss_scale(device)
        replay = Replay.of(split, scale, device, training.steps)
        is_distributed = training.ranks.size > 1

        def produce(batch: MicroBatches) -> Produced:
            run = Pass(
                batch,
                trained + others,
                scale,
                self._precision,
                start,
                None,
                True,
                is_distributed,
                replay.step,
                split.error,
                split.around,
                split.audited,
                split.may_repeat,
            )
            loss = self._produce_or_fail(run)
            if self._checks.is_inspecting and not training.by_closure:
                self._checks.inspect_batch(replay.micro_batches, replay.batch_versions)
            return Produced(loss, trained, others, replay, lambda: self._evidence_of_rows(replay.micro_batches, loss))

        try:
            start = engine.begin(modules).plus(replay.random)
            if training.by_closure:
                return step_by_closure(engine, produce, micro_batches, replay, start, self._squares)
            return engine.finish(produce(micro_batches))
        except BaseException as error:
            engine.abort()
            if isinstance(error, SplitInDoubt | RanOutOfMemory):  # The caller will take the batch again.
                vars(error)["replay"] = replay
            raise
