"""What workers have done lately. Each adds up in memory and writes a row every few seconds."""

import zlib
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeVar

import msgspec
from msgspec import Struct

from ferryq.storage.link import Link

KEPT_FOR = 86400.0
WRITTEN_EVERY = 5.0
DETAILED_FOR = 1200.0
"""After this long, all of a minute's rows are merged into one."""
MINUTE = 60
WAIT_EDGES = tuple(0.001 * 1.25**n for n in range(96))
"""The upper edges of the wait histogram's buckets, from a millisecond to over two weeks."""

CROWDED_MINUTES = """
    select round(ended_at / 60 - 0.5) from ferryq_history
    where queue = :queue and ended_at < :before group by 1 having count(*) > 1 order by 1 limit 10
"""
TAKE_MINUTE = """
    delete from ferryq_history where seq in (
        select seq from ferryq_history
        where queue = :queue and ended_at >= :start and ended_at < :start + 60
        for update skip locked
    ) returning activity
"""


class PriorityActivity(Struct, omit_defaults=True):
    handled: int = 0
    retried: int = 0
    dead: int = 0
    on_time: int = 0
    late: int = 0
    waits: dict[int, int] = {}
    """From becoming ready to being handled: how many fell in each bucket of WAIT_EDGES."""
    sent: dict[int, int] = {}
    """How many of the handled were sent in each second. It spares senders any counting."""

    def count_sent(self, times: list[float]) -> None:
        """The times are close together, so this takes a step a second, not a message."""
        times.sort()
        counted = 0
        while counted < len(times):
            second = int(times[counted])
            end = bisect_left(times, second + 1, lo=counted + 1)
            self.sent[second] = self.sent.get(second, 0) + end - counted
            counted = end

    def add(self, other: "PriorityActivity") -> None:
        self.handled += other.handled
        self.retried += other.retried
        self.dead += other.dead
        self.on_time += other.on_time
        self.late += other.late
        _add(self.waits, other.waits.items())
        _add(self.sent, other.sent.items())


class Activity(Struct, omit_defaults=True):
    priorities: dict[int, PriorityActivity] = {}
    commits: int = 0
    committed: int = 0
    closed: dict[str, int] = {}
    rollbacks: int = 0
    in_singles: bool = False

    def of(self, priority: int) -> PriorityActivity:
        return self.priorities.get(priority) or self.priorities.setdefault(
            priority, PriorityActivity()
        )

    @classmethod
    def total(cls, activities: Iterable["Activity"]) -> "Activity":
        total = cls()
        for each in activities:
            for priority, activity in each.priorities.items():
                total.of(priority).add(activity)
            total.commits += each.commits
            total.committed += each.committed
            total.rollbacks += each.rollbacks
            total.in_singles |= each.in_singles
            _add(total.closed, each.closed.items())
        return total


Record = tuple[float, Activity]
"""When a period ended, and what was done in it."""
Key = TypeVar("Key")

_decode = msgspec.json.Decoder(Activity).decode


def _add(counts: dict[Key, int], more: Iterable[tuple[Key, int]]) -> None:
    for key, count in more:
        counts[key] = counts.get(key, 0) + count


def store(link: Link, activities: Mapping[str, Activity]) -> None:
    now = link.database.now()
    _insert(link, [(queue, now, activity) for queue, activity in activities.items()])
    for queue in activities:
        # Once a minute, and not every queue at the same moment.
        if (now + zlib.crc32(queue.encode())) % MINUTE < WRITTEN_EVERY:
            compact(link, queue)


def compact(link: Link, queue: str) -> None:
    """Merge a few old minutes into a row each, so that a day reads quickly."""
    before = (link.database.now() - DETAILED_FOR) // MINUTE * MINUTE
    for (minute,) in link.rows(CROWDED_MINUTES, queue=queue, before=before):
        if taken := link.rows(TAKE_MINUTE, queue=queue, start=minute * MINUTE):
            merged = Activity.total(_decode(text) for (text,) in taken)
            _insert(link, [(queue, (minute + 0.5) * MINUTE, merged)])


def _insert(link: Link, rows: list[tuple[str, float, Activity]]) -> None:
    link.run_many(
        "insert into ferryq_history (queue, ended_at, expires_at, activity) "
        "values (:queue, :ended_at, :until, :activity)",
        [
            {
                "queue": queue,
                "ended_at": ended_at,
                "until": ended_at + KEPT_FOR,
                "activity": _packed(activity, link.database.now()),
            }
            for queue, ended_at, activity in rows
        ],
    )


def _packed(activity: Activity, now: float) -> str:
    """Old times of sending are kept only to the minute."""
    for each in activity.priorities.values():
        old = [second for second in each.sent if second < now - DETAILED_FOR]
        _add(each.sent, [(second - second % MINUTE, each.sent.pop(second)) for second in old])
    return msgspec.json.encode(activity).decode()


def read(link: Link, queue: str, since: float) -> list[Record]:
    rows = link.rows(
        "select ended_at, activity from ferryq_history "
        "where queue = :queue and ended_at >= :since order by ended_at",
        queue=queue,
        since=since,
    )
    return [(ended_at, _decode(activity)) for ended_at, activity in rows]


def read_all(link: Link, since: float) -> dict[str, list[Record]]:
    rows = link.rows(
        "select queue, ended_at, activity from ferryq_history "
        "where expires_at >= :until order by expires_at",
        until=since + KEPT_FOR,
    )
    records = defaultdict(list)
    for queue, ended_at, activity in rows:
        records[queue].append((ended_at, _decode(activity)))
    return records
