"""The write that a handler repeats for every message, adapted by psycopg but run directly."""

from functools import cached_property, lru_cache
from typing import Any

import psycopg
from psycopg import abc
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq.abc import PGresult

from ferryq.storage.postgres.direct import Direct

MOST_PREPARED = 64
PREPARED = "select name::bytea from pg_catalog.pg_prepared_statements where name like 'ferryq %'"


@lru_cache(maxsize=128)
def _formats(query: str) -> list[PyFormat]:
    """Empty for a query with other placeholders than `%s`, which is left to psycopg."""
    count = query.count("%s")
    return [PyFormat.AUTO] * count if count == query.count("%") else []


class Cursor(psycopg.Cursor[Any]):
    """Also reports on a statement that was run in its place."""

    repeated: PGresult | None = None

    def is_like_new(self) -> bool:
        return not self.closed and self.row_factory is self.connection.row_factory

    @cached_property
    def transformer(self) -> abc.Transformer:
        return Transformer(self)

    @property
    def rowcount(self) -> int:
        if self.repeated is None or self.repeated is not self.pgresult:
            return super().rowcount
        return -1 if (count := self.repeated.command_tuples) is None else count

    @property
    def statusmessage(self) -> str | None:
        if self.repeated is None or self.repeated is not self.pgresult:
            return super().statusmessage
        return (self.repeated.command_status or b"").decode()


class Repeats:
    def __init__(self, direct: Direct) -> None:
        self._direct = direct
        self._names: dict[tuple[str, tuple[int, ...] | None], bytes] = {}

    def forget_deallocated(self, cursor: psycopg.Cursor[Any]) -> None:
        """After a rollback or a change of schema psycopg deallocates all, if it has prepared any.

        Ours are then as stale as its own, so this query makes sure that it has.
        """
        kept = {name for (name,) in cursor.execute(PREPARED, prepare=True).fetchall()}
        self._names = {key: name for key, name in self._names.items() if name in kept}

    def run(self, cursor: Cursor, query: str, params: Any) -> bool:
        """Tells whether it could."""
        formats = _formats(query)
        if type(params) not in (tuple, list) or not formats or len(params) != len(formats):
            return False
        transformer = cursor.transformer
        dumped = transformer.dump_sequence(params, formats)
        if not (name := self._names.get(key := (query, transformer.types))):
            if len(self._names) >= MOST_PREPARED:
                return False
            sql = query % tuple(f"${place + 1}" for place in range(len(formats)))
            name = self._direct.prepare(sql.encode(transformer.encoding), transformer.types)
            self._names[key] = name
        result = self._direct.run(name, dumped, transformer.formats or ())
        cursor.pgresult = cursor.repeated = result
        return True
