"""A `Run`'s arguments, once they have been checked."""

import datetime
from pathlib import Path
from typing import Any, NamedTuple

from surestep.guard.base import Guarded
from surestep.run.validation import Validation


class Settings(NamedTuple):
    """The options of one `Run`, shared by all its loops."""

    step: Guarded
    data: Any
    folder: Path
    steps: int | None
    epochs: int | None
    save_every: int | datetime.timedelta
    keep: int
    stateful: dict[str, Any]
    include_frozen: bool
    shows_progress: bool
    validation: Validation

    @property
    def limits(self) -> tuple[int | None, ...]:
        return self.steps, self.epochs, self.validation.patience
