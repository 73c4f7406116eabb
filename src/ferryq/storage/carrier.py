"""How a store hands its messages to a broker, without knowing anything of brokers."""

from collections.abc import Collection, Mapping
from typing import Protocol

from ferryq.model.rows import Draft
from ferryq.storage.connection import Connection
from ferryq.storage.counting import Tally
from ferryq.storage.database_source import DatabaseSource
from ferryq.storage.send_plan import Outbound, SendPlan, SendResult
from ferryq.storage.source import Source


class Carrier(Protocol):
    """Carries a store's ready messages outside its database. The rest stay in the database."""

    def source(self, parked: DatabaseSource) -> Source:
        """Give a worker's source, which serves the database's messages beside the carrier's."""

    def publish(self, name: str, draft: Draft) -> str | None:
        """Send outside any transaction and give the id, or give None if it must be written."""

    def pack(self, plan: SendPlan, name: str, drafts: list[Draft]) -> list[Outbound | None]:
        """Give each draft's entry for the outbox, or None if it stays in the database."""

    def wrote(self, name: str, result: SendResult) -> None:
        """Note what this thread has just stored of the drafts that were packed."""

    def committed(self) -> None:
        """Pass on what this thread has written, now that it has committed."""

    def require(self, feature: str) -> None:
        """Refuse by name a feature that the carrier cannot support."""

    def count(self, connection: Connection, tallies: Mapping[str, Tally]) -> None:
        """Add the messages that it carries to each queue's tally."""

    def provision(self, names: Collection[str]) -> list[str]:
        """Create what these queues and topics need, and give the names of those entities."""

    def check_provisioned(self, name: str) -> None:
        """Raise if it is certain that a send to this queue would have nowhere to go."""

    def has_unrelayed(self) -> bool:
        """Tell whether the outbox holds a send."""

    def unsubscribe(self, subscription: str) -> None:
        """Remove a subscription that is still declared, with the messages that it holds."""

    def erase(self, queue: str) -> None:
        """Remove a queue that is still declared, with the messages that it holds."""

    def close(self) -> None:
        """Disconnect until the next use."""
