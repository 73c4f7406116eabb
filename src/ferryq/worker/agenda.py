"""Which of a pool's queues have work, and how urgent it is."""

from collections.abc import Callable, Collection
from time import monotonic

from ferryq.policy.scaling import Demand, Wait, worst
from ferryq.policy.targets import target_for
from ferryq.storage.rings import Ring
from ferryq.worker.desk import Desk
from ferryq.worker.feed import Feed

FEW = 16
REVIEW_SPACING = 0.0001  # for each queue with work
SURVEY_WHILE_WAITING = 0.5


class Agenda:
    """With many queues it looks again at those that changed, and only now and then at all."""

    def __init__(self, desk: Desk, on_found: Callable[[Feed, int], None]) -> None:
        self._desk, self._on_found = desk, on_found
        self.active: dict[str, Feed] = {}
        """The feeds that have, or may have, work."""
        self.tops: dict[str, int] = {}
        """The urgency of the best message that each could start."""
        self._touched: set[Feed] = set()
        self._review_at = 0.0

    def touch(self, feed: Feed) -> None:
        self.active[feed.name] = feed
        self._touched.add(feed)

    def refresh(self, working: Collection[Feed]) -> None:
        count = len(self.active)
        feeds, self._touched = [*self._touched.union(working)], set()
        if count <= FEW or monotonic() >= self._review_at:
            feeds, self._review_at = [*self.active.values()], monotonic() + count * REVIEW_SPACING
        else:
            self._desk.wake_in(self._review_at - monotonic())
        for feed in feeds:
            for priority in feed.keep_fresh(SURVEY_WHILE_WAITING * max(1, count / FEW)):
                self._on_found(feed, priority)
            lacked_permit = feed.permits and feed.lanes.levels and feed.name not in self.tops
            if self.update(feed) is not None and lacked_permit:
                self._desk.on_ring(Ring("ready", feed.name, max(feed.lanes.levels)))
            if feed.idle and feed not in working:
                self.active.pop(feed.name, None)

    def update(self, feed: Feed) -> int | None:
        if (top := feed.top(self._desk.database.now())) is None:
            self.tops.pop(feed.name, None)
        else:
            self.tops[feed.name] = top
        return top

    def put_off(self) -> None:
        """Outside the pool's hours."""
        self.tops.clear()
        for feed in self.active.values():
            feed.flush()

    def demand(self, busy: int) -> Demand:
        now, feeds = self._desk.database.now(), [self.active[name] for name in self.tops]
        waits = [
            Wait(level.waited(now), target_for(feed.queue.targets, priority))
            for feed in feeds
            for priority, level in feed.lanes.levels.items()
        ]
        waited, target = worst(waits) or Wait(0, None)
        return Demand(busy, waited if feeds else None, target)
