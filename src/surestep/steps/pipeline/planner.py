"""Finds out, and remembers, what shapes cross the stage boundaries for a given batch."""

import hashlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from surestep.distributed.messages import Announcer
from surestep.distributed.stages import Topology
from surestep.loss.batches import FILLER, Parts
from surestep.runtime.trees import tensors_in
from surestep.steps.pipeline.keywords import checksum_of_keywords, inputs_in
from surestep.steps.pipeline.wire import Specs, specs_of

# Per micro-batch: its rows, and the specs of its inputs.
Outline = tuple[tuple[int, Specs], ...]
# From a stage's index and the specs that it receives for some micro-batches: those that it sends, or None on an error.
Probe = Callable[[int, dict[int, Specs]], dict[int, Specs] | None]

_PLANS_KEPT = 1024
_OTHER_BATCH = (
    "This rank's batch differs from rank {}'s. All ranks of a pipeline must pass the same keywords, with the same "
    "values. If they shuffle the data, give each DataLoader a generator of its own, with the same seed."
)
_OTHER_ROWS = (
    "The last stage's micro-batches have {} rows, but the first stage's have {}. Pass the target that goes with the "
    "first rank's inputs."
)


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
    """A step's errors go to `fail`, and all ranks have learned of one if there is no plan."""

    def __init__(self, topology: Topology, stages: int) -> None:
        self._topology, self._stages = topology, stages
        self.host = topology.everyone.on_host()
        self.announcer = Announcer(self.host, topology.pipeline)
        self._plans: dict[Any, Plan] = {}

    def plan(self, parts: Parts, variant: Any, probe: Probe, fail: Callable[[Exception], object]) -> Plan | None:
        """Return the plan for a batch, which has no parts if this rank has failed. Shapes may depend on `variant` too.

        The first rank's batch decides, so that the ranks keep step even if the others' batches are wrong.
        """
        topology, pipeline = self._topology, self._topology.pipeline
        outline = tuple((rows, specs_of(list(inputs_in(batch)))) for batch, rows in parts)
        is_sound = bool(parts)
        if is_sound and pipeline.rank == 0 and not all(specs for _, specs in outline):
            is_sound = False
            fail(ValueError("The first stage got no input tensor. Call step(*inputs, target=...) on its rank."))
        own_checksum = checksum_of_keywords(parts)
        key = _digest((pipeline.members[0], outline)) if pipeline.rank == 0 else 0
        key, checksum, may_start = self.announcer.announce((key, own_checksum, is_sound))
        if is_sound and may_start and checksum != own_checksum:
            is_sound = False
            fail(ValueError(_OTHER_BATCH.format(pipeline.members[0])))
        is_last = pipeline.rank == pipeline.size - 1
        targets = sum(_likely_count(t) for batch, _ in parts if is_last for t in list(tensors_in(batch.kwargs))[:1])
        if topology.copies:
            own = torch.tensor([key * (pipeline.rank == 0), targets, not is_sound], dtype=torch.int64, device="cpu")
            key, targets, failures = self.host.total(own).tolist()
            may_start = not failures
        if not may_start:
            return None
        if (plan := self._plans.get((key, variant))) is None:
            if (plan := self._new_plan(outline if is_sound else None, probe)) is None:
                return None
            if len(self._plans) == _PLANS_KEPT:
                del self._plans[next(iter(self._plans))]
            self._plans[key, variant] = plan
        if is_sound and is_last and targets and not _has_the_rows(outline, plan):
            rows = [
                [rows for rows in each if rows is not FILLER] for each in ([rows for rows, _ in outline], plan.rows)
            ]
            fail(ValueError(_OTHER_ROWS.format(*rows)))
        return plan._replace(mean_targets=targets / topology.replicas)

    def _new_plan(self, own: Outline | None, probe: Probe) -> Plan | None:
        pipeline = self._topology.pipeline
        found = self.host.gather((pipeline.members[0], pipeline.rank, own))
        if any(outline is None for _, _, outline in found):
            return None
        outlines = {first: outline for first, rank, outline in found if rank == 0 and outline}
        count, mine = max(map(len, outlines.values())), pipeline.members[0]
        padded = {first: [*outline, *[outline[0]] * (count - len(outline))] for first, outline in outlines.items()}
        # Sharded stages gather weights in every forward, so all replicas probe the same micro-batches.
        kinds = list(zip(*padded.values(), strict=True))
        samples = {kinds.index(kind) for kind in kinds}
        received: dict[int, Specs] = dict.fromkeys(sorted(samples), ())
        boundaries = []
        for stage in range(self._stages - 1):
            sent: dict[int, Specs] | None = {}
            if stage % pipeline.size == pipeline.rank:
                sent = probe(stage, received)
            if None in (all_sent := self.host.gather(sent)):
                return None
            received = all_sent[self.host.members.index(pipeline.members[stage % pipeline.size])] or {}
            boundaries.append([received[kinds.index(kind)] for kind in kinds])
        rows = [rows for rows, _ in outlines[mine]]
        total = sum(rows for outline in outlines.values() for rows, _ in outline)
        last_inputs = (specs[-1] for outline in outlines.values() for _, specs in outline)
        labels = sum(math.prod(shape) for shape, dtype in last_inputs if not dtype.is_floating_point)
        return Plan(rows + [FILLER] * (count - len(rows)), boundaries, total / len(outlines), labels / len(outlines))


def _has_the_rows(own: Outline, plan: Plan) -> bool:
    """Whether the last rank's targets go with the first one's inputs. Alone, they need not have a row per input."""
    planned, found = [rows for rows in plan.rows if rows is not FILLER], [rows for rows, _ in own]
    return found == planned if own[0][1] else len(found) == len(planned) or found == [1]


def _likely_count(target: torch.Tensor) -> int:
    """A floating-point target's last dimension holds classes or features, which a count seldom includes."""
    return target.shape[:-1].numel() if target.is_floating_point() and target.dim() > 1 else target.numel()


def _digest(value: object) -> int:
    """It is short enough to be added up over many ranks."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=6).digest(), "little")
