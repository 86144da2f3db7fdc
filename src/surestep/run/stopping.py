"""Turns SIGTERM and Ctrl-C into a request, which the run grants between two steps."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any


class StopRequest:
    def __init__(self) -> None:
        self.signal: int | None = None
        self._process, self._previous = os.getpid(), dict[int, Any]()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """A handler of the user's own gets SIGTERM too, and keeps Ctrl-C to itself."""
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

    def _replace(self, number: int, handler: Any) -> None:
        self._previous.setdefault(number, signal.signal(number, handler))

    def _on_signal(self, number: int, frame: Any) -> None:
        previous, is_child = self._previous[number], os.getpid() != self._process
        if number == signal.SIGINT and self.signal is not None:
            raise KeyboardInterrupt
        if number == signal.SIGTERM and callable(previous):
            previous(number, frame)
        elif number == signal.SIGTERM and is_child:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self.signal = number
        if hasattr(signal, "SIGCHLD"):  # A loader's workers may get the signal too, and torch raises when they die.
            self._replace(signal.SIGCHLD, signal.SIG_DFL)


def exit_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
