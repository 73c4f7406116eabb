"""The connection that handlers get: an ordinary one that cannot leave its transaction."""

from sys import getrefcount
from typing import Any, NoReturn

import psycopg
from psycopg.pq import ExecStatus, TransactionStatus

from ferryq.storage.link import ended_by_user
from ferryq.storage.postgres.direct import Direct
from ferryq.storage.postgres.repeats import Cursor, Repeats

IDLE, HEALTHY = TransactionStatus.IDLE.value, TransactionStatus.INTRANS.value
WROTE = ExecStatus.COMMAND_OK.value
WORTH_A_CHECK, CHECKED = 4, float("inf")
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
        self.spare_cursors: dict[str, Cursor] = {}
        self._repeats = Repeats(Direct(self.pgconn))
        self._streak = 0.0
        """Statements in a row that had parameters, and so cannot have deallocated any."""

    def refuse(self, what: str) -> NoReturn:
        self.tampered = True
        raise ended_by_user(what)

    def wait(self, *args: Any, **options: Any) -> Any:
        # Every statement passes here. After a ROLLBACK in SQL it would otherwise autocommit.
        if self.lent and self.pgconn.transaction_status == IDLE:
            self.refuse("the transaction has ended")
        self._streak = 0
        return _wait(self, *args, **options)

    def cursor(self, *args: Any, **options: Any) -> Any:
        # Ferryq makes its own cursors directly, so this is a `tx` that somebody has kept.
        if not self.lent:
            self.refuse("the transaction has ended")
        return super().cursor(*args, **options)

    def execute(self, query: Any, params: Any = None, **options: Any) -> psycopg.Cursor[Any]:
        """Repeats a write on its earlier cursor if nobody kept that, as a new one is costly."""
        usual = type(query) is str and not options and self.cursor_factory is psycopg.Cursor
        if not (usual and self.lent):
            return super().execute(query, params, **options)
        cursor, streak = self.spare_cursors.pop(query, None), self._streak
        if cursor is None or getrefcount(cursor) > UNSHARED or cursor.closed:
            cursor = Cursor(self)
        elif streak >= WORTH_A_CHECK and self._repeat(cursor, query, params):
            self.spare_cursors[query] = cursor
            return cursor
        cursor.execute(query, params)
        self._streak = streak + 1 if params else 0
        result = cursor.pgresult
        if result and result.status == WROTE and len(self.spare_cursors) < MOST_SPARE_CURSORS:
            self.spare_cursors[query] = cursor
        return cursor

    def _repeat(self, cursor: Cursor, query: str, params: Any) -> bool:
        with self.lock:
            if self.pgconn.transaction_status != HEALTHY:
                return False
            if self._streak != CHECKED:
                if self.prepare_threshold is None or self.pgconn.pipeline_status:
                    return False
                self._repeats.forget_deallocated()
                self._streak = CHECKED
            return self._repeats.run(cursor, query, params)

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
