"""Keeps signals and other threads out of work that must not be cut in two."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps every result in an enum, at 20 times the cost.
import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# All but the real-time signals. Ctrl-C comes first, to be held back before the others and let through after them.
_SIGNALS = sorted((number for number in _signal.valid_signals() if number < 32), key=lambda n: n != _signal.SIGINT)


class _Held:
    """Stands in for Python's signal handlers. Blocking signals would not do, since any thread can receive one."""

    active = False

    def __init__(self) -> None:
        self.handlers = {number: handler for number in _SIGNALS if callable(handler := _signal.getsignal(number))}
        self.received: dict[int, Any] = {}

    def __call__(self, number: int, frame: Any) -> None:
        if _Held.active:
            self.received[number] = frame
        else:
            self.handlers[number](number, frame)

    def release(self) -> None:
        try:
            for number, handler in reversed(self.handlers.items()):
                if _signal.getsignal(number) is self:  # A hook may have set another meanwhile.
                    _signal.signal(number, handler)
        finally:
            _Held.active = False
            self._deliver()

    def _deliver(self) -> None:
        if self.received:
            try:
                frame = self.received.pop(number := min(self.received))  # In Python's own order.
                if callable(handler := _signal.getsignal(number)):
                    handler(number, frame)
            finally:
                self._deliver()


def uninterrupted(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Let Ctrl-C and all other signal handlers wait until `function` has ended."""

    @functools.wraps(function)
    def wrapper(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if _Held.active or threading.get_ident() != threading.main_thread().ident:  # Handlers run only there.
            return function(*args, **kwargs)
        held = _Held()
        try:
            _Held.active = True
            for number in held.handlers:
                _signal.signal(number, held)
            return function(*args, **kwargs)
        finally:
            held.release()

    return wrapper


class StepLock:
    """Lets one call at a time work on some state. Calls wait for one that reads; no call waits for one that trains."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._taken: tuple[int, bool] | None = None  # By which thread, and whether it trains.

    def __reduce__(self) -> tuple[Any, ...]:
        return StepLock, ()

    def is_mine(self) -> bool:
        return (taken := self._taken) is not None and taken[0] == threading.get_ident()

    def run(self, trains: bool, function: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
        thread = threading.get_ident()
        if (taken := self._taken) is not None and (taken[1] or taken[0] == thread):
            caller = "a signal handler or a hook" if taken[0] == thread else "another thread"
            raise RuntimeError(
                f"This call came from {caller} in the middle of {'a step' if taken[1] else 'a save or load'}, and did "
                "nothing. Set a flag there, and make the call from the training loop, between two steps."
            )
        with self._lock:  # Unlike a context manager in Python, this lets go even if Ctrl-C comes at its edge.
            try:
                self._taken = thread, trains
                return function(*args, **kwargs)
            finally:
                self._taken = None
