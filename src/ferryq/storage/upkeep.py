"""What falls due with time. Workers do it in small steps, so there is no daemon."""

from collections import defaultdict
from typing import NamedTuple

from ferryq.storage import order_keys, settlement
from ferryq.storage.link import Link
from ferryq.storage.rings import Ring
from ferryq.storage.rows import COLUMNS, Row, Setback

STEP = 2000
EXPIRED = "expired before it was handled"
LEFTOVERS = {"ferryq_ids": "queue, id", "ferryq_replies": "token", "ferryq_history": "seq"}


def _first(column: str, rows: str) -> str:
    # Unlike min() and exists(), this is one index probe whatever the statistics say.
    return f"(select {column.removesuffix(' desc')} from {rows} order by {column} limit 1)"


def _next_due(queue: str) -> str:
    # SQLite uses a partial index only when the query repeats its condition.
    delayed = f"queue = {queue} and state = 2 and state not in (0, 1)"
    return _first("ready_at", f"ferryq_messages where {delayed}")


EXPIRING = "ferryq_messages where expires_at <= :now and claim is null"
PULSE = f"""
    select revision,
        (select count(*) from ferryq_workers where id = :worker),
        (select count(*) from ferryq_workers where id <> :worker and expires_at < :now),
        coalesce(
            {_first("expires_at", EXPIRING)},
            {", ".join(_first("expires_at", f"{t} where expires_at <= :now") for t in LEFTOVERS)}
        ),
        watched.value,
        {_first("priority desc", "ferryq_messages where queue = watched.value and state = 0")},
        {_next_due("watched.value")},
        ({order_keys.TURNS.format(queue="watched.value")} limit 1)
    from ferryq_meta left join each(:queues) watched on true
"""
PROMOTE = """
    select seq from ferryq_messages
    where queue = :queue and state = 2 and state not in (0, 1) and ready_at <= :now
    order by ready_at limit :step for update skip locked
"""


class Pulse(NamedTuple):
    """All that an idle worker needs to know, from one query."""

    revision: int
    registered: bool
    others_lapsed: bool
    untidy: bool
    tops: dict[str, int]
    """The highest ready priority of each queue that has one."""
    due: dict[str, float]
    """When each queue next has a delayed message or an order key to attend to."""


def pulse(link: Link, worker: int, until: float, queues: list[str]) -> Pulse:
    now = link.database.now()
    rows = link.renew(worker, until, PULSE, worker=worker, now=now, queues=queues)
    revision, registered, lapsed, expired = rows[0][:4]
    return Pulse(
        revision,
        bool(registered),
        bool(lapsed),
        expired is not None,
        tops={queue: top for *_, queue, top, _, _ in rows if top is not None},
        due={queue: now if turn else due for *_, queue, _, due, turn in rows if turn or due},
    )


def outlook(link: Link, queue: str) -> tuple[float | None, bool]:
    """When the next delayed message is due, and whether any order key has a turn."""
    turns = order_keys.TURNS.format(queue=":queue")
    [(due, has_turn)] = link.rows(f"select {_next_due(':queue')}, ({turns} limit 1)", queue=queue)
    return due, has_turn is not None


def promote(link: Link, queue: str) -> None:
    """Make some delayed messages ready, if their time has come."""
    due = link.rows(PROMOTE, queue=queue, now=link.database.now(), step=STEP)
    ready = "update ferryq_messages set state = 0 where seq in :seqs returning priority"
    priorities = set(link.rows(ready, seqs=[seq for (seq,) in due]))
    link.rings.update(Ring("ready", queue, priority) for (priority,) in priorities)


def sweep(link: Link) -> tuple[dict[str, list[Setback]], bool]:
    """Remove some of what has expired. Gives the new dead letters, and whether more remains."""
    now, more = link.database.now(), False
    oldest = "order by expires_at limit :step for update skip locked"
    for table, key in LEFTOVERS.items():
        expired = f"select {key} from {table} where expires_at <= :now {oldest}"
        removed = link.run(f"delete from {table} where ({key}) in ({expired})", now=now, step=STEP)
        more |= removed == STEP
    columns = COLUMNS.replace("body", "null")
    rows = link.rows(f"select queue, {columns} from {EXPIRING} {oldest}", now=now, step=STEP)
    dead = defaultdict(list)
    for queue, *values in rows:
        dead[queue].append(Setback(Row(*values), charged=False, delay=None, reason=EXPIRED))
    for queue, setbacks in dead.items():
        settlement.set_back(link, queue, setbacks)
    return dead, more or len(rows) == STEP
