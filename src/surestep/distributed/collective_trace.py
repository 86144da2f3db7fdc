"""The collectives of a forward and backward, recorded so that a rank that fails can make the rest with zeros.

A pass of a new kind has no trace yet. There the ranks ask before each collective whether one has failed, and stop
together if so.
"""

import dataclasses
import weakref
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

import torch

from surestep._torch.groups import collectives_begun
from surestep.distributed.failures import FOR_AN_ANSWER, Failures
from surestep.distributed.ranks import Ranks, training_groups

_Result = TypeVar("_Result")
# A trace that has changed is trusted again after so many equal passes.
_PASSES_UNTIL_TRUSTED = 20
_latest: list["weakref.ref[CollectiveTrace]"] = []


class Collective(NamedTuple):
    """One entry of a trace: a collective, or a few that belong together.

    `stand_in(done)` makes them with zeros, leaving out the first `done`.
    """

    key: Hashable
    stand_in: Callable[[int], object] | None
    is_common: bool = True  # All ranks come to it together, not only those of one group.
    follow_ups: int = 0  # Collectives that FSDP2 makes right after it, and `stand_in` too.
    can_resume: bool = True  # After some of its collectives.


class PeerFailed(BaseException):
    """Ends a pass, since another rank has failed. A loss function's `except Exception` lets it through."""


@dataclasses.dataclass
class _KnownPass:
    """The collectives that the latest pass of one kind made."""

    collectives: list[Collective]
    passes_until_trusted: int = 0


class CollectiveTrace:
    """Records the collectives of each kind of pass, and replays the rest of them on a rank that has failed.

    `ignored` gives the number of collectives so far that need no stand-in.
    """

    def __init__(self, ranks: Ranks, ignored: Callable[[], int], has_untraced_collectives: bool) -> None:
        self._ranks = ranks
        self._ignored = ignored
        self._known: dict[Hashable, _KnownPass] = {}
        self.has_untraced_collectives = has_untraced_collectives  # Such as the user's own.
        self._made: list[Collective] = []
        self.is_open = False
        # For a rank that fails before its first pass has begun.
        self._kind: Hashable = object()
        self._groups: list[object] = []
        self._polls = False
        self._start = 0
        self._expected = 0
        self._running_since: int | None = None

    def begin(self, kind: Hashable, *, may_ask: bool, is_whole: bool = True) -> None:
        """Start to record a pass.

        Passes of one `kind`, which must be the same on all ranks, are expected to make the same collectives.
        """
        self._kind = kind
        self._made = []
        self._groups = training_groups()
        self._polls = may_ask and kind not in self._known
        self._start = self._count()
        self._expected = self._start if is_whole else self._start - 1  # What came before counts as untraced.
        self._running_since = None
        self.is_open = True
        _latest[:] = [weakref.ref(self)]

    def _count(self) -> int:
        return collectives_begun(self._groups) - self._ignored()

    def run(self, collective: Collective, action: Callable[[], _Result]) -> _Result:
        """Call `action`, which makes this collective, and record it if a pass is open."""
        if not self.is_open or self._running_since is not None:
            return action()
        if self._polls:
            self._check_peers(collective.is_common)
        self._made.append(collective)
        began = self._count()
        self._running_since = began
        result = action()
        self._expected += self._count() - began + collective.follow_ups
        self._running_since = None
        return result

    def _poll(self, has_failed: bool, waits_for_all: bool) -> tuple[float, float]:
        """Return how many ranks have failed, and how many do not wait for all the others."""
        before = self._count()
        flags = torch.tensor([has_failed, not waits_for_all], dtype=torch.float32, device=self._ranks.device)
        failed, not_waiting = self._ranks.total_by_way_of_the_first(flags).tolist()
        self._expected += self._count() - before
        return failed, not_waiting

    def _check_peers(self, waits_for_all: bool) -> None:
        """Raise `PeerFailed` if another rank has failed."""
        while True:  # One group of ranks may gather its shards more often than another.
            failed, not_waiting = self._poll(False, waits_for_all)
            if failed:
                raise PeerFailed
            if not (waits_for_all and not_waiting):
                return

    def end(self) -> None:
        """End a pass that has succeeded, and remember its collectives."""
        if not self.is_open:
            return
        if self._polls:
            self._check_peers(True)
        self.close()
        self.has_untraced_collectives = self._count() != self._expected
        known = self._known.setdefault(self._kind, _KnownPass(self._made))
        if _keys(known.collectives) != _keys(self._made):
            known.collectives = self._made
            known.passes_until_trusted = _PASSES_UNTIL_TRUSTED
        elif known.passes_until_trusted:
            known.passes_until_trusted -= 1

    def close(self) -> None:
        """Stop recording, and remember nothing."""
        self.is_open = False

    def finish_after_error(self, error: Exception, failures: Failures, first: Callable[[], None] | None = None) -> None:
        """Hold the error, and make the pass's remaining collectives with zeros to reach the verdict.

        `first` is called before them if the pass has made none yet.
        """
        self.close()
        here = self._count()
        made = self._made
        rest = self._remaining()
        is_inside = self._running_since is not None
        met_untraced = (here if self._running_since is None else self._running_since) != self._expected
        calls = [(collective.stand_in, 0) for collective in rest or ()]
        if self._running_since is not None:
            done = here - self._running_since
            calls.insert(0, (made[-1].stand_in if made[-1].can_resume or not done else None, done))
        if self.has_untraced_collectives or met_untraced or rest is None or any(call is None for call, _ in calls):
            failures.hold(error, len(made))
            return failures.require_all_to_fail(f"{len(made)}/{here - self._start}/{is_inside}")
        if self._polls:
            failures.hold(error, len(made), FOR_AN_ANSWER)
        else:
            failures.hold(error, len(made))
        with failures.giving_up_on_error():
            if not made and first is not None:
                first()
            for call, done in calls:
                assert call is not None
                call(done)
            if self._polls:
                self._poll(True, True)
                failures.is_known = True

    def _remaining(self) -> list[Collective] | None:
        """Return the collectives that the other ranks have ahead of them, if that is known."""
        if self._polls:
            return []
        known = self._known.get(self._kind)
        count = len(self._made)
        if known is None or known.passes_until_trusted or _keys(known.collectives[:count]) != _keys(self._made):
            return None
        return known.collectives[count:]


def run_traced(collective: Collective, action: Callable[[], _Result]) -> _Result:
    """Run a collective as part of the pass that began last. DDP and FSDP2 do not know whose pass they serve."""
    trace = _latest[0]() if _latest else None
    return action() if trace is None else trace.run(collective, action)


def _keys(collectives: list[Collective]) -> list[Hashable]:
    return [collective.key for collective in collectives]
