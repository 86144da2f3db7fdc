"""The loop around a step or a guard, for a run that finishes by itself."""

import atexit
import datetime
import os
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from surestep.checkpoint import location
from surestep.checkpoint.storable import REMEDY, unstorable_in
from surestep.guard.base import Guarded
from surestep.guard.fixed_options import FixedOptions
from surestep.run.loop import Loop
from surestep.run.settings import Settings
from surestep.run.validation import Validation
from surestep.runtime.arguments import whole_number

# Python closes a loop as soon as it is left, unless something still holds its iterator.
_open_loops: "weakref.WeakValueDictionary[Path, Generator[Any, None, None]]" = weakref.WeakValueDictionary()


def _close_loops() -> None:
    for loop in list(_open_loops.values()):
        loop.close()


class Run(FixedOptions):
    """Yields the batches of a run. It resumes from `folder`, saves there in the background, and shows progress.

    It also saves after a `break` or an exception. On SIGTERM or Ctrl-C it finishes the step, saves, and exits.

    Args:
        step: A `TrainStep`, `PipelineStep` or `Guard`, which the loop's body steps.
        data: A DataLoader or any iterable, gone through once per epoch. `set_epoch` is called where there is one.
        folder: Where the checkpoints go. On several ranks, all must reach it.
        steps: Stop when `step.steps` reaches this.
        epochs: Stop after so many passes. With neither limit, there is one pass.
        save_every: A number of steps or a `datetime.timedelta`. Default: ten minutes.
        keep: How many checkpoints stay.
        stateful: Your objects with `state_dict` and `load_state_dict`, by name, to be saved and resumed too.
        include_frozen: False leaves frozen weights out of the checkpoints.
        progress: Whether to show progress on stderr. Default: on the first rank.
        validate: A function that returns a number, of which lower is better, or a dict whose "loss" is one. It runs in
            evaluation mode after each epoch. The checkpoint with the lowest value is kept as `folder/best`.
        validate_every: Validate every so many steps instead.
        patience: Stop after so many validations without a new best.

    Example:
        >>> import tempfile, torch
        >>> from surestep import AdamW, TrainStep
        >>> model = torch.nn.Linear(2, 1)
        >>> step = TrainStep(model, AdamW(model.parameters()), lambda model, x: model(x).square().mean())
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     for x in Run(step, torch.ones(3, 4, 2), folder, epochs=2, progress=False):
        ...         report = step(x)
        >>> step.steps
        6
    """

    def __init__(
        self,
        step: Guarded,
        data: Iterable[Any],
        folder: str | os.PathLike[str],
        *,
        steps: int | None = None,
        epochs: int | None = None,
        save_every: int | datetime.timedelta | None = None,
        keep: int = 3,
        stateful: Mapping[str, Any] | None = None,
        include_frozen: bool = True,
        progress: bool | None = None,
        validate: Callable[[], Any] | None = None,
        validate_every: int | None = None,
        patience: int | None = None,
    ) -> None:
        if not isinstance(step, Guarded):
            raise TypeError(f"step must be a TrainStep, a PipelineStep or a Guard, not {step!r}.")
        if not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
            raise TypeError(f"data must be a DataLoader or another iterable of batches, not {data!r}.")
        if steps is None and epochs is None:
            epochs = 1
        self._checkpointer = step.__checkpointer__()
        self._settings = Settings(
            step=step,
            data=data,
            folder=location.resolved(folder),
            steps=None if steps is None else whole_number("steps", steps, least=0),
            epochs=None if epochs is None else whole_number("epochs", epochs, least=0),
            save_every=_checked_period(save_every),
            keep=whole_number("keep", keep),
            stateful=_checked_stateful(stateful),
            include_frozen=include_frozen,
            shows_progress=self._checkpointer.training.ranks.rank == 0 and (progress is None or progress),
            validation=Validation(validate, validate_every, patience),
        )
        self._loop: Loop | None = None

    @property
    def epoch(self) -> int:
        """The epoch of the latest batch, counted from 0."""
        return 0 if self._loop is None or self._loop.position is None else self._loop.position.epoch

    @property
    def best(self) -> tuple[int, float] | None:
        """The step and the value of the best validation, or None before the first."""
        return self._settings.validation.best

    def __iter__(self) -> Iterator[Any]:
        """Resume only now, so that whatever ran since the construction has the same effect in every process."""
        if (earlier := _open_loops.get(self._settings.folder)) is not None:
            earlier.close()
        position = self._loop.position if self._loop is not None and self._loop.can_go_on else None
        self._loop = Loop(self._settings, self._checkpointer, position)
        batches = self._loop.batches()
        _open_loops[self._settings.folder] = batches
        atexit.unregister(_close_loops)
        atexit.register(_close_loops)  # The latest to register runs first, while all that a save needs is still there.
        return batches


def _checked_stateful(stateful: Mapping[str, Any] | None) -> dict[str, Any]:
    if stateful is not None and not isinstance(stateful, Mapping):
        raise TypeError(f'stateful must map names to objects, as in {{"tracker": tracker}}, not {stateful!r}.')
    for name, held in (stateful or {}).items():
        if not (hasattr(held, "state_dict") and hasattr(held, "load_state_dict")):
            raise TypeError(f"stateful[{name!r}] needs the methods state_dict and load_state_dict.")
        if (found := unstorable_in(held.state_dict())) is not None:
            raise TypeError(f"The state of stateful[{name!r}] holds {found}, which cannot be loaded safely. {REMEDY}")
    return dict(stateful or {})


def _checked_period(save_every: int | datetime.timedelta | None) -> int | datetime.timedelta:
    if isinstance(save_every, datetime.timedelta):
        if save_every < datetime.timedelta(0):
            raise ValueError(f"save_every must not be negative, but is {save_every}.")
        return save_every
    if isinstance(save_every, float):
        raise TypeError(f"save_every is a whole number of steps or a datetime.timedelta, not {save_every!r}.")
    return datetime.timedelta(minutes=10) if save_every is None else whole_number("save_every", save_every)
