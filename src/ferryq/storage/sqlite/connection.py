"""The connection that handlers get: an ordinary one that cannot leave its transaction.

An authorizer refuses BEGIN, COMMIT and ROLLBACK however they are issued. SQLite can still roll back
by itself (`INSERT OR ROLLBACK`), so each statement also checks that the transaction is open.

A timeout rolls back from another thread. Two threads in one connection can deadlock the process,
as sqlite3 waits for SQLite's mutex with the GIL held while a callback does the reverse. So every
call into SQLite holds the guard's `turn`.
"""

import re
import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, NoReturn, Self

from ferryq.storage.link import ended_by_user

REFUSAL = re.compile(r"not authorized|access to .* is prohibited")

_execute = sqlite3.Cursor.execute
_executemany = sqlite3.Cursor.executemany
_cursor = sqlite3.Connection.cursor


class Guard:
    """Kept apart from the connection, which would otherwise be in a cycle with its callbacks."""

    def __init__(self) -> None:
        self.lent = self.tampered = self.abandoned = False
        self.turn = threading.RLock()

    def authorize(self, action: int, *_: str | None) -> int:
        if action == sqlite3.SQLITE_TRANSACTION and self.lent:
            self.tampered = True
            return sqlite3.SQLITE_DENY
        return sqlite3.SQLITE_OK

    def should_interrupt(self) -> bool:
        return self.abandoned and self.lent

    def out_of_turn(self, rows: Iterable[Any]) -> Iterator[Any]:
        """For a statement that draws on a handler's iterator, which may never answer."""
        rows = iter(rows)
        while True:
            try:
                self.turn.release()
                row = next(rows)
            except StopIteration:
                return
            finally:
                self.turn.acquire()
            yield row


def _in_turn(fetch: Callable[..., Any]) -> Callable[..., Any]:
    def fetch_in_turn(cursor: "Cursor", *args: Any, **options: Any) -> Any:
        with cursor.connection.guard.turn:
            return fetch(cursor, *args, **options)

    return fetch_in_turn


class Cursor(sqlite3.Cursor):
    connection: "Connection"

    __next__ = _in_turn(sqlite3.Cursor.__next__)
    fetchone = _in_turn(sqlite3.Cursor.fetchone)
    fetchmany = _in_turn(sqlite3.Cursor.fetchmany)
    fetchall = _in_turn(sqlite3.Cursor.fetchall)

    def execute(self, sql: str, parameters: Any = (), /) -> Self:
        connection = self.connection
        with connection.guard.turn:
            if not connection.in_transaction:
                connection.refuse("the transaction has ended")
            _execute(self, sql, parameters)
        if self.description:
            connection.note_reader(self)
        return self

    def executemany(self, sql: str, parameters: Any, /) -> Self:
        connection = self.connection
        if type(parameters) is not list:
            parameters = connection.guard.out_of_turn(parameters)
        with connection.guard.turn:
            if not connection.in_transaction:
                connection.refuse("the transaction has ended")
            _executemany(self, sql, parameters)
        return self

    def executescript(self, script: str, /) -> NoReturn:
        self.connection.executescript(script)


@lru_cache(maxsize=64)
def _guarded(factory: Any) -> Any:
    """A user's own class of cursor, with the checks of ours."""
    if not isinstance(factory, type) or issubclass(factory, Cursor):
        return factory
    return Cursor if factory is sqlite3.Cursor else type(factory.__name__, (factory, Cursor), {})


class Connection(sqlite3.Connection):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.guard = Guard()
        self.readers: set[weakref.ref[Cursor]] = set()
        """Cursors that may still hold a snapshot open."""
        self._armed = False

    def arm(self) -> None:
        """Put off until the first loan, as a callback can swallow a Ctrl-C."""
        if not self._armed:
            super().set_authorizer(self.guard.authorize)
            # Unlike interrupt(), this leaves the connection able to roll back.
            self.set_progress_handler(self.guard.should_interrupt, 200_000)
            self._armed = True

    def swallowed_ctrl_c(self, error: sqlite3.Error) -> bool:
        """sqlite3 takes whatever a signal handler raises in the authorizer for a refusal."""
        on_main_thread = threading.current_thread() is threading.main_thread()
        return on_main_thread and not self.guard.tampered and bool(REFUSAL.match(str(error)))

    def note_reader(self, cursor: Cursor) -> None:
        # A WeakSet's callback is written in Python, and would swallow a Ctrl-C.
        self.readers.add(weakref.ref(cursor, self.readers.discard))

    def shut(self) -> None:
        """Really close it, which any open cursor would put off."""
        with self.guard.turn:
            for cursor in filter(None, [reader() for reader in self.readers.copy()]):
                cursor.close()
            self.readers.clear()
            super().close()

    def refuse(self, what: str) -> NoReturn:
        self.guard.tampered = True
        raise ended_by_user(what)

    def cursor(self, factory: Any = Cursor) -> Any:
        return _cursor(self, factory if factory is Cursor else _guarded(factory))

    def execute(self, sql: str, parameters: Any = (), /) -> Cursor:
        # As Cursor.execute, without its second call: handlers come here for every message.
        with self.guard.turn:
            if not self.in_transaction:
                self.refuse("the transaction has ended")
            cursor: Cursor = _execute(_cursor(self, Cursor), sql, parameters)
        if cursor.description:
            self.note_reader(cursor)
        return cursor

    def executemany(self, sql: str, parameters: Any, /) -> Cursor:
        return _cursor(self, Cursor).executemany(sql, parameters)

    def executescript(self, script: str, /) -> NoReturn:
        self.refuse("executescript() would commit, so call execute() for each statement")

    def commit(self) -> NoReturn:
        self.refuse("commit() is not allowed")

    def rollback(self) -> NoReturn:
        self.refuse("rollback() is not allowed")

    def close(self) -> NoReturn:
        self.refuse("close() is not allowed")

    def set_authorizer(self, authorizer_callback: object) -> NoReturn:
        self.refuse("set_authorizer() is not allowed")

    def __enter__(self) -> NoReturn:
        self.refuse("`with tx:` would commit")
