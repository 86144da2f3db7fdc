"""The guarded step for a model that is cut into stages over several ranks."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from surestep.diagnose.replay import Pass
from surestep.distributed.collective_trace import PeerFailed
from surestep.distributed.strategies.pipeline import Pipeline
from surestep.distributed.ties import Ties
from surestep.engine.report import StepReport
from surestep.engine.scales import LossScale
from surestep.guard.options import GuardOptions
from surestep.loss.batches import Batch, MicroBatches, lengths_in, split, unmarked, with_rows
from surestep.loss.counting import LossCounter
from surestep.loss.weighting import BatchLoss
from surestep.optim.muon import Muon
from surestep.optim.roles import ends_of, merged, roles_in
from surestep.optim.soap import SOAP
from surestep.plugins.step_logger import LogTarget
from surestep.runtime.arguments import whole_number
from surestep.runtime.wrappers import unwrapped
from surestep.steps.accumulation import WideGradients, needs_wide_sums
from surestep.steps.base import Step
from surestep.steps.padding import Padding
from surestep.steps.pipeline import placement
from surestep.steps.pipeline.evaluation import evaluate
from surestep.steps.pipeline.keywords import Keywords
from surestep.steps.pipeline.losses import StageLosses
from surestep.steps.pipeline.model_stage import ModelStage
from surestep.steps.pipeline.passes import TrainingHooks
from surestep.steps.pipeline.runner import Runner
from surestep.steps.pipeline.streams import StageStreams

_SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero-bubble")


class PipelineStep(Step):
    """`TrainStep` over `torch.distributed.pipelining`: one global norm, one verdict and one report on all ranks.

    Args:
        stages: This rank's module, or its list of modules: rank r of n holds stages r, r + n, and so on. A stage
            returns a tensor or a tuple of them, and may be wrapped by DDP or FSDP2.
        optimizer: An optimizer of this rank's parameters, or a list of them.
        loss_fn: `loss_fn(output, target)` returns a mean over the rows, a `Loss`, or a dict with terms or metrics.
            The target defaults to the batch's `labels`. Without it, the output is the loss, or has a `.loss`.
        schedule: "gpipe" or "1f1b" for one stage per rank; "interleaved" or "zero-bubble" for any number.
        mesh: A `DeviceMesh` with a dimension named "pp"; the others hold replicas. Default: one pipeline of all ranks.
        tied: Groups of parameter names that are one weight across stages. `split_model`'s stages need none.
        precision: "fp32", or "bf16" or "fp16" for autocast.
        loss_scale: A scale object, a number or a tensor. "fp16" defaults to `DynamicScale()`.
        micro_batches: How many micro-batches each batch is split into, by rows.
        max_grad_norm: The global gradient norm to clip to. None does not clip.
        scheduler: A learning-rate scheduler or a list of them, stepped after every applied update.
        spike_threshold: Also skip a step whose gradient norm reaches this number or, with "auto", five times its
            recent level.
        max_skips: More skips in a row raise a `DivergenceError`; None never does.
        local_norm: Report the gradient norm of each trainable tensor, or with "group" of each parameter group.
        log: A JSON Lines file to append a row per step to.
        checks: "warn" of mistakes that stay finite, "raise" the warning, or None; or a dict of those by check.
        ema: The decay of a moving average of the weights and buffers, such as 0.999. `averaged()` swaps it in.
        rollback: Keep snapshots in host memory, and go back to a good one when the weights are damaged.
    """

    def __init__(
        self,
        stages: nn.Module | Sequence[nn.Module],
        optimizer: Optimizer | Sequence[Optimizer],
        loss_fn: Callable[[Any, Any], Any] | None = None,
        *,
        schedule: str = "1f1b",
        mesh: Any = None,
        tied: Iterable[Sequence[str]] = (),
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
    ) -> None:
        modules: list[Any] = list(stages) if isinstance(stages, list | tuple | nn.ModuleList) else [stages]
        if not modules or not all(isinstance(module, nn.Module) for module in modules):
            raise TypeError(f"stages must be this rank's module, or a list of its modules, not {stages!r}.")
        if schedule not in _SCHEDULES:
            raise ValueError(f"schedule must be one of {', '.join(map(repr, _SCHEDULES))}, not {schedule!r}.")
        if loss_fn is not None and not callable(loss_fn):
            raise TypeError(f"loss_fn must be a function of the last stage's output and the target, not {loss_fn!r}.")
        self._schedule = schedule
        self._micro_batches = _checked_count(micro_batches)
        strategy = Pipeline(modules, mesh)
        topology = strategy.topology
        self._strategy = strategy
        self._topology = topology
        self._shards = strategy.shards
        everyone = topology.everyone
        pipeline = topology.pipeline
        options = GuardOptions(
            max_grad_norm, loss_scale, scheduler, spike_threshold, max_skips, local_norm, log, checks, ema, rollback
        )
        everyone.together(lambda: self._set_up(modules, optimizer, strategy, precision, options))
        everyone.together(self._check_stages)
        names = self._training.names
        tensors = names.tensors().values()
        counts, widths = zip(*everyone.gather((len(modules), len(tensors))), strict=True)
        if len(set(counts)) > 1:
            raise ValueError(f"Every rank must hold equally many stages, but they hold {list(counts)}.")
        self._last = len(modules) * pipeline.size - 1
        self._stages = {pipeline.rank + i * pipeline.size: _without_ddp(module) for i, module in enumerate(modules)}
        everyone.together(lambda: placement.check_order(self._stages, pipeline))
        placement.warn_of_other_stages_weights(modules, names.outside().values())
        if schedule == "zero-bubble":
            # The split backward looks for weights among the module's parameters, and silently misses resharded ones.
            for sharded in self._shards.modules:
                sharded.set_reshard_after_forward(False, recurse=False)
        names.tell_stages_apart(list(self._stages), pipeline)
        self._find_the_head()
        ties = Ties(zip(names.prefixes, modules, strict=True), self._training.optimizers, tied, pipeline)
        names.aliases = ties.aliases
        for soap in (each for each in self._training.optimizers if isinstance(each, SOAP)):
            soap.keep_apart(ties.holders)
        strategy.connect(list(tensors), ties, max(widths), self._training.device())
        self._keywords = Keywords(self._stages, loss_fn is not None, pipeline)
        arguments = weakref.WeakMethod(self._arguments)  # A cycle would keep the step's memory past its last use.
        self._runner = Runner(self._training, topology, self._stages, schedule, loss_fn, self._keywords, arguments)
        self._counter = LossCounter(self._training.findings, self._runner.where, on_ranks=strategy.data_ranks > 1)
        self._streams = StageStreams(topology, strategy.data_ranks)

    @property
    def micro_batches(self) -> int:
        """How many micro-batches each batch is split into. It may be set between steps, alike on all ranks."""
        return self._micro_batches

    @micro_batches.setter
    def micro_batches(self, count: int) -> None:
        self._micro_batches = _checked_count(count)
        self._checks.inspect_next_step()  # The loss may not bear the new split.

    def _find_the_head(self) -> None:
        """Tell Muon which layer is the whole model's head. It has taken each stage's last layer for that."""
        roles = {index: roles_in(stage) for index, stage in self._stages.items()}
        own = {index: found.outline for index, found in roles.items()}
        outlines = {index: outline for found in self._topology.pipeline.gather(own) for index, outline in found.items()}
        ends = ends_of([outlines[index] for index in sorted(outlines)])
        takes_muon = merged(found.sorted(ends_model=ends[index]) for index, found in roles.items())
        for optimizer in self._training.optimizers:
            if isinstance(optimizer, Muon):
                optimizer.sort_again(takes_muon)

    def _check_stages(self) -> None:
        if self._training.by_closure:
            name = type(self._training.optimizers[0]).__name__
            raise ValueError(f"{name} needs all parameters on each rank. Use TrainStep with DDP.")
        if self._training.device().type == "meta" and isinstance(unwrapped(self._training.modules[0]), ModelStage):
            raise ValueError("These stages are on the meta device. Fill them first, with surestep.load_weights.")
        if len(self._training.modules) > 1 and self._schedule in ("gpipe", "1f1b"):
            raise ValueError(
                f'schedule={self._schedule!r} runs one stage per rank. Use "interleaved" or "zero-bubble".'
            )
        if self._schedule == "zero-bubble" and self._training.names.outside():
            raise ValueError(
                'schedule="zero-bubble" trains only the stages\' own parameters. Move the others into a stage.'
            )
        self._strategy.check_wrappers(self._training.parameters())

    def __call__(self, /, *inputs: Any, target: Any = None, **batch: Any) -> StepReport:
        """Take one step. With replicas, each pipeline trains on the batch that its own ranks pass.

        Args:
            *inputs: The first stage's arguments. Other ranks may pass them too.
            target: What `loss_fn` gets beside the output, on the last stage's rank. Other ranks may pass it too.
            **batch: Keywords, such as a tokenizer's output, of which each stage gets those that it takes. All ranks of
                a pipeline pass the same ones.
        """
        return self._run(lambda: self._micro_batches_of(self._keywords.batch(inputs, target, batch)))

    def _micro_batches_of(self, batch: Batch) -> MicroBatches:
        micro_batches = split(batch, self._micro_batches if lengths_in(batch) else 1)
        self._tell_of_lists(batch, micro_batches)
        return [(unmarked(micro_batch), rows) for micro_batch, rows in micro_batches]

    def accumulate(self, batches: Iterable[Any]) -> StepReport:
        """Take one step on micro-batches of any shapes.

        Args:
            batches: Each a tuple `(*inputs, target)` or a dict of keywords.
        """

        def given_micro_batches() -> MicroBatches:
            items = [] if isinstance(batches, Tensor | Mapping) else list(batches)
            if not items:
                raise ValueError("accumulate takes a list of micro-batches, each a tuple (*inputs, target) or a dict.")
            return [(unmarked(batch), rows) for batch, rows in with_rows(list(map(self._keywords.from_item, items)))]

        return self._run(given_micro_batches)

    @torch.inference_mode(False)
    def evaluate(self, batches: Iterable[Any], *, grad: bool = False) -> dict[str, float]:
        """Return the exact means of the loss and the metrics over these batches and all replicas, in evaluation mode.

        Args:
            batches: Each a tuple `(*inputs, target)` or a dict of keywords. All ranks of a pipeline pass equally many.
                Rows that a loader repeats to give all replicas equally many count once.
            grad: Enable gradients, for a loss that differentiates the last stage. Nothing changes either way.
        """
        if isinstance(batches, Tensor | Mapping):
            raise TypeError("evaluate takes an iterable of batches. For one batch, pass a list that holds it.")
        with contextlib.closing(Padding(batches, self._strategy.data_ranks > 1).batches()) as items:
            split = ((self._micro_batches_of(self._keywords.from_item(item)), has_weight) for item, has_weight in items)
            micro_batches = self._streams.for_each(split, self._training.device())
            return self._engine.lock.run(
                False, evaluate, self._training, self._runner, self._precision, micro_batches, grad
            )

    def _arguments(self, index: int, received: tuple[Tensor, ...], batch: Batch) -> tuple[Any, ...]:
        """Return a stage's positional arguments."""
        if index == 0:
            return batch.args
        # The layers of a Sequential hand a tuple on as one value.
        if len(received) > 1 and isinstance(unwrapped(self._stages[index]), nn.Sequential):
            return (received,)
        return received

    def _produce(self, run: Pass) -> BatchLoss:
        with self._streams.in_place(run.step, self._training.device()):
            return self._run_stages(run)

    def _run_stages(self, run: Pass) -> BatchLoss:
        runner = self._runner
        micro_batches, params, scale, precision, *_ = run
        stage_error = runner.stage_error(run.is_distributed)
        if run.split_error is not None:
            stage_error.note(run.split_error)
        if (plan := runner.plan(micro_batches, precision, stage_error)) is None:
            if run.is_distributed:
                raise PeerFailed
            runner.raise_on_all(stage_error)
            raise AssertionError("There is a plan unless a rank has failed.")
        sums_here = len(plan.rows) > 1 and not self._shards.modules
        wide = WideGradients(params) if sums_here and needs_wide_sums(params) else None
        losses = StageLosses(self._training, self._checks, self._topology, plan, scale, self._counter)

        def after_backward() -> None:
            if wide is not None:
                wide.absorb(1.0)
            if len(plan.rows) > 1:
                self._shards.widen_gradients()

        self._strategy.share_buffers()
        hooks = TrainingHooks(run.before_micro_batch, losses.join_count_average, after_backward)
        runner.run(micro_batches, plan, precision, stage_error, losses.weighted, hooks)
        if wide is not None:
            wide.release()
        self._strategy.reduce_gradients(params)
        try:
            self._strategy.ties.sum_gradients_()
        except ValueError as error:
            stage_error.note(error, 2 * self._last + 2)
        self._shards.reshard()
        if not run.is_distributed:
            runner.raise_on_all(stage_error)
        return losses.total()

    def _restore(self, loaded: dict[str, Any], only_weights: bool = False) -> None:
        super()._restore(loaded, only_weights)
        self._strategy.ties.equalise_(self._training.device())  # They may have been saved while they differed.


def _checked_count(count: int) -> int:
    if isinstance(count, str) and count == "auto":
        raise ValueError('A pipeline needs a number of micro-batches to fill its stages, not "auto".')
    return whole_number("micro_batches", count)


def _without_ddp(module: nn.Module) -> nn.Module:
    if isinstance(module, DistributedDataParallel):
        return module.module
    holds_ddp = any(isinstance(inner, DistributedDataParallel) for inner in module.modules())
    return unwrapped(module) if holds_ddp else module
