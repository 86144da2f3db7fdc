"""Begins to watch when the script has imported torch, and not before: it may set torch's environment first."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from typing import Any

from surestep.watch.options import Options
from surestep.watch.output import Output


class _AfterImport:
    """A finder that finds nothing itself, and calls `action` once a module has been imported."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name = name
        self._action = action
        self._is_searching = False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None:
            loader = spec.loader

            def exec_module(module: Any) -> None:
                del loader.exec_module
                loader.exec_module(module)
                self._action()

            loader.exec_module = exec_module
        return spec


@contextlib.contextmanager
def watching(options: Options, output: Output) -> Iterator[Callable[[], None]]:
    """Yield a function by which to say that the script has run to its end."""
    sessions = []
    successes: list[bool] = []

    def begin() -> None:
        try:
            from surestep.watch.session import Session

            sessions.append(Session(options, output))
        except Exception as error:
            output.tell_of_fault(error)

    finder: Any = _AfterImport("torch", begin)
    if "torch" in sys.modules:
        begin()
    else:
        sys.meta_path.insert(0, finder)
    try:
        yield lambda: successes.append(True)
    finally:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(finder)
        for session in sessions:
            session.end(is_complete=bool(successes))
