"""A SQLite file, and this process's pool of connections to it."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from time import time
from typing import Any

from ferryq.errors import ConfigError, StorageError
from ferryq.storage import migrations
from ferryq.storage.connection import Connection
from ferryq.storage.database import Database
from ferryq.storage.errors import Busy
from ferryq.storage.notifications import Listener, Notification
from ferryq.storage.options import ConnectionOptions
from ferryq.storage.sqlite import forking, wal
from ferryq.storage.sqlite.connection import BEGIN, SqliteConnection
from ferryq.storage.sqlite.driver import Driver
from ferryq.storage.sqlite.errors import explain
from ferryq.storage.sqlite.file import SqliteFile, file_id

OLDEST_SQLITE = (3, 35)
# These are set after `on_connect`, because durability and taking turns depend on them.
REQUIRED_PRAGMAS = (
    "synchronous = full",
    "fullfsync = on",
    "wal_autocheckpoint = 0",
    f"journal_size_limit = {wal.TRUNCATE_TO}",
    "busy_timeout = 0",
)


def _check_sqlite_version() -> None:
    if sqlite3.sqlite_version_info < OLDEST_SQLITE:
        raise StorageError(
            f"Ferryq needs SQLite 3.35 or later, and this Python has {sqlite3.sqlite_version}; "
            "upgrade the system's SQLite, or use a Python that has a newer one"
        )


class SqliteDatabase(Database):
    """A SQLite file, in write-ahead-log mode, that processes on one host share."""

    dialect = "sqlite"
    single_writer = True

    def __init__(self, path: Path, options: ConnectionOptions) -> None:
        location = os.path.realpath(path)
        super().__init__(location, location, options)
        self._file = SqliteFile(location, creates=options.creates)
        self._pool: list[SqliteConnection] = []

    def _reopened(self) -> "SqliteDatabase":
        return SqliteDatabase(Path(self.location), self.options)

    def identity(self) -> object:
        return file_id(self.location) or self.location

    def now(self) -> float:
        return time() + self.skew.seconds

    # The pool

    def acquire(self) -> Connection:
        while True:
            with forking.gate:
                if not self._pool:
                    break
                connection = self._pool.pop()
                connection.checkout = forking.Checkout(connection)
            if connection.file is self._file and connection.reusable():
                try:
                    self._file.check_with_log(connection.log_id)
                except BaseException:
                    self.release(connection)
                    raise
                return connection
            self.discard(connection)
        self._file.check()
        return self._connect()

    def release(self, connection: Any) -> None:
        if is_open := connection.in_transaction:
            connection.rollback()
            is_open = connection.in_transaction
        if not (is_open or connection.altered) and len(self._pool) < self.options.max_connections:
            checkout = connection.checkout
            self._pool.append(connection)
            forking.in_use.discard(checkout)  # Only now, so that a fork cannot overlook it.
        else:
            self.discard(connection)

    def discard(self, connection: Any) -> None:
        connection.close()
        forking.in_use.discard(connection.checkout)

    def before_fork(self) -> None:
        self._close_idle()

    def forked(self) -> None:
        # Another thread may have released one just as the parent forked.
        forking.leave_unclosed(self._pool)
        self._pool = []

    def _close_idle(self) -> None:
        with forking.gate:
            while self._pool:
                self._pool.pop().close()

    def close(self) -> None:
        self._close_idle()
        self._file = SqliteFile(self.location, creates=self.options.creates)

    # Connecting

    def _connect(self, *, briefly: bool = False) -> SqliteConnection:
        self._check_may_connect()
        mode = "rwc" if self.options.creates else "rw"
        with forking.gate:
            try:
                driver = sqlite3.connect(
                    f"{Path(self.location).as_uri()}?mode={mode}",
                    uri=True,
                    isolation_level=None,
                    check_same_thread=False,
                    factory=Driver,
                )
            except sqlite3.Error as error:
                raise explain(error, self.label) from error
            connection = SqliteConnection(self, self._file, driver)
            connection.checkout = forking.Checkout(connection)
        try:
            self._prepare(connection, briefly)
        except BaseException:
            self.discard(connection)
            raise
        return connection

    def _check_may_connect(self) -> None:
        self._check_not_barred()
        _check_sqlite_version()
        if self.location in forking.inherited:
            raise StorageError(
                f"this process was forked while a transaction on {self.label} was open, so it "
                'cannot use that file safely; start it with multiprocessing\'s "spawn" method'
            )
        if not self.options.creates and not os.path.exists(self.location):
            raise StorageError(
                f"there is no database at {self.label}; "
                "check the path, or create it with `ferryq migrate`"
            )

    def _prepare(self, connection: SqliteConnection, briefly: bool) -> None:
        installed = migrations.installed_version(connection)
        if self._file.id and not installed:
            raise migrations.tables_vanished(self.label)
        connection.execute("pragma foreign_keys = on")
        if self.worker:
            connection.execute("pragma temp_store = memory")  # A claim keeps a statement journal.
        connection.set_up()
        for pragma in REQUIRED_PRAGMAS:
            connection.execute(f"pragma {pragma}").fetchall()
        if self.options.creates:
            self._use_wal(connection, briefly)
            # Now, so that a failure to use the directory cannot follow a commit.
            self._file.directory.notifier.notify(())
        if installed < migrations.SCHEMA_VERSION:
            migrations.ensure_schema(connection)
        connection.log_id = file_id(self._file.log_path)
        self._file.id = self._file.id or file_id(self.location)

    def _use_wal(self, connection: SqliteConnection, briefly: bool) -> None:
        cursor = connection.write_when_free("pragma journal_mode = wal", as_worker=briefly)
        if cursor.fetchall() != [("wal",)]:
            raise StorageError(f"{self.label} cannot use a write-ahead log; put it on a local disk")
        # The first read opens the log, which another connection may be setting up just now.
        connection.write_when_free("pragma schema_version", as_worker=briefly).fetchall()

    @contextmanager
    def borrow(self, driver: Any) -> Iterator[Connection]:
        """Use only the caller's connection, since a second writer would wait for it."""
        _check_sqlite_version()
        connection = self._wrap(driver)
        commits_itself = False
        if not driver.in_transaction:
            if not self._file.id:  # The caller holds no write lock yet, though it may be reading.
                with suppress(Busy):
                    self.release(self._connect(briefly=True))
            autocommit = getattr(driver, "autocommit", None)
            commits_itself = driver.isolation_level is None or autocommit is True
            connection.execute(BEGIN)
        try:
            notifier = self._file.directory.notifier
            if not self._file.id:
                migrations.ensure_schema(connection)
            yield connection
        except BaseException:
            if commits_itself:
                connection.rollback()
            raise
        if commits_itself:
            connection.execute("commit")
        notifier.notify(connection.notifications, committed=commits_itself)

    def _wrap(self, driver: Any) -> SqliteConnection:
        if not isinstance(driver, sqlite3.Connection):
            raise ConfigError(
                f"tx must be a sqlite3 connection to {self.label}, "
                f"not a {type(driver).__module__}.{type(driver).__name__}"
            )
        connection = SqliteConnection(self, self._file, driver)
        if current := getattr(driver, "ferryq_transaction", None):
            file = current.connection.database.location
        else:
            file = connection.fetch("connecting.databases")[0][2]
        if file != self.location and os.path.realpath(file) != self.location:
            raise ConfigError(
                f"tx is connected to {file or 'a temporary database'}, but the queue is in "
                f"{self.label}; pass a connection to that file"
            )
        self._file.check()
        return connection

    def beside(self, connection: Connection) -> AbstractContextManager[Connection]:
        return nullcontext(connection)

    # Other processes

    def listen(self) -> Listener:
        def expect_commit() -> None:
            self._file.expecting_commit = True

        self.release(self.acquire())
        return self._file.directory.listen(expect_commit)

    def notify(self, notification: Notification) -> None:
        self._file.directory.notifier.notify([notification])

    def rest(self) -> float:
        return self._file.directory.turnstile.rest()

    def extend_lease(self, worker: int, until: float) -> None:
        self._file.directory.extend_lease(worker, until)

    def lease_end(self, worker: int, recorded: float) -> float:
        return max(recorded, self._file.directory.lease_end(worker))

    def evict(self, connection: Connection, worker: int) -> None:
        self._file.directory.remove_lease(worker)
