"""Statements sent one after another on libpq, whose answers are read in one round trip.

psycopg has a pipeline too, but it needs a cursor for each statement and reaches half the rate.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from math import inf
from time import monotonic
from typing import NamedTuple

import psycopg
from psycopg.abc import Buffer, PQGen
from psycopg.errors import error_from_result
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult
from psycopg.waiting import Wait

from ferryq.storage.postgres.driver import Driver

FAILED, SYNCED = ExecStatus.FATAL_ERROR.value, ExecStatus.PIPELINE_SYNC.value
SKIPPED = ExecStatus.PIPELINE_ABORTED.value
MOST_PREPARED = 200
CANCEL_TIMEOUT = 2.0


class Statement(NamedTuple):
    """SQL and its parameters, as libpq takes them."""

    query: bytes
    params: Sequence[Buffer | None] | None = None
    types: tuple[int, ...] = ()
    formats: Sequence[int] | None = None


class Prepared(dict[tuple[bytes, tuple[int, ...]], bytes]):
    """The names of prepared statements, by their SQL and their parameters' types."""

    def __init__(self, prefix: bytes) -> None:
        self.prefix = prefix


class Answer:
    """The server's answer to one statement, once it has come."""

    __slots__ = ("call", "result")

    def __init__(self, call: int | None) -> None:
        self.call = call
        """The call of a handler that went on without this answer, if one did."""
        self.result: PGresult | None = None


class FailedStatement(NamedTuple):
    """The first statement in a round trip that failed. The server skipped the rest."""

    error: psycopg.Error
    call: int | None


class Pipeline:
    """One connection's unanswered statements. While it has none, psycopg may use the connection."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.pending: deque[Answer] = deque()
        self.prepares = False
        """Whether prepared statements last, which they do not behind a transaction pooler."""
        self.may_be_in_row_mode = False
        """Whether psycopg has run a query since the last round trip, and so may have streamed."""
        self._server = driver.pgconn
        self._numbers = count()
        self._preparing: list[tuple[Answer, Prepared, tuple[bytes, tuple[int, ...]]]] = []
        self._failure: tuple[PGresult, int | None] | None = None
        self.flushed_at = 0.0
        self._sync_points = 0

    def send(
        self,
        statement: Statement,
        prepared: Prepared | None = None,
        binary: bool = False,
        call: int | None = None,
    ) -> Answer:
        """Queue a statement. Given `prepared`, it is prepared once, and its name is kept there."""
        server, query, types = self._server, statement.query, statement.types
        if not self.pending:
            self._enter()
        name = None
        if prepared is not None and self.prepares:
            name = prepared.get((query, types)) or self._prepare(statement, prepared, call)
        if name:
            server.send_query_prepared(name, statement.params, statement.formats, binary)
        else:
            server.send_query_params(query, statement.params, types, statement.formats, binary)
        self.pending.append(answer := Answer(call))
        return answer

    def _enter(self) -> None:
        self._server.enter_pipeline_mode()
        if self.may_be_in_row_mode:
            # After a stream, libpq gives a pipeline's first answer row by row, so that has none.
            self.may_be_in_row_mode = False
            self._add_sync_point()

    def _add_sync_point(self) -> None:
        self._server.pipeline_sync()
        self._sync_points += 1

    def _prepare(self, statement: Statement, prepared: Prepared, call: int | None) -> bytes | None:
        if len(prepared) >= MOST_PREPARED:
            return None
        key = statement.query, statement.types
        name = b"%b %d" % (prepared.prefix, next(self._numbers))
        self._server.send_prepare(name, statement.query, statement.types)
        self.pending.append(answer := Answer(call))
        self._preparing.append((answer, prepared, key))
        prepared[key] = name
        return name

    def ask_for_answers(self) -> None:
        """Have the server send the answers so far, before it starts on what is queued next."""
        self._server.send_flush_request()

    def flush(self, check: Statement, call: int | None) -> bool:
        """Let the server start on what is queued, and tell whether it is keeping up.

        Only after a sync point does the server time out a frozen client. But there it also stops
        skipping statements after an error, so `check` must fail unless the next ones may run.
        """
        self.flushed_at = monotonic()
        try:
            self._add_sync_point()
            keeps_up = not self._server.flush()
            self.send(check, call=call)
        except psycopg.OperationalError:
            return False  # and `sync` finds out why
        return keeps_up

    def sync(self, deadline: float = inf) -> FailedStatement | None:
        """Wait for every answer. Only a lost connection raises.

        A pipelined write that is still running at the `deadline` is cancelled.
        """
        self._failure = None
        try:
            self.driver.wait(self._receive(deadline))
        except psycopg.Error:
            if self._failure:  # which holds the server's reason for hanging up
                raise error_from_result(self._failure[0]) from None
            raise
        finally:
            if self._server.pipeline_status:
                self.pending.clear()
                self.driver.close()
        self.flushed_at = monotonic()
        if not self._failure:
            return None
        result, call = self._failure
        return FailedStatement(error_from_result(result, self.driver.info.encoding), call)

    def _receive(self, deadline: float) -> PQGen[None]:
        server, pending = self._server, self.pending
        server.pipeline_sync()
        while True:
            while server.is_busy():
                if (yield Wait.RW if server.flush() else Wait.R):
                    server.consume_input()
                elif monotonic() > deadline and pending and pending[0].call is not None:
                    with suppress(psycopg.Error):
                        self.driver.cancel_safe(timeout=CANCEL_TIMEOUT)
                    deadline = monotonic() + CANCEL_TIMEOUT
            if (result := server.get_result()) is None:
                if self.driver.closed:
                    raise psycopg.OperationalError("the connection is lost")
                continue
            if (status := result.status) == SYNCED:
                if not self._sync_points:
                    break
                self._sync_points -= 1
                continue
            # An answer too many is the failure of the commit that ends a lone statement.
            answer = pending.popleft() if pending else Answer(None)
            if status != FAILED and status != SKIPPED:
                answer.result = result
            elif not self._failure:
                self._failure = result, answer.call
        self._forget_unprepared()
        server.exit_pipeline_mode()

    def _forget_unprepared(self) -> None:
        while self._preparing:
            answer, prepared, key = self._preparing.pop()
            if not answer.result:
                prepared.pop(key, None)
