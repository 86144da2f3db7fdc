"""The guarded step on one device, or on replicas and shards of one model."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surestep.diagnose.audit import audit
from surestep.diagnose.replay import Pass
from surestep.distributed.strategies.choice import strategy_for
from surestep.engine.report import StepReport
from surestep.engine.scales import LossScale
from surestep.guard.options import GuardOptions
from surestep.loss.batches import FILLER, Batch, MicroBatches, as_batch, with_rows
from surestep.loss.weighting import BatchLoss
from surestep.plugins.step_logger import LogTarget
from surestep.runtime.arguments import whole_number
from surestep.steps.base import Step
from surestep.steps.evaluation import evaluate
from surestep.steps.passes import Passes
from surestep.steps.residuals import sum_of_squares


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
        micro_batches: How many micro-batches each batch is split into, by rows.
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
        micro_batches: int = 1,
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
        self._micro_batches = whole_number("micro_batches", micro_batches)
        self._expected_count = self._micro_batches
        self._strategy = strategy_for([model])
        options = GuardOptions(
            max_grad_norm, loss_scale, scheduler, spike_threshold, max_skips, local_norm, log, checks, ema, rollback
        )
        self._set_up([model], optimizer, self._strategy, precision, options)
        self._squares = sum_of_squares(
            model, self._training.optimizers[0], loss_fn, self._strategy.ranks, precision, bool(compile)
        )
        if self._squares is not None:  # It cuts the rows into chunks, and compiles, by itself.
            loss_fn = self._squares
            self._micro_batches = 1
            compile = False
        self._passes = Passes(model, loss_fn, self._training, self._checks)
        if self._strategy.is_sharded and self._training.by_closure:
            raise ValueError(f"{type(optimizer).__name__} needs whole parameters, but these are sharded. Use DDP.")
        self._strategy.equalise_(self._training.parameters())
        if compile:
            self._passes.compile(cuda_graphs=compile == "cuda-graph")

    def __call__(self, /, *args: Any, **kwargs: Any) -> StepReport:
        """Take one step on a batch.

        Args:
            *args: The batch, as `loss_fn` or the model takes it. Tensors and arrays are split by rows.
            **kwargs: The same, by keyword.
        """
        count = self._micro_batches
        self._expected_count = count
        return self._run(lambda: self._padded(self._split(self._batch(args, kwargs), count), count))

    def _batch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        lone_mapping = self._loss_fn is None and len(args) == 1 and not kwargs and isinstance(args[0], Mapping)
        signature = self._passes.signature
        # A tokenizer's output names the model's arguments.
        if lone_mapping and signature is not None and next(iter(args[0]), None) in signature.parameters:
            return as_batch(args[0], signature)
        return Batch(args, kwargs)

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
                self._expected_count = self._training.ranks.largest(len(micro_batches))
            return self._padded(micro_batches, self._expected_count)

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
            self._passes.begin_pass(run, self._expected_count)
            raise run.split_error
        return self._passes.produce(run)

    @torch.inference_mode(False)
    def audit(self, /, *args: Any, **kwargs: Any) -> list[str]:
        """Measure whether splitting this batch, or the loss scale, changes the gradient, and whether it replays.

        Return a sentence for each fault, so an empty list if all is well. Nothing changes.

        Args:
            *args: A batch, as for a step.
            **kwargs: The same, by keyword.
        """
        batch = self._batch(args, kwargs)
        count = self._micro_batches if self._squares is None else None
        return self._engine.lock.run(False, audit, self._training, self._produce, batch, count)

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
        where = self._passes.where
        return self._engine.lock.run(False, evaluate, self._training, forward, batches, self._split_item, grad, where)

    def _split_item(self, item: Any) -> MicroBatches:
        """Return the micro-batches of a batch, or the whole batch if it cannot be split."""
        batch = as_batch(item, self._passes.signature)
        try:
            return self._split(batch, self._micro_batches)
        except ValueError:
            return with_rows([batch])
