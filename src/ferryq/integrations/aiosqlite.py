"""Sending in the transaction of an aiosqlite connection."""

from collections.abc import Callable
from contextvars import copy_context
from typing import Any, NoReturn, TypeVar

from ferryq import hooks

T = TypeVar("T")


def unwrap(tx: Any) -> NoReturn:
    raise hooks.needs_await(tx)


async def join(tx: Any, write: Callable[[Any], T]) -> T:
    # Its sqlite3 connection belongs to its thread, which takes the caller's statements in order.
    written: T = await tx._execute(copy_context().run, write, tx._conn)
    return written
