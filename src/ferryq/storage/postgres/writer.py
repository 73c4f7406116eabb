"""Sends on PostgreSQL, each of which is one statement unless a topic makes it huge.

That statement checks the revision of the declarations and the clock that the send was worked out
by, so neither costs a round trip until it is wrong.
"""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from time import monotonic
from typing import Any

from msgspec import json

from ferryq.errors import Unavailable
from ferryq.model.limits import MIB
from ferryq.storage.connection import Connection, atomically
from ferryq.storage.notifications import Notification
from ferryq.storage.postgres.connection import PostgresConnection
from ferryq.storage.postgres.database import PostgresDatabase
from ferryq.storage.postgres.encoded_plan import EncodedPlan
from ferryq.storage.postgres.messages import insert_sql
from ferryq.storage.postgres.sending_connection import SendingConnection
from ferryq.storage.queries import query
from ferryq.storage.send_plan import Copy, SendPlan, SendResult, first_copies, given_ids

# A chunk of a spool is within these, unless a topic multiplies it.
MOST_BYTES = 64 * MIB
MOST_MESSAGES = 200_000


def acquire(database: PostgresDatabase) -> Connection:
    """Take a connection from the pool, without reading the clock."""
    return database.acquire_for_send()


def borrow(database: PostgresDatabase, tx: Any) -> AbstractContextManager[Connection]:
    """Use the caller's connection, without reading the clock."""
    return database.borrow(tx, reads_clock=False)


def insert(
    connection: PostgresConnection,
    columns: tuple[str, ...],
    values: list[Any],
    revision: int,
    notification: Notification,
) -> int | None:
    """Store one row and give its key. None means that the declarations or the clock are old."""
    database = connection.database
    if database.clock.is_old() and not connection.pipelining:
        return None
    if type(connection) is SendingConnection and not connection.session.odd_defaults:
        return connection.insert_alone(columns, values, revision, notification)
    params = dict(zip(columns, values, strict=True), revision=revision)
    if connection.pipelining:
        sql = insert_sql(database.schema, "sending.insert_later", columns)
        connection.execute(sql, params, hot=True, later=True)
        connection.notifications.add(notification)
        return 0
    params["channel"] = database.channel
    params["payload"] = "".join(_payloads(connection, (notification,)))
    rows = _run(connection, insert_sql(database.schema, "sending.insert", columns), params)
    return int(rows[0][0]) if rows else None


def write(
    connection: PostgresConnection, plan: SendPlan, *, checked: bool, counted: bool = False
) -> SendResult | None:
    """Carry out a plan, unless it is `checked` and its declarations or its clock are old."""
    ids = given_ids(plan.copies)
    later = connection.pipelining and not (counted and ids)
    if later and not counted:
        plan.name_all()
    copies = first_copies(plan.copies, {queue: {*listed} for queue, listed in ids.items()})
    parts = [*_parts(copies)]
    if later:  # A batch's pipeline takes it, and the answer is waited for only if it is read.
        ask = partial(connection.ask_later, "sending.send_later")
        answers = [ask(**_unawaited(connection, plan, part, checked=checked)) for part in parts]
        return SendResult(plan, copies, was_stored=lambda: any(answer() for answer in answers))
    if counted and not (checked or ids) and isinstance(connection, SendingConnection):
        # The server has nothing to tell of this chunk, so the next one is planned meanwhile.
        for part in parts:
            params = _unawaited(connection, plan, part, checked=False)
            connection.start("sending.send_later", **params)
        return SendResult(plan, copies)
    return _send_in_turn(connection, plan, parts, checked=checked, counted=counted)


def _send_in_turn(
    connection: PostgresConnection,
    plan: SendPlan,
    parts: list[list[Copy]],
    *,
    checked: bool,
    counted: bool,
) -> SendResult | None:
    """Store all the parts of a plan or none, and wait for the answer to each."""
    stored: list[Copy] = []
    seqs: list[int] = []
    is_atomic = len(parts) == 1 or connection.in_transaction
    with nullcontext() if is_atomic else atomically(connection):
        for part in parts:
            checks = checked and part is parts[0]
            if not (result := _send(connection, plan, part, checked=checks, counted=counted)):
                return None
            stored += result.stored
            seqs += result.seqs
    return SendResult(plan, stored, seqs)


def _parts(copies: list[Copy]) -> Iterator[list[Copy]]:
    """Divide copies among as few statements as the server can hold in memory."""
    drafts = [copy.draft for copy in copies]
    bodies = [draft.body for draft in drafts]
    if (size := sum(map(len, bodies))) > MOST_BYTES:  # Copies that share a body send it once.
        size = sum({id(body): len(body) for body in bodies}.values())
    messages = sum([draft.parts or 1 for draft in drafts])
    if len(copies) <= 1 or (size <= MOST_BYTES and messages <= MOST_MESSAGES):
        yield copies
    else:
        yield from _parts(copies[: len(copies) // 2])
        yield from _parts(copies[len(copies) // 2 :])


def _send(
    connection: PostgresConnection,
    plan: SendPlan,
    copies: list[Copy],
    *,
    checked: bool,
    counted: bool,
) -> SendResult | None:
    database, encoded = connection.database, EncodedPlan(plan, copies)
    params = encoded.params(wants_seqs=not counted)
    params |= {"channel": database.channel, "revision": None, "clock": None}
    asked_at = monotonic()
    if checked:
        params["revision"] = plan.declarations.revision
        params["clock"] = database.clock.now() if database.clock.is_old() else None
    params["payloads"] = _payloads(connection, encoded.notifications)
    sql = query("postgres", database.schema.replace("%", "%%"), "sending.send")
    [(clock, kept, seqs)] = _run(connection, sql, params)
    database.clock.follow(clock, asked_at)
    if seqs is None:
        return None
    stored = [copies[place - 1] for place in json.decode(kept)] if kept else copies
    return SendResult(plan, stored, json.decode(seqs))


def _unawaited(
    connection: PostgresConnection, plan: SendPlan, copies: list[Copy], *, checked: bool
) -> dict[str, Any]:
    """Give the arguments of `send_later`, whose notifications go with the commit."""
    encoded, revision = EncodedPlan(plan, copies), plan.declarations.revision if checked else None
    connection.notifications |= encoded.notifications
    return encoded.params() | {"revision": revision, "channel": connection.database.channel}


def _payloads(connection: PostgresConnection, notifications: Collection[Notification]) -> list[str]:
    """Give what a send's statement must notify. A commit of Ferryq's own notifies for it."""
    if not connection.in_transaction:
        return [it.decode() for it in map(connection.database.merger.payload, notifications) if it]
    if not connection.own:
        return [each.encode().decode() for each in notifications]
    connection.notifications.update(notifications)
    return []


def _run(connection: PostgresConnection, sql: str, params: dict[str, Any]) -> list[Any]:
    """Run a send's statement, which is also its commit if no transaction is open."""
    commits = not connection.in_transaction
    try:
        return connection.execute(sql, params, hot=True).rows
    except Unavailable as error:
        if commits and connection.driver.closed:
            raise connection.commit_unknown() from error
        raise
