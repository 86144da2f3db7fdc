"""Finds the parameters and tensor attributes that forward writes, by comparing them before and after it."""

import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from surestep._torch.tensors import local_shard, versions
from surestep.distributed.checksums import has_plain_bits
from surestep.snapshot.copies import is_watched
from surestep.snapshot.fingerprints import differences, fingerprints
from surestep.snapshot.slots import Slot, Tracked, all_slots, is_parameter, tensors_at

_FIRST_UPDATES = 8
_PERIOD = 251  # A prime, so that it comes to meet a write with any other period.
# Bytes of provisional copies. A teacher is as large as its student, and a frozen base far larger than its adapters.
_FOR_TRAINED = 2**24
_FOR_FROZEN = 2**23  # On top of the trained parameters' size.
_AT_MOST = 2**28


def _address(tensor: Tensor) -> int:
    return local_shard(tensor).untyped_storage().data_ptr()


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(shard.numel() * shard.itemsize for shard in map(local_shard, filter(has_plain_bits, tensors)))


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, _address(tensor) == 0


def _smallest(slots: dict[Slot, list[Tensor]], budget: int) -> list[Slot]:
    sizes = sorted(((_size(tensors), slot) for slot, tensors in slots.items()), key=operator.itemgetter(0))
    totals = itertools.accumulate(size for size, _ in sizes)
    return [slot for (_, slot), total in zip(sizes, totals, strict=True) if total <= budget]


class Comparison:
    """Some slots before and after a pass. `tracked` is what a snapshot for this pass should cover."""

    def __init__(self, slots: dict[Slot, list[Tensor]], readable: list[Slot], tracked: Tracked) -> None:
        self.tracked = tracked
        self._slots = slots
        self._owners = [slot for slot in readable for _ in slots[slot]]
        self.tensors = [tensor for slot in readable for tensor in slots[slot]]
        self._left_out: set[int] = set()
        self.assigned: list[Slot] = []
        self._written: list[bool] = []
        self._versions = versions(self.tensors)
        self._layouts = list(map(_layout, self.tensors))
        self._before = fingerprints(self.tensors)

    def written_in_place(self) -> list[Tensor]:
        """Return the tensors whose version counters have moved, which a write through `.data` leaves alone."""
        moved = itertools.compress(self.tensors, map(operator.ne, self._versions, versions(self.tensors)))
        return [tensor for tensor in moved if id(tensor) not in self._left_out]

    def leave_out(self, tensors: Iterable[Tensor]) -> None:
        """Something other than forward has written to these."""
        self._left_out.update(map(id, tensors))

    def end(self, device: torch.device) -> Tensor | None:
        """Return flags on that device, if there are any, whose values `written` will need."""
        tensors = self.tensors
        self.assigned = [
            slot for slot, before in self._slots.items() if list(map(id, before)) != list(map(id, tensors_at(slot)))
        ]
        resized = list(map(operator.ne, self._layouts, map(_layout, tensors)))
        self._written = list(map(operator.or_, resized, map(operator.ne, self._versions, versions(tensors))))
        if any(resized) or not tensors:  # The fingerprints would not line up. A later comparison finds the rest.
            return None
        return differences(self._before, fingerprints(tensors), device)

    def written(self, flags: Sequence[float]) -> list[Slot]:
        """Return the slots whose tensors were changed in place."""
        indices = {
            *itertools.compress(self._before.owners, flags),
            *itertools.compress(itertools.count(), self._written),
        }
        return [self._owners[index] for index in sorted(indices) if id(self.tensors[index]) not in self._left_out]


class ForwardWrites:
    """What forward was seen to write is kept like a buffer from then on.

    `off_limits` gives the tensors that a snapshot must leave alone, with all that shares their memory.
    """

    def __init__(self, off_limits: Callable[[], Collection[Tensor]]) -> None:
        self._off_limits = off_limits
        self._copied: dict[Slot, None] = {}
        self._assigned: dict[Slot, None] = {}
        self._nothing = Tracked()
        self._foreign: dict[int, Tensor] = {}
        self._steps = 0
        self._updates = 0

    @property
    def is_due(self) -> bool:
        """Whether the next step should compare."""
        return self._updates < _FIRST_UPDATES or not self._steps % _PERIOD

    def count_step(self, is_skipped: bool) -> None:
        self._steps += 1
        self._updates += not is_skipped

    def leave_to_others(self, params: Iterable[Tensor]) -> None:
        """Another optimizer trains these while our steps are open."""
        self._foreign |= {id(param): param for param in params}

    def tracked(self) -> Tracked:
        if not (self._copied or self._assigned):
            return self._nothing
        return Tracked(self._readable({slot: tensors_at(slot) for slot in self._copied}), list(self._assigned))

    def _readable(self, slots: dict[Slot, list[Tensor]]) -> list[Slot]:
        taken = {
            _address(tensor) for tensor in (*self._off_limits(), *self._foreign.values()) if has_plain_bits(tensor)
        }

        def is_readable(tensor: Tensor) -> bool:
            if not (has_plain_bits(tensor) and is_watched(tensor) and tensor.is_leaf):
                return False
            if tensor.is_floating_point() and tensor.itemsize == 1:  # Quantized weights.
                return False
            return _address(tensor) not in taken and _address(tensor) != 0  # Offloading may have freed its memory.

        return [slot for slot, tensors in slots.items() if tensors and all(map(is_readable, tensors))]

    def compare(self, modules: Sequence[nn.Module], trained: Sequence[Tensor]) -> Comparison:
        """Begin a comparison. Its snapshot copies the smallest tensors too, so that a first write can be undone."""
        slots = {slot: tensors_at(slot) for slot in all_slots(modules)}
        # An embedding with `max_norm` writes only once a row has grown, which no comparison may see in time.
        self._copied |= {(module, "weight"): None for module in modules if vars(module).get("max_norm") is not None}
        readable = self._readable(slots)
        known = [slot for slot in readable if slot in self._copied]
        unknown = [slot for slot in readable if slot not in self._copied]
        trainable = [param for param in trained if param.requires_grad]
        ids = set(map(id, trainable))
        own = {slot: slots[slot] for slot in unknown if id(slots[slot][0]) in ids}
        frozen = {slot: slots[slot] for slot in unknown if slot not in own}
        provisional = _smallest(own, _FOR_TRAINED) + _smallest(frozen, min(_size(trainable) + _FOR_FROZEN, _AT_MOST))
        attributes = [slot for slot in slots if not is_parameter(slot)]
        compared = {slot: slots[slot] for slot in unknown + attributes}
        return Comparison(compared, unknown, Tracked(known + provisional, attributes))

    def learn(self, comparison: Comparison, flags: Sequence[float]) -> list[Slot]:
        """Take in a comparison that has ended. Return the written slots that its snapshot had no copy of."""
        # FSDP2 swaps its parameters by itself.
        replaced = [slot for slot in comparison.assigned if is_parameter(slot)]
        written = comparison.written(flags) + self._readable({slot: tensors_at(slot) for slot in replaced})
        self._copied |= dict.fromkeys(written)
        self._assigned |= dict.fromkeys(slot for slot in comparison.assigned if not is_parameter(slot))
        covered = set(comparison.tracked.copied)
        return [slot for slot in dict.fromkeys(written) if slot not in covered]
