"""A database: its connections, its transactions and its clock."""

import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from ferryq.errors import ConfigError
from ferryq.model.rows import Row
from ferryq.storage.connection import Connection, CurrentTransaction, atomically, innermost
from ferryq.storage.notifications import Listener, Notification
from ferryq.storage.options import OWN, ConnectionOptions, TransactionOptions
from ferryq.storage.transaction import Transaction


@dataclass
class Skew:
    """The time by which a test has advanced the clock."""

    seconds: float = 0.0


opened: "weakref.WeakSet[Database]" = weakref.WeakSet()
_barred: dict[object, str] = {}
waits_out_outages = ContextVar("ferryq_waits_out_outages", default=True)


class Database(ABC):
    """A SQLite file or a PostgreSQL database, with a pool of connections to it."""

    dialect: ClassVar[Literal["sqlite", "postgres"]]
    single_writer: ClassVar[bool]

    def __init__(self, location: str, label: str, options: ConnectionOptions) -> None:
        self.location, self.options = location, options
        self.label = label
        """The location, fit to be shown: it holds no password."""
        self.skew = Skew()
        self.worker: int | None = None
        opened.add(self)

    @property
    def public_location(self) -> str:
        """The location without any secret, fit for a command that is shown to be copied."""
        return self.location

    @abstractmethod
    def now(self) -> float:
        """Give the time on the database's host, which every process therefore agrees on."""

    @abstractmethod
    def borrow(self, driver: Any) -> AbstractContextManager[Connection]:
        """Run Ferryq's statements on the caller's own connection, in the caller's transaction."""

    @abstractmethod
    def beside(self, connection: Connection) -> AbstractContextManager[Connection]:
        """Give a connection for Ferryq's own bookkeeping that cannot wait for `connection`."""

    @abstractmethod
    def listen(self) -> Listener:
        """Start to receive notifications."""

    @abstractmethod
    def _reopened(self) -> "Database": ...

    @abstractmethod
    def identity(self) -> object:
        """Give a value that every path, host name and pooler that leads here shares."""

    def notify(self, notification: Notification) -> None:  # noqa: B027
        """Tell the listeners something without waiting for the one write lock, if there is one."""

    def twin(self) -> "Database":
        """Open the same database and clock again, with connections of its own."""
        twin = self._reopened()
        twin.skew = self.skew
        return twin

    def bar(self, why: str) -> None:
        """Refuse every later use of this database in this process, by whichever app."""
        _barred[self.identity()] = why
        for database in list(opened):
            database.close()

    def _check_not_barred(self) -> None:
        if _barred and (why := _barred.get(self.identity())):
            raise ConfigError(why)

    @property
    def _waits_out_outages(self) -> bool:
        """Whether to wait for a server to come back, which a worker does in its own way."""
        return self.worker is None and waits_out_outages.get()

    def storable(self, text: str) -> str:
        """Give the text in a form that this database's encoding can hold."""
        return text

    def extend_lease(self, worker: int, until: float) -> None:  # noqa: B027
        """Record that a worker lives until then, where that takes no statement."""

    def lease_end(self, worker: int, recorded: float) -> float:
        """Give the time at which a worker lapses, given the one that its row records."""
        return recorded

    def evict(self, connection: Connection, worker: int) -> None:  # noqa: B027
        """End whatever a departed worker still has open."""

    def rest(self) -> float:
        """Give the seconds for which workers should now leave the database to the application."""
        return 0.0

    @abstractmethod
    def acquire(self) -> Connection:
        """Take a connection from the pool, with the schema in place."""

    @abstractmethod
    def release(self, connection: Connection) -> None:
        """Give a connection back, rolling back any transaction that it has open."""

    @abstractmethod
    def discard(self, connection: Connection) -> None:
        """Give a connection back to be closed."""

    def acquire_for_batch(self, rows: Sequence[Row]) -> Transaction:
        """Take the connection on which a batch of these rows has its transaction."""
        connection = self.acquire()
        connection.batch = rows
        return connection

    def release_after_batch(self, connection: Any) -> list[Callable[[bool], object]]:
        """Give it back. Return the callbacks that wait to be told whether the batch committed."""
        callbacks: list[Callable[[bool], object]] = connection.callbacks
        connection.callbacks, connection.batch = [], ()
        if connection.abandoned:
            self.discard(connection)
        else:
            self.release(connection)
        return callbacks

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        """Give a connection to read on, which is that of the caller's transaction if it has one."""
        if current := self.current():
            yield current
            return
        connection = self.acquire()
        try:
            yield connection
        finally:
            self.release(connection)

    @contextmanager
    def transaction(self, options: TransactionOptions = OWN) -> Iterator[Connection]:
        """Give a connection to write on, in the caller's transaction or else in a new one."""
        with self.connection() as connection, atomically(connection, options):
            yield connection

    def current_transaction(self, tx: Any = None) -> CurrentTransaction | None:
        """Find the transaction of Ferryq's on this database that a send should join.

        That is the one of `tx`, even if it has ended, or with no `tx` the one that the calling
        code runs in. The caller's own connection has none.
        """
        current = innermost.get() if tx is None else getattr(tx, "ferryq_transaction", None)
        while current and current.connection.database.location != self.location:
            current = current.outer if tx is None else None
        return current if current and (current.open or tx is not None) else None

    def current(self) -> Connection | None:
        """Give the connection of the transaction that the calling code runs in, if any."""
        current = self.current_transaction()
        return current.connection if current else None

    @abstractmethod
    def close(self) -> None:
        """Close the idle connections. A later use connects again."""

    @abstractmethod
    def before_fork(self) -> None:
        """Close whatever must not be inherited by a child process."""

    def forked(self) -> None:  # noqa: B027
        """Forget the parent's connections in a new child process, without touching them."""


@contextmanager
def user_transaction(connection: Connection, isolation: str | None) -> Iterator[Any]:
    """Yield a `tx` for the block of `app.transaction()`. A nested one is a savepoint."""
    if connection.database.current():
        with atomically(connection):
            yield connection.tx
        return
    committed = False
    try:
        with (
            atomically(connection, TransactionOptions(guarded=True, isolation=isolation)),
            connection.naming_outages(),
        ):
            try:
                yield connection.enter_handler()
            finally:
                connection.exit_handler()
        committed = True
    finally:
        while connection.callbacks:
            connection.callbacks.pop(0)(committed)


@contextmanager
def failing_fast() -> Iterator[None]:
    """Report an outage at once, as a probe must, rather than wait for its end."""
    token = waits_out_outages.set(False)
    try:
        yield
    finally:
        waits_out_outages.reset(token)


def _before_fork() -> None:
    for database in list(opened):
        database.before_fork()


def _after_fork() -> None:
    innermost.set(None)
    for database in opened:
        database.forked()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
