"""Ferryq's statements on PostgreSQL, and how they run on a connection of the caller's own."""

import zlib
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import psycopg
from psycopg.rows import tuple_row

from ferryq.errors import CommitUnknown, FerryqError, StorageError
from ferryq.storage.connection import Connection
from ferryq.storage.database import Database
from ferryq.storage.errors import TransientError
from ferryq.storage.options import TransactionOptions
from ferryq.storage.postgres import errors
from ferryq.storage.postgres.admission import Admission, Place, Use
from ferryq.storage.postgres.clock import Clock
from ferryq.storage.postgres.notifier import Merger
from ferryq.storage.postgres.session import IDLE, ServerSession, literal
from ferryq.storage.postgres.values import Result, array
from ferryq.storage.queries import query

PREPARED = frozenset(
    {
        "messages.heads",
        "messages.claim",
        "messages.acknowledge",
        "messages.acknowledge_all",
        "declarations.revision",
        "order_keys.leave_turns",
        "groups.tally",
        "receipts.find",
        "receipts.insert",
        "receipts.insert_later",
    }
)
"""Only these are prepared, since a kept plan would outlive the table's shape."""


class PooledDatabase(Database):
    """What a connection needs of its database."""

    schema: str
    """The schema of Ferryq's tables, quoted for SQL."""
    channel: str
    """The channel of its notifications. It is empty until the schema is known to be in place."""
    merger: Merger
    admission: Admission
    clock: Clock

    @abstractmethod
    def check_out(self, use: Use) -> tuple[Place, ServerSession]:
        """Wait for a place, and take a working connection from the pool."""

    @abstractmethod
    def check_in(self, place: Place, session: ServerSession) -> None:
        """Put a connection back, closing it if it is not reusable. A second call does nothing."""


class PostgresConnection(Connection):
    """What is the same on a pooled connection and on a borrowed one."""

    database: PooledDatabase
    driver: psycopg.Connection[Any]
    own: bool
    """Whether it is Ferryq's connection, whose commits Ferryq makes."""
    can_copy = True

    @abstractmethod
    def execute(
        self, sql: str, params: Mapping[str, Any], *, hot: bool = False, later: bool = False
    ) -> Result:
        """Run one statement. A `hot` one is prepared, and one for `later` may give no result."""

    @abstractmethod
    def execute_many(self, sql: str, params: Sequence[Mapping[str, Any]]) -> None:
        """Run one statement for each set of parameters, in one round trip."""

    @abstractmethod
    def cursor(self) -> AbstractContextManager[psycopg.Cursor[Any]]:
        """Give a cursor of psycopg's, for what is more than one plain statement."""

    @contextmanager
    def copy(self, sql: str) -> Iterator[psycopg.Copy]:
        """Run a COPY statement."""
        with self.cursor() as cursor, cursor.copy(sql) as copy:
            yield copy

    def run_script(self, script: str) -> None:
        schema = self.database.schema
        with self.cursor() as cursor:
            cursor.execute(
                f"set local search_path = {schema}; " + script.replace("{schema}", schema)
            )

    def fetch(self, name: str, /, **params: Any) -> list[Any]:
        return self.execute(self._named(name), self._bound(params), hot=name in PREPARED).rows

    def write(self, name: str, /, **params: Any) -> int:
        return self.execute(self._named(name), self._bound(params), hot=name in PREPARED).rowcount

    def write_later(self, name: str, /, **params: Any) -> None:
        self.execute(self._named(name), self._bound(params), hot=name in PREPARED, later=True)

    def ask_later(self, name: str, /, **params: Any) -> Callable[[], bool]:
        """Pipeline a named write. What it returns waits, and tells whether that gave any row."""
        raise NotImplementedError("only a batch's own connection pipelines")

    def write_many(self, name: str, params: Sequence[Mapping[str, Any]]) -> None:
        self.execute_many(self._named(name), params)

    def _bound(self, params: dict[str, Any]) -> dict[str, Any]:
        """Write lists of numbers as text, as the driver would adapt them one by one in Python."""
        for name, value in params.items():
            if type(value) is list and value and type(value[0]) is int:
                params[name] = array(value)
        return params

    def _named(self, name: str) -> str:
        return query("postgres", self.database.schema.replace("%", "%%"), name)

    def lock(self, name: str) -> None:
        self.execute(f"select pg_advisory_xact_lock({self._lock_key(name)})", {})

    def try_lock(self, name: str) -> bool:
        taken = self.execute(f"select pg_try_advisory_xact_lock({self._lock_key(name)})", {})
        return bool(taken.rows[0][0])

    def _lock_key(self, name: str) -> int:
        return zlib.crc32(self.database.schema.encode()) << 31 ^ zlib.crc32(name.encode())

    def notify(self) -> None:
        """Send the notifications now, or with the commit if a transaction is open."""
        if self.notifications:
            self.execute(self._take_notifications(), {})

    def _take_notifications(self) -> str:
        payloads = [literal(each.encode().decode()) for each in self.notifications]
        self.notifications = set()
        return (
            f"select pg_catalog.pg_notify('{self.database.channel}', payload) "
            f"from pg_catalog.unnest(array[{', '.join(payloads)}]) payload"
        )

    def explain(self, error: psycopg.Error) -> FerryqError:
        """Give the error to raise for one that a statement of Ferryq's has met."""
        return errors.explain(error, self.database.label, lost=self.driver.closed)

    def commit_unknown(self) -> CommitUnknown:
        """Give the error for a connection that was lost while it committed."""
        return CommitUnknown(
            f"lost the connection to {self.database.label} during a commit, which may have "
            "succeeded; give messages an id, so that sending them again is safe",
            database=self.database.label,
        )


class BorrowedConnection(PostgresConnection):
    """The caller's own connection, on which Ferryq leaves no setting or prepared statement."""

    own = False

    @contextmanager
    def cursor(self) -> Iterator[psycopg.Cursor[Any]]:
        try:
            yield psycopg.Cursor(self.driver, row_factory=tuple_row)
        except psycopg.Error as error:
            raise self.explain(error) from error
        except UnicodeEncodeError as error:
            raise errors.unencodable(error) from None

    def execute(
        self, sql: str, params: Mapping[str, Any], *, hot: bool = False, later: bool = False
    ) -> Result:
        with self.cursor() as cursor:
            cursor.execute(sql, params, prepare=False, binary=True)
            if self.driver.pgconn.pipeline_status:
                with self.driver.pipeline():
                    pass  # Leaving the block waits for the answer.
            return Result(cursor.fetchall() if cursor.rownumber == 0 else [], cursor.rowcount)

    def execute_many(self, sql: str, params: Sequence[Mapping[str, Any]]) -> None:
        with self.cursor() as cursor:
            cursor.executemany(sql, params)

    @property
    def in_transaction(self) -> bool:
        return not self.driver.autocommit or self.driver.pgconn.transaction_status != IDLE

    def begin(self, options: TransactionOptions, /) -> None:
        self.execute("begin isolation level read committed", {})

    def commit(self) -> None:
        self.notify()
        try:
            self.execute("commit", {})
        except StorageError as error:
            if self.driver.closed:
                raise self.commit_unknown() from error
            raise

    def rollback(self) -> None:
        self.notifications = set()
        with suppress(StorageError):
            self.execute("rollback", {})

    def intact(self) -> bool:
        raise NotImplementedError("no handler runs on a borrowed connection")

    def abort(self) -> None:
        raise NotImplementedError("no handler runs on a borrowed connection")

    def classify(self, error: BaseException) -> TransientError | None:
        return TransientError.OUTAGE if self.driver.closed else None

    def reusable(self) -> bool:
        return False

    def close(self) -> None:
        """Leave the connection to its owner."""
