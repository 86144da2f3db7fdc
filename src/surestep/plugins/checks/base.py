"""What a check is given, and when."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from surestep.checkpoint.names import Names
from surestep.engine.schedules import Schedules
from surestep.runtime.findings import Findings


class Subject(NamedTuple):
    modules: Sequence[nn.Module]
    optimizers: Sequence[Optimizer]
    schedules: Schedules
    names: Names
    by_closure: bool


class Check:
    """Each method is called until the check has told its finding."""

    name: str
    follows_from: tuple[str, ...] = ()  # Checks whose finding would explain this one's.
    needs_every_step = False

    def __init__(self, subject: Subject, findings: Findings) -> None:
        self.subject = subject
        self._findings = findings
        self.forget_history()

    def tell(self, message: str, flag: Tensor | bool = True) -> None:
        if not self._findings.has_told(*self.follows_from):
            self._findings.add_if(flag, self.name, message)

    def forget_history(self) -> None:
        """Called at the start, and when a checkpoint was loaded."""

    def on_loss(self, loss: Tensor, where: str) -> None:
        """Called before backward, in the steps that are looked at."""

    def on_gradients(self, step: int, live: Sequence[Tensor]) -> None:
        """Called before the update, in the steps that are looked at. `live` are the parameters with a gradient."""

    def on_look_away(self) -> None:
        """Called when the next step is not looked at."""

    def on_rows(self, rows: Sequence[Mapping[str, float]]) -> None:
        """Called now and then, with the log's values for all steps since the last call."""
