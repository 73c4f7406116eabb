"""Notifications through LISTEN and NOTIFY.

NOTIFY holds a server-wide lock through its commit. So in a burst of sends only one in each few
milliseconds notifies, and asks listeners to repeat it to themselves once those have passed.
They repeat it at growing intervals, since a send that did not notify may be slow to commit.
"""

from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

import psycopg

from ferryq.errors import StorageError
from ferryq.storage.notifications import Notification

BURST = 0.005
FIRST_ECHO, LAST_ECHO = 0.01, 0.5
ECHOED = b" "  # a prefix that leaves the payload valid JSON
RECONNECT = 1.0
PING_INTERVAL = 8.0
MOST_REMEMBERED = 1000


class Merger:
    """Merges the notifications of a burst of sends."""

    def __init__(self) -> None:
        self._notified_at: dict[Notification, float] = {}
        self._echo_asked_at: dict[Notification, float] = {}

    def payload(self, notification: Notification) -> bytes | None:
        """Give what a send that commits by itself should notify, if anything."""
        now = monotonic()
        if now - self._echo_asked_at.get(notification, 0) < BURST:
            return None
        if len(self._notified_at) > MOST_REMEMBERED:
            self._notified_at, self._echo_asked_at = {}, {}
        bursting = now - self._notified_at.get(notification, 0) < 2 * BURST
        self._notified_at[notification] = now
        if bursting:
            self._echo_asked_at[notification] = now
        return ECHOED * bursting + notification.encode()


class NotifyListener:
    """A connection that listens, and is replaced when it breaks or leaves a ping unanswered."""

    def __init__(
        self, connect: Callable[[], psycopg.Connection[Any]], on_close: Callable[[], None]
    ) -> None:
        self._connect, self._on_close = connect, on_close
        self._connection: psycopg.Connection[Any] | None = connect()
        self._due_at = monotonic() + PING_INTERVAL
        """When to ping, or with no connection when to try for one."""
        self._echoes: dict[bytes, tuple[float, float]] = {}
        """When each payload is next repeated, and how long after the last time that is."""

    def filenos(self) -> list[int]:
        if self._connection is None and monotonic() >= self._due_at:
            with suppress(StorageError):
                self._connection = self._connect()
            self._due_at = monotonic() + (PING_INTERVAL if self._connection else RECONNECT)
        connection = self._connection
        return [connection.pgconn.socket] if connection else []

    def poll_interval(self) -> float:
        return min([self._due_at, *(at for at, _ in self._echoes.values())]) - monotonic()

    def receive(self) -> list[Notification]:
        payloads, now = self._receive(), monotonic()
        if not payloads and not self._echoes:
            return []
        due = [payload for payload, (at, _) in self._echoes.items() if at <= now]
        for payload in due:
            if (interval := 2 * self._echoes.pop(payload)[1]) < LAST_ECHO:
                self._echoes[payload] = now + interval, interval
        for payload in payloads:
            if payload.startswith(ECHOED):
                self._echoes[payload] = now + FIRST_ECHO, FIRST_ECHO
        return Notification.decode(payloads + due)

    def _receive(self) -> list[bytes]:
        if self._connection is None:
            return []
        server = self._connection.pgconn
        try:
            server.consume_input()
            if monotonic() >= self._due_at:
                while not server.is_busy() and server.get_result():
                    pass
                server.send_query(b"")  # which raises if the last ping is still unanswered
                self._due_at = monotonic() + PING_INTERVAL
            return [notice.extra for notice in iter(server.notifies, None)]
        except psycopg.OperationalError:
            self._disconnect()
            return []

    def _disconnect(self) -> None:
        connection, self._connection, self._due_at = self._connection, None, monotonic()
        if connection:
            connection.close()

    def close(self) -> None:
        self._disconnect()
        self._on_close()
