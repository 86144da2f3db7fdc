"""What the engine takes from its callers, and what it offers to plug-ins."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from surestep.engine.record import StepRecord
from surestep.engine.report import StepReport
from surestep.engine.state import TrainingState
from surestep.engine.statistics import Statistics
from surestep.loss.weighting import BatchLoss
from surestep.loss.weights import Weight
from surestep.runtime.flags import Flag
from surestep.snapshot.training import Table


class Produced(NamedTuple):
    """What a caller's forward and backward have left, besides the gradients in `.grad`."""

    loss: BatchLoss
    trained: Sequence[Tensor]
    others: Sequence[Tensor]  # The model's parameters that no optimizer holds.
    replay: Any = None  # Whatever the caller needs to run the batch again.
    rows: Callable[[], Sequence[Tensor]] | None = None  # Gives tensors that differ between ranks with other rows.
    scaled_by: float | None = None  # A framework's own loss scale, which it has taken out of the gradients.


class Rewind(NamedTuple):
    """A plug-in has put an earlier step's weights back. `notice` is raised if it `stops` the run, and else warned."""

    to_step: int
    reason: str
    notice: Exception
    stops: bool


class Plugin:
    """Runs beside the engine, and owns its state. The engine calls only the methods that a subclass overrides.

    They are listed in the order of a step.
    """

    name: str

    def __init__(self, training: TrainingState) -> None:
        self.training = training

    def obstacle(self) -> str | None:
        """Say why the weights in place may be neither trained, saved nor loaded, if so."""
        return None

    def before_snapshot(self) -> None:
        """The copies in the latest step's snapshot are about to be overwritten."""

    def on_begin(self) -> None:
        """The step's forward is about to run. In a user's loop, a step may begin more than once."""

    def contribute(self, produced: Produced) -> Weight:
        """On several ranks, give a number whose sum will be in `record.sums[self.name]`."""
        return 0.0

    def veto(self, grad_norm: Weight) -> Flag:
        """Return whether to skip a step whose numbers are all finite."""
        return False

    def before_update(self, produced: Produced, live: Sequence[Tensor]) -> None:
        """No weight has moved yet, so this may raise. `live` are the trained parameters that have a gradient."""

    def on_statistics(self, statistics: Statistics) -> None:
        """Like `before_update`, for the gradients' square sums."""

    def after_update(self, report: StepReport, skipped: Flag) -> None:
        """`skipped` is a tensor where only the device knows. The host must not wait for it."""

    def on_close(self) -> None:
        """The step was applied, skipped or given up."""

    def on_record(self, record: StepRecord) -> None:
        """The host has read a step, on an accelerator during the next one. Its scheduler has yet to step."""

    def on_failure(self) -> None:
        """The host has read a step in which some rank raised an error. It gets no record."""

    def wants_repair(self, is_saving: bool) -> bool:
        """Asked between steps. If so, the host waits for the latest step, and calls `repair`."""
        return False

    def repair(self, is_saving: bool) -> Rewind | None:
        """It may replay batches, and put other weights in place."""
        return None

    def on_rewind(self, rewind: Rewind) -> None:
        """Some plug-in's `repair` has put earlier weights back."""

    def tables(self) -> list[Table]:
        """Return the live state that belongs to the weights, and goes back with them."""
        return []

    def state_dict(self) -> dict[str, Any]:
        """Return this plug-in's entries of a checkpoint."""
        return {}

    def prepare_load(self, checkpoint: Mapping[str, Any]) -> Callable[[], None]:
        """Raise if the checkpoint does not fit, and change nothing. Return the rest of the work, which cannot fail.

        Where only weights are loaded, the checkpoint is empty.
        """
        return lambda: None


class Hooks(dict[str, list[Any]]):
    """For each method of `Plugin`, the plug-ins that override it."""

    def __init__(self, plugins: Sequence[Plugin]) -> None:
        for name, default in vars(Plugin).items():
            if callable(default):
                self[name] = [plugin for plugin in plugins if getattr(type(plugin), name) is not default]
