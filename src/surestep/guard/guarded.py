"""The methods that a guard and the steps share."""

import contextlib
import os
from typing import Any

import torch
from torch import Tensor

from surestep.checkpoint import location
from surestep.guard import state
from surestep.guard.core import GuardCore
from surestep.guard.explanation import Explanation


class Guarded:
    """On several ranks, all of them must call every method."""

    _core: GuardCore

    def _explain(self) -> Explanation:
        raise NotImplementedError

    def _collect(self) -> dict[str, Any]:
        return state.collect(self._core)

    def _restore(self, loaded: dict[str, Any]) -> None:
        state.restore(self._core, loaded)

    @property
    def steps(self) -> int:
        """How many steps were taken, skipped ones included. A checkpoint restores it."""
        return self._core.steps

    def check(self) -> None:
        """Settle the latest step: advance the scheduler, write its log row, and raise a `DivergenceError` if due."""
        if not self._core.turns.is_mine():  # Inside a step, that step does it.
            self._core.turns.take(False, self._core.check, self._explain)

    def record(self, /, **values: float | Tensor) -> None:
        """Put your own figures, such as a validation loss, into the log at the latest step."""
        self._core.record(values)

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """Put the `ema` average in place of the weights, for a `with` block. Afterwards they are back, bit for bit."""
        return self._core.averaged()

    def explain(self) -> Explanation:
        """Say where the latest overflow began, changing nothing. A `Guard` cannot replay, and says what it hit."""
        return self._core.turns.take(False, self._settle_and_explain)

    def _settle_and_explain(self) -> Explanation:
        self._core.settle()
        return self._explain()

    def state_dict(self) -> dict[str, Any]:
        """Return all that resuming needs. Like a module's, it shares tensors with the live model."""
        return self._core.turns.take(False, self._collect)

    @torch.inference_mode(False)
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from `state_dict()`'s result. If it does not fit, raise a ValueError and change nothing."""
        self._core.turns.take(False, self._restore, state_dict)

    def save(self, path: str | os.PathLike[str], extras: Any = None) -> None:
        """Call `check()`, then write a checkpoint atomically. Non-finite state raises a `DivergenceError`.

        Args:
            path: A file; on several ranks, a folder that all of them can reach.
            extras: Your own tensors and plain Python values, such as the data position. `load` returns them.
        """
        self._core.turns.take(False, self._save, path, extras)

    def _save(self, path: str | os.PathLike[str], extras: Any) -> None:
        core = self._core
        core.check(self._explain)
        content = {**core.ranks.together(self._collect), "extras": extras}
        state.refuse_non_finite(core)
        location.save(path, content, core.names, core.ranks)

    @torch.inference_mode(False)
    def load(self, path: str | os.PathLike[str]) -> Any:
        """Resume from a checkpoint and return its extras. A damaged or unfit one raises before any change."""
        return self._core.turns.take(False, self._load, path)

    def _load(self, path: str | os.PathLike[str]) -> Any:
        self._core.fsdp.reshard()
        loaded = location.load(path, self._core.names, self._core.ranks)
        self._restore(loaded)
        return loaded.get("extras")
