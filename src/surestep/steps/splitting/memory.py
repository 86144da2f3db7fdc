"""For `micro_batches="auto"`: the sizes that have run out of memory, and the split that a batch therefore gets."""

import math

import torch

from surestep.distributed.ranks import Ranks
from surestep.distributed.votes import Votes
from surestep.loss.batches import Batch, lengths_in, splittable

# The number of elements in a row, and in a micro-batch.
Size = tuple[float, float]


class RanOutOfMemory(torch.OutOfMemoryError):
    """Forward or backward did, on some rank. Nothing has changed, so the batch can be taken again."""


def most_rows(batch: Batch) -> int:
    return max(lengths_in(batch), default=1) or 1


def size_of(batch: Batch, count: int) -> Size:
    """Return the size of the largest of so many micro-batches."""
    rows = most_rows(batch)
    row = max(1.0, sum(math.prod(getattr(each, "shape", ())) for each in splittable(batch)) / rows)
    return row, row * math.ceil(rows / count)


def _is_at_least(size: Size, other: Size) -> bool:
    """Longer rows never need less memory for each element, but shorter ones may, as in attention."""
    return size[0] >= other[0] and size[1] >= other[1]


class MemoryLimit:
    """The smallest sizes that have not fitted."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._votes: Votes | None = None
        self.too_large: list[Size] = []
        self.ran_out = False  # On this rank, in the latest attempt.

    def add(self, size: Size) -> None:
        if not any(_is_at_least(size, known) for known in self.too_large):
            self.too_large = [known for known in self.too_large if not _is_at_least(known, size)] + [size]

    def count_for(self, batch: Batch) -> int:
        """Return the fewest micro-batches, by doubling, that are not known to be too large."""
        count = 1
        rows = most_rows(batch) if self.too_large else 1
        while count < rows and any(_is_at_least(size_of(batch, count), known) for known in self.too_large):
            count *= 2
        return min(count, rows)

    def agreed_count_for(self, batch: Batch) -> int:
        """All ranks split alike, since FSDP2 gathers for each micro-batch. While all has fitted, nothing is sent."""
        if not self.too_large:
            return 1
        return self.count_for(batch) if self._ranks.size == 1 else self.largest(self.count_for(batch))

    def add_from_all(self, batch: Batch, count: int) -> bool:
        """Note the sizes that ran out on any rank. Return whether they can all be split further."""
        own = (size_of(batch, count), count < most_rows(batch)) if self.ran_out else None
        failed = list(filter(None, self._ranks.gather(own)))
        if not all(can_be_split for _, can_be_split in failed):
            return False
        for size, _ in failed:
            self.add(size)
        return True

    def largest(self, number: int) -> int:
        """Return the largest over the ranks. Only the hosts meet, so none waits for its device."""
        self._votes = self._votes or Votes(self._ranks.apart())
        if (found := self._votes.largest([number])) is None:
            raise RuntimeError("Another rank is gone. Start the job again from its checkpoint.")
        return found[0]


def one_row_does_not_fit(error: BaseException, splits_model: bool) -> torch.OutOfMemoryError:
    also = " Under this loss, the modules' outputs are held for the whole batch." if splits_model else ""
    return torch.OutOfMemoryError(
        f"Even one row at a time does not fit in memory, and nothing was updated.{also} Use shorter rows, a lower "
        f"precision, activation checkpointing or a smaller model. The error was: {error}"
    )
