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
from surestep.engine.state import TrainingState
from surestep.guard import controls
from surestep.guard.options import GuardOptions
from surestep.saving.checkpointer import Checkpointer
from surestep.saving.collecting import tell_of_nan
from surestep.saving.run_link import LoadedCheckpoint


class Guarded:
    """On several ranks, all of them must call every method."""

    _engine: Engine
    _training: TrainingState
    _checkpointer: Checkpointer

    def _attach(self, engine: Engine, options: GuardOptions) -> None:
        self._engine = engine
        self._training = engine.training
        self._checkpointer = Checkpointer(engine, options.max_grad_norm, options.ema)

    def _collect(self) -> dict[str, Any]:
        return self._checkpointer.collect()

    def _restore(self, loaded: dict[str, Any], only_weights: bool = False) -> None:
        self._checkpointer.restore(loaded, only_weights=only_weights)

    def __checkpointer__(self) -> Checkpointer:
        """For `Run`."""
        return self._checkpointer

    def __content__(self, include_frozen: bool, may_be_open: bool) -> dict[str, Any]:
        """For `Run`: `save` without its writing. With `may_be_open`, an unfinished step does not stand in the way."""
        return self._engine.lock.run(False, self._content, None, include_frozen, may_be_open)

    @property
    def steps(self) -> int:
        """How many steps were taken, skipped ones included. A checkpoint restores it."""
        return self._training.steps

    def check(self) -> None:
        """Wait for the latest step: advance the scheduler, write its log row, and raise a `DivergenceError` if due."""
        if not self._engine.lock.is_mine():  # Inside a step, that step does it.
            self._engine.lock.run(False, self._engine.check)

    def record(self, /, **values: float | Tensor) -> None:
        """Put your own figures into the log at the latest step.

        Args:
            **values: One real number for each name, such as `val_loss=0.3`.
        """
        controls.record(self._engine, values)

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """Put the `ema` average in place of the weights, for a `with` block. Afterwards they are back, bit for bit."""
        self._checkpointer.link.averaged_calls += 1
        return controls.averaged(self._engine)

    def explain(self) -> Explanation:
        """Say where the latest overflow began, changing nothing. A `Guard` cannot replay, and says what it hit."""
        return self._engine.lock.run(False, self._flush_and_explain)

    def _flush_and_explain(self) -> Explanation:
        self._engine.flush()
        return self._engine.explain()

    def state_dict(self) -> dict[str, Any]:
        """Return all that resuming needs. Like a module's, it shares tensors with the live model."""
        return self._engine.lock.run(False, self._collect)

    @torch.inference_mode(False)
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from `state_dict()`'s result. If it does not fit, raise a ValueError and change nothing.

        Args:
            state_dict: What `state_dict()` returned, in this or an earlier release.
        """
        self._engine.lock.run(False, self._restore, state_dict)

    def save(self, path: str | os.PathLike[str], extras: Any = None, *, include_frozen: bool = True) -> None:
        """Call `check()`, then write a checkpoint atomically. Non-finite state raises a `DivergenceError`.

        Args:
            path: A file; on several ranks, a folder that all of them can reach.
            extras: Your own tensors and plain Python values, such as the data position. `load` returns them.
            include_frozen: False leaves frozen weights out. `load` then verifies that those in place are the same.
        """
        self._engine.lock.run(False, self._save, path, extras, include_frozen)

    def _content(self, extras: Any, include_frozen: bool, may_be_open: bool = False) -> dict[str, Any]:
        self._engine.check()
        self._engine.repair(is_saving=True)
        content = self._training.ranks.together(self._checkpointer.collect if may_be_open else self._collect)
        content["extras"] = extras
        return self._checkpointer.checked(content, include_frozen=include_frozen)

    def _save(self, path: str | os.PathLike[str], extras: Any, include_frozen: bool) -> None:
        ranks = self._training.ranks
        link = self._checkpointer.link
        require_all_ranks(ranks, "save")
        target = location.resolved(path)
        content = self._content(extras, include_frozen)
        if link.active is not None:
            link.active.wait_for_writes()
            content |= link.active.entries_for_user_save(target)
        content = location.with_stamp(target, content, ranks)
        location.save(target, content, self._training.names.parameter_keys(), ranks)
        if target == link.folder and link.stamp is not None:
            link.stamp = content.get("stamp")
        tell_of_nan(extras, "extras")
        if link.active is None:  # A Run knows its `stateful`, and looks for itself.
            self._checkpointer.tell_of_unsaved_schedulers(content)

    @torch.inference_mode(False)
    def load(self, path: str | os.PathLike[str], *, only: str | None = None) -> Any:
        """Resume from a checkpoint and return its extras. A damaged or unfit one raises before any change.

        Args:
            path: What `save` wrote, or a `Run`'s folder for its latest sound checkpoint.
            only: "weights" takes weights and buffers alone, to start another optimizer or phase.
        """
        if only not in (None, "weights"):
            raise ValueError(f'only must be None or "weights", not {only!r}.')
        return self._engine.lock.run(False, self._load, path, only is not None)

    def _load(self, path: str | os.PathLike[str], only_weights: bool) -> Any:
        training = self._training
        link = self._checkpointer.link
        require_all_ranks(training.ranks, "load")
        if link.active is not None:
            link.active.wait_for_writes()
        training.strategy.shards.reshard()
        loaded, source, _ = location.load(path, training.names, training.ranks, only_weights=only_weights)
        self._restore(loaded, only_weights)
        is_named = "run" in loaded and not only_weights and source == location.resolved(path)
        link.loaded = LoadedCheckpoint(source, training.steps) if is_named else None
        return loaded.get("extras")
