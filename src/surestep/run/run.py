"""The loop around a step or a guard, for a run that finishes by itself."""

import contextlib
import datetime
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from surestep.checkpoint import location
from surestep.checkpoint.checked_file import unstorable_in
from surestep.checkpoint.matching import State
from surestep.guard.guard import Guard
from surestep.guard.guarded import Guarded
from surestep.guard.state import tell_of_nan
from surestep.run.folder import claimed, newest_sound
from surestep.run.position import END, Position, batch_mark, length_of, tell_if_other
from surestep.run.progress import Progress
from surestep.run.stopping import StopRequest, exit_for
from surestep.run.writer import Writer
from surestep.runtime.arguments import whole_number
from surestep.runtime.text import listing, printable, warn

FORMAT_VERSION = 1
_MOST_BATCHES_IN_A_STEP = 100_000


class Run:
    """Yields the batches of a run. It resumes from `folder`, saves there in the background, and shows progress.

    On SIGTERM or Ctrl-C it finishes the step, saves, and exits. Leaving the loop by `break` saves nothing more.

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

    Example:
        >>> import tempfile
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
    ) -> None:
        if not isinstance(step, Guarded):
            raise TypeError(f"step must be a TrainStep, a PipelineStep or a Guard, not {step!r}.")
        if not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
            raise TypeError(f"data must be a DataLoader or another iterable of batches, not {data!r}.")
        if stateful is not None and not isinstance(stateful, Mapping):
            raise TypeError(f'stateful must map names to objects, as in {{"tracker": tracker}}, not {stateful!r}.')
        self._stateful = dict(stateful or {})
        for name, held in self._stateful.items():
            if not (hasattr(held, "state_dict") and hasattr(held, "load_state_dict")):
                raise TypeError(f"stateful[{name!r}] needs the methods state_dict and load_state_dict.")
            if (found := unstorable_in(held.state_dict())) is not None:
                raise TypeError(
                    f"The state of stateful[{name!r}] holds {found}, which cannot be loaded safely. Keep to tensors, "
                    "numbers, strings, lists and dicts."
                )
        self._step, self._data, self._folder = step, data, location.resolved(folder)
        self._core, self._content = step.__for_run__()
        self._steps = None if steps is None else whole_number("steps", steps, least=0)
        self._epochs = (None if steps is not None else 1) if epochs is None else whole_number("epochs", epochs, least=0)
        self._period = _checked_period(save_every)
        self._keep, self._include_frozen = whole_number("keep", keep), include_frozen
        self._shows_progress = self._core.ranks.rank == 0 and (progress is None or progress)
        self._position = Position(data, self._core.device(), self._core.ranks.size)

    @property
    def epoch(self) -> int:
        """The epoch of the latest batch, counted from 0."""
        return self._position.epoch

    def __iter__(self) -> Iterator[Any]:
        """Resume now, so that whatever ran since the construction has the same effect in every process."""
        ranks, stop = self._core.ranks, StopRequest()
        self._position = Position(self._data, self._core.device(), ranks.size)
        self._progress = Progress(self._core, is_shown=self._shows_progress)
        with contextlib.ExitStack() as stack:
            ranks.together(lambda: None if ranks.rank else stack.enter_context(claimed(self._folder)))
            mark = self._resume()
            self._writer, self._hosts = Writer(self._folder, self._keep, ranks), ranks.on_host()
            self._saved_at = self._core.steps, time.monotonic()
            stack.enter_context(stop.listening())
            stack.callback(self._writer.close)
            stack.enter_context(self._progress.showing())
            try:
                yield from self._batches(mark, stop)
            except GeneratorExit:
                try:
                    self._writer.wait()
                except Exception as error:  # Python would drop it, since the loop has been left.
                    warn(f"The latest checkpoint was not written. {error}")
                raise
        if stop.signal is not None:
            raise exit_for(stop.signal)

    def _has_all_steps(self, steps: int) -> bool:
        return self._steps is not None and steps >= self._steps

    def _resume(self) -> int | None:
        """Return the mark of the batch that must come next."""
        if (state := newest_sound(self._folder, self._core)) is None:
            return None
        saved = self._own_part(state)
        self._step.load_state_dict(state)
        for name, held in self._stateful.items():
            held.load_state_dict(saved["stateful"][name])
        self._progress.say(f"Resuming after step {self._core.steps}.")
        if self._has_all_steps(self._core.steps):
            self._position.epoch = saved["position"]["epoch"]
            return None
        return saved["next_batch"] if self._position.resume(saved["position"]) else None

    def _own_part(self, state: State) -> State:
        if (saved := state.get("run")) is None:
            raise ValueError(
                f"The newest checkpoint in {self._folder} was not written by a Run. Load it with step.load, and give "
                "the Run another folder."
            )
        if saved["version"] > FORMAT_VERSION:
            raise ValueError(f"The run in {self._folder} has the newer version {saved['version']}. Upgrade surestep.")
        if others := saved["stateful"].keys() ^ self._stateful.keys():
            raise ValueError(
                f"The run in {self._folder} and this one differ in these names of `stateful`: "
                f"{listing(sorted(map(str, others)))}. Pass the same, or use another folder."
            )
        return saved

    def _batches(self, mark: int | None, stop: StopRequest) -> Iterator[Any]:
        core, position = self._core, self._position
        batch = END if self._has_all_steps(core.steps) else position.take(self._epochs)
        tell_if_other(batch, mark)
        if batch is END:
            return
        idle = 0
        while batch is not END:
            before = core.steps
            yield batch
            if (idle := idle + 1 if core.steps == before else 0) > _MOST_BATCHES_IN_A_STEP:
                raise RuntimeError("The loop takes batches but no steps. Step the object that was given to the Run.")
            if self._has_all_steps(core.steps):
                break
            batch = position.take(self._epochs) if idle else self._between_steps(stop)
        self._finish(is_mid_step=idle > 0)

    def _between_steps(self, stop: StopRequest) -> Any:
        """Save or stop if any rank wants to, and return the next batch."""
        core, (saved_steps, saved_time) = self._core, self._saved_at
        self._progress.update(self._steps, self._share())
        if isinstance(self._period, int):
            is_due = core.steps // self._period > saved_steps // self._period
        else:
            is_due = time.monotonic() - saved_time >= self._period.total_seconds()
        signal, must_save = stop.signal or 0, is_due or self._writer.has_failed  # Saving raises the failure.
        if self._hosts.size > 1:
            stops, saves = self._hosts.total(torch.tensor([signal, int(must_save)], device="cpu")).tolist()
            signal, must_save = self._hosts.largest(signal) if stops else 0, saves > 0
        if not (signal or must_save):
            return self._position.take(self._epochs)
        state, batch = self._stage(), END
        try:
            with contextlib.suppress(Exception) if signal else contextlib.nullcontext():  # Workers may be gone.
                batch = self._position.take(self._epochs)
                state["run"]["next_batch"] = None if batch is END else batch_mark(batch)
        finally:
            self._write(state)
        if signal:
            self._writer.wait()
            self._progress.say(f"Stopped after step {core.steps}, and saved in {printable(str(self._folder))}.")
            raise exit_for(signal)
        return batch

    def _share(self) -> float | None:
        shares = [self._core.steps / self._steps] if self._steps else []
        if self._epochs and (length := length_of(self._data)):
            shares.append((self._position.epoch + self._position.batches / length) / self._epochs)
        return min(max(shares), 1.0) if shares else None

    def _stage(self) -> State:
        self._writer.wait()
        content = self._content(None, self._include_frozen)

        def own_part() -> State:
            stateful = {name: held.state_dict() for name, held in self._stateful.items()}
            tell_of_nan(stateful, "stateful")
            own = {"version": FORMAT_VERSION, "position": self._position.state_dict(), "next_batch": None}
            return self._writer.staged({**content, "run": {**own, "stateful": stateful}})

        return self._core.ranks.together(own_part)

    def _write(self, state: State) -> None:
        self._writer.start(self._core.steps, state, self._core.names.parameter_keys())
        self._saved_at = self._core.steps, time.monotonic()

    def _finish(self, *, is_mid_step: bool) -> None:
        if is_mid_step and isinstance(self._step, Guard) and self._core.step.is_open:
            warn("The run's last batches made no whole step, so their gradients are dropped.")
            self._step.discard()
        self._write(self._stage())
        self._progress.update(self._steps, 1.0, is_last=True)
        self._writer.wait()


def _checked_period(save_every: int | datetime.timedelta | None) -> int | datetime.timedelta:
    if isinstance(save_every, datetime.timedelta):
        if save_every < datetime.timedelta(0):
            raise ValueError(f"save_every must not be negative, but is {save_every}.")
        return save_every
    if isinstance(save_every, float):
        raise TypeError(f"save_every is a whole number of steps or a datetime.timedelta, not {save_every!r}.")
    return datetime.timedelta(minutes=10) if save_every is None else whole_number("save_every", save_every)
