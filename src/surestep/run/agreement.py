"""How the ranks of a run agree on what to do next: go on, save, validate, end, or leave the loop."""

from typing import NamedTuple, TypeVar

from surestep.distributed.ranks import Ranks
from surestep.distributed.votes import Votes
from surestep.run.stopping import Interrupted, StopRequest
from surestep.saving.run_link import RunLink

_Item = TypeVar("_Item")
_SECONDS_FOR_OTHERS = 15.0  # How long a rank that has left the loop waits for the others, beyond two steps' time.


class Vote(NamedTuple):
    """Each rank gives these, and gets the largest of each. All votes have one form, so that any two can pair."""

    stays: int = 0
    leaves: int = 0
    signal: int = 0
    save: int = 0
    failed: int = 0
    epochs: int = 0
    ended: int = 0
    goes_on: int = 0
    steps: int = 0
    minus_steps: int = 0


class Agreement:
    """Casts this rank's votes, which also spread a stop signal to all ranks."""

    def __init__(self, link: RunLink, ranks: Ranks, stop: StopRequest) -> None:
        self._link = link
        self._ranks = link.group_for("votes", ranks)
        self._votes = Votes(self._ranks)
        self._stop = stop

    def _cast(self, mine: Vote, seconds: float | None = None) -> Vote | None:
        found = self._votes.largest(mine._replace(signal=self._stop.signal or 0), seconds)
        if found is None:  # The group's connections are closed, so a later loop needs another.
            self._link.groups.pop("votes", None)
            return None
        vote = Vote(*found)
        self._stop.signal = self._stop.signal or vote.signal or None
        return vote

    def stay(self, mine: Vote, *, may_stop: bool) -> Vote:
        """Vote from inside the loop, and return the result.

        Raise if the loop must be left: because another rank has, or with `may_stop` because of a signal.
        """
        if (vote := self._cast(mine._replace(stays=1))) is None:
            raise RuntimeError("Another rank has left the Run's loop, or has died. Start the job again to resume.")
        if vote.signal and (vote.leaves or may_stop):
            raise Interrupted
        if vote.leaves:
            raise RuntimeError("Another rank has left the Run's loop, by an error or a `break` that this one lacks.")
        return vote

    def leave(self, mine: Vote, step_seconds: float) -> Vote | None:
        """Vote to leave until all ranks do, and return the result, or None if they don't all follow."""
        while True:
            vote = self._cast(mine._replace(leaves=1), _SECONDS_FOR_OTHERS + 2 * step_seconds)
            if vote is None or not vote.stays:
                return vote

    def gather(self, item: _Item) -> list[_Item]:
        """Return every rank's item, after a vote has shown that all ranks are there."""
        self.stay(Vote(), may_stop=False)
        return self._ranks.gather(item)
