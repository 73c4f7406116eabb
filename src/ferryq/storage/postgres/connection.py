"""The connection that handlers get: an ordinary one that cannot leave its transaction."""

from collections.abc import Sequence
from sys import getrefcount
from typing import Any, NoReturn

import psycopg
from psycopg.adapt import AdaptersMap
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg.rows import tuple_row

from ferryq.storage.link import ended_by_user
from ferryq.storage.postgres.direct import Direct
from ferryq.storage.postgres.repeats import Cursor, Repeats

IDLE, HEALTHY = TransactionStatus.IDLE.value, TransactionStatus.INTRANS.value
WROTE = ExecStatus.COMMAND_OK.value
# Checking which statements are still prepared takes a round trip, which a short streak wastes.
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
        self.direct = Direct(self)
        self._repeats = Repeats(self.direct)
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

    @property
    def adapters(self) -> AdaptersMap:
        self.spare_cursors = {}  # their copies may be about to go out of date
        return super().adapters

    def execute(self, query: Any, params: Any = None, **options: Any) -> psycopg.Cursor[Any]:
        """Repeats a write on its earlier cursor if nobody kept that, as a new one is costly."""
        usual = type(query) is str and not options and self.cursor_factory is psycopg.Cursor
        if not (usual and self.lent):
            return super().execute(query, params, **options)
        spares, streak = self.spare_cursors, self._streak
        cursor = spares.pop(query, None)
        if cursor is None or getrefcount(cursor) > UNSHARED or not cursor.is_like_new():
            cursor = Cursor(self)
        elif streak >= WORTH_A_CHECK and self._repeat(cursor, query, params):
            spares[query], self.spare_cursors = cursor, spares
            return cursor
        cursor.execute(query, params)
        is_bound = params and (isinstance(params, Sequence) or "%(" in query)
        self._streak, self.spare_cursors = streak + 1 if is_bound else 0, spares
        result = cursor.pgresult
        if result and result.status == WROTE and len(spares) < MOST_SPARE_CURSORS:
            spares[query] = cursor
        return cursor

    def _repeat(self, cursor: Cursor, query: str, params: Any) -> bool:
        if self.pgconn.transaction_status != HEALTHY:
            return False
        if self._streak != CHECKED:
            if self.prepare_threshold is None or self.pgconn.pipeline_status:
                return False
            self._repeats.forget_deallocated(psycopg.Cursor(self, row_factory=tuple_row))
            self._streak = CHECKED
        with self.lock:
            return self._streak == CHECKED and self._repeats.run(cursor, query, params)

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
