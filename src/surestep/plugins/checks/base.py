"""What a check is given, and when."""

from collections.abc import Sequence

from torch import Tensor

from surestep._torch.tensors import local_shard
from surestep.engine.plugin import Plugin
from surestep.engine.record import StepRecord
from surestep.engine.state import TrainingState
from surestep.kernels import layout
from surestep.plugins.checks.graph import LossGraph
from surestep.runtime.flags import Flag

_SAMPLE = 256


class Check(Plugin):
    """The base of all checks: a plug-in that `Checks` calls now and then, until it has reported its findings."""

    other_names: tuple[str, ...] = ()  # For findings that are silenced apart from `name`.
    follows_from: tuple[str, ...] = ()  # Checks whose finding would explain this one's.
    needs_every_step = False

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self.forget_history()

    def is_wanted(self) -> bool:
        findings = self.training.findings
        return findings.wants(self.name) or any(map(findings.wants, self.other_names))

    def report(self, message: str, flag: Flag = True, name: str | None = None) -> None:
        """Report a finding if `flag` is set, unless a check in `follows_from` has explained it."""
        findings = self.training.findings
        if not findings.has_told(*self.follows_from):
            findings.add_if(flag, name or self.name, message)

    def forget_history(self) -> None:
        """Called at the start, and when a checkpoint was loaded."""

    def on_loss(self, graph: LossGraph) -> None:
        """Called before backward, in the steps that are inspected."""

    def on_gradients(self, step: int, live: Sequence[Tensor]) -> None:
        """Called before the update, in the steps that are inspected. `live` are the parameters with a gradient."""

    def on_look(self, step: int, live: Sequence[Tensor]) -> None:
        """Like `on_gradients`, in only the first of the steps that are inspected in a row."""

    def on_inspection_end(self) -> None:
        """Called when the next step is not inspected."""

    def on_records(self, rows: Sequence[StepRecord]) -> None:
        """Called now and then, with the records of all steps since the last call."""

    def on_end(self, steps: int) -> None:
        """Called by a caller that knows that the run is over, so that a short one is judged too."""


def sample(tensor: Tensor, size: int = _SAMPLE) -> Tensor:
    """Return a view of about `size` real values from all over a tensor. The odd stride keeps them out of one column."""
    flat = layout.real_view(local_shard(tensor).detach()).reshape(-1)
    return flat[:: len(flat) // size | 1]
