"""Sending in the transaction of a psycopg AsyncConnection.

Both of psycopg's connection classes wrap a libpq connection. A blocking wrapper around the caller's
lets the one send path run on a thread, while the asynchronous wrapper is locked. psycopg documents
neither that constructor nor that lock.
"""

from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import psycopg
from psycopg.pq import TransactionStatus

from ferryq.errors import ConfigError
from ferryq.runtime import adapters

T = TypeVar("T")


class BlockingTwin(psycopg.Connection[Any]):
    """A blocking connection that shares an asynchronous one's session and transaction."""

    def __init__(self, owner: psycopg.AsyncConnection[Any]) -> None:
        pgconn = owner.pgconn
        handlers = pgconn.notice_handler, pgconn.notify_handler
        super().__init__(pgconn)
        pgconn.notice_handler, pgconn.notify_handler = handlers
        self.prepare_threshold = None  # Its statements' names would collide with the owner's.

    def __del__(self, *_: Any) -> None:
        """The owner closes the connection."""


_twins: WeakKeyDictionary[psycopg.AsyncConnection[Any], BlockingTwin] = WeakKeyDictionary()


async def join(tx: psycopg.AsyncConnection[Any], write: Callable[[Any], T]) -> T:
    """Call `write` on a thread, with a blocking connection in the transaction of `tx`."""
    if tx.closed or tx.pgconn.pipeline_status:
        raise ConfigError("tx is closed or in pipeline mode; send on an open, ordinary connection")
    if not tx.autocommit and _idle(tx):
        await tx.execute("select", prepare=False)  # This begins with the caller's options.
    async with tx.lock:
        twin = _twins.get(tx) or _twins.setdefault(tx, BlockingTwin(tx))
        if _idle(tx):
            twin.autocommit = tx.autocommit
        return await adapters.seen_through(write, twin, twin.cancel_safe)


def _idle(tx: psycopg.AsyncConnection[Any]) -> bool:
    return tx.pgconn.transaction_status == TransactionStatus.IDLE
