"""The table of messages on SQLite."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

from ferryq.errors import Unavailable
from ferryq.model.claims import Head
from ferryq.model.rows import Row
from ferryq.storage.claim import ClaimRequest
from ferryq.storage.connection import Kinds, atomically
from ferryq.storage.errors import claim_lost
from ferryq.storage.notifications import Notification
from ferryq.storage.options import TransactionOptions
from ferryq.storage.queries import query
from ferryq.storage.sqlite import claims
from ferryq.storage.sqlite.connection import SqliteConnection


@lru_cache(maxsize=256)
def insert_sql(columns: tuple[str, ...]) -> str:
    """Give an insert that is bound to these columns, and then to a revision or None."""
    sql = query("sqlite", "main", "messages.insert").replace("<columns>", ", ".join(columns))
    return sql.replace("<values>", ", ".join("?" * len(columns)))


@lru_cache(maxsize=64)
def _insert_rows(shared: tuple[str, ...], own: tuple[str, ...], count: int) -> str:
    """Give an insert that is bound to the shared values, and then to each column in turn."""
    first = len(shared) + 1
    rows = (
        [*range(1, first), *range(first + row, first + count * len(own), count)]
        for row in range(count)
    )
    values = ", ".join(f"({', '.join(f'?{place}' for place in row)})" for row in rows)
    sql = query("sqlite", "main", "messages.insert_many")
    return sql.replace("<columns>", ", ".join(shared + own)).replace("<values>", values)


class Messages:
    """SQLite's `MessageTable`."""

    def __init__(self, connection: SqliteConnection) -> None:
        self.connection = connection

    def insert_one(self, values: dict[str, Any], notification: Notification) -> int:
        cursor = self.connection.execute(insert_sql(tuple(values)), [*values.values(), None])
        self.connection.notifications.add(notification)
        assert cursor.lastrowid
        return cursor.lastrowid

    def insert_many(self, shared: dict[str, Any], columns: dict[str, Sequence[Any]]) -> None:
        columns = columns | {"body": list(map(bytearray, columns["body"]))}  # which binds sooner
        # A statement costs more to start than to store a row. Few sizes keep the cache small.
        start, total = 0, len(columns["body"])
        for count in (64, 8, 1):
            sql = _insert_rows(tuple(shared), tuple(columns), count)
            starts = range(start, total - count + 1, count)
            start += len(starts) * count
            params = (
                [*chain(shared.values(), *(each[at : at + count] for each in columns.values()))]
                for at in starts
            )
            if starts:
                self.connection.execute(sql, params, many=True)

    def heads(self, queue: str, kinds: Kinds, depth: int) -> list[Head]:
        return claims.heads(self.connection, queue, kinds, depth)

    def claim(self, claim: ClaimRequest) -> list[Row] | None:
        # Only a power cut can undo an unsynced commit, and that ends the claim's holder too.
        with atomically(self.connection, TransactionOptions(by_worker=True, durable=False)):
            return claims.claim(self.connection, claim)

    def acknowledge(self, seqs: list[int], claims: Collection[int]) -> int:
        return self.connection.write("messages.acknowledge", seqs=seqs, claims=[*claims])

    def acknowledge_all(self, seqs: list[int], claims: Collection[int]) -> None:
        if self.acknowledge(seqs, claims) < len(seqs):
            raise claim_lost()

    def heartbeat(self, worker: int, until: float, queues: list[str]) -> list[Any]:
        database = self.connection.database
        try:
            database.extend_lease(worker, until)
        except OSError as error:
            raise Unavailable(f"cannot renew the lease: {error}") from error
        return self.connection.fetch(
            "maintenance.heartbeat", worker=worker, now=database.now(), queues=queues
        )
