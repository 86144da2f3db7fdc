"""Notices ranks that do not share the work: all train on the same rows, or each trains a model of its own."""

import os
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from surestep.distributed.checksums import balanced, checksum, has_plain_bits, holder_of, is_balanced
from surestep.distributed.ranks import RankLayout, world_size
from surestep.loss.weights import Weight
from surestep.runtime.findings import Findings

_IN_A_ROW = 3  # A model that starts at zero has the same first losses on any rows.

# Returns tensors that differ between ranks with different rows.
Evidence = Callable[[], Sequence[Tensor]]


def tell_if_left_out(layout: RankLayout, findings: Findings) -> None:
    launched = os.environ.get("WORLD_SIZE", "")
    if layout.ranks.group is None and (size := world_size() or (launched.isdecimal() and int(launched))) > 1:
        findings.add(
            "no_ddp",
            f"This is one of {size} processes, but the model is under neither DDP nor FSDP2. Each process trains a "
            "model of its own, and all write to the log and the checkpoint that they are given. Call "
            "torch.distributed.init_process_group(), and wrap the model in DistributedDataParallel. If that is "
            'as you mean it, pass checks={"no_ddp": None}.',
        )


class SameBatch:
    """Looks at a run's first steps, until the ranks' rows have differed once."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._left = _IN_A_ROW

    def note_for_verdict(self, evidence: Evidence | None, layout: RankLayout, like: Tensor) -> Weight:
        if not self._left:
            return 0.0
        if evidence is None or not (tensors := evidence()) or not all(map(has_plain_bits, tensors)):
            return 1.0
        return balanced([(checksum(tensor), holder_of(None, layout).coefficient) for tensor in tensors], like)

    def note(self, total: float, is_skipped: bool, dtype: torch.dtype) -> None:
        if not self._left or is_skipped:
            return
        if not is_balanced(total, dtype):
            self._left = 0
            return
        self._left -= 1
        if not self._left:
            self._findings.add(
                "same_batch",
                f"All replicas had the same batch in each of {_IN_A_ROW} steps, so they only repeat one rank's work. "
                "Give each its own rows, as DistributedSampler does, or its own seed.",
            )
