"""Sending in the transaction of an asyncpg connection.

The one send path runs on a thread, and hands each statement back to the caller's event loop.
"""

import asyncio
import re
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import asyncpg

from ferryq.errors import ConfigError, needing_extra
from ferryq.runtime import adapters

with needing_extra("postgres"):
    from ferryq.storage.postgres.foreign import ForeignDriver

T = TypeVar("T")

_locks: WeakKeyDictionary[Any, asyncio.Lock] = WeakKeyDictionary()
"""Sends on one connection take turns, as asyncpg refuses a statement while another runs."""


@lru_cache(maxsize=256)
def _numbered(sql: str) -> tuple[str, list[str]]:
    """Give SQL with `$1` in place of `%(name)s`, and its parameters' names."""
    names = [*dict.fromkeys(re.findall(r"%\((\w+)\)s", sql))]
    return sql % {name: f"${number}" for number, name in enumerate(names, 1)}, names


class AsyncpgDriver(ForeignDriver):
    """An asyncpg connection, as a thread other than its event loop's can use it."""

    connection: Any
    errors = (asyncpg.PostgresError, asyncpg.InterfaceError, OSError)

    def __init__(self, connection: Any) -> None:
        self.connection, self._loop = connection, asyncio.get_running_loop()
        self._running: asyncio.Task[Any] | None = None
        self._interrupted = False

    @property
    def closed(self) -> bool:
        return bool(self.connection.is_closed())

    @property
    def in_transaction(self) -> bool:
        return bool(self.connection.is_in_transaction())

    def fetch(self, sql: str, params: Mapping[str, Any]) -> list[Any]:
        query, names = _numbered(sql)
        records = self._wait(self.connection.fetch(query, *[params[name] for name in names]))
        return list(map(tuple, records))

    def execute_many(self, sql: str, params: Sequence[Mapping[str, Any]]) -> None:
        query, names = _numbered(sql)
        self._wait(self.connection.executemany(query, [[it[n] for n in names] for it in params]))

    def sqlstate(self, error: Any) -> str | None:
        return getattr(error, "sqlstate", None)

    def interrupt(self) -> None:
        """Stop the statement that is running, from any thread."""
        self._loop.call_soon_threadsafe(self._cancel)

    def _cancel(self) -> None:
        if self._running and not self._interrupted:  # The rollback that follows must run.
            self._interrupted = self._running.cancel()

    def _wait(self, statement: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(self._run(statement), self._loop).result()

    async def _run(self, statement: Coroutine[Any, Any, T]) -> T:
        self._running = asyncio.current_task()
        try:
            return await statement
        except asyncio.CancelledError:
            # The server may have finished it all the same, and half a send must not commit.
            await self.connection.execute("do $$ begin raise query_canceled; end $$")
            raise


async def join(tx: Any, write: Callable[[Any], T]) -> T:
    """Call `write` on a thread, with a blocking connection in the transaction of `tx`."""
    # A pool wraps a connection anew for each use, and has no public way to the one inside.
    connection = getattr(tx, "_con", tx)
    if not isinstance(connection, asyncpg.Connection):
        raise ConfigError(
            "tx must be an asyncpg connection that is in use; "
            "send inside `async with pool.acquire() as tx, tx.transaction():`"
        )
    driver = AsyncpgDriver(connection)
    async with _locks.setdefault(connection, asyncio.Lock()):
        return await adapters.seen_through(write, driver, driver.interrupt)
