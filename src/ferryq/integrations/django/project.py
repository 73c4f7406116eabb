"""An app on a Django project's database, whose sends join `transaction.atomic()`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

from asgiref.sync import sync_to_async
from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections, transaction

from ferryq.app import App, Location
from ferryq.config import Options
from ferryq.errors import ConfigError, TransactionError
from ferryq.integrations.django import scratch
from ferryq.integrations.django.connections import tidied, tidied_async
from ferryq.integrations.django.orm import OrmScope
from ferryq.storage import editing, open_database
from ferryq.storage.link import Link
from ferryq.storage.store import Store
from ferryq.worker.handlers import Form, Handler
from ferryq.worker.plans import WorkerPlan

T = TypeVar("T")

BACKEND = "ferryq.integrations.django.tasks.Backend"
_orm_scope = cache(lambda inner: partial(OrmScope, inner))


class ProjectApp(App):
    def __init__(self) -> None:
        super().__init__()
        self.real_name: Any = None
        """The database's NAME before a test runner has changed it."""
        self._opened_name: Any = None
        self.hooks.scratch = self._test_database
        self.hooks.off_loop = lambda send: sync_to_async(send)()
        self.hooks.wrappers.append(_with_orm)

    @property
    def store(self) -> Store:
        if (name := _current_name()) != self._opened_name:
            with self._lock:
                if before := self.swap(None):
                    before.close()
                self._opened_name = name
        return super().store

    def _open(self, override: Location | None) -> Store:
        if override:
            scratch.move_to(open_database(override).location)
            self._opened_name = _current_name()
        return ProjectStore(open_database(_location(), self.config.listen_url))

    @contextmanager
    def transaction(self, *, isolation: str | None = None) -> Iterator[Any]:
        """`transaction.atomic()`, yielding the driver's connection."""
        if isolation:
            raise ConfigError("under Django, set isolation_level in the database's OPTIONS")
        with transaction.atomic(), self.store.reading() as link:
            yield link.connection

    def plan(self, pools: Iterable[str] | None, options: Options) -> WorkerPlan:
        if _open_transaction():
            raise TransactionError(
                "a worker cannot see into an atomic block; start it outside, "
                "and test it in a TransactionTestCase"
            )
        if any(it.get("BACKEND") == BACKEND for it in getattr(settings, "TASKS", {}).values()):
            from ferryq.integrations.django.tasks import declare_queues

            declare_queues()
        return super().plan(pools, options)

    @contextmanager
    def _test_database(self) -> Iterator[Store]:
        if self.real_name is None or _current_name() == self.real_name:
            raise ConfigError(
                "Django has not set up its test database; use a TransactionTestCase, "
                "or pytest-django's transactional_db, before this"
            )
        own = self.store
        _empty(own)
        try:
            yield self._open(None)
        finally:
            _empty(own)


class ProjectStore(Store):
    """Inside an atomic block, everything goes through Django's connection."""

    @contextmanager
    def reading(self) -> Iterator[Link]:
        if connection := self._to_join():
            with self.database.borrow(connection) as link:
                self.catalog.flush(link)
                yield link
        else:
            with super().reading() as link:
                yield link

    def _through(self, tx: Any, write: Callable[[Link], T]) -> T:
        return super()._through(self._to_join() if tx is None else tx, write)

    def _to_join(self) -> Any:
        return None if self.database.current() else _open_transaction()


def _open_transaction() -> Any:
    wrapper = connections[DEFAULT_DB_ALIAS]
    return None if wrapper.autocommit else wrapper.connection


def _current_name() -> Any:
    return connections.settings[DEFAULT_DB_ALIAS]["NAME"]


def _with_orm(queue: str, handler: Handler) -> Handler:
    if handler.rules:
        return replace(handler, scope=_orm_scope(handler.scope))
    tidy = tidied_async if handler.form is Form.ASYNC else tidied()
    return replace(handler, function=tidy(handler.function))


def _empty(store: Store) -> None:
    """Django's flush between tests knows only the tables of models."""
    with store.writing() as link:
        editing.erase_all(link)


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
