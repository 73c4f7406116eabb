"""The seam between a batch and its transaction."""

from typing import Any, Protocol

from ferryq.storage.errors import TransientError
from ferryq.storage.notifications import Notification
from ferryq.storage.options import TransactionOptions


class Transaction(Protocol):
    """All that a worker knows of a connection. Each database's `Connection` is one."""

    notifications: set[Notification]
    """Those that its commit will send."""
    altered: bool
    """Whether a handler made a change that cannot be undone, so that no other may follow."""
    keeps_thread_waiting: bool
    """Whether a thread of this process has had to wait for its write lock."""
    failed_call: int | None
    """Which call of a handler, counted from 0, sent a pipelined write that failed."""

    @property
    def round_trip_seconds(self) -> float:
        """How long it has waited for the network alone."""

    def begin(self, options: TransactionOptions, /) -> None:
        """Start it."""

    def enter_handler(self) -> Any:
        """Give the `tx` for one call of a handler, whose sends now join this transaction."""

    def exit_handler(self) -> bool:
        """End that call and undo its settings. Tell whether all is as it was before."""

    def verify(self) -> None:
        """Raise TransactionError unless this is still the same transaction, and can commit."""

    def writer_waiting(self) -> bool:
        """Tell whether it keeps another writer out, who has waited long enough."""

    def commit(self) -> None:
        """Commit it, and send its notifications."""

    def blame(self, error: BaseException | None) -> TransientError | None:
        """Before the rollback, tell whether an error was the database's doing."""

    def rollback(self) -> None:
        """Undo it. This never raises."""

    def abort(self) -> None:
        """Roll back from another thread, and make every later statement fail."""
