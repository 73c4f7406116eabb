"""A send that commits by itself, as one prepared statement."""

from collections.abc import Callable
from functools import lru_cache
from operator import call
from struct import Struct
from typing import Any

import psycopg

from ferryq.storage.postgres.direct import Direct

Pack = Callable[[Any], bytes]

TYPES = {
    "sent_at": "float8",
    "ready_at": "float8",
    "expires_at": "float8",
    "revision": "int8",
    "attempts": "int4",
    "parts": "int4",
    "state": "int2",
    "priority": "int2",
    "extras": "bytea",
    "body": "bytea",
}
PACKERS: dict[str, Pack] = {
    "float8": Struct("!d").pack,
    "int8": Struct("!q").pack,
    "int4": Struct("!i").pack,
    "int2": Struct("!h").pack,
    "bytea": bytes,
    "text": str.encode,
}
DEALLOCATED = "26000"


@lru_cache(maxsize=64)
def insert_statement(names: tuple[str, ...]) -> str:
    """`names` are columns, then perhaps "revision" to check, then perhaps a "payload" to notify."""
    columns = [name for name in names if name not in ("revision", "channel", "payload")]
    return f"""
        insert into ferryq_messages ({", ".join(columns)})
        select {", ".join(f":{column}" for column in columns)}
        {"from ferryq_meta where revision = :revision" if "revision" in names else ""}
        returning seq {", pg_notify(:channel, :payload)" if "payload" in names else ""}
    """


class LoneSends:
    """For one idle connection that can keep prepared statements."""

    def __init__(self, direct: Direct, schema: str) -> None:
        self._direct, self._schema = direct, schema
        self._prepared: dict[tuple[str, ...], tuple[bytes, list[Pack], list[int]]] = {}

    def insert(self, params: dict[str, Any]) -> int | None:
        names = tuple(params)
        statement, packers, binary = self._prepared.get(names) or self._prepare(names)
        packed = list(map(call, packers, params.values()))
        try:
            result = self._direct.run(statement, packed, binary)
        except psycopg.Error as error:
            if error.sqlstate != DEALLOCATED:  # as psycopg does to them all after a rollback
                raise
            del self._prepared[names]
            return self.insert(params)
        return int(result.get_value(0, 0) or b"") if result.ntuples else None

    def _prepare(self, names: tuple[str, ...]) -> tuple[bytes, list[Pack], list[int]]:
        sql, types = insert_statement(names), [TYPES.get(name, "text") for name in names]
        for place, name in enumerate(names):
            sql = sql.replace(f":{name}", f"${place + 1}::{types[place]}")
        sql = sql.replace("ferryq_", f"{self._schema}.ferryq_")
        statement = self._direct.prepare(sql.encode())
        self._prepared[names] = statement, [PACKERS[each] for each in types], [1] * len(names)
        return self._prepared[names]
