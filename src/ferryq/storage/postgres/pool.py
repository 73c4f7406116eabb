"""The connections of one app and its workers, kept by psycopg-pool.

That pool connects on a thread of its own, and only logs a failure. Here the failure reaches the
caller who is waiting, as it would without a pool.
"""

import logging
import selectors
import threading
import weakref
from functools import cached_property
from time import monotonic
from typing import Any, Self

import psycopg
from psycopg_pool import ConnectionPool, PoolClosed, PoolTimeout

from ferryq.storage.postgres.driver import OPTIONS, Driver

NAME = "ferryq-pool"
POLL_INTERVAL, FULL_AFTER = 0.05, 0.5
# Under a worker it keeps the listener's place and two more, and sheds the others in this time.
KEPT_BY_WORKER, SHRINKS_WITHIN = 3, 7.0
MAX_IDLE = 60.0

_inherited: list[object] = []
"""The pools of a parent process, which a child must neither use nor finalize."""


class Attempts:
    """How the pool's thread is getting on with connecting."""

    def __init__(self) -> None:
        self.under_way = False
        self.failure: tuple[float, psycopg.Error] | None = None


class PooledDriver(Driver):
    """A connection that reports how its opening went."""

    session: Any = None
    pool: "ConnectionPool[PooledDriver]"
    """The pool that it belongs to, once it has a session."""

    @classmethod
    def connect(cls, conninfo: str = "", *, attempts: Attempts, **options: Any) -> Self:  # type: ignore[override]
        attempts.under_way = True
        try:
            return super().connect(conninfo, **options)
        except psycopg.Error as error:
            attempts.failure = monotonic(), error
            raise
        finally:
            attempts.under_way = False

    def has_hung_up(self) -> bool:
        """Tell whether the server has spoken while idle, which it does only to say goodbye."""
        return bool(self.incoming.select(0))

    @cached_property
    def incoming(self) -> selectors.BaseSelector:
        """A selector that waits for the server to speak."""
        selector = selectors.PollSelector()
        selector.register(self.fileno(), selectors.EVENT_READ)
        return selector


class SendersPool(ConnectionPool[PooledDriver]):
    """Keeps one connection at hand, as taking turns on several slows a lone sender by a fifth."""

    def __init__(self, **options: Any) -> None:
        self._at_hand: list[PooledDriver] = []
        super().__init__(**options)

    def getconn(self, timeout: float | None = None) -> PooledDriver:
        try:
            return self._at_hand.pop()
        except IndexError:
            pass
        return super().getconn(timeout)

    def putconn(self, conn: PooledDriver) -> None:
        if self._at_hand or self.closed or conn.closed:
            super().putconn(conn)
        else:
            self._at_hand.append(conn)

    def close(self, timeout: float = 5.0) -> None:
        super().close(timeout)
        while self._at_hand:
            self._at_hand.pop().close()


class DriverPool:
    """A psycopg pool that opens when it is first used, and again after it has been closed."""

    def __init__(self, parameters: dict[str, Any], size: int) -> None:
        self._parameters, self._size = parameters, size
        self._attempts = Attempts()
        self._lock = threading.Lock()
        self._open: tuple[ConnectionPool[PooledDriver], weakref.finalize[[], DriverPool]] | None = (
            None
        )

    def get(self, *, under_worker: bool) -> tuple[PooledDriver, ConnectionPool[PooledDriver]]:
        """Give a connection and the pool to put it back in, or raise why none could be opened."""
        asked_at = waiting_since = monotonic()
        attempts = self._attempts
        while True:
            pool, _ = self._open or self._start(under_worker)
            try:
                return pool.getconn(POLL_INTERVAL), pool
            except (PoolTimeout, PoolClosed):
                if (failure := attempts.failure) and failure[0] > asked_at:
                    raise failure[1] from None
            if attempts.under_way:
                waiting_since = monotonic()
            elif monotonic() - waiting_since > FULL_AFTER:
                waiting_since = monotonic()
                # It is full though the caller has a place, so Ctrl-C has cost it a connection, or
                # left it a waiter that swallows one. A new pool has neither.
                if self._open and self._open[0] is pool:
                    self.close()

    def _start(self, under_worker: bool) -> tuple[ConnectionPool[PooledDriver], object]:
        with self._lock:
            if not self._open:
                pool: ConnectionPool[PooledDriver] = (
                    ConnectionPool if under_worker else SendersPool
                )(
                    connection_class=PooledDriver,
                    kwargs={**self._parameters, **OPTIONS, "attempts": self._attempts},
                    name=NAME,
                    min_size=KEPT_BY_WORKER if under_worker else 0,
                    max_size=self._size,
                    max_idle=SHRINKS_WITHIN / self._size if under_worker else MAX_IDLE,
                    reconnect_timeout=0,  # Each caller decides how long to wait out an outage.
                    num_workers=1,
                    open=True,
                )
                self._open = pool, weakref.finalize(self, pool.close)
            return self._open

    def close(self) -> None:
        """Close the idle connections now, and the others as they come back."""
        with self._lock:
            opened, self._open = self._open, None
        if opened:
            opened[1]()

    def forget(self) -> None:
        """In a new child process: start afresh, without touching the parent's connections."""
        if self._open:
            self._open[1].detach()
            _inherited.append(self._open)
        self._open, self._lock, self._attempts = None, threading.Lock(), Attempts()


def _is_about_another_pool(record: logging.LogRecord) -> bool:
    """Ferryq reports its own outages, so the pool's warnings would only repeat them."""
    return not any(each == NAME or isinstance(each, PooledDriver) for each in record.args or ())


logging.getLogger("psycopg.pool").addFilter(_is_about_another_pool)
