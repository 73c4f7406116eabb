"""An app on a Django project's database, whose sends join `transaction.atomic()`."""

import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

from asgiref.sync import sync_to_async
from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections, transaction

from ferryq.app import App
from ferryq.errors import ConfigError, TransactionError
from ferryq.integrations.django import aliases, async_handlers, orm, scratch, threads
from ferryq.message import Message
from ferryq.middleware import Transaction
from ferryq.runtime.runtime import Defer, Location, Runtime
from ferryq.storage import open_database
from ferryq.storage.database_store import DatabaseStore
from ferryq.storage.store import Store

BACKEND = "ferryq.integrations.django.tasks.Backend"

T = TypeVar("T")


class ProjectApp(App):
    """The app on a Django project's `default` database."""

    runtime: "ProjectRuntime"

    def __init__(self) -> None:
        super().__init__()
        self.runtime = ProjectRuntime()
        self.on_connect(_set_time_zone)
        self.around_handler(_around_handler)
        self.around_handler(async_handlers.on_own_thread, async_only=True)
        self.lifespan(async_handlers.end_idle_threads)

    @contextmanager
    def transaction(self, *, isolation: str | None = None) -> Iterator[Any]:
        """Enter `transaction.atomic()`, and yield the driver's connection."""
        if isolation:
            raise ConfigError("under Django, set isolation_level in the database's OPTIONS")
        with transaction.atomic():
            yield _open_transaction()


class ProjectRuntime(Runtime):
    """Takes the database, and the transactions that sends join, from Django."""

    def __init__(self) -> None:
        super().__init__()
        self.real_name: Any = None
        """The database's NAME before a test runner has changed it."""
        self._opened_name: Any = None
        self._reopening = threading.Lock()

    @property
    def store(self) -> Store:
        """The store on the database that the settings now name, which a test runner changes."""
        if _current_name() != self._opened_name:
            with self._reopening:
                if _current_name() != self._opened_name and (before := self.swap(None)):
                    before.close()
                self._opened_name = _current_name()
        return super().store

    def open_store(self, override: Location | None) -> Store:
        if override:
            scratch.move_to(open_database(override).location)
            self._opened_name = _current_name()
        database = open_database(_location(), self.connection_options())
        return DatabaseStore(database, ambient=_open_transaction)

    @contextmanager
    def test_store(self) -> Iterator[Store]:
        if self.real_name is None or _current_name() == self.real_name:
            raise ConfigError(
                "Django has not set up its test database; use a TransactionTestCase, "
                "or pytest-django's transactional_db, before this"
            )
        own = self.store
        own.erase()  # Django's flush between tests knows only the tables of models.
        try:
            yield self.open_store(None)
        finally:
            own.erase()

    def before_planning(self) -> None:
        if _open_transaction():
            raise TransactionError(
                "a worker cannot see into an atomic block; start it outside, "
                "and test it in a TransactionTestCase"
            )
        if any(it.get("BACKEND") == BACKEND for it in getattr(settings, "TASKS", {}).values()):
            from ferryq.integrations.django.api import task_backends

            task_backends.all()  # Each declares its queues when Django first makes it.

    def check_async_tx(self, queue: str) -> None:
        raise ConfigError(
            f"{queue!r} has a transacted handler that is `async def`, but Django has no "
            "asynchronous transactions; make it `def`, or use @queue.handler()"
        )

    def deferral(self) -> Defer | None:
        return aliases.deferral()

    def off_loop(self, send: Callable[[], T]) -> Awaitable[T]:
        return sync_to_async(send)()


def _around_handler(messages: list[Message[Any]], batch: Transaction | None) -> Iterator[None]:
    if batch:
        yield from orm.in_transaction(batch)
    elif async_handlers.on_event_loop():
        yield
    else:
        threads.share_caches()
        with threads.like_a_request():
            yield


def _set_time_zone(driver: Any) -> None:
    wrapper = connections[DEFAULT_DB_ALIAS]
    if wrapper.vendor == "postgresql" and wrapper.timezone_name:
        driver.execute("select set_config('TimeZone', %s, false)", [wrapper.timezone_name])


def _open_transaction() -> Any:
    """Give the driver's connection if this thread is in a transaction on the default database."""
    wrapper = connections[DEFAULT_DB_ALIAS]
    return None if wrapper.autocommit else wrapper.connection


def _current_name() -> Any:
    return connections.settings[DEFAULT_DB_ALIAS]["NAME"]


def _location() -> str:
    wrapper: Any = connections[DEFAULT_DB_ALIAS]
    if wrapper.vendor == "sqlite":
        return str(wrapper.settings_dict["NAME"])
    if wrapper.vendor != "postgresql" or wrapper.Database.__name__ != "psycopg":
        raise ConfigError(
            "Django's default database must be SQLite, or PostgreSQL with psycopg 3: "
            'pip install "ferryq[postgres]"'
        )
    from ferryq.integrations.django.postgres import LIBPQ_OPTIONS

    given = wrapper.get_connection_params()
    params = {name: it for name, it in given.items() if name in LIBPQ_OPTIONS and it is not None}
    if role := wrapper.settings_dict["OPTIONS"].get("assume_role"):
        params["options"] = params.get("options", "") + " -c role=" + role.replace(" ", r"\ ")
    return "postgresql://?" + urlencode(params, quote_via=quote)
