"""One connection to a SQLite file."""

import re
import sqlite3
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import chain
from threading import get_ident
from time import monotonic, time
from typing import TYPE_CHECKING, Any

import msgspec

from ferryq.errors import StorageError, TransactionError, Unavailable
from ferryq.policy.lanes import Head
from ferryq.storage.database import atomically
from ferryq.storage.link import WORKERS, Busy, Claim, Kinds, Link, Terms, Trouble
from ferryq.storage.rings import Ring
from ferryq.storage.rows import Row
from ferryq.storage.sqlite import claims, forking
from ferryq.storage.sqlite.connection import Connection, Guard

if TYPE_CHECKING:
    from ferryq.storage.sqlite.database import SqliteDatabase

SENDERS_PATIENCE = 90.0  # longer than a batch may take by default
WORKERS_PATIENCE = 0.25
OUTAGES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_NOMEM)

# Statements are authorized when first prepared and then cached by their text, so these must
# differ from anything that a handler might write.
BEGIN, COMMIT, ROLLBACK = (
    f"{verb} -- ferryq" for verb in ("begin immediate", "commit", "rollback")
)


def error_code(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF if isinstance(error, sqlite3.Error) else 0


@lru_cache(maxsize=256)
def _translated(sql: str) -> str:
    sql = re.sub(r"\bin (:\w+)", r"in (select value from json_each(\1))", sql)
    # A failure rolls back the whole change, so a statement needs no journal of its own.
    sql = sql.replace("update ferryq_messages", "update or fail ferryq_messages")
    sql = re.sub(r"\beach\((:\w+)\)", r"(select value from json_each(\1))", sql)
    sql = re.sub(r"\bopaque\((\d+)\)", r"\1", sql)
    return re.sub(r"\s+for update( skip locked)?", "", sql).replace("string_agg", "group_concat")


@lru_cache(maxsize=256)
def _insert(columns: tuple[str, ...], condition: str = "") -> str:
    marks = ", ".join("?" * len(columns))
    return f"insert into ferryq_messages ({', '.join(columns)}) select {marks} {condition}"


@lru_cache(maxsize=64)
def _insert_rows(shared: tuple[str, ...], own: tuple[str, ...], count: int) -> str:
    """Bound to the shared values, and then to each other column in turn."""
    first = len(shared) + 1
    rows = (
        [*range(1, first), *range(first + row, first + count * len(own), count)]
        for row in range(count)
    )
    values = ", ".join(f"({', '.join(f'?{place}' for place in row)})" for row in rows)
    return f"insert into ferryq_messages ({', '.join(shared + own)}) values {values}"


class SqliteLink(Link):
    database: "SqliteDatabase"

    def __init__(self, database: "SqliteDatabase", connection: sqlite3.Connection) -> None:
        super().__init__(database, connection)
        self._guard = connection.guard if isinstance(connection, Connection) else Guard()
        self._synchronous = True
        self._held_since: float | None = None

    def execute(self, sql: str, params: Any = (), *, many: bool = False) -> sqlite3.Cursor:
        # A plain cursor, whatever row factory the connection's user has chosen.
        cursor = sqlite3.Cursor(self.connection)
        try:
            with self._guard.turn:
                if self._guard.lent:
                    self.verify()
                return cursor.executemany(sql, params) if many else cursor.execute(sql, params)
        except sqlite3.Error as error:
            raise self._explain(error) from error

    def _explain(self, error: sqlite3.Error) -> BaseException:
        return KeyboardInterrupt() if self._interrupted(error) else self.database.explain(error)

    def _interrupted(self, error: sqlite3.Error) -> bool:
        return isinstance(self.connection, Connection) and self.connection.swallowed_ctrl_c(error)

    @contextmanager
    def naming_outages(self) -> Iterator[None]:
        try:
            with super().naming_outages():
                yield
        except sqlite3.Error as error:
            if self._interrupted(error):
                raise KeyboardInterrupt from None
            raise

    def rows(self, sql: str, /, **params: Any) -> list[Any]:
        users, self.connection.text_factory = self.connection.text_factory, str
        try:
            with self._guard.turn:
                return self._portable(sql, params).fetchall()
        finally:
            self.connection.text_factory = users

    def run(self, sql: str, /, **params: Any) -> int:
        return self._portable(sql, params).rowcount

    def run_many(self, sql: str, params: Sequence[Mapping[str, Any]]) -> None:
        self.execute(_translated(sql), params, many=True)

    def _portable(self, sql: str, params: dict[str, Any]) -> sqlite3.Cursor:
        for name, value in params.items():
            if isinstance(value, list):
                params[name] = msgspec.json.encode(value).decode()
        return self.execute(_translated(sql), params)

    def lock(self, name: str) -> None:
        """The one writer has the sole right to everything."""

    @property
    def in_transaction(self) -> bool:
        return bool(self.connection.in_transaction) or self._guard.lent

    def begin(self, terms: Terms) -> None:
        if terms.durable != self._synchronous:
            self.execute(f"pragma synchronous = {'full' if terms.durable else 'normal'}")
            self._synchronous = terms.durable
        if terms.lent:
            self.connection.arm()
        if terms.by_worker:
            self.database.turnstile.let_others_in()
        self.write_when_free(BEGIN, as_worker=terms.by_worker)
        if terms.by_worker:
            self._held_since = time()
            self.database.turnstile.worker_entered(self._held_since)
        self._guard.lent, self._guard.tampered = terms.lent, False

    def write_when_free(
        self, sql: str, params: Any = (), *, as_worker: bool = False
    ) -> sqlite3.Cursor:
        """Run a statement that takes the write lock, queueing at the turnstile for it."""
        started = None
        while True:
            try:
                cursor = sqlite3.Cursor(self.connection).execute(sql, params)
            except sqlite3.Error as error:
                if not started and error_code(error) == sqlite3.SQLITE_BUSY:
                    self._check_not_waiting_for_own_loop()
                started = started or monotonic()
                waited = monotonic() - started
                if error_code(error) != sqlite3.SQLITE_BUSY or waited > SENDERS_PATIENCE:
                    raise self._explain(error) from error
                if as_worker and waited > WORKERS_PATIENCE:
                    raise Busy("another connection is writing") from None
                self.database.turnstile.wait(waited, as_worker=as_worker)
                if as_worker and self.database.turnstile.rest():
                    raise Busy("the workers are resting") from None
            else:
                if started:
                    self.database.turnstile.admitted(as_worker=as_worker)
                return cursor

    def _check_not_waiting_for_own_loop(self) -> None:
        location, thread = self.database.location, get_ident()
        others = (link for link, user in forking.in_use.copy().items() if user == thread)
        if any(it.database.location == location and it.in_transaction for it in others):
            import asyncio

            with suppress(RuntimeError):  # with no loop, another thread may end the transaction
                asyncio.get_running_loop()
                raise TransactionError(
                    "another task on this event loop holds SQLite's write lock, and waiting would "
                    "keep it from finishing; do not await inside app.transaction(), or use asend"
                )

    def intact(self) -> bool:
        return self.connection.in_transaction and not self._guard.tampered

    def commit(self) -> None:
        if self._guard.lent:
            self.verify()
            self._guard.lent = False
        try:
            self.execute(COMMIT)
        except StorageError as error:
            if isinstance(error.__cause__, sqlite3.IntegrityError):
                raise error.__cause__ from None  # a deferred constraint of the user's
            raise
        rings, self.rings = self.rings, set()
        self._ended()
        self.database.committed(self, rings)

    def rollback(self) -> None:
        if self._guard.abandoned:
            return
        self._guard.lent = False
        self.rings = set()
        if self.connection.in_transaction:
            with suppress(StorageError):
                self.execute(ROLLBACK)
        self._ended()

    def _ended(self) -> None:
        if self._held_since is not None:
            self.database.turnstile.worker_left(self._held_since)
            self._held_since = None

    def abandon(self) -> None:
        guard = self._guard
        self.abandoned = guard.abandoned = guard.tampered = True
        cursor = sqlite3.Cursor(self.connection)
        with guard.turn, suppress(sqlite3.Error):
            # First, so that no statement which gets past the guard can autocommit.
            cursor.execute("pragma query_only = on")
            sqlite3.Connection.set_authorizer(self.connection, None)
            cursor.execute(ROLLBACK)
        self._ended()

    def trouble(self, error: BaseException) -> Trouble | None:
        return Trouble.OUTAGE if error_code(error) in OUTAGES else None

    def writer_waiting(self) -> bool:
        return self._held_since is not None and self.database.turnstile.wanted(self._held_since)

    def reusable(self) -> bool:
        self.connection.row_factory, self.connection.text_factory = None, str
        return not self.connection.readers

    def close(self) -> None:
        if self.connection.readers:
            forking.lingering.add(weakref.ref(self.connection, forking.lingering.discard))
        else:
            self.connection.shut()

    def insert_one(self, values: dict[str, Any], revision: int | None, ring: Ring) -> int | None:
        values["body"] = bytearray(values["body"])  # which binds sooner than bytes
        params = [*values.values()]
        if revision is None:
            sql = _insert(tuple(values))
        else:
            sql = _insert(tuple(values), "from ferryq_meta where revision = ?")
            params.append(revision)
        if self.in_transaction:
            cursor = self.execute(sql, params)
            self.rings.add(ring)
        else:
            if not self._synchronous:
                self.execute("pragma synchronous = full")
                self._synchronous = True
            cursor = self.write_when_free(sql, params)
            self.database.committed(self, (ring,))
        return cursor.lastrowid if cursor.rowcount else None

    def insert_many(self, shared: dict[str, Any], columns: dict[str, Sequence[Any]]) -> None:
        columns = columns | {"body": list(map(bytearray, columns["body"]))}  # which binds sooner
        # A statement costs more to start than to store a row. Few sizes keep the cache small.
        start, total = 0, len(columns["body"])
        for count in (64, 8, 1):
            sql = _insert_rows(tuple(shared), tuple(columns), count)
            starts = range(start, total - count + 1, count)
            start += len(starts) * count
            params = (
                [*chain(shared.values(), *(each[at : at + count] for each in columns.values()))]
                for at in starts
            )
            if starts:
                self.execute(sql, params, many=True)

    def survey(self, queue: str, kinds: Kinds, depth: int) -> list[Head]:
        return claims.survey(self, queue, kinds, depth)

    def claim(self, claim: Claim) -> list[Row] | None:
        # Only a power cut can undo an unsynced commit, and that ends the claim's holder too.
        with atomically(self, Terms(by_worker=True, durable=False)):
            return claims.claim(self, claim)

    def acknowledge(self, seqs: list[int], claims: Collection[int]) -> int:
        # The plus keeps the planner on the primary key.
        sql = "delete from ferryq_messages where seq in :seqs and +claim in :claims"
        return self.run(sql, seqs=seqs, claims=list(claims))

    def renew(self, worker: int, until: float, query: str = "", /, **params: Any) -> list[Any]:
        try:
            self.database.extend_lease(worker, until)
        except OSError as error:
            raise Unavailable(f"cannot renew the lease: {error}") from error
        return self.rows(query, **params) if query else []

    def catch_up(self) -> None:
        if self.database.expecting_commit:
            self.database.expecting_commit = False
            try:
                self.begin(WORKERS)
            except Busy:
                self.database.expecting_commit = True
                raise
            self.rollback()
