"""What an app keeps its messages in. A broker's store overrides what differs."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from ferryq.errors import CommitUnknown, StorageError
from ferryq.storage import counting, sending
from ferryq.storage.database import Database, atomically
from ferryq.storage.declarations import Catalog, Declarations
from ferryq.storage.link import Link
from ferryq.storage.rows import Draft
from ferryq.storage.source import Source

if TYPE_CHECKING:
    from ferryq.storage.grouping import Grouping

T = TypeVar("T")

RETRY_FOR = 30.0


class Store:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.catalog = Catalog()

    def source(self, lease: float) -> Source:
        """For one worker, with connections of its own."""
        return Source(self.database.twin(), lease)

    def close(self) -> None:
        self.database.close()

    def declarations(self) -> Declarations:
        with self.database.link() as link:
            return self.catalog.current(link)

    @contextmanager
    def reading(self) -> Iterator[Link]:
        with self.database.link() as link:
            self.catalog.flush(link)
            yield link

    @contextmanager
    def writing(self) -> Iterator[Link]:
        with self.reading() as link, atomically(link):
            yield link

    def census(self, link: Link, queues: list[str]) -> dict[str, counting.Tally]:
        return counting.census(link, queues)

    def send(self, name: str, draft: Draft, tx: Any) -> str:
        """Gives the message's id, also if it was dropped as a duplicate."""
        return self._through(tx, lambda link: self.send_within(link, name, draft))

    def may_group(self, draft: Draft) -> bool:
        """An id may have to wait for another transaction, and a whole group would wait with it."""
        return not draft.id

    @cached_property
    def grouping(self) -> "Grouping":
        from ferryq.storage.grouping import Grouping  # and with it asyncio, which is slow to load

        return Grouping(self._send_together)

    def _send_together(self, sends: list[tuple[str, Draft]]) -> list[str]:
        def write(link: Link) -> list[str]:
            self.catalog.flush(link)
            with atomically(link) if sends[1:] else nullcontext():
                return [self.send_within(link, name, draft) for name, draft in sends]

        return self._alone(write)

    def send_within(self, link: Link, name: str, draft: Draft) -> str:
        declarations = self.catalog.cached(link)
        if sending.needs_one_statement(declarations, name, draft) and (
            id := sending.write_one(link, declarations, name, draft, checked=True)
        ):
            return id
        with self._indivisibly(link):
            _, id = self.write(link, self.catalog.current(link), name, [draft])
        return id or ""

    def send_many(self, name: str, chunks: Iterable[list[Draft]], tx: Any) -> tuple[int, int]:
        """Gives how many were sent and how many were duplicates. `chunks` must be repeatable."""

        def write(link: Link) -> tuple[int, int]:
            self.catalog.flush(link)
            total = repeats = 0
            with self._indivisibly(link):
                declarations = self.catalog.current(link)
                for chunk in chunks:
                    total += len(chunk)
                    repeats += self.write(link, declarations, name, chunk)[0]
            return total - repeats, repeats

        return self._through(tx, write)

    def write(
        self, link: Link, declarations: Declarations, name: str, drafts: list[Draft]
    ) -> tuple[int, str | None]:
        """Gives the number of duplicates, and the id if there is one draft."""
        return sending.write(link, declarations, name, drafts)

    def committed(self) -> None:
        """After the commit of `app.transaction()`."""

    def require(self, feature: str) -> None:
        """Refuse by name what this store cannot support."""

    def forget(self, subscription: str) -> None:
        """Before a subscription is removed from the declarations."""

    def _indivisibly(self, link: Link) -> AbstractContextManager[None]:
        # On PostgreSQL an error ends the whole transaction anyway, and savepoints are costly.
        needless = link.in_transaction and not self.database.single_writer
        return nullcontext() if needless else atomically(link)

    def _through(self, tx: Any, write: Callable[[Link], T]) -> T:
        """Write in the transaction that is given or open, or else alone."""
        current = self.database.current()
        if current and (tx is None or tx is current.connection):
            with current.sending:
                current.verify()
                return write(current)
        if tx is None:
            return self._alone(write)
        with self.database.borrow(tx) as link:
            return write(link)

    def _alone(self, write: Callable[[Link], T]) -> T:
        deadline = None
        while True:
            link = self.database.acquire()
            try:
                return write(link)
            except CommitUnknown:
                raise
            except StorageError as error:
                deadline = deadline or time.monotonic() + RETRY_FOR
                passing = not self.database.single_writer and link.blame(error)
                if not passing or time.monotonic() > deadline:
                    raise
            finally:
                self.database.release(link)
