"""Sends on SQLite, where a statement costs no round trip, so a plan is carried out step by step."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from itertools import groupby
from operator import attrgetter
from typing import Any

from msgspec import json

from ferryq.storage import debouncing, duplicates, groups, order_keys, replies, send_plan, sessions
from ferryq.storage.connection import Connection, atomically
from ferryq.storage.database import Database
from ferryq.storage.messages import message_table
from ferryq.storage.notifications import Notification
from ferryq.storage.send_plan import (
    DEAD,
    IN_OUTBOX,
    READY,
    UNMATCHED,
    Columns,
    Copy,
    SendPlan,
    SendResult,
    reply_to,
)
from ferryq.storage.sending import announcements
from ferryq.storage.sqlite.connection import SqliteConnection
from ferryq.storage.sqlite.messages import insert_sql


def acquire(database: Database) -> Connection:
    """Take a connection from the pool."""
    return database.acquire()


def borrow(database: Database, tx: Any) -> AbstractContextManager[Connection]:
    """Use the caller's connection."""
    return database.borrow(tx)


def insert(
    connection: SqliteConnection,
    columns: tuple[str, ...],
    values: list[Any],
    revision: int,
    notification: Notification,
) -> int | None:
    """Store a row, whose body comes first, unless the declarations have left `revision`."""
    values[0] = bytearray(values[0])  # which binds sooner than bytes
    values.append(revision)
    if connection.in_transaction:
        cursor = connection.execute(insert_sql(columns), values)
        connection.notifications.add(notification)
    else:
        cursor = connection.write_alone(insert_sql(columns), values, notification)
    return cursor.lastrowid if cursor.rowcount else None


def write(
    connection: Connection, plan: SendPlan, *, checked: bool, counted: bool = False
) -> SendResult | None:
    """Carry out a plan, unless it is `checked` and its declarations are old."""
    if not checked:
        return _write(connection, plan)
    with atomically(connection):
        is_current = connection.fetch_value("declarations.revision") == plan.declarations.revision
        return _write(connection, plan) if is_current else None


def _write(connection: Connection, plan: SendPlan) -> SendResult:
    unused = {
        queue: duplicates.first_seen(connection, queue, ids, plan.now, plan.dedupe_window(queue))
        for queue, ids in send_plan.given_ids(plan.copies).items()
    }
    fresh = send_plan.first_copies(plan.copies, unused)
    if unused:
        for token in {reply_to(copy.draft) for copy in fresh if copy.given_id}:
            replies.forget(connection, token)
    if plan.dropped_requests:
        _refuse(connection, plan.dropped_requests)
    rows = [copy for copy in fresh if not copy.outbound]
    if len(rows) < len(fresh):
        _put_in_outbox(connection, plan.now, fresh)
    if not rows:
        return SendResult(plan, fresh)
    columns = plan.columns(rows)
    seqs = _insert(connection, plan.now, columns)
    _follow_up(connection, rows, columns)
    return SendResult(plan, fresh, seqs)


def _insert(connection: Connection, now: float, columns: Columns) -> list[int]:
    """Store rows, and give the key of a lone one."""
    table, queues = message_table(connection), columns["queue"]
    shared: dict[str, Any] = {"sent_at": now, "ready_at": now}
    notifications = announcements(columns)
    if len(queues) == 1 and notifications:
        values = shared | {name: column[0] for name, column in columns.items()}
        return [table.insert_one(values, *notifications)]
    if "ready_at" in columns:
        del shared["ready_at"]
    for name in ("queue", "priority"):  # A value that all rows have is bound only once.
        if columns[name].count(columns[name][0]) == len(queues):
            shared[name] = columns[name][0]
    table.insert_many(shared, {name: it for name, it in columns.items() if name not in shared})
    connection.notifications |= notifications
    return []


def _follow_up(connection: Connection, copies: list[Copy], columns: Columns) -> None:
    """Enter new rows under their keys, groups and members' ids, and refuse unmatched requests."""
    states = columns.get("state") or [READY] * len(copies)
    if "order_key" in columns:
        rows = zip(columns["queue"], columns["order_key"], columns["priority"], strict=True)
        keys = [row for row, state in zip(rows, states, strict=True) if state != DEAD]
        debouncing.replace_waiting(connection, [(queue, key) for queue, key, _ in keys])
        order_keys.touch(connection, keys)
    if "extras" in columns:
        live = [copy.draft for copy, state in zip(copies, states, strict=True) if state != DEAD]
        dead = [copy.draft for copy, state in zip(copies, states, strict=True) if state == DEAD]
        groups.sent(connection, live)
        if dead:
            groups.sent(connection, dead, dead=True)
            _refuse(connection, filter(None, map(reply_to, dead)))
    if "parts" in columns:
        for copy in copies:
            sessions.list_members(connection, copy.queue, copy.draft)


def _refuse(connection: Connection, tokens: Iterable[str]) -> None:
    replies.store(connection, [replies.failure(token, UNMATCHED) for token in tokens])


def _put_in_outbox(connection: Connection, now: float, copies: list[Copy]) -> None:
    """Store an entry for each outbound send, with the queues to which it is new."""
    entries = []
    for _, (first, *others) in groupby(copies, attrgetter("send")):
        if out := first.outbound:
            queues = [copy.queue for copy in (first, *others)]
            subscriptions = None if queues == [out.destination] else json.encode(queues).decode()
            entries.append(
                {
                    "sent_at": now,
                    "destination": out.destination,
                    "priority": out.priority,
                    "subscriptions": subscriptions,
                    "stamp": out.stamp,
                    "body": first.draft.body,
                }
            )
    connection.write_many("outbox.put", entries)
    connection.notifications.add(IN_OUTBOX)
