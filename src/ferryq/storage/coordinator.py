"""What workers agree on through the database, whatever carries their messages."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import msgspec

from ferryq.model.rate import Rate
from ferryq.model.rows import Failure, Row
from ferryq.storage import (
    due_times,
    groups,
    history,
    maintenance,
    schedules,
    settlement,
    timers,
    totals,
)
from ferryq.storage.claim import NO_KIND
from ferryq.storage.connection import Connection, Kinds
from ferryq.storage.database import Database
from ferryq.storage.declarations import Catalog, Declarations
from ferryq.storage.notifications import Notification
from ferryq.storage.options import WORKERS, TransactionOptions

CLAIMS_PER_WORKER = 2**32
UNSYNCED = TransactionOptions(by_worker=True, durable=False)


class Coordinator:
    """One worker's lease, and its share in timers, rate limits, sweeping and history."""

    def __init__(self, database: Database, lease: float, catalog: Catalog) -> None:
        self.database, self.lease, self._catalog = database, lease, catalog
        self.worker = database.worker = 1 + int.from_bytes(os.urandom(4)) % (2**31 - 2)
        self.declarations = Declarations(0, {})
        """The declarations that the worker is following."""
        self.details: dict[str, Any] = {}
        self.on_commit: Callable[[set[Notification]], None] = lambda _: None
        """Is given the worker's own notifications, which its listener may bring late or never."""
        self._timers: dict[str, timers.Timer] = {}

    @property
    def revision(self) -> int:
        """The revision of the declarations that the worker is following."""
        return self.declarations.revision

    @contextmanager
    def transaction(self, options: TransactionOptions = WORKERS) -> Iterator[Connection]:
        """Open a transaction whose notifications also reach this worker at once."""
        with self.database.transaction(options) as connection:
            yield connection
            notifications = set(connection.notifications)
        self.on_commit(notifications)

    def follow_declarations(self) -> Declarations:
        """Read the declarations, under which the worker claims from now on."""
        with self.database.connection() as connection:
            self.declarations = self._catalog.current(connection)
        return self.declarations

    # Membership

    def join(self, details: Mapping[str, Any]) -> None:
        """Register the worker, which may then claim."""
        self.details |= dict(details)
        with self.transaction(UNSYNCED if self.database.single_writer else WORKERS) as connection:
            connection.write(
                "workers.join",
                id=self.worker,
                until=self.database.now() + self.lease,
                details=msgspec.json.encode(self.details).decode(),
            )

    def describe(self, details: Mapping[str, Any]) -> None:
        """Add to what monitoring and other workers are told of this one."""
        details = self.details | dict(details)
        with self.transaction(UNSYNCED) as connection:
            text = msgspec.json.encode(details).decode()
            connection.write("workers.describe", id=self.worker, details=text)
        self.details = details

    def lapsed_workers(self) -> list[int]:
        """Give the other workers whose leases have run out."""
        now = self.database.now()
        with self.database.connection() as connection:
            rows = connection.fetch("workers.others_overdue", id=self.worker, now=now)
        return [worker for worker, end in rows if self.database.lease_end(worker, end) < now]

    def recover(self, worker: int) -> int:
        """Take back a lapsed worker's messages, and count them."""
        if worker not in self.lapsed_workers():
            return 0
        with self.database.connection() as connection:
            self.database.evict(connection, worker)
        with self.transaction() as connection:
            # A worker that was frozen may have renewed its lease while this waited for the lock.
            end = connection.fetch_value("workers.lease_end", id=worker)
            if end is None or self.database.lease_end(worker, end) >= self.database.now():
                return 0
            return _dismiss(connection, worker, lapsed=True)

    def still_held(self, seq: int, claim: int) -> list[tuple[str, Row]]:
        """Give a row with its queue, unless that claim of it has ended."""
        with self.database.connection() as connection:
            rows = connection.fetch("workers.still_held", seq=seq, claim=claim)
        return [(queue, Row(*values)) for queue, *values in rows]

    def dismiss(self, worker: int, *, crashed: bool) -> int:
        """Take back the messages of a worker that is known to have ended, and count them."""
        with self.database.connection() as connection:
            self.database.evict(connection, worker)
        with self.transaction() as connection:
            return _dismiss(connection, worker, lapsed=crashed)

    def leave(self) -> None:
        """Hand back what the worker still holds, and deregister it."""
        with self.transaction() as connection:
            _dismiss(connection, self.worker, lapsed=False)
        with self.database.connection() as connection:
            self.database.evict(connection, self.worker)

    # Rate limits

    def take_permits(self, queue: str, rate: Rate, wanted: int, lump: int = 1) -> tuple[int, float]:
        """Give how many of the wanted permits there are, and when the next is due."""
        with self.transaction(UNSYNCED) as connection:
            spent_until = due_times.hold(connection, due_times.THROTTLE, queue, self.database.now())
            granted, next_at = rate.grant(spent_until, self.database.now(), wanted, lump)
            due_times.move(connection, due_times.THROTTLE, queue, next_at)
        return granted, next_at

    def adjust_permits(self, queue: str, rate: Rate, extra: int) -> float:
        """Pay for more permits or give some back, and give when the next is due."""
        with self.transaction(UNSYNCED) as connection:
            spent_until = due_times.hold(connection, due_times.THROTTLE, queue, self.database.now())
            next_at = spent_until + extra * rate.interval
            due_times.move(connection, due_times.THROTTLE, queue, next_at)
        return next_at

    # Maintenance

    def send_ticks(self, queue: str) -> float | None:
        """Send some of the ticks that are due by a queue's schedules, and give the next time."""
        with self.transaction() as connection:
            now = self.database.now()
            if schedules.send_due(connection, self._catalog.current(connection), queue):
                return now
            # Any that are still due are locked by another. A heartbeat comes back to them.
            return maintenance.outlook(connection, queue, after=now).tick_at

    def tick(self, timer: timers.Timer) -> float:
        """Send a timer's tick if it is due and no other worker has, and give the next time."""
        if timer.queue not in self._timers:
            self.describe({"timers": [it.digest for it in (*self._timers.values(), timer)]})
            self._timers[timer.queue] = timer
        with self.transaction() as connection:
            return timers.tick(connection, self._catalog.current(connection), timer)

    def own_kinds(self, connection: Connection, queue: str, kinds: Kinds) -> Kinds:
        """Narrow the kinds of a timer's queue, so as to leave other apps' ticks to them."""
        if not (timer := self._timers.get(queue)):
            return kinds
        return [NO_KIND, *timers.unfinished_kinds(connection, timer)]

    def fold_tallies(self) -> bool:
        """Bring groups' totals up to date, and tell whether to do so again soon."""
        with self.transaction(UNSYNCED) as connection:
            return groups.fold(connection)

    def sweep(self) -> tuple[dict[str, list[Failure]], bool]:
        """Remove some of what has expired. Give the new dead letters, and whether more remains."""
        with self.transaction(UNSYNCED) as connection:
            return maintenance.sweep(connection)

    def store_history(self, activities: Mapping[str, history.Activity]) -> None:
        """Record what the worker has done for each queue since it last did so."""
        with self.transaction(UNSYNCED) as connection:
            totals.add(connection, activities)
            history.store(connection, activities)


def _dismiss(connection: Connection, worker: int, *, lapsed: bool) -> int:
    """Deregister a worker, and count the messages that it held and that are handed back."""
    if not connection.write("workers.leave", id=worker):
        return 0
    first = worker * CLAIMS_PER_WORKER
    return settlement.release_claims(
        connection, first, first + CLAIMS_PER_WORKER - 1, lapsed=lapsed
    )
