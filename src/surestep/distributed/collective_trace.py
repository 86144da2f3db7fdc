"""The collectives of a forward and backward, noted so that a rank that fails can make the rest of them with zeros.

A pass of a new kind has no trace yet. There the ranks call the roll before each collective, and stop together.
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
_PASSES_OF_DOUBT = 20
_latest: list["weakref.ref[CollectiveTrace]"] = []


class Stop(NamedTuple):
    """Collectives that belong together. `stand_in` makes them with zeros, leaving out so many at the start."""

    what: Hashable
    stand_in: Callable[[int], object] | None
    is_common: bool = True  # All ranks come to it together, not only those of one group.
    follow_ups: int = 0  # Collectives that the engine makes right after it, and `stand_in` too.
    can_resume: bool = True  # After some of its collectives.


class PeerFailed(BaseException):
    """Ends a pass, since another rank has failed. A loss function's `except Exception` lets it through."""


@dataclasses.dataclass
class _Known:
    stops: list[Stop]
    doubt: int = 0


class CollectiveTrace:
    """`unnoted` gives the number of collectives so far that need no stand-in."""

    def __init__(self, ranks: Ranks, unnoted: Callable[[], int], has_strangers: bool) -> None:
        self._ranks = ranks
        self._unnoted = unnoted
        self._known: dict[Hashable, _Known] = {}
        self.has_strangers = has_strangers  # Collectives that are no stop, such as the user's own.
        self._made: list[Stop] = []
        self.is_open = False
        # For a rank that fails before its first pass has begun.
        self._kind: Hashable = object()
        self._groups: list[object] = []
        self._asks = False
        self._start = 0
        self._expected = 0
        self._stop_began: int | None = None

    def begin(self, kind: Hashable, *, may_ask: bool, is_whole: bool = True) -> None:
        """Passes of one `kind`, which must be the same on all ranks, are expected to make the same collectives."""
        self._kind = kind
        self._made = []
        self._groups = training_groups()
        self._asks = may_ask and kind not in self._known
        self._start = self._count()
        self._expected = self._start if is_whole else self._start - 1  # What came before counts as untraced.
        self._stop_began = None
        self.is_open = True
        _latest[:] = [weakref.ref(self)]

    def _count(self) -> int:
        return collectives_begun(self._groups) - self._unnoted()

    def visit(self, stop: Stop, action: Callable[[], _Result]) -> _Result:
        if not self.is_open or self._stop_began is not None:
            return action()
        if self._asks:
            self._call_the_roll(stop.is_common)
        self._made.append(stop)
        began = self._count()
        self._stop_began = began
        result = action()
        self._expected += self._count() - began + stop.follow_ups
        self._stop_began = None
        return result

    def _roll(self, has_failed: bool, waits_for_all: bool) -> tuple[float, float]:
        before = self._count()
        flags = torch.tensor([has_failed, not waits_for_all], dtype=torch.float32, device=self._ranks.device)
        failed, passing_by = self._ranks.total_by_way_of_the_first(flags).tolist()
        self._expected += self._count() - before
        return failed, passing_by

    def _call_the_roll(self, waits_for_all: bool) -> None:
        while True:  # One group of ranks may gather its shards more often than another.
            failed, passing_by = self._roll(False, waits_for_all)
            if failed:
                raise PeerFailed
            if not (waits_for_all and passing_by):
                return

    def end(self) -> None:
        if not self.is_open:
            return
        if self._asks:
            self._call_the_roll(True)
        self.close()
        self.has_strangers = self._count() != self._expected
        known = self._known.setdefault(self._kind, _Known(self._made))
        if _outline(known.stops) != _outline(self._made):
            known.stops = self._made
            known.doubt = _PASSES_OF_DOUBT
        elif known.doubt:
            known.doubt -= 1

    def close(self) -> None:
        self.is_open = False

    def keep_up(self, error: Exception, failures: Failures, first: Callable[[], None] | None = None) -> None:
        """Hold the error, and bring this rank to the verdict together with the others. `first` precedes any stop."""
        self.close()
        here = self._count()
        made = self._made
        rest = self._rest()
        is_inside = self._stop_began is not None
        met_strangers = (here if self._stop_began is None else self._stop_began) != self._expected
        calls = [(stop.stand_in, 0) for stop in rest or ()]
        if self._stop_began is not None:
            done = here - self._stop_began
            calls.insert(0, (made[-1].stand_in if made[-1].can_resume or not done else None, done))
        if self.has_strangers or met_strangers or rest is None or any(call is None for call, _ in calls):
            failures.hold(error, len(made))
            return failures.require_company(f"{len(made)}/{here - self._start}/{is_inside}")
        if self._asks:
            failures.hold(error, len(made), FOR_AN_ANSWER)
        else:
            failures.hold(error, len(made))
        with failures.keeping_up():
            if not made and first is not None:
                first()
            for call, done in calls:
                assert call is not None
                call(done)
            if self._asks:
                self._roll(True, True)
                failures.is_known = True

    def _rest(self) -> list[Stop] | None:
        """Return the stops that the other ranks have ahead of them, if that is known."""
        if self._asks:
            return []
        known = self._known.get(self._kind)
        count = len(self._made)
        if known is None or known.doubt or _outline(known.stops[:count]) != _outline(self._made):
            return None
        return known.stops[count:]


def passing(stop: Stop, action: Callable[[], _Result]) -> _Result:
    """Note a stop in the pass that began last. An engine does not know whose pass it serves."""
    trace = _latest[0]() if _latest else None
    return action() if trace is None else trace.visit(stop, action)


def _outline(stops: list[Stop]) -> list[Hashable]:
    return [stop.what for stop in stops]
