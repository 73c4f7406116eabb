"""One connection to a database, and the transaction in which user code runs on it."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Protocol

from ferryq.errors import FerryqError, StorageError, TransactionError, Unavailable
from ferryq.model.rows import Row
from ferryq.storage.errors import TransientError, ended_by_user, transaction_ended
from ferryq.storage.notifications import Notification
from ferryq.storage.options import OWN, ConnectionOptions, TransactionOptions

Kinds = Sequence[str] | None
"""The kinds that a worker can handle, or None for all."""


class ConnectionOwner(Protocol):
    """The part of a `Database` that code which is given only a connection may use."""

    location: str
    label: str
    options: ConnectionOptions
    worker: int | None

    @property
    def dialect(self) -> str: ...

    @property
    def single_writer(self) -> bool: ...

    def now(self) -> float: ...

    def storable(self, text: str) -> str: ...

    def lease_end(self, worker: int, recorded: float) -> float: ...

    def extend_lease(self, worker: int, until: float) -> None: ...

    def current(self) -> "Connection | None": ...

    def beside(self, connection: "Connection") -> AbstractContextManager["Connection"]: ...


class CurrentTransaction:
    """A transaction as one call of a handler, or one `app.transaction()` block, sees it.

    A batch has one for each call, so nothing that a call leaves behind can join the next.
    A send enters it to get the connection, which it then has to itself.
    """

    __slots__ = ("connection", "open", "outer")

    def __init__(self, connection: "Connection", outer: "CurrentTransaction | None") -> None:
        while outer and not outer.open:
            outer = outer.outer
        self.connection = connection
        self.open: bool = True
        self.outer: CurrentTransaction | None = outer
        """The transaction on another database within which this one began."""

    def __enter__(self) -> "Connection":
        self.connection.sending.acquire()
        try:
            if not self.open and not self.connection.abandoned:
                raise transaction_ended()
            self.connection.verify()
        except BaseException:
            self.connection.sending.release()
            raise
        return self.connection

    def __exit__(self, *_: object) -> None:
        self.connection.sending.release()


innermost: ContextVar[CurrentTransaction | None] = ContextVar("ferryq_transaction", default=None)
"""The transaction that this thread or task entered last. It may have ended since."""


class Connection(ABC):
    """A driver's connection, with Ferryq's statements and transactions on it."""

    def __init__(self, database: ConnectionOwner, driver: Any) -> None:
        self.database = database
        self.driver = driver
        self.tx: Any = None
        """What the user code that is running has been given as its `tx`."""
        self.notifications: set[Notification] = set()
        """These are sent when the open transaction commits."""
        self.abandoned = False
        """Another thread has rolled the transaction back with `abort`."""
        self.altered = False
        """User code made a change that cannot be undone, so no other handler may run here."""
        self.keeps_thread_waiting = False
        """Another thread of this process has had to wait for the open transaction's write lock."""
        self.failed_call: int | None = None
        """Which handler call in the transaction, from 0, sent a pipelined write that failed."""
        self.batch: Sequence[Row] = ()
        """The rows of the batch whose transaction is open."""
        self.callbacks: list[Callable[[bool], object]] = []
        """Called once a transaction with user code in it has ended, with whether it committed."""
        self.sending = threading.RLock()
        """Held by a send that joins its transaction, as several tasks' threads may at once."""
        self._current: CurrentTransaction | None = None

    @abstractmethod
    def fetch(self, name: str, /, **params: Any) -> list[Any]:
        """Run a named statement, and give its rows."""

    def fetch_value(self, name: str, /, **params: Any) -> Any:
        """Run a named statement, and give the first value of its first row, if it has one."""
        rows = self.fetch(name, **params)
        return rows[0][0] if rows else None

    @abstractmethod
    def write(self, name: str, /, **params: Any) -> int:
        """Run a named statement, and count the rows that it changed."""

    def write_later(self, name: str, /, **params: Any) -> None:
        """Run a named statement, whose answer a pipelined transaction does not wait for."""
        self.write(name, **params)

    @property
    def round_trip_seconds(self) -> float:
        """How long the last guarded transaction spent on the network alone."""
        return 0.0

    @property
    def pipelining(self) -> bool:
        """Whether `write_later` would now return before the database has answered."""
        return False

    @abstractmethod
    def write_many(self, name: str, params: Sequence[Mapping[str, Any]]) -> None:
        """Run a named statement once for each set of parameters."""

    @abstractmethod
    def run_script(self, script: str) -> None:
        """Run the statements of a migration in the open transaction."""

    @abstractmethod
    def lock(self, name: str) -> None:
        """Wait for, and hold until the transaction ends, the sole right to `name`."""

    def try_lock(self, name: str) -> bool:
        """Take that right unless another transaction has it, and tell whether it was taken."""
        return True

    # Transactions

    @property
    @abstractmethod
    def in_transaction(self) -> bool:
        """Whether a statement would now be part of a larger transaction."""

    @abstractmethod
    def begin(self, options: TransactionOptions, /) -> None:
        """Start a transaction that may write."""

    def enter_handler(self) -> Any:
        """Give the `tx` for one call of user code, whose sends now join the open transaction."""
        self._current = current = CurrentTransaction(self, innermost.get())
        self.tx = tx = self._open_tx(current)
        tx.ferryq_transaction = current
        innermost.set(current)
        return tx

    def exit_handler(self) -> bool:
        """End that call, whether it returned or raised, and undo what it did to the connection.

        Tell whether the transaction is as it was, so that another call can follow with no check.
        """
        with self.sending:
            if self._current:
                self._current.open = False
                self._close_tx()
            self._current = self.tx = None
        return self.intact() and not self.altered

    def _open_tx(self, current: CurrentTransaction) -> Any:
        """Make a `tx` that works only while `current` is open."""
        raise NotImplementedError("no handler runs on the caller's own connection")

    def _close_tx(self) -> None:  # noqa: B027
        """Undo what was done to the connection through `self.tx`."""

    @abstractmethod
    def intact(self) -> bool:
        """Whether the guarded transaction is still the same one, and healthy."""

    def verify(self) -> None:
        """Raise TransactionError unless the guarded transaction can still commit."""
        if self.abandoned:
            raise TransactionError(
                "this transaction was rolled back, as its handler outlasted its timeout or a "
                "stopping worker's grace; allow it more time, or move slow work to a plain handler"
            )
        if not self.intact():
            raise ended_by_user("the transaction was ended, or an SQL error in it was swallowed")

    @abstractmethod
    def commit(self) -> None:
        """Commit, and send the transaction's notifications."""

    def commit_and_fetch(self, name: str, /, **params: Any) -> list[Any] | None:
        """Commit, and in the same round trip run a named statement as a transaction of its own.

        Only the commit can raise. None means that the statement failed, or may have.
        """
        raise NotImplementedError("only Ferryq's own connections to PostgreSQL pipeline")

    @abstractmethod
    def rollback(self) -> None:
        """Undo the open transaction, if any. It never raises: a broken one is not reused."""

    @abstractmethod
    def abort(self) -> None:
        """From another thread: roll back, and make every later statement fail."""

    @abstractmethod
    def classify(self, error: BaseException) -> TransientError | None:
        """Tell whether a driver's error, met in this transaction, was the database's doing."""

    def blame(self, error: BaseException | None) -> TransientError | None:
        """Classify any error, or its causes, which an ORM or a handler may have wrapped."""
        for _ in range(10):
            if error is None:
                break
            if transient := self.classify(error):
                return transient
            error = error.__cause__ or error.__context__
        return None

    @contextmanager
    def naming_outages(self) -> Iterator[None]:
        """Raise Unavailable where user code meets an outage as the driver's own error."""
        try:
            yield
        except Exception as error:
            if isinstance(error, FerryqError) or self.blame(error) is not TransientError.OUTAGE:
                raise
            raise Unavailable(
                f"{self.database.label} became unreachable, read-only or full, and the "
                "transaction is rolled back; try again",
                database=self.database.label,
            ) from error

    def writer_waiting(self) -> bool:
        """Whether the open transaction keeps another writer out, who has waited enough."""
        return False

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        """Undo the block's statements if it raises, and leave the transaction open."""
        self.write("transactions.savepoint")
        try:
            yield
        except BaseException:
            with suppress(StorageError, TransactionError):
                self.write("transactions.roll_back_to_savepoint")
                self.write("transactions.release_savepoint")
            raise
        self.write("transactions.release_savepoint")

    @abstractmethod
    def reusable(self) -> bool:
        """Whether it is fit to be taken from the pool again."""

    @abstractmethod
    def close(self) -> None:
        """Close the driver's connection."""

    def catch_up(self) -> None:  # noqa: B027
        """Wait for the transactions that have notified but not yet committed."""


@contextmanager
def atomically(connection: Connection, options: TransactionOptions = OWN) -> Iterator[None]:
    """Run the block in a transaction, or in a savepoint within the one that is open."""
    if connection.in_transaction:
        with connection.savepoint():
            yield
        return
    try:
        connection.begin(options)
        yield
        connection.commit()
    except BaseException:
        connection.rollback()
        raise
