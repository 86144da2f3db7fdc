"""Finds out whether all ranks have come to one place. It asks the group's store, so it pairs with no collective."""

import itertools
import time
import weakref
from collections.abc import Iterator
from typing import Any

from surestep.distributed.ranks import Ranks
from surestep.runtime.text import warn

# Seconds.
_LONGEST_PAUSE = 0.1
_PATIENCE = 30.0
_numbers: "weakref.WeakKeyDictionary[Any, dict[str, Iterator[int]]]" = weakref.WeakKeyDictionary()


class StoreBarrier:
    """A barrier that can time out. Constructing it marks this rank's arrival at the next one of this `name`."""

    def __init__(self, ranks: Ranks, name: str) -> None:
        self._outcome = "all" if ranks.size == 1 or ranks.is_fake else None
        if self._outcome is None:
            self._store = ranks.group.get_group_store()
            for number in _numbers.setdefault(ranks.group, {}).setdefault(name, itertools.count()):
                self._key = f"surestep/{name}/{number}"
                if self._decide("") != "called off":  # Another rank may have waited at this one in vain.
                    break
            if self._store.add(f"{self._key}/present", 1) >= ranks.size:
                self._decide("all")

    def _decide(self, outcome: str) -> str | None:
        """Propose an outcome, and return the first that any rank has proposed. An empty one only asks."""
        if outcome or self._store.check([self._key]):
            self._outcome = self._store.compare_set(self._key, "", outcome).decode()
        else:
            self._outcome = None
        return self._outcome

    @property
    def is_called_off(self) -> bool:
        return self._outcome == "called off"

    def present(self) -> int:
        """Return how many ranks have arrived."""
        return self._store.add(f"{self._key}/present", 0)

    def wait(self, seconds: float) -> bool:
        """Return whether all have come."""
        start = time.monotonic()
        while self._outcome is None and self._decide("") is None:
            waited = time.monotonic() - start
            if waited >= seconds:
                break
            time.sleep(min(0.0005 + waited / 10, _LONGEST_PAUSE))
        return self._outcome == "all"

    def call_off(self) -> bool:
        """Cancel the barrier for all ranks. Return False if all have come after all."""
        return (self._outcome or self._decide("called off")) != "all"


def require_all_ranks(ranks: Ranks, method: str) -> None:
    """Raise or warn if only some ranks call `method`, as under `if rank == 0:`, which would hang.

    Ranks other than the first only warn, since they often wait for a first one that validates.
    """
    barrier = StoreBarrier(ranks, method)
    advice = f"Every rank must call {method}, so take it out of any `if rank == 0:`."
    if barrier.wait(_PATIENCE):
        return
    if ranks.rank == 0 and barrier.present() == 1:
        barrier.call_off()
    elif barrier.wait(_PATIENCE):
        return
    if barrier.is_called_off:
        raise RuntimeError(
            f"Only rank {ranks.members[0]} called {method} within {_PATIENCE:g} s, so it did nothing. {advice} If the "
            "others are only slow, call torch.distributed.barrier() first."
        )
    if not barrier.wait(0):
        warn(f"Only {barrier.present()} of {ranks.size} ranks have called {method}, and they are waiting. {advice}")
