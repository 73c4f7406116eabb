"""An app's messages in its database, and on a broker if it has one."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from ferryq.model.exports import Record
from ferryq.model.rows import Draft, Reply
from ferryq.storage import counting, migrations, replies, sender
from ferryq.storage.access import Access
from ferryq.storage.carrier import Carrier
from ferryq.storage.coordinator import Coordinator
from ferryq.storage.database import Database, user_transaction
from ferryq.storage.database_source import DatabaseSource
from ferryq.storage.declarations import Declarations, change
from ferryq.storage.exporting import Export
from ferryq.storage.importing import Import
from ferryq.storage.monitor import Monitor
from ferryq.storage.shared_commits import SharedCommits
from ferryq.storage.source import Source
from ferryq.storage.spool import Spool
from ferryq.storage.stored_queue import StoredQueue

# A worker may be running while a test's database is emptied.
NEVER_ERASED = {"ferryq_meta", "ferryq_workers"}


class DatabaseStore:
    """The `Store` of a database."""

    def __init__(
        self,
        database: Database,
        make_carrier: Callable[[Access], Carrier] | None = None,
        ambient: Callable[[], Any] = lambda: None,
    ) -> None:
        self.database, self.access = database, Access(database, ambient)
        self.carrier = self.access.carrier = make_carrier(self.access) if make_carrier else None
        self._shared_commits = SharedCommits(partial(sender.send_together, self.access))

    def declare(self, name: str, fields: dict[str, Any]) -> None:
        self.access.catalog.declare(name, fields)

    def declarations(self) -> Declarations:
        return self.access.declarations()

    def source(self, lease: float) -> Source:
        source = DatabaseSource(Coordinator(self.database.twin(), lease, self.access.catalog))
        return self.carrier.source(source) if self.carrier else source

    def close(self) -> None:
        if self.carrier:
            self.carrier.close()
        self.database.close()

    # Sending

    def send(self, name: str, draft: Draft, tx: Any) -> str:
        return sender.send(self.access, name, draft, tx, self._shared_commits)

    def send_sharing_commit(self, name: str, draft: Draft) -> Awaitable[str] | None:
        # An id may have to wait for another transaction, and all who share its commit would too.
        may_wait = draft.given_id and not self.database.single_writer
        return None if may_wait or self.carrier else self._shared_commits.asend(name, draft)

    def send_many(self, name: str, drafts: Spool, tx: Any) -> tuple[int, int]:
        return sender.send_many(self.access, name, drafts, tx)

    @contextmanager
    def transaction(self, isolation: str | None) -> Iterator[Any]:
        with self.access.reading() as connection, user_transaction(connection, isolation) as tx:
            yield tx
        sender.committed(self.access)

    def together(self) -> AbstractContextManager[object]:
        in_a_frameworks = not self.database.current() and self.access.ambient() is not None
        return self.access.writing() if in_a_frameworks else self.transaction(None)

    def replies(self, tokens: list[str]) -> list[Reply]:
        with self.access.reading() as connection:
            return replies.read(connection, tokens)

    # An operator's verbs

    def queue(self, name: str) -> StoredQueue:
        return StoredQueue(self.access, name)

    @contextmanager
    def monitor(self) -> Iterator[Monitor]:
        with self.access.reading() as connection, counting.by_index(connection):
            yield Monitor(connection, self.access)

    def export(self, names: list[str], *, is_whole: bool) -> Iterator[Record]:
        with self.access.reading() as connection:
            declarations = self.access.catalog.current(connection)
            yield from Export(connection, declarations, names, is_whole=is_whole)

    @contextmanager
    def importing(self) -> Iterator[Import]:
        with self.access.writing() as connection:
            yield Import(connection, self.access.catalog)

    def erase(self) -> None:
        with self.access.writing() as connection:
            for table in migrations.tables(self.database.dialect) - NEVER_ERASED:
                connection.run_script(f"delete from {{schema}}.{table};")
            change(connection, {})
