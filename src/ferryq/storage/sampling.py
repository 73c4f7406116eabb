"""Samples of the stored messages, for when there are too many to read.

They go by the primary key, which every message has, so they need no index of their own.
"""

import random
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from ferryq.storage.database import atomically
from ferryq.storage.link import Link

PROBES = 5000
STRETCHES = 128
FEW = 50_000
"""This many rows can simply be read."""

ENDS = """
    select (select seq from ferryq_messages order by seq limit 1),
        (select seq from ferryq_messages order by seq desc limit 1)
"""
_WITHIN = """
    select seq from ferryq_messages
    where seq >= cast(start.value as bigint) and seq < cast(start.value as bigint) + :width
"""
OCCUPIED = f"""
    select ({_WITHIN} order by seq limit 1), ({_WITHIN} order by seq desc limit 1)
    from each(:starts) start
"""
SENT = """
    select queue, priority, round((sent_at - :since) / :step - 0.5), sum(coalesce(parts, 1))
    from ferryq_messages where {chosen} and sent_at >= :since group by 1, 2, 3
"""
DIED = """
    select priority, ready_at, coalesce(parts, 1) from ferryq_messages
    where queue = :queue and state = 4 and state not in (0, 1) and ready_at >= :since
    order by ready_at limit :few
"""


class Sample(NamedTuple):
    seqs: list[int]
    scale: float
    """How many rows each one that exists stands for."""


class Arrivals(NamedTuple):
    queue: str
    priority: int
    period: int
    messages: float


@contextmanager
def by_index(link: Link) -> Iterator[None]:
    """A queue's statistics mislead PostgreSQL. Ferryq's transactions hold it to the indexes."""
    needless = link.database.single_writer or link.in_transaction
    with nullcontext() if needless else atomically(link):
        yield


def keys(link: Link) -> range:
    [(first, last)] = link.rows(ENDS)
    return range(0) if first is None else range(first, last + 1)


def sample(link: Link, keys: range, probes: int) -> Sample:
    """Keys spread evenly over a range, apart from its long gaps."""
    width = len(keys) // STRETCHES + 1
    ends = link.rows(OCCUPIED, starts=list(map(str, keys[::width])), width=width)
    stretches = [range(first, last + 1) for first, last in ends if first is not None]
    scale = max(1.0, sum(map(len, stretches)) / probes)
    # A regular step could keep time with a regular sender. The seed keeps estimates steady.
    chance = random.Random(0).random
    seqs, slot, passed = [], 0, 0
    place = chance() * scale
    for stretch in stretches:
        while place < passed + len(stretch):
            seqs.append(stretch[int(place - passed)])
            slot += 1
            place = (slot + chance()) * scale
        passed += len(stretch)
    return Sample(seqs, scale)


def arrivals(link: Link, since: float, step: float) -> list[Arrivals]:
    """How many of the stored messages were sent in each period of `step` seconds."""
    recent = _sent_since(link, since)
    if len(recent) <= FEW:
        sql, scale = SENT.format(chosen="seq >= :first"), 1.0
        rows = link.rows(sql, first=recent.start, since=since, step=step)
    else:
        seqs, scale = sample(link, recent, PROBES)
        rows = link.rows(SENT.format(chosen="seq in :seqs"), seqs=seqs, since=since, step=step)
    return [Arrivals(q, level, max(0, int(at)), int(n) * scale) for q, level, at, n in rows]


def deaths(link: Link, queue: str, since: float) -> list[tuple[int, float, int]] | None:
    """The priority, time and size of each recent dead letter still stored, if they are few."""
    rows = link.rows(DIED, queue=queue, since=since, few=FEW)
    return rows if len(rows) < FEW else None


def _sent_since(link: Link, since: float) -> range:
    """Keys rise with the time of sending, so a binary search finds where a period starts."""

    def is_recent(seq: int) -> bool:
        following = "select sent_at from ferryq_messages where seq >= :seq order by seq limit 1"
        return (link.value(following, seq=seq) or since) >= since

    stored = keys(link)
    return stored[bisect_left(stored, True, key=is_recent) :]
