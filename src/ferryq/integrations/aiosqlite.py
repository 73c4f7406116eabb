"""Sending in the transaction of an aiosqlite connection."""

from collections.abc import Callable
from contextvars import copy_context
from typing import Any, TypeVar

T = TypeVar("T")


async def join(tx: Any, write: Callable[[Any], T]) -> T:
    """Call `write` with the sqlite3 connection under `tx`, on the thread that owns it."""
    cursor = await tx.cursor()
    # aiosqlite has no public way to run a function on its thread.
    written: T = await tx._execute(copy_context().run, write, cursor.connection)
    return written
