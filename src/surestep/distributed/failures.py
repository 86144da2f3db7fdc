"""Takes an error on one rank to all of them.

The rank holds its error, keeps up with the step's collectives, and sets a flag in the verdict's. Then all exchange the
message, and raise. A rank that cannot keep up closes its connections, so that no other waits for it.
"""

import contextlib
import datetime
import logging
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from surestep._torch.groups import is_lost_connection
from surestep.distributed.ranks import Ranks, backends_of, training_groups
from surestep.distributed.store_barrier import StoreBarrier
from surestep.runtime.errors import is_out_of_memory
from surestep.runtime.text import listing, printable

# Seconds that a failed rank waits, on top of a few steps' time: for the others to fail too, to say that they have not,
# and to reach the verdict.
_FOR_COMPANY = 5.0
FOR_AN_ANSWER = 10.0
_FOR_THE_VERDICT = 60.0
_STEPS_OF_PATIENCE = 3
_CULPRIT = "surestep/culprit"
_LONGEST_MESSAGE = 2000
_UNUSED_TAG = 2**30 - 1


class Held(NamedTuple):
    """`position` orders the errors of one step, since a rank may fail on the zeros that a failed one has sent."""

    error: Exception
    position: int


class _Told(NamedTuple):
    position: int
    rank: int
    kinds: list[tuple[str, str]]  # The module and name of its class, and of each base.
    message: str


class Failures:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.held: Held | None = None
        self.is_known = False  # To the hosts of all ranks, ahead of the verdict.
        self.has_given_up = False
        self._watchdog: threading.Timer | None = None
        self._last_verdict: float | None = None
        self._step_seconds = 0.0

    def hold(self, error: Exception, position: int = 0, patience: float = _FOR_THE_VERDICT) -> None:
        """Keep a step's first error for its verdict. If that does not come in time, close the connections."""
        if is_lost_connection(error):
            raise self.give_up(error)
        if self.held is None:
            if is_out_of_memory(error):  # Its frames hold the memory that keeping up needs.
                traceback.clear_frames(error.__traceback__)
            self.held = Held(error, position)
            self._watchdog = threading.Timer(self._with_steps(patience), self.give_up, [error])
            self._watchdog.daemon = True
            self._watchdog.start()

    def _with_steps(self, seconds: float) -> float:
        return seconds + _STEPS_OF_PATIENCE * self._step_seconds

    def require_all_to_fail(self, place: object = "") -> None:
        """For a rank that cannot keep up. All is well if every rank has failed at the same `place`."""
        assert self.held is not None
        barrier = StoreBarrier(self._ranks, f"failure/{place}")
        if not barrier.wait(_FOR_COMPANY + self._step_seconds) and barrier.call_off():
            raise self.give_up(self.held.error)
        self.is_known = True

    def give_up(self, error: Exception) -> Exception:
        """Close the connections, and return the error to raise. The first rank to do so leaves its own for the rest."""
        self.has_given_up = True
        cause = error if self.held is None else self.held.error
        own = "" if is_lost_connection(cause) else f"Rank {self._ranks.global_rank} failed with {_described(cause)}"
        with contextlib.suppress(RuntimeError):  # The store may have gone with its rank.
            store = self._ranks.group.get_group_store()
            if own or store.check([_CULPRIT]):
                own = store.compare_set(_CULPRIT, "", own).decode()
        for group in training_groups():
            disconnect(group)
        if not own:
            return error
        stop = RuntimeError(
            f"{own}\nThat rank could not join the collectives that the others were in, so the connections were closed. "
            "Nothing was updated. Start the job again from its checkpoint."
        )
        stop.__cause__ = cause
        return stop

    @contextlib.contextmanager
    def giving_up_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise self.give_up(error)  # noqa: B904

    def note_verdict(self) -> None:
        now = time.monotonic()
        self._step_seconds = now - (self._last_verdict or now)
        self._last_verdict = now

    def release(self) -> Held | None:
        """End the step, and return its error on this rank."""
        if self._watchdog is not None:
            self._watchdog.cancel()
        held = self.held
        self.held = None
        self._watchdog = None
        self.is_known = False
        return held

    def postpone(self) -> Held | None:
        """Like `release`, where the other hosts have yet to read the flag. No next call may come, so log the error."""
        if (held := self.release()) is not None:
            logging.getLogger("surestep").warning(
                "Rank %d failed with %s\nThe step is skipped, and all ranks will raise this in their next call.",
                self._ranks.global_rank,
                _described(held.error),
            )
        return held

    def note_known(self) -> None:
        self.is_known = True

    def exchange(self, held: Held | None, outcome: str) -> Exception:
        """Return what to raise. It has one type on all ranks, so that all take the same `except` branch."""
        own = None
        if held is not None:
            kinds = [(kind.__module__, kind.__qualname__) for kind in type(held.error).__mro__]
            own = _Told(held.position, self._ranks.global_rank, kinds, str(held.error)[:_LONGEST_MESSAGE])
        first, *others = sorted(filter(None, self._ranks.gather(own)))
        if own is not None and own.kinds == first.kinds and len(others) + 1 == self._ranks.size:
            assert held is not None
            if all(told.message == first.message for told in others):
                return held.error
        also = f" These ranks failed too: {listing([str(told.rank) for told in others])}." if others else ""
        message = f"On rank {first.rank}: {first.message or first.kinds[0][1]}\n{outcome}{also}"
        if held is not None and own is not None and own.kinds == first.kinds:
            error = _rebuilt(type(held.error), message)
            vars(error).update(vars(held.error))
        else:
            error = _rebuilt(next(filter(None, map(_class_called, first.kinds))), message)
        error.__cause__ = held and held.error
        return error


def disconnect(group: Any) -> None:
    """Make this rank's collectives on the group fail, now and later. On gloo, the other ranks' fail too."""
    backends = backends_of(group)
    if backends.get("cpu") == "gloo" and group.size() > 1:
        with contextlib.suppress(RuntimeError):  # gloo has no abort, but a wait that times out closes all its sockets.
            never_sent = group.recv([torch.empty(1, device="cpu")], (group.rank() + 1) % group.size(), _UNUSED_TAG)
            never_sent.wait(datetime.timedelta(milliseconds=1))
    if "nccl" in backends.values():
        with contextlib.suppress(RuntimeError):
            group.abort()


def _described(error: Exception) -> str:
    return printable(f"{type(error).__name__}: {error}"[:_LONGEST_MESSAGE])


def _class_called(name: tuple[str, str]) -> type[Exception] | None:
    """Nothing is imported for it."""
    found: object = sys.modules.get(name[0])
    for part in name[1].split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) and issubclass(found, Exception) else None


def _rebuilt(kind: type[Exception], message: str) -> Exception:
    """Return an error of this kind with this text, whatever its constructor takes and however it prints."""
    namespace = {"__init__": BaseException.__init__, "__str__": lambda _: message, "__module__": kind.__module__}
    with contextlib.suppress(Exception):
        if str(plain := kind(message)) == message:
            return plain
    try:
        return type(kind.__name__, (kind,), namespace)(message)
    except Exception:
        return RuntimeError(message)
