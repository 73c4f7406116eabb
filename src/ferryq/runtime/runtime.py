"""An app's state: what has been declared on it, its settings file and its store."""

import inspect
import os
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ferryq.errors import ConfigError
from ferryq.middleware import OutgoingMessage, Send
from ferryq.model import settings
from ferryq.model.settings import AppSettings, Options
from ferryq.runtime.body_types import BodyType
from ferryq.runtime.config_file import FILE_NAME, ConfigFile, check_filters
from ferryq.runtime.registration import Registration
from ferryq.runtime.wrapping import HandlerMiddleware
from ferryq.storage import open_database
from ferryq.storage.database_store import DatabaseStore
from ferryq.storage.declarations import Declared
from ferryq.storage.options import ConnectionOptions, Password
from ferryq.storage.reply_listener import ReplyListener
from ferryq.storage.store import Store
from ferryq.storage.timers import Timer
from ferryq.worker.plans import Lifespan

if TYPE_CHECKING:
    from ferryq.brokers import ServiceBus

T = TypeVar("T")
Location = str | os.PathLike[str]
Defer = Callable[[Callable[[], object]], object]


@dataclass
class QueueDeclaration:
    """What this process's code has said about one queue."""

    options: Options = field(default_factory=dict)
    registrations: dict[str | None, Registration] = field(default_factory=dict)
    timer: Timer | None = None


@dataclass
class Middleware:
    """What has been added to an app, in the order of adding."""

    on_connect: list[Callable[..., object]] = field(default_factory=list)
    on_send: list[Callable[[OutgoingMessage], object]] = field(default_factory=list)
    around_send: list[Callable[[Send], AbstractContextManager[None]]] = field(default_factory=list)
    around_handler: list[HandlerMiddleware] = field(default_factory=list)
    lifespans: list[Lifespan] = field(default_factory=list)


class Runtime:
    """The state behind an `App`, for Ferryq's own commands and integrations.

    A framework that manages the database itself overrides the methods at the end.
    """

    def __init__(
        self,
        database: Location | None = None,
        broker: "str | ServiceBus | None" = None,
        config: Location | None = None,
        listen_url: str | None = None,
        max_connections: int | None = None,
        password: Password | None = None,
    ) -> None:
        if not (password is None or isinstance(password, str) or callable(password)):
            raise ConfigError("password must be a string, or a function that returns one")
        if inspect.iscoroutinefunction(password):
            raise ConfigError("password is called from threads, so make it `def`, not `async def`")
        self._password = password
        self.queues: dict[str, QueueDeclaration] = {}
        self.body_types: dict[str, BodyType] = {}
        self.topics: set[str] = set()
        self.pools: dict[str, Options] = {}
        self.middleware = Middleware()
        self.sets_up = True
        """Whether it creates and migrates the tables, and stores its declarations in them."""
        self.given_broker = broker
        config = config or os.environ.get("FERRYQ_CONFIG")
        self.config_path = Path(config).absolute() if config else None
        self._database, self._directory = database, Path.cwd()
        self._options = settings.checked(
            {"listen_url": listen_url, "max_connections": max_connections}, settings.APP
        )
        self._declared: dict[str, Options] = {}
        self._declared_for_scratch: dict[str, Options] = {}
        self._store: Store | None = None
        self._lock = threading.RLock()

    # Declarations

    def declare_queue(self, name: str, options: Options) -> QueueDeclaration:
        """Make a queue known, and add these checked options to those that it has."""
        check_filters(options)
        if name in self.topics:
            raise ConfigError(f"{name!r} is already a topic; give the queue another name")
        queue = self.queues.setdefault(name, QueueDeclaration())
        if options:
            queue.options |= options
            self._share(name, options)
        return queue

    def declare_body(self, name: str, hint: Any) -> None:
        """Give a declared queue the type of its bodies."""
        if (known := self.body_types.get(name)) and repr(known.hint) != repr(hint):
            raise ConfigError(f"{name!r} already takes {known.hint!r}; declare one body for it")
        self.body_types[name] = BodyType(name, hint, self.queues[name].registrations)

    def declare_topic(self, name: str, options: Options) -> None:
        """Make a topic known, with these checked options."""
        if name in self.queues:
            raise ConfigError(f"{name!r} is already a queue; give the topic another name")
        self._share(name, options | {"is_topic": True})
        self.topics.add(name)

    def forget(self, name: str) -> None:
        """Drop what was declared of a queue or topic that has been removed from the database."""
        with self._lock:
            self.topics.discard(name)
            for known in (self.queues, self.body_types, self._declared, self._declared_for_scratch):
                known.pop(name, None)

    def keep_results(self, name: str, own: float | None = None) -> float | None:
        """Give a queue's `keep_results`: by the settings file, a task's `own`, or else its code."""
        in_code = self._declared.get(name, {}).get("keep_results") if own is None else own
        seconds: float | None = self.config.queues.get(name, {}).get("keep_results", in_code)
        return seconds

    def _share(self, name: str, options: Options) -> None:
        """Keep what other processes need, to be stored when the app is next used."""
        with self._lock:
            self._declared[name] = self._declared.get(name, {}) | options
            if self._store:
                self._store.declare(name, self._stored_fields(name, options))

    def _stored_fields(self, name: str, options: Options) -> Options:
        options = options | self.config.queues.get(name, {}) if self.sets_up else {}
        return {field: options[field] for field in Declared.__struct_fields__ if field in options}

    # The store

    @cached_property
    def config(self) -> ConfigFile:
        """The settings file, which is read on first use."""
        default = self._directory / FILE_NAME
        path = self.config_path or (default if default.exists() else None)
        return ConfigFile.read(path) if path else ConfigFile()

    @property
    def store(self) -> Store:
        """The store in use, which is opened on first use."""
        if store := self._store:
            return store
        with self._lock:
            if not self._store:
                self.swap(self.open_store(None))
            assert self._store
            return self._store

    def swap(self, store: Store | None) -> Store | None:
        """Use this store or, given None, open the app's own when next needed. Return the last."""
        with self._lock:
            if store:
                for name in {**self.config.queues, **self._declared}:
                    store.declare(name, self._stored_fields(name, self._declared.get(name, {})))
            before, self._store = self._store, store
            vars(self).pop("replies", None)
            return before

    @contextmanager
    def on_scratch(self, store: Store) -> Iterator[None]:
        """Use this store for a while. What is declared meanwhile never reaches the app's own."""
        with self._lock:
            own, earlier = self._declared, self._declared_for_scratch
            self._declared = {it: earlier.get(it, {}) | own.get(it, {}) for it in earlier | own}
            before = self.swap(store)
        try:
            yield
        finally:
            with self._lock:
                self._declared_for_scratch, self._declared = self._declared, own
                self.swap(before)

    def close(self) -> None:
        """Close the store's idle connections, if it is open."""
        if self._store:
            self._store.close()

    def connection_options(self) -> ConnectionOptions:
        """Gather how the app connects, from its code and its settings file."""
        file = self.config.app
        return ConnectionOptions(
            listen_url=self._options.get("listen_url") or file.get("listen_url"),
            # Unlike a location this is tuning, in which the file beats code.
            max_connections=AppSettings.of(self._options | file).max_connections,
            on_connect=self.middleware.on_connect,
            creates=self.sets_up,
            password=self._password,
        )

    @cached_property
    def replies(self) -> ReplyListener:
        """The listener that all who wait for a reply from this store share."""
        return ReplyListener(self.store)

    # What a framework may override

    def open_store(self, override: Location | None) -> Store:
        """Make a store on the app's own database, or on `override`. It connects when used."""
        file = AppSettings.of(self.config.app)
        given = override or self._database or os.environ.get("FERRYQ_DATABASE")
        if not (location := given or file.database):
            raise ConfigError(
                "no database is set: pass a path or URL to App or to --database, "
                "set FERRYQ_DATABASE, or put `database = ...` in ferryq.toml"
            )
        directory = self._directory if given else self.config.directory
        database = open_database(location, self.connection_options(), directory)
        if not (broker := self.given_broker or os.environ.get("FERRYQ_BROKER") or file.broker):
            return DatabaseStore(database)
        from ferryq.brokers import open_broker
        from ferryq.brokers.carrier import BrokerCarrier

        return DatabaseStore(database, partial(BrokerCarrier, broker=open_broker(broker)))

    def test_store(self) -> AbstractContextManager[Store] | None:
        """Provide the framework's test database, or None to let a `Sandbox` make one."""
        return None

    def before_planning(self) -> None:
        """Make last declarations, or refuse, before a worker is planned."""

    def check_async_tx(self, queue: str) -> None:
        """Refuse a queue's `async def` transacted handler, if the framework cannot serve one."""

    def deferral(self) -> Defer | None:
        """Return a function that puts off a send without `tx`, or None to send it now.

        A framework needs this inside a transaction on another database, which no send can join.
        """
        return None

    def off_loop(self, send: Callable[[], T]) -> Awaitable[T] | None:
        """Run an `asend` on the thread that holds the framework's transaction, if it has one."""
        return None
