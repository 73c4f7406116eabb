"""Taking turns at SQLite's one write lock, which by itself lets a busy writer starve the rest.

Processes say what they want in a small shared file. Every wish is a moment at which it lapses, so
one that is killed or frozen while waiting holds nobody up. None of it affects correctness.

The application's own connections know no turnstile, and retry up to 100 ms apart. So after a busy
stretch the workers rest. Urgent work may run during a rest; if it uses more than a little of it,
the rest begins again, and then no worker may write.
"""

import mmap
import os
from math import inf
from pathlib import Path
from time import sleep, time

SENDER_WAITS, WORKER_WAITS, LISTENERS = range(3)
BUSY_SINCE, BUSY_EXCESS, LAST_FREED, RESTS_UNTIL, REST_USED = range(3, 8)
SIZE = 8 * 8

WISH_LASTS = 0.01
WORKERS_TURN = 0.02
LONGEST_COURTESY = 0.005
LONGEST_BUSY = 1.3
REST = 0.105
REST_ALLOWANCE = 0.02


class Turnstile:
    def __init__(self, path: Path, mode: int) -> None:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, mode)
        try:
            if os.fstat(descriptor).st_size < SIZE:
                os.fchmod(descriptor, mode)
                # Really allocated now, or a full disk would later kill us with SIGBUS.
                os.write(descriptor, bytes(SIZE))
            self.board = memoryview(mmap.mmap(descriptor, SIZE)).cast("d")
        finally:
            os.close(descriptor)

    def wait(self, waited: float, *, as_worker: bool) -> None:
        """Ask for the lock, and pause before trying for it again."""
        self.board[WORKER_WAITS if as_worker else SENDER_WAITS] = time() + WISH_LASTS
        sleep(min(0.00005 + waited / 10, 0.002))

    def admitted(self, *, as_worker: bool) -> None:
        self.board[WORKER_WAITS if as_worker else SENDER_WAITS] = 0

    def let_others_in(self) -> None:
        """Before a worker asks for the lock."""
        if self.board[REST_USED] > REST_ALLOWANCE and (left := self.rest()):
            sleep(left)
        patience = time() + LONGEST_COURTESY
        while (self._wished(SENDER_WAITS) or self._wished(WORKER_WAITS)) and time() < patience:
            sleep(0.00005)

    def wanted(self, held_since: float) -> bool:
        """Whether a worker should give up the lock that it holds."""
        board, now = self.board, time()
        held = now - held_since
        return (
            self._wished(SENDER_WAITS)
            or (self._wished(WORKER_WAITS) and held > WORKERS_TURN)
            or self._rest_is_due(now)
            or (self._in_rest(held_since, now) and board[REST_USED] + held > REST_ALLOWANCE)
        )

    def worker_entered(self, now: float) -> None:
        board = self.board
        # The last holder notes its leaving only after the lock is free, so it may not have yet.
        free_for, board[LAST_FREED] = max(0, now - board[LAST_FREED]), inf
        board[BUSY_EXCESS] -= free_for
        # A lock that is free half of the time lets a retrying connection in soon enough.
        if board[BUSY_EXCESS] < 0 or free_for >= REST:
            board[BUSY_SINCE], board[BUSY_EXCESS] = now, 0

    def worker_left(self, held_since: float) -> None:
        board, now = self.board, time()
        board[LAST_FREED] = now
        board[BUSY_EXCESS] += now - held_since
        if self._in_rest(held_since, now):
            board[REST_USED] += now - held_since
            if board[REST_USED] > REST_ALLOWANCE:
                self._begin_rest(now)
        elif self._rest_is_due(now):
            board[REST_USED] = 0
            self._begin_rest(now)

    def rest(self) -> float:
        """For how long workers should start only urgent work."""
        left = self.board[RESTS_UNTIL] - time()
        return left if 0 < left <= REST else 0.0

    def _in_rest(self, held_since: float, now: float) -> bool:
        return held_since < self.board[RESTS_UNTIL] <= now + REST

    def _rest_is_due(self, now: float) -> bool:
        return abs(now - self.board[BUSY_SINCE]) > LONGEST_BUSY  # the clock may have been set back

    def _begin_rest(self, now: float) -> None:
        self.board[RESTS_UNTIL] = self.board[BUSY_SINCE] = now + REST
        self.board[BUSY_EXCESS] = 0

    def _wished(self, wish: int) -> bool:
        return 0 < self.board[wish] - time() <= WISH_LASTS
