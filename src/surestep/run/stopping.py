"""Turns SIGTERM and Ctrl-C into a request, which the run grants between two steps."""

import contextlib
import inspect
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any


class Interrupted(BaseException):
    """Takes the run from wherever it is to its last save. No `except Exception` in a data set may catch it."""


class StopRequest:
    """Catches stop signals, and keeps the latest in `signal` for the loop to act on."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self.has_reached_user = False  # As a KeyboardInterrupt, or through a handler of the user's own.
        self._interrupts = False
        self._process = os.getpid()
        self._previous: dict[int, Any] = {}

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._process

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Install the signal handlers for the length of the block.

        A handler of the user's own gets SIGTERM too, and keeps Ctrl-C to itself.
        """
        if threading.current_thread() is threading.main_thread():
            self._replace(signal.SIGTERM, self._on_signal)
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                self._replace(signal.SIGINT, self._on_signal)
        try:
            yield
        finally:
            for number, handler in self._previous.items():
                if signal.getsignal(number) in (self._on_signal, signal.SIG_DFL):
                    signal.signal(number, handler or signal.SIG_DFL)

    @contextlib.contextmanager
    def interrupting(self) -> Iterator[None]:
        """Raise `Interrupted` on a signal, in work that may take long and that no checkpoint needs."""
        try:
            self._interrupts = True
            if self.signal is not None:
                raise Interrupted
            yield
        finally:
            self._interrupts = False

    def _replace(self, number: int, handler: Any) -> None:
        self._previous.setdefault(number, signal.signal(number, handler))

    def _on_signal(self, number: int, frame: Any) -> None:
        previous = self._previous[number]
        if number == signal.SIGINT and self.signal is not None:
            self.has_reached_user = True
            raise KeyboardInterrupt
        if number == signal.SIGTERM and callable(previous):
            self.has_reached_user = True
            previous(number, frame)
        elif number == signal.SIGTERM and self.is_forked:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self.signal = number
        if hasattr(signal, "SIGCHLD"):  # A loader's workers may get the signal too, and torch raises when they die.
            self._replace(signal.SIGCHLD, signal.SIG_DFL)
        if self._interrupts and not self.is_forked:
            self._interrupts = False
            raise Interrupted


def exit_for(number: int) -> BaseException:
    """Return the exception that ends the process as this signal would have."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def raise_after_the_loop(error: BaseException) -> None:
    """Raise an error from a generator that `break` is closing, where Python would drop it.

    A trace function raises it at the next line of the function that holds the loop.
    """

    def trace(frame: Any, event: str, argument: Any) -> Any:
        if event == "exception":
            return trace
        raise error

    frame = inspect.currentframe()
    frame = frame and frame.f_back
    while frame is not None and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    if frame is not None:
        frame.f_trace = trace
        sys.settrace(lambda *_: None)
