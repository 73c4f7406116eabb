"""What workers have done lately. Each adds up in memory and writes a row every few seconds."""

from collections.abc import Mapping

import msgspec
from msgspec import Struct

from ferryq.storage.link import Link

KEPT_FOR = 86400.0
WAIT_EDGES = tuple(0.001 * 1.25**n for n in range(96))
"""The upper edges of the wait histogram's buckets, from a millisecond to over two weeks."""


class PriorityActivity(Struct, omit_defaults=True):
    handled: int = 0
    retried: int = 0
    dead: int = 0
    on_time: int = 0
    late: int = 0
    waits: dict[int, int] = {}
    """From becoming ready to being handled: how many fell in each bucket of WAIT_EDGES."""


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


_decode = msgspec.json.Decoder(Activity).decode


def store(link: Link, activities: Mapping[str, Activity]) -> None:
    now = link.database.now()
    link.run_many(
        "insert into ferryq_history (queue, ended_at, expires_at, activity) "
        "values (:queue, :now, :until, :activity)",
        [
            {
                "queue": queue,
                "now": now,
                "until": now + KEPT_FOR,
                "activity": msgspec.json.encode(activity).decode(),
            }
            for queue, activity in activities.items()
        ],
    )


def read(link: Link, queue: str, since: float) -> list[tuple[float, Activity]]:
    rows = link.rows(
        "select ended_at, activity from ferryq_history "
        "where queue = :queue and ended_at >= :since order by ended_at",
        queue=queue,
        since=since,
    )
    return [(ended_at, _decode(activity)) for ended_at, activity in rows]
