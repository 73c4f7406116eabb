"""The `tx` of an `async def` handler: a psycopg AsyncConnection over the call's blocking `tx`.

psycopg's asynchronous classes mirror its blocking ones name for name. So each public member of one
is made to call its blocking twin, whose waits for the server suspend the handler.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Self, TypeVar

import psycopg

from ferryq.errors import needing_extra
from ferryq.storage.postgres.tx import Tx

with needing_extra("postgres"):
    from ferryq.runtime.async_tx.suspension import AsyncFace, can_suspend, off_loop, suspendable

F = TypeVar("F", bound=type)

END = object()
CANCEL_TIMEOUT = 5.0


class Face(AsyncFace):
    """The asynchronous twin of a blocking object of one `tx`. Attributes are that object's."""

    tx: "AsyncTx"

    def __init__(self, blocking: Any, tx: "AsyncTx") -> None:
        attributes = self.__dict__
        attributes["blocking"], attributes["tx"] = blocking, tx

    def __getattr__(self, name: str) -> Any:
        return getattr(self.blocking, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.blocking, name, value)

    def _face_of(self, value: Any) -> Any:
        if value is self.blocking:
            return self
        if isinstance(value, Tx):
            return self.tx
        for blocking, face in FACES:
            if isinstance(value, blocking):
                return face(value, self.tx)
        return value

    async def _call(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if can_suspend():
            return function(*args, **options)
        return await suspendable(self._call_and_wait, partial(function, *args, **options))

    def _call_and_wait(self, function: Callable[[], Any]) -> Any:
        """Leave no answer outstanding, as a task that the handler started cannot wait for one."""
        result, tx = function(), self.tx.blocking
        if tx.guard.pipeline.pending and tx.ferryq_transaction.open:
            tx.sync()
        return result


class Block(Face):
    """A blocking context manager, for `async with`."""

    async def __aenter__(self) -> Any:
        entered = self.__dict__["entered"] = self._face_of(
            await self._call(self.blocking.__enter__)
        )
        return entered

    async def __aexit__(self, kind: Any, error: Any, traceback: Any) -> Any:
        if isinstance(error, psycopg.Rollback) and isinstance(error.transaction, Face):
            error.transaction = error.transaction.blocking
        return await self.entered._call(self.blocking.__exit__, kind, error, traceback)


class Items(Face):
    """A blocking iterator, for `async for`."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if (item := await self._call(next, self.blocking, END)) is END:
            raise StopAsyncIteration
        return self.tx._face_of(item) if isinstance(item, psycopg.Cursor) else item

    async def aclose(self) -> None:
        await self._call(self.blocking.close)


class Stream(Items):
    """The rows of `cursor.stream()`, which holds the lock from its first row to its last."""

    async def _call(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if inspect.getgeneratorstate(self.blocking) == inspect.GEN_SUSPENDED:
            self.tx.lock.take_over()
        return await super()._call(function, *args, **options)


def _forwarding(cls: F) -> F:
    """Give a class each public member of its psycopg base that it does not define itself."""
    for name, member in inspect.getmembers(cls.__bases__[-1]):
        is_method = inspect.isfunction(member)
        if name.startswith("_") or name in vars(cls):
            continue
        if is_method or inspect.isdatadescriptor(member):
            setattr(cls, name, _method(name, member) if is_method else _attribute(name))
    return cls


def _attribute(name: str) -> property:
    return property(lambda self: self._face_of(getattr(self.blocking, name)))


def _method(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    async def awaited(self: Face, *args: Any, **options: Any) -> Any:
        return self._face_of(await self._call(getattr(self.blocking, name), *args, **options))

    def plain(self: Face, *args: Any, **options: Any) -> Any:
        result = getattr(self.blocking, name)(*args, **options)
        if inspect.isasyncgenfunction(original):
            return (Stream if name == "stream" else Items)(result, self.tx)
        return Block(result, self.tx) if isinstance(result, AbstractContextManager) else result

    return awaited if inspect.iscoroutinefunction(original) else plain


@_forwarding
class AsyncCursor(Face, psycopg.AsyncCursor[Any]):
    """A cursor of an asynchronous `tx`."""

    async def __anext__(self) -> Any:
        return await Items(self._rows(), self.tx).__anext__()

    def __aiter__(self) -> Any:
        return Items(self._rows(), self.tx)

    def _rows(self) -> Iterator[Any]:
        yield from self.blocking


@_forwarding
class AsyncServerCursor(AsyncCursor, psycopg.AsyncServerCursor[Any]):
    """A named cursor of an asynchronous `tx`."""

    def __del__(self, *_: Any) -> None:
        """The blocking cursor gives any warning."""


@_forwarding
class AsyncCopy(Face, psycopg.AsyncCopy):
    """A COPY on an asynchronous `tx`, which holds the lock from its start to its end."""

    async def _call(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if self._is_running:
            self.tx.lock.take_over()
        return await super()._call(function, *args, **options)

    @property
    def _is_running(self) -> bool:
        tx = self.tx.blocking
        is_active = tx.pgconn.transaction_status == psycopg.pq.TransactionStatus.ACTIVE
        return bool(is_active and tx.ferryq_transaction.open)


@_forwarding
class AsyncTransaction(Face, psycopg.AsyncTransaction):
    """A savepoint in an asynchronous `tx`."""


@_forwarding
class AsyncTx(Face, psycopg.AsyncConnection[Any]):
    """An asynchronous connection in a transaction that Ferryq commits or rolls back."""

    cursor_factory: Any = psycopg.AsyncCursor
    server_cursor_factory: Any = psycopg.AsyncServerCursor
    lock: Any

    def __init__(self, tx: Tx) -> None:
        self.__dict__["blocking"] = tx
        tx.lock = tx.ferryq_transaction.connection.sending  # type: ignore[assignment]
        tx.guard.run_wait = _wait_off_loop

    @property
    def tx(self) -> "AsyncTx":  # type: ignore[override]
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name.endswith("cursor_factory"):
            self.__dict__[name] = value
        else:
            setattr(self.blocking, name, value)

    async def execute(self, query: Any, params: Any = None, **options: Any) -> Any:
        if self.cursor_factory is not psycopg.AsyncCursor:
            return await self.cursor().execute(query, params, **options)
        return AsyncCursor(await self._call(self.blocking.execute, query, params, **options), self)

    def cursor(self, name: str = "", **options: Any) -> Any:
        factory = self.server_cursor_factory if name else self.cursor_factory
        if factory in (psycopg.AsyncCursor, psycopg.AsyncServerCursor):
            # Another task may hold the lock, and making a cursor neither needs it nor can await.
            lock, self.lock = self.lock, nullcontext()
            try:
                return self._face_of(self.blocking.cursor(name, **options))
            finally:
                self.lock = lock
        # Any other class runs its statements through `wait`, where they are guarded.
        base: Any = psycopg.AsyncConnection
        return base.cursor(self, name, **options)

    async def sync(self) -> None:
        """In a `pipeline()` block, wait for the answers so far."""
        await self._call(self.blocking.sync)

    async def cancel_safe(self, **options: Any) -> None:
        await suspendable(off_loop, partial(self.blocking.cancel_safe, **options))

    async def __aenter__(self) -> Any:
        self.blocking.__enter__()

    def __del__(self, *_: Any) -> None:
        """It has no connection of its own."""


FACES: list[tuple[type, Callable[[Any, AsyncTx], Face]]] = [
    (psycopg.ServerCursor, AsyncServerCursor),
    (psycopg.Cursor, AsyncCursor),
    (psycopg.Copy, AsyncCopy),
    (psycopg.Transaction, AsyncTransaction),
]


def _wait_off_loop(driver: psycopg.Connection[Any], wait: Callable[[], Any]) -> Any:
    """Wait for the server on a thread. As in psycopg, a cancellation cancels the statement."""
    return off_loop(wait, partial(driver.cancel_safe, timeout=CANCEL_TIMEOUT))
