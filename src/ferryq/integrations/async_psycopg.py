"""Sending in the transaction of a psycopg AsyncConnection.

Both of psycopg's connection classes are shells around one libpq connection. A blocking shell
around the caller's lets the one send path run on a thread, while the asynchronous one is locked.
"""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar
from weakref import WeakKeyDictionary

import psycopg
from psycopg.pq import TransactionStatus

from ferryq import hooks
from ferryq.errors import ConfigError

T = TypeVar("T")


class BlockingShell(psycopg.Connection[Any]):
    def __init__(self, owner: psycopg.AsyncConnection[Any]) -> None:
        pgconn = owner.pgconn
        handlers = pgconn.notice_handler, pgconn.notify_handler
        super().__init__(pgconn)
        pgconn.notice_handler, pgconn.notify_handler = handlers
        self.prepare_threshold = None  # its statements' names would collide with the owner's

    def __del__(self, *_: Any) -> None:
        """The owner closes the connection."""


_shells: WeakKeyDictionary[psycopg.AsyncConnection[Any], BlockingShell] = WeakKeyDictionary()


def unwrap(tx: Any) -> NoReturn:
    raise hooks.needs_await(tx)


async def join(tx: psycopg.AsyncConnection[Any], write: Callable[[Any], T]) -> T:
    if tx.closed or tx.pgconn.pipeline_status:
        raise ConfigError("tx is closed or in pipeline mode; send on an open, ordinary connection")
    if not tx.autocommit and _idle(tx):
        await tx.execute("select", prepare=False)  # begins, with the caller's isolation level
    async with tx.lock:
        shell = _shells.get(tx) or _shells.setdefault(tx, BlockingShell(tx))
        if _idle(tx):
            shell.autocommit = tx.autocommit
        return await hooks.seen_through(write, shell)


def _idle(tx: psycopg.AsyncConnection[Any]) -> bool:
    return tx.pgconn.transaction_status == TransactionStatus.IDLE
