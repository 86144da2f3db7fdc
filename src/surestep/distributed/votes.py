"""Lets the hosts agree on small things between steps, in a group of their own.

A rank that leaves a loop cannot know where the others are. Its vote pairs with none of training's collectives, and it
can give up waiting.
"""

import time
from collections.abc import Sequence

import torch
import torch.distributed as dist

from surestep.distributed.failures import disconnect
from surestep.distributed.ranks import Ranks

_PAUSE = 0.002


class Votes:
    """Collectives on a few host values, which can time out."""

    def __init__(self, ranks: Ranks) -> None:
        """`ranks` are those of `Ranks.apart`."""
        self._ranks = ranks

    def largest(self, numbers: Sequence[int], seconds: float | None = None) -> list[int] | None:
        """Return the largest of each number over the ranks, or None if a rank is gone or takes more than `seconds`."""
        if self._ranks.size == 1:
            return list(numbers)
        found = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        try:
            work = dist.all_reduce(found, dist.ReduceOp.MAX, group=self._ranks.group, async_op=True)
            assert work is not None
            start = time.monotonic()
            while seconds is not None and not work.is_completed():
                if time.monotonic() - start > seconds:
                    disconnect(self._ranks.group)  # The process could not exit with a collective pending.
                    return None
                time.sleep(_PAUSE)
            work.wait()
        except RuntimeError:
            return None
        return found.tolist()
