"""The guarded step on one device, or on replicas and shards of one model."""

import functools
import gc
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surestep.diagnose.audit import audit
from surestep.diagnose.auditor import Way
from surestep.diagnose.replay import Pass, Split
from surestep.distributed.strategies.choice import strategy_for
from surestep.engine.report import StepReport
from surestep.engine.scales import LossScale
from surestep.guard.options import GuardOptions
from surestep.loss.batches import FILLER, Batch, MicroBatches, as_batch, with_rows
from surestep.loss.counting import SplitInDoubt
from surestep.loss.weighting import BatchLoss
from surestep.plugins.step_logger import LogTarget
from surestep.runtime.arguments import whole_number
from surestep.runtime.eager import eager
from surestep.runtime.errors import is_out_of_memory
from surestep.runtime.readout import reads_are_free
from surestep.runtime.trees import tensors_in
from surestep.steps.base import Step
from surestep.steps.evaluation import evaluate
from surestep.steps.evaluation_means import EvaluationMeans
from surestep.steps.passes import Passes
from surestep.steps.residuals import sum_of_squares
from surestep.steps.splitting.chunks import ModelChunks
from surestep.steps.splitting.escapes import Escaped
from surestep.steps.splitting.evaluation import EvaluationJobs
from surestep.steps.splitting.memory import MemoryLimit, RanOutOfMemory, most_rows, one_row_does_not_fit
from surestep.steps.splitting.splitter import Splitter


class TrainStep(Step):
    """Runs forward, backward and the update. A step that is not finite is skipped and leaves no trace.

    Args:
        model: A module, plain, compiled, or wrapped by DDP, FSDP2 or Accelerate.
        optimizer: Any torch optimizer, or a list of them. With ours and fused ones, the host never waits.
        loss_fn: `loss_fn(model, *args, **kwargs)` returns a mean over the rows, a `Loss`, or a dict with terms or
            metrics. Without it, the model's output is the loss, or has a `.loss`. For `LevenbergMarquardt`, it
            returns the residuals.
        precision: "fp32", or "bf16" or "fp16" for autocast.
        max_grad_norm: The global norm to clip to, if any. Closure optimizers are never clipped.
        loss_scale: A scale object, a number or a tensor. "fp16" defaults to `DynamicScale()`.
        micro_batches: How many micro-batches each batch is split into, by rows. With "auto", a batch is split only
            as finely as memory demands.
        scheduler: A scheduler or a list of them, stepped after every applied update.
        spike_threshold: Also skip a step whose norm reaches this number or, with "auto", five times the recent level.
        max_skips: More skips in a row raise a `DivergenceError`; None never does.
        local_norm: Report the norm of each trainable tensor, or with "group" of each parameter group.
        log: A JSON Lines file to append a row per step to.
        checks: "warn" of mistakes that stay finite, "raise" the warning, or None; or a dict of those by check.
        ema: The decay of a moving average of the weights and buffers, such as 0.999. `averaged()` swaps it in.
        rollback: Keep snapshots in host memory, and go back to a good one when the weights are damaged.
        compile: Run forward, loss and backward as one Inductor graph, `autograd.grad` inside the loss included.
            "cuda-graph" also replays that as a CUDA graph.

    Example:
        >>> from surestep import Adan
        >>> model = nn.Linear(2, 1)
        >>> step = TrainStep(model, Adan(model.parameters()), lambda model, x: model(x).square().mean())
        >>> bool(step(torch.ones(4, 2)).skipped), bool(step(torch.full((4, 2), torch.nan)).skipped)
        (False, True)
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        loss_fn: Callable[..., Any] | None = None,
        *,
        precision: str = "fp32",
        max_grad_norm: float | None = None,
        loss_scale: LossScale | float | Tensor | None = None,
        micro_batches: int | str = 1,
        scheduler: Any = None,
        spike_threshold: float | str | None = None,
        max_skips: int | None = 10,
        local_norm: bool | str = False,
        log: LogTarget | None = None,
        checks: str | Mapping[str, str | None] | None = "warn",
        ema: float | None = None,
        rollback: bool = False,
        compile: bool | str = False,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {model!r}. Put several in an nn.ModuleList.")
        if loss_fn is not None and not callable(loss_fn):
            raise TypeError(f"loss_fn must be a function of the model and the batch, not {loss_fn!r}.")
        if type(loss_fn).__module__ == nn.MSELoss.__module__:
            raise TypeError(
                f"loss_fn gets the model, not its output. Pass `lambda model, x, y: {loss_fn}(model(x), y)`."
            )
        if not isinstance(compile, bool) and compile != "cuda-graph":
            raise ValueError(f'compile must be True, False or "cuda-graph", not {compile!r}.')
        if compile == "cuda-graph" and not any(param.is_cuda for param in model.parameters()):
            raise ValueError(
                'compile="cuda-graph" needs a model on a CUDA device. Move it there, or pass compile=True.'
            )
        self._loss_fn = loss_fn
        count = _checked_count(micro_batches)
        self._is_auto = isinstance(micro_batches, str)
        self._strategy = strategy_for([model])
        options = GuardOptions(
            max_grad_norm, loss_scale, scheduler, spike_threshold, max_skips, local_norm, log, checks, ema, rollback
        )
        self._set_up([model], optimizer, self._strategy, precision, options, [Splitter])
        self._splitter = self._engine.require_plugin(Splitter)
        self._evaluation_memory = MemoryLimit(self._strategy.ranks)
        self._squares = sum_of_squares(
            model, self._training.optimizers[0], loss_fn, self._strategy.ranks, precision, bool(compile)
        )
        if self._squares is not None:  # It cuts the rows into chunks, and compiles, by itself.
            loss_fn = self._squares
            count = 1
            self._is_auto = False
            compile = False
        self._splitter.count = count
        self._passes = Passes(model, loss_fn, self._training, self._checks)
        if self._strategy.is_sharded and self._training.by_closure:
            raise ValueError(f"{type(optimizer).__name__} needs whole parameters, but these are sharded. Use DDP.")
        self._strategy.equalise_(self._training.parameters())
        if compile:
            self._passes.compile(cuda_graphs=compile == "cuda-graph")

    @property
    def micro_batches(self) -> int:
        """How many micro-batches are in use. It may be set between steps, alike on all ranks, also to "auto"."""
        return self._splitter.count

    @micro_batches.setter
    def micro_batches(self, count: int | str) -> None:
        number = _checked_count(count)
        if number > 1 and self._squares is not None:
            raise ValueError("LevenbergMarquardt cuts the rows into chunks by itself. Leave micro_batches at 1.")
        if number != self._splitter.count:
            self._checks.inspect_next_step()  # The loss may not bear the new split.
        self._splitter.count = number
        self._is_auto = isinstance(count, str) and self._squares is None
        self._splitter.memory.too_large = []
        self._evaluation_memory.too_large = []

    def __call__(self, /, *args: Any, **kwargs: Any) -> StepReport:
        """Take one step on a batch.

        Args:
            *args: The batch, as `loss_fn` or the model takes it. Tensors and arrays are split by rows.
            **kwargs: The same, by keyword.
        """
        if self._splitter.count > 1 or self._is_auto:
            return self._run_split(self._batch(args, kwargs))
        self._splitter.forwards = 1
        return self._run(lambda: with_rows([self._batch(args, kwargs)]))

    @eager
    def _run_split(self, batch: Batch) -> StepReport:
        return self._engine.lock.run(True, self._step_until_it_holds, batch)

    def _step_until_it_holds(self, batch: Batch) -> StepReport:
        """Take the batch again after an attempt that ran out of memory, or that showed the loss not to split."""
        splitter = self._splitter
        constants = [arg for arg in tensors_in((batch.args, batch.kwargs)) if not arg.requires_grad]
        while True:
            if self._is_auto:
                splitter.count = splitter.memory.agreed_count_for(batch)
            count = splitter.count
            try:
                if count > 1:
                    splitter.memory.ran_out = not splitter.has_chosen and count < most_rows(batch)  # If the audit does.
                    self._engine.require_whole_state()
                    splitter.audit_if_due(self._passes, self._precision, batch, count, self._is_auto)
                splitter.memory.ran_out = False
                return self._step(self._made(functools.partial(self._split, batch, count)))
            except Escaped as escaped:
                batch = _as_it_came(batch, escaped)
                splitter.split_deeper()
            except SplitInDoubt as doubt:
                batch = _as_it_came(batch, doubt)
                splitter.doubt(doubt.reason)
            except RanOutOfMemory as error:
                batch = _as_it_came(batch, error)
                if not splitter.memory.add_from_all(batch, count):
                    raise one_row_does_not_fit(error, splitter.splits_model) from error
            for tensor in constants:  # The loss function may have turned it on, which it cannot do to a slice.
                tensor.requires_grad_(False)
            gc.collect()  # Cycles may hold the attempt's tensors.

    def _split(self, batch: Batch, count: int) -> Split:
        self._splitter.forwards = 1 if self._splitter.splits_model else count
        if count == 1:
            return Split(with_rows([batch]), may_repeat=self._is_auto)
        split = self._splitter.split(batch, count)
        self._tell_of_lists(batch, split.micro_batches)
        return split._replace(
            micro_batches=self._padded(split.micro_batches, self._splitter.forwards), may_repeat=self._is_auto
        )

    def _batch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        lone_mapping = self._loss_fn is None and len(args) == 1 and not kwargs and isinstance(args[0], Mapping)
        signature = self._passes.signature
        # A tokenizer's output names the model's arguments.
        if lone_mapping and signature is not None and next(iter(args[0]), None) in signature.parameters:
            return as_batch(args[0], signature)
        return Batch(args, kwargs)

    def _argument_names(self) -> Sequence[str]:
        parameters = () if self._passes.signature is None else self._passes.signature.parameters.values()
        return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]

    def accumulate(self, batches: Iterable[Any]) -> StepReport:
        """Take one step on micro-batches of any shapes.

        Args:
            batches: Each a tuple of arguments, a dict of keywords, or one value. A mean loss is weighted by the length
                of the micro-batch's first tensor, unless it is a `Loss` with a count.
        """

        def own_micro_batches() -> MicroBatches:
            if isinstance(batches, Tensor | Mapping):
                raise TypeError("accumulate takes a list of micro-batches. For one batch, call the step itself.")
            micro_batches = with_rows([as_batch(item, self._passes.signature) for item in batches])
            if not micro_batches:
                raise ValueError("accumulate got no micro-batch. If you passed a generator, it was used up.")
            return micro_batches

        def agreed_micro_batches() -> MicroBatches:
            micro_batches: MicroBatches = []
            try:
                micro_batches = own_micro_batches()
            finally:
                self._splitter.forwards = self._training.ranks.largest(len(micro_batches))
            return self._padded(micro_batches, self._splitter.forwards)

        return self._run(agreed_micro_batches if self._strategy.gathers_shards else own_micro_batches)

    def _padded(self, micro_batches: MicroBatches, count: int) -> MicroBatches:
        """Pad to `count` micro-batches under FSDP2, by repeating the first at no weight.

        Every forward gathers shards, so all ranks must run equally many.
        """
        return (
            micro_batches + [(micro_batches[0][0], FILLER)] * (count - len(micro_batches))
            if self._strategy.gathers_shards
            else micro_batches
        )

    def _produce(self, run: Pass) -> BatchLoss:
        if run.split_error is not None:
            self._passes.begin_pass(run, self._splitter.forwards)
            raise run.split_error
        try:
            return self._passes.produce(run)
        except Exception as error:
            if not (run.may_repeat and is_out_of_memory(error)):
                raise
            self._splitter.memory.ran_out = True
            traceback.clear_frames(error.__traceback__)  # They hold its memory.
            raise RanOutOfMemory(str(error)) from error

    def _produce_or_fail(self, run: Pass) -> BatchLoss:
        loss = super()._produce_or_fail(run)
        failures = self._strategy.failures
        # From the verdict, the hosts would learn only with the next batch that they must take this one again.
        is_late = self._is_auto and run.is_distributed and not reads_are_free(self._training.device())
        if is_late and self._splitter.memory.largest(failures.held is not None):
            failures.note_known()
        return loss

    @torch.inference_mode(False)
    def audit(self, /, *args: Any, **kwargs: Any) -> list[str]:
        """Measure whether splitting this batch, or the loss scale, changes the gradient, and whether it replays.

        Return a sentence for each fault, so an empty list if all is well. Nothing changes.

        Args:
            *args: A batch, as for a step.
            **kwargs: The same, by keyword.
        """
        batch = self._batch(args, kwargs)
        count = self._splitter.count
        whole = Way(with_rows([batch]))
        splitting: Callable[[], list[str]] | None = list if self._squares is not None else None
        if count > 1:
            whole = whole._replace(around=functools.partial(ModelChunks(self._training, 0).splitting, count))
            splitting = functools.partial(self._splitter.faults, self._passes, self._precision, batch, count)
        return self._engine.lock.run(False, audit, self._training, self._produce, batch, count, whole, splitting)

    @torch.inference_mode(False)
    def evaluate(self, batches: Iterable[Any], *, grad: bool = False) -> dict[str, float]:
        """Return the exact means of the loss and the metrics over these batches and all ranks, in evaluation mode.

        Args:
            batches: Each a tuple of arguments, a dict of keywords, or one value, as for `accumulate`. Rows that a
                loader repeats to give all ranks equally many count once.
            grad: Enable gradients, for a loss that differentiates the model. Nothing changes either way.
        """
        if isinstance(batches, Tensor | Mapping):
            raise TypeError("evaluate takes an iterable of batches. For one batch, pass a list that holds it.")
        forward = functools.partial(self._passes.forward, device=self._training.device(), precision=self._precision)
        memory = self._evaluation_memory if self._is_auto else None

        def begin() -> EvaluationJobs:
            means = EvaluationMeans(self._training, grad, self._passes.where)
            return EvaluationJobs(means, forward, self._splitter, self._splitter.count, memory)

        unpack = functools.partial(as_batch, signature=self._passes.signature)
        return self._engine.lock.run(False, evaluate, self._training, batches, unpack, begin)


def _checked_count(count: Any) -> int:
    """Return the number to begin with."""
    if isinstance(count, str) and count != "auto":
        raise ValueError(f'micro_batches must be a whole number or "auto", not {count!r}.')
    return 1 if isinstance(count, str) else whole_number("micro_batches", count)


def _as_it_came(batch: Batch, error: Exception) -> Batch:
    """Undo what a failed attempt did to the random streams and to the batch's containers."""
    if (replay := vars(error).pop("replay", None)) is None:
        return batch
    replay.random.restore()
    if replay.was_written():
        raise RuntimeError(
            "The step has to take this batch again, in another split, but the model or loss_fn has written to one of "
            "its tensors. Nothing was updated. Clone the tensor first, or turn off inplace=True in the first layer."
        ) from error
    return replay.micro_batches[0][0] if len(replay.micro_batches) == 1 else batch
