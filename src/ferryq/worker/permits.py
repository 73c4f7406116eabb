"""A queue's rate limit, shared by all workers through one stored moment."""

from ferryq.policy.throttle import Rate
from ferryq.storage import moments
from ferryq.storage.rows import Row, message_count
from ferryq.storage.source import UNSYNCED
from ferryq.worker.desk import Desk

SHORTEST_WAIT = 0.01


class Permits:
    """Taken just before a claim, so that each goes to the most urgent message of its moment."""

    def __init__(self, desk: Desk, queue: str, rate: Rate) -> None:
        self._desk, self._queue, self._rate = desk, queue, rate
        self._next_at = 0.0

    def exhausted(self, now: float) -> bool:
        if self._next_at > now:
            self._desk.wake_in(max(self._next_at - now, SHORTEST_WAIT))
        return self._next_at > now

    def take(self, wanted: int) -> int:
        if self.exhausted(now := self._desk.database.now()):
            return 0
        with self._desk.source.transaction(UNSYNCED) as link:
            spent_until = moments.hold(link, moments.THROTTLE, self._queue, first=now)
            granted, self._next_at = self._rate.grant(
                spent_until, self._desk.database.now(), wanted
            )
            moments.move(link, moments.THROTTLE, self._queue, self._next_at)
        self.exhausted(now)
        return granted

    def adjust(self, granted: int, claimed: list[Row]) -> None:
        """Give back the permits that found no message, or pay for the rest of a session."""
        if extra := message_count(claimed) - granted:
            with self._desk.source.transaction(UNSYNCED) as link:
                spent_until = moments.hold(link, moments.THROTTLE, self._queue, self._next_at)
                self._next_at = spent_until + extra * self._rate.interval
                moments.move(link, moments.THROTTLE, self._queue, self._next_at)
