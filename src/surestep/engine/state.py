"""What is being trained. Plug-ins and callers read it, and only the engine changes it."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surestep._torch.modules import all_modules, own_parameters
from surestep.checkpoint.names import Names
from surestep.distributed.dtensors import compute_device
from surestep.distributed.ranks import Ranks
from surestep.distributed.strategies.base import Strategy
from surestep.engine.open_step import OpenStep
from surestep.engine.optimizers import checked_optimizers, needs_closure, refuse_shared_parameters
from surestep.engine.scales import DynamicScale, FixedScale, as_scale
from surestep.engine.schedules import Schedules
from surestep.engine.skips import SkipCounter
from surestep.kernels import reference, wide_dtype
from surestep.runtime.findings import Findings
from surestep.runtime.text import listing
from surestep.runtime.wrappers import trained_parameters
from surestep.snapshot.module_state import ModuleState
from surestep.snapshot.snapshot import Part, Snapshot
from surestep.snapshot.training import Gradients, Modes, RandomStreams, Weights
from surestep.snapshot.writes import Comparison, ForwardWrites


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingState:
    """`modules` are the roots. `max_norm` is infinite without clipping, and `by_closure` is for L-BFGS and its kind.

    A run that `is_watched` belongs to a script that knows nothing of us, and steps its optimizer itself.
    """

    modules: Sequence[nn.Module]
    optimizers: Sequence[Optimizer]
    schedules: Schedules
    strategy: Strategy
    ranks: Ranks
    names: Names
    findings: Findings
    counter: SkipCounter
    writes: ForwardWrites
    step: OpenStep
    scale: FixedScale | DynamicScale | None
    max_norm: float
    local_norm: bool | str
    by_closure: bool
    is_watched: bool
    own_schedulers: Sequence[Any]  # Those that a watched script steps.

    @classmethod
    def of(
        cls,
        modules: Sequence[nn.Module],
        optimizer: Any,
        strategy: Strategy,
        findings: Findings,
        *,
        prefixes: list[str] | None,
        scheduler: Any,
        loss_scale: Any,
        max_grad_norm: float | None,
        max_skips: int | None,
        local_norm: bool | str,
        is_watched: bool = False,
        own_schedulers: Sequence[Any] = (),
    ) -> "TrainingState":
        optimizers = [optimizer] if is_watched else checked_optimizers(optimizer)
        by_closure = needs_closure(optimizers[0])
        schedules = Schedules(scheduler, optimizers)
        names = Names(modules, optimizers, prefixes)
        refuse_shared_parameters(optimizers, names)
        writes = ForwardWrites(functools.partial(_off_limits, strategy, optimizers if by_closure else ()))
        return cls(
            modules=modules,
            optimizers=optimizers,
            schedules=schedules,
            strategy=strategy,
            ranks=strategy.ranks,
            names=names,
            findings=findings,
            counter=SkipCounter(max_skips, names),
            writes=writes,
            step=OpenStep(modules, optimizers, writes),
            scale=None if loss_scale is None else as_scale(loss_scale),
            max_norm=math.inf if max_grad_norm is None or by_closure else float(max_grad_norm),
            local_norm=local_norm,
            by_closure=by_closure,
            is_watched=is_watched,
            own_schedulers=own_schedulers,
        )

    @property
    def steps(self) -> int:
        """It includes a step that the host has not read yet."""
        return self.counter.steps + self.counter.unread

    def parameters(self) -> list[Tensor]:
        return trained_parameters(self.optimizers)

    def all_parameters(self, modules: Sequence[nn.Module] | None = None) -> tuple[list[Tensor], list[Tensor]]:
        """Return the optimizers' parameters, and the others that are trainable or hold a gradient.

        `modules` are all those under the roots, if the caller has them at hand.
        """
        trained = self.parameters()
        owned = own_parameters(modules or all_modules(self.modules))
        known = set(map(id, trained))
        if known.issuperset(map(id, owned)):
            return trained, []
        others = {id(param): param for param in owned if id(param) not in known}
        return trained, [param for param in others.values() if param.requires_grad or param.grad is not None]

    def device(self) -> torch.device:
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                if group["params"]:
                    return compute_device(group["params"][0])
        # A pipeline stage may have nothing to train.
        return next(map(compute_device, self.names.tensors().values()), self.ranks.device)

    def loss_scale(self, device: torch.device) -> Tensor | None:
        return None if self.scale is None else reference.moved(self.scale.value, device, wide_dtype(device))

    def snapshot(self, *parts: Part) -> Snapshot:
        """Return a snapshot of all that forward is known to write, and of these parts."""
        return Snapshot(ModuleState(all_modules(self.modules), self.writes.tracked()), *parts)

    def lasting_snapshot(self, *parts: Part) -> Snapshot:
        """Like `snapshot`, for use after more of the user's code has run, whose changes to attributes must stay."""
        snapshot = self.snapshot(*parts)
        snapshot.forward.keep_for_later(only_buffers=False)
        return snapshot

    @contextlib.contextmanager
    def sandbox(self) -> Iterator[Snapshot]:
        """Let the model run without a trace, starting without gradients. Yield a snapshot of its beginning."""
        modules = all_modules(self.modules)
        trained = self.parameters()
        leaves = trained + own_parameters(modules)
        comparison = self.writes.compare(modules, trained)
        start = Snapshot(ModuleState(modules, comparison.tracked, all_attributes=True))
        parts: list[Part] = [
            RandomStreams.now(self.device(), exact=True),
            Modes(modules),
            Gradients(leaves, clones=self.ranks.group is not None),
            Weights([param for param in trained if self.by_closure and param.requires_grad], on_host=False),
        ]
        with start.plus(*parts):
            try:
                clear_gradients(leaves)
                yield start
            except BaseException:
                self.strategy.recover()
                raise
            self.learn_now(comparison, is_undone=True)

    @contextlib.contextmanager
    def without_open_step(self) -> Iterator[None]:
        """Show the modules as they were before an unfinished step, which may still be finished afterwards."""
        if not self.step.is_open or (start := self.step.start) is None:
            yield
            return
        with start.of_now():
            start.restore()
            yield

    def learn_now(self, comparison: Comparison, *, is_undone: bool) -> None:
        """End a comparison outside a step. The host waits."""
        flags = comparison.end(self.device())
        self.learn_from(comparison, [] if flags is None else flags.tolist(), is_undone=is_undone)

    def learn_from(self, comparison: Comparison, flags: Sequence[float], *, is_undone: bool) -> None:
        if (missed := self.writes.learn(comparison, flags)) and is_undone:
            prefixes = self.names.modules()
            names = [f"{prefixes.get(module, '')}.{name}".lstrip(".") for module, name in missed]
            self.findings.add(
                "unseen_forward",
                f"Forward wrote to {listing(names)} for the first time, in a pass that had to be undone. There was no "
                "copy yet, so that write stays; later ones are undone. To undo the first too, register a buffer.",
            )


def _off_limits(strategy: Strategy, solvers: Sequence[Optimizer]) -> list[Tensor]:
    """A solver moves its weights between two evaluations, and FSDP2 frees its whole copies."""
    return [param for param in trained_parameters(solvers) if param.requires_grad] + strategy.shards.gathered()


def clear_gradients(params: Sequence[Tensor]) -> None:
    for param in params:
        param.grad = None
