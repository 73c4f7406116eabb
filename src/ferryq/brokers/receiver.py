"""What one worker holds of one queue: waiting by priority, claimed, or to be parked.

A broker pushes only as much as the worker has room for, so an urgent level can run dry here for an
instant while it still has a backlog there. Less urgent work must not slip in then. So the receiver
counts the messages that it expects of each entity, and a claim waits briefly for those.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from time import monotonic
from typing import NamedTuple

from ferryq.brokers import packing
from ferryq.brokers.base import Broker
from ferryq.brokers.consumer import Capacity, Delivery
from ferryq.brokers.declared import own_layout
from ferryq.brokers.layout import Entity
from ferryq.brokers.packing import DeliveredRow
from ferryq.model import limits
from ferryq.model.claims import Head
from ferryq.model.rows import Row
from ferryq.storage.declarations import Declarations
from ferryq.storage.source import Interest

HELD_PER_RUNNING = 4
LEAST_HELD, MOST_HELD = 32, 2000
CONNECT_SECONDS = 3.0
# A longer gap between two looks means that the process stood still, and could receive nothing.
LOOK_EVERY, LONGEST_GAP = 0.01, 0.05


@dataclass(slots=True, eq=False)
class Window:
    """Counts one entity's messages, from those that are expected to those that are claimed."""

    entity: Entity
    expected: int
    held: int = 0
    claimed: int = 0


@dataclass(slots=True, eq=False)
class Held:
    """A send that the worker has received and has not settled."""

    row: DeliveredRow
    window: Window
    deliveries: list[Delivery]
    """There are several if it was published twice, or delivered again while it was held."""
    looks_new: bool = False
    """It had no receipt when it was claimed, and no batch has tried to insert one since."""


class HeldCounts(NamedTuple):
    """What a worker holds of one level, as it reports it for the statistics."""

    waiting: int
    claimed: int
    age: int
    """The whole seconds for which the oldest of them has been ready."""


class Receiver:
    """Consumes the entities of one queue that a worker serves. Any thread may call it."""

    def __init__(
        self,
        broker: Broker,
        declarations: Declarations,
        queue: str,
        interest: Interest,
        depths: dict[Entity, int],
        on_arrival: Callable[[], None],
    ) -> None:
        self.queue, self.declarations = queue, declarations
        self.layout = own_layout(declarations, queue)
        self._kinds, self._priorities = interest.kinds, interest.priorities()
        self._routes = broker.return_routes(self.layout.entities())
        self._wanted = self._entities_for(self._priorities)
        self._refill_seconds, self._on_arrival = broker.refill_seconds, on_arrival
        self._lock, self._arrived = threading.RLock(), threading.Event()
        self._by_token: dict[str, Held] = {}
        self._waiting: defaultdict[int, deque[Held]] = defaultdict(deque)
        self._claimed: dict[int, Held] = {}
        self._to_park: list[Held] = []
        self._new_priorities: set[int] = set()
        self._windows = {entity: Window(entity, depths.get(entity, 0)) for entity in self._wanted}
        self.capacity = max(
            LEAST_HELD, interest.at_once + 1, min(HELD_PER_RUNNING * interest.at_once, MOST_HELD)
        )
        room = limits.CLAIMED_BYTES // 2 // len(self.layout.entities())
        self.consumer = broker.consume(self._windows, self._announce, Capacity(self.capacity, room))
        self._connected_by = monotonic() + CONNECT_SECONDS

    def follow(self, declarations: Declarations, priorities: frozenset[int]) -> bool:
        """Take note of pauses and hours. Give False if it must be replaced to follow them."""
        with self._lock:
            self.declarations = declarations
            if priorities != self._priorities:
                self._priorities, self._wanted = priorities, self._entities_for(priorities)
                waiting, self._waiting = self._waiting, defaultdict(deque)
                for of_one_priority in waiting.values():
                    self._enqueue(of_one_priority)
            same_entities = self._wanted == list(self._windows)
            same_layout = own_layout(declarations, self.queue) == self.layout
            return bool(self._claimed) or (same_entities and same_layout)

    def _entities_for(self, priorities: frozenset[int]) -> list[Entity]:
        return self.layout.entities_for(priorities) + self._routes if priorities else []

    # Receiving

    def _announce(self) -> None:
        self._arrived.set()
        self._on_arrival()

    def new_priorities(self) -> set[int]:
        """Give the priorities of the messages that have arrived since the last call."""
        with self._lock:
            self._receive()
            arrived, self._new_priorities = self._new_priorities, set()
            return arrived

    def _receive(self) -> None:
        if not self._arrived.is_set():
            return
        self._arrived.clear()
        for window in self._windows.values():
            if deliveries := self.consumer.take(window.entity, self.capacity):
                remaining = window.expected - len(deliveries)
                window.expected = max(int(deliveries[-1].followed), remaining)
                self._enqueue(filter(None, (self._hold(window, each) for each in deliveries)))

    def _hold(self, window: Window, delivery: Delivery) -> Held | None:
        if known := self._by_token.get(delivery.envelope.token):
            known.deliveries.append(delivery)
            return None
        row = packing.row_of(self.declarations, self.queue, delivery.envelope)
        # It may have killed its last worker, which is just what a lapsed claim tells of a row.
        row.crashes = int(delivery.redelivered)
        window.held += 1
        held = self._by_token[row.token] = Held(row, window, [delivery])
        return held

    def _enqueue(self, arrivals: Iterable[Held]) -> None:
        """Queue what this worker can run. The rest is to be parked, so that it blocks nothing."""
        for held in arrivals:
            row = held.row
            unserved = row.priority not in self._priorities and held.window.entity in self._wanted
            unknown = self._kinds is not None and row.kind not in self._kinds
            if row.crashes or row.fault or unserved or unknown:
                self._to_park.append(held)
            else:
                self._waiting[row.priority].append(held)
                self._new_priorities.add(row.priority)

    def _await_refill(self, window: Window) -> None:
        """Give an entity that has run dry the time to bring what is expected of it."""
        looked_at = monotonic()
        left = max(self._connected_by - looked_at, self._refill_seconds)
        unsettled = self.consumer.settling(window.entity)
        while True:
            if (fewer := self.consumer.settling(window.entity)) < unsettled:  # It is making room.
                left, unsettled = max(left, self._refill_seconds), fewer
            with self._lock:
                self._receive()
                has_waiting, is_full = window.held > window.claimed, window.held >= self.capacity
                if has_waiting or is_full or not window.expected:
                    return
                if left <= 0:
                    window.expected = 0
                    return
            self._arrived.wait(min(left, LOOK_EVERY))
            left -= min(monotonic() - looked_at, LONGEST_GAP)
            looked_at = monotonic()

    def await_backlog(self) -> None:
        """Wait briefly until each entity that has a backlog has delivered some of it."""
        for window in self._windows.values():
            self._await_refill(window)
        self._connected_by = 0.0

    # Claiming

    def heads(self, depth: int) -> list[Head]:
        """Give the first `depth` waiting messages of each priority."""
        self.await_backlog()
        with self._lock:
            return [
                Head(priority, held.row.seq, held.row.ready_at, False)
                for priority, waiting in self._waiting.items()
                for held in _with_expected(waiting, depth)
            ]

    def top(self) -> int | None:
        """Give the highest priority that is served and has a message waiting."""
        with self._lock:
            return max(filter(self._waiting.get, self._priorities), default=None)

    def claimable(self) -> int:
        """Tell how many more may be claimed. A level that was all claimed would look empty."""
        used = (it.claimed + self.consumer.settling(it.entity) for it in self._windows.values())
        return max(0, self.capacity - 1 - max(used, default=0))

    def claim(self, priority: int, most: int, room: int) -> list[Row]:
        """Claim up to `most` messages of a priority, until their bodies fill `room` bytes."""
        rows: list[Row] = []
        entities = self.layout.entities_for([priority])
        while len(rows) < most and room > 0:
            for window in filter(None, map(self._windows.get, entities)):
                self._await_refill(window)
            with self._lock:
                if not (waiting := self._waiting.get(priority)):
                    break
                while waiting and len(rows) < most and room > 0:
                    held = waiting.popleft()
                    if all(delivery.lost for delivery in held.deliveries):
                        self._drop(held)
                        continue
                    held.window.claimed += 1
                    self._claimed[held.row.seq] = held
                    rows.append(held.row)
                    room -= len(held.row.body)
        return rows

    def to_park(self) -> list[Held]:
        """Give the messages that were redelivered, or that this worker cannot run."""
        with self._lock:
            return self._to_park.copy()

    def unsettled(self, rows: Iterable[Row]) -> list[Held]:
        """Give those of some claimed rows that the broker delivered and still holds locked."""
        delivered = (row for row in rows if isinstance(row, DeliveredRow))
        return [held for row in delivered if (held := self._claimed.get(row.seq))]

    # Settling

    def release(self, released: list[Held]) -> None:
        """Put claimed messages back among the waiting ones, in their former order."""
        with self._lock:
            for held in released:
                del self._claimed[held.row.seq]
                held.window.claimed -= 1
            touched = {held.row.priority for held in released}
            waiting = [held for priority in touched for held in self._waiting.pop(priority, ())]
            self._enqueue(sorted(released + waiting, key=lambda held: held.row.seq))

    def complete(self, settled: list[Held]) -> None:
        """Tell the broker that it may delete these messages."""
        with self._lock:
            self._receive()
            for held in settled:
                window = held.window
                if self._claimed.pop(held.row.seq, None):
                    window.claimed -= 1
                if window.held + window.expected == self.capacity:
                    window.expected += 1  # An entity that has filled its window probably has more.
                self._drop(held)
            self._to_park = [it for it in self._to_park if self._by_token.get(it.row.token) is it]
            self.consumer.complete([each for held in settled for each in held.deliveries])

    def _drop(self, held: Held) -> None:
        del self._by_token[held.row.token]
        held.window.held -= 1

    def counts(self, now: float) -> dict[str, HeldCounts]:
        """Count what is held of each level."""
        with self._lock:
            everything = list(self._by_token.values())

        def counted(window: Window) -> HeldCounts:
            since = min((it.row.ready_at for it in everything if it.window is window), default=now)
            waiting = window.held - window.claimed
            return HeldCounts(waiting, window.claimed, max(0, int(now - since)))

        return {it.entity.level: counted(it) for it in self._windows.values() if it.held}

    def exhausted(self, depths: dict[Entity, int]) -> bool:
        """Tell whether nothing waits here or on the broker, whose `depths` were just read."""
        if any(depths.get(entity) for entity in self._wanted):
            return False
        self.consumer.catch_up()
        with self._lock:
            self._arrived.set()
            self._receive()
            return not self._to_park and self.top() is None


def _with_expected(waiting: deque[Held], depth: int) -> list[Held]:
    """Give the first messages. The last is repeated for those on their way, for aging to see."""
    first = list(islice(waiting, depth))
    coming = min(depth - len(first), first[-1].window.expected) if first else 0
    return first + first[-1:] * coming
