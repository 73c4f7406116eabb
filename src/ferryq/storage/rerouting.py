"""Redriving a topic's own dead letters, which are routed again by today's subscriptions."""

from msgspec.structs import replace

from ferryq.errors import InvalidMessage
from ferryq.model.rows import Draft, Extras, Row, message_count
from ferryq.model.states import TRANSITIONS, Event
from ferryq.storage import browsing, duplicates, editing, groups, replies, routing, sending
from ferryq.storage.connection import Connection
from ferryq.storage.declarations import Declarations


def route_again(
    connection: Connection, declarations: Declarations, topic: str, seqs: list[int]
) -> int:
    """Send dead letters to the topic anew, and count them.

    Those that still match nothing become dead letters again, whatever `unmatched` is now.
    """
    keeping = {topic: replace(declarations[topic], unmatched="dead_letter")}
    declarations = Declarations(declarations.revision, declarations.declared | keeping)
    now = connection.database.now()
    dead = browsing.load(
        connection, sorted(editing.lock(connection, seqs, TRANSITIONS[Event.REDRIVE].before))
    )
    rows = [it.row for it in dead if _is_routable(declarations, topic, _draft(it.row, now))]
    if not rows:
        return 0
    editing.purge(connection, topic, [row.seq for row in rows])
    groups.revived(connection, rows, resent=True)
    duplicates.forget(connection, topic, [it.id for row in rows for it in (row, *row.members())])
    for row in rows:
        replies.forget(connection, Extras.salvage(row.extras).reply_to)
    sending.store_drafts(connection, declarations, topic, [_draft(row, now) for row in rows])
    return message_count(rows)


def _is_routable(declarations: Declarations, topic: str, draft: Draft) -> bool:
    """A request that now matches several subscriptions stays a dead letter."""
    try:
        routing.destinations(declarations, topic, draft)
    except InvalidMessage:
        return False
    return True


def _draft(row: Row, now: float) -> Draft:
    # Normal is also what a message has when nothing chose its priority.
    extras = Extras.salvage(row.extras)
    chosen = row.priority or extras.prioritized
    return Draft(
        row.body,
        row.priority if chosen else None,
        row.kind,
        row.extras,
        row.id,
        delay=max(0, row.ready_at - now) or None,
        tenant=row.tenant or None,
        order_key=row.order_key,
        parts=row.parts,
        group=extras.group,
        after_group=extras.awaits,
    )
