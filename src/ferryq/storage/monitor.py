"""All that monitoring reads: what the queues hold, who serves them, and what was done lately."""

from functools import cached_property
from time import sleep
from typing import Any

from ferryq.model.claims import Head
from ferryq.model.groups import GroupCounts
from ferryq.model.rows import Stored
from ferryq.model.stats import BlockedKey, Stats
from ferryq.storage import (
    browsing,
    counting,
    due_times,
    groups,
    history,
    limits,
    sampling,
    schedules,
    totals,
    workers,
)
from ferryq.storage.access import Access
from ferryq.storage.connection import Connection, Kinds
from ferryq.storage.database import Database
from ferryq.storage.declarations import Declarations
from ferryq.storage.errors import Busy
from ferryq.storage.messages import message_table
from ferryq.storage.options import WORKERS

FIRST_IN_LINE = 200
FIRST_WAITING = 5000


class Monitor:
    """Reads on one connection, and changes nothing."""

    def __init__(self, connection: Connection, access: Access) -> None:
        self._connection, self._catalog, self._carrier = connection, access.catalog, access.carrier

    @cached_property
    def declarations(self) -> Declarations:
        """What all processes have declared."""
        return self._catalog.current(self._connection)

    def now(self) -> float:
        """Give the time on the database's clock."""
        return self._connection.database.now()

    def ping(self) -> None:
        """Read the table of messages, as cheaply as can be."""
        sampling.keys(self._connection)

    def stats(self, queues: list[str], *, blocked_keys: bool = False) -> dict[str, Stats]:
        """Count what each queue holds, in the database and on any broker."""
        tallies = counting.census(self._connection, queues)
        if self._carrier:
            self._carrier.count(self._connection, tallies)
        now = self.now()
        return {
            queue: Stats.of(
                tally.counts,
                self.declarations[queue].paused,
                self.blocked_keys(queue) if blocked_keys else [],
                {level: max(0.0, now - since) for level, since in tally.oldest.items()},
                tally.estimated,
            )
            for queue, tally in tallies.items()
        }

    def heads(self, queue: str, kinds: Kinds) -> list[Head]:
        """Give the first ready message of each priority that is stored in the database."""
        return message_table(self._connection).heads(queue, kinds, 1)

    def find(self, queues: list[str], id: str) -> list[tuple[str, Stored]]:
        """Give the rows that hold an id, with their queues. Within a queue the latest is first."""
        return [
            (queue, row)
            for queue in browsing.may_hold(self._connection, queues, id)
            for row in reversed(browsing.find(self._connection, queue, id))
        ]

    def group_counts(self, id: str) -> GroupCounts:
        """Count a group's members."""
        return groups.counts(self._connection, id)

    def open_groups(self, limit: int) -> list[GroupCounts]:
        """Count the members of the groups that have some pending, the oldest group first."""
        return groups.unfinished(self._connection, limit)

    def limits_reached(self, queues: list[str], most: int) -> list[tuple[str, limits.Reached]]:
        """Give each queue's limits that allow no more, with up to `most` of its tenants'."""
        declared = limits.declared(self._connection)
        return [
            (queue, reached)
            for queue in queues
            if queue in declared
            for reached in limits.reached(self._connection, queue, declared[queue], most)
        ]

    def overdue_schedules(self, queues: list[str]) -> dict[str, schedules.Overdue]:
        """Give the schedule that has been due for longest, in each of the queues that has one."""
        return schedules.most_overdue(self._connection, queues)

    def queue_names(self) -> set[str]:
        """Name every queue that holds a message, has a declaration or was lately worked on."""
        return counting.queue_names(self._connection)

    def workers(self) -> list[dict[str, Any]]:
        """Give the details of each live worker."""
        return workers.live(self._connection)

    def records(self, queue: str, since: float) -> list[history.Record]:
        """Give what workers have done for one queue, the oldest first."""
        return history.read(self._connection, queue, since)

    def all_records(self, since: float) -> dict[str, list[history.Record]]:
        """Give what workers have done for each queue, the oldest first."""
        return history.read_all(self._connection, since)

    def totals(self, queues: list[str]) -> dict[str, totals.Totals]:
        """Give all that workers have ever done for each queue."""
        return totals.read(self._connection, queues)

    def arrivals(self, since: float, step: float) -> list[sampling.Arrivals]:
        """Count the stored messages that were sent in each period of `step` seconds."""
        return sampling.arrivals(self._connection, since, step)

    def deaths(self, queue: str, since: float) -> list[tuple[int, float, int]] | None:
        """Give the priority, time and size of each recent dead letter, if they are few."""
        return sampling.deaths(self._connection, queue, since)

    # A closer look at a queue in trouble. Each reads few messages, however long the queue is.

    def retrying(self, queue: str) -> dict[int, int]:
        """Count the messages of each priority that wait for a retry, among those due soonest."""
        rows = self._connection.fetch(
            "evidence.retrying", queue=queue, now=self.now(), rows=FIRST_WAITING
        )
        return {level: int(count) for level, count in rows}

    def first_in_line(self, queue: str, priority: int) -> dict[str | None, float]:
        """Give the kinds at the front of a priority, and when the oldest of each became ready."""
        rows = self._connection.fetch(
            "evidence.first_in_line", queue=queue, priority=priority, rows=FIRST_IN_LINE
        )
        return dict(rows)

    def oldest_running(self, queue: str) -> dict[int, float]:
        """Give when the oldest claimed message of each priority became ready."""
        return dict(self._connection.fetch("evidence.oldest_running", queue=queue))

    def next_permit(self, queue: str) -> float | None:
        """Give when the queue's rate limit next lets a message start, if it has ever had one."""
        at: float | None = self._connection.fetch_value(
            "evidence.next_permit", purpose=due_times.THROTTLE, queue=queue
        )
        return at

    def blocked_keys(self, queue: str) -> list[BlockedKey]:
        """Give the order keys with the longest lines."""
        return counting.blocked_keys(self._connection, queue)


def wait_for_write_lock(database: Database) -> None:
    """Return once a worker could have had the database's one write lock. Nothing is written."""
    while True:
        try:
            with database.connection() as connection:
                connection.begin(WORKERS)
                connection.rollback()
                return
        except Busy:
            sleep(database.rest())
