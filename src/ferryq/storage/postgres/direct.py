"""Prepared statements run straight on libpq, where a cursor would add a third to a round trip."""

import select
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import psycopg
from psycopg.abc import Buffer
from psycopg.errors import error_from_result
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult

FAILED = ExecStatus.FATAL_ERROR.value
CANCEL_PATIENCE = 5.0

_numbers = count()


class Direct:
    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._server = connection.pgconn
        self._connection = weakref.proxy(connection)  # which may hold this in turn
        self._incoming = select.poll()
        self._incoming.register(self._server.socket, select.POLLIN)

    def has_news(self) -> bool:
        return bool(self._incoming.poll(0))

    def prepare(self, sql: bytes, types: Sequence[int] | None = None) -> bytes:
        """Gives the statement's name."""
        name = b"ferryq %d" % next(_numbers)
        self._request(self._server.send_prepare, name, sql, types)
        return name

    def run(self, name: bytes, params: Sequence[Buffer | None], formats: Sequence[int]) -> PGresult:
        return self._request(self._server.send_query_prepared, name, params, formats)

    def _request(self, send: Callable[..., None], *arguments: object) -> PGresult:
        try:
            send(*arguments)
            results = self._results()
        except (KeyboardInterrupt, SystemExit):
            # Or the server would carry on, and keep its locks.
            with suppress(psycopg.Error):
                self._connection.cancel_safe(timeout=CANCEL_PATIENCE)
                self._results()
            raise
        if results[-1].status == FAILED:
            raise error_from_result(results[-1])
        return results[-1]

    def _results(self) -> list[PGresult]:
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
                return results
            results.append(result)
