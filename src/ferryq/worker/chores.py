"""What a worker does by the clock: its lease, recovery, delays, timers, sweeping, history."""

import logging
import os
import socket
from collections.abc import Callable
from datetime import UTC, datetime
from itertools import product
from time import monotonic

from ferryq import bodies
from ferryq.policy.priority import ALL
from ferryq.storage import history, moments, upkeep
from ferryq.storage.declarations import Declarations
from ferryq.storage.rings import Ring
from ferryq.storage.rows import Draft
from ferryq.storage.source import UNSYNCED
from ferryq.storage.store import Store
from ferryq.worker.desk import Desk
from ferryq.worker.keeper import Keeper
from ferryq.worker.plans import Timer
from ferryq.worker.pool import Pool

PULSE_EVERY = 1.02
SWEEP_SPACING = 0.02
# After an outage every lease has lapsed. Live workers get this long to renew theirs.
RECONNECT_GRACE = 5.0

log = logging.getLogger("ferryq")


class Chores:
    def __init__(
        self, desk: Desk, store: Store, pools: list[Pool], follow: Callable[[Declarations], None]
    ) -> None:
        self._desk, self._store, self._pools, self._follow = desk, store, pools, follow
        self._source, self._database = desk.source, desk.database
        self._queues = list(desk.plan.queues)
        self._keeper: Keeper | None = None
        self._pulse_at = self._recover_from = 0.0
        self._history_at = monotonic() + history.WRITTEN_EVERY
        self._sweep_at: float | None = None
        self._lapsed: list[int] = []
        self._due: dict[str, float] = {}
        self._ticks = {name: 0.0 for name, queue in desk.plan.queues.items() if queue.timer}
        self._registered = False
        self._described: dict[str, object] = {}
        self._outdated = True

    @property
    def pending(self) -> bool:
        """Whether a chore that may make messages ready is due."""
        now = self._database.now()
        due = any(at <= now for at in (*self._due.values(), *self._ticks.values()))
        return due or bool(self._lapsed) or self._sweep_at is not None

    def start(self) -> None:
        self._keeper = Keeper(self._database.location, self._source.worker, self._source.lease)

    def stop(self) -> None:
        if self._keeper:
            self._keeper.stop()

    def pulse_now(self) -> None:
        self._pulse_at = 0.0

    def declarations_changed(self) -> None:
        self._outdated, self._pulse_at = True, 0.0

    def waiting_in(self, queue: str) -> None:
        if queue in self._desk.plan.queues:
            self._due[queue] = 0.0

    def reconnected(self) -> None:
        self._recover_from = monotonic() + min(RECONNECT_GRACE, self._source.lease)

    def check_in(self) -> None:
        """Register, follow the declarations, renew the lease, and look for unannounced work."""
        if not self._registered:
            if not self._desk.may_write():
                return
            self._described = self._details()
            self._source.join(self._described)
            self._registered = True
        if self._outdated:
            with self._database.link() as link:
                declarations = self._store.catalog.current(link)
            self._source.revision, self._outdated = declarations.revision, False
            self._follow(declarations)
        if monotonic() >= self._pulse_at:
            self._pulse()
        self._desk.wake_in(self._pulse_at - monotonic())

    def _pulse(self) -> None:
        # A queue with a known backlog surveys itself.
        busy = {
            name for pool in self._pools for name, f in pool.agenda.active.items() if f.lanes.levels
        }
        pulse = self._source.pulse(self._queues)
        self._pulse_at = monotonic() + min(PULSE_EVERY, self._source.lease / 5)
        if self._keeper:
            self._keeper.stand_down()
        self._due = pulse.due
        self._desk.heard(
            Ring("returned" if queue in busy else "ready", queue, priority)
            for queue, priority in pulse.tops.items()
        )
        for pool, (queue, top) in product(self._pools, pulse.tops.items()):
            pool.glimpsed(queue, top)
        if pulse.untidy and self._sweep_at is None:
            self._sweep_at = 0.0
        if pulse.others_lapsed and monotonic() >= self._recover_from:
            self._lapsed = self._source.lapsed_workers()
        if not pulse.registered:
            log.warning("this worker's lease lapsed, and another has taken over its messages")
            self._registered = False
            self.reconnected()
            for pool in self._pools:
                for feed in pool.agenda.active.values():
                    feed.flush()
        if pulse.revision != self._source.revision:
            self._outdated = True
        if self._outdated or not self._registered:
            self.check_in()

    def attend(self) -> None:
        desk = self._desk
        while self._lapsed and desk.may_write():
            if count := self._source.recover(self._lapsed.pop()):
                log.warning("recovered %d messages from a worker whose lease lapsed", count)
        for queue in self._fallen_due(self._ticks):
            if timer := desk.plan.queues[queue].timer:
                self._ticks[queue] = self._tick(queue, timer)
        for queue in self._fallen_due(self._due):
            if (due := self._source.advance(queue)) is None:
                del self._due[queue]
            else:
                self._due[queue] = due
        if moments_ahead := [*self._due.values(), *self._ticks.values()]:
            left = min(moments_ahead) - self._database.now()
            if left > 0 or desk.may_write():  # else the end of the open batch wakes the loop
                desk.wake_in(max(0.001, left))
        if self._sweep_at is not None and not desk.writer_taken:
            self._sweep()
        if monotonic() >= self._history_at and not desk.writer_taken:
            self.store_history()

    def _fallen_due(self, moments_by_queue: dict[str, float]) -> list[str]:
        now = self._database.now()
        due = [queue for queue, moment in moments_by_queue.items() if moment <= now]
        return due if due and self._desk.may_write() else []

    def _tick(self, queue: str, timer: Timer) -> float:
        """Send the tick that is due, unless another worker has. Gives the time of the next."""
        with self._source.transaction() as link:
            now = self._database.now()
            upcoming = timer.schedule.after(now)
            due = moments.hold(link, moments.TIMER, timer.identity, first=upcoming)
            if due > now:
                return due
            # However many ticks were missed, this one stands for them all.
            moments.move(link, moments.TIMER, timer.identity, upcoming)
            body = bodies.encode({"due": datetime.fromtimestamp(due, UTC)})
            self._store.send_within(link, queue, Draft(body, timer.priority))
        return upcoming

    def _sweep(self) -> None:
        if self._sweep_at is not None and monotonic() >= self._sweep_at:
            with self._source.transaction(UNSYNCED) as link:
                dead, more = upkeep.sweep(link)
            for queue in dead.keys() & self._desk.plan.queues.keys():
                log.warning(
                    "%s: %d messages expired, and are dead letters", queue, len(dead[queue])
                )
                self._desk.meter.set_back(queue, dead[queue])
            self._sweep_at = monotonic() + SWEEP_SPACING if more else None
        if self._sweep_at is not None:
            self._desk.wake_in(self._sweep_at - monotonic())

    def store_history(self) -> None:
        self._history_at = monotonic() + history.WRITTEN_EVERY
        if activities := self._desk.meter.activities:
            for feed in (feed for pool in self._pools for feed in pool.feeds.values()):
                if feed.name in activities:
                    activities[feed.name].in_singles = feed.batching.singles_left > 0
            with self._source.transaction(UNSYNCED) as link:
                history.store(link, activities)
            activities.clear()
        if self._registered and (details := self._details()) != self._described:
            self._source.describe(details)
            self._described = details
        for pool in self._pools:
            pool.busiest = len(pool.runs)

    def _details(self) -> dict[str, object]:
        pools = [*map(_described, self._pools)]
        return {"host": socket.gethostname(), "pid": os.getpid(), "pools": pools}


def _described(pool: Pool) -> dict[str, object]:
    served = pool.plan.priorities
    return {
        "name": pool.plan.name,
        "queues": list(served),
        "priorities": {queue: sorted(levels) for queue, levels in served.items() if levels != ALL},
        "size": pool.size,
        "busy": pool.busiest,
    }
