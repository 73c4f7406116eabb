"""Where integrations meet the interface, which imports one only when it meets its framework."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from functools import lru_cache
from importlib import import_module
from typing import Any, Protocol, TypeVar

from ferryq.errors import ConfigError
from ferryq.storage.rows import Draft
from ferryq.storage.store import Store
from ferryq.worker.handlers import Handler
from ferryq.worker.plans import QueuePlan

T = TypeVar("T")

# By the name of a `tx`'s class, or of one of its bases. Each module has `unwrap` and `join`.
INTEGRATIONS = {
    "sqlalchemy.": "ferryq.integrations.sqlalchemy",
    "aiosqlite.": "ferryq.integrations.aiosqlite",
    "psycopg.AsyncConnection": "ferryq.integrations.async_psycopg",
}


class Tracer(Protocol):
    """Stands between a sender and the store, and may add to the drafts that it passes on."""

    def send(self, name: str, draft: Draft, write: Callable[[Draft], str]) -> str: ...

    def send_many(
        self, name: str, drafts: Iterable[Draft], write: Callable[[Iterable[Draft]], T]
    ) -> T: ...


@dataclass
class Hooks:
    """What integrations have added to one app."""

    tracer: Tracer | None = None
    wrappers: list[Callable[[str, Handler], Handler]] = field(default_factory=list)
    """Each is given a queue's name and a handler, and gives the handler to run in its place."""
    scratch: Callable[[], AbstractContextManager[Store]] | None = None
    """For a framework that has a test database of its own."""
    off_loop: Callable[[Callable[[], str]], Awaitable[str]] | None = None
    """Runs an `asend`, for a framework that ties its transaction to a thread."""

    def wrapped(self, plans: Mapping[str, QueuePlan]) -> dict[str, QueuePlan]:
        for wrap in self.wrappers:
            plans = {
                name: replace(plan, handlers={k: wrap(name, h) for k, h in plan.handlers.items()})
                for name, plan in plans.items()
            }
        return dict(plans)


@lru_cache(maxsize=64)
def integration_for(kind: type) -> Any:
    """The module that understands this class of `tx`, or None for a blocking driver's own."""
    for base in kind.__mro__:
        for prefix, module in INTEGRATIONS.items():
            if f"{base.__module__}.{base.__name__}".startswith(prefix):
                return import_module(module)
    return None


def driver_connection(tx: Any) -> Any:
    """The blocking driver's connection under `tx`."""
    kind: type = type(tx)
    integration = integration_for(kind)
    return driver_connection(integration.unwrap(tx)) if integration else tx


async def joining(tx: Any, write: Callable[[Any], T]) -> T:
    """Call `write` with a blocking connection in `tx`'s transaction, off the loop if possible."""
    import sqlite3

    kind: type = type(tx)
    if integration := integration_for(kind):
        written: T = await integration.join(tx, write)
        return written
    if isinstance(tx, sqlite3.Connection):
        return write(tx)  # it may be tied to this thread
    return await seen_through(write, tx)


async def seen_through(write: Callable[[Any], T], tx: Any) -> T:
    """On a thread, for which a cancellation waits: the caller's rollback must come after it."""
    import asyncio

    writing = asyncio.get_running_loop().run_in_executor(None, copy_context().run, write, tx)
    try:
        return await asyncio.shield(writing)
    finally:
        while not writing.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([writing])


def needs_await(tx: Any) -> ConfigError:
    return ConfigError(
        f"tx is an asynchronous {type(tx).__name__}; use `await queue.asend(body, tx=tx)`"
    )
