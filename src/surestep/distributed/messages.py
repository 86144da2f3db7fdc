"""Messages between a pipeline's ranks over gloo, which are asked for ahead of time.

gloo moves a message only once the receiver has asked for it. Asking late costs a round trip, and whoever is inside gloo
when the answer arrives can lose a whole time slice to its thread.
"""

import collections
import contextlib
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

    def post(self, tensors: Sequence[Tensor]) -> None:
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


class PipelineRanks(Ranks):
    """The first of these is the last to finish a step, and the first that the next one needs.

    So within a step it waits for no exchange: the others' vectors are with it by then, and it broadcasts all of them.
    """

    def __init__(self, group: Any, device: torch.device | None = None) -> None:
        super().__init__(group, device)
        self._boxes: dict[Any, tuple[list[Inbox], Outbox]] = {}
        self._broadcasts: list[Any] | None = None
        self._postponed: list[Inbox] = []

    @contextlib.contextmanager
    def in_a_step(self) -> Iterator[None]:
        self._broadcasts = broadcasts = list[Any]()
        try:
            yield
        finally:
            self._broadcasts = None
            with contextlib.suppress(RuntimeError):  # The next message will tell of a lost connection.
                for broadcast in broadcasts:
                    broadcast.wait()
        if self.rank:
            self.ask_ahead()

    def ask_when_idle(self, inbox: Inbox) -> None:
        if self.rank and self._broadcasts is not None:
            self._postponed.append(inbox)
        else:
            inbox.ask()

    def ask_ahead(self) -> None:
        while self._postponed:
            self._postponed.pop().ask()

    def rows(self, vector: Tensor) -> Tensor:
        if self._broadcasts is None:
            return super().rows(vector)
        if (kind := (vector.shape, vector.dtype)) not in self._boxes:
            tag, others = new_tag(self), range(1, self.size if self.rank == 0 else 0)
            self._boxes[kind] = [Inbox(self, other, tag, [kind], 1) for other in others], Outbox(self, 0, tag)
        inboxes, outbox = self._boxes[kind]
        if self.rank == 0:
            rows = torch.stack([vector, *(inbox.take()[0] for inbox in inboxes)])
            self._broadcasts.append(self.group.broadcast(rows, 0))
            self._postponed += inboxes
        else:
            outbox.post([vector])
            broadcast = self.group.broadcast(rows := vector.new_empty(self.size, *vector.shape), 0)
            self.ask_ahead()
            broadcast.wait()
            outbox.finish()
        return rows


class Announcer:
    """Takes three integers from a pipeline's first rank to its others, between hosts. The first rank does not wait."""

    def __init__(self, host: Ranks, pipeline: PipelineRanks) -> None:
        self._pipeline = pipeline
        (first, *others), tag = map(host.members.index, pipeline.members), new_tag(host)
        self._inbox = Inbox(host, first, tag, _ANNOUNCED, 1) if pipeline.rank else None
        self._outboxes = [] if pipeline.rank else [Outbox(host, other, tag) for other in others]

    def announce(self, numbers: tuple[int, int, int]) -> Sequence[int]:
        """Return the first rank's numbers."""
        if self._inbox is not None:
            return self._inbox.take()[0].tolist()
        message = [torch.tensor(numbers, dtype=torch.int64, device="cpu")]
        for outbox in self._outboxes:
            outbox.post(message)
        return numbers

    def finish(self) -> None:
        for outbox in self._outboxes:
            outbox.finish()
        if self._inbox is not None:
            self._pipeline.ask_when_idle(self._inbox)
