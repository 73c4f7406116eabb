"""The table of messages on PostgreSQL."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import repeat, starmap
from typing import Any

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
def insert_sql(schema: str, template: str, columns: tuple[str, ...]) -> str:
    """Fill in a named insert with these columns."""
    sql = query("postgres", schema.replace("%", "%%"), template)
    values = ", ".join(f"%({column})s" for column in columns)
    return sql.replace("<columns>", ", ".join(columns)).replace("<values>", values)


class Messages:
    """PostgreSQL's `MessageTable`."""

    def __init__(self, connection: PostgresConnection) -> None:
        self.connection = connection

    def insert_one(self, values: dict[str, Any], notification: Notification) -> int:
        sql = insert_sql(self.connection.database.schema, "sending.insert", tuple(values))
        params = values | {"revision": None, "channel": "", "payload": ""}
        inserted = self.connection.execute(sql, params, hot=True).rows
        self.connection.notifications.add(notification)
        return int(inserted[0][0])

    def insert_many(self, shared: dict[str, Any], columns: dict[str, Sequence[Any]]) -> None:
        names = [*shared, *columns]
        rows = zip(*map(repeat, shared.values()), *columns.values(), strict=False)
        schema = self.connection.database.schema
        if not self.connection.can_copy:
            sql = insert_sql(schema, "messages.insert_each", tuple(names))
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
