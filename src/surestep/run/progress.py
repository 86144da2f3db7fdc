"""A bar on a terminal, and a plain line now and then elsewhere."""

import contextlib
import datetime
import sys
import time
from collections.abc import Iterator
from typing import Any

from surestep.engine.engine import Engine

_BAR_SECONDS = 0.1
_LINE_SECONDS = 30.0


class Progress:
    """Shows a run's progress. It uses the latest step that the host has read, so it never waits for the device."""

    def __init__(self, engine: Engine, *, is_shown: bool) -> None:
        self._engine = engine
        self._is_shown = is_shown
        self._bar: Any = None
        self._start: tuple[float, int, float] | None = None
        self._due = 0.0
        self._shown_steps = -1

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        if self._is_shown and sys.stderr.isatty():
            from rich import progress
            from rich.console import Console

            columns = progress.BarColumn(bar_width=None), progress.TextColumn("{task.description}", markup=False)
            self._bar = progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=sys.stdout.isatty())
            self._task = self._bar.add_task("starting", total=None)
        with self._bar or contextlib.nullcontext():
            yield

    def say(self, text: str) -> None:
        if self._is_shown:
            print(text, file=sys.stderr, flush=True)

    def update(self, steps: int | None, share: float | None, *, is_last: bool = False) -> None:
        """Refresh the display if it is time. `share` is how much of the run is done, if that is known."""
        training = self._engine.training
        now = time.monotonic()
        if not self._is_shown or (now < self._due and not is_last):
            return
        # The first step may compile kernels, so rates are taken from its end.
        if self._start is None:
            self._start = now, training.steps, share or 0.0
        began, first_steps, first_share = self._start
        fields = [f"step {training.steps}" + (f"/{steps}" if steps else ""), f"loss {self._engine.latest_loss:.4g}"]
        if now > began:
            fields.append(f"{(training.steps - first_steps) / (now - began):.3g} steps/s")
        fields.append(f"{training.counter.skips} skipped")
        if share is not None and share > first_share:
            seconds_left = round((now - began) * (1 - share) / (share - first_share))
            fields.append(f"{datetime.timedelta(seconds=seconds_left)} left")
        if self._bar is not None:
            self._bar.update(self._task, description=", ".join(fields), total=share and 1, completed=share)
        elif training.steps != self._shown_steps:
            self.say(", ".join(fields))
        self._due = now + (_LINE_SECONDS if self._bar is None else _BAR_SECONDS)
        self._shown_steps = training.steps
