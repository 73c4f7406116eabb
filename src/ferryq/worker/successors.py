"""Letting the later messages of an order key share a batch with its first."""

from operator import attrgetter
from typing import TYPE_CHECKING

from ferryq.storage.order_keys import Successor
from ferryq.storage.rows import Row

if TYPE_CHECKING:
    from ferryq.worker.feed import Feed


def add_successors(feed: "Feed", rows: list[Row], wanted: int, room: int, above: float) -> None:
    """Claim them into `rows`, ahead of any less urgent, if batches run one at a time."""
    if feed.permits or not (feed.only_batches and feed.one_batch_at_a_time):
        return
    if not any(map(attrgetter("order_key"), rows)):
        return
    lowest = rows[-1].priority
    urgent = [row for row in rows if row.priority > lowest] if feed.lanes.strict else []
    if _worth_following(urgent, wanted):
        end = len(urgent)
        rows[end:end] = _claim(feed, urgent, wanted - end, room, above=lowest)
    elif not feed.lanes.levels and _worth_following(rows, wanted):
        rows += _claim(feed, rows, wanted - len(rows), room, above)


def _worth_following(rows: list[Row], wanted: int) -> bool:
    return (
        2 * len(rows) <= wanted
        and any(row.order_key for row in rows)
        and not any(row.suspicion for row in rows)
    )


def _claim(feed: "Feed", rows: list[Row], wanted: int, room: int, above: float) -> list[Row]:
    heads, now = [row for row in rows if row.order_key], feed.desk.database.now()
    kinds = feed.queue.kinds

    def may_follow(row: Successor) -> bool:
        return (
            row.priority in feed.allowed
            and row.priority > above
            and (kinds is None or row.kind in kinds)
            and row.ready_at <= now
            and not row.suspicion
            and row.size <= room // wanted
        )

    each = -(-wanted // len(heads))
    return feed.desk.source.claim_successors(feed.name, heads, each, may_follow)
