"""The messages that a process holds: received in the background, and locked until completed."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ferryq.brokers.envelope import Envelope
from ferryq.brokers.layout import Entity
from ferryq.errors import FerryqError


class Capacity(NamedTuple):
    """How much of one entity a process may hold, waiting or taken."""

    messages: int
    bytes: int


@dataclass(eq=False, slots=True)
class Delivery:
    """A message as the broker delivered it, with the client's `handle` for settling it."""

    entity: Entity
    envelope: Envelope
    redelivered: bool
    handle: Any
    followed: bool = False
    """It came with as many as were asked for, so the broker probably has more."""
    lost: bool = False
    """Its lock is gone, so the broker will deliver it again."""


class Buffer:
    """The deliveries that are held of one entity. Its owner and its reader may call it at once."""

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.error: FerryqError | None = None
        self._lock = threading.Lock()
        self._waiting: deque[Delivery] = deque()
        self._held: set[Delivery] = set()
        self._held_bytes = 0

    def __len__(self) -> int:
        return len(self._waiting)

    def room(self) -> Capacity:
        """Tell how much more may be held."""
        return Capacity(
            self.capacity.messages - len(self._held), self.capacity.bytes - self._held_bytes
        )

    def add(self, delivery: Delivery) -> None:
        """Hold a new delivery, which waits to be taken."""
        with self._lock:
            self._held.add(delivery)
            self._held_bytes += len(delivery.envelope.body)
            self._waiting.append(delivery)

    def take(self, count: int) -> list[Delivery]:
        """Take up to `count` waiting deliveries, which stay held."""
        with self._lock:
            return [self._waiting.popleft() for _ in range(min(count, len(self._waiting)))]

    def remove(self, deliveries: Iterable[Delivery]) -> None:
        """Stop holding these, which have been taken and settled."""
        with self._lock:
            removed = self._held.intersection(deliveries)
            self._held -= removed
            self._held_bytes -= sum(len(delivery.envelope.body) for delivery in removed)

    def lose(self, deliveries: Sequence[Delivery]) -> None:
        """Stop holding these, waiting or taken: the broker will deliver them again."""
        for delivery in deliveries:
            delivery.lost = True
        self.remove(deliveries)
        with self._lock:
            self._waiting = deque(each for each in self._waiting if each in self._held)


class Consumer(ABC):
    """Holds deliveries for any thread of its process. Only `catch_up` and `close` block."""

    def __init__(
        self, entities: Iterable[Entity], on_arrival: Callable[[], object], capacity: Capacity
    ) -> None:
        self._buffers = {entity: Buffer(capacity) for entity in entities}
        self._on_arrival = on_arrival
        self._closing = threading.Event()

    def waiting(self, entity: Entity) -> int:
        """Count the deliveries of one entity that have not been taken."""
        return len(self._buffers[entity])

    def take(self, entity: Entity, count: int) -> list[Delivery]:
        """Take up to `count` waiting messages, which stay locked until they are completed."""
        return self._buffers[entity].take(count)

    def complete(self, deliveries: Iterable[Delivery]) -> None:
        """Settle in the background. A message whose lock was lost is delivered again."""
        groups: dict[Entity, list[Delivery]] = {}
        for delivery in deliveries:
            groups.setdefault(delivery.entity, []).append(delivery)
        for entity, group in groups.items():
            self._complete(entity, group)

    def settling(self, entity: Entity) -> int:
        """Count an entity's completed messages that the broker has yet to be told of."""
        return 0

    def catch_up(self) -> None:  # noqa: B027
        """Wait for what the broker has already delivered, if its depth no longer counts that."""

    @property
    def error(self) -> FerryqError | None:
        """Why some entity is not receiving just now. The consumer keeps trying regardless."""
        return next((buffer.error for buffer in self._buffers.values() if buffer.error), None)

    @abstractmethod
    def close(self) -> None:
        """Finish settling what was completed, and give the rest back to the broker."""

    @abstractmethod
    def _complete(self, entity: Entity, deliveries: list[Delivery]) -> None: ...
