"""The guarded step for a model that is cut into stages over several ranks."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from surestep._torch.autograd import next_node_number
from surestep._torch.ddp import ddp_broadcast_buffers
from surestep._torch.modules import all_modules
from surestep._torch.tensors import is_dtensor
from surestep.diagnose.replay import Pass
from surestep.distributed.dtensors import device_of
from surestep.distributed.fsdp import FsdpModules
from surestep.distributed.ranks import Copies, RankLayout
from surestep.distributed.replicas import ddp_modules
from surestep.distributed.stages import Topology
from surestep.distributed.ties import Ties
from surestep.guard.buffers import BufferSnapshot
from surestep.guard.log import LogTarget
from surestep.guard.options import GuardOptions
from surestep.guard.report import StepReport
from surestep.guard.scales import LossScale
from surestep.loss.batches import Batch, Parts, with_rows
from surestep.loss.counting import Counter
from surestep.loss.weighting import BatchLoss
from surestep.optim.muon import Muon
from surestep.optim.roles import ends_of, merged, roles_in
from surestep.runtime.arguments import whole_number
from surestep.runtime.random_state import RandomState
from surestep.runtime.text import place_of
from surestep.runtime.trees import map_tensors, tensors_in
from surestep.runtime.wrappers import unwrapped
from surestep.steps.accumulation import WideGradients, needs_wide_sums
from surestep.steps.base import Step, autocast
from surestep.steps.pipeline import wire
from surestep.steps.pipeline.losses import StageLosses
from surestep.steps.pipeline.planner import Planner

if TYPE_CHECKING:
    from surestep.steps.pipeline.engine import Engine

_SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero-bubble")
_ENGINES_KEPT = 4


class PipelineStep(Step):
    """`TrainStep` over `torch.distributed.pipelining`: one global norm, one verdict and one report on all ranks.

    Args:
        stages: This rank's module, or its list of modules: rank r of n holds stages r, r + n, and so on. A stage
            returns a tensor or a tuple of them, and may be wrapped by DDP or FSDP2.
        optimizer: An optimizer of this rank's parameters, or a list of them.
        loss_fn: `loss_fn(output, target)` returns the mean over the rows, or `(sum, count)`. With None, the last
            stage's output is the loss.
        schedule: "gpipe" or "1f1b" for one stage per rank; "interleaved" or "zero-bubble" for any number.
        mesh: A `DeviceMesh` with a dimension named "pp"; the others hold replicas. Default: one pipeline of all ranks.
        tied: Groups of parameter names that are one weight across stages. `split_sequential`'s stages need none.

    The other options are `TrainStep`'s.
    """

    def __init__(
        self,
        stages: nn.Module | Sequence[nn.Module],
        optimizer: Optimizer | Sequence[Optimizer],
        loss_fn: Callable[[Any, Any], Any] | None,
        *,
        schedule: str = "1f1b",
        mesh: Any = None,
        tied: Iterable[Sequence[str]] = (),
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
        modules: list[Any] = list(stages) if isinstance(stages, list | tuple | nn.ModuleList) else [stages]
        if not modules or not all(isinstance(module, nn.Module) for module in modules):
            raise TypeError(f"stages must be this rank's module, or a list of its modules, not {stages!r}.")
        if schedule not in _SCHEDULES:
            raise ValueError(f"schedule must be one of {', '.join(map(repr, _SCHEDULES))}, not {schedule!r}.")
        self._loss_fn, self._schedule = loss_fn, schedule
        self._micro_batches = whole_number("micro_batches", micro_batches)
        self._shards = FsdpModules(modules)
        self._topology = topology = Topology(mesh, device_of(modules))
        everyone, pipeline = topology.everyone, topology.pipeline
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
        if schedule == "zero-bubble":
            # The split backward looks for weights among the module's parameters, and silently misses resharded ones.
            for sharded in self._shards.modules:
                sharded.set_reshard_after_forward(False, recurse=False)
        names.tell_stages_apart(list(self._stages), pipeline)
        self._find_the_head()
        self._ties = Ties(zip(names.prefixes, modules, strict=True), self._core.optimizers, tied, pipeline)
        names.aliases = self._ties.aliases
        copies = Copies(topology.copies[0], frozenset(map(id, tensors))) if topology.copies else None
        self._core.rank_layout = rank_layout._replace(width=max(widths), ties=self._ties.holders, copies=copies)
        for ranks in topology.copies:
            ranks.copy_from_first_(tensor for tensor in tensors if not is_dtensor(tensor))
        self._ties.equalise_(self._core.device())
        where = place_of(loss_fn or unwrapped(modules[-1]).forward)
        is_sharded = any(map(is_dtensor, tensors))
        self._data_ranks = self._shards.data_ranks() if is_sharded else topology.replicas
        self._counter = Counter(self._core.findings, where, on_ranks=self._data_ranks > 1)
        self._planner = Planner(topology, self._last + 1)
        self._engines: dict[Any, Engine] = {}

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

    def __call__(self, *inputs: Any, target: Any = None) -> StepReport:
        """Take one step. The first stage's rank needs `inputs`, the last one's `target`, and every rank may pass both.

        With replicas, each pipeline trains on the batch that its own ranks pass.
        """
        batch = Batch(inputs, {"target": target})
        return self._run(self._split(batch, self._micro_batches if any(t.dim() for t in tensors_in(batch)) else 1))

    def accumulate(self, batches: Iterable[Sequence[Any]]) -> StepReport:
        """Take one step on micro-batches of any shapes, each a tuple `(*inputs, target)`."""
        items = list(batches)
        if not items or not all(isinstance(item, tuple | list) and item for item in items):
            raise ValueError("accumulate takes a list of micro-batches, each a tuple (*inputs, target).")
        return self._run(with_rows([Batch(tuple(item[:-1]), {"target": item[-1]}) for item in items]))

    def _arguments(self, index: int, received: tuple[Tensor, ...], batch: Batch) -> tuple[Any, ...]:
        if index == 0:
            return batch.args
        # The layers of a Sequential hand a tuple on as one value.
        return (
            (received,) if len(received) > 1 and isinstance(unwrapped(self._stages[index]), nn.Sequential) else received
        )

    def _forward(self, index: int, received: tuple[Tensor, ...], batch: Batch, device: torch.device) -> Any:
        output = self._stages[index](*_moved(self._arguments(index, received, batch), device))
        if index == self._last:
            return output if self._loss_fn is None else self._loss_fn(output, _moved(batch.kwargs["target"], device))
        tensors = tuple(output) if isinstance(output, tuple | list) else (output,)
        if not tensors or not all(isinstance(tensor, Tensor) and not is_dtensor(tensor) for tensor in tensors):
            raise TypeError(
                f"Stage {index} must return a plain tensor or a tuple of them, not {type(output).__name__}."
            )
        return tensors

    def _probe(
        self, parts: Parts, precision: torch.dtype | None, index: int, part: int, specs: wire.Specs
    ) -> wire.Specs:
        device, batch = self._core.device(), parts[part if part < len(parts) else 0][0]

        def attempt(integer: int) -> wire.Specs:
            buffers, random = BufferSnapshot(all_modules(self._core.modules)), RandomState.capture(device)
            try:
                with autocast(device, precision):
                    received = wire.constants(specs, device, integer)
                    return wire.specs_of(self._forward(index, received, map_tensors(Tensor.clone, batch), device))
            finally:
                self._shards.reset()
                buffers.restore()
                random.restore(device)

        if all(dtype.is_floating_point for _, dtype in specs):
            return attempt(0)
        try:
            return attempt(0)  # Any table has a row 0,
        except (RuntimeError, ValueError, AssertionError):
            return attempt(1)  # but lengths must be positive.

    def _engine(self, wires: tuple[wire.Specs, ...], micro_batches: int) -> "Engine":
        from surestep.steps.pipeline.engine import Engine

        # Every rank of a pipeline keeps the same engines, since they are built together.
        found = self._engines.pop((wires, micro_batches), None)
        if found is None:
            found = Engine(
                self._stages, wires, micro_batches, self._schedule, self._topology.pipeline, self._core.device()
            )
        self._engines[wires, micro_batches] = found
        if len(self._engines) > _ENGINES_KEPT:
            del self._engines[next(iter(self._engines))]
        return found

    def _produce(self, run: Pass) -> BatchLoss:
        parts, params, scale, precision, *_ = run
        device = self._core.device()
        plan = self._planner.plan(parts, precision, functools.partial(self._probe, parts, precision))
        split_backward = self._schedule == "zero-bubble"
        wires = tuple(wire.wire_for(boundary, always_flat=split_backward) for boundary in plan.boundaries)
        sums_here = len(plan.rows) > 1 and not self._shards.modules
        wide = WideGradients(params) if sums_here and needs_wide_sums(params) else None
        losses = StageLosses(self._core, self._topology, plan, scale, self._counter, self._data_ranks)

        def forward(index: int, part: int, arrived: Sequence[Tensor]) -> Any:
            if run.before_part is not None:
                run.before_part(part)
            received = wire.unpack(arrived, plan.boundaries[index - 1][part]) if index else ()
            anchor = wire.anchor_in(arrived) if index and split_backward else None
            batch, first_node = parts[part if part < len(parts) else 0][0], next_node_number()
            with autocast(device, precision):
                result = self._forward(index, received, batch, device)
            if index < self._last:
                if wire.specs_of(result) != plan.boundaries[index][part]:
                    raise ValueError(f"The shapes that stage {index} returns must depend on its inputs' shapes alone.")
                return wire.pack(result, wires[index], anchor)
            return losses.weighted(result, batch, part, first_node)

        def after_backward() -> None:
            if wide is not None:
                wide.absorb(1.0)
            if len(plan.rows) > 1:
                self._shards.widen_gradients()

        for ddp in self._ddp:
            ddp_broadcast_buffers(ddp)
        self._engine(wires, len(plan.rows)).run(forward, after_backward)
        if wide is not None:
            wide.release()
        self._topology.average_(params)
        self._ties.sum_gradients_()
        self._shards.reshard()
        return losses.total()

    def _recover(self) -> None:
        self._engines.clear()
        self._shards.reset()


def _without_ddp(module: nn.Module) -> nn.Module:
    if isinstance(module, DistributedDataParallel):
        return module.module
    return (
        unwrapped(module) if any(isinstance(inner, DistributedDataParallel) for inner in module.modules()) else module
    )


def _moved(value: Any, device: torch.device) -> Any:
    return (
        value
        if device.type == "cpu"
        else map_tensors(lambda tensor: tensor.to(device, non_blocking=tensor.is_pinned()), value)
    )
