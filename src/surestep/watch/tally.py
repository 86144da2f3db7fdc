"""Counts a watched optimizer's steps for the summary, and tells of the first that was not finite."""

import collections
import math

from surestep.engine.explanation import CAUSES
from surestep.engine.plugin import Plugin
from surestep.engine.record import StepRecord
from surestep.engine.state import TrainingState
from surestep.engine.suspects import Suspects
from surestep.runtime.text import listing
from surestep.watch.output import Totals

_REMEDIES = {
    "loss": "Look for NaN in the batch, for a log, root or division at zero, and for too high a learning rate.",
    "gradient": "Look for a root, norm or power at zero, and for a where() that hides a NaN.",
    "update": "Look for a huge value in the batch, and for too high a learning rate.",
}


class Tally(Plugin):
    name = "non_finite"

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._unread: collections.deque[tuple[Totals, Suspects, str]] = collections.deque()

    def expect(self, totals: Totals, suspects: Suspects, place: str) -> None:
        self._unread.append((totals, suspects, place))

    def on_record(self, record: StepRecord) -> None:
        totals, suspects, place = self._unread.popleft()
        totals.steps += 1
        totals.not_finite += bool(record.overflow)
        totals.skipped += bool(record.skipped)
        if not record.skipped:
            totals.last_loss = record.loss
            totals.first_loss = record.loss if math.isnan(totals.first_loss) else totals.first_loss
        cause = record._replace(skipped=True).cause if record.overflow else None
        is_probing = cause == "gradient" and record.scale_can_fall  # That is how a GradScaler finds its scale.
        if cause is None or is_probing or not self.training.findings.wants(self.name):
            return
        culprits = [] if cause == "loss" else suspects.culprits(cause, self.training.names)
        reason = "the optimizer's update overflowed" if cause == "update" else CAUSES[cause]
        self.training.findings.add(
            self.name,
            f"Step {self.training.counter.steps} is the first that was not finite ({place}): {reason}"
            f"{f', in {listing(culprits)}' if culprits else ''}. {_REMEDIES.get(cause, _REMEDIES['gradient'])} "
            + ("It was skipped." if record.skipped else "With --guard, such a step is skipped."),
        )
