"""Finds out, and remembers, what shapes cross the stage boundaries for a given batch."""

import hashlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from surestep.distributed.stages import Announcer, Topology
from surestep.loss.batches import FILLER, Batch, MicroBatches
from surestep.runtime.trees import tensors_in
from surestep.steps.pipeline.keywords import checksum_of_keywords, inputs_in
from surestep.steps.pipeline.wire import Specs, specs_of

# Per micro-batch: its rows, and the specs of its inputs.
InputSpecs = tuple[tuple[int, Specs], ...]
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
    """The rows and shapes of a step's micro-batches, as all ranks of a pipeline have agreed on them.

    A replica with fewer micro-batches than another repeats its first one, as a filler.
    """

    rows: list[int]
    # Per boundary, per micro-batch.
    boundaries: list[list[Specs]]
    # A whole batch's rows and target elements, averaged over the replicas.
    mean_rows: float
    mean_last_inputs: float  # The elements of the last input if they are integers, as labels are.
    mean_targets: float


class _Shapes(NamedTuple):
    """One pipeline's share of a plan. It is kept apart, since many replicas seldom repeat all their shapes at once."""

    rows: list[int]
    boundaries: list[list[Specs]]
    last_inputs: int


class _Sums(NamedTuple):
    """What the replicas add up before each step."""

    failures: int
    new_shapes: int
    rows: int
    last_inputs: int
    targets: int
    # The pipelines with more micro-batches than the most in the previous step, and with as many.
    with_more: int
    with_as_many: int


class Planner:
    """Agrees with the other ranks on each batch's `Plan`, running the stages to find shapes that are new.

    With `has_collectives`, a stage's forward makes collectives with its replicas, so all of them probe together.
    """

    def __init__(self, topology: Topology, stages: int, has_collectives: bool) -> None:
        self._topology = topology
        self._stages = stages
        self._has_collectives = has_collectives
        self.host = topology.everyone.on_host()
        self._own_hosts = topology.pipeline.on_host() if topology.copies else self.host
        self.announcer = Announcer(self.host, topology.pipeline)
        self._shapes: dict[Any, _Shapes] = {}
        self._largest_count = 0

    def plan(
        self, micro_batches: MicroBatches, variant: Any, probe: Probe, fail: Callable[[Exception], object]
    ) -> Plan | None:
        """Return the plan for a batch, or None if all ranks have learned of an error. Errors go to `fail`.

        A rank that has failed passes no micro-batches. Shapes may depend on `variant` too. The first rank's batch
        decides, so that the ranks keep step even if the others' batches are wrong.
        """
        topology = self._topology
        pipeline = self._topology.pipeline
        outline = tuple((rows, specs_of(list(inputs_in(batch)))) for batch, rows in micro_batches)
        is_valid = bool(micro_batches)
        if is_valid and pipeline.rank == 0 and not all(specs for _, specs in outline):
            is_valid = False
            fail(ValueError("The first stage got no input tensor. Call step(*inputs, target=...) on its rank."))
        own_checksum = checksum_of_keywords(micro_batches)
        key = _digest(outline) if pipeline.rank == 0 else 0
        key, checksum, may_start = self.announcer.announce((key, own_checksum, is_valid))
        if is_valid and may_start and checksum != own_checksum:
            is_valid = False
            fail(ValueError(_OTHER_BATCH.format(pipeline.members[0])))
        is_last = pipeline.rank == pipeline.size - 1
        targets = sum(
            _likely_count(t) for batch, _ in micro_batches if is_last for t in list(tensors_in(batch.kwargs))[:1]
        )
        shapes = self._shapes.get((key, variant))
        own = outline if is_valid else None
        sums = self._add_up(own, shapes is None, targets) if topology.copies else None
        if sums.failures if sums else not may_start:
            return None
        if sums.new_shapes if sums else shapes is None:
            if shapes is None or self._has_collectives:
                shapes = self._probed(own, probe)
            if topology.copies and self.host.largest(shapes is None):
                return None
            if shapes is not None:
                self._remember((key, variant), shapes)
        if shapes is None:
            return None
        if is_valid and is_last and targets and not _has_the_rows(outline, shapes.rows):
            fail(ValueError(_OTHER_ROWS.format([rows for rows, _ in outline], shapes.rows)))
        if sums is None:
            return Plan(shapes.rows, shapes.boundaries, sum(shapes.rows), shapes.last_inputs, targets)
        missing = self._largest_count - len(shapes.rows)
        means = (total / topology.replicas for total in (sums.rows, sums.last_inputs, sums.targets))
        boundaries = [boundary + boundary[:1] * missing for boundary in shapes.boundaries]
        return Plan(shapes.rows + [FILLER] * missing, boundaries, *means)

    def _remember(self, key: Any, shapes: _Shapes) -> None:
        self._shapes[key] = shapes
        if len(self._shapes) > _PLANS_KEPT:
            del self._shapes[next(iter(self._shapes))]

    def _add_up(self, own: InputSpecs | None, is_new: bool, targets: int) -> _Sums:
        """Sum this step's numbers over all ranks, and update the largest count of micro-batches."""
        leading = own if own and self._topology.pipeline.rank == 0 else ()
        rows = sum(rows for rows, _ in leading)
        count = len(leading)
        most = self._largest_count
        numbers = _Sums(own is None, is_new, rows, _last_inputs(leading), targets, count > most, 0 < count == most)
        sums = _Sums(*self.host.total(torch.tensor(numbers, dtype=torch.int64, device="cpu")).tolist())
        if sums.with_more or not sums.with_as_many:
            self._largest_count = self.host.largest(count)
        return sums

    def _probed(self, own: InputSpecs | None, probe: Probe) -> _Shapes | None:
        """Find the shapes at each boundary, by running the stages in turn on each distinct micro-batch."""
        pipeline = self._topology.pipeline
        hosts = self._own_hosts
        places = [hosts.members.index(member) for member in pipeline.members]
        outlines = hosts.gather(own)
        outline = outlines[places[0]]
        if None in outlines or not outline:
            return None
        samples = [outline.index(each) for each in outline]
        received: dict[int, Specs] | None = dict.fromkeys(self._with_those_of_replicas(samples), ())
        boundaries = []
        for stage in range(self._stages - 1):
            holder = stage % pipeline.size
            sent = probe(stage, received) if holder == pipeline.rank and received else None
            if (received := hosts.item_of(places[holder], sent)) is None:
                return None
            boundaries.append([received[sample] for sample in samples])
        return _Shapes([rows for rows, _ in outline], boundaries, _last_inputs(outline))

    def _with_those_of_replicas(self, samples: list[int]) -> list[int]:
        """Add the micro-batches that other replicas probe, if all must probe together."""
        if not self._has_collectives:
            return samples
        own = torch.tensor(
            [micro_batch in samples for micro_batch in range(self._largest_count)], dtype=torch.int64, device="cpu"
        )
        return [micro_batch for micro_batch, is_wanted in enumerate(self.host.total(own).tolist()) if is_wanted]


def batch_at(micro_batches: MicroBatches, index: int) -> Batch:
    """Return a plan's micro-batch, which may be a filler."""
    return micro_batches[index if index < len(micro_batches) else 0][0]


def _last_inputs(outline: InputSpecs) -> int:
    return sum(math.prod(shape) for shape, dtype in (specs[-1] for _, specs in outline) if not dtype.is_floating_point)


def _has_the_rows(own: InputSpecs, planned: list[int]) -> bool:
    """Whether the last rank's targets go with the first one's inputs. Alone, they need not have a row per input."""
    found = [rows for rows, _ in own]
    return found == planned if own[0][1] else len(found) == len(planned) or found == [1]


def _likely_count(target: torch.Tensor) -> int:
    """Guess how many items a loss on this target averages over.

    A floating-point target's last dimension holds classes or features, which a count seldom includes.
    """
    return target.shape[:-1].numel() if target.is_floating_point() and target.dim() > 1 else target.numel()


def _digest(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=6).digest(), "little")
