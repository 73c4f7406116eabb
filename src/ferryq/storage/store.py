"""The seam between an app and its messages: sending, and an operator's verbs."""

from collections.abc import Awaitable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

from ferryq.model.exports import Record
from ferryq.model.rows import Draft, Reply
from ferryq.storage.carrier import Carrier
from ferryq.storage.database import Database
from ferryq.storage.declarations import Declarations
from ferryq.storage.importing import Import
from ferryq.storage.monitor import Monitor
from ferryq.storage.source import Source
from ferryq.storage.spool import Spool
from ferryq.storage.stored_queue import StoredQueue


class Store(Protocol):
    """Where an app keeps its messages. Each verb joins the transaction that its caller is in."""

    database: Database
    carrier: Carrier | None
    """What carries the ready messages, if the database does not."""

    def declare(self, name: str, fields: dict[str, Any]) -> None:
        """Have a queue's or a topic's settings stored for all processes, by the next verb."""

    def declarations(self) -> Declarations:
        """Give what all processes have declared."""

    def source(self, lease: float) -> Source:
        """Make the source of one worker, with connections of its own."""

    def close(self) -> None:
        """Disconnect until the next use."""

    # Sending

    def send(self, name: str, draft: Draft, tx: Any) -> str:
        """Send one message and give its id, also if it was dropped as a duplicate."""

    def send_sharing_commit(self, name: str, draft: Draft) -> Awaitable[str] | None:
        """Send in one commit with others that are under way, or give None if it cannot."""

    def send_many(self, name: str, drafts: Spool, tx: Any) -> tuple[int, int]:
        """Give how many were sent and how many were duplicates."""

    def transaction(self, isolation: str | None) -> AbstractContextManager[Any]:
        """Open a transaction for user code, and give its `tx`."""

    def together(self) -> AbstractContextManager[object]:
        """Have the sends within a block commit together, or with the transaction around them."""

    def replies(self, tokens: list[str]) -> list[Reply]:
        """Give those of the replies that have come."""

    # An operator's verbs

    def queue(self, name: str) -> StoredQueue:
        """Give one queue or topic, to look into or to change."""

    def monitor(self) -> AbstractContextManager[Monitor]:
        """Give a view of all the queues, the workers and their history."""

    def export(self, names: list[str], *, is_whole: bool) -> Iterator[Record]:
        """Read these queues out, with the kept outcomes if they are the whole database."""

    def importing(self) -> AbstractContextManager[Import]:
        """Give what stores an export, all of it or nothing."""

    def erase(self) -> None:
        """Leave no trace of any queue, as between two tests."""
