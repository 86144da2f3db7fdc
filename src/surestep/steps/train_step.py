"""The guarded step on one device, or on replicas and shards of one model."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surestep._torch.autograd import has_history, next_node_number
from surestep.diagnose.replay import Pass
from surestep.distributed.ranks import RankLayout
from surestep.distributed.replicas import Replicas
from surestep.guard.log import LogTarget
from surestep.guard.options import GuardOptions
from surestep.guard.report import StepReport
from surestep.guard.scales import LossScale
from surestep.loss.batches import Batch, Parts, as_batch, split, with_rows
from surestep.loss.reading import PartLoss, RowCounter, mute_if_empty, read_loss
from surestep.loss.weighting import BatchLoss
from surestep.runtime.arguments import whole_number
from surestep.runtime.trees import tensors_in
from surestep.runtime.wrappers import unwrapped
from surestep.steps.accumulation import Accumulation
from surestep.steps.base import Step, autocast


class TrainStep(Step):
    """Forward, backward, verdict and update. A step that is not finite is skipped and leaves no trace.

    Args:
        model: A module, plain, compiled, or wrapped by DDP, FSDP2 or Accelerate.
        optimizer: Any torch optimizer, or a list of them. With Adan and fused ones, the host never waits.
        loss_fn: `loss_fn(model, *args, **kwargs)` returns the mean over the rows, or `(sum, count)`. Without it, the
            model's output is the loss, or has a `.loss`.
        precision: "fp32", or "bf16" or "fp16" for autocast.
        max_grad_norm: The global norm to clip to; None turns clipping off. Closure optimizers are never clipped.
        loss_scale: A scale object, a number or a tensor. "fp16" defaults to `DynamicScale()`.
        micro_batches: How many parts each batch is split into, by rows.
        scheduler: A scheduler or a list of them, stepped after every applied update.
        spike_threshold: Also skip a step whose norm reaches this number or, with "auto", five times the recent level.
        max_skips: More skips in a row raise a `DivergenceError`; None never does.
        local_norm: Report the norm of each trainable tensor, or with "group" of each parameter group.
        log: A JSON Lines file to append a row per step to.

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
        max_grad_norm: float | None = 1.0,
        loss_scale: LossScale | float | Tensor | None = None,
        micro_batches: int = 1,
        scheduler: Any = None,
        spike_threshold: float | str | None = None,
        max_skips: int | None = 10,
        local_norm: bool | str = False,
        log: LogTarget | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {model!r}. Put several in an nn.ModuleList.")
        if loss_fn is not None and not callable(loss_fn):
            raise TypeError(f"loss_fn must be a function of the model and the batch, not {loss_fn!r}.")
        if type(loss_fn).__module__ == nn.MSELoss.__module__:
            raise TypeError(
                f"loss_fn gets the model, not its output. Pass `lambda model, x, y: {loss_fn}(model(x), y)`."
            )
        self._model, self._inner, self._loss_fn = model, unwrapped(model), loss_fn
        self._micro_batches = whole_number("micro_batches", micro_batches)
        self._replicas = Replicas([model])
        self._rows = RowCounter(on_ranks=self._replicas.ranks.group is not None)
        options = GuardOptions(max_grad_norm, loss_scale, scheduler, spike_threshold, max_skips, local_norm, log)
        self._set_up([model], optimizer, RankLayout(self._replicas.ranks), self._replicas.shards, precision, options)
        if self._replicas.sharded and self._core.by_closure:
            raise ValueError(f"{type(optimizer).__name__} needs whole parameters, but these are sharded. Use DDP.")
        self._replicas.equalise_(self._core.parameters())

    def __call__(self, /, *args: Any, **kwargs: Any) -> StepReport:
        """Take one step on a batch."""
        lone_mapping = self._loss_fn is None and len(args) == 1 and not kwargs and isinstance(args[0], Mapping)
        # A tokenizer's output names the model's arguments.
        if lone_mapping and self._signature is not None and next(iter(args[0]), None) in self._signature.parameters:
            args, kwargs = as_batch(args[0], self._signature)  # type: ignore[assignment]
        return self._run(self._padded(split(Batch(args, kwargs), self._micro_batches), self._micro_batches))

    def accumulate(self, batches: Iterable[Any]) -> StepReport:
        """Take one step on micro-batches of any shapes: each a tuple of arguments, a dict of keywords, or one value.

        A mean loss is weighted by the length of the micro-batch's first tensor.
        """
        if isinstance(batches, Tensor | Mapping):
            raise TypeError("accumulate takes a list of micro-batches. For one batch, call the step itself.")
        parts = with_rows([as_batch(item, self._signature) for item in batches])
        counts = self._core.ranks.gather(len(parts)) if self._replicas.fsdp else [len(parts)]
        if not all(counts):
            raise ValueError("accumulate got no micro-batch. If you passed a generator, it was used up.")
        return self._run(self._padded(parts, max(counts)))

    def _padded(self, parts: Parts, count: int) -> Parts:
        """Every FSDP2 forward gathers shards, so a rank with fewer parts repeats one, at no weight."""
        return parts + [(parts[0][0], 0)] * (count - len(parts)) if self._replicas.fsdp else parts

    @functools.cached_property
    def _signature(self) -> inspect.Signature | None:
        try:
            return inspect.signature(
                self._inner.forward if self._loss_fn is None else functools.partial(self._loss_fn, None)
            )
        except (TypeError, ValueError):
            return None

    def _loss(self, batch: Batch, device: torch.device, precision: torch.dtype | None) -> PartLoss:
        args, kwargs = batch
        with autocast(device, precision):
            result = (
                self._model(*args, **kwargs) if self._loss_fn is None else self._loss_fn(self._model, *args, **kwargs)
            )
        return read_loss(result, device, batch, self._inner, self._signature)

    def _produce(self, run: Pass) -> BatchLoss:
        parts, params, scale, precision, tracer = run
        replicas, device = self._replicas, self._core.device()
        # Ranks must meet in every part, but one process can leave out those without rows.
        used = [index for index, (_, rows) in enumerate(parts) if rows or replicas.ranks.group is not None]
        keep_graph = (len(used) > 1 or self._core.by_closure) and any(map(has_history, tensors_in(parts)))
        accumulation = Accumulation([parts[index] for index in used], params, replicas, scale, device, keep_graph)
        self._rows.begin_step(len(used))
        replicas.begin(params, len(used))
        for index in used:
            (batch, rows), last = parts[index], index == used[-1]
            if tracer is not None:
                tracer.begin_micro_batch(index)
            with replicas.micro_batch(last):
                first_node, loss = next_node_number(), self._loss(batch, device, precision)
                count = self._rows.counted(loss, batch, rows, device)
                mute_if_empty(loss, count, first_node)
                accumulation.add(loss, count, rows, last=last)
                del loss  # A kept graph goes with it.
        replicas.finish(params)
        return accumulation.total()

    def _recover(self) -> None:
        self._replicas.recover()
