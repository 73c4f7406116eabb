"""One connection to a database, and all that differs between databases on it.

The rest of `storage` writes its SQL once, with `:name` parameters and `in :names` for lists.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from ferryq.errors import FerryqError, StorageError, TransactionError, Unavailable
from ferryq.policy.lanes import Head, Take
from ferryq.storage.rings import Ring
from ferryq.storage.rows import Row

if TYPE_CHECKING:
    from ferryq.storage.database import Database

Kinds = Sequence[str] | None
"""The kinds that a worker can handle, or None for all."""


class ClaimLost(StorageError):
    """Another worker has recovered a message, so this one must not commit it."""


class Busy(StorageError):
    """Another transaction holds a lock that a worker needs. It will try again soon."""


class Trouble(Enum):
    """A failure for which no message is to blame."""

    CONFLICT = auto()
    ALLEGED_CONFLICT = auto()  # raised by the user's own code, or on another connection
    OUTAGE = auto()


@dataclass(frozen=True)
class Terms:
    """What a transaction is for."""

    lent: bool = False
    """User code will run in it, and must not be able to end it."""
    isolation: str | None = None
    by_worker: bool = False
    """Senders go first, and a long wait for a lock ends in `Busy`."""
    durable: bool = True
    """False only where a crash may undo the commit without harm."""
    batch_of: str | None = None
    """The queue, for a batch of several messages, whose locks may collide with another's."""
    contended: bool = False
    timeout: float | None = None


OWN = Terms()
WORKERS = Terms(by_worker=True)


@dataclass(frozen=True)
class Claim:
    token: int
    worker: int
    revision: int
    queue: str
    takes: list[Take]
    kinds: Kinds
    limit: int
    byte_limit: int
    durable: bool


def ended_by_user(how: str) -> TransactionError:
    return TransactionError(
        f"{how}: Ferryq commits or rolls back this transaction itself; "
        "return to commit, raise to roll back, and use a savepoint around SQL that may fail"
    )


class Link(ABC):
    def __init__(self, database: "Database", connection: Any) -> None:
        self.database = database
        self.connection = connection
        self.rings: set[Ring] = set()
        """To be rung when the open transaction commits."""
        self.abandoned = False
        self.sending = threading.RLock()
        """Held by a send that joins its transaction, as several tasks' threads may at once."""

    @abstractmethod
    def rows(self, sql: str, /, **params: Any) -> list[Any]: ...

    @abstractmethod
    def run(self, sql: str, /, **params: Any) -> int:
        """Returns the number of rows changed."""

    @abstractmethod
    def run_many(self, sql: str, params: Sequence[Mapping[str, Any]]) -> None: ...

    def value(self, sql: str, /, **params: Any) -> Any:
        rows = self.rows(sql, **params)
        return rows[0][0] if rows else None

    @abstractmethod
    def lock(self, name: str) -> None:
        """Wait for, and hold until the transaction ends, the sole right to `name`."""

    # Transactions

    @property
    @abstractmethod
    def in_transaction(self) -> bool: ...

    @abstractmethod
    def begin(self, terms: Terms) -> None: ...

    @abstractmethod
    def intact(self) -> bool:
        """Whether the lent transaction is still the same one, and healthy."""

    def verify(self) -> None:
        if self.abandoned:
            raise TransactionError(
                "this transaction was rolled back, as its handler outlasted its timeout or a "
                "stopping worker's grace; allow it more time, or move slow work to a plain handler"
            )
        if not self.intact():
            raise ended_by_user("the transaction was ended, or an SQL error in it was swallowed")

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def rollback(self) -> None:
        """Undo the open transaction, if any. It never raises: a broken link is not reused."""

    @abstractmethod
    def abandon(self) -> None:
        """From another thread: roll back, and make every later statement fail."""

    @abstractmethod
    def trouble(self, error: BaseException) -> Trouble | None:
        """Whether a driver's error, met in this transaction, was the database's doing."""

    def blame(self, error: BaseException | None) -> Trouble | None:
        """The same for any error, which an ORM or a handler may have wrapped."""
        for _ in range(10):
            if error is None:
                break
            if trouble := self.trouble(error):
                return trouble
            error = error.__cause__ or error.__context__
        return None

    @contextmanager
    def naming_outages(self) -> Iterator[None]:
        """Around user code, which meets an outage as the driver's own error."""
        try:
            yield
        except Exception as error:
            if isinstance(error, FerryqError) or self.blame(error) is not Trouble.OUTAGE:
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
        self.run("savepoint ferryq")
        try:
            yield
        except BaseException:
            with suppress(StorageError, TransactionError):
                self.run("rollback to savepoint ferryq")
                self.run("release savepoint ferryq")
            raise
        self.run("release savepoint ferryq")

    @abstractmethod
    def reusable(self) -> bool: ...

    @abstractmethod
    def close(self) -> None: ...

    # The hot path, which each database runs in its own fastest way

    @abstractmethod
    def insert_one(self, values: dict[str, Any], revision: int | None, ring: Ring) -> int | None:
        """Store a message and give its key, unless the declarations have left `revision`."""

    @abstractmethod
    def insert_many(self, shared: dict[str, Any], columns: dict[str, Sequence[Any]]) -> None:
        """Store messages in order, given the values that all share and a column for each other."""

    @abstractmethod
    def survey(self, queue: str, kinds: Kinds, depth: int) -> list[Head]:
        """The first `depth` ready messages of each priority."""

    @abstractmethod
    def claim(self, claim: Claim) -> list[Row] | None:
        """Commit a claim. None means that the worker has lapsed or its declarations are old."""

    @abstractmethod
    def acknowledge(self, seqs: list[int], claims: Collection[int]) -> int:
        """Delete those of the rows that are still held under these claims, and count them."""

    @abstractmethod
    def renew(self, worker: int, until: float, query: str = "", /, **params: Any) -> list[Any]:
        """Extend a worker's lease, and run `query` in the same round trip."""

    def catch_up(self) -> None:  # noqa: B027
        """Wait for the transactions that have rung but not yet committed."""
