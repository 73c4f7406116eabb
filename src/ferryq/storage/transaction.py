"""A batch's transaction: all that a worker knows of the connection under it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ferryq.model.rows import Row
from ferryq.storage.database import Database
from ferryq.storage.errors import TransientError
from ferryq.storage.notifications import Notification
from ferryq.storage.options import TransactionOptions


class Diagnosis(NamedTuple):
    """What the database can tell about the error that ended a transaction."""

    transient: TransientError | None = None
    """Set if the error was the database's doing."""
    failed_call: int | None = None
    """Which call of a handler, counted from 0, sent a pipelined write that failed."""


class Transaction:
    """A batch's transaction, which holds a connection from when it is made until `close`."""

    def __init__(self, database: Database, rows: Sequence[Row] = ()) -> None:
        self._database = database
        self.connection = connection = database.acquire()
        """For a source's own statements."""
        self.pipelined = False
        """Whether it is replayed, with nobody charged, if a write that went unawaited fails."""
        connection.batch = rows
        # These are called for every message, so they go straight to the connection.
        self.enter_handler = connection.enter_handler
        """Give the `tx` for one call of a handler, whose sends now join this transaction."""
        self.exit_handler = connection.exit_handler
        """End that call and undo its settings. Tell whether all is as it was before."""

    @property
    def round_trip_seconds(self) -> float:
        """How long it has waited for the network alone."""
        return self.connection.round_trip_seconds

    def begin(self, options: TransactionOptions) -> None:
        self.pipelined = options.pipelined
        self.connection.begin(options)

    @property
    def altered(self) -> bool:
        """Whether a handler made a change that cannot be undone, so that no other may follow."""
        return self.connection.altered

    @property
    def keeps_thread_waiting(self) -> bool:
        """Whether a thread of this process has had to wait for its write lock."""
        return self.connection.keeps_thread_waiting

    def verify(self) -> None:
        """Raise TransactionError unless this is still the same transaction, and can commit."""
        self.connection.verify()

    def writer_waiting(self) -> bool:
        """Tell whether it keeps another writer out, who has waited long enough."""
        return self.connection.writer_waiting()

    @property
    def notifications(self) -> set[Notification]:
        """Those that its commit will send."""
        return set(self.connection.notifications)

    def commit(self) -> None:
        self.connection.commit()

    def roll_back(self, error: BaseException | None = None) -> Diagnosis:
        """Undo it, and diagnose the error that ended it. This never raises."""
        transient = self.connection.blame(error)
        self.connection.rollback()
        return Diagnosis(transient, self.connection.failed_call)

    def abort(self) -> None:
        """Roll back from another thread, and make every later statement fail."""
        self.connection.abort()

    def close(self) -> list[Callable[[bool], object]]:
        """Give the connection back. Return the callbacks that wait to be told how it ended."""
        connection = self.connection
        callbacks, connection.callbacks, connection.batch = connection.callbacks, [], ()
        if connection.abandoned:
            self._database.discard(connection)
        else:
            self._database.release(connection)
        return callbacks
