"""The guarded step on one device, or on replicas and shards of one model."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surestep._torch.autograd import has_history, next_node_number
from surestep.diagnose.audit import audit
from surestep.diagnose.replay import Pass
from surestep.distributed.replicas import Replicas
from surestep.guard.log import LogTarget
from surestep.guard.options import GuardOptions
from surestep.guard.report import StepReport
from surestep.guard.scales import LossScale
from surestep.loss.batches import FILLER, Batch, Parts, as_batch, doubt_about_rows, is_empty, repacked, with_rows
from surestep.loss.counting import Counter
from surestep.loss.reading import Call, LossResult, read_result
from surestep.loss.tally import Tally
from surestep.loss.weighting import BatchLoss, backward_alone
from surestep.loss.weights import Weight
from surestep.runtime.arguments import whole_number
from surestep.runtime.text import place_of
from surestep.runtime.trees import tensors_in
from surestep.runtime.wrappers import unwrapped
from surestep.steps.accumulation import Accumulation
from surestep.steps.base import Step, autocast
from surestep.steps.evaluation import evaluate


class _HasTerms(Exception):
    """Leaves a step's first micro-batch before its backward, since the terms must be counted first."""


class TrainStep(Step):
    """Forward, backward, verdict and update. A step that is not finite is skipped and leaves no trace.

    Args:
        model: A module, plain, compiled, or wrapped by DDP, FSDP2 or Accelerate.
        optimizer: Any torch optimizer, or a list of them. With ours and fused ones, the host never waits.
        loss_fn: `loss_fn(model, *args, **kwargs)` returns a mean over the rows, a `Loss`, or a dict with terms or
            metrics. Without it, the model's output is the loss, or has a `.loss`.
        precision: "fp32", or "bf16" or "fp16" for autocast.
        max_grad_norm: The global norm to clip to; None turns clipping off. Closure optimizers are never clipped.
        loss_scale: A scale object, a number or a tensor. "fp16" defaults to `DynamicScale()`.
        micro_batches: How many parts each batch is split into, by rows.
        scheduler: A scheduler or a list of them, stepped after every applied update.
        spike_threshold: Also skip a step whose norm reaches this number or, with "auto", five times the recent level.
        max_skips: More skips in a row raise a `DivergenceError`; None never does.
        local_norm: Report the norm of each trainable tensor, or with "group" of each parameter group.
        log: A JSON Lines file to append a row per step to.
        checks: "warn" of mistakes that stay finite, "raise" the warning, or None; or a dict of those by check.
        ema: The decay of a moving average of the weights, such as 0.999. `averaged()` swaps it in.
        rollback: Keep snapshots in host memory, and go back to a good one when the weights are damaged.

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
        checks: str | Mapping[str, str | None] | None = "warn",
        ema: float | None = None,
        rollback: bool = False,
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
        options = GuardOptions(
            max_grad_norm, loss_scale, scheduler, spike_threshold, max_skips, local_norm, log, checks, ema, rollback
        )
        self._set_up([model], optimizer, self._replicas.layout, self._replicas.shards, precision, options)
        self._where = place_of(loss_fn or self._inner.forward)
        self._counter = Counter(self._core.findings, self._where, on_ranks=self._replicas.data_ranks > 1)
        self._has_terms = False
        is_wrapped = self._replicas.ranks.group is not None or self._replicas.sharded
        self._runs_alone = not (is_wrapped or self._core.by_closure)
        if self._replicas.sharded and self._core.by_closure:
            raise ValueError(f"{type(optimizer).__name__} needs whole parameters, but these are sharded. Use DDP.")
        self._replicas.equalise_(self._core.parameters())

    def __call__(self, /, *args: Any, **kwargs: Any) -> StepReport:
        """Take one step on a batch."""
        return self._run(self._padded(self._split(self._batch(args, kwargs), self._micro_batches), self._micro_batches))

    def _batch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        lone_mapping = self._loss_fn is None and len(args) == 1 and not kwargs and isinstance(args[0], Mapping)
        # A tokenizer's output names the model's arguments.
        if lone_mapping and self._signature is not None and next(iter(args[0]), None) in self._signature.parameters:
            return as_batch(args[0], self._signature)
        return Batch(args, kwargs)

    def accumulate(self, batches: Iterable[Any]) -> StepReport:
        """Take one step on micro-batches of any shapes: each a tuple of arguments, a dict of keywords, or one value.

        A mean loss is weighted by the length of the micro-batch's first tensor, unless it is a `Loss` with a count.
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
        return parts + [(parts[0][0], FILLER)] * (count - len(parts)) if self._replicas.fsdp else parts

    @functools.cached_property
    def _signature(self) -> inspect.Signature | None:
        try:
            return inspect.signature(
                self._inner.forward if self._loss_fn is None else functools.partial(self._loss_fn, None)
            )
        except (TypeError, ValueError):
            return None

    def _forward(self, batch: Batch, device: torch.device, precision: torch.dtype | None) -> LossResult:
        args, kwargs = batch
        with autocast(device, precision):
            result = (
                self._model(*args, **kwargs) if self._loss_fn is None else self._loss_fn(self._model, *args, **kwargs)
            )
        return read_result(result, device, self._core.findings, Call(batch, self._inner, self._signature))

    def _produce(self, run: Pass) -> BatchLoss:
        if self._runs_alone and len(run.parts) == 1 and run.parts[0][1] and run.before_part is None:
            return self._produce_in_one_piece(run)
        # Ranks must meet in every part, but one process can leave out those that are empty.
        on_ranks = self._replicas.ranks.group is not None
        used = {index: part for index, part in enumerate(run.parts) if on_ranks or not is_empty(*part)}
        self._replicas.begin(run.params, len(used))
        if len(used) < 2:
            return self._accumulate(run, used, None)
        spare = repacked(list(used.values()))
        if not self._has_terms:
            with contextlib.suppress(_HasTerms):
                return self._accumulate(run, used, None)
            self._replicas.shards.reset()
            run.rewind(self._core.device())
            used = dict(zip(used, repacked(spare), strict=True))
        return self._accumulate(run, used, self._count_terms(run, dict(zip(used, spare, strict=True))))

    def _produce_in_one_piece(self, run: Pass) -> BatchLoss:
        """One part on one process. A bare mean then needs no counting, which would cost a small step 4%."""
        ((batch, rows),), device = run.parts, self._core.device()
        first_node, result = next_node_number(), self._forward(batch, device, run.precision)
        loss = result.terms.get("")
        if loss is None or loss.source or loss.count is not None or result.metrics or self._core.checks.is_looking:
            return self._accumulate(run, {0: (batch, rows)}, None, (first_node, result))
        return BatchLoss(backward_alone(loss, run.scale, False, device), float(rows))

    def _begin_counting(self, parts: Parts) -> None:
        is_alone = len(parts) < 2 and self._replicas.ranks.size == 1
        doubt = None if is_alone else functools.partial(doubt_about_rows, parts)
        self._counter.begin_step([rows for _, rows in parts], doubt, thorough=self._core.checks.is_looking)

    def _count_terms(self, run: Pass, used: Mapping[int, tuple[Batch, int]]) -> Mapping[str, Weight] | None:
        """Run all parts forward only to count. Return None if the loss has no named terms after all."""
        device = self._core.device()
        tally = Tally(device)
        self._begin_counting(list(used.values()))
        with self._replicas.without_backward():
            for index, (batch, rows) in used.items():
                if run.before_part is not None:
                    run.before_part(index)
                result = self._forward(batch, device, run.precision)
                self._has_terms = result.is_named
                if not result.is_named:
                    break
                tally.add(result.terms, self._counter.counts(result.terms, batch, rows, device))
                del result  # Its graph goes with it.
        run.rewind(device)
        return self._core.term_counts(tally) if self._has_terms else None

    def _accumulate(
        self,
        run: Pass,
        used: Mapping[int, tuple[Batch, int]],
        term_counts: Mapping[str, Weight] | None,
        forwarded: tuple[int, LossResult] | None = None,
    ) -> BatchLoss:
        """`forwarded` is the first autograd node and the result of a lone part whose forward has run."""
        core, replicas, counter, device = self._core, self._replicas, self._counter, self._core.device()
        keep_graph = (len(used) > 1 or core.by_closure) and any(map(has_history, tensors_in(run.parts)))
        accumulation = Accumulation([rows for _, rows in used.values()], run, replicas, counter, device, keep_graph)
        accumulation.term_counts, tally = term_counts, Tally(device, replicas.ranks.size // replicas.data_ranks)
        self._begin_counting(list(used.values()))
        for position, (index, (batch, rows)) in enumerate(used.items(), start=1):
            if run.before_part is not None:
                run.before_part(index)
            with replicas.micro_batch(position == len(used)):
                first_node, result = forwarded or (next_node_number(), self._forward(batch, device, run.precision))
                counts = counter.counts(result.terms, batch, rows, device)
                if result.metrics:
                    tally.add(result.metrics, counter.metric_counts(result, counts, batch, rows, device))
                if result.is_named and term_counts is None and position == 1:
                    if len(used) > 1:
                        raise _HasTerms
                    (counted := Tally(device)).add(result.terms, counts)
                    accumulation.term_counts = core.term_counts(counted)
                if core.checks.is_looking:
                    core.checks.look_at_loss(result, self._where)
                accumulation.add(result.terms, counts, rows, first_node, last=position == len(used))
                del result  # A kept graph goes with it.
        accumulation.finish()
        replicas.finish(run.params)
        return accumulation.total(tally.rows)

    @torch.inference_mode(False)
    def audit(self, /, *args: Any, **kwargs: Any) -> list[str]:
        """Measure whether splitting this batch, or the loss scale, changes the gradient, and whether it replays.

        Return a sentence for each fault, so an empty list if all is well. Nothing changes.
        """
        batch = self._batch(args, kwargs)
        return self._core.turns.take(False, audit, self._core, self._produce, self._recover, batch, self._micro_batches)

    @torch.inference_mode(False)
    def evaluate(self, batches: Iterable[Any], *, grad: bool = False) -> dict[str, float]:
        """Return the exact means of the loss and the metrics over these batches and all ranks, in evaluation mode.

        Args:
            batches: Each a tuple of arguments, a dict of keywords, or one value, as for `accumulate`.
            grad: Enable gradients, for a loss that differentiates the model. Nothing changes either way.
        """
        if isinstance(batches, Tensor | Mapping):
            raise TypeError("evaluate takes an iterable of batches. For one batch, pass a list that holds it.")
        forward = functools.partial(self._forward, device=self._core.device(), precision=self._precision)
        parts = self._evaluated_parts(batches)
        return self._core.turns.take(False, evaluate, self._core, self._replicas, forward, parts, grad, self._where)

    def _evaluated_parts(self, batches: Iterable[Any]) -> Iterator[tuple[Batch, int]]:
        for batch in (as_batch(item, self._signature) for item in batches):
            try:
                parts = self._split(batch, self._micro_batches)
            except ValueError:
                parts = with_rows([batch])
            yield from parts

    def _recover(self) -> None:
        self._replicas.recover()
