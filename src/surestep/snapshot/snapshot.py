"""The one way to put state back: for skips, replays, audits, evaluation, rollback and loading."""

import contextlib
from collections.abc import Iterator
from typing import Protocol

from surestep._torch.modules import all_modules
from surestep.snapshot.module_state import ModuleState


class Part(Protocol):
    def restore(self) -> None: ...


class Snapshot:
    """All that forward may write, and further `parts`. Leaving a `with` block on it restores it."""

    def __init__(self, forward: ModuleState, *parts: Part) -> None:
        self.forward = forward
        self._parts = parts

    def plus(self, *parts: Part) -> "Snapshot":
        return Snapshot(self.forward, *self._parts, *parts)

    def of_now(self, *parts: Part) -> "Snapshot":
        """Return a snapshot of the same places in the modules, as they are now."""
        old = self.forward
        return Snapshot(ModuleState(all_modules(old.modules), old.tracked, all_attributes=old.all_attributes), *parts)

    def with_modules_as_now(self) -> "Snapshot":
        return self.of_now(*self._parts)

    def restore(self) -> None:
        self.forward.restore()
        for part in self._parts:
            part.restore()

    @contextlib.contextmanager
    def on_error(self) -> Iterator[None]:
        """Restore it if the block raises."""
        try:
            yield
        except BaseException:
            self.restore()
            raise

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()
