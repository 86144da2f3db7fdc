"""What a check is given, and when."""

from collections.abc import Sequence

from torch import Tensor

from surestep.engine.plugin import Plugin
from surestep.engine.record import StepRecord
from surestep.engine.state import TrainingState


class Check(Plugin):
    """The base of all checks: a plug-in that `Checks` calls now and then, until it has reported its finding."""

    follows_from: tuple[str, ...] = ()  # Checks whose finding would explain this one's.
    needs_every_step = False

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self.forget_history()

    def report(self, message: str, flag: Tensor | bool = True) -> None:
        """Report this check's finding if `flag` is set, unless a check in `follows_from` has explained it."""
        findings = self.training.findings
        if not findings.has_told(*self.follows_from):
            findings.add_if(flag, self.name, message)

    def forget_history(self) -> None:
        """Called at the start, and when a checkpoint was loaded."""

    def on_loss(self, loss: Tensor, where: str) -> None:
        """Called before backward, in the steps that are inspected."""

    def on_gradients(self, step: int, live: Sequence[Tensor]) -> None:
        """Called before the update, in the steps that are inspected. `live` are the parameters with a gradient."""

    def on_inspection_end(self) -> None:
        """Called when the next step is not inspected."""

    def on_records(self, rows: Sequence[StepRecord]) -> None:
        """Called now and then, with the records of all steps since the last call."""
