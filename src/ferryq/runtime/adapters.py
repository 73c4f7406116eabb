"""From whatever a sender passes as `tx` to a blocking connection that the store can write on."""

from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar, cast

from ferryq.errors import ConfigError
from ferryq.middleware import adapter_module
from ferryq.storage.connection import innermost
from ferryq.worker.executors import on_loops_thread, on_transactions_thread, run_to_end

T = TypeVar("T")

INTERRUPT_AFTER = 0.1


def driver_connection(tx: Any) -> Any:
    """Find the blocking driver's connection under `tx`."""
    cls: type = type(tx)
    if not (adapter := adapter_module(cls)):
        return tx
    if not hasattr(adapter, "unwrap"):
        raise needs_await(tx)
    return driver_connection(adapter.unwrap(tx))


async def joining(tx: Any, write: Callable[[Any], T]) -> T:
    """Call `write` with a blocking connection in `tx`'s transaction, off the loop if possible."""
    import sqlite3

    cls: type = type(tx)
    if adapter := adapter_module(cls):
        written: T = await adapter.join(tx, write)
        return written
    if isinstance(tx, sqlite3.Connection):
        return write(tx)  # It may be tied to this thread.
    current = innermost.get() if tx is None else None
    if current and (on_thread := getattr(current.connection.sending, "on_thread", None)):
        # The loop's own threads may all be waiting for this asynchronous batch.
        return cast(T, await on_thread(partial(write, None)))
    return await seen_through(write, tx)


async def seen_through(
    write: Callable[[Any], T], tx: Any, interrupt: Callable[[], object] | None = None
) -> T:
    """Call `write` on a thread. A cancellation waits for it, so that a rollback comes after it.

    If it does not end soon, `interrupt` is called on another thread to stop its statement.
    """
    on_thread = on_loops_thread if tx is None else on_transactions_thread
    job = partial(copy_context().run, write, tx)
    return await run_to_end(on_thread, job, interrupt, INTERRUPT_AFTER)


def needs_await(tx: Any) -> ConfigError:
    """Make the error for an asynchronous `tx` in a blocking send."""
    return ConfigError(
        f"tx is an asynchronous {type(tx).__name__}; use `await queue.asend(body, tx=tx)`"
    )
