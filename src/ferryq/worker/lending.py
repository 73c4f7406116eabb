"""Preemption: which work waits for a slot of one pool, and who lends it one."""

from collections.abc import Collection, Mapping
from time import monotonic

from ferryq.policy import preemption
from ferryq.policy.ordering import QueueOrder, Rank
from ferryq.worker.feed import Feed
from ferryq.worker.plain import PlainRun
from ferryq.worker.run import Run


class Lending:
    def __init__(self, order: QueueOrder, feeds: Mapping[str, Feed], runs: Collection[Run]) -> None:
        self._order, self._feeds, self._runs = order, feeds, runs
        self._waiting: tuple[Rank, float] | None = None
        """The best work that has no slot, and since when."""

    def heard_of(self, rank: Rank) -> None:
        """Any thread may call this."""
        waiting = self._waiting
        if not waiting or waiting[0] < rank:
            self._waiting = rank, monotonic()

    def left_waiting(self, tops: Mapping[str, int]) -> None:
        """After a dispatch, given the urgency of each queue that found no slot."""
        best = max(filter(None, map(self._rank, tops.keys(), tops.values())), default=None)
        waiting = self._waiting
        if best is None:
            self._waiting = None
        elif not waiting or waiting[0] != best:
            self._waiting = best, monotonic()

    def _rank(self, queue: str, top: int) -> Rank | None:
        feed = self._feeds[queue]
        # Under weights, a backlog that has had a turn waits for its next.
        urgency = feed.lanes.newcomer if self._order.weighted else top
        return None if urgency is None else (feed.place, urgency)

    def should_lend(self, run: PlainRun) -> bool:
        """Asked on the handler's own thread."""
        run.desk.hear()
        if not (waiting := self._waiting) or not (own := run.rank):
            return False
        others = (r.rank for r in list(self._runs) if isinstance(r, PlainRun) and not r.paused)
        lends = preemption.should_lend(
            own, filter(None, others), waiting[0], monotonic() - waiting[1]
        )
        if lends:
            self._waiting = None
            run.lends_until = self._order.claimed + self._order.lent_by(run.feed.name, own[1])
        return lends
