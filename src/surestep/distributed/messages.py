"""Messages between a pipeline's ranks over gloo, which are asked for ahead of time.

gloo moves a message only once the receiver has asked for it. Asking late costs a round trip, and whoever is inside gloo
when the answer arrives can lose a whole time slice to its thread.
"""

import collections
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from surestep.distributed.ranks import Ranks

_FIRST_TAG, _TAGS = 2**29, 2**28  # Far from those of a user's own messages.
_ANNOUNCED = (((3,), torch.int64),)
_counters: "weakref.WeakKeyDictionary[Any, Iterator[int]]" = weakref.WeakKeyDictionary()


def new_tag(ranks: Ranks) -> int:
    """All ranks must call this. No tag is used twice, since an inbox that was dropped may still ask for messages."""
    return _FIRST_TAG + next(_counters.setdefault(ranks.group, itertools.count())) % _TAGS


def _plain(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor


class Outbox:
    def __init__(self, ranks: Ranks, receiver: int, tag: int) -> None:
        self._group, self._receiver, self._tag = ranks.group, receiver, tag
        self._under_way: list[Any] = []

    def send(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            self._under_way.append(self._group.send([_plain(tensor.contiguous())], self._receiver, self._tag))

    def finish(self) -> None:
        while self._under_way:
            self._under_way.pop().wait()


class Inbox:
    """Takes rounds of `count` messages, each of tensors with these shapes and dtypes."""

    def __init__(
        self, ranks: Ranks, sender: int, tag: int, specs: Sequence[tuple[Sequence[int], torch.dtype]], count: int
    ) -> None:
        self._group, self._sender, self._tag, self._specs, self._count = ranks.group, sender, tag, specs, count
        self._asked: collections.deque[tuple[list[Tensor], list[Any]]] = collections.deque()

    def ask(self) -> None:
        """Ask for the next round, unless one is under way."""
        for _ in range(0 if self._asked else self._count):
            tensors = [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in self._specs]
            self._asked.append((tensors, [self._group.recv([_plain(t)], self._sender, self._tag) for t in tensors]))

    def take(self) -> list[Tensor]:
        self.ask()
        tensors, transfers = self._asked.popleft()
        for transfer in transfers:
            transfer.wait()
        return tensors


class Announcer:
    """Takes three integers from a pipeline's first rank to its others, between hosts. The first rank does not wait."""

    def __init__(self, host: Ranks, pipeline: Ranks) -> None:
        (first, *others), tag = map(host.members.index, pipeline.members), new_tag(host)
        self._inbox = Inbox(host, first, tag, _ANNOUNCED, 1) if pipeline.rank else None
        self._outboxes = [] if pipeline.rank else [Outbox(host, other, tag) for other in others]

    def announce(self, numbers: tuple[int, int, int]) -> Sequence[int]:
        """Return the first rank's numbers."""
        if self._inbox is not None:
            return self._inbox.take()[0].tolist()
        message = [torch.tensor(numbers, dtype=torch.int64, device="cpu")]
        for outbox in self._outboxes:
            outbox.send(message)
        return numbers

    def finish(self) -> None:
        for outbox in self._outboxes:
            outbox.finish()
        if self._inbox is not None:
            self._inbox.ask()
