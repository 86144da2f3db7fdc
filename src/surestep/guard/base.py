"""The methods that a guard and the steps share."""

import contextlib
import os
from typing import Any

import torch
from torch import Tensor

from surestep.checkpoint import location
from surestep.distributed.store_barrier import require_all_ranks
from surestep.engine.engine import Engine
from surestep.engine.explanation import Explanation
from surestep.saving import loading, state
from surestep.saving.run_link import LoadedCheckpoint
from surestep.saving.unsaved import tell_of_unsaved_schedulers


class Guarded:
    """On several ranks, all of them must call every method."""

    _core: Engine

    def _explain(self) -> Explanation:
        raise NotImplementedError

    def _collect(self) -> dict[str, Any]:
        return state.collect(self._core)

    def _restore(self, loaded: dict[str, Any], only_weights: bool = False) -> None:
        (loading.restore_weights if only_weights else loading.restore)(self._core, loaded)

    def __core__(self) -> Engine:
        """For `Run`."""
        return self._core

    def __content__(self, include_frozen: bool, may_be_open: bool) -> dict[str, Any]:
        """For `Run`: `save` without its writing. With `may_be_open`, an unfinished step does not stand in the way."""
        return self._core.lock.run(False, self._content, None, include_frozen, may_be_open)

    @property
    def steps(self) -> int:
        """How many steps were taken, skipped ones included. A checkpoint restores it."""
        return self._core.steps

    def check(self) -> None:
        """Settle the latest step: advance the scheduler, write its log row, and raise a `DivergenceError` if due."""
        if not self._core.lock.is_mine():  # Inside a step, that step does it.
            self._core.lock.run(False, self._core.check, self._explain)

    def record(self, /, **values: float | Tensor) -> None:
        """Put your own figures, such as a validation loss, into the log at the latest step."""
        self._core.record(values)

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """Put the `ema` average in place of the weights, for a `with` block. Afterwards they are back, bit for bit."""
        self._core.run.averaged_calls += 1
        return self._core.averaged()

    def explain(self) -> Explanation:
        """Say where the latest overflow began, changing nothing. A `Guard` cannot replay, and says what it hit."""
        return self._core.lock.run(False, self._settle_and_explain)

    def _settle_and_explain(self) -> Explanation:
        self._core.settle()
        return self._explain()

    def state_dict(self) -> dict[str, Any]:
        """Return all that resuming needs. Like a module's, it shares tensors with the live model."""
        return self._core.lock.run(False, self._collect)

    @torch.inference_mode(False)
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from `state_dict()`'s result. If it does not fit, raise a ValueError and change nothing."""
        self._core.lock.run(False, self._restore, state_dict)

    def save(self, path: str | os.PathLike[str], extras: Any = None, *, include_frozen: bool = True) -> None:
        """Call `check()`, then write a checkpoint atomically. Non-finite state raises a `DivergenceError`.

        Args:
            path: A file; on several ranks, a folder that all of them can reach.
            extras: Your own tensors and plain Python values, such as the data position. `load` returns them.
            include_frozen: False leaves frozen weights out. `load` then verifies that those in place are the same.
        """
        self._core.lock.run(False, self._save, path, extras, include_frozen)

    def _content(self, extras: Any, include_frozen: bool, may_be_open: bool = False) -> dict[str, Any]:
        core = self._core
        core.check(self._explain)
        if core.rollback is not None and core.may_roll_back():
            core.rollback.before_save()
        content = core.ranks.together(lambda: state.collect(core) if may_be_open else self._collect())
        content["extras"] = extras
        state.refuse_non_finite(core)
        if core.replicas_differ():
            content = state.with_first_replicas_options(core, content)
        return content if include_frozen else core.initial_weights.left_out(content, core.ranks)

    def _save(self, path: str | os.PathLike[str], extras: Any, include_frozen: bool) -> None:
        core = self._core
        require_all_ranks(core.ranks, "save")
        target = location.resolved(path)
        content = self._content(extras, include_frozen)
        if core.run.active is not None:
            core.run.active.wait_for_writes()
            content |= core.run.active.parts_for_users_save(target)
        content = location.with_stamp(target, content, core.ranks)
        location.save(target, content, core.names.parameter_keys(), core.ranks)
        if target == core.run.folder and core.run.stamp is not None:
            core.run.stamp = content.get("stamp")
        state.tell_of_nan(extras, "extras")
        if core.run.active is None:  # A Run knows its `stateful`, and looks for itself.
            tell_of_unsaved_schedulers(core, content)

    @torch.inference_mode(False)
    def load(self, path: str | os.PathLike[str], *, only: str | None = None) -> Any:
        """Resume from a checkpoint and return its extras. A damaged or unfit one raises before any change.

        Args:
            path: What `save` wrote, or a `Run`'s folder for its latest sound checkpoint.
            only: "weights" takes weights and buffers alone, to start another optimizer or phase.
        """
        if only not in (None, "weights"):
            raise ValueError(f'only must be None or "weights", not {only!r}.')
        return self._core.lock.run(False, self._load, path, only is not None)

    def _load(self, path: str | os.PathLike[str], only_weights: bool) -> Any:
        core = self._core
        require_all_ranks(core.ranks, "load")
        if core.run.active is not None:
            core.run.active.wait_for_writes()
        core.fsdp.reshard()
        loaded, source, _ = location.load(path, core.names, core.ranks, only_weights=only_weights)
        self._restore(loaded, only_weights)
        is_named = "run" in loaded and not only_weights and source == location.resolved(path)
        core.run.loaded = LoadedCheckpoint(source, core.steps) if is_named else None
        return loaded.get("extras")
