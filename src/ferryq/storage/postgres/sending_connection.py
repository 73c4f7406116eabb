"""The connection on which a send that joins no transaction is written."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import call
from struct import Struct
from typing import Any

import psycopg
from psycopg.abc import PQGen
from psycopg.errors import error_from_result
from psycopg.pq import Format
from psycopg.pq.abc import PGconn, PGresult
from psycopg.waiting import Wait

from ferryq.storage.notifications import Notification
from ferryq.storage.postgres.messages import TYPES, insert_sql
from ferryq.storage.postgres.pipeline import FAILED, Statement
from ferryq.storage.postgres.pool import PooledDriver
from ferryq.storage.postgres.pooled import PooledConnection

Packer = Callable[[Any], bytes]

PACKERS: dict[str, Packer] = {
    "int2": Struct("!h").pack,
    "int8": Struct("!q").pack,
    "float8": Struct("!d").pack,
    "text": str.encode,
    "bytea": bytes,
}
# An answer that takes longer is waited for by the driver, which notices a lost connection.
QUICK_ANSWER = 0.01


class SendingConnection(PooledConnection):
    """A pooled connection on which no user code runs."""

    driver: PooledDriver

    def insert_alone(
        self, columns: tuple[str, ...], values: list[Any], revision: int, notification: Notification
    ) -> int | None:
        """Commit one row and give its key, unless the declarations have left `revision`.

        It goes past psycopg's adapters and the pipeline, which would slow a send by a tenth.
        """
        database, session = self.database, self.session
        insert, packers = _binary_insert(self._comment, database.schema, columns)
        values += revision, database.channel, database.merger.payload(notification) or b""
        params = [*map(call, packers, values)]
        try:
            if name := session.prepared.get((insert.query, insert.types)):
                result = self._run_prepared(name, params, insert.formats)
            else:
                answer = session.pipeline.send(insert._replace(params=params), session.prepared)
                self._sync()
                result = answer.result
        except psycopg.Error as error:
            raise (self.commit_unknown() if self.driver.closed else self.explain(error)) from error
        return int(result.get_value(0, 0) or 0) if result and result.ntuples else None

    def _run_prepared(
        self, name: bytes, params: list[bytes], formats: Sequence[int] | None
    ) -> PGresult | None:
        driver, server, last = self.driver, self.driver.pgconn, None
        server.send_query_prepared(name, params, formats)
        if not server.flush() and driver.incoming.select(QUICK_ANSWER):
            server.consume_input()
        while True:
            if server.is_busy():
                driver.wait(_until_answered(server))
            if (result := server.get_result()) is None:
                break
            last = result  # A commit that fails adds a second result.
        if last and last.status == FAILED:
            raise error_from_result(last, driver.info.encoding)
        return last

    def start(self, name: str, /, **params: Any) -> None:
        """Have the server start on a statement of the open transaction, and go on meanwhile.

        The one before is waited for, which bounds memory. The last is answered with the commit.
        """
        session = self.session
        with self._explaining():
            statement = session.values.bind(self._comment, self._named(name), params)
            self._sync()
            session.pipeline.send(statement, session.prepared)
            self.driver.pgconn.flush()


@lru_cache(maxsize=256)
def _binary_insert(
    comment: bytes, schema: str, columns: tuple[str, ...]
) -> tuple[Statement, list[Packer]]:
    """Give the insert of these columns, and the packer of each of its parameters."""
    types = {name: TYPES.get(name, "text") for name in columns}
    types |= {"revision": "int8", "channel": "text", "payload": "text"}
    numbers = {name: f"${number}" for number, name in enumerate(types, 1)}
    query = comment + (insert_sql(schema, "sending.insert", columns) % numbers).encode()
    oids = tuple(psycopg.postgres.types[type].oid for type in types.values())
    packers = [PACKERS[type] for type in types.values()]
    packers[-1] = bytes  # The payload is already encoded.
    return Statement(query, None, oids, [Format.BINARY.value] * len(types)), packers


def _until_answered(server: PGconn) -> PQGen[None]:
    while server.is_busy():
        if (yield Wait.RW if server.flush() else Wait.R):
            server.consume_input()


class KeptConnection:
    """The last send's connection, kept with its place for the next until somebody else needs one.

    Going through admission and the pool each time would slow a lone sender by about a tenth.
    """

    def __init__(self) -> None:
        self._kept: list[SendingConnection] = []  # Threads share it with no lock.

    def take(self) -> SendingConnection | None:
        """Give the connection, if there is one and it still works."""
        try:
            connection = self._kept.pop()
        except IndexError:
            return None
        if connection.driver.pool.closed or connection.driver.has_hung_up():
            connection.database.discard(connection)
            return None
        return connection

    def keep(self, connection: SendingConnection) -> None:
        """Keep a connection that is fit for reuse, unless it is needed elsewhere."""
        self._kept.append(connection)
        # This comes second, so that whoever begins to wait meanwhile finds it there.
        is_needed = connection.database.admission.is_contended()
        if is_needed or len(self._kept) > 1 or connection.driver.pool.closed:
            self.put_back()

    def put_back(self) -> None:
        """Return the connection to its pool, and free its place."""
        try:
            connection = self._kept.pop()
        except IndexError:
            return
        connection.database.check_in(connection.place, connection.session)
