"""Ferryq's own parameters and rows, adapted without a cursor or anything that a user registered."""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec import json
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq.abc import PGresult

from ferryq.storage.postgres.pipeline import Statement

PLACEHOLDER = re.compile(r"%\((\w+)\)([sbt])")


class Result(NamedTuple):
    """What a statement gave, and how many rows it gave or changed."""

    rows: list[Any]
    rowcount: int


class Values:
    """The adapters of one connection."""

    def __init__(self) -> None:
        self._transformer = Transformer()

    def bind(self, comment: bytes, sql: str, params: Mapping[str, Any]) -> Statement:
        """Give the statement for SQL with `%(name)s` placeholders."""
        (query, names, formats), transformer = _numbered(sql), self._transformer
        values = transformer.dump_sequence([params[name] for name in names], formats)
        return Statement(comment + query, values, transformer.types or (), transformer.formats)

    def load(self, result: PGresult) -> Result:
        """Give a result's rows as tuples."""
        if not (count := result.ntuples):
            return Result([], result.command_tuples or 0)
        self._transformer.set_pgresult(result)
        rows = self._transformer.load_rows(0, count, tuple)
        self._transformer.set_pgresult(None)  # which would otherwise keep it in memory
        return Result(rows, count)


def array(numbers: Collection[int]) -> str:
    """Write numbers in PostgreSQL's notation for an array."""
    return "{" + json.encode(numbers).decode()[1:-1] + "}"


@lru_cache(maxsize=512)
def _numbered(sql: str) -> tuple[bytes, list[str], list[PyFormat]]:
    formats = dict(PLACEHOLDER.findall(sql))
    numbers = {name: f"${number}" for number, name in enumerate(formats, 1)}
    numbered = PLACEHOLDER.sub(r"%(\1)s", sql) % numbers
    return numbered.encode(), list(formats), list(map(PyFormat, formats.values()))
