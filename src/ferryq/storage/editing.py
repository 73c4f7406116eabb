"""An operator's changes to stored messages. Each treats a session as one."""

from collections.abc import Iterable

from msgspec.structs import replace

from ferryq.storage import browsing, declarations, order_keys, replies, sending
from ferryq.storage.database import tables
from ferryq.storage.declarations import Declarations
from ferryq.storage.link import Link
from ferryq.storage.rings import Ring
from ferryq.storage.rows import Draft, Extras, Row, State

WAITING = (State.READY, State.DELAYED, State.BLOCKED)

REDRIVE = """
    update ferryq_messages set state = case when order_key is null then 0 else 3 end,
        attempts = 0, ready_at = :now, reason = null, traceback = null
    where seq in :seqs and state + 0 = 4 returning parts, priority, order_key, extras
"""


def _waiting(link: Link, queue: str, id: str) -> list[Row]:
    return [stored.row for stored in browsing.find(link, queue, id) if stored.state in WAITING]


def cancel(link: Link, queue: str, id: str) -> bool:
    rows = _waiting(link, queue, id)
    _remove(link, queue, rows, "the request was cancelled")
    return bool(rows)


def _remove(link: Link, queue: str, rows: list[Row], why: str) -> None:
    link.run("delete from ferryq_messages where seq in :seqs", seqs=[row.seq for row in rows])
    order_keys.touch(link, [(queue, row.order_key, row.priority) for row in rows])
    tokens = (Extras.salvage(row.extras).reply_to for row in rows)
    replies.store(link, [replies.failure(token, why) for token in tokens if token])


def reprioritize(link: Link, queue: str, id: str, priority: int) -> bool:
    seqs = [row.seq for row in _waiting(link, queue, id)]
    link.run("update ferryq_messages set priority = :to where seq in :seqs", seqs=seqs, to=priority)
    link.rings.add(Ring("ready", queue, priority))
    return bool(seqs)


def _dead(link: Link, queue: str, ids: Iterable[str] | None) -> Iterable[list[int]]:
    if ids is None:
        return browsing.pages(link, queue, State.DEAD, None)
    found = (stored for id in ids for stored in browsing.find(link, queue, id))
    return [[stored.row.seq for stored in found if stored.state is State.DEAD]]


def redrive(link: Link, declarations: Declarations, queue: str, ids: Iterable[str] | None) -> int:
    """Give dead letters a fresh set of attempts, and count them."""
    count = 0
    for seqs in _dead(link, queue, ids):
        if declarations[queue].is_topic:
            count += _route_again(link, declarations, queue, seqs)
            continue
        rows = link.rows(REDRIVE, seqs=seqs, now=link.database.now())
        order_keys.line_up_again(link, queue, {key: level for _, level, key, _ in rows if key})
        for parts, priority, _, extras in rows:
            link.rings.add(Ring("ready", queue, priority))
            replies.forget(link, Extras.salvage(extras).reply_to)
            count += parts or 1
    return count


def _route_again(link: Link, declarations: Declarations, topic: str, seqs: list[int]) -> int:
    """Those that still match nothing become dead letters again, whatever `unmatched` is now."""
    rows = [stored.row for stored in browsing.load(link, seqs, locked=True)]
    if not rows:
        return 0
    link.run("delete from ferryq_messages where seq in :seqs", seqs=seqs)
    forget = "delete from ferryq_ids where queue = :topic and id in :ids"
    link.run(forget, topic=topic, ids=[m.id for row in rows for m in (row, *row.members())])
    keeping = {topic: replace(declarations[topic], unmatched="dead_letter")}
    now = link.database.now()
    drafts = [
        # Normal is also what a message has when nothing chose its priority.
        Draft(
            row.body,
            row.priority if row.priority or Extras.salvage(row.extras).prioritized else None,
            row.kind,
            row.extras,
            row.id,
            delay=max(0, row.ready_at - now) or None,
            tenant=row.tenant or None,
            order_key=row.order_key,
            parts=row.parts,
        )
        for row in rows
    ]
    sending.write(link, Declarations(0, declarations.declared | keeping), topic, drafts)
    return sum(row.parts or 1 for row in rows)


def purge(link: Link, queue: str, ids: Iterable[str] | None) -> int:
    """Delete dead letters, and count them."""
    delete = "delete from ferryq_messages where seq in :seqs and state + 0 = 4 returning parts"
    return sum(
        parts or 1 for seqs in _dead(link, queue, ids) for (parts,) in link.rows(delete, seqs=seqs)
    )


def discard_all(link: Link, queue: str) -> None:
    """Delete what a queue holds, apart from the messages that are running."""
    for state in (*WAITING, State.DEAD):
        for seqs in browsing.pages(link, queue, state, None):
            stored = browsing.load(link, seqs, locked=True)
            rows = [each.row for each in stored if each.state is not State.RUNNING]
            _remove(link, queue, rows, "its subscription was removed")
    link.run("delete from ferryq_turns where queue = :queue", queue=queue)


def erase(link: Link, queue: str) -> None:
    """Leave no trace of a queue."""
    discard_all(link, queue)
    declarations.change(link, {queue: lambda _: None})
    for table in ("ferryq_history", "ferryq_ids"):
        link.run(f"delete from {table} where queue = :queue", queue=queue)


def erase_all(link: Link) -> None:
    """Empty every table but that of the workers, which may be running."""
    for table in tables() - {"ferryq_meta", "ferryq_workers"}:
        link.run(f"delete from {table}")
    declarations.change(link, {})
