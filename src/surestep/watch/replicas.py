"""Compares the first two ranks of a watched script, without a collective: they may take different steps."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from surestep._torch.ddp import reduced_by_ddp
from surestep._torch.modules import all_modules
from surestep._torch.tensors import is_dtensor
from surestep.distributed.checksums import checksum, has_plain_bits
from surestep.distributed.ranks import world_size
from surestep.distributed.store_notes import StoreNotes
from surestep.engine.plugin import Plugin, Produced
from surestep.engine.state import TrainingState
from surestep.plugins.checks.base import sample
from surestep.plugins.checks.runner import Checks
from surestep.runtime.text import place_of

_FIRST_STEPS = 3  # A model that starts at zero has the same first losses on any rows.
_TENSORS = 8
_MOST_UNREAD = 16
_NO_DDP = (
    "Each process trains a model of its own in the step at {}. Call torch.distributed.init_process_group(), and wrap "
    "the model in DistributedDataParallel."
)


class _Note(NamedTuple):
    key: str
    step: int
    loss: str
    weights: str


def ddp_of(training: TrainingState) -> DistributedDataParallel | None:
    """Return a DDP over all ranks that holds the trained weights."""
    found = (module for module in all_modules(training.modules) if isinstance(module, DistributedDataParallel))
    return next((ddp for ddp in found if ddp.process_group.size() == world_size()), None)


class Replicas(Plugin):
    """In the first steps and at the looks, the host waits for a loss and a checksum."""

    def __init__(self, training: TrainingState, checks: Checks, notes: StoreNotes, rank: int) -> None:
        super().__init__(training)
        self._checks = checks
        self._notes = notes
        self._rank = rank
        self._unread: collections.deque[_Note] = collections.deque(maxlen=_MOST_UNREAD)
        self._has_ddp = False
        self._began_alike = False
        self._same_losses = 0
        self._place = ""

    def before_update(self, produced: Produced, live: Sequence[Tensor]) -> None:
        step = self.training.steps + 1
        if self._rank > 1 or (step > _FIRST_STEPS and not self._checks.is_looking):
            return
        self._place = place_of()
        if world_size() <= 1:
            self.training.findings.add("no_ddp", _NO_DDP.format(self._place))
        elif params := self._replicated():
            key = self._notes.key_for(f"{self._place}/{sum(param.numel() for param in params)}/{step}")
            weights = [int(checksum(sample(param))) for param in params[:: len(params) // _TENSORS + 1]]
            note = _Note(key, step, repr(float(produced.loss.loss)), str(weights))
            if self._rank:
                self._notes.leave(key, f"{note.loss};{note.weights}")
            else:
                self._unread.append(note)
                self.compare()

    def _replicated(self) -> list[Tensor]:
        params = self.training.parameters()
        if any(map(is_dtensor, params)):
            return []
        ddp = ddp_of(self.training)
        self._has_ddp = ddp is not None
        if ddp is not None:
            reduced = set(map(id, reduced_by_ddp(ddp.module)))
            params = [param for param in params if id(param) in reduced]
        return [param for param in params if param.requires_grad and has_plain_bits(param)]

    def compare(self) -> None:
        """Judge the steps that rank 1 has reached too."""
        for note in list(self._unread):
            if (text := self._notes.read(note.key)) is not None:
                self._unread.remove(note)
                self._judge(note, *text.split(";"))

    def _judge(self, note: _Note, loss: str, weights: str) -> None:
        findings = self.training.findings
        self._began_alike |= note.step == 1 and weights == note.weights
        self._same_losses += note.step <= _FIRST_STEPS and loss == note.loss != "nan"
        if self._same_losses == _FIRST_STEPS and self._has_ddp:
            findings.add(
                "same_batch",
                f"Ranks 0 and 1 had the same loss in each of {_FIRST_STEPS} steps (at {self._place}), so they only "
                "repeat one rank's work. Give each its own rows, as DistributedSampler does, or its own seed.",
            )
        if weights != note.weights and self._has_ddp:
            findings.add(
                "replica_drift",
                f"Ranks 0 and 1 hold different weights in step {note.step} (at {self._place}), although the model is "
                "under DDP. Call the wrapper and not its .module, leave no_sync() for the last backward pass, and "
                "give all ranks the same learning rate.",
            )
        elif weights != note.weights and self._began_alike:  # Weights that differ from the start may be shards.
            findings.add("no_ddp", _NO_DDP.format(self._place))
