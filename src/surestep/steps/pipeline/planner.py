"""Finds out, and remembers, what shapes cross the stage boundaries for a given batch."""

import functools
import hashlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from surestep.distributed.stages import Topology
from surestep.loss.batches import FILLER, Parts
from surestep.runtime.trees import tensors_in
from surestep.steps.pipeline.wire import Specs, specs_of

# Per micro-batch: its rows, and the specs of its inputs.
Outline = tuple[tuple[int, Specs], ...]
# From a stage's index, a micro-batch's index and the specs that the stage receives: the specs that it sends.
Probe = Callable[[int, int, Specs], Specs]

_PLANS_KEPT = 1024


class Plan(NamedTuple):
    """A replica with fewer micro-batches than another repeats its first one, as a filler."""

    rows: list[int]
    # Per boundary, per micro-batch.
    boundaries: list[list[Specs]]
    # A whole batch's rows and target elements, averaged over the replicas.
    mean_rows: float
    mean_last_inputs: float  # The elements of the last input if they are integers, as labels are.
    mean_targets: float = 0.0


class Planner:
    def __init__(self, topology: Topology, stages: int) -> None:
        self._topology, self._stages = topology, stages
        self._host = topology.everyone.on_host()
        self._plans: dict[Any, Plan] = {}
        self._all_see_inputs: bool | None = None

    def plan(self, parts: Parts, variant: Any, probe: Probe) -> Plan:
        """Return the plan for a batch. Shapes may depend on `variant` too."""
        topology, pipeline = self._topology, self._topology.pipeline
        outline = tuple((rows, specs_of(list(tensors_in(batch.args)))) for batch, rows in parts)
        has_inputs = all(specs for _, specs in outline)
        targets = sum(_likely_count(target) for batch, _ in parts for target in list(tensors_in(batch.kwargs))[:1])
        if self._all_see_inputs is None:
            self._all_see_inputs = topology.replicas == 1 and len(set(self._host.gather(outline))) == 1 and has_inputs
        key: Any = outline
        if not self._all_see_inputs:  # Then only the first stages know the shapes, and must tell the others.
            own = [_digest(outline) if pipeline.rank == 0 else 0, targets if pipeline.rank == pipeline.size - 1 else 0]
            digests, all_targets = self._host.stack(torch.tensor(own, dtype=torch.int64, device="cpu")).t().tolist()
            key, targets = tuple(digests), sum(all_targets)
        elif not has_inputs:
            raise ValueError("This rank got the inputs in the first step, so it needs them in every step. Pass them.")
        if (key, variant) not in self._plans:
            if len(self._plans) == _PLANS_KEPT:
                del self._plans[next(iter(self._plans))]
            self._plans[key, variant] = self._new_plan(outline, probe)
        return self._plans[key, variant]._replace(mean_targets=targets / topology.replicas)

    def _new_plan(self, own: Outline, probe: Probe) -> Plan:
        pipeline = self._topology.pipeline
        found = self._host.gather((pipeline.members[0], pipeline.rank, own))
        outlines = {first: outline for first, rank, outline in found if rank == 0}
        if not all(specs for outline in outlines.values() for _, specs in outline):
            raise ValueError("The first stage got no input tensor. Call step(*inputs, target=...) on its rank.")
        count, mine = max(map(len, outlines.values())), pipeline.members[0]
        padded = {first: [*outline, *[outline[0]] * (count - len(outline))] for first, outline in outlines.items()}
        # Sharded stages gather weights in every forward, so all replicas probe the same micro-batches.
        kinds = list(zip(*padded.values(), strict=True))
        samples = {kind: kinds.index(kind) for kind in kinds}
        received: dict[Any, Specs] = dict.fromkeys(samples, ())
        boundaries = []
        for stage in range(self._stages - 1):
            is_own = stage % pipeline.size == pipeline.rank
            run = functools.partial(_probe_all, probe, stage, samples if is_own else {}, received)
            received = self._host.gather(self._host.together(run))[
                self._host.members.index(pipeline.members[stage % pipeline.size])
            ]
            boundaries.append([received[kind] for kind in kinds])
        rows = [rows for rows, _ in outlines[mine]]
        total = sum(rows for outline in outlines.values() for rows, _ in outline)
        last_inputs = (specs[-1] for outline in outlines.values() for _, specs in outline)
        labels = sum(math.prod(shape) for shape, dtype in last_inputs if not dtype.is_floating_point)
        return Plan(rows + [FILLER] * (count - len(rows)), boundaries, total / len(outlines), labels / len(outlines))


def _likely_count(target: torch.Tensor) -> int:
    """A floating-point target's last dimension holds classes or features, which a count seldom includes."""
    return target.shape[:-1].numel() if target.is_floating_point() and target.dim() > 1 else target.numel()


def _probe_all(probe: Probe, stage: int, samples: dict[Any, int], received: dict[Any, Specs]) -> dict[Any, Specs]:
    return {kind: probe(stage, index, received[kind]) for kind, index in samples.items()}


def _digest(outline: Outline) -> int:
    return int.from_bytes(hashlib.blake2b(repr(outline).encode(), digest_size=7).digest(), "little")
