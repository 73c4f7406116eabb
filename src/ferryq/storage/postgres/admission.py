"""Who may have a connection next, of the `max_connections` that an app and its workers share.

Under a worker, places are reserved so that handlers cannot starve its heartbeat or each other.
"""

import threading
from collections.abc import Callable
from enum import IntEnum
from time import monotonic
from weakref import WeakSet

from ferryq.errors import ConfigError, Unavailable

TIMEOUT = 30.0
# A worker's handlers take turns on this many connections for their sends and reads.
SHARED_BY_HANDLERS = 3
# After this long a statement is taken to be waiting for a lock, perhaps one that a waiter holds.
STALL = 1.0


class Exhausted(Unavailable):
    """Every connection that `max_connections` allows is in use."""


class Use(IntEnum):
    """What a connection is wanted for."""

    STATEMENT = 0
    TRANSACTION = 1
    BATCH = 2
    WORKER = 3
    LISTENER = 4
    NESTED = 5
    """The caller holds another connection, so it must not wait for this one."""


STATEMENT, TRANSACTION, BATCH, WORKER, LISTENER, NESTED = Use


class Place:
    """The right to one connection. One that is lost, as to Ctrl-C, is free again."""

    def __init__(self, use: Use) -> None:
        self.use = use
        self.since = monotonic()


class Admission:
    """Hands out places, in the order of asking."""

    def __init__(self, size: int, label: str) -> None:
        self._size, self._label = size, label
        self.workers: WeakSet[object] = WeakSet()
        self.forget()

    def forget(self) -> None:
        """Start with every place free, as a forked child must."""
        self._lock = threading.Lock()
        self._held: WeakSet[Place] = WeakSet()
        self._waiting: dict[Place, threading.Event] = {}

    def add_worker(self, worker: object) -> None:
        """Reserve places for a worker, until it is removed from `workers`."""
        if self._size < 3:
            raise ConfigError(
                "a worker needs max_connections of 3 or more: one to listen, one for its own "
                f"statements and one for its handlers, but it is {self._size}"
            )
        self.workers.add(worker)

    def take(self, use: Use, reclaim: Callable[[], None]) -> Place:
        """Wait for a place, after calling `reclaim` to free any that is merely being kept."""
        place = Place(use)
        with self._lock:
            if not self._waiting and self._fits(place):
                self._grant(place)
                return place
            self._waiting[place] = granted = threading.Event()
            self._admit()
        deadline = place.since + (0 if use is NESTED else TIMEOUT)
        try:
            reclaim()
            while not granted.wait(min(STALL / 4, deadline - monotonic())):
                with self._lock:
                    self._admit()
                if monotonic() > deadline and not granted.is_set():
                    raise Exhausted(
                        f"no connection to {self._label} came free in {TIMEOUT:.0f} s; raise "
                        f"max_connections from {self._size}, or keep fewer transactions open"
                    )
        except BaseException:
            self.give_back(place)
            raise
        return place

    def change_use(self, place: Place, use: Use) -> bool:
        """Keep a place for another use, if that needs no wait."""
        with self._lock:
            self._held.discard(place)
            previous, place.use = place.use, use
            others_wait = any(other.use is BATCH for other in self._waiting)
            if use is BATCH and (others_wait or not self._fits(place)):
                place.use = previous
            self._held.add(place)
            self._admit()
        return place.use is use

    def give_back(self, place: Place) -> None:
        """Free a place, or stop waiting for it."""
        with self._lock:
            self._held.discard(place)
            if self._waiting:
                self._waiting.pop(place, None)
                self._admit()

    def holds(self, place: Place) -> bool:
        """Tell whether a place was given out in this process, and has not come back."""
        return place in self._held

    def is_contended(self) -> bool:
        """Tell whether somebody waits for a place, or a worker may soon need one."""
        return bool(self._waiting or self.workers)

    def in_use(self) -> int:
        """Count the places that are held."""
        return len(self._held)

    def _admit(self) -> None:
        full = set()
        for place in list(self._waiting):
            if place.use not in full and self._fits(place):
                self._grant(place)
                self._waiting.pop(place).set()
            else:
                full.add(place.use)

    def _grant(self, place: Place) -> None:
        self._held.add(place)
        place.since = monotonic()

    def _fits(self, place: Place) -> bool:
        if len(self._held) >= self._size:
            return False
        if place.use >= WORKER or not self.workers:
            return True
        uses = [each.use for each in self._held]
        available = self._size - max(1, uses.count(LISTENER))
        available -= 2 if available >= 8 else 1  # for the worker's heartbeat, claims and settling
        if sum(use < WORKER for use in uses) >= max(1, available):
            return False
        if place.use is BATCH:
            return uses.count(BATCH) < max(1, available - 1)  # One is left for their threads.
        stalled_before = monotonic() - STALL
        running = sum(each.use is STATEMENT and each.since > stalled_before for each in self._held)
        return running < SHARED_BY_HANDLERS
