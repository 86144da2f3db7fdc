"""Mistakes that a run has found, each told once, at a moment when an exception does no harm."""

import contextlib
from collections.abc import Iterator, Mapping

from torch import Tensor

from surestep.runtime.readout import reads_are_free
from surestep.runtime.text import printable, warn


class TrainingWarning(UserWarning):
    """A mistake that leaves all numbers finite. Its message begins with the name of its `check`."""

    @property
    def check(self) -> str:
        """The name that silences it, as in `checks={name: None}`."""
        return str(self).partition(":")[0]


class Findings:
    """`actions` has "warn", "raise" or None for each name."""

    def __init__(self, actions: Mapping[str, str | None]) -> None:
        self._actions = actions
        self._open = {name for name, action in actions.items() if action is not None}
        self._untold: list[tuple[str, str]] = []
        self._unlogged: list[dict[str, str]] = []
        self._questions: dict[str, Tensor] = {}
        self._messages: dict[str, str] = {}
        self.has_asked = False

    def wants(self, name: str) -> bool:
        return name in self._open

    def has_told(self, *names: str) -> bool:
        return any(self._actions[name] is not None and name not in self._open for name in names)

    def add(self, name: str, message: str) -> None:
        if name in self._open:
            self._open.remove(name)
            self._untold.append((name, printable(message)))
            self._unlogged.append({"check": name, "message": printable(message)})

    def add_again(self, name: str, message: str) -> None:
        """Tell of it even if it has been told before."""
        if self._actions[name] is not None:
            self._open.add(name)
            self.add(name, message)

    def add_if(self, flag: Tensor | bool, name: str, message: str) -> None:
        """A flag on an accelerator travels with the step's verdict, so that the host does not wait for it."""
        if not isinstance(flag, Tensor) or reads_are_free(flag.device):
            if flag:
                self.add(name, message)
        elif name in self._open:
            self._questions[name], self._messages[name] = flag | self._questions.get(name, False), message
            self.has_asked = True

    def take_questions(self) -> dict[str, Tensor]:
        questions, self._questions = self._questions, {}
        return {f"check/{name}": flag for name, flag in questions.items()}

    def take_answers(self, values: Mapping[str, float]) -> None:
        for name, message in self._messages.items():
            self.add_if(bool(values.get(f"check/{name}")), name, message)

    def take_unlogged(self) -> list[dict[str, str]]:
        unlogged, self._unlogged = self._unlogged, []
        return unlogged

    def tell(self) -> None:
        while self._untold:
            name, message = self._untold.pop(0)
            if self._actions[name] == "raise":
                raise TrainingWarning(f"{name}: {message}")
            warn(TrainingWarning(f"{name}: {message}"))

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        still_open, self._open = self._open, set()
        try:
            yield
        finally:
            self._open = still_open
