"""Wrapping a handler's function in `around_handler` middleware, so that a worker sees none."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from typing import Any

from ferryq.errors import ConfigError
from ferryq.message import Message
from ferryq.middleware import Transaction
from ferryq.runtime.annotations import accepts, is_generator, name_of
from ferryq.storage.store import Store
from ferryq.worker.handlers import Handler

Function = Callable[..., Any]
Given = Message[Any] | list[Message[Any]]


class HandlerMiddleware:
    """One generator that was given to `App.around_handler`."""

    def __init__(self, generator: Function, async_only: bool) -> None:
        self.name = name_of(generator)
        self.async_only = async_only
        self.is_async = inspect.isasyncgenfunction(generator)
        self.takes_transaction = not accepts(generator, "messages")
        fits = not self.takes_transaction or accepts(generator, "messages", "transaction")
        if not (is_generator(generator) and fits):
            raise ConfigError(
                f"{self.name} must be a generator function that takes (messages) or "
                "(messages, transaction), and has a `yield` where the handler is to run"
            )
        self.context: Function = (
            asynccontextmanager(generator) if self.is_async else contextmanager(generator)
        )


class Transactions:
    """Gives middleware the transaction of each call, with the state that its batch shares."""

    def __init__(self, store: Callable[[], Store]) -> None:
        self._store = store
        self._open: dict[str | None, tuple[dict[Any, Any], list[Callable[[bool], object]]]] = {}

    def of(self, batch_id: str | None, tx: Any, takes_list: bool) -> Transaction:
        if batch_id not in self._open:
            connection = self._store().database.current()
            assert connection, "a transacted handler runs in its batch's transaction"
            self._open[batch_id] = {}, connection.callbacks
            connection.callbacks.append(lambda committed: self._open.pop(batch_id))
        return Transaction(tx, takes_list, *self._open[batch_id])


def wrapped(
    handler: Handler, middleware: Sequence[HandlerMiddleware], transactions: Transactions
) -> Handler:
    """Put `handler` inside each middleware, with the first outermost."""
    function = handler.function
    for around in reversed(middleware):
        if handler.is_async or not around.async_only:
            function = _inside(around, function, handler.is_async, transactions)
    return replace(handler, function=function)


def _inside(
    around: HandlerMiddleware, function: Function, is_async: bool, transactions: Transactions
) -> Function:
    """Wrap a function of `(given)` or of `(given, tx)` in one middleware."""
    if around.is_async and not is_async:
        raise ConfigError(
            f"{around.name} is `async def`, so it cannot run around a `def` handler; make it "
            "a plain generator, or add it with app.around_handler(..., async_only=True)"
        )

    def context(given: Given, tx: Any = None) -> Any:
        messages = list(given) if isinstance(given, list) else [given]
        if not around.takes_transaction:
            return around.context(messages)
        if tx is None:
            return around.context(messages, None)
        if is_async and not around.is_async:
            # It could not await its statements. Around a handler that is already fitted for the
            # event loop, as in tuning, the tx is the blocking one.
            tx = getattr(tx, "blocking", tx)
        transaction = transactions.of(messages[0].batch_id, tx, isinstance(given, list))
        return around.context(messages, transaction)

    def call(*arguments: Any) -> Any:
        with context(*arguments):
            return function(*arguments)

    async def await_call(*arguments: Any) -> Any:
        if around.is_async:
            async with context(*arguments):
                return await function(*arguments)
        else:
            with context(*arguments):
                return await function(*arguments)

    return await_call if is_async else call
