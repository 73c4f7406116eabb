"""What one worker holds of one queue: waiting by priority, out with its slots, or to be parked.

A broker pushes only as much as the worker has room for, so an urgent lane can run dry here for a
moment while it still has a backlog there. Less urgent work must not slip in then. So each lane
keeps count of the messages that it expects, and a claim waits briefly for those.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count, islice
from time import monotonic
from typing import NamedTuple

from ferryq import limits
from ferryq.brokers import packing
from ferryq.brokers.base import Broker
from ferryq.brokers.consumer import Capacity, Delivery
from ferryq.brokers.declared import own_layout
from ferryq.brokers.layout import Lane
from ferryq.policy.lanes import Head
from ferryq.storage.declarations import Declarations
from ferryq.storage.rows import Row
from ferryq.storage.source import Interest

FIRST_SEQ = 2**62
"""Above any key of the database's, so that within a priority parked messages go first."""
HELD_PER_RUNNING = 4
LEAST_HELD, MOST_HELD = 32, 2000
CONNECT_SECONDS = 3.0

_seqs = count(FIRST_SEQ)


@dataclass(slots=True, eq=False)
class Held:
    row: Row
    token: str
    flow: "Flow"
    deliveries: list[Delivery]
    """Several if it was published twice, or delivered again while it was held."""


@dataclass(slots=True, eq=False)
class Flow:
    """How one lane's messages are coming."""

    lane: Lane
    expected: int
    held: int = 0
    out: int = 0


class Holding(NamedTuple):
    waiting: int
    out: int
    waited: int
    """In whole seconds, by the oldest of them all."""


class Inbox:
    """Any thread may call it."""

    def __init__(
        self,
        broker: Broker,
        declarations: Declarations,
        queue: str,
        interest: Interest,
        depths: dict[Lane, int],
        on_arrival: Callable[[], None],
    ) -> None:
        self.queue, self.declarations = queue, declarations
        self.layout = own_layout(declarations, queue)
        self._kinds, self._priorities = interest.kinds, interest.priorities()
        self._wanted = self.layout.lanes_for(self._priorities)
        self._patience, self._on_arrival = broker.refill_seconds, on_arrival
        self._lock, self._arrived = threading.RLock(), threading.Event()
        self._by_token: dict[str, Held] = {}
        self._waiting: defaultdict[int, deque[Held]] = defaultdict(deque)
        self._out: dict[int, Held] = {}
        self._strays: list[Held] = []
        self._news: set[int] = set()
        self._flows = {lane: Flow(lane, depths.get(lane, 0)) for lane in self._wanted}
        self.capacity = max(
            LEAST_HELD, interest.at_once + 1, min(HELD_PER_RUNNING * interest.at_once, MOST_HELD)
        )
        room = limits.CLAIMED_BYTES // 2 // len(self.layout.lanes())
        self.consumer = broker.consume(self._flows, self._announce, Capacity(self.capacity, room))
        self._connected_by = monotonic() + CONNECT_SECONDS

    def follow(self, declarations: Declarations, priorities: frozenset[int]) -> bool:
        """Take note of pauses and hours. False if it must be replaced, to read other lanes."""
        with self._lock:
            self.declarations = declarations
            if priorities != self._priorities:
                self._priorities, self._wanted = priorities, self.layout.lanes_for(priorities)
                waiting, self._waiting = self._waiting, defaultdict(deque)
                for line in waiting.values():
                    self._file(line)
            fits = self._wanted == list(self._flows)
            return bool(self._out) or (fits and own_layout(declarations, self.queue) == self.layout)

    # Receiving

    def _announce(self) -> None:
        self._arrived.set()
        self._on_arrival()

    def news(self) -> tuple[set[int], bool]:
        """The priorities that have arrived since the last call, and whether to park something."""
        with self._lock:
            self._receive()
            news, self._news = self._news, set()
            return news, bool(self._strays)

    def _receive(self) -> None:
        if not self._arrived.is_set():
            return
        self._arrived.clear()
        for flow in self._flows.values():
            deliveries = self.consumer.take(*flow.lane, self.capacity)
            if deliveries:
                flow.expected = max(int(deliveries[-1].followed), flow.expected - len(deliveries))
            self._file(filter(None, (self._hold(flow, delivery) for delivery in deliveries)))

    def _hold(self, flow: Flow, delivery: Delivery) -> Held | None:
        token = delivery.envelope.token
        if known := self._by_token.get(token):
            known.deliveries.append(delivery)
            return None
        row = packing.row_of(self.declarations, self.queue, delivery.envelope, next(_seqs))
        # It may have killed its last worker, which is just what a lapsed claim tells of a row.
        row.suspicion = int(delivery.redelivered)
        flow.held += 1
        held = self._by_token[token] = Held(row, token, flow, [delivery])
        return held

    def _file(self, arrivals: Iterable[Held]) -> None:
        """What this worker cannot run goes to the database, where it blocks nothing."""
        for held in arrivals:
            row = held.row
            unserved = row.priority not in self._priorities and held.flow.lane in self._wanted
            if row.suspicion or unserved or not (self._kinds is None or row.kind in self._kinds):
                self._strays.append(held)
            else:
                self._waiting[row.priority].append(held)
                self._news.add(row.priority)

    def _await(self, flow: Flow) -> None:
        """Give a lane that has run dry the time to bring what it is expected to."""
        deadline = max(self._connected_by, monotonic() + self._patience)
        unsettled = self.consumer.settling(flow.lane)
        while True:
            if (fewer := self.consumer.settling(flow.lane)) < unsettled:  # It is making room.
                deadline, unsettled = max(deadline, monotonic() + self._patience), fewer
            with self._lock:
                self._receive()
                if not flow.expected or flow.held > flow.out or flow.held >= self.capacity:
                    return
                if (left := deadline - monotonic()) <= 0:
                    flow.expected = 0
                    return
            self._arrived.wait(min(left, 0.01))

    def await_backlog(self) -> None:
        for flow in self._flows.values():
            self._await(flow)
        self._connected_by = 0.0

    # Claiming

    def heads(self, depth: int) -> list[Head]:
        self.await_backlog()
        with self._lock:
            return [
                Head(priority, held.row.seq, held.row.ready_at, False)
                for priority, line in self._waiting.items()
                for held in _foreseen(line, depth)
            ]

    def top(self) -> int | None:
        with self._lock:
            return max(filter(self._waiting.get, self._priorities), default=None)

    def claimable(self) -> int:
        """A lane with all its room claimed would look empty, and others would take its turn."""
        used = (flow.out + self.consumer.settling(flow.lane) for flow in self._flows.values())
        return max(0, self.capacity - 1 - max(used, default=0))

    def take(self, priority: int, most: int, room: int) -> list[Row]:
        rows: list[Row] = []
        flows = [self._flows[it] for it in self.layout.lanes_for([priority]) if it in self._flows]
        while len(rows) < most and room > 0:
            for flow in flows:
                self._await(flow)
            with self._lock:
                if not (line := self._waiting.get(priority)):
                    break
                while line and len(rows) < most and room > 0:
                    held = line.popleft()
                    if all(delivery.lost for delivery in held.deliveries):
                        self._drop(held)
                        continue
                    held.flow.out += 1
                    self._out[held.row.seq] = held
                    rows.append(held.row)
                    room -= len(held.row.body)
        return rows

    def strays(self) -> list[Held]:
        with self._lock:
            return self._strays.copy()

    def out(self, rows: Iterable[Row]) -> list[Held]:
        """Those of the rows that are the broker's, and not yet settled."""
        return [held for row in rows if (held := self._out.get(row.seq))]

    # Settling

    def put_back(self, released: list[Held]) -> None:
        with self._lock:
            for held in released:
                del self._out[held.row.seq]
                held.flow.out -= 1
            touched = {held.row.priority for held in released}
            waiting = [held for priority in touched for held in self._waiting.pop(priority, ())]
            self._file(sorted(released + waiting, key=lambda held: held.row.seq))

    def complete(self, settled: list[Held]) -> None:
        with self._lock:
            self._receive()
            for held in settled:
                flow = held.flow
                flow.out -= self._out.pop(held.row.seq, None) is not None
                # A lane that has filled its room probably has more.
                flow.expected += flow.held + flow.expected == self.capacity
                self._drop(held)
            if self._strays:
                self._strays = [it for it in self._strays if self._by_token.get(it.token) is it]
            self.consumer.complete([each for held in settled for each in held.deliveries])

    def _drop(self, held: Held) -> None:
        del self._by_token[held.token]
        held.flow.held -= 1

    def holdings(self, now: float) -> dict[str, Holding]:
        """By level."""
        with self._lock:
            everything = list(self._by_token.values())

        def holding(flow: Flow) -> Holding:
            since = min(
                (held.row.ready_at for held in everything if held.flow is flow), default=now
            )
            return Holding(flow.held - flow.out, flow.out, max(0, int(now - since)))

        return {flow.lane.level: holding(flow) for flow in self._flows.values() if flow.held}

    def exhausted(self, depths: dict[Lane, int]) -> bool:
        """Given the depths as they were a moment ago."""
        if any(depths[lane] for lane in self._wanted):
            return False
        self.consumer.catch_up()
        with self._lock:
            self._arrived.set()
            self._receive()
            return not self._strays and self.top() is None


def _foreseen(line: deque[Held], depth: int) -> list[Held]:
    """The last stands in for those still on their way, or aging would take the line to end here."""
    first = list(islice(line, depth))
    coming = min(depth - len(first), first[-1].flow.expected) if first else 0
    return first + first[-1:] * coming
