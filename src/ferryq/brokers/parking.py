"""Parking: copying a broker's message into the database, where it is an ordinary message."""

import logging
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from ferryq.brokers import receipts
from ferryq.brokers.packing import DeliveredRow
from ferryq.model.rows import Draft, Failure, Row
from ferryq.model.states import State
from ferryq.storage import sessions, settlement
from ferryq.storage.connection import Connection
from ferryq.storage.messages import message_table
from ferryq.storage.notifications import Notification

log = logging.getLogger("ferryq")


def park(
    connection: Connection, queue: str, rows: Sequence[DeliveredRow], window: float, claim: int = 0
) -> dict[str, Row]:
    """Store those of the rows that have no receipt yet, and give the copies by their tokens.

    The copies are ready, or else running under `claim`. One with a fault is a dead letter.
    """
    fresh = receipts.insert(connection, queue, rows, window)
    return {row.token: _store(connection, queue, row, claim) for row in rows if row.token in fresh}


def _store(connection: Connection, queue: str, delivered: DeliveredRow, claim: int) -> Row:
    row = Row(*(getattr(delivered, field) for field in Row.__struct_fields__))
    values = {
        "queue": queue,
        "state": (State.RUNNING if claim else State.READY).value,
        "claim": claim or None,
        "priority": row.priority,
        "suspicion": row.crashes,
        "sent_at": row.sent_at,
        "ready_at": row.ready_at,
        "expires_at": row.expires_at,
        "parts": row.parts,
        "kind": row.kind,
        "id": row.id,
        "extras": row.extras,
        "body": row.body,
    }
    given = {column: value for column, value in values.items() if value is not None}
    notification = Notification("returned", queue, row.priority)
    seq = message_table(connection).insert_one(given, notification)
    with suppress(ValueError):  # A damaged session becomes a dead letter when it is claimed.
        sessions.list_members(connection, queue, Draft(row.body, id=row.id, parts=row.parts))
    row = replace(row, seq=seq, claim=claim)
    if fault := delivered.fault:
        log.warning("%s: message %r is a dead letter: %s", queue, row.id, fault)
        settlement.fail(connection, queue, [Failure(row, False, None, fault)])
    return row
