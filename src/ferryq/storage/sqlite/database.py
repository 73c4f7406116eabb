"""A SQLite file, and the directory beside it through which its processes cooperate."""

import os
import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from threading import get_ident
from time import time
from typing import Any

from ferryq.errors import ConfigError, StorageError, Unavailable
from ferryq.storage.database import Database, atomically, schema
from ferryq.storage.link import Busy, Link, ended_by_user
from ferryq.storage.rings import Bell, Ring
from ferryq.storage.sqlite import forking, wal
from ferryq.storage.sqlite.bell import PipeBell, Ringer
from ferryq.storage.sqlite.connection import Connection
from ferryq.storage.sqlite.link import BEGIN, SqliteLink, error_code
from ferryq.storage.sqlite.turnstile import Turnstile

SETTINGS = (
    "synchronous = full",
    "fullfsync = on",
    "foreign_keys = on",
    "wal_autocheckpoint = 0",
    f"journal_size_limit = {wal.TRUNCATE_TO}",
)
ADVICE: dict[int, tuple[type[StorageError], str]] = {
    sqlite3.SQLITE_BUSY: (Unavailable, "is locked; end the other connection's write transaction"),
    sqlite3.SQLITE_FULL: (Unavailable, "cannot grow, as the disk is full; free some space"),
    sqlite3.SQLITE_IOERR: (Unavailable, "met an I/O error; check that the disk is not full"),
    sqlite3.SQLITE_READONLY: (StorageError, "is read-only; allow writing to it and its directory"),
    sqlite3.SQLITE_CANTOPEN: (
        StorageError,
        "cannot be opened; check that it is a file in a directory that exists and is writable",
    ),
    sqlite3.SQLITE_NOTADB: (StorageError, "is not a SQLite database; check the path"),
    sqlite3.SQLITE_CORRUPT: (StorageError, "is damaged; restore it from a backup"),
}


class SqliteDatabase(Database):
    dialect = "sqlite"
    single_writer = True

    def __init__(self, path: Path) -> None:
        location = os.path.realpath(path)
        super().__init__(location, label=location)
        self.expecting_commit = False
        self._checkpointer = wal.Checkpointer(location)
        self._prepared = False

    def _reopened(self) -> "SqliteDatabase":
        return SqliteDatabase(Path(self.location))

    def identity(self) -> object:
        if not os.path.exists(self.location):
            return self.location
        file = os.stat(self.location)
        return file.st_dev, file.st_ino

    def now(self) -> float:
        return time() + self.skew.seconds

    def explain(self, error: sqlite3.Error) -> StorageError:
        kind, advice = ADVICE.get(error_code(error), (StorageError, f"refused: {error}"))
        return kind(f"{self.label} {advice}", database=self.label)

    def acquire(self) -> Link:
        with forking.gate:
            link = self._idle.pop() if self._idle else None
            if link:
                forking.in_use[link] = get_ident()
        if link is None:
            return self.connect()
        if link.reusable():
            return link
        self.discard(link)
        return self.acquire()

    def release(self, link: Link) -> None:
        super().release(link)
        forking.in_use.pop(link, None)

    def discard(self, link: Link) -> None:
        link.close()
        forking.in_use.pop(link, None)

    def connect(self, *, patient: bool = True) -> Link:
        self._check_not_barred()
        if self.location in forking.inherited:
            raise StorageError(
                f"this process was forked while a transaction on {self.label} was open, so it "
                'cannot use that file safely; start it with multiprocessing\'s "spawn" method'
            )
        with forking.gate:
            try:
                connection = sqlite3.connect(
                    self.location, isolation_level=None, check_same_thread=False, factory=Connection
                )
            except sqlite3.Error as error:
                raise self.explain(error) from error
            link = SqliteLink(self, connection)
            forking.in_use[link] = get_ident()
        try:
            self._prepare(link, patient)
        except BaseException:
            self.discard(link)
            raise
        return link

    def _prepare(self, link: SqliteLink, patient: bool) -> None:
        for setting in SETTINGS:
            link.execute(f"pragma {setting}").fetchall()
        if self.worker:
            link.execute("pragma temp_store = memory")  # each claim keeps a statement journal
        exists = self._has_schema(link)
        link.execute("pragma busy_timeout = 0").fetchall()  # the turnstile does the waiting
        mode = link.write_when_free("pragma journal_mode = wal", as_worker=not patient).fetchall()
        if mode != [("wal",)]:
            raise StorageError(f"{self.label} cannot use a write-ahead log; put it on a local disk")
        if not exists:
            with atomically(link):
                self._ensure_schema(link)
        self._prepared = True
        self._ringer.ring(())  # so that trouble with the directory cannot follow a commit

    def _has_schema(self, link: Link) -> bool:
        if not link.rows("select 1 from sqlite_master where name = 'ferryq_meta'"):
            return False
        self.check_version(link.value("select version from ferryq_meta"))
        return True

    def _ensure_schema(self, link: SqliteLink) -> None:
        if not self._has_schema(link):
            for statement in _definitions().split(";\n"):
                link.execute(statement)

    @contextmanager
    def borrow(self, connection: Any) -> Iterator[Link]:
        """Everything goes through the caller's connection: a second writer would wait on it."""
        if not isinstance(connection, sqlite3.Connection):
            raise ConfigError(
                f"tx must be a sqlite3 connection to {self.label}, "
                f"not a {type(connection).__module__}.{type(connection).__name__}"
            )
        if isinstance(connection, Connection) and not connection.guard.lent:
            raise ended_by_user("this tx belongs to a transaction that has ended")
        link = SqliteLink(self, connection)
        file = link.rows("pragma database_list")[0][2]
        if file != self.location and os.path.realpath(file) != self.location:
            raise ConfigError(
                f"tx is connected to {file or 'a temporary database'}, but the queue is in "
                f"{self.label}; pass a connection to that file"
            )
        ringer, commits_itself = self._ringer, False
        if not connection.in_transaction:
            if not self._prepared:  # the caller holds no write lock yet, though it may be reading
                with suppress(Busy):
                    self.release(self.connect(patient=False))
            autocommit = getattr(connection, "autocommit", None)
            commits_itself = connection.isolation_level is None or autocommit is True
            link.execute(BEGIN)
        try:
            if not self._prepared:
                self._ensure_schema(link)
            yield link
        except BaseException:
            if commits_itself:
                link.rollback()
            raise
        if commits_itself:
            link.execute("commit")
        ringer.ring(link.rings, committed=commits_itself)

    def beside(self, link: Link) -> AbstractContextManager[Link]:
        return nullcontext(link)

    def committed(self, link: SqliteLink, rings: Iterable[Ring]) -> None:
        if rings:
            self._ringer.ring(rings)
        self._checkpointer.after_commit(link.connection, by_worker=self.worker is not None)

    def listen(self) -> Bell:
        def expect_commit() -> None:
            self.expecting_commit = True

        self.release(self.acquire())
        with self._using_directory():
            return PipeBell(self._directory, self._mode, self.turnstile, expect_commit)

    def rest(self) -> float:
        return self.turnstile.rest()

    # A lease is the date on a file, because renewing a row would wait for the write lock.

    def extend_lease(self, worker: int, until: float) -> None:
        lease = self._lease(worker)
        if not lease.exists():
            lease.touch(self._mode)
        os.utime(lease, (until, until))

    def lease_end(self, worker: int, recorded: float) -> float:
        try:
            return max(recorded, self._lease(worker).stat().st_mtime)
        except FileNotFoundError:
            return recorded

    def evict(self, link: Link, worker: int) -> None:
        self._lease(worker).unlink(missing_ok=True)

    def _lease(self, worker: int) -> Path:
        return self._directory / f"lease-{worker}"

    @cached_property
    def turnstile(self) -> Turnstile:
        with self._using_directory():
            return Turnstile(self._directory / "turnstile", self._mode)

    @cached_property
    def _ringer(self) -> Ringer:
        return Ringer(self._directory, self.turnstile)

    @cached_property
    def _mode(self) -> int:
        """Whoever may use the database may use the files beside it."""
        return os.stat(self.location).st_mode & 0o666

    @cached_property
    def _directory(self) -> Path:
        directory = Path(f"{self.location}-ferryq")
        with suppress(FileExistsError):
            directory.mkdir()
            directory.chmod(self._mode | (self._mode & 0o444) >> 2)
        return directory

    @contextmanager
    def _using_directory(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Unavailable(
                f"cannot use {self.location}-ferryq ({error.strerror}); "
                "the database's directory must be writable and have space"
            ) from error


def _definitions() -> str:
    tables = schema().replace(" serial ", " integer ")
    # A claim takes the place of `spare`: a row that keeps its size is not written anew.
    tables = tables.replace("claim bigint,", f"claim bigint, spare bigint default {2**62},")
    # The messages that are out change often, and apart from the rest they fill few pages.
    halves = r"ferryq_keyed\1 and state >= 3;\ncreate index ferryq_out\1 and state < 3"
    return re.sub(r"ferryq_keyed([^;]*)", halves, tables)
