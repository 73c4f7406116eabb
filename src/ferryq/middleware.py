"""What middleware is given, and how a framework's transactions are made known to Ferryq.

Middleware is added with `App.on_send`, `App.around_send`, `App.around_handler`, `App.lifespan`
and `App.on_connect`.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from importlib import import_module
from types import ModuleType
from typing import Any

from ferryq.model import bodies
from ferryq.model.rows import Draft, Extras, given_keys

__all__ = ["OutgoingMessage", "Send", "Transaction", "register_adapter"]

log = logging.getLogger("ferryq")


class OutgoingMessage:
    """A message that is about to be sent, as `on_send` sees it.

    Changes to `properties` and `trace_context` are sent with it. The rest is for reading.
    """

    def __init__(self, queue: str, draft: Draft, trace_context: dict[str, str]) -> None:
        self._draft, self._extras = draft, Extras.unpack(draft.extras)
        self.queue = queue
        """The name of the queue or topic that it is sent to."""
        self.properties: dict[str, Any] = self._extras.properties
        """Its properties, which filters, priority rules and handlers will see."""
        self.trace_context = trace_context
        """Headers for distributed tracing, which travel apart from the properties."""

    @cached_property
    def body(self) -> Any:
        """A copy of the body as it will be stored: JSON's plain types, or bytes."""
        return self._draft.body if self._extras.raw else bodies.decode(self._draft.body)

    @property
    def id(self) -> str | None:
        """The id that the sender gave it, if any."""
        return self._draft.id

    @property
    def kind(self) -> str | None:
        """The kind that picks its handler."""
        return self._draft.kind

    @property
    def priority(self) -> int | None:
        """The priority that the sender gave it, or None if the queue's rules will choose."""
        return self._draft.priority

    @property
    def tenant(self) -> str | None:
        """The tenant that it is sent for."""
        return self._draft.tenant

    @property
    def order_key(self) -> str | None:
        """The key whose messages are handled in the order of sending."""
        return given_keys(self._draft.order_key)[0]

    def __repr__(self) -> str:
        return f"OutgoingMessage(queue={self.queue!r}, kind={self.kind!r})"


@dataclass
class Send:
    """One call that sends, of however many messages, as `around_send` sees it."""

    queue: str
    """The name of the queue or topic that is sent to."""
    id: str | None = None
    """After the `yield`, the id that the call returns. It stays None for `send_many`."""
    count: int | None = None
    """After the `yield` of a `send_many`, how many messages it was given."""


class Transaction:
    """A batch's transaction, as `around_handler` sees it during one call of a handler."""

    def __init__(
        self,
        tx: Any,
        takes_list: bool,
        state: dict[Any, Any],
        callbacks: list[Callable[[bool], object]],
    ) -> None:
        self.tx = tx
        """The driver's connection until this call ends. Only an async generator's is async."""
        self.takes_list = takes_list
        """Whether the handler is given its messages as a list, as in `transacted_many`."""
        self.state = state
        """A dict that the batch's calls share, and that is dropped when the batch ends."""
        self._callbacks = callbacks

    def on_end(self, callback: Callable[[bool], object]) -> None:
        """Call `callback` once the transaction has ended, with whether it committed.

        By then it can change no message's outcome, so an exception from it is only logged.
        """

        def call(committed: bool) -> None:
            try:
                callback(committed)
            except Exception as error:
                log.error("a callback raised %s after its batch ended", type(error).__name__)

        self._callbacks.append(call)


_adapters = {
    "ferryq.runtime.async_tx.suspension.AsyncFace": "ferryq.runtime.async_tx",
    "sqlalchemy.": "ferryq.integrations.sqlalchemy",
    "asyncpg.": "ferryq.integrations.asyncpg",
    "psycopg2.extensions.connection": "ferryq.integrations.psycopg2",
    "aiosqlite.": "ferryq.integrations.aiosqlite",
    "psycopg.AsyncConnection": "ferryq.integrations.async_psycopg",
}


def register_adapter(prefix: str, module: str) -> None:
    """Let a framework's sessions or connections serve as `tx`.

    `module` is imported when Ferryq first meets a class whose full name, or that of one of its
    bases, starts with `prefix`. It defines these functions:

    - `unwrap(tx)` returns the driver's connection under `tx`, for a send to join. An
      asynchronous driver's module leaves it out.
    - `async join(tx, write)` does the same for `asend`, and returns `write(connection)`.
    - `adapter_for(cls)` is optional, and serves handlers that annotate `tx` as `cls`. It returns
      a function from the driver's connection to a context manager that yields such a `tx`.
    - `async_adapter_for(cls)` does the same for `async def` handlers, from the asynchronous
      connection to an asynchronous context manager.
    """
    _adapters[prefix] = module
    adapter_module.cache_clear()


@lru_cache(maxsize=64)
def adapter_module(cls: type) -> ModuleType | None:
    """Find the module that is registered for a class of `tx`. A driver's own class has none."""
    for base in cls.__mro__:
        for prefix, module in _adapters.items():
            if f"{base.__module__}.{base.__name__}".startswith(prefix):
                return import_module(module)
    return None
