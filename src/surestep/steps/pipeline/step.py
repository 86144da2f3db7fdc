"""The guarded step for a model that is cut into stages over several ranks."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from surestep._torch.ddp import ddp_broadcast_buffers
from surestep._torch.tensors import is_dtensor
from surestep.diagnose.replay import Pass
from surestep.distributed.collective_trace import PeerFailed
from surestep.distributed.dtensors import device_of
from surestep.distributed.fsdp import FsdpModules
from surestep.distributed.ranks import Copies, RankLayout
from surestep.distributed.replicas import ddp_modules, model_order
from surestep.distributed.stages import Topology
from surestep.distributed.ties import Ties
from surestep.engine.options import GuardOptions
from surestep.engine.report import StepReport
from surestep.engine.scales import LossScale
from surestep.guard.log import LogTarget
from surestep.loss.batches import Batch, Parts, with_rows
from surestep.loss.counting import Counter
from surestep.loss.weighting import BatchLoss
from surestep.optim.muon import Muon
from surestep.optim.roles import ends_of, merged, roles_in
from surestep.runtime.arguments import whole_number
from surestep.runtime.trees import tensors_in
from surestep.runtime.wrappers import unwrapped
from surestep.steps.accumulation import WideGradients, needs_wide_sums
from surestep.steps.base import Step
from surestep.steps.pipeline import placement
from surestep.steps.pipeline.evaluation import evaluate
from surestep.steps.pipeline.keywords import Keywords
from surestep.steps.pipeline.losses import StageLosses
from surestep.steps.pipeline.model_stage import ModelStage
from surestep.steps.pipeline.passes import Training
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

    The other options are `TrainStep`'s.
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
        self._micro_batches = whole_number("micro_batches", micro_batches)
        self._shards = FsdpModules(modules)
        self._in_model_order = model_order(modules)
        self._topology = topology = Topology(mesh, device_of(modules))
        everyone = topology.everyone
        pipeline = topology.pipeline
        options = GuardOptions(
            max_grad_norm, loss_scale, scheduler, spike_threshold, max_skips, local_norm, log, checks, ema, rollback
        )
        rank_layout = RankLayout(everyone, pipeline.size, pipeline.rank)
        everyone.together(lambda: self._set_up(modules, optimizer, rank_layout, self._shards, precision, options))
        self._ddp = everyone.together(lambda: ddp_modules(modules))
        everyone.together(self._check_stages)
        names = self._core.names
        tensors = names.tensors().values()
        counts, widths = zip(*everyone.gather((len(modules), len(tensors))), strict=True)
        if len(set(counts)) > 1:
            raise ValueError(f"Every rank must hold equally many stages, but they hold {list(counts)}.")
        self._last = len(modules) * pipeline.size - 1
        self._stages = {pipeline.rank + i * pipeline.size: _without_ddp(module) for i, module in enumerate(modules)}
        everyone.together(lambda: placement.check_order(self._stages, pipeline))
        placement.tell_of_other_stages_weights(modules, names.outside().values())
        if schedule == "zero-bubble":
            # The split backward looks for weights among the module's parameters, and silently misses resharded ones.
            for sharded in self._shards.modules:
                sharded.set_reshard_after_forward(False, recurse=False)
        names.tell_stages_apart(list(self._stages), pipeline)
        self._find_the_head()
        self._ties = Ties(zip(names.prefixes, modules, strict=True), self._core.optimizers, tied, pipeline)
        names.aliases = self._ties.aliases
        copies = Copies(topology.copies[0], frozenset(map(id, tensors))) if topology.copies else None
        self._core.rank_layout = rank_layout._replace(
            width=max(widths), ties=self._ties.holders, copies=copies, later_ties=self._ties.later
        )
        for ranks in topology.copies:
            ranks.copy_from_first_(tensor for tensor in tensors if not is_dtensor(tensor))
        self._ties.equalise_(self._core.device())
        self._keywords = Keywords(self._stages, loss_fn is not None, pipeline)
        arguments = weakref.WeakMethod(self._arguments)  # A cycle would keep the step's memory past its last use.
        self._runner = Runner(self._core, topology, self._stages, schedule, loss_fn, self._keywords, arguments)
        self._counter = Counter(self._core.findings, self._runner.where, on_ranks=self._runner.data_ranks > 1)
        self._streams = StageStreams(topology, self._runner.data_ranks)

    def _find_the_head(self) -> None:
        """Muon has taken each stage's last layer for the head."""
        roles = {index: roles_in(stage) for index, stage in self._stages.items()}
        own = {index: found.outline for index, found in roles.items()}
        outlines = {index: outline for found in self._topology.pipeline.gather(own) for index, outline in found.items()}
        ends = ends_of([outlines[index] for index in sorted(outlines)])
        takes_muon = merged(found.sorted(ends_model=ends[index]) for index, found in roles.items())
        for optimizer in self._core.optimizers:
            if isinstance(optimizer, Muon):
                optimizer.sort_again(takes_muon)

    def _check_stages(self) -> None:
        if self._core.by_closure:
            raise ValueError(
                f"{type(self._core.optimizers[0]).__name__} needs all parameters on each rank. Use TrainStep with DDP."
            )
        if self._core.device().type == "meta" and isinstance(unwrapped(self._core.modules[0]), ModelStage):
            raise ValueError("These stages are on the meta device. Fill them first, with surestep.load_weights.")
        if len(self._core.modules) > 1 and self._schedule in ("gpipe", "1f1b"):
            raise ValueError(
                f'schedule={self._schedule!r} runs one stage per rank. Use "interleaved" or "zero-bubble".'
            )
        if self._schedule == "zero-bubble" and self._core.names.outside():
            raise ValueError(
                'schedule="zero-bubble" trains only the stages\' own parameters. Move the others into a stage.'
            )
        self._topology.check_sharding(self._core.parameters())
        for ddp in self._ddp:
            if ddp.process_group.size() != self._topology.replicas:
                raise ValueError(
                    'DDP spans other ranks than this stage\'s replicas. Pass a mesh, and wrap over its "dp".'
                )

    def __call__(self, /, *inputs: Any, target: Any = None, **batch: Any) -> StepReport:
        """Take one step. The first stage's rank needs `inputs`, the last one's `target`, and every rank may pass both.

        Each stage also gets those keywords of `batch` that it takes, such as a tokenizer's output. All ranks of a
        pipeline pass the same ones. With replicas, each pipeline trains on the batch that its own ranks pass.
        """
        return self._run(lambda: self._parts_of(self._keywords.batch(inputs, target, batch)))

    def _parts_of(self, batch: Batch) -> Parts:
        return self._split(batch, self._micro_batches if any(t.dim() for t in tensors_in(batch)) else 1)

    def accumulate(self, batches: Iterable[Any]) -> StepReport:
        """Take one step on micro-batches of any shapes, each a tuple `(*inputs, target)` or a dict of keywords."""

        def parts() -> Parts:
            if isinstance(batches, Tensor | Mapping) or not (items := list(batches)):
                raise ValueError("accumulate takes a list of micro-batches, each a tuple (*inputs, target) or a dict.")
            return with_rows(list(map(self._keywords.from_item, items)))

        return self._run(parts)

    @torch.inference_mode(False)
    def evaluate(self, batches: Iterable[Any], *, grad: bool = False) -> dict[str, float]:
        """Return the exact means of the loss and the metrics over these batches and all replicas, in evaluation mode.

        Args:
            batches: Each a tuple `(*inputs, target)` or a dict of keywords. All ranks of a pipeline pass equally many.
            grad: Enable gradients, for a loss that differentiates the last stage. Nothing changes either way.
        """
        if isinstance(batches, Tensor | Mapping):
            raise TypeError("evaluate takes an iterable of batches. For one batch, pass a list that holds it.")
        split = (self._parts_of(self._keywords.from_item(item)) for item in batches)
        parts = self._streams.for_each(split, self._core.device())
        return self._core.lock.run(False, evaluate, self._core, self._runner, self._precision, parts, grad)

    def _arguments(self, index: int, received: tuple[Tensor, ...], batch: Batch) -> tuple[Any, ...]:
        if index == 0:
            return batch.args
        # The layers of a Sequential hand a tuple on as one value.
        return (
            (received,) if len(received) > 1 and isinstance(unwrapped(self._stages[index]), nn.Sequential) else received
        )

    def _produce(self, run: Pass, refusal: Exception | None = None) -> BatchLoss:
        with self._streams.in_place(run.step, self._core.device()):
            return self._run_stages(run, refusal)

    def _run_stages(self, run: Pass, refusal: Exception | None) -> BatchLoss:
        core = self._core
        runner = self._runner
        (parts, params, scale, precision, *_) = run
        stage_error = runner.stage_error(run.is_shared)
        if refusal is not None:
            stage_error.note(refusal)
        if (plan := runner.plan(parts, precision, stage_error)) is None:
            if run.is_shared:
                raise PeerFailed
            runner.raise_on_all(stage_error)
            raise AssertionError("There is a plan unless a rank has failed.")
        sums_here = len(plan.rows) > 1 and not self._shards.modules
        wide = WideGradients(params) if sums_here and needs_wide_sums(params) else None
        losses = StageLosses(core, self._topology, plan, scale, self._counter, runner.data_ranks)

        def after_backward() -> None:
            if wide is not None:
                wide.absorb(1.0)
            if len(plan.rows) > 1:
                self._shards.widen_gradients()

        for ddp in self._ddp:
            ddp_broadcast_buffers(ddp)
        runner.run(
            parts,
            plan,
            precision,
            stage_error,
            losses.weighted,
            Training(run.before_part, losses.keep_up, after_backward),
        )
        if wide is not None:
            wide.release()
        if self._topology.copies:
            self._topology.average_(self._in_model_order(params))
        try:
            self._ties.sum_gradients_()
        except ValueError as error:
            stage_error.note(error, 2 * self._last + 2)
        self._shards.reshard()
        if not run.is_shared:
            runner.raise_on_all(stage_error)
        return losses.total()

    def _keep_up(self, run: Pass, error: Exception) -> None:
        if self._runner.has_disconnected:
            raise error
        if run.parts:
            return super()._keep_up(run, error)
        try:
            with torch.enable_grad():
                self._produce(run, error)
        except PeerFailed:
            self._core.failures.is_known = True

    def _restore(self, loaded: dict[str, Any], only_weights: bool = False) -> None:
        super()._restore(loaded, only_weights)
        self._ties.equalise_(self._core.device())  # They may have been saved while they differed.

    def _recover(self) -> None:
        self._shards.reset()


def _without_ddp(module: nn.Module) -> nn.Module:
    if isinstance(module, DistributedDataParallel):
        return module.module
    return (
        unwrapped(module) if any(isinstance(inner, DistributedDataParallel) for inner in module.modules()) else module
    )
