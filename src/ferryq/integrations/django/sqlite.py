"""A batch's SQLite connection, with the cursors and functions that Django gives its own."""

from typing import Any
from weakref import WeakSet

from django.db.backends.sqlite3._functions import register  # type: ignore[import-untyped]
from django.db.backends.sqlite3.base import SQLiteCursorWrapper

from ferryq.storage.sqlite.connection import Connection, Cursor

_with_functions: WeakSet[Connection] = WeakSet()


class GuardedCursor(SQLiteCursorWrapper, Cursor):  # type: ignore[misc]
    """Translates Django's placeholders, and cannot run outside the transaction."""


class SqliteView:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        if connection not in _with_functions:
            register(connection)
            _with_functions.add(connection)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connection, name)

    def cursor(self, factory: object = None) -> Any:
        return self._connection.cursor(GuardedCursor)
