"""Prepared statements run straight on libpq, where a cursor would add a third to a round trip."""

import select
from collections.abc import Sequence

from psycopg.abc import Buffer
from psycopg.errors import error_from_result
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGconn, PGresult

FAILED = ExecStatus.FATAL_ERROR.value


class Direct:
    def __init__(self, server: PGconn) -> None:
        self._server = server
        self._incoming = select.poll()
        self._incoming.register(server.socket, select.POLLIN)

    def has_news(self) -> bool:
        return bool(self._incoming.poll(0))

    def prepare(self, name: bytes, sql: bytes, types: Sequence[int] | None = None) -> None:
        self._server.send_prepare(name, sql, types)
        self._result()

    def prepared(self) -> set[bytes | None]:
        """psycopg deallocates every statement after a rollback or a change of schema."""
        self._server.send_query(b"select name from pg_catalog.pg_prepared_statements")
        result = self._result()
        return {result.get_value(row, 0) for row in range(result.ntuples)}

    def run(self, name: bytes, params: Sequence[Buffer | None], formats: Sequence[int]) -> PGresult:
        self._server.send_query_prepared(name, params, formats)
        return self._result()

    def _result(self) -> PGresult:
        server = self._server
        results: list[PGresult] = []
        while server.flush():
            either = select.poll()
            either.register(server.socket, select.POLLOUT | select.POLLIN)
            either.poll()
            server.consume_input()
        while True:
            while server.is_busy():
                self._incoming.poll()
                server.consume_input()
            if (result := server.get_result()) is None:
                break
            results.append(result)
        if results[-1].status == FAILED:
            raise error_from_result(results[-1])
        return results[-1]
