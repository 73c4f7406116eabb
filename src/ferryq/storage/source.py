"""The seam between a worker and its messages, whatever carries them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from ferryq.model.claims import Allowance, Head, Take
from ferryq.model.rows import Failure, Reply, Row
from ferryq.storage.connection import Kinds
from ferryq.storage.coordinator import Coordinator
from ferryq.storage.database import Database
from ferryq.storage.maintenance import HeartbeatAnswer
from ferryq.storage.notifications import Listener
from ferryq.storage.ready_messages import ReadyMessages


@dataclass(frozen=True)
class Interest:
    """What a worker takes of one queue, for a source that must receive before it is asked."""

    kinds: Kinds
    at_once: int
    """How many messages its slots can be working on."""
    priorities: Callable[[], frozenset[int]]
    """Those that it serves just now."""


@dataclass
class Outcomes:
    """How some claimed rows of one queue ended, outside a batch's own commit."""

    handled: list[Row] = field(default_factory=list)
    replies: list[Reply] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    released: list[Row] = field(default_factory=list)
    cancelled: set[int] = field(default_factory=set)
    """The keys of the handled and failed rows that `settle` found to have been cancelled."""


class Source(Protocol):
    """Where one worker's messages come from, and how it settles them."""

    coordinator: Coordinator
    database: Database
    ready: ReadyMessages
    """The messages that the database holds. Only those have tenants, order keys and limits."""
    claims_with_commits: bool
    """Whether a batch's commit can take the next claim along."""

    def listen(self, interests: Mapping[str, Interest]) -> Listener:
        """Start listening for new messages, given what the worker takes of each queue."""

    def heartbeat(self, queues: list[str]) -> HeartbeatAnswer:
        """Renew the lease, and look for whatever a notification may have failed to tell."""

    def promote(self, queue: str) -> float | None:
        """Make ready what has waited for its time or its order key. Give when to do so next."""

    def exhausted(self) -> bool:
        """Tell a drain that finds no heads whether nothing more is on its way."""

    def close(self) -> None:
        """Close the worker's connections."""

    # Claiming

    def heads(self, queue: str, kinds: Kinds, depth: int) -> list[Head]:
        """Give the first `depth` ready messages of each priority."""

    def allowance(self, queue: str) -> Allowance:
        """Tell how many rows the worker may claim."""

    def claim(
        self, queue: str, takes: list[Take], kinds: Kinds, limit: int, room: int, *, durable: bool
    ) -> list[Row]:
        """Claim up to `limit` rows, stopping once their bodies fill `room` bytes."""

    def save(self, queue: str, row: Row) -> None:
        """Store a claimed row's progress and crash count."""

    # Settling. The `Transaction` of a batch comes back here as the connection that it is.

    def unhandled(
        self, transaction: Any, queue: str, rows: list[Row], *, pipelined: bool
    ) -> list[Row]:
        """In a batch's transaction, before its handlers, give the rows that they must handle."""

    def record(self, transaction: Any, queue: str, rows: list[Row], answers: list[Reply]) -> None:
        """In a batch's transaction, after its handlers, record that the rows have been handled."""

    def confirm(self, queue: str, rows: list[Row]) -> None:
        """Finish settling a batch's rows once it has committed."""

    def settle(self, outcomes: Mapping[str, Outcomes]) -> None:
        """Store how rows ended outside a batch's commit. It is safe to repeat after any failure."""
