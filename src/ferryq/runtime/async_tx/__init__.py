"""Giving an `async def` transacted handler its `tx`, and joining the sends that name that `tx`."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from typing import Any, TypeVar

from ferryq.worker.handlers import Handler

T = TypeVar("T")
Function = Callable[..., Any]


def for_event_loop(handler: Handler, dialect: str) -> Handler:
    """Fit a handler for a queue whose batches run on an event loop."""
    if handler.has_async_tx:
        return replace(handler, function=_with_async_tx(handler.function, dialect))
    if handler.rules:
        return replace(handler, function=_ending_on_its_thread(handler.function))
    return handler


@cache
def _tx_class(dialect: str) -> Any:
    return import_module(f"{__name__}.{dialect}").AsyncTx


def _with_async_tx(function: Function, dialect: str) -> Function:
    """Make a handler that takes an asynchronous `tx` into one that takes the blocking `tx`."""
    _tx_class(dialect)  # A missing extra stops the worker, and fails no message.
    from ferryq.runtime.async_tx.suspension import TaskLock, suspendable, wait_for

    def call(given: Any, tx: Any) -> Any:
        connection = tx.ferryq_transaction.connection
        if type(connection.sending) is not TaskLock:
            connection.sending = TaskLock()
        async_tx = _tx_class(connection.database.dialect)(tx)
        try:
            return wait_for(function(given, async_tx))
        finally:
            async_tx.end_call()  # This may wait, which the batch cannot do on the loop.

    return partial(suspendable, call)


def _ending_on_its_thread(function: Function) -> Function:
    """Fit a `def` handler for a batch that an event loop runs, where its end could not wait."""

    def call(given: Any, tx: Any) -> Any:
        try:
            return function(given, tx)
        finally:
            tx.ferryq_transaction.connection.exit_handler()

    return call


async def join(tx: Any, write: Callable[[Any], T]) -> T:
    """Call `write` on a thread, with the blocking `tx` of the same call."""
    lock = tx.blocking.ferryq_transaction.connection.sending
    written: T = await lock.on_thread(partial(write, tx.blocking))
    return written
