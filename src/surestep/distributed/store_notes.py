"""Notes from rank 1 to rank 0 in the default group's store, for ranks that cannot be known to keep in step."""

import collections
import contextlib
import os
from typing import Any

import torch.distributed as dist


class StoreNotes:
    """Nobody waits for a note, and a store that has gone loses them quietly."""

    def __init__(self) -> None:
        self._uses: collections.Counter[str] = collections.Counter()
        self._store: Any = None

    def key_for(self, label: str) -> str:
        """Return a key that is the same on ranks which have used this label equally often."""
        self._uses[label] += 1
        world: Any = dist.group.WORLD
        self._store = world.get_group_store()
        return f"surestep/notes/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{label}/{self._uses[label]}"

    def leave(self, key: str, text: str) -> None:
        with contextlib.suppress(RuntimeError):
            self._store.set(key, text)

    def read(self, key: str) -> str | None:
        with contextlib.suppress(RuntimeError):
            if self._store.check([key]):
                return str(self._store.get(key).decode())
        return None
