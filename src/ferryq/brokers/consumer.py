"""The messages that a process holds: received in the background, and locked until completed."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ferryq.brokers.envelope import Envelope
from ferryq.brokers.layout import Lane
from ferryq.errors import FerryqError


class Capacity(NamedTuple):
    """How much of one lane a process may hold, waiting or taken."""

    messages: int
    bytes: int


@dataclass(eq=False, slots=True)
class Delivery:
    lane: Lane
    envelope: Envelope
    redelivered: bool
    handle: Any
    followed: bool = False
    """It came with as many as were asked for, so the broker probably has more."""
    lost: bool = False
    """Its lock is gone, so the broker will deliver it again."""


class Buffer:
    """What is held of one lane. Its owner and the receiving thread may call it at once."""

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.trouble: FerryqError | None = None
        self._lock = threading.Lock()
        self._waiting: deque[Delivery] = deque()
        self._held: set[Delivery] = set()
        self._held_bytes = 0

    def __len__(self) -> int:
        return len(self._waiting)

    def room(self) -> Capacity:
        return Capacity(
            self.capacity.messages - len(self._held), self.capacity.bytes - self._held_bytes
        )

    def add(self, delivery: Delivery) -> None:
        with self._lock:
            self._held.add(delivery)
            self._held_bytes += len(delivery.envelope.body)
            self._waiting.append(delivery)

    def take(self, count: int) -> list[Delivery]:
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
    """Only `catch_up` and `close` block. Any thread may call it, in the process that made it."""

    def __init__(
        self, lanes: Iterable[Lane], on_arrival: Callable[[], object], capacity: Capacity
    ) -> None:
        self._buffers = {lane: Buffer(capacity) for lane in lanes}
        self._on_arrival = on_arrival
        self._closing = threading.Event()

    def waiting(self, queue: str, level: str) -> int:
        return len(self._buffers[Lane(queue, level)])

    def take(self, queue: str, level: str, count: int) -> list[Delivery]:
        """Up to `count` waiting messages, which stay locked until they are completed."""
        return self._buffers[Lane(queue, level)].take(count)

    def complete(self, deliveries: Iterable[Delivery]) -> None:
        """Settle in the background. A message whose lock was lost is delivered again."""
        for lane, group in _by_lane(deliveries).items():
            self._complete(lane, group)

    def settling(self, lane: Lane) -> int:
        """How much of a lane's room is taken by completed messages, if settling them is slow."""
        return 0

    def catch_up(self) -> None:  # noqa: B027
        """Wait for what the broker has already delivered, if its depth no longer counts that."""

    @property
    def trouble(self) -> FerryqError | None:
        """Why some lane is not receiving just now. The consumer keeps trying regardless."""
        return next((buffer.trouble for buffer in self._buffers.values() if buffer.trouble), None)

    @abstractmethod
    def close(self) -> None:
        """Finish settling what was completed, and give the rest back to the broker."""

    @abstractmethod
    def _complete(self, lane: Lane, deliveries: list[Delivery]) -> None: ...


def _by_lane(deliveries: Iterable[Delivery]) -> dict[Lane, list[Delivery]]:
    groups: dict[Lane, list[Delivery]] = {}
    for delivery in deliveries:
        groups.setdefault(delivery.lane, []).append(delivery)
    return groups
