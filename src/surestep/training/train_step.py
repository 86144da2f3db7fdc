"""The guarded step on one device, or on replicas and shards of one model."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from surestep._torch_private import has_history
from surestep.training.accumulation import Accumulation, WideGradients, needs_wide_sums
from surestep.training.arguments import whole_number
from surestep.training.batches import Batch, Parts, as_batch, split, tensors_in, with_rows
from surestep.training.guarded_step import GuardedStep, autocast
from surestep.training.log import LogTarget
from surestep.training.losses import Loss, RowCounter, read_loss
from surestep.training.measurement import Produced, Team
from surestep.training.replicas import Replicas
from surestep.training.report import StepReport
from surestep.training.scales import LossScale
from surestep.training.tracer import Tracer
from surestep.training.updater import needs_closure
from surestep.training.wrappers import unwrapped, without_accelerate


class TrainStep(GuardedStep):
    """Forward, backward, verdict and update. A step that is not finite is skipped and leaves no trace.

    Args:
        model: A module, plain, compiled, or wrapped by DDP, FSDP2 or Accelerate.
        optimizer: Any torch optimizer. With Adan or a fused one, the host never waits for the current step.
        loss_fn: `loss_fn(model, *args, **kwargs)` returns the mean over the rows, or `(sum, count)`. Without it, the
            model's output is the loss, or has a `.loss`.
        precision: "fp32", or "bf16" or "fp16" for autocast.
        max_grad_norm: The global norm to clip to; None turns clipping off. Closure optimizers are never clipped.
        loss_scale: A scale object, a number or a tensor. "fp16" defaults to `DynamicScale()`.
        micro_batches: How many parts each batch is split into, by rows.
        scheduler: Stepped after every applied update.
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
        optimizer: torch.optim.Optimizer,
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
            raise TypeError(f"model must be a torch.nn.Module, not {model!r}.")
        if loss_fn is not None and not callable(loss_fn):
            raise TypeError(f"loss_fn must be a function of the model and the batch, not {loss_fn!r}.")
        if type(loss_fn).__module__ == nn.MSELoss.__module__:
            raise TypeError(
                f"loss_fn gets the model, not its output. Pass `lambda model, x, y: {loss_fn}(model(x), y)`."
            )
        self._model, self._inner, self._loss_fn = model, unwrapped(model), loss_fn
        self._micro_batches = whole_number("micro_batches", micro_batches)
        self._replicas = Replicas(model)
        self._rows = RowCounter(on_ranks=self._replicas.ranks is not None)
        if self._replicas.sharded and needs_closure(without_accelerate(optimizer, "optimizer")):
            raise ValueError(f"{type(optimizer).__name__} needs whole parameters, but these are sharded. Use DDP.")
        super().__init__(
            [model],
            optimizer,
            None if self._replicas.ranks is None else Team(self._replicas.ranks),
            self._replicas.shards,
            precision=precision,
            max_grad_norm=max_grad_norm,
            loss_scale=loss_scale,
            scheduler=scheduler,
            spike_threshold=spike_threshold,
            max_skips=max_skips,
            local_norm=local_norm,
            log=log,
        )
        self._replicas.equalise_(self._own.parameters())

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
        counts = (
            self._own.ranks.gather(len(parts)) if self._own.ranks is not None and self._replicas.fsdp else [len(parts)]
        )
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

    def _loss(self, batch: Batch, device: torch.device, precision: torch.dtype | None) -> Loss:
        args, kwargs = batch
        with autocast(device, precision):
            result = (
                self._model(*args, **kwargs) if self._loss_fn is None else self._loss_fn(self._model, *args, **kwargs)
            )
        return read_loss(result, device, batch, self._inner, self._signature)

    def _produce(
        self,
        work: Parts,
        params: Sequence[Tensor],
        scale: Tensor | None,
        precision: torch.dtype | None,
        tracer: Tracer | None = None,
    ) -> Produced:
        replicas, ranks, device = self._replicas, self._own.ranks, self._own.device()
        parts = list(enumerate(work))
        if ranks is None:
            parts = [part for part in parts if part[1][1]]
        wide = WideGradients(params) if len(parts) > 1 and not replicas.fsdp and needs_wide_sums(params) else None
        held = functools.partial(replicas.held_gradients, params)
        keep_graph = (len(parts) > 1 or self._own.by_closure) and any(map(has_history, tensors_in(work)))
        self._rows.begin_step(len(parts))
        total = Accumulation(
            [part for _, part in parts], self._rows, scale, device, held, wide, ranks, keep_graph=keep_graph
        )
        if ranks is not None:
            replicas.begin(params, len(parts))
        for position, (index, (batch, _)) in enumerate(parts, start=1):
            if tracer is not None:
                tracer.begin_micro_batch(index)
            with contextlib.nullcontext() if ranks is None else replicas.micro_batch(last=position == len(parts)):
                total.add(functools.partial(self._loss, batch, device, precision))
        if ranks is not None:
            replicas.finish(params)
        return Produced(total.loss, total.count)

    def _recover(self) -> None:
        self._replicas.recover()
