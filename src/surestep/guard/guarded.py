"""The methods that a guard and the steps share."""

import os
from typing import Any

import torch

from surestep.checkpoint import location
from surestep.guard import state
from surestep.guard.core import GuardCore
from surestep.guard.explanation import Explanation


class Guarded:
    """On several ranks, all of them must call every method."""

    _core: GuardCore

    def _explain(self) -> Explanation:
        raise NotImplementedError

    @property
    def steps(self) -> int:
        """How many steps were taken, skipped ones included. A checkpoint restores it."""
        return self._core.steps

    def check(self) -> None:
        """Settle the latest step: advance the scheduler, write its log row, and raise a `DivergenceError` if due."""
        self._core.settle()
        self._core.stop_if_due(self._explain)

    def explain(self) -> Explanation:
        """Say where the latest overflow began, changing nothing. A step replays that batch to find out."""
        self._core.settle()
        return self._explain()

    def state_dict(self) -> dict[str, Any]:
        """Return all that resuming needs. Like a module's, it shares tensors with the live model."""
        return state.collect(self._core)

    @torch.inference_mode(False)
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from `state_dict()`'s result. If it does not fit, raise a ValueError and change nothing."""
        state.restore(self._core, state_dict)

    def save(self, path: str | os.PathLike[str], extras: Any = None) -> None:
        """Call `check()`, then write a checkpoint atomically. Non-finite state raises a `DivergenceError`.

        Args:
            path: A file; on several ranks, a folder that all of them can reach.
            extras: Your own tensors and plain Python values, such as the data position. `load` returns them.
        """
        self.check()
        content = {**state.collect(self._core), "extras": extras}
        state.refuse_non_finite(self._core)
        location.save(path, content, self._core.names, self._core.ranks)

    @torch.inference_mode(False)
    def load(self, path: str | os.PathLike[str]) -> Any:
        """Resume from a checkpoint and return its extras. A damaged or unfit one raises before any change."""
        self._core.fsdp.reshard()
        loaded = location.load(path, self._core.names, self._core.ranks)
        state.restore(self._core, loaded)
        return loaded.get("extras")
