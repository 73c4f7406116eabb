"""The table of messages on PostgreSQL."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import repeat, starmap
from typing import Any

from ferryq.errors import StorageError, Unavailable
from ferryq.model.claims import Head
from ferryq.model.rows import Row
from ferryq.storage.claim import ClaimRequest
from ferryq.storage.connection import Kinds
from ferryq.storage.notifications import Notification
from ferryq.storage.postgres import claims
from ferryq.storage.postgres.connection import PostgresConnection
from ferryq.storage.queries import query

TYPES = {
    "sent_at": "float8",
    "ready_at": "float8",
    "expires_at": "float8",
    "due_by": "float8",
    "attempts": "int4",
    "parts": "int4",
    "state": "int2",
    "priority": "int2",
    "extras": "bytea",
    "body": "bytea",
}


@lru_cache(maxsize=64)
def _insert(schema: str, template: str, names: tuple[str, ...]) -> str:
    """Fill in a named insert with the columns among these parameters."""
    columns = [name for name in names if name not in ("revision", "channel", "payload")]
    sql = query("postgres", schema.replace("%", "%%"), template)
    values = ", ".join(f"%({column})s" for column in columns)
    return sql.replace("<columns>", ", ".join(columns)).replace("<values>", values)


def notifying(
    connection: PostgresConnection,
    notifications: Collection[Notification],
    send: Callable[[list[str]], list[Any]],
) -> list[Any]:
    """Run a send's one statement, which is given the payloads that it must notify itself."""
    if connection.in_transaction:
        if not connection.own:
            return send([each.encode().decode() for each in notifications])
        connection.notifications.update(notifications)
        return send([])
    merger, payloads, merged = connection.database.merger, [], []
    for each in notifications:
        if payload := merger.payload(each):
            payloads.append(payload.decode())
        else:
            merged.append(each)
    try:
        rows = send(payloads)
    except Unavailable as error:
        if connection.driver.closed:
            raise connection.commit_unknown() from error
        raise
    if late := [*filter(merger.missed_echo, merged)]:
        connection.notifications.update(late)
        with suppress(StorageError):
            connection.notify()
    return rows


class Messages:
    """PostgreSQL's `MessageTable`."""

    def __init__(self, connection: PostgresConnection) -> None:
        self.connection = connection

    def insert_one(
        self, values: dict[str, Any], revision: int | None, notification: Notification
    ) -> int | None:
        def insert(payloads: list[str]) -> list[Any]:
            values["revision"] = revision
            values["channel"], values["payload"] = database.channel, "".join(payloads)
            sql = _insert(database.schema, "messages.insert", tuple(values))
            return self.connection.execute(sql, values, hot=True).rows

        database = self.connection.database
        inserted = notifying(self.connection, (notification,), insert)
        return int(inserted[0][0]) if inserted else None

    def insert_later(
        self, values: dict[str, Any], revision: int, notification: Notification
    ) -> None:
        values["revision"] = revision
        sql = _insert(self.connection.database.schema, "messages.insert_later", tuple(values))
        self.connection.execute(sql, values, hot=True, later=True)
        self.connection.notifications.add(notification)

    def insert_many(self, shared: dict[str, Any], columns: dict[str, Sequence[Any]]) -> None:
        names = [*shared, *columns]
        rows = zip(*map(repeat, shared.values()), *columns.values(), strict=False)
        schema = self.connection.database.schema
        if not self.connection.can_copy:
            sql = _insert(schema, "messages.insert_each", tuple(names))
            self.connection.execute_many(sql, [dict(zip(names, it, strict=True)) for it in rows])
            return
        sql = query("postgres", schema, "messages.insert_many")
        with self.connection.copy(sql.replace("<columns>", ", ".join(names))) as copy:
            copy.set_types([TYPES.get(name, "text") for name in names])
            for row in rows:
                copy.write_row(row)

    def heads(self, queue: str, kinds: Kinds, depth: int) -> list[Head]:
        rows = self.connection.fetch("messages.heads", queue=queue, kinds=kinds, depth=depth)
        return list(starmap(Head, rows))

    def claim(self, claim: ClaimRequest) -> list[Row] | None:
        return claims.claim(self.connection, claim)

    def acknowledge(self, seqs: list[int], claims: Collection[int]) -> int:
        return int(self.connection.fetch_value("messages.acknowledge", seqs=seqs, claims=[*claims]))

    def acknowledge_all(self, seqs: list[int], claims: Collection[int]) -> None:
        self.connection.write_later(
            "messages.acknowledge_all", seqs=seqs, claims=[*claims], count=len(seqs)
        )

    def heartbeat(self, worker: int, until: float, queues: list[str]) -> list[Any]:
        now = self.connection.database.now()
        return self.connection.fetch(
            "maintenance.heartbeat",
            worker=worker,
            until=until,
            fresh_enough=until - (until - now) / 5,
            now=now,
            queues=queues,
        )
