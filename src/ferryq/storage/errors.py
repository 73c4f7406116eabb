"""The ways in which a transaction fails that are the same on every database."""

from enum import Enum, auto

from ferryq.errors import StorageError, TransactionError


class ClaimLost(StorageError):
    """Another worker has recovered a message, so this one must not commit it."""


class Outdated(StorageError):
    """The worker must register again, or read the declarations again, before it claims."""


class Busy(StorageError):
    """Another transaction holds a lock that a worker needs. It will try again soon."""


class TransientError(Enum):
    """A failure for which no message is to blame."""

    CONFLICT = auto()
    ALLEGED_CONFLICT = auto()  # raised by the user's own code, or on another connection
    OUTAGE = auto()


def ended_by_user(how: str) -> TransactionError:
    """The error for user code that tried to end a guarded transaction."""
    return TransactionError(
        f"{how}: Ferryq commits or rolls back this transaction itself; "
        "return to commit, raise to roll back, and use a savepoint around SQL that may fail"
    )


def claim_lost() -> ClaimLost:
    """The error for a batch that no longer holds all of its messages."""
    return ClaimLost("another worker has taken over a message of this batch")


def transaction_ended() -> TransactionError:
    """The error for a `tx` or cursor that was kept for too long."""
    return TransactionError(
        "this tx belongs to a transaction that has ended; use a tx and its cursors only until "
        "their handler returns or their `with app.transaction()` block ends"
    )
