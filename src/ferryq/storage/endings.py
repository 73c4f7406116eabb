"""All that follows from a message's end, whichever way it ended.

PostgreSQL's `ferryq_replace_waiting` does the same for a message that a debounced send replaces.
"""

from collections.abc import Sequence

from msgspec import Struct, json

from ferryq.model.rows import Row
from ferryq.model.states import NOT_STORED, TRANSITIONS, Event, State
from ferryq.storage import dead_reports, groups, order_keys, replies, sessions
from ferryq.storage.connection import Connection


class Declared(Struct):
    """The part of a queue's declaration that matters when a message ends without a result."""

    keep_results: float | None = None
    on_dead: bool = False


def declared_for(connection: Connection, queue: str) -> Declared:
    """Read what a queue has asked for, which the process that ends its message may not know."""
    stored = connection.fetch_value("replies.declared", queue=queue)
    return json.decode(stored or "{}", type=Declared)


def ended(
    connection: Connection, queue: str, rows: list[Row], event: Event, reasons: Sequence[str] = ()
) -> None:
    """Follow up rows that this transaction has just deleted, or made dead letters.

    Their bodies may not have been read. `reasons` tells, row by row, why a job has no result.
    """
    if TRANSITIONS[event].after == NOT_STORED:
        sessions.unlist_members(connection, rows)
    groups.ended(connection, rows, event)
    if keys := [(queue, row.order_key, row.priority) for row in rows if row.order_key]:
        order_keys.touch(connection, keys)
    if not (rows and reasons):
        return
    declared = declared_for(connection, queue)
    replies.store_failures(connection, queue, rows, event, reasons, declared.keep_results)
    if declared.on_dead and State.DEAD in TRANSITIONS[event].after:
        dead_reports.send(connection, queue, rows)
