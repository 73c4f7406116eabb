"""A database: its connections, its transactions and its clock."""

import os
import re
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from ferryq.errors import ConfigError, StorageError
from ferryq.storage.link import OWN, Link, Terms
from ferryq.storage.rings import Bell

SCHEMA_VERSION = 1
MOST_IDLE = 16


@dataclass
class Loan:
    """A transaction in which user code is running, and which that code's sends join."""

    link: Link
    open: bool = True


@dataclass
class Skew:
    """By how much a test has advanced the clock."""

    seconds: float = 0.0


_loans: ContextVar[tuple[Loan, ...]] = ContextVar("ferryq_loans", default=())
opened: "weakref.WeakSet[Database]" = weakref.WeakSet()
_barred: dict[object, str] = {}
patient = ContextVar("ferryq_patient", default=True)


class Database(ABC):
    dialect: ClassVar[Literal["sqlite", "postgres"]]
    single_writer: ClassVar[bool]

    def __init__(self, location: str, label: str) -> None:
        self.location = location
        self.label = label
        """The location, fit to be shown: it holds no password."""
        self.skew = Skew()
        self.worker: int | None = None
        self._idle: list[Link] = []
        self._setup = threading.RLock()
        opened.add(self)

    @abstractmethod
    def now(self) -> float:
        """The time on the database's host, which every process therefore agrees on."""

    @abstractmethod
    def connect(self) -> Link:
        """A new link, with the schema in place."""

    @abstractmethod
    def borrow(self, connection: Any) -> AbstractContextManager[Link]:
        """A link over the caller's own connection, in the caller's transaction."""

    @abstractmethod
    def beside(self, link: Link) -> AbstractContextManager[Link]:
        """A link for Ferryq's own bookkeeping that cannot end up waiting for `link`."""

    @abstractmethod
    def listen(self) -> Bell: ...

    @abstractmethod
    def _reopened(self) -> "Database": ...

    @abstractmethod
    def identity(self) -> object:
        """The same for every path, host name and pooler that leads here. It creates nothing."""

    def twin(self) -> "Database":
        """The same database and clock, with connections of its own."""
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
        """Workers do their own waiting."""
        return self.worker is None and patient.get()

    def lease_end(self, worker: int, recorded: float) -> float:
        return recorded

    def evict(self, link: Link, worker: int) -> None:  # noqa: B027
        """End whatever a departed worker still has open."""

    def rest(self) -> float:
        """For how long workers should now leave the database to the application."""
        return 0.0

    def acquire(self) -> Link:
        while self._idle:
            try:
                link = self._idle.pop()
            except IndexError:
                break
            if link.reusable():
                return link
            link.close()
        return self.connect()

    def release(self, link: Link) -> None:
        if is_open := link.in_transaction:
            link.rollback()
            is_open = link.in_transaction
        if len(self._idle) < MOST_IDLE and not is_open:
            self._idle.append(link)
        else:
            self.discard(link)

    def discard(self, link: Link) -> None:
        link.close()

    @contextmanager
    def link(self) -> Iterator[Link]:
        """For reading: the transaction that the caller is in, or else a link of its own."""
        if current := self.current():
            yield current
            return
        link = self.acquire()
        try:
            yield link
        finally:
            self.release(link)

    @contextmanager
    def transaction(self, terms: Terms = OWN) -> Iterator[Link]:
        """For writing: the transaction that the caller is in, or else a new one."""
        with self.link() as link, atomically(link, terms):
            yield link

    def loan(self) -> Loan | None:
        for loan in _loans.get():
            if loan.open and loan.link.database.location == self.location:
                return loan
        return None

    def current(self) -> Link | None:
        """The transaction on this database that the calling code is running in."""
        loan = self.loan() if _loans.get() else None
        return loan.link if loan else None

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for link in idle:
            link.close()

    def forked(self) -> None:
        """In a new child process: forget the parent's connections, without touching them."""
        self._idle, self._setup = [], threading.RLock()

    def check_version(self, found: int) -> None:
        if found != SCHEMA_VERSION:
            raise StorageError(
                f"{self.label} has Ferryq's schema version {found}, from a newer release than "
                f"this one (version {SCHEMA_VERSION}); upgrade Ferryq"
            )


@contextmanager
def atomically(link: Link, terms: Terms = OWN) -> Iterator[None]:
    """All or nothing: a transaction, or a savepoint within the one that is open."""
    if link.in_transaction:
        with link.savepoint():
            yield
        return
    try:
        link.begin(terms)
        yield
        link.commit()
    except BaseException:
        link.rollback()
        raise


@contextmanager
def lending(link: Link) -> Iterator[None]:
    """Make `link` the transaction that this thread's or task's sends join."""
    loan = Loan(link)
    try:
        _loans.set((loan, *_open_loans()))
        yield
    finally:
        # Copies of the context may outlive the loan, and a framework may end it in one of them.
        loan.open = False
        _loans.set(_open_loans())


@contextmanager
def impatiently() -> Iterator[None]:
    """For those, such as probes, that must report an outage rather than wait for its end."""
    token = patient.set(False)
    try:
        yield
    finally:
        patient.reset(token)


def _open_loans() -> tuple[Loan, ...]:
    return tuple(loan for loan in _loans.get() if loan.open)


def schema() -> str:
    return Path(__file__).with_name("schema.sql").read_text("utf-8")


def tables() -> set[str]:
    return set(re.findall(r"create table (\w+)", schema()))


def _after_fork() -> None:
    _loans.set(())
    for database in opened:
        database.forked()


os.register_at_fork(after_in_child=_after_fork)
