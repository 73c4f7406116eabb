"""Wake-ups through LISTEN and NOTIFY.

NOTIFY holds a server-wide lock through its commit. So in a burst of sends only one in each few
milliseconds notifies, and asks listeners to hear it a second time once those have passed.
"""

from collections.abc import Callable
from time import monotonic
from typing import Any

import psycopg

from ferryq.errors import StorageError
from ferryq.storage.rings import Ring

BURST = 0.005
ECHO = 0.01
ECHOED = b" "  # a prefix that leaves the payload valid JSON
RECONNECT = 1.0
MOST_REMEMBERED = 1000


class Merger:
    def __init__(self) -> None:
        self._rung_at: dict[Ring, float] = {}
        self._echo_asked_at: dict[Ring, float] = {}

    def payload(self, ring: Ring) -> bytes | None:
        """What a send that commits by itself should notify, if anything."""
        now = monotonic()
        if now - self._echo_asked_at.get(ring, 0) < BURST:
            return None
        if len(self._rung_at) > MOST_REMEMBERED:
            self._rung_at, self._echo_asked_at = {}, {}
        bursting = now - self._rung_at.get(ring, 0) < 2 * BURST
        self._rung_at[ring] = now
        if bursting:
            self._echo_asked_at[ring] = now
        return ECHOED * bursting + ring.encode()

    def missed_echo(self, ring: Ring) -> bool:
        """Whether a send that did not notify has committed too late for the echo."""
        return monotonic() - self._echo_asked_at.get(ring, 0) > ECHO


class NotifyBell:
    def __init__(self, listen: Callable[[], psycopg.Connection[Any]]) -> None:
        self._listen = listen
        self._connection: psycopg.Connection[Any] | None = listen()
        self._reconnect_at = 0.0
        self._echoes: dict[bytes, float] = {}

    def filenos(self) -> list[int]:
        if self._connection is None and monotonic() >= self._reconnect_at:
            try:
                self._connection = self._listen()
            except StorageError:
                self._reconnect_at = monotonic() + RECONNECT
        connection = self._connection
        return [connection.pgconn.socket] if connection else []

    def patience(self) -> float:
        return min(self._echoes.values(), default=float("inf")) - monotonic()

    def hear(self) -> list[Ring]:
        payloads, now = self._receive(), monotonic()
        if not payloads and not self._echoes:
            return []
        due = [payload for payload, at in self._echoes.items() if at <= now]
        self._echoes = {payload: at for payload, at in self._echoes.items() if at > now}
        self._echoes |= {payload: now + ECHO for payload in payloads if payload.startswith(ECHOED)}
        return Ring.decode(payloads + due)

    def _receive(self) -> list[bytes]:
        if self._connection is None:
            return []
        server = self._connection.pgconn
        try:
            server.consume_input()
            return [notice.extra for notice in iter(server.notifies, None)]
        except psycopg.OperationalError:
            self.close()
            return []

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.pgconn.finish()
