"""The connection that handlers get: an ordinary one that cannot leave its transaction."""

from sys import getrefcount
from typing import Any, NoReturn

import psycopg
from psycopg.pq import TransactionStatus

from ferryq.storage.link import ended_by_user

IDLE = TransactionStatus.IDLE.value
MOST_SPARE_CURSORS = 32
_wait = psycopg.Connection.wait


def _references_to_a_local() -> int:
    local = object()
    return getrefcount(local)


UNSHARED = _references_to_a_local()


class Connection(psycopg.Connection[Any]):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.lent = self.tampered = False
        self.spare_cursors: dict[str, psycopg.Cursor[Any]] = {}

    def refuse(self, what: str) -> NoReturn:
        self.tampered = True
        raise ended_by_user(what)

    def wait(self, *args: Any, **options: Any) -> Any:
        # Every statement passes here. After a ROLLBACK in SQL it would otherwise autocommit.
        if self.lent and self.pgconn.transaction_status == IDLE:
            self.refuse("the transaction has ended")
        return _wait(self, *args, **options)

    def cursor(self, *args: Any, **options: Any) -> Any:
        # Ferryq makes its own cursors directly, so this is a `tx` that somebody has kept.
        if not self.lent:
            self.refuse("the transaction has ended")
        return super().cursor(*args, **options)

    def execute(self, query: Any, params: Any = None, **options: Any) -> psycopg.Cursor[Any]:
        """Repeats a write on its earlier cursor if nobody kept that, as a new one is costly."""
        if type(query) is not str or options:
            return super().execute(query, params, **options)
        cursor = self.spare_cursors.pop(query, None)
        if cursor is None or getrefcount(cursor) > UNSHARED or cursor.closed:
            cursor = self.cursor()
        cursor.execute(query, params)
        result = cursor.pgresult
        if result and not result.nfields and len(self.spare_cursors) < MOST_SPARE_CURSORS:
            self.spare_cursors[query] = cursor
        return cursor

    def commit(self) -> NoReturn:
        self.refuse("commit() is not allowed")

    def rollback(self) -> NoReturn:
        self.refuse("rollback() is not allowed")

    def close(self) -> NoReturn:
        self.refuse("close() is not allowed")

    def __enter__(self) -> NoReturn:
        self.refuse("`with tx:` would commit")

    def __del__(self, *_: Any) -> None:
        """Pooled connections simply end with their process."""
