"""Notices ranks that do not share the work: all train on the same rows, or each trains a model of its own."""

import os

from surestep.distributed.checksums import balanced, checksum, has_plain_bits, holder_of, is_balanced
from surestep.distributed.ranks import world_size
from surestep.engine.plugin import Plugin, Produced
from surestep.engine.record import StepRecord
from surestep.engine.state import TrainingState
from surestep.kernels import wide_dtype
from surestep.loss.weights import Weight

_IN_A_ROW = 3  # A model that starts at zero has the same first losses on any rows.


def tell_if_left_out(training: TrainingState) -> None:
    launched = os.environ.get("WORLD_SIZE", "")
    if training.ranks.group is None and (size := world_size() or (launched.isdecimal() and int(launched))) > 1:
        training.findings.add(
            "no_ddp",
            f"This is one of {size} processes, but the model is under neither DDP nor FSDP2. Each process trains a "
            "model of its own, and all write to the log and the checkpoint that they are given. Call "
            "torch.distributed.init_process_group(), and wrap the model in DistributedDataParallel. If that is "
            'as you mean it, pass checks={"no_ddp": None}.',
        )


class SameBatch(Plugin):
    """Looks at a run's first steps, until the ranks' rows have differed once."""

    name = "same_batch"

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._left = _IN_A_ROW

    def contribute(self, produced: Produced) -> Weight:
        if not self._left:
            return 0.0
        tensors = [] if produced.rows is None else produced.rows()
        if not tensors or not all(map(has_plain_bits, tensors)):
            return 1.0
        coefficient = holder_of(None, self.training.strategy.layout).coefficient
        return balanced([(checksum(tensor), coefficient) for tensor in tensors], produced.loss.loss)

    def on_record(self, record: StepRecord) -> None:
        if not self._left or record.skipped:
            return
        if not is_balanced(record.sums[self.name], wide_dtype(self.training.device())):
            self._left = 0
            return
        self._left -= 1
        if not self._left:
            self.training.findings.add(
                self.name,
                f"All replicas had the same batch in each of {_IN_A_ROW} steps, so they only repeat one rank's work. "
                "Give each its own rows, as DistributedSampler does, or its own seed.",
            )
