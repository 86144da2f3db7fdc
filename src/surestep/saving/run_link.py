"""What a step and the Runs over it know of each other, from one loop to the next."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from surestep.checkpoint.matching import State
from surestep.distributed.ranks import Ranks


class ActiveRun(Protocol):
    def entries_for_user_save(self, target: Path) -> State: ...

    def wait_for_writes(self) -> None: ...


class LoadedCheckpoint(NamedTuple):
    path: Path
    steps: int


@dataclasses.dataclass
class RunLink:
    active: ActiveRun | None = None  # While a loop is open.
    folder: Path | None = None  # The latest Run's, like the next two.
    stateful: dict[str, Any] = dataclasses.field(default_factory=dict)
    # If the step has gone on from that folder's latest checkpoint, its stamp.
    stamp: int | None = None
    loaded: LoadedCheckpoint | None = None  # One of a Run's, which the user has loaded by its own path.
    averaged_calls: int = 0
    groups: dict[str, Ranks] = dataclasses.field(default_factory=dict)

    def group_for(self, purpose: str, ranks: Ranks) -> Ranks:
        """A process group holds sockets and threads for good, so later loops take the same one."""
        if purpose not in self.groups:
            self.groups[purpose] = ranks.apart()
        return self.groups[purpose]
