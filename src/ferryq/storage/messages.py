"""The hot path, which each database runs in its own fastest way."""

from collections.abc import Callable, Collection, Sequence
from functools import cache
from importlib import import_module
from typing import Any, Protocol, cast

from ferryq.model.claims import Head
from ferryq.model.rows import Draft, Row
from ferryq.storage.claim import ClaimRequest
from ferryq.storage.connection import Connection, Kinds
from ferryq.storage.notifications import Notification

Send = tuple[str, Draft]
"""The name of a queue or topic, and what is sent to it."""


class MessageTable(Protocol):
    """The table of messages, as one connection reads and writes it."""

    def insert_one(self, values: dict[str, Any], notification: Notification) -> int:
        """Store a message in the open transaction, and give its key."""

    def insert_many(self, shared: dict[str, Any], columns: dict[str, Sequence[Any]]) -> None:
        """Store messages in order, given the values that all share and a column for each other."""

    def heads(self, queue: str, kinds: Kinds, depth: int) -> list[Head]:
        """Give the first `depth` ready messages of each priority."""

    def claim(self, claim: ClaimRequest) -> list[Row] | None:
        """Commit a claim. None means that the worker has lapsed or its declarations are old."""

    def acknowledge(self, seqs: list[int], claims: Collection[int]) -> int:
        """Delete those of the rows that are still held under these claims, and count them."""

    def acknowledge_all(self, seqs: list[int], claims: Collection[int]) -> None:
        """Delete all the rows, or else raise ClaimLost, by the commit at the latest."""

    def heartbeat(self, worker: int, until: float, queues: list[str]) -> list[Any]:
        """Extend a worker's lease, and give the rows of `maintenance.heartbeat`."""


def message_table(connection: Connection) -> MessageTable:
    """Give the table of messages on a connection to either database."""
    return _table_class(connection.database.dialect)(connection)


@cache
def _table_class(dialect: str) -> Callable[[Connection], MessageTable]:
    # PostgreSQL's driver is optional, and slow to import.
    module = import_module(f"ferryq.storage.{dialect}.messages")
    return cast(Callable[[Connection], MessageTable], module.Messages)
