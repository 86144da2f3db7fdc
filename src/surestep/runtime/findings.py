"""Mistakes that a run has found, each told once, at a moment when an exception does no harm."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping

from torch import Tensor

from surestep.runtime.flags import Flag
from surestep.runtime.readout import reads_are_free
from surestep.runtime.text import printable, warn

Message = str | Callable[[], str]  # A function may wait for the device, since it is called only if there is a finding.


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
        # By each check's name and message: the flags that wait for a verdict, and the keys of those on their way.
        self._questions: dict[tuple[str, Message], Tensor] = {}
        self._sent: dict[str, tuple[str, Message]] = {}
        self._numbers = itertools.count()
        self.has_asked = False

    def wants(self, name: str) -> bool:
        return name in self._open

    @property
    def open_count(self) -> int:
        """How many checks are wanted."""
        return len(self._open)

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

    def add_if(self, flag: Flag, name: str, message: Message) -> None:
        """A flag on an accelerator travels with the step's verdict, so that the host does not wait for it."""
        if not isinstance(flag, Tensor) or reads_are_free(flag.device):
            if flag:
                self.add(name, message if isinstance(message, str) else message())
        elif name in self._open:
            earlier = self._questions.get((name, message))
            self._questions[name, message] = flag if earlier is None else earlier | flag.to(earlier.device)
            self.has_asked = True

    def take_questions(self) -> dict[str, Tensor]:
        """Return the flags, each under a key that `take_answers` knows."""
        flags = {}
        for question, flag in self._questions.items():
            key = f"check/{next(self._numbers)}"
            self._sent[key] = question
            flags[key] = flag
        self._questions = {}
        return flags

    def take_answers(self, values: Mapping[str, float]) -> None:
        for key in [key for key in self._sent if key in values]:
            name, message = self._sent.pop(key)
            self.add_if(bool(values[key]) and self.wants(name), name, message)

    def answer_now(self) -> None:
        """Read the flags that no verdict has carried yet. The host waits."""
        self.take_answers({key: flag.item() for key, flag in self.take_questions().items() if not flag.is_meta})

    def take_unlogged(self) -> list[dict[str, str]]:
        unlogged = self._unlogged
        self._unlogged = []
        return unlogged

    def take_untold(self) -> list[tuple[str, str]]:
        """For a caller that tells of them in its own way."""
        untold = self._untold
        self._untold = []
        return untold

    def tell(self) -> None:
        while self._untold:
            name, message = self._untold.pop(0)
            if self._actions[name] == "raise":
                raise TrainingWarning(f"{name}: {message}")
            warn(TrainingWarning(f"{name}: {message}"))

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        still_open = self._open
        self._open = set()
        try:
            yield
        finally:
            self._open = still_open
