"""The connection that handlers get: an ordinary one that cannot leave its transaction."""

from typing import Any, NoReturn

import psycopg
from psycopg.pq import TransactionStatus

from ferryq.storage.link import ended_by_user

IDLE = TransactionStatus.IDLE.value
_wait = psycopg.Connection.wait


class Connection(psycopg.Connection[Any]):
    lent = False
    tampered = False

    def refuse(self, what: str) -> NoReturn:
        self.tampered = True
        raise ended_by_user(what)

    def wait(self, *args: Any, **options: Any) -> Any:
        # Every statement passes here. After a ROLLBACK in SQL it would otherwise autocommit.
        if self.lent and self.pgconn.transaction_status == IDLE:
            self.refuse("the transaction has ended")
        return _wait(self, *args, **options)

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
